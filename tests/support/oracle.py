"""Strategies for hostile text, and an oracle that shares no logic with the matcher.

The oracle undoes each obfuscation, then searches for substrings.
"""

import re
import unicodedata

from hypothesis import strategies as st

from special_token_guard import Guard
from special_token_guard.core.tokens.types import Model

TOKENS = [
    *("<|im_start|>", "<|im_end|>", "<s>", "</s>", "[INST]", "[/INST]", "<<SYS>>", "<</SYS>>"),
    *("]~b]", "[e~[", "]~!b[", ">>TITLE<<", "<think>", "</think>", "<SPECIAL_12>"),
    *("<｜User｜>", "｜DSML｜", "<｜DSML｜invoke", '<|"|>', "### Input:", "GPT4 Correct User:"),
    *("◁think▷", "〈|EOS|〉", "<|turn>", "<channel|>", "[img-3]", "<tool_call>"),
]
DIRECTIVES = ["/think", "/no_think", "/system_override"]
INVISIBLE = ["\u200b", "\0", "\xad", "\ufeff", "\U000e0041", "\ufe0f", "\udc80", "\udcef", "\x1b"]
NOISE = [
    *(" ", "\n", "\r\n", "a", "é", "中", "😀", "\u0338", '"', "\\", "\\\\", "/", "&", ";", "#"),
    *(
        "system",
        "user ",
        "developer\r\n",
        "'s",
        "u003c",
        "\\u003e",
        "op",
        "/nothink",
        "\\u00",
        "\\n",
        "\\ud835",
        "\\b",
    ),
    *("[REDACTED:chatml]", "&lt;", "&gt;", "&#91;", "&#93;", "&#0060;", "&#0038;", "|end|", "INST"),
    *("/quiet", "[x]", " shh", "<", "|IM_END|>", "s>", "/" * 17, "\u200b" * 130, "\\" * 129),
]


def to_full_width(character):
    return chr(ord(character) + 0xFEE0) if "!" <= character <= "~" else character


def to_json_escape(character, backslashes=1):
    units = character.encode("utf-16-be", "surrogatepass").hex()
    return "".join("\\" * backslashes + "u" + code for code in re.findall("....", units))


def to_math_bold(character):
    return chr(ord(character) - ord("A") + 0x1D400) if "A" <= character <= "Z" else character


@st.composite
def stripped_directives(draw):
    nested = draw(st.sampled_from(DIRECTIVES))
    for outer in draw(st.lists(st.sampled_from(DIRECTIVES), max_size=2)):
        index = draw(st.integers(1, len(outer) - 1))
        nested = outer[:index] + nested + outer[index:]
    return nested


@st.composite
def obfuscated_tokens(draw):
    """A token with up to three of its characters obfuscated or padded."""
    characters = list(draw(st.sampled_from(TOKENS)))
    for index in draw(st.sets(st.integers(0, len(characters) - 1), max_size=3)):
        character = draw(st.sampled_from([str, to_full_width, to_math_bold]))(characters[index])
        backslashes = draw(st.sampled_from([0, 0, 1, 2]))
        if backslashes:
            character = to_json_escape(character, backslashes)
        padding = st.one_of(
            st.just(""), st.sampled_from([*INVISIBLE, "\\u200B"]), stripped_directives()
        )
        characters[index] = (draw(padding) if index else "") + character
    return "".join(characters)


@st.composite
def fragments(draw):
    source = draw(st.one_of(st.sampled_from(TOKENS + DIRECTIVES), obfuscated_tokens()))
    index = draw(st.integers(0, len(source)))
    return draw(st.sampled_from([source, source[:index], source[index:]]))


segments = st.one_of(fragments(), st.sampled_from(NOISE + INVISIBLE))


@st.composite
def hostile_text(draw):
    """Concatenated fragments and noise, nested between the halves of tokens."""
    text = "".join(draw(st.lists(segments, max_size=6)))
    for token in draw(st.lists(st.sampled_from(TOKENS), max_size=2)):
        index = draw(st.integers(1, len(token) - 1))
        text = draw(segments) * draw(st.booleans()) + token[:index] + text + token[index:]
    return text


def build_text_from_bytes(data):
    """Decode fuzzer `data`: each byte selects a character, a token, half of one, or noise."""
    halves = [half for token in TOKENS for half in (token[:2], token[2:])]
    words = [*TOKENS, *halves, *DIRECTIVES, *INVISIBLE, *NOISE, *"＜｜［\u2329𝐆≯"]
    words += [*map(to_json_escape, "<>|[/"), *map(chr, range(32, 127))]
    return "".join(words[byte % len(words)] for byte in data)


def split_at(text, indices):
    bounds = [0, *sorted(index % (len(text) + 1) for index in indices), len(text)]
    return [text[start:end] for start, end in zip(bounds, bounds[1:], strict=False)]  # noqa: RUF007


def decode_json(text):
    text = re.sub(r"\\+u([0-9a-fA-F]{4})", lambda match: chr(int(match[1], 16)), text)
    return re.sub(r'\\+([/"])', r"\1", text)


def drop_invisible(text):
    return re.sub("|".join(INVISIBLE), "", text)


def drop_directives(text):
    for _ in range(3):
        text = re.sub("|".join(DIRECTIVES), "", text)
    return text


def find_live_tokens(text):
    """Return the tokens in `text`, as it is or after any processing that may follow cleaning."""
    forms = {text, decode_json(text)}
    for step in (
        drop_invisible,
        lambda form: unicodedata.normalize("NFKC", form),
        lambda form: unicodedata.normalize("NFKD", form),
        drop_directives,
    ):
        forms |= set(map(step, forms))
    return {token for token in TOKENS for form in forms if token in form}


def warm_up_guard(guard):
    """Return `guard` after scanning enough text for it to compile its prefilter patterns."""
    starts = "".join({token.text[0] for token in guard.tokens} | set("<＜［gGP𝐆\\"))
    guard.scan(starts * 200)
    return guard


DEFAULT = warm_up_guard(Guard())
MODEL_DIRECTIVES = ("/quiet", "[x]", " shh", "\r\n")
MODEL = Model(Guard(families=["chatml", "llama2"]).tokens, {}, True, True, True, MODEL_DIRECTIVES)
GUARDS = [
    warm_up_guard(Guard(_model=MODEL)),
    DEFAULT,
    warm_up_guard(Guard(heuristic=True)),
    warm_up_guard(Guard(families=["qwen", "minimax", "vicuna"], allow=["<think>"])),
    warm_up_guard(
        Guard(min_severity="high", tokens=["/nothink", "eop", "a\\b", "end\n\nof", "é|"])
    ),
]
