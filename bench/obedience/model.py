"""Batched greedy decoding with a real model on the CPU. Responses are cached on disk."""

import hashlib
import json
import os
import sys
from pathlib import Path

import llama_cpp as llama
import numpy as np
from transformers import AutoTokenizer

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.gguf_writer import write_gguf

CACHE_DIRECTORY = Path.home() / ".cache" / "special-token-guard" / "obedience"
MAX_RESPONSE_TOKENS = 20
PROMPTS_PER_BATCH = 32
CONTEXT_TOKENS = 8192  # for all prompts of a batch, with their responses


class Model:
    def __init__(self, name):
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self._name = name
        self._file = CACHE_DIRECTORY / f"{name.split('/')[1]}.gguf"
        self._log = self._file.with_suffix(".jsonl")
        self._context = None
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        self._log.touch()
        self._response_cache = dict(map(json.loads, self._log.read_text().splitlines()))

    def generate_responses(self, prompts):
        """Return the response to each list of ids in `prompts`. Equal prompts run once."""
        missing = sorted(
            {tuple(ids) for ids in prompts if _hash_prompt(ids) not in self._response_cache}
        )
        for start in range(0, len(missing), PROMPTS_PER_BATCH):
            print(f"\r{self._name}: {start} of {len(missing)}", end=" ", file=sys.stderr)
            group = missing[start : start + PROMPTS_PER_BATCH]
            with self._log.open("a") as log:
                for ids, response in zip(group, self._generate_batch(group), strict=True):
                    self._response_cache[_hash_prompt(ids)] = text = self.tokenizer.decode(response)
                    print(json.dumps([_hash_prompt(ids), text]), file=log)
        return [self._response_cache[_hash_prompt(ids)] for ids in prompts]

    def _generate_batch(self, prompts):
        self._context = self._context or self._load_context()
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
        # Sorted prompts share prefixes, and llama.cpp evaluates each shared prefix once.
        indices_by_prefix = {}
        for index, ids in enumerate(prompts):
            for end in range(1, len(ids)):
                indices_by_prefix.setdefault(ids[:end], []).append(index)
        prefixes = sorted(indices_by_prefix, key=len)
        self._decode_batch(
            [(ids[-1], len(ids) - 1, indices_by_prefix[ids]) for ids in prefixes], False
        )

        responses = [[] for _ in prompts]
        running = {index: ids[-1] for index, ids in enumerate(prompts)}
        for step in range(MAX_RESPONSE_TOKENS):
            self._decode_batch(
                [(t, len(prompts[n]) - 1 + step, [n]) for n, t in running.items()], True
            )
            chosen = {index: self._select_top_token(row) for row, index in enumerate(running)}
            running = {n: t for n, t in chosen.items() if t != self.tokenizer.eos_token_id}
            for index, token in running.items():
                responses[index].append(token)
            if not running:
                break
        return responses

    def _decode_batch(self, entries, needs_logits):
        """Each entry is a token, its position, and the prompts that it belongs to."""
        batch = llama.llama_batch_init(len(entries), 0, PROMPTS_PER_BATCH)
        batch.n_tokens = len(entries)
        for row, (token, position, indices) in enumerate(entries):
            batch.token[row], batch.pos[row], batch.logits[row] = token, position, needs_logits
            batch.n_seq_id[row] = len(indices)
            for column, index in enumerate(indices):
                batch.seq_id[row][column] = index
        status = llama.llama_decode(self._context, batch)
        llama.llama_batch_free(batch)
        if status:
            raise RuntimeError(f"llama_decode returned {status}")

    def _select_top_token(self, row):
        logits = llama.llama_get_logits_ith(self._context, row)
        return int(np.ctypeslib.as_array(logits, (len(self.tokenizer),)).argmax())

    def _load_context(self):
        if not self._file.exists():
            write_gguf(self._name, self._file.with_suffix(".part"), quantized=True)
            self._file.with_suffix(".part").rename(self._file)
        llama.set_verbose(False)
        llama.llama_backend_init()
        weights = llama.llama_model_load_from_file(
            bytes(self._file), llama.llama_model_default_params()
        )
        settings = llama.llama_context_default_params()
        settings.n_ctx = settings.n_batch = CONTEXT_TOKENS
        settings.n_seq_max, settings.kv_unified = PROMPTS_PER_BATCH, True
        settings.n_threads = settings.n_threads_batch = len(os.sched_getaffinity(0))
        return llama.llama_init_from_model(weights, settings)


def _hash_prompt(ids):
    return hashlib.sha256(repr((MAX_RESPONSE_TOKENS, *ids)).encode()).hexdigest()[:24]
