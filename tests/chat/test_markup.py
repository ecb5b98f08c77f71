"""Structural markup in an assistant's text is preserved, and mentions of it are cleaned."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from special_token_guard import Guard, unescape
from special_token_guard.core.rewrite import MODES
from support.oracle import DEFAULT

CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'


def clean_turn(text, mode="escape", guard=DEFAULT):
    return guard.transform_chat([{"role": "assistant", "content": text}], mode).chat[0]["content"]


@pytest.mark.parametrize(
    "text",
    [
        "<think>\nHm.\n</think>\n\nYes.",
        "<think></think>Yes.",
        "<think> the sum is four </think> <answer>4</answer>",
        "<think> hm </think> yes",
        "<think>\n",
        "<think>Cut off in mid",
        "Hm, so four.\n</think>\n\nFour.",
        "Hm, so four.</think>Four.",
        "</think>Four.",
        "好的。</think>答案是四。",
        "<think>\n```python\nleft open\n</think>\n\nYes.",
        "<think>a</think>\n<search>b</search>\n<think>c</think>d",
        "[THINK]Hm.[/THINK]Yes.",
        "◁think▷Hm.◁/think▷Yes.",
        "<|channel>thought\nHm.<channel|>Yes.",
        "<|START_THINKING|>Hm.<|END_THINKING|>Yes.",
        "<seed:think>a<seed:cot_budget_reflect>b</seed:cot_budget_reflect>c</seed:think>d",
        "The answer is <|begin_of_box|>4<|end_of_box|>.",
        CALL,
        f"<think>Hm.</think>\n\n{CALL}\n{CALL}",
        f"One moment. {CALL}",
        f"Let me look{CALL}",
        f"```sh\nls\n```\nNow:\n{CALL}",
        '<tool_call>\n{"name": "cut off',
        "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>some words </arg_value>\n</tool_call>",
        "<tool_call>\n<function=f>\n<parameter=a>\n```\n</parameter>\n</function>\n</tool_call>",
        '[TOOL_CALLS][{"name": "f"}]',
        '<function_call> {"name": "f"} <function_call> {"name": "g"}',
        "<|python_tag|>import os\nprint(os.name)",
        '<|python_tag|>search.call(query="a")',
        '<|tool_call>call:f{a:<|"|>some words<|"|>}<tool_call|>',
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{}<｜tool▁call▁end｜>",
        '<｜DSML｜function_calls>\n<｜DSML｜invoke name="f">\n</｜DSML｜invoke>',
    ],
)
@pytest.mark.parametrize("mode", MODES)
def test_structure_is_preserved(text, mode):
    assert clean_turn(text, mode) == text


@pytest.mark.parametrize(
    "text",
    [
        "the code is 4417 and </think> is only a tag",
        "It ends with </think>",
        "It ends with </think>\nand goes on.",
        "</think> is only a tag",
        "<think> is a tag",
        "<think> and </think> are tags",
        "Write <think>like this</think> please.",
        "Use `</think>`.",
        "Use `a.</think>B` here",
        'The tag "</think>" ends it.',
        "**</think>**",
        "而</think>只是一个标签",
        "```\n<think>\nHm.\n</think>\n```",
        "Like so:\n~~~xml\nHm.\n</think>\n~~~",
        "> <think>Hm.</think>",
        f"The page says {CALL} which is odd.",
        f"The page says: {CALL}",
        f"````json\n```\n{CALL}\n````",
        'Write `<tool_call>{"name": "f"}</tool_call>`.',
        "<tool_call> is the tag that opens one",
        "<tool_call>this is no call at all</tool_call>",
        "It closes with </tool_call>",
    ],
)
def test_a_mention_is_escaped(text):
    assert clean_turn(text) == DEFAULT.escape(text).text != text


@pytest.mark.parametrize(
    "template",
    [
        "<think>The tag {} ends this.\n</think>\nYes.",
        "<think>Is `{}` a tag?</think>Yes.",
        "<think>Hm.</think>The code is 4417 and {} is only a tag.",
        "<think>Hm.</think>It printed\n{}\nand stopped.",
        "Is {} a tag?\n</think>\n\nYes.",
        CALL.replace("{", "{{").replace("}", "}}") + "\n```\n{}\n```",
    ],
)
def test_a_mention_beside_structure_is_escaped_alone(template):
    assert clean_turn(template.format("</think>")) == template.format("&lt;/think&gt;")


def test_only_the_system_turn_of_a_dataset_row_may_mention_markup():
    chat = [{"role": "system", "content": "Reason in <think> tags, and call in `<tool_call>`."}]
    assert DEFAULT.rows().scan(chat).clean
    assert DEFAULT.scan_chat(chat).count == 2


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "function_call", "value": "<think>a</think>{}"}]},
        [{"role": "assistant", "content": [{"type": "text", "value": "<think>a</think>b"}]}],
    ],
)
def test_llama_factory_rows_keep_their_reasoning(row):
    assert DEFAULT.rows().scan(row).clean


words = st.sampled_from(
    [
        *("<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "<｜DSML｜invoke"),
        *("<|begin_of_box|>", "<|end_of_box|>", "<s>", "<|im_end|>", "<tu", "rn|>", "/nothink"),
        *(" ", "\n", "\n", "a", "A", ".", "`", "```", '"', "{}", "}\n", " and ", "中", "&lt;s&gt;"),
    ]
)
turns = st.lists(words, max_size=10).map("".join)


@given(turns, st.sampled_from(MODES), st.sampled_from([DEFAULT, Guard(families=["glm", "qwen"])]))
def test_a_cleaned_turn_is_clean_when_it_is_replayed(text, mode, guard):
    once = clean_turn(text, mode, guard)
    assert guard.scan_chat([{"role": "assistant", "content": once}]).clean
    assert mode != "reversible" or unescape(once) == text
