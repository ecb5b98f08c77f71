"""Worker processes: how they start, and what happens when one dies."""

import gzip
import os
import signal
import struct
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import pytest

from special_token_guard.files.config import Job, OutputEncoding, ReadOptions
from special_token_guard.files.pool import MIN_PARALLEL_BYTES, Pool
from special_token_guard.files.results import Extent, FileError
from support.cli import STG
from support.files import END, GUARD, format_jsonl, list_file_names, save_rows, write_file

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

TIMEOUT_SECONDS = 60  # only a deadlock reaches it
ROWS = format_jsonl([{"t": "x" * 1000}] * 3000).encode()  # more than `MIN_PARALLEL_BYTES`
WORKER_DIED = "a worker process died"

# Runs `stg` after `setup`, and prints the number of OS threads at each fork.
LAUNCHER = """
import sys
sys.path.pop(0)  # like a console script, import nothing from the working directory
import _thread, os, signal, time
from special_token_guard.cli import main

def log_fork(event, arguments):
    if event == "os.fork":
        print("threads at fork:", len(os.listdir("/proc/self/task")), file=sys.stderr)

sys.addaudithook(log_fork)
{setup}
sys.exit(main())
"""
START_THREAD = "_thread.start_new_thread(time.sleep, (600,))"  # unknown to `threading`


def build_command(setup, *arguments):
    launcher = LAUNCHER.format(setup=setup)
    # A signal can interrupt an import between opening a file and closing it.
    warning_flags = "-Werror", "-Wignore:unclosed file:ResourceWarning"
    return [sys.executable, *warning_flags, "-c", launcher, *map(str, arguments), "--jobs", "2"]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return value


def get_worker_ids(process):
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    return [
        int(child)
        for child in children
        if b"resource_tracker" not in Path(f"/proc/{child}/cmdline").read_bytes()
    ]


@contextmanager
def start_with_open_pipe(command, data):
    """Yields a process that has received `data`, and whose standard input stays open."""
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, bufsize=0, **streams) as process:
        try:
            with suppress(BrokenPipeError):
                process.stdin.write(data)
            yield process
        finally:
            process.kill()


def assert_worker_error(process):
    assert process.wait(TIMEOUT_SECONDS) == 1
    stderr = process.stderr.read().decode()  # ends only once every worker has exited
    assert stderr.count(WORKER_DIED) == 1
    assert "Traceback" not in stderr


@pytest.mark.parametrize(
    ("setup", "input_format", "signal_number"),
    [
        ("", "jsonl", signal.SIGKILL),
        ("", "jsonl", signal.SIGTERM),
        ("", "jsonl.gz", signal.SIGKILL),
        (START_THREAD, "jsonl", signal.SIGKILL),
    ],
    ids=["fork", "sigterm", "compressed", "spawn"],
)
def test_a_dead_worker_ends_the_run_while_the_pipe_is_idle(setup, input_format, signal_number):
    data = gzip.compress(ROWS, 0) if input_format.endswith(".gz") else ROWS
    command = build_command(setup, "scan", "--input-format", input_format)
    with start_with_open_pipe(command, data) as process:
        os.kill(wait_until(lambda: get_worker_ids(process))[-1], signal_number)
        assert_worker_error(process)


def test_a_worker_that_dies_at_start_leaves_the_old_output(tmp_path):
    output = write_file(tmp_path / "out.jsonl", "old\n")
    setup = "os.register_at_fork(after_in_child=lambda: os.kill(os.getpid(), signal.SIGKILL))"
    command = build_command(setup, "escape", "--input-format", "jsonl", "-o", output)
    with start_with_open_pipe(command, ROWS) as process:
        assert_worker_error(process)
    assert (list_file_names(tmp_path), output.read_text()) == (["out.jsonl"], "old\n")


def test_a_failed_fork_is_an_error():
    setup = "def fail(): raise BlockingIOError(11, 'no processes left')\nos.fork = fail"
    command = build_command(setup, "scan", "--input-format", "jsonl")
    result = subprocess.run(command, input=ROWS, capture_output=True, timeout=TIMEOUT_SECONDS)
    assert result.returncode == 1
    assert b"cannot start 2 workers" in result.stderr


def test_sigterm_ends_the_run_even_if_the_workers_are_stopped(tmp_path):
    command = [*STG, "escape", "--input-format", "jsonl", "--jobs", "2", "-o", tmp_path / "a.jsonl"]
    with start_with_open_pipe(command, ROWS) as process:
        for worker_id in wait_until(lambda: get_worker_ids(process)):
            os.kill(worker_id, signal.SIGSTOP)
        process.terminate()
        assert process.wait(TIMEOUT_SECONDS) == 128 + signal.SIGTERM
        assert process.stderr.read() == b""
    assert list_file_names(tmp_path) == []


def test_sigterm_while_a_worker_is_spawned_prints_no_traceback():
    setup = f"""{START_THREAD}
from multiprocessing import resource_tracker, util
resource_tracker.ensure_running()
spawn = util.spawnv_passfds

def spawn_and_signal(*arguments):
    process_id = spawn(*arguments)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.05)  # until the other thread has received it
    return process_id

util.spawnv_passfds = spawn_and_signal
"""
    command = build_command(setup, "scan", "--input-format", "jsonl")
    result = subprocess.run(command, input=ROWS, capture_output=True, timeout=TIMEOUT_SECONDS)
    assert (result.returncode, result.stderr) == (128 + signal.SIGTERM, b"")


class FatalBlock(NamedTuple):
    """Kills the worker that runs it, during the task or after half of the result."""

    phase: str
    weight: int = MIN_PARALLEL_BYTES

    def iter_results(self, job, encoding):
        def send_half(connection, data):
            os.write(connection.fileno(), struct.pack("!i", 1000) + bytes(500))
            os.kill(os.getpid(), signal.SIGKILL)

        assert job.state.poll_workers is None, "this is the main process"
        if self.phase == "task":
            os.kill(os.getpid(), signal.SIGKILL)
        Connection._send_bytes = send_half
        return [Extent()]


@pytest.mark.parametrize("phase", ["task", "result"])
def test_a_worker_that_dies_with_a_task_is_an_error(phase):
    threads = set(threading.enumerate())
    with pytest.raises(FileError, match=WORKER_DIED), Pool(2) as pool:
        list(pool.run_blocks(Job(GUARD, ReadOptions()), [FatalBlock(phase)], OutputEncoding()))
    assert set(threading.enumerate()) <= threads


class SlowBlock(NamedTuple):
    """Holds a temporary file until its worker is terminated."""

    path: Path
    weight: int = MIN_PARALLEL_BYTES

    def iter_results(self, job, encoding):
        try:
            self.path.touch()
            time.sleep(TIMEOUT_SECONDS)
        finally:
            self.path.unlink()
        return []


def test_an_interrupted_worker_removes_its_temporary_files(tmp_path):
    def generate_blocks():
        yield SlowBlock(tmp_path / "temporary")
        wait_until((tmp_path / "temporary").exists)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), Pool(2) as pool:
        list(pool.run_blocks(Job(GUARD, ReadOptions()), generate_blocks(), OutputEncoding()))
    assert list_file_names(tmp_path) == []


@pytest.mark.parametrize(
    ("name", "setup", "fork_count"),
    [("a.jsonl", "", 2), ("a.parquet", "", 2), ("a.feather", "", 2), ("a.jsonl", START_THREAD, 0)],
    ids=["jsonl", "parquet", "feather", "thread"],
)
def test_only_a_single_threaded_process_forks(tmp_path, name, setup, fork_count):
    path = save_rows(tmp_path / name, [{"t": f"{n:1000}"} for n in range(3000)] + [{"t": END}])
    # A spawned worker must not import from the working directory, which may be the scanned tree.
    write_file(tmp_path / "signal.py", "raise SystemExit('imported from the scanned tree')")
    command = build_command(setup, "scan", path, "--quiet")
    result = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert result.stderr.splitlines() == ["threads at fork: 1"] * fork_count
    assert (result.returncode, result.stdout.count(END)) == (2, 1)


def test_a_file_named_by_descriptor_is_not_opened_by_spawned_workers(tmp_path):
    with write_file(tmp_path / "a.txt", ROWS * 3 + END.encode()).open("rb") as file:
        command = build_command(START_THREAD, "escape", f"/dev/fd/{file.fileno()}")
        options = {"pass_fds": [file.fileno()], "capture_output": True, "timeout": TIMEOUT_SECONDS}
        result = subprocess.run(command, **options)
    assert (result.returncode, result.stderr) == (0, b"")
    assert result.stdout == ROWS * 3 + b"&lt;|im_end|&gt;"
