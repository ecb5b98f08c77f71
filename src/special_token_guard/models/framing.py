"""What a model puts around a sequence: its BOS and EOS tokens, and its template's own text."""

from collections.abc import Iterable
from typing import NamedTuple

from .templates.markers import TemplateAnalysis
from .vocabulary import Vocabulary


class Framing(NamedTuple):
    bos_token: str | None = None
    eos_token: str | None = None
    added_bos_token: str | None = None  # what the tokenizer itself puts first, if anything
    template_text: str = ""  # the literal text that the chat templates can print


def build_framing(vocabularies: Iterable[Vocabulary]) -> Framing:
    """Return the framing of a model whose tokenizer and templates are in `vocabularies`."""
    named_tokens: dict[str, str] = {}
    templates: list[str] = []
    added_bos_token = None
    for vocabulary in vocabularies:
        named_tokens |= vocabulary.named_tokens
        templates += vocabulary.templates
        added_bos_token = added_bos_token or _find_added_bos_token(vocabulary)
    return Framing(
        named_tokens.get("bos_token"),
        named_tokens.get("eos_token"),
        added_bos_token,
        TemplateAnalysis(templates, named_tokens).text,
    )


def _find_added_bos_token(vocabulary: Vocabulary) -> str | None:
    # transformers ignores `add_bos_token` if there is a tokenizer.json.
    if vocabulary.prefix_tokens is not None:
        return next(iter(vocabulary.prefix_tokens), None)
    return vocabulary.named_tokens.get("bos_token") if vocabulary.adds_bos else None
