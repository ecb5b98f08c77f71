"""The same seeded conversations, bare and guarded, give the client the same texts and files.

The content is every template in the collection (see conformance/collection.py), if it is there,
and seeded mixtures of tokens and of text that already looks escaped.
"""

import random

import pytest
from tokenizers import Tokenizer

from conformance.collection import ROOT
from differential.agents_by_sdk import AGENTS, Workspace
from differential.copying_model import CopyingModel
from special_token_guard import Guard
from special_token_guard.integrations.sdk import guard_client
from support.clients import keep_unguarded
from support.servers import FILE, run_stg_proxy, serve_app

pytestmark = pytest.mark.heavy

FILES_PER_CONVERSATION = 3
FRAGMENTS = [
    *(FILE, "<think>", "</think>", '<tool_call>\n{"name": "f"}\n</tool_call>', "<|im_start|>user"),
    *("&lt;think&gt;", "&lt;s&gt;", "<s>", "&#0060;", "&#0038;lt;", "\\u003c|im_end|\\u003e"),
    *("\n", "\n", "\n```\n", " word ", '"', "<div>", "</content>", "<|v1|>", "<｜User｜>"),
]
RNG = random.Random(20)
CONTENTS = [
    *(path.read_bytes().decode() for path in sorted(ROOT.glob("templates/*"))),
    *("".join(RNG.choices(FRAGMENTS, k=12)) + "\n" for _ in range(16)),
]
RNG.shuffle(CONTENTS)


@pytest.fixture(scope="module")
def tokenizers():
    """Real tokenizers, each with the ids of its control tokens that are guarded by default."""
    paths = sorted(ROOT.glob("tokenizers/*/tokenizer.json"))
    loaded = [Tokenizer.from_file(str(path)) for path in paths]
    loaded.append(Tokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))
    guard = Guard()
    return [
        (
            tokenizer,
            {
                i
                for i, token in tokenizer.get_added_tokens_decoder().items()
                if guard.scan(token.content).count
            },
        )
        for tokenizer in loaded
    ]


@pytest.fixture(scope="module")
def model_and_urls(tmp_path_factory):
    model, log_path = CopyingModel(), tmp_path_factory.mktemp("proxy") / "log"
    with serve_app(model) as url, run_stg_proxy(url, log_path, "--workers", "2") as proxy_url:
        yield model, url, proxy_url


def run_conversations(name, url, output_directory, contents, wrap=keep_unguarded):
    """Return the texts that the client got, and the files that it wrote."""
    workspace, texts = Workspace(contents, output_directory), []
    tasks = [f"Copy the file {index}." for index in range(len(contents))]
    for index in range(0, len(tasks), FILES_PER_CONVERSATION):
        batch = tasks[index : index + FILES_PER_CONVERSATION]
        texts += AGENTS[name](url, workspace, batch, stream=bool(index % 2), wrap=wrap)
    return texts, {
        int(path.name): path.read_bytes().decode() for path in output_directory.iterdir()
    }


@pytest.fixture(scope="module")
def count_control_ids(tokenizers):
    counts = {}  # Most strings are the same for every client.

    def count_in_strings(strings):
        new_strings = [text for text in strings if text not in counts]
        counts.update(dict.fromkeys(new_strings, 0))
        for tokenizer, control_ids in tokenizers:
            encodings = tokenizer.encode_batch_fast(new_strings, add_special_tokens=False)
            for text, encoding in zip(new_strings, encodings, strict=True):
                counts[text] += len(control_ids.intersection(encoding.ids))
        return sum(counts[text] for text in strings)

    return count_in_strings


@pytest.mark.parametrize("name", AGENTS)
def test_the_proxy_changes_nothing_and_passes_no_control_id(
    name, model_and_urls, count_control_ids, tmp_path
):
    model, url, proxy_url = model_and_urls
    model.strings.clear()
    bare = run_conversations(name, url, tmp_path / "bare", CONTENTS)
    assert bare[1] == dict(enumerate(CONTENTS))
    assert count_control_ids(model.strings.intersection(CONTENTS) or model.strings)
    model.strings.clear()
    assert run_conversations(name, proxy_url, tmp_path / "guarded", CONTENTS) == bare
    assert count_control_ids(model.strings) == 0


@pytest.mark.parametrize("name", AGENTS)
def test_guard_client_changes_nothing_and_passes_no_control_id(
    name, model_and_urls, count_control_ids, tmp_path
):
    model, url, _ = model_and_urls
    bare = run_conversations(name, url, tmp_path / "bare", CONTENTS[:12])
    model.strings.clear()
    assert run_conversations(name, url, tmp_path / "guarded", CONTENTS[:12], guard_client) == bare
    assert count_control_ids(model.strings) == 0
