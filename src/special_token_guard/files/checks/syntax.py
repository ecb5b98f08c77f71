"""Checks that a text file in a syntax such as YAML has the same structure after its repair.

Each parser flattens a file into items. A string value is a `str`, and all else is a tuple. For the
YAML `a: [x, 1]` those are, in short,

    ("mapping",) ("key", "a") ("sequence",) "x" ("int", "1") ("end",) ("end",)

A repair may change a `str` as it would change that text alone, and must change no tuple.
"""

import ast
import configparser
import json
import os
import re
import tomllib
import warnings
from collections.abc import Callable, Iterator
from importlib import import_module
from itertools import zip_longest
from typing import Any
from xml.etree import ElementTree

from ...core.errors import MissingExtraError
from ...core.json_syntax import STRING_PATTERN
from ..results import FileError

type _Item = str | tuple[object, ...]
type _Parser = Callable[[str], Iterator[_Item]]

AS_TEXT_REMEDY = "edit or --exclude it, or pass --input-format text"

_JSON_EXTRAS = re.compile(rf"({STRING_PATTERN})|//.*|/\*(?s:.*?)(?:\*/|\Z)|,(?=\s*[\]}}])")
_FRONT_MATTER = re.compile(r"---\r?\n(.*?\n)---", re.DOTALL)
_PARSE_ERRORS = (ValueError, SyntaxError, configparser.Error)
# The syntaxes that have no parser here.
_UNPARSED_EXTENSIONS = frozenset(
    "c cc cpp cs cu dart go h hpp java js jsx cjs mjs ts tsx kt lua php pl r rb rs scala swift "  # noqa: SIM905
    "sh bash zsh ps1 bat sql tf hcl nix proto pbtxt textproto jsonnet hjson json5 gbnf "
    "vue svelte jl ex exs hs zig mm groovy gradle cmake mk dockerfile makefile".split()
)


def _flatten_value(value: Any) -> Iterator[_Item]:
    if isinstance(value, dict | list | tuple):
        yield type(value), len(value)
        for member in value.items() if isinstance(value, dict) else value:
            if isinstance(value, dict):
                yield "key", member[0]
                member = member[1]
            yield from _flatten_value(member)
    else:
        yield value if isinstance(value, str) else ("scalar", repr(value))


def _parse_json(text: str) -> Iterator[_Item]:
    """Parses JSON, which may have comments and trailing commas."""
    for _ in range(2):  # a comment may follow a trailing comma
        text = _JSON_EXTRAS.sub(lambda match: match[1] or " ", text)
    return _flatten_value(json.loads(text))


def _parse_toml(text: str) -> Iterator[_Item]:
    return _flatten_value(tomllib.loads(text))


def _parse_ini(text: str) -> Iterator[_Item]:
    parser = configparser.RawConfigParser(
        strict=False, allow_no_value=True, allow_unnamed_section=True
    )
    parser.read_string(text)
    return _flatten_value({name: dict(section) for name, section in parser.items()})


def _parse_python(text: str) -> Iterator[_Item]:
    with warnings.catch_warnings(action="ignore"):  # about the file's own escape sequences
        tree = ast.parse(text)
    for node in ast.walk(tree):
        yield (type(node),)
        for _, value in ast.iter_fields(node):
            if isinstance(node, ast.Constant) and isinstance(value, str):
                yield value
            elif not isinstance(value, ast.AST):
                yield ("field", len(value) if isinstance(value, list) else value)


def _parse_xml(text: str) -> Iterator[_Item]:
    for element in ElementTree.fromstring(text).iter():
        yield element.tag, len(element)
        yield from _flatten_value([element.attrib, element.text or "", element.tail or ""])


def _parse_yaml(text: str) -> Iterator[_Item]:
    """Parses YAML into events, so that no alias is expanded and no tag needs a constructor."""
    try:
        yaml = import_module("yaml")  # which has no type stubs
    except ImportError:
        raise MissingExtraError.for_extra("A repair of YAML", "data") from None
    resolver: Any = yaml.resolver.Resolver()
    expects_key: list[bool | None] = [None]  # for each open collection; None unless a mapping
    try:
        for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            yield type(event), getattr(event, "anchor", None), getattr(event, "tag", None)
            is_key = expects_key[-1]
            if isinstance(event, yaml.NodeEvent) and is_key is not None:
                expects_key[-1] = not is_key
            if isinstance(event, yaml.ScalarEvent):
                tag = resolver.resolve(yaml.ScalarNode, event.value, event.implicit)
                yield event.value if tag.endswith(":str") and not is_key else (tag, event.value)
            elif isinstance(event, yaml.CollectionStartEvent):
                expects_key.append(isinstance(event, yaml.MappingStartEvent) or None)
            elif isinstance(event, yaml.CollectionEndEvent):
                expects_key.pop()
    except yaml.YAMLError as error:
        raise ValueError(error) from None


def _parse_front_matter(text: str) -> Iterator[_Item]:
    match = _FRONT_MATTER.match(text)
    return _parse_yaml(match[1] if match else "")


_SYNTAXES: dict[str, tuple[str, _Parser]] = {
    extension: (name, parser)
    for name, parser, extensions in (
        ("YAML", _parse_yaml, "yaml yml cff"),
        ("TOML", _parse_toml, "toml"),
        ("INI", _parse_ini, "ini cfg conf env properties"),
        ("JSON", _parse_json, "jsonc json5 ipynb geojson jsonld har avsc webmanifest"),
        ("Python", _parse_python, "py pyi pyw"),
        ("XML", _parse_xml, "xml svg xsd xsl xslt plist rss atom xlf xliff tmx resx"),
    )
    for extension in extensions.split()
}


def _get_extension(name: str) -> str:
    """Returns the extension of `name`, or else its whole file name, as for `.env` or `Makefile`."""
    return os.path.basename(name).rpartition(".")[2].lower()


def has_syntax(name: str, head: str) -> bool:
    """Whether a file called `name` that starts with `head` needs `pair_string_values`."""
    return _get_extension(name) in _UNPARSED_EXTENSIONS or _choose_syntax(name, head) is not None


def _choose_syntax(name: str, head: str) -> tuple[str, _Parser] | None:
    extension = _get_extension(name)
    if extension in _SYNTAXES:
        return _SYNTAXES[extension]
    if extension in ("md", "mdx", "markdown", "qmd") and head.startswith("---"):
        return "YAML front matter", _parse_front_matter
    if extension != "txt" and head.startswith("<?xml"):
        return _SYNTAXES["xml"]
    if re.match(r"#!.*python", head):
        return _SYNTAXES["py"]
    return None


def pair_string_values(name: str, old: str, new: str) -> list[tuple[str, str]]:
    """Returns each string value of the file content `old`, with its counterpart in `new`.

    Raises `FileError` if anything else differs, or if there is no parser to tell. A file that did
    not parse before has no structure to keep.
    """
    syntax = _choose_syntax(name, old)
    old_items = None
    if syntax:
        syntax_name, parse = syntax
        front_matter = _FRONT_MATTER.match(old)
        if parse is _parse_front_matter and (not front_matter or new.startswith(front_matter[0])):
            return []  # PyYAML is not needed
        old_items = _try_parsing(parse, old)
    if old_items is None:
        if (extension := _get_extension(name)) in _UNPARSED_EXTENSIONS:
            raise FileError(
                f"no parser can check that this {extension} source survives a repair; "
                + AS_TEXT_REMEDY
            )
        return []
    if (new_items := _try_parsing(parse, new)) is None:
        raise FileError(f"would not parse as {syntax_name} after the repair; {AS_TEXT_REMEDY}")
    pairs = []
    for old_item, new_item in zip_longest(old_items, new_items):
        if isinstance(old_item, str) and isinstance(new_item, str):
            pairs.append((old_item, new_item))
        elif old_item != new_item:
            reason = f"the repair would change its {syntax_name} structure"
            raise FileError(f"{reason}; {AS_TEXT_REMEDY}")
    return pairs


def _try_parsing(parse: _Parser, text: str) -> list[_Item] | None:
    try:
        return list(parse(text))
    except MissingExtraError:  # which is a `ValueError` too
        raise
    except _PARSE_ERRORS:
        return None
    except RecursionError:
        raise FileError(f"is nested too deeply to check its repair; {AS_TEXT_REMEDY}") from None
