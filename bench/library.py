"""The library beside transformers' matcher holding the same tokens. Ratios above 1 favour us."""

import argparse
import sys
import time
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import corpus
from transformers.utils.chat_template_utils import _get_control_token_patterns, mark_control_tokens

from special_token_guard import Guard, unescape

SIZES = {"200 characters": 200, "2 kB": 2000, "2 MB": 2_000_000}
HOSTILE_INPUTS = {
    "deep nesting": lambda n: "<|im_" * (n // 10) + "end|>" * (n // 10),
    "run of openers": lambda n: "<|" * (n // 2),
    "run of backslashes": lambda n: "<" + "\\" * n + "u003c",
    "invisible characters": lambda n: ("<|im_" + "\u200b" * 250) * (n // 255),
    "nested switches": lambda n: ("<" + "/" * 40 + "think" * 40) * (n // 241),
    "only findings": lambda n: "<s>" * (n // 3),
    "a million findings (10 MB)": lambda n: "<|im_end|>" * n,
}


def measure_interleaved(functions, inputs):
    """Return the CPU seconds of each of `functions` per item of `inputs`, at its best run.

    The functions take turns, so that a change in the machine's load affects all of them.
    """
    runs, total_seconds = [[] for _ in functions], 0.0
    while len(runs[0]) < 3 or total_seconds < 0.3:
        for function, seconds in zip(functions, runs, strict=True):
            start = time.process_time()
            for item in inputs:
                function(item)
            seconds.append(time.process_time() - start)
            total_seconds += seconds[-1]
    return [min(seconds) / len(inputs) for seconds in runs]


def measure_seconds(function, inputs):
    return measure_interleaved([function], inputs)[0]


def list_spellings(guard):
    """Return the tokens of `guard`. A numbered rule gives one spelling, which favours the peer."""
    return tuple(token.text.replace("{N}", "7") for token in guard.tokens)


def make_peer(guard):
    pattern = _get_control_token_patterns(list_spellings(guard))[0]
    return lambda value: mark_control_tokens(value, pattern)


def sample_text(text, size):
    step = max(size, len(text) // 300)
    return [text[start : start + size] for start in range(0, len(text) - size + 1, step)]


def print_table(title, header, rows):
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |", flush=True)


def bench_escape(title, guard, texts):
    rows, ratios = [], []
    # Measure the steady state: a guard compiles its patterns once it has seen enough text.
    guard.matcher.find_candidates_in_utf8(b"")
    for text in texts.values():
        guard.scan(text)
    for name, text in texts.items():
        cells = []
        for size in SIZES.values():
            inputs = sample_text(text, size)
            our_seconds, peer_seconds = measure_interleaved(
                [guard.escape, make_peer(guard)], inputs
            )
            ratios.append(peer_seconds / our_seconds)
            cells.append(f"{ratios[-1]:.1f}× ({size / our_seconds / 1e6:.0f})")
        rows.append([name, *cells])
    summary = f"geometric mean {geometric_mean(ratios):.1f}×, worst {min(ratios):.1f}×"
    print_table(f"{title}: {summary} (million characters a second)", ["text", *SIZES], rows)


def bench_hostile(guard):
    rows = []
    for name, make in HOSTILE_INPUTS.items():
        small, large = (measure_seconds(guard.scrub, [make(size)]) for size in (100_000, 1_000_000))
        rows.append([name, f"{large:.2f} s", f"{large / small:.1f}×"])
    print_table("scrub on hostile text", ["text", "a million characters", "against a tenth"], rows)


def bench_other_calls(guard, texts):
    def transform_chunks(text):
        return list(guard.transform_stream(text[n : n + 4] for n in range(0, len(text), 4)))

    def format_prompt(text):
        return guard.format("<|im_start|>user\n{text}<|im_end|>", text=text)

    escaped = guard.transform(texts["dense"], "reversible").text
    rows = [
        [
            name,
            *(
                f"{measure_seconds(function, sample_text(text, n)[:30]) * 1e6:,.1f}"
                for n in SIZES.values()
            ),
        ]
        for name, function, text in (
            ("stream of 4-character chunks, prose", transform_chunks, texts["prose"]),
            ("format, prose", format_prompt, texts["prose"]),
            ("scan and read the findings, dense", lambda t: guard.scan(t).findings, texts["dense"]),
            ("scrub, dense", guard.scrub, texts["dense"]),
            ("reversible, dense", partial(guard.transform, mode="reversible"), texts["dense"]),
            ("unescape, dense", unescape, escaped),
        )
    ]
    print_table("Other calls, in microseconds", ["call", *SIZES], rows)


def bench_loading(sources):
    rows = [[Path(s).name, f"{measure_seconds(Guard.from_model, [s]):.2f} s"] for s in sources]
    print_table("from_model", ["source", "time"], rows)


def bench_hyperscan(guard, texts):
    import hyperscan

    database = hyperscan.Database()
    database.compile([text.encode() for text in list_spellings(guard)], literal=True)
    rows = []
    for name, text in texts.items():
        scan = partial(database.scan, match_event_handler=lambda *_: None)
        peer_seconds = measure_seconds(lambda text, scan=scan: scan(text.encode()), [text])
        rows.append([name, f"{peer_seconds / measure_seconds(guard.scan, [text]):.2f}×"])
    print_table("scan beside Hyperscan, which undoes no disguise, on 2 MB", ["text", "ratio"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", choices=corpus.SOURCES, default="held-out")
    parser.add_argument("parts", nargs="*", help="registry models hostile others loading ceiling")
    parser.add_argument("--model", action="append", help="instead of the qwen and llama3 families")
    parser.add_argument("--no-fast", action="store_true", help="as if `fast` were not installed")
    args = parser.parse_args()
    if args.no_fast:
        sys.modules["hyperscan"] = None
    texts, guard = corpus.load_texts(args.corpus), Guard()
    clean = {name: text for name, text in texts.items() if name != "dense"}
    models = {Path(source).name: Guard.from_model(source) for source in args.model or ()}
    models = models or {name: Guard(families=[name]) for name in ("qwen", "llama3")}
    parts = {
        "registry": lambda: bench_escape("escape, whole registry", guard, texts),
        "models": lambda: [
            bench_escape(f"escape, {name}", model_guard, clean)
            for name, model_guard in models.items()
        ],
        "hostile": lambda: bench_hostile(guard),
        "others": lambda: bench_other_calls(guard, texts),
        "loading": lambda: args.model and bench_loading(args.model),
        "ceiling": lambda: args.no_fast or bench_hyperscan(guard, texts),
    }
    for name in args.parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
