"""The docs' Python examples run, their links resolve, and the public API has docstrings."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import pytest

import special_token_guard

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def extract_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def extract_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def build_page_parameter(page):
    downloads_model = "HuggingFaceTB/" in "".join(extract_examples(page))
    return pytest.param(page, id=page.name, marks=[pytest.mark.network] if downloads_model else [])


# The recipes need servers and frameworks, so heavy tests run them.
@pytest.mark.parametrize(
    "page",
    [build_page_parameter(p) for p in PAGES if extract_examples(p) and p.name != "recipes.md"],
)
def test_examples_run(page):
    source = "\n".join(extract_examples(page))
    assert "assert " in source
    exec(compile(source, page.name, "exec"), {"__name__": "example"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in extract_anchors(target), (path, anchor)


@pytest.mark.parametrize(
    "module", ["guard", "shortcuts", "core.results", "core.streams", "chat.cleaner"]
)
def test_docstring_examples_run(module):
    result = doctest.testmod(importlib.import_module(f"special_token_guard.{module}"))
    assert result.attempted and not result.failed


@pytest.mark.parametrize("name", special_token_guard.__all__)
def test_every_public_name_has_a_docstring(name):
    public = getattr(special_token_guard, name)
    members = vars(public).items() if inspect.isclass(public) else ()
    public_members = [
        m for n, m in members if n[0] != "_" and (inspect.isroutine(m) or type(m) is property)
    ]
    assert all(member.__doc__ for member in (public, *public_members))


def list_documented_names():
    """Return the dotted path in each mkdocstrings directive of the API reference."""
    return re.findall(r"^<!-- ::: (\S+)", (ROOT / "docs/api.md").read_text("utf-8"), re.M)


def extract_imported_names(text):
    """Return the dotted path of each name that `text` imports from this package."""
    imports = re.findall(r"^ *from (special_token_guard\S*) import (\([^)]*|.*)", text, re.M)
    return {
        f"{module}.{name}"
        for module, names in imports
        for name in re.findall(r"(?:^|[(,])\s*(\w+)", names.partition("#")[0])
    }


def test_api_reference_covers_exported_and_imported_names():
    expected = {f"special_token_guard.{name}" for name in special_token_guard.__all__}
    for path in [*PAGES, *ROOT.glob("examples/*.py")]:
        expected |= extract_imported_names(path.read_text("utf-8"))
    assert "special_token_guard.asgi.GuardMiddleware" in expected
    assert expected - set(list_documented_names()) == set()


def test_api_reference_lists_each_name_without_mkdocs():
    visible_text = re.sub(r"<!--.*?-->", "", (ROOT / "docs/api.md").read_text("utf-8"), flags=re.S)
    paths = [path for path in list_documented_names() if ".models.served." not in path]
    assert [path for path in paths if path.rpartition(".")[2] + "`" not in visible_text] == []
