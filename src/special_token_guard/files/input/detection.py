"""Detects the format of a file, and decides whether it is read, skipped or refused.

The file name or `--input-format` selects the format, since a file's author could manipulate content
sniffing. The first bytes never exempt a file. They raise an error if that format would miss the
text, and for a name that says nothing, they can select a format that also decodes it.
"""

import codecs
import os
import re
from functools import lru_cache
from typing import NamedTuple

from ...core.errors import OptionError
from .compression import CHUNK_BYTES, COMPRESSION_NAMES


def _index_by_extension(**groups: str) -> dict[str, str]:
    return {extension: name for name, group in groups.items() for extension in group.split()}


_DATASETS = _index_by_extension(
    json="json", jsonl="jsonl ndjson jsonlines", csv="csv", tsv="tsv",
    parquet="parquet pq", arrow="arrow arrows feather ipc",
)  # fmt: skip
_DOCUMENTS = _index_by_extension(
    pdf="pdf", docx="docx docm dotx dotm", pptx="pptx pptm ppsx ppsm potx", xlsx="xlsx xlsm xltx",
    xls="xls", odt="odt ott", odp="odp otp odg otg", ods="ods ots", epub="epub",
)  # fmt: skip
_MARKUP = _index_by_extension(
    html="html htm shtml",
    xml="xml xhtml xht svg rss atom rdf opml kml nxml tei tmx xlf xliff dita fb2 resx fodt",
)
_MAIL = _index_by_extension(eml="eml mht mhtml", mbox="mbox mbx")
# A `.lzma` file is an archive of one member here, since its blocks cannot be concatenated.
_ARCHIVES = _index_by_extension(
    zip="zip whl egg jar war ear aar apk nupkg vsix xpi kmz npz",
    tar="tar tgz tbz tbz2 txz tzst tlz crate gem", lzma="lzma",
)  # fmt: skip
_KINDS = _DATASETS | _DOCUMENTS | _MARKUP | _MAIL | _ARCHIVES
_COMPRESSIONS = _index_by_extension(gz="gz gzip", zst="zst zstd", xz="xz", bz2="bz2")

# These hold no text for a model.
_SKIPPED_TYPES = _index_by_extension(
    images="png jpg jpeg gif webp avif heic heif jxl jp2 bmp ico icns tif tiff tga psd exr",
    media="mp3 wav aiff flac ogg ogv opus m4a aac mp4 m4v mov mkv avi webm mpg mpeg wmv flv",
    fonts="ttf otf ttc woff woff2 eot pfb",
    weights="bin safetensors gguf ggml pt pth ckpt onnx tflite keras mlmodel pb model",
    code="exe dll so dylib o a rlib rmeta class dex pyc pyo pyd wasm mo",
    metadata="ds_store stg-tmp",
)
_SKIPPED_NAMES = r"tf_model.*\.h5|.*\.weights\.h5|flax_model.*\.msgpack|thumbs\.db"
_EXECUTABLE_SIGNATURE = rb"\x7fELF|!<arch>\n|[\xce\xcf]\xfa\xed\xfe|\xca\xfe\xba\xbe|MZ[\x90x]\0"
_IMAGE_SIGNATURE = rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a"
_NUMERIC_NPY_SIGNATURE = rb"(?s)\x93NUMPY.{4,6}\{'descr': '[<>|][biufc]\d"

# A file with one of these extensions is text, whatever bytes it contains.
_TEXT_EXTENSIONS = _index_by_extension(
    prose="txt text md markdown mdx rst adoc tex log html htm",
    prompts="prompt prompty jinja jinja2 j2 tmpl tpl template hbs mustache",
    code="yaml yml toml ini cfg conf ipynb py js ts sh sql",
)
# The start of a file that a parser would decode, such as a `.plist` or a page saved by `wget`.
_MARKUP_START = rb"(?i)(?:\xef\xbb\xbf)?\s*<(?:(\?xml\s)|!doctype\s+html|html[\s>])"
_YAML_FOLD = rb"\\[xuU][0-9A-F]{2,8}\\\r?\n"  # `yaml.dump` can split a token after an escape
_MBOX_START = rb"From \S+ .*\n[!-9;-~]+:"
_DECODABLE_FIRST_BYTES = b"<F\xef \t\r\n"
_MIN_BINARY_BYTES = 64  # of control characters and invalid bytes, in the first 64 kB
_BINARY_BYTES = bytes({*range(0x20), 0x7F} - {*b"\t\n\r\f\x1b"})
MIN_DISTINCTIVE_CHARACTERS = 6  # a shorter token occurs in random bytes by chance

# These can contain text, but have no reader.
_UNSUPPORTED_TYPES = _index_by_extension(
    archive="lz4 br 7z rar cab deb rpm dmg iso cpio zipx lz lzo z zz zlib snappy sz",
    database="sqlite sqlite3 db duckdb mdb accdb lance lmdb ldb sst",
    data="npy pkl pickle joblib h5 hdf5 msgpack bson orc avro tfrecord tfrecords rds sav dta "
    "mds mat rdata sas7bdat cbor",
    document="doc dot ppt pps xlsb pages numbers msg pst one xps djvu mobi azw3 chm",
)
_REMEDIES = {
    "archive": "is an archive with no reader; unpack it and scan the files, then --exclude it",
    "database": "is a database; export its tables as CSV or JSON Lines, then --exclude it",
    "data": "is binary data that can hold text; export it as JSON Lines, then --exclude it",
    "document": "is a document with no reader; save it as PDF, DOCX or XLSX, then --exclude it",
}
_SIGNATURES = {
    b"\x1f\x8b\x08": "gz", b"\x28\xb5\x2f\xfd": "zst", b"\xfd7zXZ\0": "xz",
    **{b"BZh%d1AY&SY" % level: "bz2" for level in range(1, 10)},
    b"PAR1\x15": "parquet", b"ARROW1\0": "arrow", b"\xff\xff\xff\xff": "arrow", b"%PDF-": "pdf",
    b"PK\3\4": "zip", b"7z\xbc\xaf": "archive", b"Rar!\x1a": "archive", b'\4"M\x18': "archive",
    b"SQLite format 3\0": "database", b"\x89HDF": "data", b"Obj\1": "data", b"\x93NUMPY": "data",
    b"\x80\4\x95": "data", b"\x80\5\x95": "data", b"\xd0\xcf\x11\xe0": "document",
    b"{\\rtf1": "document",
}  # fmt: skip
_SIGNATURE_PREFIXES = tuple(_SIGNATURES)
MAX_SIGNATURE_BYTES = max(map(len, _SIGNATURES))
_SUFFIX_CACHE_SIZE = 1024


class Format(NamedTuple):
    kind: str  # "text", "binary" or "yaml" (both set by `Input`), or a value of `_KINDS`
    compression: str | None

    @property
    def has_rows(self) -> bool:
        return self.kind in _DATASETS

    @property
    def is_columnar(self) -> bool:
        return self.kind in ("parquet", "arrow")

    @property
    def is_document(self) -> bool:
        return self.kind in _DOCUMENTS

    @property
    def is_markup(self) -> bool:
        return self.kind in _MARKUP

    @property
    def is_mail(self) -> bool:
        return self.kind in _MAIL

    @property
    def is_archive(self) -> bool:
        return self.kind in _ARCHIVES

    @property
    def is_encoded_text(self) -> bool:
        """Whether the whole file is text in one encoding, which `--encoding` can name."""
        return self.kind == "text" or not (self.is_columnar or self.is_document or self.is_archive)


def _get_suffix(path: str) -> str:
    """Returns the file name in `path` from its first dot on, or "". Many files share a suffix."""
    name = os.path.basename(path) if os.altsep else path.rpartition("/")[2]  # four times as fast
    return name[index:] if (index := name.find(".")) >= 0 else ""


@lru_cache(_SUFFIX_CACHE_SIZE)
def _split_suffix(suffix: str) -> tuple[str, str | None]:
    """Returns the content extension in `suffix`, and the compression that follows it."""
    parts = suffix.lower().split(".")[1:]
    compression = _COMPRESSIONS[parts.pop()] if parts and parts[-1] in _COMPRESSIONS else None
    return parts[-1] if parts else "", compression


def _get_extension(path: str) -> str:
    return _split_suffix(_get_suffix(path))[0]


def detect_format(path: str, input_format: str | None = None) -> Format:
    """Returns the format of `path`, or the one in `input_format`, such as "csv.gz"."""
    return _detect_suffix_format(_get_suffix(path), input_format)


@lru_cache(_SUFFIX_CACHE_SIZE)
def _detect_suffix_format(suffix: str, input_format: str | None) -> Format:
    extension, compression = _split_suffix(suffix)
    if input_format is not None:
        extension, named_compression = _split_suffix(_get_suffix("." + input_format))
        if input_format.count(".") != bool(named_compression) or extension not in ("text", *_KINDS):
            kinds = ", ".join(dict.fromkeys(["text", *_KINDS.values()]))
            suffixes = ", ".join("." + suffix for suffix in COMPRESSION_NAMES)
            raise OptionError(
                f"unknown input format {input_format!a}; use {kinds}, or add {suffixes}"
            )
        compression = named_compression or compression
    kind = _KINDS.get(extension, "text")
    # In "x.parquet.gzip", the name that pandas suggests, the compression is inside the file.
    # A tar file's compression is detected by its reader, so that a repair copies the stored bytes.
    return Format(kind, None if kind in ("parquet", "tar") else compression)


def refine_format(path: str, file_format: Format, head: bytes, codec: str) -> Format:
    """Returns the format of a file whose extension is ambiguous, given its first bytes, `head`.

    No outcome exempts the file: binary data is searched too.
    """
    is_wide, is_whole = codec.startswith(("utf-16", "utf-32")), len(head) < CHUNK_BYTES
    if file_format.kind == "text":
        text_head = head.decode(codec, "ignore").encode() if is_wide else head
        if kind := _detect_decodable_kind(path, text_head, is_whole):
            return file_format._replace(kind=kind)
    if is_wide:
        return file_format
    if file_format.is_archive and _is_plain_text(head):
        return file_format._replace(kind="text")
    # Android compiles XML to a binary form under the same extension.
    may_be_binary = file_format.kind == "text" or (
        file_format.kind == "xml" and not head.lstrip(b"\xef\xbb\xbf\0 \t\r\n").startswith(b"<")
    )
    if not (may_be_binary and b"\0" in head):
        return file_format
    sample = head[: 1 << 16]
    binary_count = len(sample) - len(sample.translate(None, _BINARY_BYTES))
    binary_count += len(sample) - len(sample.decode(errors="ignore").encode())
    is_binary = binary_count >= max(_MIN_BINARY_BYTES, len(sample) // 10)
    if is_binary and _get_extension(path) not in _TEXT_EXTENSIONS:
        return file_format._replace(kind="binary")
    return file_format


def _detect_decodable_kind(path: str, head: bytes, is_whole: bool) -> str | None:
    """Returns "xml", "html", "mbox" or "yaml" if only that reader finds all of the file's text."""
    extension, compression = _split_suffix(_get_suffix(path))
    if extension in ("yaml", "yml"):
        return "yaml" if compression or not is_whole or re.search(_YAML_FOLD, head) else None
    if extension in _TEXT_EXTENSIONS or head[:1] not in _DECODABLE_FIRST_BYTES or b"\0" in head:
        return None
    if match := re.match(_MARKUP_START, head):
        return "xml" if match[1] else "html"
    # Thunderbird's mailboxes have no extension. A `.patch` from Git has the same first line.
    return "mbox" if not extension and re.match(_MBOX_START, head) else None


def is_uncompressed_text(file_format: Format, stored_head: bytes) -> bool:
    """Whether a file that is named as compressed text, such as `notes.gz`, is plain text."""
    is_signed = stored_head.startswith((b"\x1f", b"BZh")) or len(stored_head) < MAX_SIGNATURE_BYTES
    return file_format.kind == "text" and not is_signed and _is_plain_text(stored_head)


def _is_plain_text(head: bytes) -> bool:
    return bool(head) and b"\0" not in head and is_utf8(head)


def detect_compression(head: bytes) -> str | None:
    """Returns the compression whose signature `head` starts with."""
    detected = _detect_signature(head)
    return detected if detected in COMPRESSION_NAMES else None


def _detect_signature(head: bytes) -> str | None:
    if not head.startswith(_SIGNATURE_PREFIXES):
        return None
    return next(kind for start, kind in _SIGNATURES.items() if head.startswith(start))


def get_skipped_type(path: str, head: bytes | None = None) -> str | None:
    """Returns the skip reason for an image, a font, weights or the like; otherwise None.

    For an archive member, `head` is its first bytes. Otherwise the file is read where needed.
    """
    extension = _get_extension(path)
    if extension in _TEXT_EXTENSIONS and "._" not in path:  # most files
        return None
    name = os.path.basename(path).lower()
    if extension in _SKIPPED_TYPES or (
        name.endswith((".h5", ".msgpack", ".db")) and re.fullmatch(_SKIPPED_NAMES, name)
    ):
        return f"binary .{extension} file"
    if extension.isdigit() and name.rstrip("0123456789.").endswith(".so"):
        return "binary .so file"
    if name.startswith("~$") and extension in _DOCUMENTS and 0 < len(_read_head(path, head)) < 200:
        return "Office lock file"
    # Content is checked only for ambiguous names, or a few bytes could exempt `prompt.txt`.
    if extension in ("", "out", "elf", "ko", "lib", "node") or extension.isdigit():
        return (
            "binary file"
            if _has_binary_signature(path, head, _EXECUTABLE_SIGNATURE + b"|" + _IMAGE_SIGNATURE)
            else None
        )
    if extension == "npy" and _has_binary_signature(path, head, _NUMERIC_NPY_SIGNATURE):
        return "numeric .npy file"
    return (
        "macOS ._ file"
        if name.startswith("._") and _has_binary_signature(path, head, b"\0\5\x16\7")
        else None
    )


def _has_binary_signature(path: str, head: bytes | None, signature: bytes) -> bool:
    """Whether the file starts with the regex `signature` and is not valid UTF-8."""
    head = _read_head(path, head)
    return bool(re.match(signature, head)) and not is_utf8(head)


def _read_head(path: str, head: bytes | None) -> bytes:
    """Returns `head` if it is known, or else the first bytes of the file at `path`."""
    if head is not None or not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return head or b""
    with open(path, "rb") as file:
        return file.read(1 << 16)


def is_utf8(head: bytes) -> bool:
    """Whether `head` is valid UTF-8, apart from a truncated last character."""
    try:
        codecs.utf_8_decode(head, "strict", False)
    except UnicodeError:
        return False
    return True


def get_lfs_error(head: bytes) -> str | None:
    """Returns an error message if `head` is a Git LFS pointer to data not yet downloaded."""
    if head.startswith(b"version https://git-lfs.") and b"\noid sha256:" in head[:1024]:
        return "is a Git LFS pointer, not the data; run `git lfs pull`"
    return None


def get_format_error(path: str, file_format: Format, head: bytes) -> str | None:
    """Returns why a file whose decompressed start is `head` cannot be read as `file_format`."""
    if file_format.is_archive:  # its library validates it
        return None
    detected = _detect_signature(head)
    if not detected and head.startswith(b"ustar", 257) and b"\0" in head[:100]:
        detected = "tar"
    unsupported = _UNSUPPORTED_TYPES.get(_get_extension(path))
    if not (detected or unsupported):
        return None
    has_library = file_format.is_columnar or file_format.is_document
    if unsupported and not has_library and (b"\0" in head or not is_utf8(head)):
        return _REMEDIES[unsupported]  # but a Graphviz `.dot` is plain text
    if name := COMPRESSION_NAMES.get(detected or ""):
        if file_format.compression or file_format.kind == "parquet":
            return f"is {name}-compressed once more than its name says; unpack it first"
        return (
            f"is {name}-compressed; name it *.{detected}, or pass what it holds, as in "
            f"--input-format jsonl.{detected}"
        )
    if detected is None or has_library:  # the format's library validates the rest
        return None
    if detected == "zip":
        return "is a zip archive; pass --input-format zip, or for an Office file docx or such"
    return _REMEDIES.get(
        detected, f"is not {file_format.kind} but {detected}; pass --input-format {detected}"
    )
