"""Read the JSON formats: Hugging Face's tokenizer and config files, and Mistral's tekken."""

from collections.abc import Iterable, Mapping
from typing import Any

from ...core.json_tree import get_object
from ..vocabulary import FormatError, ReplaceRule, Vocabulary

# Tekken files before version 7 list no tokens: these are implied, and the rest are numbered.
_LEGACY_TEKKEN_TOKENS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
_TOKEN_LIST_KEYS = ("additional_special_tokens", "extra_special_tokens", "chat_control_tokens")

_CONFIG_FILES = ("tokenizer_config.json", "special_tokens_map.json")
_CONFIG_KEYS = {
    "added_tokens_decoder",
    "chat_template",
    "eos_token",
    "unk_token",
    *_TOKEN_LIST_KEYS,
}
# Old versions of transformers saved their keyword arguments, access tokens included.
_SECRET_KEYS = ("use_auth_token", "auth_token", "access_token", "hf_token")


def read_document(document: object, vocabulary: Vocabulary, name: str = "") -> None:
    """Add the contents of `document`, parsed from the JSON file `name`, to `vocabulary`."""
    if not isinstance(document, dict):
        raise FormatError("this JSON is not a tokenizer file")
    if name == "added_tokens.json":  # spelling -> id, so the keys do not identify the format
        for spelling in document:
            vocabulary.add_token(spelling, special=False)
    elif "added_tokens" in document:
        _add_tokens(document["added_tokens"], vocabulary, special=False)
        _read_normalizer(document.get("normalizer"), vocabulary)
        model_type = get_object(document, "model").get("type", "BPE")
        vocabulary.matches_whole_pieces |= model_type != "BPE"
        vocabulary.is_complete = True
        vocabulary.prefix_tokens = _list_prefix_tokens(document.get("post_processor"))
    elif "vocab" in document and isinstance(document.get("config"), dict):
        _read_tekken(document, vocabulary)
        vocabulary.is_complete = True
    elif name in _CONFIG_FILES or not _CONFIG_KEYS.isdisjoint(document):
        read_config(document, vocabulary)
    else:
        raise FormatError("this JSON is not a tokenizer file; pass the model's directory")


def read_config(config: Mapping[str, Any], vocabulary: Vocabulary) -> None:
    """Add the tokens, templates and normalizer flags in `config` to `vocabulary`.

    tokenizer_config.json, special_tokens_map.json and chat_template.json use the same keys.
    """
    _add_tokens(config.get("added_tokens_decoder"), vocabulary, special=False)
    vocabulary.lists_added_tokens |= bool(config.get("added_tokens_decoder"))
    for key in _TOKEN_LIST_KEYS:
        _add_tokens(config.get(key), vocabulary, special=True)
    declared = _get_entries(config.get("chat_control_tokens"))
    vocabulary.declared_tokens.update(entry for entry in declared if isinstance(entry, str))
    for key, value in config.items():
        spelling = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(spelling, str) and key not in _SECRET_KEYS:
            vocabulary.add_named_token(key, spelling)
    templates = config.get("chat_template")
    for entry in [templates] if isinstance(templates, str) else _get_entries(templates):
        template = entry.get("template") if isinstance(entry, dict) else entry
        if not isinstance(template, str):
            raise FormatError(f"a chat template is not a string, got {type(template).__name__}")
        vocabulary.templates.append(template)
    vocabulary.folds_case |= config.get("do_lower_case") is True
    vocabulary.strips_accents |= config.get("strip_accents") is True
    # The Llama and Gemma classes add a BOS unless the config says otherwise.
    is_default = str(config.get("tokenizer_class")).startswith(("Llama", "CodeLlama", "Gemma"))
    vocabulary.adds_bos |= config.get("add_bos_token", is_default) is True


def _get_entries(collection: object) -> Iterable[Any]:
    if isinstance(collection, dict):
        return collection.values()
    if isinstance(collection, list | None):
        return collection or ()
    raise FormatError(
        f"a token or template collection is not a list, got {type(collection).__name__}"
    )


def _add_tokens(collection: object, vocabulary: Vocabulary, special: bool) -> None:
    for entry in _get_entries(collection):
        if isinstance(entry, dict):
            vocabulary.add_token(entry.get("content"), special or entry.get("special") is True)
            if entry.get("normalized") is not False:
                vocabulary.normalized_tokens.add(entry["content"])
        else:
            vocabulary.add_token(entry, special)


def _read_normalizer(normalizer: object, vocabulary: Vocabulary) -> None:
    if not isinstance(normalizer, dict):
        return
    match normalizer.get("type"):
        case "Sequence":
            for child in _get_entries(normalizer.get("normalizers")):
                _read_normalizer(child, vocabulary)
        case "Lowercase":
            vocabulary.folds_case = True
        # With "Precompiled", `tokenizers` drops a mark that follows a character it replaces.
        case "StripAccents" | "Precompiled":
            vocabulary.strips_accents = True
        case "BertNormalizer":
            lowercase, strip_accents = (
                bool(normalizer.get("lowercase")),
                normalizer.get("strip_accents"),
            )
            vocabulary.folds_case |= lowercase
            vocabulary.strips_accents |= lowercase if strip_accents is None else bool(strip_accents)
        case "Replace":
            rule = _read_replace_rule(normalizer)
            vocabulary.marks_spaces |= rule.content == "▁"
            if rule != ReplaceRule(" ", "▁"):
                vocabulary.replace_rules.append(rule)


def _read_replace_rule(normalizer: dict[str, Any]) -> ReplaceRule:
    match normalizer:
        case {"pattern": {"String": str(pattern)}, "content": str(content)}:
            return ReplaceRule(pattern, content)
        case {"pattern": {"Regex": str(pattern)}, "content": str(content)}:
            return ReplaceRule(pattern, content, is_regex=True)
    raise FormatError("a Replace normalizer lacks its pattern or its content")


def _list_prefix_tokens(processor: object) -> list[str]:
    """Return the first token that each step of the post-processor puts before a text."""
    match processor:
        case {"type": "Sequence", "processors": list(children)}:
            return [token for child in reversed(children) for token in _list_prefix_tokens(child)]
        case {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": str(token)}}, *_]}:
            return [token]
        case {"type": "BertProcessing" | "RobertaProcessing", "cls": [str(token), _]}:
            return [token]
    return []


def _read_tekken(document: Mapping[str, Any], vocabulary: Vocabulary) -> None:
    spellings = [
        entry.get("token_str") if isinstance(entry, dict) else None
        for entry in _get_entries(document.get("special_tokens"))
    ] or _LEGACY_TEKKEN_TOKENS.split()
    token_count = document["config"].get("default_num_special_tokens")
    if not isinstance(token_count, int) or token_count > 100_000:
        raise FormatError(
            f"default_num_special_tokens must be an integer <= 100,000, got {token_count!a:.40}"
        )
    for spelling in [*spellings, *(f"<SPECIAL_{n}>" for n in range(len(spellings), token_count))]:
        vocabulary.add_token(spelling, special=True)
