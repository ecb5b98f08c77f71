"""Find a model's tokenizer files and dispatch each one to the reader for its format."""

import mmap
import os
import re
from pathlib import Path

from ...core.errors import ModelError
from ...core.json_syntax import parse_json
from ..vocabulary import FormatError, Vocabulary
from . import gguf, huggingface, sentencepiece

MAX_FILE_BYTES = 256 * 2**20  # Gemma's tokenizer.json, among the largest, is 33 MB

TOKENIZER_FILES = (
    "tokenizer.json",
    "tekken.json",
    "tokenizer.model",
    "tokenizer.model.v*",
    "spiece.model",
    "spm.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
# GLM-4 and Llama 3 call a table of tiktoken ranks "tokenizer.model". It lists no control token.
_TIKTOKEN_RANKS = re.compile(rb"[A-Za-z0-9+/=]+ 0\r?\n")
_JSON_START = re.compile(rb"(?:\xef\xbb\xbf|\xff\xfe)?\s*\{(?![{%#])")
# Text with a Jinja or Go tag. A SentencePiece model has control bytes before any "{{".
_TEMPLATE_START = re.compile(rb"[^\x00-\x08\x0e-\x1f]*?\{[{%]")


def read_vocabulary(source: str) -> Vocabulary:
    """Return the vocabulary of the file or directory at the path `source`."""
    vocabulary = Vocabulary()
    path = Path(os.path.expanduser(source))
    try:
        if not source or not path.exists():
            raise ModelError(
                f"no such file or directory: {source!r}; use hf://owner/name for a model on the "
                "Hub, or http://host:port for a server"
            )
        for file in _list_source_files(path):
            try:
                _read_file(file, vocabulary)
            except FormatError as error:
                if file == path or not isinstance(error, gguf.NoVocabularyError):
                    raise ModelError(f"cannot read {str(file)!r}: {error}") from None
    except OSError as error:
        name = error.filename or source
        raise ModelError(f"cannot read {str(name)!r}: {error.strerror}") from None
    return vocabulary


def _list_tokenizer_files(directory: Path) -> list[Path]:
    # Not `glob`: it silently skips dangling symlinks and unreadable directories.
    template_directory = directory / "additional_chat_templates"
    paths = sorted(
        [
            *directory.iterdir(),
            *(template_directory.iterdir() if template_directory.is_dir() else ()),
        ]
    )
    return [path for pattern in TOKENIZER_FILES for path in paths if path.match(pattern)]


def _list_source_files(path: Path) -> list[Path]:
    """Return the files to read for `path`. A file with a standard name brings its siblings."""
    if not path.is_dir():
        return (
            _list_tokenizer_files(path.parent) if any(map(path.match, TOKENIZER_FILES)) else [path]
        )
    files = _list_tokenizer_files(path) + sorted(path.glob("*.gguf"))
    if all(map(_is_template, files)):
        raise ModelError(
            f"{str(path)!r} contains no tokenizer.json, tokenizer_config.json, tekken.json, "
            "SentencePiece model or GGUF file"
        )
    return files


def _is_template(file: Path) -> bool:
    return file.name == "chat_template.json" or file.suffix == ".jinja"


def _read_file(path: Path, vocabulary: Vocabulary) -> None:
    if path.exists() and not path.is_file():  # opening a named pipe would hang
        raise FormatError("it is not a regular file")
    with path.open("rb") as file:
        if file.peek(4).startswith(gguf.MAGIC):
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                return gguf.read_header(mapped, vocabulary)
        if path.stat().st_size > MAX_FILE_BYTES:
            raise FormatError(
                "it is over 256 MB, too large for a tokenizer; pass the model's directory"
            )
        _parse_file(file.read(), path.name, vocabulary)


def _parse_file(data: bytes, name: str, vocabulary: Vocabulary) -> None:
    """Add the contents of `data`, from the file `name`, to `vocabulary`.

    The format is detected by content: the extensions of Ollama's blobs and Mistral's `.model.v7` do
    not identify it.
    """
    if data.startswith(b"version https://git-lfs"):
        raise FormatError("it is a Git LFS pointer; run `git lfs pull`")
    if not data:
        raise FormatError("the file is empty")
    is_json = name.endswith(".json") or _JSON_START.match(data)
    if name.endswith(".jinja") or (not is_json and _TEMPLATE_START.match(data)):
        try:
            vocabulary.templates.append(data.decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise FormatError("the template is not UTF-8") from None
    elif is_json:
        try:
            huggingface.read_document(parse_json(data), vocabulary, name)
        except ValueError as error:
            raise FormatError(f"its JSON is truncated or damaged ({error})") from None
    elif data[:1] == data[2:3] == b"\n":  # protobuf tags of the first piece and its spelling
        sentencepiece.read_proto(data, vocabulary)
    elif not _TIKTOKEN_RANKS.match(data):
        raise FormatError(
            "it is not a tokenizer file (JSON, GGUF, tekken or SentencePiece) or a chat template"
        )
