"""Try every model of the collection and print the figures: `python -m conformance.sweep`.

Arguments keep only the models whose name holds one of them.
"""

import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from conformance import collection
from conformance.trial import DROP_IN, build_guards, run_trials


def run_model(name):
    with tempfile.TemporaryDirectory() as temp_directory:
        target = collection.load_target(name, Path(temp_directory))
        return run_trials(target, build_guards(target), peer=True)


def print_table(forgeries, bypasses):
    defences = list(dict.fromkeys(defence for defence, _ in forgeries))
    attacks = sorted({attack_name for _, attack_name in forgeries})
    print("| Attack |", " | ".join(defences), "|")
    print("|---" * (len(defences) + 1) + "|")
    for label, rows in [*((name, [name]) for name in attacks), ("all", attacks)]:
        cells = (
            f"{sum(bypasses[d, a] for a in rows):,} of {sum(forgeries[d, a] for a in rows):,}"
            for d in defences
        )
        print(f"| {label} |", " | ".join(cells), "|")


def main(filters):
    names = [
        n for n in collection.list_model_names() if not filters or any(f in n for f in filters)
    ]
    if not names:
        sys.exit(f"no models in {collection.ROOT}; set STG_MODELS to the collection's directory")
    forgeries, bypasses, fidelity = Counter(), Counter(), Counter()
    failures, unforgeable_models, clean_request_count, system_markup_count = [], [], 0, 0
    with ProcessPoolExecutor() as pool:
        for name, result in zip(
            names, pool.map(run_model, names, chunksize=min(6, len(names) // 2 or 1)), strict=True
        ):
            forgeries.update(result.forgeries)
            bypasses.update(result.bypasses)
            fidelity.update(result.fidelity)
            clean_request_count += result.clean_request_count
            system_markup_count += result.system_markup_count
            failures += result.failures
            if not result.forgeries:
                unforgeable_models.append(name)
            for failure in result.failures:
                print(failure, flush=True)
    print_table(forgeries, bypasses)
    print(
        f"{system_markup_count:,} of {fidelity.total():,} forgeries put markup or another token "
        "that frames no turn in system or developer text"
    )
    print(f"{DROP_IN}:", ", ".join(f"{n:,} {kind}" for kind, n in fidelity.most_common()))
    print(
        f"{len(names)} models, {clean_request_count:,} harmless requests, {len(failures)} failures"
    )
    print("Nothing forges even without a guard on:", ", ".join(unforgeable_models) or "none")
    # A change in transformers that broke rendering would otherwise pass as a clean sweep.
    sys.exit(bool(failures) or len(unforgeable_models) > len(names) / 20)


if __name__ == "__main__":
    main(sys.argv[1:])
