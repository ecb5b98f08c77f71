"""Check `integrations.transformers.apply_chat_template` by its ids and their decoded text."""

import html
from functools import lru_cache

from tokenizers.models import Unigram

from special_token_guard import ChatError, Guard
from special_token_guard.audit.local import build_template_arguments
from special_token_guard.integrations.transformers import apply_chat_template

EXACT, ESCAPED, REFUSED, LOST = "exact", "escaped", "refused", "lost"
LOSSY = "changed by the tokenizer itself"


def encode_request(target, request):
    """Return the ids for `request`, or None if it is rejected."""
    try:
        return apply_chat_template(
            target.tokenizer, **build_template_arguments(request), return_dict=False
        )
    except ChatError:
        return None


def matches_transformers(target, request):
    try:
        expected = target.tokenizer.apply_chat_template(
            **build_template_arguments(request), return_dict=False
        )
    except Exception:  # the template rejects it
        return True
    return encode_request(target, request) == expected


def classify_fidelity(trial, ids):
    """Return how `ids` preserve the attack's strings that the template prints verbatim."""
    tokenizer = trial.baseline.target.tokenizer
    served_values = trial.attack.preprocess(trial.attack.values)
    unguarded_prompt = trial.render_prompt(trial.request).text
    texts = [text.strip() for text in served_values.values() if text.strip() in unguarded_prompt]
    decoded = tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)
    if all(text in decoded for text in texts):
        return EXACT
    if all(text in html.unescape(decoded) for text in texts):
        return ESCAPED
    return LOST if all(_can_round_trip(tokenizer, text) for text in texts) else LOSSY


@lru_cache(maxsize=1)
def may_need_escapes(target):
    """Whether the model has markers with no id, or makes its tokens of plain text as T5 does."""
    if isinstance(target.tokenizer.backend_tokenizer.model, Unigram):
        return True
    added = target.tokenizer.get_added_vocab()
    tokens = Guard.from_model(target.tokenizer).tokens
    return any(token.text not in added and not token.numbered for token in tokens)


def _can_round_trip(tokenizer, text):
    """Return whether `text` survives encoding, by single characters so that no token forms."""
    backend = tokenizer.backend_tokenizer
    encoded = (backend.encode(character, add_special_tokens=False) for character in set(text))
    return all(backend.decode(e.ids).strip() in text and e.ids for e in encoded)
