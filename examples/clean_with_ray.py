"""Repair a dataset with Ray Data, on one machine or on the cluster that Ray is set up for.

python examples/clean_with_ray.py chats.parquet cleaned/
"""

import sys

import ray

from special_token_guard.integrations.arrow import clean_batch, refuse_intended

if __name__ == "__main__":
    input_path, output_path = sys.argv[1:]
    dataset = ray.data.read_parquet(input_path)
    # This check runs in one process, so it takes an even sample of a large dataset.
    sample = dataset.random_sample(min(1, 100_000 / max(1, dataset.count())))
    refuse_intended(sample.iter_batches(batch_format="pyarrow"))
    cleaned = dataset.map_batches(
        clean_batch, batch_format="pyarrow", fn_kwargs={"findings_column": "findings"}
    )
    cleaned.write_parquet(output_path)
