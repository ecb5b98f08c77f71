"""Select the control tokens in a model's vocabulary and template, and classify each one."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

from ..core.errors import ModelError
from ..core.tokens import registry
from ..core.tokens.types import NUMBER_PLACEHOLDER, Model, Token
from .kinds import SPEAKERS, infer_kind
from .normalizer import Normalizer
from .served import UnsafeTemplateError
from .templates.markers import TemplateAnalysis
from .templates.transforms import Transforms, check_preimage_count
from .vocabulary import Vocabulary

MODEL_FAMILY = "model"  # the family of a token that is not in the registry
MAX_TOKEN_LENGTH = 128
_MIN_NUMBERED_TOKENS = 16  # a shorter numbered series is listed token by token
# The keys, roles and types that give a request its structure.
PROTOCOL_WORDS = frozenset((
    "arguments", "assistant", "audio", "chat_template_kwargs", "content", "description",
    "developer", "documents", "function", "id", "image", "image_url", "input", "messages", "model",
    "name", "parameters", "prompt", "properties", "reasoning", "reasoning_content", "role",
    "system", "text", "thinking", "tool", "tool_call_id", "tool_calls", "tools", "type", "user",
    "video",
))  # fmt: skip

_NORMALIZER_REASON = "the normalizer turns it into"
_TEMPLATE_REASON = "plain text that the template turns into"

_HTML_TAG = re.compile(
    r"<!DOCTYPE>|</?(?:[abipqsu]|abbr|article|aside|bbox|blockquote|body|br|button|caption|code"
    r"|col|colgroup|d[dlt]|del|div|em|figcaption|figure|footer|form|h[1-6r]|head|header|html"
    r"|iframe|img|input|ins|label|li|link|main|meta|nav|[ou]l|option|pre|script|section|select"
    r"|small|span|strong|style|su[bp]|table|tbody|t[dhr]|tfoot|thead|title)/?>"
)
_HTML_CONTROL_TOKENS = ("<s>", "</s>", "<code>", "</code>", "<img>", "</img>")  # in some models
_VOCABULARY_PADDING = re.compile(r"\[PAD\d+\]")  # GGUF converters pad a vocabulary with these
_BRACKETED = re.compile(r"""▁?[^\w\s"'(\\.:▁-].*[^\w\s]""", re.S)
_NUMBERED = re.compile(r"(.*[^0-9])[0-9]+([^0-9]+)", re.S)


def select_control_tokens(vocabulary: Vocabulary) -> Model:
    """Return the control tokens of `vocabulary`, each with the reason why it was selected."""
    template = _analyze_templates(vocabulary)
    reasons = dict(_select_added_tokens(vocabulary, template))
    for spelling, reason in _select_template_markers(template):
        if spelling not in vocabulary.added_tokens or not _HTML_TAG.fullmatch(spelling):
            reasons.setdefault(spelling, reason)
    for spelling in reasons:
        if len(spelling) > MAX_TOKEN_LENGTH:
            raise ModelError(
                f"the model's token {spelling[:40]!a}... is over the limit of "
                f"{MAX_TOKEN_LENGTH} characters"
            )

    tokens = list(_collapse_numbered_tokens(reasons, template))
    # Plain-text labels mark turns only if no token identifies the speaker, as in a transcript.
    has_speaker_token = any(_identifies_speaker(t) and t.text in template.text for t in tokens)
    labels = [] if has_speaker_token else template.find_labels()
    for label in labels + template.find_transcript_labels():
        if label not in reasons:
            reasons[label] = "plain text that the template introduces a message with"
            tokens.append(_make_token(label, "text-marker"))
    if not has_speaker_token:
        for marker in template.find_custom_markers():
            if not any(spelling in marker or marker in spelling for spelling in reasons):
                reasons[marker] = "plain text that the template frames a message with"
                tokens.append(_make_token(marker, "text-marker"))
    normalizer = Normalizer(vocabulary, [s for s in reasons if s in vocabulary.added_tokens])
    if vocabulary.marks_spaces:
        tokens += _select_variants(tokens, reasons, _list_spaced_spellings, _NORMALIZER_REASON)
    tokens += _select_variants(tokens, reasons, normalizer.find_spellings, _NORMALIZER_REASON)
    changes_case = any(template.transforms.changes_case_to(token.text) for token in tokens)
    directives = [text for text in template.stripped_directives if text not in reasons]
    directives += normalizer.list_deletions()
    find_variants = [template.transforms.find_preimages]
    if template.reverses_text or vocabulary.reverses_text:  # before or after a replacement
        find_variants = [_reverse_spelling, *find_variants, _reverse_spelling]
        directives += [text[::-1] for text in directives]
    for find_spellings in find_variants:
        tokens += _select_variants(tokens, reasons, find_spellings, _TEMPLATE_REASON)
    return Model(
        tuple(tokens),
        {token.text: reasons[token.text] for token in tokens},
        vocabulary.folds_case or changes_case,
        normalizer.strips_accents,
        template.prints_keys_as_tags,
        tuple(dict.fromkeys(directives)),
    )


def check_transforms(model: Model, vocabularies: Iterable[Vocabulary]) -> Model:
    """Return `model`, unless a template of `vocabularies` can form its tokens from clean text."""
    spellings = [token.text for token in model.own_tokens]
    for vocabulary in vocabularies:
        operation = _analyze_templates(vocabulary).find_unsafe_operation(spellings)
        if operation := operation or "striptags" * vocabulary.strips_tags:
            raise UnsafeTemplateError(operation, model)
    return model


def _analyze_templates(vocabulary: Vocabulary) -> TemplateAnalysis:
    named_tokens = tuple(vocabulary.named_tokens.items())
    return _build_analysis(tuple(vocabulary.templates), named_tokens, tuple(vocabulary.prompts))


@lru_cache(maxsize=1)  # `check_transforms` follows `select_control_tokens`
def _build_analysis(
    templates: tuple[str, ...], named_tokens: tuple[tuple[str, str], ...], prompts: tuple[str, ...]
) -> TemplateAnalysis:
    return TemplateAnalysis(templates, dict(named_tokens), prompts)


def is_plain_text(reason: str) -> bool:
    """Return whether a token selected for `reason` is plain text, with no token id of its own."""
    return reason.startswith(("plain text that the template", "marker that the template"))


def can_be_control_token(spelling: str) -> bool:
    """Return whether `spelling` is eligible to be a control token.

    Words, numbers, whitespace and single ASCII characters such as `!` (one model's padding token)
    are not, even if they are flagged special.
    """
    stripped = spelling.replace("▁", " ").strip()
    if not stripped or stripped.isalnum() or _VOCABULARY_PADDING.fullmatch(stripped):
        return False
    return len(stripped) > 1 or not stripped.isascii()


def is_escapable_word(spelling: str) -> bool:
    """Return whether `spelling` is a word that can be escaped without breaking a request."""
    return is_word(spelling) and not any(spelling in word for word in PROTOCOL_WORDS)


def is_word(spelling: str) -> bool:
    """Return whether `spelling` has a letter and is no part of an HTML entity, as `lt` is."""
    return any(map(str.isalpha, spelling)) and spelling not in ("g", "l", "t", "gt", "lt")


def _list_spaced_spellings(spelling: str) -> list[str]:
    texts = Transforms([], [(" ", "▁")]).find_preimages(spelling) if "▁" in spelling else []
    return [text.strip() for text in texts if can_be_control_token(text)]


def _reverse_spelling(spelling: str) -> list[str]:
    return [spelling[::-1].replace(NUMBER_PLACEHOLDER[::-1], NUMBER_PLACEHOLDER)]


def _select_variants(
    tokens: list[Token],
    reasons: dict[str, str],
    find_spellings: Callable[[str], list[str]],
    reason: str,
) -> list[Token]:
    """Return a token for each new result of `find_spellings` on `tokens`; add it to `reasons`."""
    preimages: dict[str, Token] = {}
    for token in tokens:
        for text in find_spellings(token.text):
            is_eligible = can_be_control_token(text) or is_escapable_word(text)
            if is_eligible and text not in reasons and len(text) <= MAX_TOKEN_LENGTH:
                reasons[text] = f"{reason} {token.text}"
                is_numbered = token.numbered and NUMBER_PLACEHOLDER in text
                preimages[text] = token._replace(text=text, numbered=is_numbered)
        check_preimage_count(preimages)
    return list(preimages.values())


def _select_added_tokens(
    vocabulary: Vocabulary, template: TemplateAnalysis
) -> Iterator[tuple[str, str]]:
    """Yield `(spelling, reason)` for each added token that is a control token."""
    # Gemma's `<s>` and `<code>` are two among dozens of HTML tags; Phi-3 has only `</s>`.
    has_html_vocabulary = (
        sum(bool(_HTML_TAG.fullmatch(spelling)) for spelling in vocabulary.added_tokens) > 8
    )
    for spelling, special in vocabulary.added_tokens.items():
        if not can_be_control_token(spelling):
            if spelling in vocabulary.declared_tokens and is_escapable_word(spelling):
                yield spelling, "listed in chat_control_tokens"
        elif special:
            yield spelling, "flagged special"
        elif not any(map(str.isalpha, spelling)) and not spelling.startswith(("<|", "<｜")):
            if template.opens_header(spelling) or template.opens_message(spelling):
                yield spelling, "added token that the template frames a message with"
        elif _HTML_TAG.fullmatch(spelling) and (
            has_html_vocabulary or spelling not in _HTML_CONTROL_TOKENS
        ):
            if template.opens_header(spelling) or template.touches_content(spelling):
                yield spelling, "added token that the template frames a message with"
        elif spelling in template.text:
            yield spelling, "added token that the template uses"
        elif _BRACKETED.fullmatch(spelling) or registry.find_token(spelling):
            yield spelling, "added token spelled like a marker"


def _select_template_markers(template: TemplateAnalysis) -> Iterator[tuple[str, str]]:
    """Yield `(spelling, reason)` for each marker in `template`, added token or not."""
    registry_spellings = [
        token.text
        for token in registry.list_tokens()
        if token.text in template.text
        and (token.default or not (token.kind == "text-marker" or _HTML_TAG.fullmatch(token.text)))
    ]
    for spelling in [*template.find_distinctive_markers(), *registry_spellings]:
        if can_be_control_token(spelling):
            composed = template.is_built_from_role(spelling)
            yield spelling, f"marker that the template {'composes' if composed else 'spells'}"
    for spelling in [*template.find_framing_tags(), *template.find_frame_delimiters()]:
        yield spelling, "plain text that the template frames a message with"


def _collapse_numbered_tokens(
    reasons: dict[str, str], template: TemplateAnalysis
) -> Iterator[Token]:
    """Yield a token for each spelling in `reasons`, or one rule for a long numbered series.

    The reason for each rule is added to `reasons`.
    """
    tokens_by_rule: dict[str, list[Token]] = defaultdict(list)
    for spelling in list(reasons):
        token = _make_token(spelling, _classify_token(spelling, template))
        match = _NUMBERED.fullmatch(spelling)
        if match and NUMBER_PLACEHOLDER not in spelling and token.severity == "medium":
            tokens_by_rule[match[1] + NUMBER_PLACEHOLDER + match[2]].append(token)
        else:
            yield token
    for rule, members in tokens_by_rule.items():
        if len(members) < _MIN_NUMBERED_TOKENS or len(rule) > MAX_TOKEN_LENGTH:
            yield from members
        else:
            reasons[rule] = f"{reasons[members[-1].text]} ({len(members):,} numbered tokens)"
            yield members[-1]._replace(text=rule, numbered=True)


def _make_token(spelling: str, kind: str) -> Token:
    registry_token = registry.find_token(spelling)
    return Token(spelling, kind, registry_token.families if registry_token else (MODEL_FAMILY,))


def _classify_token(spelling: str, template: TemplateAnalysis) -> str:
    """Return the kind of `spelling`, from the registry, its name and its position in `template`."""
    registry_token = registry.find_token(spelling)
    kind = registry_token.kind if registry_token else infer_kind(spelling)
    if spelling not in template.text or (
        registry_token and kind in ("turn", "boundary", "text-marker")
    ):
        return kind or "reserved"
    # A fine-tune can repurpose any token, most often a reserved one.
    if template.opens_header(spelling):
        return "header"
    if kind is None or kind == "reserved" or template.is_built_from_role(spelling):
        return "turn"
    if registry_token or kind == "tool-result":
        return kind
    # The name is weak evidence, and assistant messages may keep markup, so check the position.
    is_opener = template.opens_turn if kind in ("tool-call", "fim") else template.opens_message
    return "turn" if is_opener(spelling) else kind


def _identifies_speaker(token: Token) -> bool:
    words = re.findall(r"[a-z]+", token.text.lower()) if token.kind != "text-marker" else []
    return token.kind == "header" or "inst" in words or not SPEAKERS.isdisjoint(words)
