"""Whole `stg` processes on files, side by side with ripgrep and a loop over transformers' matcher.

python bench/files.py               # 500 MB of text and 250 MB of rows; needs `rg` on PATH
python bench/files.py --size 50 --only text jsonl

A row marked "cold" has no cached Hyperscan database, as on a CI runner.
"""

import argparse
import bz2
import compileall
import csv
import gzip
import json
import lzma
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from compression import zstd
from functools import cache
from pathlib import Path

from corpus import SOURCES, load_texts

import special_token_guard
from special_token_guard import Guard
from special_token_guard.files.database_cache import load_byte_search

STG = str(Path(sys.executable).with_name("stg"))
TOKEN = "<|im_end|>"
TOKEN_ROW_FRACTION = 0.01  # the share of rows with a stray token
MB = 1_000_000
OPENERS = {"gz": gzip.open, "zst": zstd.open, "xz": lzma.open, "bz2": bz2.open}
corpus_split = "held-out"  # set by `--corpus`


def list_spellings():
    """The peers take no patterns, so they get one number of each numbered token."""
    return [token.text.replace("{N}", "0") for token in Guard().tokens]


def time_command(command, repeat, stdin=b"", exit_codes=(0,), is_cold=False):
    """Return the minimum wall-clock and CPU seconds (workers included) of `repeat` runs."""
    wall_times, cpu_times = [], []
    for _ in range(repeat):
        options = {"input": stdin, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        with tempfile.TemporaryDirectory() as empty_cache:
            environment = os.environ | ({"XDG_CACHE_HOME": empty_cache} if is_cold else {})
            before, start = os.times(), time.perf_counter()
            result = subprocess.run(list(map(str, command)), env=environment, **options)
            wall_times.append(time.perf_counter() - start)
        cpu_times.append(sum(os.times()[2:4]) - sum(before[2:4]))
        if result.returncode not in exit_codes:
            sys.exit(f"{command} exited {result.returncode}: {result.stderr.decode()}")
    return min(wall_times), min(cpu_times)


def print_row(label, timing, size=None, peer=None):
    speed = f"{size / MB / timing[0]:,.1f} MB/s" if size else ""
    against = f"{peer[0]:.3f} s | {peer[0] / timing[0]:.2f}x" if peer else " | "
    print(f"| {label} | {timing[0]:.3f} s | {timing[1]:.2f} s | {speed} | {against} |")
    sys.stdout.flush()


@cache
def load_clean_corpus():
    """Return the corpus with its tokens escaped, so that a file has only the tokens we insert."""
    escape = Guard().escape
    texts = load_texts(corpus_split)
    return {name: escape(text).text for name, text in texts.items() if name != "dense"}


def generate_rows(size):
    """About `size` bytes of questions and answers: mostly prose, with code, CJK and HTML."""
    rng = random.Random(0)
    corpus = load_clean_corpus()
    escape = Guard().escape
    kinds = [corpus[name] for name in ["prose"] * 6 + ["code", "code", "cjk", "html"]]
    while size > 0:
        text = rng.choice(kinds)
        start = rng.randrange(len(text) - 4000)
        middle = start + rng.randrange(50, 500)
        question, answer = text[start:middle], text[middle : middle + rng.randrange(200, 3000)]
        # A sample must not end in the start of a token.
        question, answer = (escape(part + ".").text for part in (question, answer))
        size -= len(question.encode()) + len(answer.encode()) + 90
        yield question + TOKEN * (rng.random() < TOKEN_ROW_FRACTION), answer


def generate_chats(size, reasoning=""):
    for question, answer in generate_rows(size):
        answer = reasoning + answer
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        yield {"messages": turns}


def write_chats(path, size, reasoning=""):
    with open(path, "w", encoding="utf-8") as file:
        for chat in generate_chats(size, reasoning):
            file.write(json.dumps(chat, ensure_ascii=False) + "\n")


def time_peer_loop(path, output=None):
    """Time the peer in this process, which excludes the seconds that its import takes."""
    from transformers.utils import chat_template_utils as peer

    pattern = peer._get_control_token_patterns(tuple(list_spellings()))[0]
    start = time.perf_counter()
    with open(path, encoding="utf-8") as file, open(output or os.devnull, "w") as out:
        for line in file:
            row = json.loads(line)
            marked = peer.mark_control_tokens(row, pattern)
            if output:
                out.write(line if marked == row else json.dumps(marked) + "\n")
    return (time.perf_counter() - start,)


def time_ripgrep(directory, target, repeat, flag="-n"):
    tokens = directory / "tokens"
    tokens.write_text("\n".join(list_spellings()), encoding="utf-8")
    return time_command(["rg", flag, "-Ff", tokens, target], repeat, exit_codes=[0, 1])


def compare_scan(label, target, size, repeat, peer, exit_code):
    """Print the time of `stg scan target` with the cached database, then without it."""
    for suffix in "", ", cold":
        timing = time_command(
            [STG, "scan", target], repeat, exit_codes=[exit_code], is_cold=bool(suffix)
        )
        print_row(label.replace(";", suffix + ";"), timing, size, peer)


def write_repeated(path, data, size):
    """Write `data` as often as fits in `size` bytes, and return the file's size."""
    with path.open("wb") as file:
        file.writelines([data] * max(1, size // len(data)))
        file.flush()
        os.fsync(file.fileno())  # write-back would compete with the timed processes
    return path.stat().st_size


def build_mixed_text():
    return ("\n".join(load_clean_corpus().values()) + "\n").encode()


def bench_clean(directory, size, repeat):
    path = directory / "text.txt"
    size = write_repeated(path, build_mixed_text(), size)
    peer = time_ripgrep(directory, path, repeat, "-c")
    compare_scan("scan, mixed text with no token; rg -c", path, size, repeat, peer, exit_code=0)
    print_row("escape, mixed text with no token", time_command([STG, "escape", path], repeat), size)


def bench_findings(directory, size, repeat):
    data = bytearray(build_mixed_text())
    for offset in range(len(data) - 1, 0, -MB):
        line_end = data.index(b"\n", offset)
        data[line_end:line_end] = TOKEN.encode()
    path = directory / "text.txt"
    size = write_repeated(path, data, size)
    peer = time_ripgrep(directory, path, repeat)
    compare_scan("scan, a finding in every MB; rg -n", path, size, repeat, peer, exit_code=2)
    print_row("escape, a finding in every MB", time_command([STG, "escape", path], repeat), size)


def bench_text(directory, size, repeat):
    for name, text in load_clean_corpus().items():
        path = directory / "text.txt"
        file_size = write_repeated(path, f"{text}\n{TOKEN}\n".encode(), size)
        timing = time_command([STG, "scan", path], repeat, exit_codes=[2])
        peer = time_ripgrep(directory, path, repeat)
        print_row(f"scan, {name} text; rg -n", timing, file_size, peer)


def time_scan_and_escape(name, path, size, repeat, peers=(None, None)):
    print_row(
        f"scan, {name}", time_command([STG, "scan", path], repeat, exit_codes=[2]), size, peers[0]
    )
    output = path.with_name("out-" + path.name)
    print_row(
        f"escape, {name}", time_command([STG, "escape", path, "-o", output], repeat), size, peers[1]
    )


def bench_jsonl(directory, size, repeat):
    path = directory / "chat.jsonl"
    write_chats(path, size // 2)
    peers = time_peer_loop(path), time_peer_loop(path, directory / "peer.jsonl")
    time_scan_and_escape("chat JSON Lines; peer loop", path, path.stat().st_size, repeat, peers)


def bench_reasoning(directory, size, repeat):
    """Every row has preserved markup, so no row takes the fast path for clean rows."""
    path = directory / "chat.jsonl"
    write_chats(path, size // 2, "<think>Let me see.</think>")
    time_scan_and_escape("chat JSON Lines with <think>", path, path.stat().st_size, repeat)


def bench_compressed(directory, size, repeat):
    path = directory / "chat.jsonl"
    write_chats(path, size // 10)
    for suffix, opener in OPENERS.items():
        compressed_path = directory / f"chat.jsonl.{suffix}"
        with path.open("rb") as plain, opener(compressed_path, "wb") as file:
            shutil.copyfileobj(plain, file)
        time_scan_and_escape(
            f"chat JSON Lines, {suffix}", compressed_path, path.stat().st_size, repeat
        )


def bench_json(directory, size, repeat):
    path = directory / "chat.json"
    path.write_text(json.dumps(list(generate_chats(size // 2)), indent=2))
    time_scan_and_escape("JSON array", path, path.stat().st_size, repeat)


def bench_csv(directory, size, repeat):
    path = directory / "table.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerow(["question", "answer"])
        csv.writer(file).writerows(generate_rows(size // 5))
    time_scan_and_escape("CSV", path, path.stat().st_size, repeat)


def bench_parquet(directory, size, repeat):
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.Table.from_pylist(list(generate_chats(size // 5)))
    pq.write_table(table, directory / "chat.parquet", row_group_size=10_000)
    time_scan_and_escape("chat Parquet", directory / "chat.parquet", table.nbytes, repeat)
    with pa.ipc.new_stream(directory / "chat.arrow", table.schema) as file:
        file.write_table(table, 1000)  # as `save_to_disk` does
    time_scan_and_escape("chat Arrow", directory / "chat.arrow", table.nbytes, repeat)


def bench_documents(directory, size, repeat):
    """Twenty files of each format. The speed is that of the text in them."""
    import docx
    import openpyxl
    import pptx
    from reportlab.pdfgen.canvas import Canvas

    lines = [
        line
        for line in load_clean_corpus()["prose"][: size // 1000].split("\n")
        if line.isprintable()
    ]
    pages = [lines[start : start + 50] for start in range(0, len(lines), 50)] + [[TOKEN]]
    word, book, deck = docx.Document(), openpyxl.Workbook(), pptx.Presentation()
    canvas = Canvas(str(directory / "a.pdf"))
    for page in pages:
        deck.slides.add_slide(deck.slide_layouts[1]).placeholders[1].text = "\n".join(page)
        for number, line in enumerate(page):
            canvas.drawString(40, 800 - 15 * number, line)
            word.add_paragraph(line)
            book.active.append([number, " " + line])
        canvas.showPage()
    canvas.save()
    for kind, document in {"pdf": None, "docx": word, "xlsx": book, "pptx": deck}.items():
        if document:
            document.save(directory / f"a.{kind}")
        copies = [
            shutil.copy(directory / f"a.{kind}", directory / f"{n}.{kind}") for n in range(20)
        ]
        timing = time_command([STG, "scan", *copies], repeat, exit_codes=[2])
        print_row(f"scan, {20 * len(pages):,} pages as {kind}", timing, 20 * sum(map(len, lines)))


def bench_small(directory, size, repeat):
    root = directory / "repository"
    for number, row in zip(range(10_000), generate_rows(10**9), strict=False):
        path = root / str(number % 100) / f"{number}.md"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(row), encoding="utf-8")
    peer = time_ripgrep(directory, root, 3 * repeat)
    compare_scan("scan, 10,000 small files; rg -n", root, None, 3 * repeat, peer, exit_code=2)
    print_row(
        "escape, 10,000 small files",
        time_command([STG, "escape", root, "-o", directory / "copy"], 1),
    )


def bench_sarif(directory, size, repeat):
    path = directory / "dirty.txt"
    path.write_text(f"a line with {TOKEN} in it\n" * 20_000)
    for output_format in ("text", "json", "sarif"):
        timing = time_command(
            [STG, "scan", "--format", output_format, path], repeat, exit_codes=[2]
        )
        print_row(f"scan, 20,000 findings as {output_format}", timing)


def bench_start(directory, size, repeat):
    timing = time_command([STG, "scan"], 30, stdin=f"hi {TOKEN}\n".encode(), exit_codes=[2])
    bare = time_command([sys.executable, "-c", "pass"], 30)
    print_row("scan, one line; python -c pass", timing, peer=bare)


BENCHMARKS = {name[6:]: f for name, f in list(globals().items()) if name.startswith("bench_")}


def main():
    global corpus_split
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=500, help="MB of text; rows scale with it")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--corpus", choices=SOURCES, default=corpus_split)
    args = parser.parse_args()
    corpus_split = args.corpus
    if not shutil.which("rg"):
        sys.exit("rg is not on PATH; install ripgrep")
    print(subprocess.check_output(["rg", "--version"], text=True).splitlines()[0], end="\n\n")
    compileall.compile_dir(special_token_guard.__path__[0], quiet=1)  # as an install does
    print("| Work; peer | stg | CPU | Speed | Peer | Ratio |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["XDG_CACHE_HOME"] = cache_directory
        load_byte_search(Guard().matcher, [])  # fills the cache, as any large scan does
        for name in args.only:
            with tempfile.TemporaryDirectory() as directory:
                BENCHMARKS[name](Path(directory), args.size * MB, args.repeat)


if __name__ == "__main__":
    main()
