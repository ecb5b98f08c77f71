"""A rewrite loses no data after an error, a signal or a concurrent write."""

import json
import os
import resource
import shlex
import signal
import stat
import subprocess
import time
from pathlib import Path

import pytest

from special_token_guard import GuardError
from special_token_guard.files.config import ReadOptions, RewriteOptions
from special_token_guard.files.rewrite import rewrite_files
from support.cli import STG, run_stg, run_stg_process
from support.files import (
    END,
    ESCAPED,
    GUARD,
    find_occurrences,
    format_jsonl,
    list_file_names,
    load_rows,
    make_sources,
    rewrite_paths,
    save_rows,
    write_file,
)

ROWS = [{"t": "a"}, {"t": END}]


def get_permissions(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_permissions_are_kept_and_a_private_files_copy_is_private(tmp_path):
    path = save_rows(tmp_path / "a.jsonl", ROWS)
    path.chmod(0o600)
    rewrite_paths(path, output=tmp_path / "b.jsonl", quarantine=tmp_path / "c.jsonl")
    assert get_permissions(tmp_path / "b.jsonl") == get_permissions(tmp_path / "c.jsonl") == 0o600
    path.chmod(0o775)
    assert (rewrite_paths(path).changed, get_permissions(path)) == (1, 0o775)


def test_a_link_stays_a_link(tmp_path):
    path = write_file(tmp_path / "a.txt", END)
    (tmp_path / "link.txt").symlink_to(path)
    rewrite_paths(tmp_path / "link.txt")
    assert (tmp_path / "link.txt").is_symlink()
    assert path.read_text() == ESCAPED


def test_output_to_an_open_descriptor_appends_to_its_file(tmp_path):
    with write_file(tmp_path / "log", "old\n").open("ab") as log:
        rewrite_paths(write_file(tmp_path / "a.txt", END), output=f"/dev/fd/{log.fileno()}")
    assert (tmp_path / "log").read_text() == "old\n" + ESCAPED


def test_a_quarantine_schema_mismatch_changes_no_file(tmp_path):
    paths = save_rows(tmp_path / "a.parquet", ROWS), save_rows(tmp_path / "b.parquet", [{"u": END}])
    result = run_stg("escape", *paths, "--in-place", "--quarantine", tmp_path / "bad.parquet")
    [message] = result.stderr.decode().splitlines()
    assert "schemas differ" in message
    assert (list_file_names(tmp_path), load_rows(paths[0])) == (["a.parquet", "b.parquet"], ROWS)


def test_a_named_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    rewrite_paths(write_file(tmp_path / "a.txt", END), output=tmp_path / "pipe")
    assert os.read(reader, 100) == ESCAPED.encode()
    os.close(reader)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_failed_write_leaves_the_original(tmp_path, name):
    path = save_rows(tmp_path / name, ROWS + [{"t": os.urandom(500).hex()} for _ in range(300)])
    before = path.read_bytes()

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    result = run_stg_process("escape", "--in-place", path, preexec_fn=limit_file_size)
    assert result.returncode == 1
    assert b"cannot write" in result.stderr
    assert b"Traceback" not in result.stderr
    assert (list_file_names(tmp_path), path.read_bytes()) == ([name], before)


@pytest.mark.parametrize(
    "signal_number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP]
)
def test_a_signal_in_mid_write_leaves_the_old_file_and_no_worker(tmp_path, signal_number):
    output = write_file(tmp_path / "out.jsonl", "old\n")
    command = [*STG, "escape", "--input-format", "jsonl", "--jobs", "2", "-o", output]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdin.write(format_jsonl([{"t": "x" * 1000}] * 5000).encode())
        process.stdin.flush()
        deadline = time.monotonic() + 60
        while not any(path.stat().st_size > 4_000_000 for path in tmp_path.iterdir()):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        process.send_signal(signal_number)
        assert b"Traceback" not in process.stderr.read()  # EOF needs all workers to exit
    assert output.read_text() == "old\n"
    assert signal_number == signal.SIGKILL or list_file_names(tmp_path) == ["out.jsonl"]


def test_a_file_that_grows_during_its_repair_is_not_replaced(tmp_path):
    path = save_rows(tmp_path / "a.jsonl", ROWS)
    late_rows = [{"t": "late"}]

    def append_late_rows(_):
        with path.open("a") as file:
            file.write(format_jsonl(late_rows))
        late_rows.clear()

    stats = rewrite_files(
        GUARD, make_sources(path), ReadOptions(), RewriteOptions(in_place=True), append_late_rows
    )
    assert "changed while it was read" in str(stats.errors[0])
    assert load_rows(path) == [*ROWS, {"t": "late"}]


def test_a_second_run_does_not_overwrite_the_quarantine(tmp_path):
    path, quarantine = save_rows(tmp_path / "a.jsonl", ROWS), tmp_path / "bad.jsonl"
    rewrite_paths(path, quarantine=quarantine)
    with pytest.raises(GuardError, match="only copy"):
        rewrite_paths(path, quarantine=quarantine)
    assert load_rows(quarantine) == ROWS[1:]


def test_no_row_is_dropped_if_the_quarantine_cannot_be_written(tmp_path):
    path = save_rows(tmp_path / "a.jsonl", ROWS)
    with pytest.raises(GuardError, match="cannot write"):
        rewrite_paths(path, quarantine=path / "bad.jsonl")
    assert (list_file_names(tmp_path), load_rows(path)) == (["a.jsonl"], ROWS)


def test_a_failure_in_one_stream_keeps_the_old_output(tmp_path):
    valid, invalid = save_rows(tmp_path / "a.jsonl", ROWS), write_file(tmp_path / "b.jsonl", "{\n")
    output = write_file(tmp_path / "out.jsonl", "old\n")
    assert rewrite_paths(valid, invalid, output=output).errors[0].path == str(invalid)
    assert output.read_text() == "old\n"


def test_conflicting_destinations_are_refused(tmp_path):
    first, second = write_file(tmp_path / "x/a.txt", "1"), write_file(tmp_path / "y/a.txt", "2")
    with pytest.raises(GuardError, match="would both become"):
        rewrite_paths(first, second, output=tmp_path / "out", mirror=True)
    data = save_rows(tmp_path / "a.jsonl", ROWS)
    with pytest.raises(GuardError, match="also an input"):
        rewrite_paths(data, quarantine=data)
    with pytest.raises(GuardError, match="needs rows"):
        rewrite_paths(first, drop=True)


def test_workers_mirror_a_directory_despite_one_invalid_file(tmp_path):
    paths = [
        write_file(tmp_path / f"in/{index % 7}/{index:03}.txt", f"{index} {END}\n")
        for index in range(600)
    ]
    write_file(tmp_path / "in/3/bad.jsonl", "{\n")
    assert [occurrence.path for occurrence in find_occurrences(*paths, jobs=3)] == list(
        map(str, paths)
    )
    result = run_stg_process("escape", tmp_path / "in", "-o", tmp_path / "out", "--jobs", "3")
    assert result.returncode == 1
    assert b"bad.jsonl:1: " in result.stderr
    written = {p.name: p.read_text() for p in (tmp_path / "out").rglob("*") if p.is_file()}
    assert written == {f"{index:03}.txt": f"{index} {ESCAPED}\n" for index in range(600)}


@pytest.fixture(
    scope="module",
    params=["a.jsonl", "a.jsonl.gz", "a.csv", "a.json", "a.parquet", "a.arrow", "a.feather"],
)
def clean_dataset(request, tmp_path_factory):
    """Large enough for workers. It has no token, so a repair in place leaves it unchanged."""
    rows = [{"t": f"{index} " * 200} for index in range(5000)]
    return save_rows(tmp_path_factory.mktemp("clean") / request.param, rows)


@pytest.mark.parametrize("jobs", [1, 2])
def test_progress_adds_up_to_the_stored_size(clean_dataset, jobs):
    path = clean_dataset
    byte_counts = []
    rewrite_files(
        GUARD,
        make_sources(path),
        ReadOptions(jobs=jobs),
        RewriteOptions(in_place=True),
        byte_counts.append,
    )
    assert sum(byte_counts) == path.stat().st_size
    assert len(byte_counts) > 1 or jobs > 1


@pytest.mark.parametrize(
    "command",
    [
        "d -o o/ --quarantine d/b.jsonl",
        "d -o o/ --quarantine d/b.jsonl --exclude b.jsonl",
        "d/a.jsonl --quarantine d/b.jsonl >> d/b.jsonl",
        "--input-format jsonl -o d/a.jsonl --quarantine d/b.jsonl < d/a.jsonl",
        "--input-format jsonl --quarantine d/a.jsonl < d/a.jsonl",
        "< d/a.jsonl >> d/a.jsonl",
        "-o /dev/stdout < d/a.jsonl >> d/a.jsonl",
        "d/a.jsonl -o new.jsonl --quarantine d/../new.jsonl",
    ],
)
def test_one_file_in_two_parts_of_a_command_is_refused(tmp_path, command):
    paths = [
        write_file(tmp_path / "d" / name, format_jsonl(ROWS)) for name in ("a.jsonl", "b.jsonl")
    ]
    line = f"ulimit -f 100; {shlex.join(STG)} escape {command}"
    result = subprocess.run(["sh", "-c", line], cwd=tmp_path, capture_output=True, timeout=60)
    assert (result.returncode, list_file_names(tmp_path)) == (1, ["d"]), result.stderr
    assert list(map(load_rows, paths)) == [ROWS, ROWS]


@pytest.mark.parametrize(
    ("name", "text", "broken"),
    [
        ("a.jsonl", '{"t": "a"}\nBROKEN{"t": "b"}\n', '{"t": "cut o\n'),
        ("a.jsonl", '{"t": "a"}\nBROKEN', '{"t": "cut o'),
        ("a.csv", "t,u\na,b\nc,d\nBROKEN", '1,"cut o'),
        ("a.csv", "t,u\na,b\nBROKENc,d\n", "1,2,3\n"),
    ],
)
def test_a_broken_line_is_quarantined_verbatim(tmp_path, name, text, broken):
    path, quarantine = (
        write_file(tmp_path / name, text.replace("BROKEN", broken)),
        tmp_path / f"q{name}",
    )
    stats = rewrite_paths(path, quarantine=quarantine)
    assert (stats.errors, stats.dropped, stats.broken) == ([], 1, 1)
    assert path.read_text() == text.replace("BROKEN", "")
    assert quarantine.read_text().splitlines()[-1] == broken.rstrip()


def test_a_file_in_another_format_is_not_emptied_into_the_quarantine(tmp_path):
    path = write_file(tmp_path / "a.jsonl", text := json.dumps(ROWS, indent=1))
    assert "--input-format" in str(rewrite_paths(path, quarantine=tmp_path / "q.jsonl").errors[0])
    assert (list_file_names(tmp_path), path.read_text()) == (["a.jsonl"], text)


def test_a_file_that_grows_while_its_repair_is_staged_is_not_replaced(tmp_path):
    first, second = save_rows(tmp_path / "a.jsonl", ROWS), save_rows(tmp_path / "b.jsonl", ROWS)
    byte_counts = []

    def append_to_first_file(byte_count):
        if byte_counts:
            write_file(first, format_jsonl([*ROWS, {"t": "late"}]))
        byte_counts.append(byte_count)

    options = RewriteOptions(in_place=True)
    stats = rewrite_files(
        GUARD, make_sources(first, second), ReadOptions(), options, append_to_first_file
    )
    assert "changed while it was read" in str(stats.errors[0])
    assert (load_rows(first)[-1], load_rows(second)[-1]) == ({"t": "late"}, {"t": ESCAPED})
    assert list_file_names(tmp_path) == ["a.jsonl", "b.jsonl"]


def test_a_worker_that_dies_is_an_error(tmp_path):
    command = [*STG, "scan", "--input-format", "jsonl", "--jobs", "2"]
    data = format_jsonl([{"t": "x" * 1000}] * 5000).encode()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdin.write(data)
        process.stdin.flush()
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        os.kill(int(children[0]), signal.SIGKILL)
        try:
            stderr = process.communicate(data, timeout=60)[1]
        finally:
            process.kill()  # otherwise a hung process would block the test
    assert (process.returncode, b"a worker process died" in stderr) == (1, True), stderr


def test_a_file_that_is_named_twice_is_mirrored_once(tmp_path):
    path = save_rows(tmp_path / "a.jsonl", ROWS)
    assert rewrite_paths(path, path, output=tmp_path / "out", mirror=True).errors == []
    assert load_rows(tmp_path / "out/a.jsonl")[1] == {"t": ESCAPED}
