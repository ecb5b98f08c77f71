"""Find the operations of a Jinja template that reverse, slice or strip tags from a request's text.

A slice of a clean text is clean, but it may end inside a token that the next output completes:

    {{ m.content[:5] }}<end>                  harmless: no token continues with `<`
    {{ m.content[:5] }}{{ m.content[-5:] }}   `<|im_` and `end|>` become adjacent

So each tag is reduced to the operands that it prints, and `_OutputTracker` follows the end of the
output through the template's branches and loops.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from .jinja import ASSIGNMENT, CONTENT_NAME, STRING_PATTERN, evaluate_constant

type Tags = list[tuple[str, str]]

_REORDERING_FILTERS = "sort|unique|select|reject|shuffle"
_CANDIDATE = re.compile(
    rf"reverse|striptags|truncate|(?<!messages)\[[^][]*:|\|\s*(?:{_REORDERING_FILTERS})\b"
)
_JOIN = re.compile(r"(?:\s*\|\s*list)?\s*\|\s*join\b")
_AFFIX_TEST = re.compile(
    r"(?:el)?if\b(?!.*\b(?:or|not\s+\S+with)\b).*\.(?:starts|ends)with\(", re.S
)
_ARGUMENTS = rf"""\((?:{STRING_PATTERN}|[^()'"]|\((?:{STRING_PATTERN}|[^()'"])*+\))*+\)"""
_BOUND = r"""(?:[^][:'"]|\[[^][]*+\])*+"""
_LEXEME = re.compile(
    rf"""(?P<string>{STRING_PATTERN})
    | (?:\.get\(|(?<=[\w\])])\[)\s*['"](?P<key>\w+)['"][^][()]*+[])]
    | (?:\|\s*|\Afilter\s+|\.(?=\w+\()(?!format|join))(?P<filter>\w+)(?P<arguments>{_ARGUMENTS})?
    | \.(?P<attribute>\w+)
    | \[(?P<start>{_BOUND}):(?P<stop>{_BOUND})(?::(?P<step>{_BOUND}))?\]
    | (?<=[\w\])])(?P<index>\[{_BOUND}\])
    | (?P<name>\w+)
    | [^\s+~]""",
    re.S | re.X,
)
_CALL = re.compile(rf"(?<![.\w])(\w++)(?=({_ARGUMENTS}))")
_ARGUMENT = re.compile(rf"""(?:{STRING_PATTERN}|{_ARGUMENTS}|[^,])++""")
# A list, a mapping, a comparison or a function's result is not the text that it is computed from.
_COMPUTED_VALUE = re.compile(
    r"(?<![\w\])])\[|\{|split\(|(?:\A|[^|.\s]\s)\s*(?!if|else|or|and)\w+\("
)
_TEXT_FIELDS = ("text", "name", "description", "arguments", "title", "reasoning", "thinking")
_MAX_PASSES = 4  # the number of assignments or macro calls through which text is followed


class _Operand(NamedTuple):
    literal: str = ""
    is_text: bool = False  # from the request
    is_content: bool = False  # from a message's content, which is also followed through variables
    is_list: bool = False  # the result of `split`
    start_slice: str = ""  # the operation that removed the start of the text
    end_slice: str = ""


type _Alternatives = list[list[_Operand]]  # the runs of operands that an expression may print


@dataclass(frozen=True)
class _Boundary:
    """What the output so far may end with."""

    has_token_prefix: bool = False
    end_slice: str = ""  # a slice that may have ended inside a token

    def merge_boundary(self, other: _Boundary) -> _Boundary:
        return _Boundary(
            self.has_token_prefix or other.has_token_prefix, self.end_slice or other.end_slice
        )


class SliceAnalysis:
    """Whether one template reverses text, and which of its other operations can form a token."""

    def __init__(self, tags: Tags, constants: dict[str, list[str]]) -> None:
        self.reverses_text = False
        self._constants = constants
        self._unsafe_operation = ""
        self._follows_affix_test = False  # the tag is in a branch on `startswith` or `endswith`
        self._variables: dict[str, _Operand] = {}
        self._parameters = {
            macro[1]: re.findall(r"(?:^|,)\s*(\w+)", macro[2])
            for tag_type, body in tags
            if tag_type == "{%" and (macro := re.match(r"macro\s+(\w+)\s*\((.*)", body, re.S))
        }
        has_candidate = any(tag_type and _CANDIDATE.search(body) for tag_type, body in tags)
        self._tags = tags if has_candidate else []
        self._values: list[_Alternatives] = []  # for each tag
        for _ in range(_MAX_PASSES):
            previous_variables = dict(self._variables)
            self._values = [self._evaluate_tag(*tag) for tag in self._tags]
            if self._variables == previous_variables:
                break

    def find_unsafe_operation(self, spellings: Collection[str]) -> str:
        """Return an operation that can form one of `spellings` from clean text, or ""."""
        has_slice = any(o.start_slice or o.end_slice for v in self._values for a in v for o in a)
        if self._unsafe_operation or not has_slice:
            return self._unsafe_operation
        return _OutputTracker(spellings).find_unsafe_slice(self._tags, self._values)

    def _record_operation(self, operation: str) -> None:
        self._unsafe_operation = self._unsafe_operation or operation

    def _evaluate_tag(self, tag_type: str, body: str) -> _Alternatives:
        if not tag_type:
            return [[_Operand(body)] if body else []]
        if tag_type == "{%" and not body.startswith(("set", "for", "filter")):
            self._follows_affix_test = bool(_AFFIX_TEST.match(body))
            return []
        for name, arguments in _CALL.findall(body):
            values = _ARGUMENT.findall(arguments[1:-1])
            for parameter, value in zip(self._parameters.get(name, ()), values, strict=False):
                # Variables have no scope here, so following every call would mark nearly all.
                if "content" in value:
                    self._assign_variable(parameter, self._evaluate_expression(value))
        if assignment := ASSIGNMENT.match(body):
            alternatives = self._evaluate_expression(assignment[2])
            if not _COMPUTED_VALUE.search(re.sub(STRING_PATTERN, "''", assignment[2])):
                self._assign_variable(re.sub(r"\A.*\.", ".", assignment[1]), alternatives)
            return alternatives
        return self._evaluate_expression(body)

    def _assign_variable(self, name: str, alternatives: _Alternatives) -> None:
        for operands in alternatives:
            if any(operand.is_content for operand in operands):
                known = self._variables.get(name, _Operand())
                self._variables[name] = _Operand(
                    is_text=True,
                    is_content=True,
                    start_slice=known.start_slice or operands[0].start_slice,
                    end_slice=known.end_slice or operands[-1].end_slice,
                )

    def _evaluate_expression(self, source: str) -> _Alternatives:
        """Return the runs of concatenated operands in `source`, except those of conditions."""
        runs: _Alternatives = [[_Operand(is_text=True)] * source.startswith("filter ")]
        groups: list[int] = []  # for each open parenthesis, the index of its first run
        targets: _Alternatives = runs[:]  # the runs to which a filter or subscript applies
        is_condition = False
        for lexeme in _LEXEME.finditer(source):
            if lexeme["name"] in ("if", "else") or (is_condition and lexeme[0] not in "()"):
                is_condition = lexeme["name"] != "else"
                runs.append([])
            elif lexeme["string"] or lexeme["name"] not in (None, "or", "and", "in", "not", "is"):
                runs[-1] += self._read_operand(lexeme[0])
                targets = runs[-1:]
            elif lexeme[0] == "(":
                groups.append(len(runs) - 1)
            elif lexeme[0] == ")":
                targets = runs[groups.pop() if groups else -1 :][-8:]
            elif lexeme.lastgroup and not lexeme["name"]:
                for run in filter(None, targets):
                    run[-1] = self._apply_operation(run[-1], lexeme)
            else:
                runs.append([])
        return list(filter(None, runs)) or [[]]

    def _read_operand(self, source: str) -> Iterator[_Operand]:
        if source in self._variables or (source != "text" and CONTENT_NAME.search(source)):
            yield self._variables.get(source, _Operand(is_text=True, is_content=True))
        elif (literal := evaluate_constant(source, self._constants)) != "":
            yield _Operand(literal or (source[1:-1] if source[0] in "'\"" else ""))

    def _apply_operation(self, operand: _Operand, lexeme: re.Match[str]) -> _Operand:
        if field := lexeme["key"] or lexeme["attribute"]:
            is_content = "content" in field
            value = _Operand(is_text=is_content or field in _TEXT_FIELDS, is_content=is_content)
            return self._variables.get(f".{field}", value)
        name, arguments = lexeme["filter"], lexeme["arguments"] or ""
        if name == "map" and (mapped := re.match(r"""\(\s*['"](\w+)""", arguments)):
            name, operand = mapped[1], operand._replace(is_text=True)
        if name == "striptags":
            self._record_operation(name)
        if not operand.is_text or name in ("length", "count", "int", "selectattr", "rejectattr"):
            return _Operand(operand.literal)
        if operand.is_list or name in ("split", "rsplit", "splitlines"):
            is_element = lexeme["index"] or name in ("join", "first", "last")
            return operand._replace(is_list=not is_element)
        step = (lexeme["step"] or "").strip()
        is_joined = _JOIN.match(lexeme.string, lexeme.end())
        is_reordered = is_joined and name in _REORDERING_FILTERS.split("|") and not arguments
        if step not in ("", "1", "-1") or is_reordered:
            self._record_operation(lexeme[0])
        if name == "reverse" or step == "-1":
            self.reverses_text = True
            operand = operand._replace(start_slice=operand.end_slice, end_slice=operand.start_slice)
        if self._follows_affix_test:  # the slice removes a constant, as a deletion does
            return operand
        if (lexeme["start"] or "").strip() not in ("", "0"):
            operand = operand._replace(start_slice=lexeme[0])
        if name == "truncate" or (lexeme["stop"] or "").strip():
            operand = operand._replace(end_slice=lexeme[0])
        return operand


class _OutputTracker:
    """Finds a slice whose neighbour in the output can complete one of `spellings`."""

    def __init__(self, spellings: Collection[str]) -> None:
        self._prefixes = {text[:end] for text in spellings for end in range(1, len(text))}
        self._suffixes = {text[start:] for text in spellings for start in range(1, len(text))}
        self._max_length = max(map(len, spellings), default=0)
        self._joined_spellings = "\0".join(text[1:] for text in spellings)
        self._loop_ends: dict[int, _Boundary] = {}
        self._unsafe_slice = ""

    def find_unsafe_slice(self, tags: Tags, values: list[_Alternatives]) -> str:
        for _ in range(2):  # the second pass starts each loop as the first one ended it
            self._follow_output(tags, values)
        return self._unsafe_slice

    def _follow_output(self, tags: Tags, values: list[_Alternatives]) -> None:
        boundary = _Boundary()
        blocks: list[tuple[int, _Boundary, _Boundary]] = []  # tag index, entry, earlier branches
        for index, (tag_type, body) in enumerate(tags):
            keyword = "".join(re.findall(r"\A[a-z]+", body)) if tag_type == "{%" else ""
            if tag_type != "{%":
                boundary = self._print_alternatives(values[index], boundary)
            elif keyword == "set":
                self._print_alternatives(values[index], _Boundary())
            elif keyword in ("if", "for", "macro"):
                blocks.append((index, boundary, _Boundary()))
                boundary = _Boundary() if keyword == "macro" else boundary
                boundary = boundary.merge_boundary(self._loop_ends.get(index, boundary))
            elif keyword in ("elif", "else") and blocks:
                start, entry, branches = blocks.pop()
                skipped = entry if keyword == "elif" else _Boundary()
                blocks.append((start, skipped, branches.merge_boundary(boundary)))
                boundary = entry
            elif keyword in ("endif", "endfor", "endmacro") and blocks:
                start, entry, branches = blocks.pop()
                if keyword == "endfor":
                    self._loop_ends[start] = boundary.merge_boundary(branches)
                boundary = (
                    entry
                    if keyword == "endmacro"
                    else boundary.merge_boundary(entry).merge_boundary(branches)
                )

    def _print_alternatives(self, alternatives: _Alternatives, entry: _Boundary) -> _Boundary:
        result = _Boundary()
        for operands in alternatives:
            boundary = entry
            for operand in operands:
                boundary = self._print_operand(operand, boundary)
            result = result.merge_boundary(boundary)
        return result

    def _print_operand(self, operand: _Operand, boundary: _Boundary) -> _Boundary:
        if operand.is_text:
            self._record_operation(boundary.end_slice)
            self._record_operation(operand.start_slice * boundary.has_token_prefix)
            return _Boundary(True, operand.end_slice)
        text = operand.literal
        lengths = range(1, min(len(text), self._max_length) + 1)
        if boundary.end_slice and any(text[:length] in self._suffixes for length in lengths):
            self._record_operation(boundary.end_slice)
        has_prefix = any(text[-length:] in self._prefixes for length in lengths)
        if boundary.end_slice and text and text in self._joined_spellings:
            return replace(boundary, has_token_prefix=True)  # `text` may be inside the token
        return _Boundary(has_prefix)

    def _record_operation(self, operation: str) -> None:
        self._unsafe_slice = self._unsafe_slice or operation
