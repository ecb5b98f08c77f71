"""`stg lint` on rows that transformers renders from the collection's templates.

Run with `-s` to print the figures of docs/lint.md.
"""

import pytest
from tokenizers import Tokenizer

from conformance import collection, lint_rows, lint_sweep
from special_token_guard.models import read_framing

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not collection.ROOT.is_dir(), reason="needs the collection of models"),
]

# Templates whose own output has a fault: the rule, and a predicate on the row's text.
_OPEN_LAST_TURN = "missing-eos", lambda text: text.endswith(lint_rows.LAST_WORDS)
TEMPLATE_FAULTS = {
    "apertus": ("missing-eos", lambda text: not text.endswith("end|><|assistant_start|>")),
    "apriel-1.6": _OPEN_LAST_TURN,
    "chatml--": _OPEN_LAST_TURN,
    "tencent-hy3": _OPEN_LAST_TURN,
    "bielik": ("missing-eos", lambda text: '"clear"}<|im_start|>' in text),
    "cohereforai-c4ai-command-r-plus": ("missing-eos", lambda text: "```\n<|START_OF_TURN" in text),
    "diffusion_gemma": ("missing-eos", lambda text: "One moment.<|turn>" in text),
    "gemma4": ("stray-token", lambda text: "One moment.<turn|>\nClear" in text),
    "nvidia-nemotron-nano-v2": (
        "unbalanced-markup",
        lambda text: text.count("<think>") > text.count("</think>"),
    ),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    linter = lint_sweep.build_default_linter()
    results = []
    for name in lint_rows.list_template_names():
        directory = tmp_path_factory.mktemp("model")
        if samples := lint_sweep.render_samples(name, directory):
            results += lint_sweep.iter_outcomes(name, directory, samples, linter)
    return results


@pytest.fixture(params=[False, True], ids=["no-model", "model"])
def has_model(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["tuning", "held-out"])
def selected(request, outcomes, has_model):
    return [o for o in outcomes if (o.has_model, o.is_held_out) == (has_model, request.param)]


def is_template_fault(outcome):
    text = "".join(value for value in outcome.sample.row.values() if isinstance(value, str))
    return any(
        outcome.template.startswith(f"templates/{prefix}")
        and {finding.rule for finding in outcome.findings} == {rule}
        and has_fault(text)
        for prefix, (rule, has_fault) in TEMPLATE_FAULTS.items()
    )


def test_clean_rows_have_no_false_alarm(selected):
    clean = [outcome for outcome in selected if outcome.sample.rule is None]
    reported = [outcome for outcome in clean if outcome.findings]
    template_count = len({outcome.template for outcome in clean})
    print(f"\n{len(clean)} rows of {template_count} templates; {len(reported)} have a fault")
    assert template_count >= 100
    assert [outcome for outcome in reported if not is_template_fault(outcome)] == []


def test_each_rule_finds_95_percent_of_injected_faults(selected):
    counts = lint_sweep.count_detections(selected)
    print(f"\n{counts}")
    assert len(counts) == 6
    assert {rule: pair for rule, pair in counts.items() if pair[0] < 0.95 * pair[1]} == {}


@pytest.mark.parametrize(
    "path", sorted(collection.ROOT.glob("tokenizers/*/tokenizer.json")), ids=lambda p: p.parent.name
)
def test_the_added_bos_is_what_the_real_tokenizer_adds(path):
    tokenizer = Tokenizer.from_file(str(path))
    encoding = tokenizer.encode("Hello")
    expected = encoding.tokens[0] if encoding.special_tokens_mask[0] else None
    assert read_framing([path.parent]).added_bos_token == expected


@pytest.mark.parametrize(
    ("name", "expected"), [("gguf-gemma-4", "<bos>"), ("gguf-phi-3", "<s>"), ("gguf-qwen2", None)]
)
def test_gguf_metadata_says_whether_a_bos_is_added(name, expected):
    assert read_framing([collection.ROOT / "tokenizers" / name]).added_bos_token == expected
