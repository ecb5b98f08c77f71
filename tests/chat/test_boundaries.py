"""Tokens that form across string boundaries are escaped only where a template could join them."""

import json
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from special_token_guard import ChatError, Guard
from special_token_guard.core.rewrite import MODES
from special_token_guard.core.tokens.types import Model, Token
from support.oracle import (
    DEFAULT,
    GUARDS,
    TOKENS,
    find_live_tokens,
    fragments,
    hostile_text,
    split_at,
)


def make_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def make_user(content):
    return make_message("user", content)


def make_call(arguments):
    return make_message(
        "assistant", "", tool_calls=[{"function": {"name": "f", "arguments": arguments}}]
    )


def find_paths(chat, guard=DEFAULT, **options):
    return [finding.path for finding in guard.scan_chat(chat, **options).findings]


# Pairs of functions: put segments where a template's loop prints them adjacent, and extract them.
LOOPS = {
    "content": (lambda segments: [make_user(segments)], lambda chat: chat[0]["content"]),
    "messages": (
        lambda segments: list(map(make_user, segments)),
        lambda chat: [m["content"] for m in chat],
    ),
    "calls": (
        lambda segments: [make_message("assistant", "", tool_calls=segments)],
        lambda chat: chat[0]["tool_calls"],
    ),
    "nested lists": (
        lambda segments: {"extra": [[segment] for segment in segments]},
        lambda chat: [inner for (inner,) in chat["extra"]],
    ),
    "an argument": (
        lambda segments: [make_call({"q": segments})],
        lambda chat: chat[0]["tool_calls"][0]["function"]["arguments"]["q"],
    ),
    "an argument in JSON text": (
        lambda segments: [make_call(json.dumps(segments))],
        lambda chat: json.loads(chat[0]["tool_calls"][0]["function"]["arguments"]),
    ),
    "keys": (
        lambda segments: [make_message("tool", dict.fromkeys(segments, 0))],
        lambda chat: list(chat[0]["content"]),
    ),
}


@given(
    st.sampled_from(TOKENS),
    st.lists(st.integers(0, 99), min_size=1, max_size=20),
    st.sampled_from(list(LOOPS)),
    st.sampled_from(MODES),
)
def test_a_token_split_across_a_loop_is_cleaned(token, cut_indices, loop, mode):
    build_chat, extract_segments = LOOPS[loop]
    cleaned = DEFAULT.transform_chat(
        build_chat(list(filter(None, split_at(token, cut_indices)))), mode
    ).chat
    assert not find_live_tokens("".join(extract_segments(cleaned)))
    assert DEFAULT.scan_chat(cleaned).clean


def test_keys_spell_two_tokens_at_once():
    (message,) = DEFAULT.transform_chat(
        [make_message("tool", {"a [e": 0, "~[\n]~": 0, "b]b": 0})]
    ).chat
    assert not find_live_tokens("".join(message["content"]))


@pytest.mark.parametrize("suffix", ["</div>", "a[0]", "PHP", "a <s", "a </s", "a <", "C:\\", "##"])
@pytest.mark.parametrize(
    "arguments", [{"sep": "\\"}, {"sep": "/"}, {"sep": "/" * 80, "t": "\\u00"}]
)
@pytest.mark.parametrize("encode", [dict, json.dumps])
def test_a_suffix_that_nothing_completes_is_clean(suffix, arguments, encode):
    chat = [
        make_user(suffix),
        make_call(encode(arguments)),
        make_message("tool", suffix),
        make_user("/" * 70),
    ] * 5
    assert find_paths(chat) == []


@pytest.mark.parametrize(
    "chat",
    [
        [make_user("a <|im_"), make_message("assistant", "What?"), make_user("end|>")],
        [make_user("end|>"), make_user("a <|im_")],
        [make_user("a <s"), make_message("tool", "ok"), make_user("> quoted")],
        [make_message("system", "a <s"), make_user("hi"), make_message("assistant", "> quoted")],
        [
            make_user("a <"),
            make_message("assistant", "", tool_calls=[{"name": "think"}]),
            make_message("tool", "> ok"),
        ],
        [make_call({"op": "<", "unit": "s", "other": ">"})],
        [make_call({"order": ["<", ">", "s", "think"]})],
        [make_call({"letters": list("the <b>quick</b> brown fox")})],
        [make_call({"letters": list(string.printable)})],
        {"messages": [make_user("a <s")], "tools": [{"parameters": {"enum": ["<", ">"]}}]},
    ],
)
def test_strings_that_no_template_joins_are_clean(chat):
    assert find_paths(chat) == []


@pytest.mark.parametrize(
    ("chat", "path"),
    [
        ([make_user("a <s"), make_user("> b")], "/1/content"),
        ([make_user("a <s"), make_message("assistant", " "), make_user("> b")], "/2/content"),
        (
            [make_user("a <s"), make_message("user", "", title="skipped"), make_user("> b")],
            "/2/content",
        ),
        (
            [
                make_user("a <s"),
                make_message("user", [{"text": "skipped"}], value="too"),
                make_user(">"),
            ],
            "/2/content",
        ),
        (
            [
                make_user("a <|im_"),
                make_message("assistant", "<think>cut</think>"),
                make_user("end|>"),
            ],
            "/2/content",
        ),
        ([make_user("a <|im_"), make_message("tool", "dropped"), make_user("end|>")], "/2/content"),
        (
            [make_message("system", "a </"), make_user("hi"), make_message("system", "s>")],
            "/2/content",
        ),
        ([make_user("end|> hi"), make_message("system", "moved to the top <|im_")], "/1/content"),
        ({"messages": [make_user("s> hi")], "system": "a <"}, "/messages/0/content"),
        ({"messages": [make_user("a <|im_")], "documents": ["end|>"]}, "/messages/0/content"),
        ([make_message("assistant", "end|>", reasoning_content="<|im_")], "/0/reasoning_content"),
        ([make_message("user", "|> hi", name="a <|", id="im_end")], "/0/name"),
        ([make_message("user", "hi", name="a<s")], "/0/name"),
    ],
)
def test_the_finding_is_at_the_escape_target(chat, path):
    (finding,) = DEFAULT.scan_chat(chat).findings
    assert (finding.path, finding.cause) == (path, "seam")


def test_a_suffix_is_completed_only_by_a_token_of_the_same_model():
    tokens = tuple(
        Token(text, "turn", ("a", "b")[index:][:1]) for index, text in enumerate(("<s>", ">go"))
    )
    assert find_paths([make_user("a <s")]) == []
    assert find_paths([make_user("a <s")], Guard(_model=Model(tokens, {}))) == ["/0/content"]
    assert find_paths([make_user("a <s")], Guard(tokens=[">go"])) == ["/0/content"]


messages = st.builds(
    make_message,
    st.sampled_from(["user", "assistant", "system", "tool"]),
    fragments() | hostile_text() | st.lists(fragments(), max_size=2),
)


@given(st.lists(messages, min_size=2, max_size=4), st.sampled_from(MODES), st.sampled_from(GUARDS))
def test_a_message_is_cleaned_the_same_whatever_follows_it(chat, mode, guard):
    assert guard.transform_chat(chat, mode).chat[:-1] == guard.transform_chat(chat[:-1], mode).chat


def test_over_the_step_budget_every_completable_suffix_is_escaped():
    cleaned = DEFAULT.transform_chat([make_user(["<", "a]", *"s>" * 5000])]).chat[0]["content"]
    assert cleaned[:2] == ["&lt;", "a]"]


def test_over_the_step_budget_a_trusted_suffix_is_refused():
    chat = [make_message("system", "<"), make_user(list("s>" * 5000))]
    with pytest.raises(ChatError, match="too many strings") as caught:
        DEFAULT.scan_chat(chat, trusted_roles=["system"])
    assert caught.value.path == "/0/content"


def test_a_partial_finding_has_a_cause():
    chat = [make_user("<s> <|im_" + "\0" * 300), make_call({"/think": 1})]
    causes = [finding.cause for finding in DEFAULT.scan_chat(chat).findings]
    assert list(dict.fromkeys(causes)) == [None, "padding", "brackets"]
