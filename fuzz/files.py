"""Fuzz the file formats: no input crashes `stg`, and a repair that succeeds leaves a valid file.

pip install atheris && python fuzz/files.py -max_total_time=300
"""

import contextlib
import email.message
import gc
import io
import itertools
import json
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import atheris
import yaml

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
with atheris.instrument_imports(include=["special_token_guard"]):
    import pkgutil

    import special_token_guard

    # The commands import their modules late, which would leave those uninstrumented.
    for package in "files", "lint":
        path = [str(Path(special_token_guard.__file__).with_name(package))]
        for module in pkgutil.walk_packages(path, f"special_token_guard.{package}."):
            __import__(module.name)

from support.cli import run_stg

TOKENS = ["<|im_end|>", "<|im_start|>", "<s>", "<think>", "</think>", "[INST]", "<image>", "user\n"]
SYNTAX = [
    *("&lt;", "&gt;", "&#124;", "&amp;", "<|im_", "end|>", "|im_end|", "<b>", "</b>", "<![CDATA["),
    *("]]>", "<!--", "-->", '<a b="', '">', "<script>", "</script>", "<?x ", "?>", '"', "'", "\\"),
    *(": ", " = ", "- ", "[", "]", "#", ",", "\n", "\r\n", "  ", "a", "é", "=3C", "\0", "\ufeff"),
]
RUN_COUNTER = itertools.count()
PARSERS = {"xml": ElementTree.fromstring, "yaml": yaml.safe_load, "toml": tomllib.loads}
TEMPLATES = {
    "html": "<p>{}</p>", "xml": "<r>{}</r>", "yaml": "a: x {}\n", "toml": 'a = "x {}"\n',
    "csv": "a,b\n1,{}\n", "txt": "{}", "py": "a = 'x {}'\n", "mbox": "From a\nSubject: a\n\n{}",
}  # fmt: skip


def build_file(source):
    """Return an extension and the file's bytes."""
    words = [
        source.PickValueInList([*TOKENS, *SYNTAX]) for _ in range(source.ConsumeIntInRange(0, 12))
    ]
    extension, text = source.PickValueInList([*TEMPLATES, "jsonl", "eml"]), "".join(words)
    if extension == "jsonl":
        turn = {"role": source.PickValueInList(["user", "assistant", "system"]), "content": text}
        row = source.PickValueInList([{"text": text}, {"messages": [turn], "images": words[:2]}])
        return extension, json.dumps(row).encode() + b"\n"
    if extension == "eml":
        message = email.message.EmailMessage()
        encoding = source.PickValueInList(["8bit", "base64", "quoted-printable"])
        message.set_content(text, source.PickValueInList(["plain", "html"]), cte=encoding)
        return extension, bytes(message)
    return extension, TEMPLATES[extension].format(text).encode()


def build_archive(kind, name, data):
    archive = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as writer:
            writer.writestr(name, data)
    else:
        with tarfile.open(fileobj=archive, mode="w") as writer:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            writer.addfile(member, io.BytesIO(data))
    return bytearray(archive.getvalue())


def can_parse(extension, data):
    with contextlib.suppress(ValueError, SyntaxError, yaml.YAMLError):
        PARSERS[extension](data.decode())
        return True
    return False


def check_input(data):
    if next(RUN_COUNTER) % 100 == 0:
        gc.unfreeze()  # `run_stg` freezes the previous runs' guards.
    source = atheris.FuzzedDataProvider(data)
    extension, content = build_file(source)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"a.{extension}")
        path.write_bytes(content)
        scan = run_stg("scan", path, "--no-config")
        assert "cannot be read (" not in scan.err, scan.err  # an exception of no expected type
        command = source.PickValueInList(["escape", "scrub", "redact", "lint", "zip", "tar"])
        if command == "lint":
            assert extension != "jsonl" or run_stg("lint", path, "--no-config").code != 1
        elif command in ("zip", "tar"):
            archive_path = path.with_suffix(f".{command}")
            archive_path.write_bytes(archive := build_archive(command, path.name, content))
            assert run_stg("scan", archive_path, "--no-config").code == scan.code
            archive[source.ConsumeIntInRange(0, min(len(archive), 600) - 1)] ^= 0xFF
            archive_path.write_bytes(archive)
            run_stg("scan", archive_path, "--no-config")
        elif (repair := run_stg(command, path, "--in-place", "--force")).code:
            assert path.read_bytes() == content and "cannot be read (" not in repair.err
        else:
            assert run_stg("scan", path, "--no-config").code in {0, scan.code} - {2}
            assert scan.code or path.read_bytes() == content
            if extension in PARSERS and can_parse(extension, content):
                assert can_parse(extension, path.read_bytes())


if __name__ == "__main__":
    atheris.Setup([*sys.argv, "-max_len=32", "-len_control=0", "-timeout=20"], check_input)
    atheris.Fuzz()
