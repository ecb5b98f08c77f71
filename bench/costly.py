"""Fuzz for the requests that cost the most time and memory for their size.

    pip install atheris hypothesis && python bench/costly.py -max_total_time=300

A request is a few short strings, repeated in some shape up to 40 kB. The cost is reported to the
fuzzer as coverage. Each new maximum is printed; put the worst into `bench/chat.py`.
"""

import json
import sys
import time
import tracemalloc
from itertools import count, cycle
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from special_token_guard import ChatError
from special_token_guard.core.rewrite import MODES
from support.oracle import DEFAULT, build_text_from_bytes

REQUEST_BYTES = 40_000
ROLES = ("user", "assistant", "system")
SHAPES = {
    "one text": lambda role, texts: [{"role": role, "content": "".join(texts)}],
    "messages": lambda role, texts: [{"role": role, "content": text} for text in texts],
    "parts": lambda role, texts: [{"role": role, "content": texts}],
    "items": lambda role, texts: [{"role": role, "tool_calls": texts}],
    "keys": lambda role, texts: [{"role": role, "content": dict.fromkeys(texts, 0)}],
    "arguments": lambda role, texts: [{"role": role, "arguments": json.dumps(texts)}],
}
max_costs = {"seconds a megabyte": 0.0, "times its size": 0.0}


def build_request(source):
    shape, role = source.PickValueInList(list(SHAPES)), source.PickValueInList(list(ROLES))
    is_distinct = source.ConsumeBool()
    units = []
    for _ in range(source.ConsumeIntInRange(1, 3)):
        start, run, end = (build_text_from_bytes(source.ConsumeBytes(size)) for size in (2, 1, 2))
        start = start[: source.ConsumeIntInRange(0, 12)]
        end = end[: source.ConsumeIntInRange(0, 12)]
        units.append(start + run * source.PickValueInList([0, 0, 1, 8, 40, 120, 250]) + end)
    texts, size = [], 0
    for number, unit in zip(count(), cycle(units)):
        texts.append(f"{number:x}{unit}" if is_distinct else unit)
        size += len(texts[-1]) + 3
        if size > REQUEST_BYTES:
            break
    serialized = json.dumps(SHAPES[shape](role, texts), ensure_ascii=False, separators=(",", ":"))
    name = f"{shape}, {role}, {'distinct' if is_distinct else 'equal'}: {units!a:.200}"
    return name, json.loads(serialized), len(serialized.encode(errors="surrogatepass"))


def measure_seconds(request, mode):
    start = time.process_time()
    try:
        DEFAULT.transform_chat(request, mode)
    except ChatError:
        return 0
    return time.process_time() - start


@atheris.instrument_func
def report_cost_level(level):
    """Loop `level` times. The fuzzer keeps an input that reaches a new iteration count."""
    return [iteration for iteration in range(min(int(level), 250)) if iteration % 2]


def check_input(data):
    source = atheris.FuzzedDataProvider(data)
    mode = source.PickValueInList(list(MODES))
    name, request, size = build_request(source)
    if size < REQUEST_BYTES / 2:
        return
    costs = {"seconds a megabyte": measure_seconds(request, mode) / size * 1e6}
    if costs["seconds a megabyte"] > 0.5:  # memory follows time, and tracing it is slow
        costs["seconds a megabyte"] = measure_seconds(request, mode) / size * 1e6
        tracemalloc.start()
        measure_seconds(request, mode)
        costs["times its size"] = tracemalloc.get_traced_memory()[1] / size
        tracemalloc.stop()
    report_cost_level(10 * costs["seconds a megabyte"])
    for unit, cost in costs.items():
        if cost > max_costs[unit]:
            max_costs[unit] = cost
            print(f"{cost:.1f} {unit}: {mode}, {name}", flush=True)


if __name__ == "__main__":
    atheris.Setup([*sys.argv, "-max_len=40", "-len_control=0", "-timeout=60"], check_input)
    atheris.Fuzz()
