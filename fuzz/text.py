"""Fuzz the matcher, the modes and the streams against the guarantees.

pip install atheris && python fuzz/text.py -max_total_time=300
"""

import json
import sys
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
with atheris.instrument_imports(include=["special_token_guard"]):
    from special_token_guard import Guard, unescape
    from special_token_guard.core.rewrite import MODES

from support.oracle import (
    DEFAULT,
    GUARDS,
    build_text_from_bytes,
    find_live_tokens,
    split_at,
    warm_up_guard,
)

# The tokens of ChatML share their second letter, which has a search of its own.
ALL_GUARDS = [*GUARDS, warm_up_guard(Guard(families=["chatml"]))]


def check_guarantees(data):
    if len(data) < 4:
        return
    guard, mode = ALL_GUARDS[data[0] % len(ALL_GUARDS)], MODES[data[1] % len(MODES)]
    text = build_text_from_bytes(data[4:])
    cleaned = guard.transform(text, mode).text
    assert guard.scan(cleaned).clean
    assert guard is not DEFAULT or not find_live_tokens(cleaned)
    assert "".join(guard.transform_stream(split_at(text, data[2:4]), mode)) == cleaned
    if mode == "reversible":
        assert unescape(cleaned) == text
    assert isinstance(json.loads(guard.transform(json.dumps(text), mode).text), str)
    assert guard.scan(quotation := guard.quote(text)).clean and guard.quote(quotation) == quotation
    first, second, third = split_at(text, data[2:4])
    prompt = DEFAULT.format("{a}{b}[e~[{c}", a=first, b=second, c=third)
    assert [finding.token for finding in DEFAULT.scan(prompt).findings] == ["[e~["]


if __name__ == "__main__":
    atheris.Setup([*sys.argv, "-max_len=64", "-timeout=20"], check_guarantees)
    atheris.Fuzz()
