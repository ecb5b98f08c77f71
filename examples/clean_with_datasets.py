"""Repair a dataset with Hugging Face `datasets`.

python examples/clean_with_datasets.py chats.jsonl cleaned.parquet
"""

import sys

from datasets import load_dataset

from special_token_guard.integrations.arrow import clean_batch, refuse_intended

if __name__ == "__main__":
    input_path, output_path = sys.argv[1:]
    dataset = load_dataset("json", data_files=input_path, split="train").with_format("arrow")
    refuse_intended(dataset.iter(1000))
    cleaned = dataset.map(
        clean_batch, batched=True, num_proc=2, fn_kwargs={"findings_column": "findings"}
    )
    cleaned.to_parquet(output_path)
