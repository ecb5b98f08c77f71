"""Text stored by the `reversible` mode decodes the same, whatever is added to the registry."""

import hashlib

import pytest

from special_token_guard import Guard, unescape
from special_token_guard.core.tokens import registry
from special_token_guard.core.tokens.table import READABLE

ALL_FAMILIES_GUARD = Guard(families=list(registry.get_family_sources()))


def test_the_readable_spellings_are_those_of_the_first_release():
    digest = hashlib.sha256(" ".join(sorted(READABLE.split())).encode()).hexdigest()
    assert digest.startswith("2db5954637a18e13")


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        ("<|im_end|> <tool_call> [INST]", "&lt;|im_end|&gt; &lt;tool_call&gt; &#91;INST&#93;"),
        ("<unused12>", "&lt;unused12&gt;"),
        ("<image>", "&#0060;image&#0062;"),
        ("&lt;s&gt;", "&#0038;lt;s&gt;"),
        # The first release did not know this token, and so stored its entities unchanged.
        ("&lt;longcat_user&gt;", "&lt;longcat_user&gt;"),
        ("<longcat_user>", "&#0060;longcat_user&#0062;"),
    ],
)
def test_stored_forms_are_stable(text, stored):
    assert ALL_FAMILIES_GUARD.transform(text, "reversible").text == stored
    assert unescape(stored) == text


def test_every_token_round_trips():
    for token in ALL_FAMILIES_GUARD.tokens:
        text = f"a {token.text.replace('{N}', '7')} b"
        stored = ALL_FAMILIES_GUARD.transform(text, "reversible").text
        assert ALL_FAMILIES_GUARD.scan(stored).clean and unescape(stored) == text
