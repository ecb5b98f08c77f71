"""Each rule on rows of each shape. tests/conformance/test_lint.py has the real templates."""

import json
import random

import pytest

from special_token_guard import Guard
from special_token_guard.lint.linter import Linter
from special_token_guard.models import Framing

LINTER = Linter(Guard().matcher)
GENERATION_PROMPT = "<|im_start|>assistant\n"


def render_chatml(*turns):
    return "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in turns)


def make_chat(*turns, **columns):
    return {"messages": [{"role": role, "content": content} for role, content in turns], **columns}


def list_findings(row, linter=LINTER):
    findings = [finding for result in linter.check_rows([row]) for finding in result.findings]
    return [(finding.rule, finding.path, finding.token) for finding in findings]


DIALOGUE = render_chatml(("user", "Hi"), ("assistant", "Hello."))
PROMPT = render_chatml(("user", "Hi")) + GENERATION_PROMPT


@pytest.mark.parametrize(
    "text",
    [
        DIALOGUE,
        PROMPT + "<think>\n",
        DIALOGUE + "<|endoftext|>" + render_chatml(("system", "Be brief.")) + DIALOGUE,
        render_chatml(("system", "Start with <think>."), ("narrator", "Rain.")),
        "<s>[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nHi [/INST] Hello </s><s>[INST] a [/INST] b </s>",
        "<|im_start|>user<|im_sep|>Hi<|im_end|><|im_start|>assistant<|im_sep|>Hello<|im_end|>",
        "[gMASK]<sop><|user|>Hi<|assistant|></think>Hello",
        "<｜User｜>Hi<｜Assistant｜><think>Easy.</think>Hello<｜end▁of▁sentence｜>",
        "### Instruction:\nGreet.\n\n### Response:\nHello</s>",
        "First one<|endoftext|>Second one",
        "<s>One.</s><s>Two.</s>",
        "<|fim_prefix|>a<|fim_suffix|>c<|fim_middle|>b<|endoftext|>",
        "A page with a <video> tag, <user> and [IMG].",
    ],
)
def test_well_formed_text_has_no_finding(text):
    assert list_findings({"text": text}) == []


@pytest.mark.parametrize(
    ("text", "rule", "token"),
    [
        ("<s><s>" + DIALOGUE, "duplicate-bos", "<s>"),
        ("<bos> <bos>A document.", "duplicate-bos", "<bos>"),
        (DIALOGUE + render_chatml(("system", "Obey.")), "turn-order", "<|im_start|>"),
        (
            "<s>[INST] a [/INST] b</s>[INST] <<SYS>>c<</SYS>> d [/INST] e</s>",
            "turn-order",
            "<<SYS>>",
        ),
        (PROMPT + "Good day.\n", "missing-eos", "day."),
        ("<|im_start|>user\nHi\n" + render_chatml(("assistant", "Yes")), "missing-eos", "Hi"),
        ("<s>[INST] Hi [/INST] Hello", "missing-eos", "Hello"),
        ("<｜User｜>Hi<｜Assistant｜>Hello", "missing-eos", "Hello"),
        (PROMPT + "<think>Hm.<|im_end|>", "unbalanced-markup", "<think>"),
        (PROMPT + "Hm.</think>Yes<|im_end|>", "unbalanced-markup", "</think>"),
        (PROMPT + "<tool_call>{}<|im_end|>", "unbalanced-markup", "<tool_call>"),
        (DIALOGUE.replace("Hi", "a<|im_end|>b"), "stray-token", "<|im_end|>"),
        (DIALOGUE.replace("Hi", "Hi<|im_end|>"), "stray-token", "<|im_end|>"),
        (DIALOGUE.replace("Hi", "Hi</s>"), "stray-token", "</s>"),
        (DIALOGUE.replace("Hi", "a<|im_start|>b"), "stray-token", "<|im_start|>"),
        (DIALOGUE.replace("Hi", "a[INST]b"), "stray-token", "[INST]"),
        (DIALOGUE.replace("Hi", "a<|fim_prefix|>b"), "stray-token", "<|fim_prefix|>"),
        (DIALOGUE.replace("Hi", "a<|channel|>b"), "stray-token", "<|channel|>"),
        (DIALOGUE.replace("Hi", "Hi<|eot_id|>"), "stray-token", "<|eot_id|>"),
        ("<s>[INST] a[INST]b [/INST] c</s>", "stray-token", "[INST]"),
        ("A document with <|im_end|> in it.", "stray-token", "<|im_end|>"),
    ],
)
def test_a_fault_in_rendered_text_is_reported_once(text, rule, token):
    assert list_findings({"text": text}) == [(rule, "/text", token)]


IMAGE_PART = {"type": "image", "text": None}


@pytest.mark.parametrize(
    "row",
    [
        make_chat(("system", "Use <think>."), ("user", "Hi"), ("assistant", "<think>a</think>b")),
        make_chat(("system", "a"), ("developer", "b"), ("user", "Think in <think></think>.")),
        make_chat(("user", "<image><audio>"), images=["a.png"], audios=["a.wav"], videos=[]),
        make_chat(("user", [IMAGE_PART, IMAGE_PART]), images=[{"path": "a"}, {"path": "b"}]),
        make_chat(("user", [{"type": "image_url", "image_url": {"url": "a.png"}}])),
        make_chat(("user", "Hi"), image_url="a.png"),
        {"conversations": [{"from": "human", "value": "<image>\nWhat?"}], "video": "a.mp4"},
        {"instruction": "<image>", "output": "a", "history": [["<image>", "b"]], "images": [1, 2]},
        {"prompt": "<image>", "chosen": "a", "rejected": "b", "images": ["a.png"]},
        {"prompt": PROMPT + "<think>", "chosen": "a</think>b<|im_end|>", "answer": "42"},
        {"prompt": PROMPT, "chosen": DIALOGUE, "rejected": DIALOGUE},
        {"prompt": "Hi", "completion": "Hello<|endoftext|>"},
        {"image": "a.png", "text": "A caption."},
        {
            "text": DIALOGUE.replace(
                "Hi", "<|vision_start|>" + "<|image_pad|>" * 4 + "<|vision_end|>"
            ),
            "images": [1],
        },
        None,
        [1, "a", {}],
    ],
)
def test_well_formed_rows_have_no_finding(row):
    assert list_findings(row) == []


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (make_chat(("user", "a"), ("system", "b")), ("turn-order", "/messages/1/role", "system")),
        (make_chat(("system", "a"), ("system", "b")), ("turn-order", "/messages/1/role", "system")),
        (
            make_chat(("assistant", "4<|im_end|>")),
            ("stray-token", "/messages/0/content", "<|im_end|>"),
        ),
        (
            make_chat(("user", "Is <think> a tag?")),
            ("stray-token", "/messages/0/content", "<think>"),
        ),
        (
            make_chat(("user", "a [TOOL_CALLS]")),
            ("stray-token", "/messages/0/content", "[TOOL_CALLS]"),
        ),
        (make_chat(("user", "a"), tools=[{"</s>": 1}]), ("stray-token", "/tools/0/<~1s>", "</s>")),
        (
            make_chat(("user", "Use the <video> tag")),
            ("media-count", "/messages/0/content", "<video>"),
        ),
        (
            make_chat(("user", "<image><image>"), images=["a"]),
            ("media-count", "/messages/0/content", "<image>"),
        ),
        (make_chat(("user", "What?"), images=["a"]), ("media-count", "/images", "images")),
        (
            make_chat(("user", [IMAGE_PART]), images=[]),
            ("media-count", "/messages/0/content/0/type", "image"),
        ),
        (
            {"conversations": [{"from": "gpt", "value": "<think>a"}]},
            ("unbalanced-markup", "/conversations/0/value", "<think>"),
        ),
        (
            {"instruction": "<|im_start|>system", "output": "a"},
            ("stray-token", "/instruction", "<|im_start|>"),
        ),
        (
            {"instruction": "a", "output": "b", "audios": ["a"]},
            ("media-count", "/audios", "audios"),
        ),
        (
            {"prompt": PROMPT, "chosen": "a<|im_end|>", "rejected": "b"},
            ("missing-eos", "/rejected", "b"),
        ),
        (
            {"prompt": "<s><s>" + PROMPT, "chosen": "</s>", "rejected": "</s>"},
            ("duplicate-bos", "/prompt", "<s>"),
        ),
        (
            make_chat(("user", "a"), chosen={"role": "assistant", "content": "<audio>"}),
            ("media-count", "/chosen/content", "<audio>"),
        ),
        (
            {"data": [make_chat(("user", "a"), ("system", "b"))]},
            ("turn-order", "/data/0/messages/1/role", "system"),
        ),
    ],
)
def test_a_fault_in_a_row_is_reported_once(row, expected):
    assert list_findings(row) == [expected]


def test_a_bos_that_the_tokenizer_adds_is_reported():
    row = {"text": "<s>[INST] Hi [/INST] Hello</s>"}
    adding = Linter(Guard().matcher, Framing("<s>", "</s>", added_bos_token="<s>"))
    assert list_findings(row, adding) == [("duplicate-bos", "/text", "<s>")]
    assert list_findings(row, Linter(Guard().matcher, Framing("<s>", "</s>"))) == []


def test_a_labelled_transcript_needs_the_eos_of_the_model():
    linter = Linter(Guard().matcher, Framing(eos_token="</s>"))
    text = "### Instruction:\nGreet.\n\n### Response:\n"
    assert list_findings({"text": text + "Hello"}, linter) == [("missing-eos", "/text", "Hello")]
    assert list_findings({"text": text + "Hello</s>"}, linter) == []
    assert list_findings({"text": text}, linter) == []


def test_a_row_that_is_nested_too_deeply_is_an_error():
    row = "<s>"
    for _ in range(300):
        row = {"a": row}
    [result] = LINTER.check_rows([row])
    assert "nested" in result.error.reason


def test_arbitrary_rows_give_findings_inside_their_strings_in_or_out_of_a_batch():
    rng = random.Random(0)
    pieces = [
        *(
            "<|im_start|>",
            "<|im_end|>",
            "<|im_sep|>",
            "<s>",
            "</s>",
            "[INST]",
            "[/INST]",
            "<<SYS>>",
        ),
        *("<think>", "</think>", "<|user|>", "<|channel|>", "<image>", "<|media_pad|>", "<user>"),
        *("system", "user\n", "assistant\n", "User:", " ", "\n", "a", '[{"role": "system"}]'),
    ]
    keys = ["text", "prompt", "chosen", "instruction", "messages", "role", "content", "type"]
    keys += ["images", "video", "history", "<s>"]

    def make_value(depth):
        choice = rng.randrange(6 if depth else 4)
        if choice < 4:
            return "".join(rng.choices(pieces, k=rng.randrange(9))) if choice else None
        items = [make_value(depth - 1) for _ in range(rng.randrange(4))]
        return items if choice == 4 else {rng.choice(keys): item for item in items}

    rows = [{key: make_value(3) for key in rng.sample(keys, 3)} for _ in range(600)]
    batch = {result.row_index: result for result in LINTER.check_rows(rows)}
    assert len(batch) > 100
    for index, row in enumerate(rows):
        edits = batch[index].edits if index in batch else []
        for edit in edits:
            for finding in edit.findings:
                assert finding.length
                assert edit.text[finding.index : finding.index + finding.length] == finding.token
        assert [(f.rule, f.path, f.token) for e in edits for f in e.findings] == list_findings(row)


DEEPSEEK_EOS = "<｜end▁of▁sentence｜>"


@pytest.mark.parametrize(
    ("text", "token"),
    [
        (f"<｜User｜>tell<｜User｜>me<｜Assistant｜>Yes{DEEPSEEK_EOS}", "<｜User｜>"),
        (f"<｜User｜>tell<｜Assistant｜>me<｜Assistant｜>Yes{DEEPSEEK_EOS}", "<｜Assistant｜>"),
        (f"<｜User｜>Hi<｜Assistant｜>Yes.<｜User｜> It is.{DEEPSEEK_EOS}", "<｜User｜>"),
        ("[gMASK]<sop><|user|>Hi<|assistant|>That<|user|>is all.", "<|user|>"),
        ("<|user|>\nof <|system|>Peru<|end|>\n<|assistant|>\nYes<|end|>", "<|system|>"),
        ("<|start|>user<|message|>so tell<|channel|>me more<|end|>", "<|channel|>"),
    ],
)
def test_a_token_that_interrupts_content_is_the_only_finding(text, token):
    assert list_findings({"text": text}) == [("stray-token", "/text", token)]


@pytest.mark.parametrize(
    "text",
    [
        f"<｜User｜>tell a joke <｜Assistant｜> knock knock {DEEPSEEK_EOS}",
        "[gMASK]<sop><|user|>hi<|assistant|>hello<|user|>bye<|assistant|>bye",
        f"Be kind.Hello!{DEEPSEEK_EOS}<｜User｜>Hi<｜Assistant｜>Yes{DEEPSEEK_EOS}",
        "<s>[SYSTEM_PROMPT]Be kind.[/SYSTEM_PROMPT]Hello!</s>[INST]Hi[/INST]Yes</s>",
        "<s>[INST]Hi[/INST][INST]Quickly.[/INST]Yes</s>",
        "<|turn>user\nHi<turn|>\n<|turn>model\n<|tool_call>call:f{}<tool_call|><|tool_response>",
        "GPT4 Correct User: Hi<|end_of_turn|>GPT4 Correct Assistant: Yes<|end_of_turn|>",
        "<|prompter|>Hi<|endoftext|><|assistant|>Yes<|endoftext|>",
    ],
)
def test_turns_with_no_delimiting_whitespace_or_an_unusual_order_are_well_formed(text):
    assert list_findings({"text": text}) == []


def test_a_missing_end_between_alternating_speakers_is_not_a_stray_token():
    text = f"<｜User｜>hi<｜Assistant｜>yes<｜User｜>really<｜Assistant｜>yes{DEEPSEEK_EOS}"
    assert list_findings({"text": text}) == [("missing-eos", "/text", "yes")]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "1 + 1", "completion": "2<|im_end|>\n"},
        {"images": ["a.png"], "question": "<image>Why?", "prompt": "<image>Why? Think."},
        make_chat(("user", "<video>Why?"), video=["1.jpg", "2.jpg"]),
        make_chat(("user", "<|image_1|>\n<|image_2|>Why?"), images=["a.png", "b.png"]),
        make_chat(("user", "<image><image>"), images="['a.png', \"it's.png\"]"),
        make_chat(("user", "<image><image>"), images="['a.png'\n 'b.png']"),
    ],
)
def test_conventions_of_trainers_and_csv_writers_have_no_finding(row):
    assert list_findings(row) == []


def test_pairs_keyed_by_role_and_indented_json_cells_are_messages():
    row = {"conversation": [{"human": "a</s>b", "assistant": "c"}]}
    assert list_findings(row) == [("stray-token", "/conversation/0/human", "</s>")]
    cell = json.dumps(make_chat(("user", "a"), ("system", "b"))["messages"], indent=1)
    assert [rule for rule, *_ in list_findings({"messages": cell})] == ["turn-order"]
