"""Scans and rewrites files, and writes and reads datasets with each format's own library."""

import bz2
import csv
import gzip
import io
import json
import lzma
from compression import zstd

import pyarrow as pa
import pyarrow.parquet as pq

from special_token_guard import Guard
from special_token_guard.files.config import ReadOptions, RewriteOptions
from special_token_guard.files.input.reader import Source
from special_token_guard.files.results import FileError, Findings
from special_token_guard.files.rewrite import rewrite_files
from special_token_guard.files.scan import scan_files

GUARD = Guard()
END = "<|im_end|>"
ESCAPED = "&lt;|im_end|&gt;"
COMPRESSORS = {"gz": gzip, "zst": zstd, "xz": lzma, "bz2": bz2}


def make_sources(*paths):
    return [Source(str(path), path.name, path.stat().st_size) for path in paths]


def scan_paths(*paths, guard=GUARD, **options):
    """Returns the occurrences in `paths`, and the error messages."""
    results = list(scan_files(guard, make_sources(*paths), ReadOptions(**options)))
    errors = [str(result) for result in results if isinstance(result, FileError)]
    return collect_occurrences(results), errors


def collect_occurrences(results):
    return [
        item for result in results if isinstance(result, Findings) for item in result.occurrences
    ]


def find_occurrences(*paths, **options):
    occurrences, errors = scan_paths(*paths, **options)
    assert errors == []
    return occurrences


def find_cells(*paths, **options):
    return [
        (occurrence.row, occurrence.field, occurrence.finding.token)
        for occurrence in find_occurrences(*paths, **options)
    ]


def rewrite_paths(*paths, guard=GUARD, **keywords):
    """Rewrites `paths`, in place unless `output` is given, and returns the stats."""
    options = ReadOptions(
        **{name: keywords.pop(name) for name in ReadOptions._fields if name in keywords}
    )
    keywords |= {name: str(keywords[name]) for name in ("output", "quarantine") if name in keywords}
    rewrite_options = RewriteOptions(in_place="output" not in keywords, **keywords)
    return rewrite_files(guard, make_sources(*paths), options, rewrite_options)


def repair_file(path, **keywords):
    assert rewrite_paths(path, **keywords).errors == []
    return path.read_bytes()


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def format_jsonl(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def save_rows(path, rows):
    kind, *compression = path.name.lower().split(".")[1:]
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
        return path
    if kind in ("arrow", "feather"):
        table = pa.Table.from_pylist(rows)
        with (pa.ipc.new_stream if kind == "arrow" else pa.ipc.new_file)(
            path, table.schema
        ) as file:
            file.write_table(table, 1000)
        return path
    if kind in ("csv", "tsv"):
        text = io.StringIO()
        writer = csv.DictWriter(text, list(rows[0]), delimiter="," if kind == "csv" else "\t")
        writer.writeheader()
        writer.writerows(rows)
        data = text.getvalue().encode()
    else:
        data = (json.dumps(rows, indent=2) if kind == "json" else format_jsonl(rows)).encode()
    if compression:
        data = COMPRESSORS[compression[0]].compress(data)
    return write_file(path, data)


def load_rows(path):
    kind, *compression = path.name.lower().split(".")[1:]
    if kind == "parquet":
        return pq.read_table(path).to_pylist()
    data = path.read_bytes()
    if kind in ("arrow", "feather"):
        opener = pa.ipc.open_file if data.startswith(b"ARROW1") else pa.ipc.open_stream
        return opener(data).read_all().to_pylist()
    if compression:
        data = COMPRESSORS[compression[0]].decompress(data)
    text = data.decode("utf-8-sig")
    if kind in ("csv", "tsv"):
        delimiter = "," if kind == "csv" else "\t"
        return list(csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter))
    return json.loads(text) if kind == "json" else [json.loads(line) for line in io.StringIO(text)]


def make_chat_row(question, answer="Fine."):
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": turns}


def read_stored_text(path, occurrence):
    """Returns the stored text of `path` at the location of `occurrence`."""
    line = path.read_bytes().decode("utf-8-sig", "surrogateescape").split("\n")[occurrence.line - 1]
    return line[occurrence.column - 1 : occurrence.end_column - 1]


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())
