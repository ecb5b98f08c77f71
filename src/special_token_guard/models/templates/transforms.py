"""Find what a template does to text before printing it, and which input that turns into a token.

A template that prints `content | replace("(", "<")` makes `<end>` of `(end>`. So `(end>` is a
*preimage* of that token, and is guarded too. A change of case needs no list of preimages, since
the matcher can fold case. Deletions are in `jinja.py`, and slices in `slicing.py`.
"""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ...core.errors import ModelError
from .jinja import ASSIGNMENT, STRING_PATTERN, evaluate_constant

type Substitution = tuple[str, str]  # the old text and the new

MAX_PREIMAGES = 20_000
MAX_SUBSTITUTIONS = 200
_MIN_FRAGMENT_LENGTH = 4

_CASE = "lower|upper|title|capitalize|casefold|swapcase"
_OPERAND = rf"{STRING_PATTERN}|[\w.]++"
# The alternatives without a named group consume what is no transform of untrusted, printed text.
_OPERATION = re.compile(
    rf"""(?:\brole\b|['"]role['"][\])])(?:\s*[|.]\s*(?:{_CASE}|trim|replace\([^()]*\))(?:\(\))?)*+
    | (?P<joiner>{STRING_PATTERN})\.join\([^()]{{0,200}}?\.split\(\s*(?P<split>{_OPERAND})?\s*\)
    | (?:{STRING_PATTERN})
    | (?:[|.]|\Afilter)\s*(?P<case>{_CASE})\b(?:\(\))?+
        (?![\s)]*(?:[=!]=|(?:not\s+)?in\b|\.(?:starts|ends)with))
    | (?:\b(?:map|attr)\(|\[)\s*['"](?P<named_case>{_CASE})['"](?:\]\(|\s*\))
    | \b(?:replace\(|map\(\s*['"]replace['"]\s*,)
        \s*(?:old\s*=\s*)?(?P<old>{_OPERAND})\s*,\s*(?:new\s*=\s*)?(?P<new>{_OPERAND})\s*[,)]
    | \bsplit\(\s*(?P<separator>{_OPERAND})?\s*\)\s*\|\s*join\b(?:\(\s*(?P<glue>{_OPERAND})\s*\))?
    """,
    re.S | re.X,
)
# Only these letters have an ASCII upper case or case fold that `lower` and NFKD do not give.
_SHARP_S, _DOTLESS_I = "\u00df", "\u0131"
_SUBSTITUTIONS_BY_CASE = {
    "upper": [(_DOTLESS_I, "I"), (_SHARP_S, "SS")],
    "swapcase": [(_DOTLESS_I, "I"), (_SHARP_S, "SS")],
    "title": [(_DOTLESS_I, "I"), (_SHARP_S, "Ss")],
    "capitalize": [(_DOTLESS_I, "I"), (_SHARP_S, "Ss")],
    "casefold": [(_SHARP_S, "ss")],
}
# A value from a fixed set: `'a' if CONDITION else 'b'`, or `x if x in ['a', 'b'] else 'b'`.
_ENUMERATION = re.compile(
    rf"""(?:{STRING_PATTERN})(?:\s+if\b(?:(?!else\b).)*+else\s+(?:{STRING_PATTERN}))?
    | (\w+)\s+if\s+(?:\1\s+is\s+defined\s+and\s+)?
        \1\s+in\s+\[(?:{STRING_PATTERN}|[\s,])*+\]\s+else\s+(?:{STRING_PATTERN})""",
    re.S | re.X,
)
_UNCOMPARED_NAME = re.compile(rf"{STRING_PATTERN}|\b(\w++)(?!\s*[=!]=)", re.S)
# Escaping could spell a preimage that has an entity, or a part of one at either end.
_ENTITY = re.compile(r"&(?:[lg]t|#\d+);|\A(?:[lg]?t|#?\d*);|&(?:[lg]t?|#\d*)?\Z")


class Transforms(NamedTuple):
    case_methods: list[str]  # names of `str` methods
    substitutions: list[Substitution]  # in the order of the source

    @property
    def deletions(self) -> list[str]:
        return [old for old, new in self.substitutions if not new]

    def changes_case_to(self, spelling: str) -> bool:
        """Return whether a case method can turn some other text into `spelling`."""
        return spelling.lower() != spelling.upper() and any(
            method == "swapcase"
            or any(getattr(prefix + spelling, method)().endswith(spelling) for prefix in ("", "a"))
            for method in self.case_methods
        )

    def find_preimages(self, spelling: str) -> list[str]:
        """Return the other texts that the substitutions turn into text containing `spelling`."""
        substitutions = [(old, new) for old, new in self.substitutions if new]
        if self.case_methods:  # the case may change before or after a substitution
            substitutions += [
                (old, variant)
                for old, new in substitutions
                for variant in (new.lower(), new.upper())
                if variant != new
            ]
        # A macro runs later than its position in the source suggests, so both orders are tried.
        stages = [*substitutions[::-1], *substitutions[1:]]
        if self.changes_case_to(spelling):
            stages += [
                s for name in self.case_methods for s in _SUBSTITUTIONS_BY_CASE.get(name, ())
            ]
        texts = {spelling: None}
        for old, new in stages:
            for text in list(texts):
                for preimage in _iter_preimages(text, old, new):
                    if spelling not in preimage:
                        texts[preimage] = None
                    check_preimage_count(texts)
        preimages = list(texts)[1:]
        if any(map(_ENTITY.search, preimages)):
            return [_find_fragment(spelling), *(p for p in preimages if not _ENTITY.search(p))]
        return preimages


def check_preimage_count(preimages: Collection[str]) -> None:
    if len(preimages) > MAX_PREIMAGES:
        raise ModelError(f"the model's replacements turn over {MAX_PREIMAGES:,} texts into tokens")


def find_transforms(
    templates: list[tuple[list[tuple[str, str]], dict[str, list[str]]]],
) -> Transforms:
    """Return the transforms in `templates`, each of which is its parsed tags and its constants."""
    case_methods: list[str] = []
    substitutions: list[Substitution] = []
    for tags, constants in templates:
        enumerated_names = _find_enumerated_names(tags)
        printable_names = _find_printable_names(tags)
        for tag_type, body in tags:
            is_condition = tag_type == "{%" and re.match(r"(?:el)?if\b", body)
            receiver = re.fullmatch(r"(\w+)\s*\|\s*\w+", body)
            if not tag_type or is_condition or (receiver and receiver[1] in enumerated_names):
                continue
            target = _get_assignment_target(body)
            if target and target not in printable_names:
                continue
            for operation in _OPERATION.finditer(body):
                if method := operation["case"] or operation["named_case"]:
                    case_methods.append(method)
                elif operation.lastgroup or operation[0].startswith("split("):
                    substitutions += _iter_substitutions(operation, constants)
    substitutions = list(dict.fromkeys(substitutions))
    if len(substitutions) > MAX_SUBSTITUTIONS:
        raise ModelError(f"the chat template is over the limit of {MAX_SUBSTITUTIONS} replacements")
    return Transforms(list(dict.fromkeys(case_methods)), substitutions)


def _get_assignment_target(body: str) -> str | None:
    """Return the variable that the tag `body` sets, or None. An attribute is not a variable."""
    assignment = ASSIGNMENT.match(body)
    return assignment[1] if assignment and "." not in assignment[1] else None


def _find_printable_names(tags: list[tuple[str, str]]) -> set[str]:
    """Return the names that `tags` use outside their own assignment, except to compare them."""
    names = set[str]()
    for body in (body for tag_type, body in tags if tag_type):
        names |= set(_UNCOMPARED_NAME.findall(body)) - {_get_assignment_target(body)}
    return names


def _find_enumerated_names(tags: list[tuple[str, str]]) -> set[str]:
    """Return the variables that `tags` set outside any block, and only to values of a fixed set."""
    enumerated, others, depth = set[str](), set[str](), 0
    for body in (body for tag_type, body in tags if tag_type == "{%"):
        if block := re.match(r"(end)?(?:if|for|macro)\b", body):
            depth += -1 if block[1] else 1
        elif assignment := ASSIGNMENT.match(body):
            is_enumerated = not depth and _ENUMERATION.fullmatch(assignment[2].strip())
            (enumerated if is_enumerated else others).add(assignment[1])
    return enumerated - others


def _iter_substitutions(
    operation: re.Match[str], constants: dict[str, list[str]]
) -> Iterator[Substitution]:
    """Yield the substitutions of a `replace` call, or of a `split` whose result is joined."""
    old = operation["old"] or operation["split"] or operation["separator"]
    new = evaluate_constant(
        operation["new"] or operation["joiner"] or operation["glue"] or "''", constants
    )
    # Without an argument, `split` splits at whitespace.
    for old_text in [evaluate_constant(old, constants)] if old else " \t\n\r":
        if old_text and new is not None and old_text != new:
            yield old_text, new


def _iter_preimages(text: str, old: str, new: str, start: int = 0) -> Iterator[str]:
    """Yield `text` with `old` for each non-empty set of the occurrences of `new` from `start`.

    An occurrence may extend past either end of `text`.
    """
    if set(new).isdisjoint(text):
        return
    for index in range(start or 1 - len(new), len(text)):
        begin, end = max(index, 0), index + len(new)
        if new.startswith(text[begin:end], begin - index):
            preimage = text[:begin] + old + text[end:]
            yield preimage
            yield from _iter_preimages(preimage, old, new, begin + len(old))


def _find_fragment(spelling: str) -> str:
    """Return `spelling` without its brackets, for a template that decodes escaped brackets."""
    fragment = max(re.split(r"[<>\[\]]", spelling), key=len)
    if fragment == spelling or len(fragment) < _MIN_FRAGMENT_LENGTH:
        raise ModelError(
            f"the chat template decodes HTML entities, so the token {spelling!a} cannot be escaped"
        )
    return fragment
