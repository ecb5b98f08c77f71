"""Gigabytes, Hugging Face datasets and Ray. `.ci/datasets` installs what these need."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from compression import zstd
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from support.cli import STG, run_stg_process
from support.files import (
    END,
    ESCAPED,
    find_cells,
    format_jsonl,
    load_rows,
    make_chat_row,
    rewrite_paths,
    save_rows,
)

pytestmark = pytest.mark.heavy

EXAMPLES = Path(__file__).parents[2] / "examples"
GB = 10**9
WORDS = 'Some "plain" words, café & <b>markup</b>.\n' + "And a longer line of ordinary text. " * 25

# A small intermediate process, because a child inherits its parent's `ru_maxrss`.
MEASUREMENT_SCRIPT = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024, file=sys.stderr)
sys.exit(code)
"""


def measure_stg(*arguments, **options):
    """Runs `stg`. Returns its exit code, its stderr, and the peak RSS of its largest process."""
    command = [sys.executable, "-c", MEASUREMENT_SCRIPT, *STG, *map(str, arguments)]
    result = subprocess.run(command, stderr=subprocess.PIPE, text=True, **options)
    stderr, _, peak_bytes = result.stderr.rstrip().rpartition("\n")
    return result.returncode, stderr, int(peak_bytes)


def hash_file(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@pytest.fixture
def directory(tmp_path):
    """`tmp_path`, removed after the test because the files are large."""
    yield tmp_path
    shutil.rmtree(tmp_path)


def write_shard(path):
    """Writes 1 GB to `path`. Returns the row count and the digest of the expected repair."""
    expected = hashlib.sha256()
    block_template = format_jsonl(
        make_chat_row(f"@{index} {WORDS}{END * (index % 250 == 0)}", "<think>" * (index % 100 == 0))
        for index in range(1000)
    )
    with path.open("wb") as file:
        for block_index in range(GB // len(block_template) + 1):
            block = block_template.replace("@", f"{block_index}.")
            file.write(block.encode())
            expected.update(block.replace(END, ESCAPED).encode())
    return (block_index + 1) * 1000, expected.hexdigest()


def test_a_gigabyte_shard_survives_a_kill_and_is_then_repaired(directory):
    path = directory / "shard.jsonl"
    row_count, expected_digest = write_shard(path)
    original_digest = hash_file(path)
    with subprocess.Popen([*STG, "escape", "--in-place", path], stderr=subprocess.PIPE) as process:
        while not any(file.stat().st_size > GB / 10 for file in directory.glob(".*.stg-tmp")):
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
        assert process.stderr.read() == b""  # EOF needs all workers to exit
    assert hash_file(path) == original_digest

    code, stderr, peak_bytes = measure_stg("escape", "--in-place", path)
    assert code == 0
    assert f"{row_count:,} rows read, {row_count // 250:,} repaired, 0 dropped" in stderr
    assert peak_bytes < 200e6
    assert hash_file(path) == expected_digest
    assert run_stg_process("scan", path).returncode == 0


@pytest.mark.parametrize(("command", "exit_code"), [("scan", 2), ("escape", 0)])
def test_a_gigabyte_pipe_with_no_line_break(directory, command, exit_code):
    writer = f"import sys\nfor _ in range(1000): sys.stdout.write('wörds ' * 142856 + '{END}')"
    with (
        subprocess.Popen([sys.executable, "-Xutf8", "-c", writer], stdout=subprocess.PIPE) as pipe,
        (directory / "out").open("wb") as output,
    ):
        code, stderr, peak_bytes = measure_stg(command, stdin=pipe.stdout, stdout=output)
    assert code == exit_code
    assert peak_bytes < 100e6
    if command == "scan":
        assert "1,000 findings" in stderr
    else:
        assert (directory / "out").stat().st_size == 1000 * (7 * 142856 + len(ESCAPED))


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.jsonl.zst", "a.txt"])
def test_memory_is_independent_of_file_size(directory, name):
    row = json.dumps({"t": WORDS}) + ("," if name == "a.json" else "") + "\n"
    prefix, row, suffix = {
        "a.csv": ("t\n", '"' + WORDS.replace('"', '""') + '"\n', END),
        "a.json": ("[", row, f'"{END}"]'),
    }.get(name, ("", row, f'"{END}"'))
    opener = zstd.open if name.endswith(".zst") else open
    with opener(directory / name, "wt", encoding="utf-8") as file:
        file.writelines([prefix, *[row * 1000] * 300, suffix])
    code, stderr, peak_bytes = measure_stg("escape", directory / name, "--in-place", "--jobs", "8")
    assert code == 0
    assert "1 token replaced" in stderr
    assert peak_bytes < 200e6


def test_memory_is_independent_of_finding_count(directory):
    (directory / "a.txt").write_text(f"a {END}\n" * 1_000_000)
    code, stderr, peak_bytes = measure_stg(
        "scan", directory / "a.txt", "--jobs", "4", stdout=subprocess.DEVNULL
    )
    assert code == 2
    assert "1,000,000 findings" in stderr
    assert peak_bytes < 200e6


def make_chat_rows():
    stray_tokens = {0: END, 17: "<｜User｜>", 34: "<|im_\u200bend|>"}
    return [
        {
            "id": index,
            **make_chat_row(
                f"question {index} {stray_tokens.get(index % 50, '')}", "<think>a</think>b"
            ),
        }
        for index in range(5000)
    ]


def assert_same_as_stg(output, source):
    rows = sorted(pq.read_table(output).to_pylist(), key=lambda row: row["id"])
    cells = [
        (row["id"] + 1, finding["field"], finding["token"])
        for row in rows
        for finding in row.pop("findings")
    ]
    assert len(cells) == 300
    assert cells == find_cells(source)
    rewrite_paths(source)
    assert rows == load_rows(source)


def test_the_datasets_example(directory):
    source, output = (
        save_rows(directory / "chats.jsonl", make_chat_rows()),
        directory / "cleaned.parquet",
    )
    variables = {"HF_HOME": str(directory / "cache"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, EXAMPLES / "clean_with_datasets.py", source, output]
    subprocess.run(command, env=os.environ | variables, check=True, timeout=200)
    assert_same_as_stg(output, source)


def test_the_ray_example(directory):
    # Ray listens on every interface and looks for a cloud's metadata service.
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this through .ci/datasets"
    source, output = save_rows(directory / "chats.parquet", make_chat_rows()), directory / "cleaned"
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ADDRESS": "local"}
    command = [sys.executable, EXAMPLES / "clean_with_ray.py", source, output]
    subprocess.run(command, env=os.environ | variables, check=True, timeout=450)
    assert_same_as_stg(output, source)


def test_a_saved_dataset_is_found_repaired_and_loads_again(directory):
    from datasets import Dataset, DatasetDict, load_from_disk

    dataset = Dataset.from_list([make_chat_row("Hello")] * 3000 + [make_chat_row(END)])
    DatasetDict(train=dataset).save_to_disk(directory / "saved", num_shards={"train": 2})
    assert run_stg_process("scan", directory / "saved").returncode == 2
    assert run_stg_process("escape", directory / "saved", "-o", directory / "clean").returncode == 0
    loaded = load_from_disk(directory / "clean")["train"]
    assert (len(loaded), loaded[-1], loaded.features) == (
        3001,
        make_chat_row(ESCAPED),
        dataset.features,
    )


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_memory_with_rows_of_four_megabytes(directory, name):
    path = save_rows(
        directory / name, [{"t": WORDS * 4000 + END * (index == 9)} for index in range(40)]
    )
    code, stderr, peak_bytes = measure_stg("escape", path, "--in-place", "--jobs", "8")
    assert (code, "1 token replaced" in stderr) == (0, True), stderr
    assert peak_bytes < 200e6
