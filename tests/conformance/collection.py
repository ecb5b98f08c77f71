"""Targets from a collection of real models' files, which is kept outside this repository.

It holds `templates/`, `tokenizers/<model>/` and `tokens.json`, which lists each model's tokens.
"""

import json
import os
import shutil
from functools import cache
from pathlib import Path

from transformers import PreTrainedTokenizerFast

from conformance.targets import BARE_TEMPLATE, ConformanceTarget
from special_token_guard.audit.local import build_tokenizer
from special_token_guard.models.readers import files

ROOT = Path(os.environ.get("STG_MODELS", Path(__file__).parents[3] / "shared" / "models"))
# These two tokenizers come without their template.
TEMPLATES = {"llama-2": "llava_next--trl.jinja", "kimi-k2": "kimi-k2-instruct--llamacpp.jinja"}


@cache
def load_records():
    """Return the entry in tokens.json for each template and tokenizer directory."""
    return {
        "/".join(file.split("/")[:2]): record
        for record in json.loads((ROOT / "tokens.json").read_text("utf-8"))
        for file in record["files"]
    }


def list_model_names():
    return sorted(f"{path.parent.name}/{path.name}" for path in ROOT.glob("t*s/*"))


def list_spellings(record):
    """Map each token of `record` with an id to its special flag. Ranges give their endpoints."""
    tokens = [t for t in record["tokens"] if t["kind"] != "text-marker"]
    flags = {t["text"]: t["special"] is not False for t in tokens if t["in_tokenizer"] is not False}
    for run in record["numbered"]:
        for number in (run["first"], run["last"]):
            flags[f"{run['prefix']}{number:0{run['width']}}{run['suffix']}"] = run["special"]
    return {text: special for text, special in flags.items() if not text.isalpha()}


def load_target(name, temp_directory):
    path = ROOT / name
    record = load_records().get(name, {"tokens": [], "numbered": []})
    flags = list_spellings(record)
    markup = [t["text"] for t in record["tokens"] if t["kind"] in ("reasoning", "media")]
    if path.is_file():
        tokenizer = _build_substitute_tokenizer(path.read_text("utf-8"), flags)
        tokenizer.save_pretrained(temp_directory)
        return ConformanceTarget(name, tokenizer, temp_directory, markup=markup)

    shutil.copytree(path, temp_directory, copy_function=os.symlink, dirs_exist_ok=True)
    os.chmod(temp_directory, 0o700)
    if path.name in TEMPLATES:
        shutil.copy(
            ROOT / "templates" / TEMPLATES[path.name], temp_directory / "chat_template.jinja"
        )
    if (path / "tokenizer.json").exists():
        tokenizer = PreTrainedTokenizerFast.from_pretrained(temp_directory)
        tokenizer.chat_template = tokenizer.chat_template or BARE_TEMPLATE
    else:
        tokenizer = _build_substitute_tokenizer(
            [*files.read_vocabulary(str(temp_directory)).templates, BARE_TEMPLATE][0], flags
        )
    return ConformanceTarget(name, tokenizer, temp_directory, control_tokens=flags, markup=markup)


def _build_substitute_tokenizer(template, flags):
    """Build a tokenizer from `flags`, with default BOS and EOS tokens if it has none."""
    bos = next((t for t in flags if "bos" in t.lower() or "begin_of_text" in t), "<s>")
    eos = next((t for t in flags if "eos" in t.lower() or "end▁of▁sentence" in t), "</s>")
    special = [text for text, flagged in flags.items() if flagged]
    unflagged = [text for text, flagged in flags.items() if not flagged]
    return build_tokenizer(template, special, unflagged, bos_token=bos, eos_token=eos)
