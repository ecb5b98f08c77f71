"""Imports point inward, and the inner layers do no I/O.

Each check returns its violations, and also runs on a package that breaks the rule.
"""

import ast
import sys
from collections import Counter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import special_token_guard

PACKAGE = Path(special_token_guard.__file__).parent
# Every top-level package and module. Each may import only those before it.
LAYERS = [
    "core", "chat", "models", "lint", "options", "guard", "shortcuts", "__init__", "processes",
    "files", "policy", "integrations", "asgi", "proxy", "audit", "cli", "__main__",
]  # fmt: skip
IO_FREE_LAYERS = ["core", "chat", "lint", "policy"]
IO_MODULES = {
    "asyncio", "http", "io", "mmap", "multiprocessing", "os", "pathlib", "shutil", "socket",
    "subprocess", "tempfile",
}  # fmt: skip
OPTIONAL_MODULES = {"hyperscan"}  # the `fast` extra, imported only where it is installed


def get_layer(path, package):
    return path.relative_to(package).parts[0].removesuffix(".py")


def iter_imports(package):
    """Each module's layer, with the parts of each absolute name that it imports."""
    for path in package.rglob("*.py"):
        layer = get_layer(path, package)
        parent = ".".join(path.parent.relative_to(package.parent).parts)
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((layer, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), parent)
                yield from ((layer, [*module.split("."), alias.name]) for alias in node.names)


def find_unmatched_layers(package, layers):
    """Layers that exist and are not listed, or are listed and do not exist."""
    return {get_layer(path, package) for path in package.rglob("*.py")} ^ set(layers)


def find_outward_imports(package, layers):
    violations = set()
    for layer, (root, *names) in iter_imports(package):
        if root == package.name:
            imported = names[0] if names and names[0] in layers else "__init__"
            if layers.index(imported) > layers.index(layer):
                violations.add((layer, imported))
    return violations


def find_io_imports(package, io_free_layers):
    allowed = (sys.stdlib_module_names - IO_MODULES) | OPTIONAL_MODULES | {package.name}
    return {
        (layer, root)
        for layer, (root, *_) in iter_imports(package)
        if layer in io_free_layers and root not in allowed
    }


def test_every_layer_is_listed_and_exists():
    assert find_unmatched_layers(PACKAGE, LAYERS) == set()
    assert set(IO_FREE_LAYERS) <= set(LAYERS)


def test_imports_point_inward():
    assert find_outward_imports(PACKAGE, LAYERS) == set()


def test_the_inner_layers_have_no_dependency_and_no_io():
    assert find_io_imports(PACKAGE, IO_FREE_LAYERS) == set()


def test_no_directory_has_more_than_15_modules():
    module_counts = Counter(path.parent for path in PACKAGE.rglob("*.py"))
    assert {directory for directory, count in module_counts.items() if count > 15} == set()


@pytest.fixture
def make_package(tmp_path):
    """A package whose layer `inner` has `source` in a nested subpackage."""

    def write_modules(source):
        (tmp_path / "sample/inner/nested").mkdir(parents=True)
        (tmp_path / "sample/inner/nested/module.py").write_text(source)
        (tmp_path / "sample/outer.py").touch()
        return tmp_path / "sample"

    return write_modules


@pytest.mark.parametrize(
    ("source", "imported"),
    [
        ("from ...outer import name", "outer"),
        ("from ... import outer", "outer"),
        ("def load():\n    import sample.outer", "outer"),
        ("from ... import PublicName", "__init__"),
    ],
)
def test_an_outward_import_in_a_subpackage_is_found(make_package, source, imported):
    layers = ["inner", "__init__", "outer"]
    assert find_outward_imports(make_package(source), layers) == {("inner", imported)}


@pytest.mark.parametrize("module", ["os", "numpy"])
def test_io_or_a_dependency_in_a_subpackage_is_found(make_package, module):
    assert find_io_imports(make_package(f"import {module}"), ["inner"]) == {("inner", module)}


def test_a_renamed_layer_is_found(make_package):
    assert find_unmatched_layers(make_package(""), ["inner", "old"]) == {"old", "outer"}
