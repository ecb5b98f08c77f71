"""MkDocs hooks that let the same Markdown files work on GitHub and in the built site."""

import re
from pathlib import Path

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
SOURCE_PATTERNS = ("*.md", "docs/*.md", "examples/*.py", "LICENSE", "action.yml")
# GitHub would print a mkdocstrings directive as text, so the pages put each in an HTML comment.
COMMENTED_DIRECTIVE = re.compile(r"^<!-- (::: .*?) -->$", re.MULTILINE | re.DOTALL)
TABLE_ROW = re.compile(r"^\|.*", re.MULTILINE)
CODE_SPAN = re.compile(r"(`+).+?\1")


def on_files(files, config):
    """Give the site the repository's layout, so that links into and out of `docs/` resolve."""
    theme_files = [file for file in files if file.src_dir != config.docs_dir]
    source_files = [
        File(path.relative_to(ROOT), str(ROOT), config.site_dir, config.use_directory_urls)
        for pattern in SOURCE_PATTERNS
        for path in sorted(ROOT.glob(pattern))
    ]
    return Files([*theme_files, *source_files])


def on_page_markdown(markdown, **_):
    """Convert `markdown` from GitHub's dialect, and uncomment its mkdocstrings directives."""
    markdown = TABLE_ROW.sub(unescape_code_pipes, markdown)
    return COMMENTED_DIRECTIVE.sub(r"\1\n", markdown)


def unescape_code_pipes(row_match):
    """Remove the backslash that GitHub requires before a pipe in a table's code span."""
    return CODE_SPAN.sub(lambda span: span[0].replace(r"\|", "|"), row_match[0])
