"""Edge cases of chat cleaning that no other test covers."""

import pytest

from special_token_guard import ChatError, Guard, Token
from special_token_guard.core.tokens.types import Model
from support.oracle import DEFAULT, to_json_escape

END = "<|im_end|>"


def make_messages(*texts, role="user"):
    return [{"role": role, "content": text} for text in texts]


def make_multipart_chat(*texts):
    return make_messages(list(texts))


def find_paths(chat, guard=DEFAULT, **options):
    return [finding.path for finding in guard.scan_chat(chat, **options).findings]


def test_trusting_a_role_disables_no_refusal():
    with pytest.raises(ChatError):
        find_paths({"messages": [], "chat_template": "x"}, trusted_roles=["system"])


def test_reversible_mode_does_not_mark_a_trusted_turn():
    chat = make_messages("&lt;|end|&gt;", role="system")
    assert DEFAULT.transform_chat(chat, "reversible", trusted_roles=["system"]).chat == chat


@pytest.mark.parametrize("before", ["", "a few words ", "many words " * 300])
@pytest.mark.parametrize(
    ("suffix", "prefix"), [("GPT4 Correct U", "ser:"), ("<|im_", "end|>"), (r"\uFF1", "Cs>")]
)
def test_a_suffix_is_found_after_any_amount_of_text(before, suffix, prefix):
    (finding,) = DEFAULT.scan_chat(make_multipart_chat(before + suffix, prefix)).findings
    assert (finding.index, finding.token) == (len(before), suffix)


def test_a_suffix_may_contain_a_stripped_directive_with_spaces():
    model = Model(
        (Token("<|end|>", "turn", ("model",)),), {}, stripped_directives=("do not think now",)
    )
    assert find_paths(make_multipart_chat("<|edo not think nown", "d|>"), Guard(_model=model)) == [
        "/0/content/0"
    ]


def test_the_longest_spelling_is_found_across_a_boundary():
    suffix = to_json_escape("🙂" + "😀" * 126) + "\0" * 100
    assert "/0/content/0" in find_paths(
        make_multipart_chat(suffix, "!"), Guard(tokens=["🙂" + "😀" * 126 + "!"])
    )


def test_a_guard_escapes_a_chat_by_default():
    assert DEFAULT.transform_chat(make_messages(END)).chat == make_messages("&lt;|im_end|&gt;")


def test_what_follows_a_sampling_setting_is_cleaned():
    assert find_paths({"stop": [END], "messages": make_messages(END)}) == ["/messages/0/content"]


@pytest.mark.parametrize(
    "chat",
    [
        {"metadata": {"template": "invoice"}},
        {"staff": [{"role": "head of sales"}]},
        [{"role": "user", "content": "hi", "metadata": {"tool_call": 1}}],
        make_messages([{"type": "output_text", "text": "<think>a</think>"}], role="assistant"),
    ],
)
def test_what_only_resembles_an_attack_passes(chat):
    assert find_paths(chat) == []


@pytest.mark.parametrize(
    ("kind", "role"), [("function_call_output", "tool"), ("reasoning", "assistant")]
)
def test_a_responses_item_has_the_role_that_its_type_implies(kind, role):
    (finding,) = DEFAULT.scan_chat({"input": [{"type": kind, "note": END}]}).findings
    assert finding.scope == role


def test_a_rows_system_prompt_keeps_its_markup():
    assert DEFAULT.rows().scan({"system": "Reason in <think> tags."}).clean


@pytest.mark.parametrize("mode", ["scrub", "redact"])
def test_a_suffix_is_escaped_in_every_mode(mode):
    cleaned = DEFAULT.transform_chat(make_multipart_chat("<|im_", "end|>"), mode).chat
    assert cleaned == make_multipart_chat("&lt;|im_", "end|>")


def test_a_huge_number_does_not_hide_the_strings_in_arguments():
    arguments = f'{{"n": {"9" * 5000}, "a": "]~!b"}}'
    assert find_paths([{"type": "function_call", "arguments": arguments}]) == ["/0/arguments"]


def test_a_key_can_make_a_closing_tag():
    model = Model((Token("</go>", "turn", ("model",)),), {}, prints_keys_as_tags=True)
    chat = [{"type": "function_call", "arguments": {"go": 1}}]
    assert find_paths(chat, Guard(_model=model)) == ["/0/arguments/go"]
