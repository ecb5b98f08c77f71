"""List the control tokens that a server's source spells and the registry lacks.

    python scripts/missing_tokens.py DIRECTORY...

A directory is a checkout, an unpacked wheel or an installed package of vLLM, vllm-omni, SGLang or
llama.cpp. Each line names a file and the spellings first seen in it. The exit code is 1 if there
are any.

This is a heuristic, so read the file before adding a spelling to `core/tokens/table.py`. Put one
that is no token into `NOT_TOKENS`.
"""

import ast
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from special_token_guard import Guard
from special_token_guard.core.tokens import registry

# These patterns are tokens in any context: <|x|> <｜x｜> <x|> [|x|] ◁x▷ </｜X｜x>
DISTINCTIVE_TOKEN = re.compile(
    r"</?[|｜][\w/][\w▁:/.|｜-]{0,60}>|<[\w/:]{1,60}\|>|\[\|\w{1,60}\|\]|◁/?\w{1,60}▷"
    r"|<##\w{1,60}##>|<__\w{1,60}__>"
)
# These are often placeholders in help text, so they count only in a string with little other text.
TAG = re.compile(r"(?<!<)</?[A-Za-z]+[_:][\w:]{1,60}>|\[/?[A-Z]+_[A-Z_]{1,60}\]")
ALL_FAMILIES_GUARD = Guard(families=list(registry.get_family_sources()))
MAX_EXTRA_CHARACTERS = 12
STRING_LITERAL = re.compile(r'"((?:[^"\\\n]|\\.)*)"')
SKIPPED_DIRECTORIES = {
    "examples",
    "fixtures",
    "ggml",
    "multimodal_gen",
    "test",
    "tests",
    "third_party",
    "vendor",
}
NOT_TOKENS = {
    # placeholders in messages
    *("<bench_type>", "<method_name>", "<n_levels>", "<shared_expert>", "<MODEL_URL>"),
    *("<something_else>", "<|name|>"),
    # sentinels that never reach a tokenizer, and names in a template's comments
    *("<REASONING_CONTENT_PLACEHOLDER>", "<|NONE|>", "<|final|>", "<|placeholder|>"),
    "<|USER_INPUT_MARKER|>",
    # an example in a prompt
    "<|Subject1|>",
}


def iter_strings(path: Path) -> Iterator[str]:
    source = path.read_text("utf-8", errors="replace")
    if path.suffix == ".jinja":
        yield source
    elif path.suffix != ".py":
        yield from STRING_LITERAL.findall(source)
    elif "<" in source or "[" in source:
        try:
            with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
                nodes = list(ast.walk(ast.parse(source)))
        except SyntaxError:  # written for a newer Python than this one
            yield from STRING_LITERAL.findall(source)
            return
        docstrings = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and id(node) not in docstrings:
                yield str(node.value)


def iter_spellings(path: Path) -> Iterator[str]:
    for text in iter_strings(path):
        yield from DISTINCTIVE_TOKEN.findall(text)
        yield from (
            tag for tag in TAG.findall(text) if len(text.strip()) < len(tag) + MAX_EXTRA_CHARACTERS
        )


def is_known(spelling: str) -> bool:
    return spelling in (finding.token for finding in ALL_FAMILIES_GUARD.scan(spelling).findings)


def iter_source_files(directory: Path) -> Iterator[Path]:
    for path in sorted(directory.rglob("*")):
        is_source = path.suffix in (".py", ".cpp", ".h", ".jinja") and path.is_file()
        if is_source and SKIPPED_DIRECTORIES.isdisjoint(path.relative_to(directory).parts):
            yield path


def main(directories: list[Path]) -> int:
    files = [list(iter_source_files(directory)) for directory in directories]
    if not files or not all(files):
        print(__doc__, file=sys.stderr)
        return 2
    missing: set[str] = set()
    for path in (path for group in files for path in group):
        found = dict.fromkeys(iter_spellings(path))
        new = [s for s in found if not (s in missing or s in NOT_TOKENS or is_known(s))]
        if new:
            print(f"{path}: {' '.join(new)}")
            missing.update(new)
    print(f"{len(missing)} missing, in {sum(map(len, files)):,} files", file=sys.stderr)
    return 1 if missing else 0


if __name__ == "__main__":
    sys.exit(main([Path(argument) for argument in sys.argv[1:]]))
