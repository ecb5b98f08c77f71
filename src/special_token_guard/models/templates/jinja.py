"""Read a Jinja chat template as text, without running it.

The result is an outline of what the template prints: its literal text, with constants filled
in, and one placeholder character for each thing that only a request can supply.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ...core.errors import ModelError

# Noncharacters, which Unicode reserves for a program's internal use.
CONTENT = "\ufdd0"  # a message's text
ROLE = "\ufdd1"  # a message's role
VALUE = "\ufdd2"  # any other value
BRANCH = "\ufdd3"  # what follows is printed for one role, or as the generation prompt
BREAK = "\ufdd4"  # the two sides are not printed together
PLACEHOLDERS = CONTENT + ROLE + VALUE + BRANCH + BREAK

_MAX_CONSTANT_LENGTH = 128
ROLES = ("system", "user", "assistant", "tool")
_MAX_VARIANTS = 8  # the number of values tried for each variable

STRING_PATTERN = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_OPENER = re.compile(r"\{%[-+]?\s*raw\s*[-+]?%\}|\{[{%#]")
_BODY_PATTERNS = {
    "{{": re.compile(rf"""((?:{STRING_PATTERN}|[^'"}}]++|\}}(?!\}}))*+)\}}\}}""", re.S),
    "{%": re.compile(rf"""((?:{STRING_PATTERN}|[^'"%]++|%(?!\}}))*+)%\}}""", re.S),
    "{#": re.compile(r"(.*?)#\}", re.S),
    "raw": re.compile(r"(.*?)\{%[-+]?\s*endraw\s*[-+]?%\}", re.S),
}
_LEXEME = re.compile(
    rf"""(?P<string>{STRING_PATTERN})(?:\.format\((?P<arguments>[^()]{{0,200}})\))?
    | (?P<case>[|.]\s*(?:capitalize|title|upper|lower)\b(?:\(\))?)
    | (?P<filter>\|\s*\w+|\.[lr]?strip\(\))
    | (?P<name>\w+(?:\.get\(['"]\w+['"]\)|\.\w++(?!\()|\[(?:['"]\w+['"]|-?\w+)\])*+)
    | (?P<other>[^\s+~()])""",
    re.S | re.X,
)
_ESCAPE = re.compile(r"""\\(?:[nrt\\'"]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5})""")
_DELETION = re.compile(
    rf"""replace\(\s*({STRING_PATTERN}|[\w.]+)\s*,\s*(?:''|"")\s*[,)]
    | split\(\s*({STRING_PATTERN}|[\w.]+)\s*\)\s*\|\s*join\b(?!\(\s*['"][^'"])""",
    re.S | re.X,
)
ASSIGNMENT = re.compile(r"set\s+([\w.]+)\s*=(.*)", re.S)
_KEYWORDS = frozenset(("if", "else", "and", "or", "not", "in", "is"))
CONTENT_NAME = re.compile(r"^(?!reason|think).*content|^(?:system|user)_(?:message|prompt)$|^text$")


class Outline(NamedTuple):
    text: str  # the output, for each choice of the variables' values
    constants: dict[str, list[str]]
    text_with_roles: str  # the output with role names filled in, where it prints them
    stripped_directives: list[str]  # strings that the template deletes from a value


def build_outline(tags: list[tuple[str, str]], named_tokens: dict[str, str]) -> Outline:
    """Return the outline of the template that was parsed into `tags`.

    `named_tokens` holds the variables that the tokenizer passes to it, such as `bos_token`.
    """
    constants = {
        name: [text] for name, text in named_tokens.items() if len(text) <= _MAX_CONSTANT_LENGTH
    }
    for tag_type, body in tags:
        if tag_type == "{%" and (assignment := ASSIGNMENT.match(body)):
            for value in _evaluate_expression(assignment[2], constants, -1, ROLE).split(BREAK):
                values = constants.setdefault(assignment[1], [])
                if _is_constant(value) and value not in values and len(values) < _MAX_VARIANTS:
                    values.append(value)
    variant_count = max([1, *map(len, constants.values())])
    text = _merge_outputs(
        _render_outline(tags, constants, variant, ROLE) for variant in range(variant_count)
    )
    roles = ROLES if ROLE in text else ()
    text_with_roles = _merge_outputs(_render_outline(tags, constants, 0, role) for role in roles)
    stripped_directives = [
        _evaluate_expression(deletion[1] or deletion[2], constants, 0, ROLE)
        for tag_type, body in tags
        if tag_type
        for deletion in _DELETION.finditer(body)
    ]
    return Outline(
        text, constants, text_with_roles, list(filter(_is_constant, stripped_directives))
    )


def evaluate_constant(source: str, constants: dict[str, list[str]]) -> str | None:
    """Return the value of the expression `source`, or None if it is not constant."""
    value = _evaluate_expression(source, constants, 0, ROLE)
    return value if not value or _is_constant(value) else None


def _merge_outputs(outputs: Iterator[str]) -> str:
    """Join the distinct `BREAK`-separated segments of `outputs`."""
    return BREAK.join(
        dict.fromkeys(segment for output in outputs for segment in output.split(BREAK))
    )


def _is_constant(value: str) -> bool:
    return 0 < len(value) <= _MAX_CONSTANT_LENGTH and not any(p in value for p in PLACEHOLDERS)


def iter_tags(template: str) -> Iterator[tuple[str, str]]:
    """Yield `(opener, body)` for each tag in `template`, and `("", text)` between tags."""
    offset = depth = 0
    trim_characters = ""
    while opener := _OPENER.search(template, offset):
        tag_type = opener[0] if len(opener[0]) == 2 else "raw"
        body_match = _BODY_PATTERNS[tag_type].match(template, opener.end())
        if body_match is None:
            raise ModelError(f"the chat template is truncated: a {tag_type!r} is never closed")
        text, body = template[offset : opener.start()].lstrip(trim_characters), body_match[1]
        yield "", text.rstrip() if body.startswith("-") else text
        trim_characters = " \t\n" if body.endswith("-") else "" if tag_type == "{{" else "\n"
        offset = body_match.end()
        if tag_type == "raw":
            yield "", body
        elif tag_type != "{#":
            body = body.strip("-+").strip()
            yield tag_type, body
            if tag_type == "{%" and (block := re.match(r"(end)?(?:if|for|macro)\b", body)):
                depth += -1 if block[1] else 1
    if depth > 0:
        raise ModelError("the chat template is truncated: a block is never closed")
    yield "", template[offset:].lstrip(trim_characters)


def _render_outline(
    tags: list[tuple[str, str]], constants: dict[str, list[str]], variant: int, role: str
) -> str:
    """Return the output of `tags` for one `role`, using value number `variant` of each constant."""
    printed, unprinted = [], []
    role_branches: list[bool] = []  # for each open block, whether it branches on a role
    for tag_type, body in tags:
        if not tag_type:
            printed.append(body)
        elif tag_type == "{{":
            printed.append(_evaluate_expression(body, constants, variant, role))
        elif assignment := ASSIGNMENT.match(body):
            # Many templates build a turn in a variable and print it later.
            unprinted.append(_evaluate_expression(assignment[2], constants, variant, role))
        else:
            # A condition can name a token that the template parses but never prints.
            unprinted.append(_evaluate_expression(body, constants, variant, role))
            tests_role = bool(re.match(r"(?:el)?if\b.*(?:role\b|generation_prompt)", body, re.S))
            if re.match(r"(?:if|for)\b", body):
                role_branches.append(tests_role)
            elif body in ("endif", "endfor"):
                del role_branches[-1:]
            if tests_role or (body == "else" and any(role_branches[-1:])):
                printed.append(BRANCH)
            elif not body.startswith("if"):
                printed.append(BREAK)
    return BREAK.join(["".join(printed), *unprinted])


def _evaluate_expression(
    source: str, constants: dict[str, list[str]], variant: int, role: str
) -> str:
    """Return the outline of the expression `source`.

    Operands of `+` and `~` are concatenated. Any other operator becomes a `BREAK`.
    """
    parts = [""]
    for lexeme in _LEXEME.finditer(source):
        if lexeme["string"]:
            text = _ESCAPE.sub(_decode_escape, lexeme["string"][1:-1])
            if lexeme["arguments"]:
                for value in _evaluate_expression(
                    lexeme["arguments"], constants, variant, role
                ).split(BREAK)[:4]:
                    text = text.replace("{}", value, 1)
            parts.append(text)
        elif lexeme["case"]:
            parts[-1] = getattr(parts[-1], lexeme["case"].strip("|.()").strip())()
        elif lexeme["name"] and lexeme["name"] not in _KEYWORDS:
            parts.append(_resolve_name(lexeme["name"], constants, variant, role))
        elif not lexeme["filter"]:
            parts.append(BREAK)
    return "".join(parts)


def _decode_escape(escape: re.Match[str]) -> str:
    return escape[0].encode().decode("unicode_escape")


def _resolve_name(name: str, constants: dict[str, list[str]], variant: int, role: str) -> str:
    """Return the placeholder or constant value of the variable `name`."""
    attribute = re.findall(r"\w+", name)[-1]
    if attribute == "role":
        return role
    if CONTENT_NAME.search(attribute):
        return CONTENT
    values = constants.get(name)
    return values[variant % len(values)] if values else VALUE
