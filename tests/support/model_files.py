"""Small model files, written by the libraries that own each format."""

import json
from pathlib import Path

import gguf
import mistral_common

from special_token_guard.models import read_model

MISTRAL = Path(mistral_common.__file__).parent / "data"
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
)
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = gguf.TokenType


def read_token_kinds(source):
    return {token.text: token.kind for token in read_model(source).tokens}


def write_model(
    directory, special=("</s>",), unflagged=(), template=None, normalizer=None, **config
):
    added = [{"content": text, "special": text in special} for text in (*special, *unflagged)]
    write_json(directory / "tokenizer.json", {"added_tokens": added, "normalizer": normalizer})
    write_json(directory / "tokenizer_config.json", {"chat_template": template, **config})
    return directory


def write_json(path, document):
    path.write_text(json.dumps(document, ensure_ascii=False), "utf-8")
    return path


def write_gguf(path, types, template=None, eos=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_array("general.nested", [[1, 2], [3]])
    writer.add_float64("general.scale", 0.5)
    if types:
        writer.add_tokenizer_model("gpt2")
        writer.add_token_list(list(types))
        writer.add_token_types([int(kind) for kind in types.values()])
        writer.add_token_merges(["a b", "c d"])
    if eos is not None:
        writer.add_eos_token_id(eos)
    if template:
        writer.add_chat_template(template)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path
