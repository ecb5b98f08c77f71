"""The raw data that the readers extract from a model, before control tokens are selected."""

from dataclasses import dataclass, field
from typing import NamedTuple


class FormatError(Exception):
    """A file is malformed. The caller, which knows the file name, raises the `ModelError`."""


class ReplaceRule(NamedTuple):
    """A normalizer's `Replace` step."""

    pattern: str
    content: str
    is_regex: bool = False


@dataclass
class Vocabulary:
    added_tokens: dict[str, bool] = field(default_factory=dict)  # spelling -> flagged special
    named_tokens: dict[str, str] = field(default_factory=dict)  # "eos_token" -> spelling
    declared_tokens: set[str] = field(default_factory=set)  # listed in `chat_control_tokens`
    templates: list[str] = field(default_factory=list)
    prompts: list[str] = field(default_factory=list)  # prompts rendered by a server, as outlines
    folds_case: bool = False
    strips_accents: bool = False
    marks_spaces: bool = False  # the normalizer replaces spaces with "▁" before token matching
    replace_rules: list[ReplaceRule] = field(default_factory=list)  # except space to "▁"
    normalized_tokens: set[str] = field(default_factory=set)  # matched after normalization
    matches_whole_pieces: bool = False  # normalized text can become any piece, as in Unigram
    reverses_text: bool = False  # a prompt rendered by a server has its content reversed
    strips_tags: bool = False  # such a prompt lacks its content's HTML tags
    is_complete: bool = False  # a whole tokenizer was read, not only its configuration
    lists_added_tokens: bool = False  # a configuration has `added_tokens_decoder`
    is_gguf: bool = False
    # The tokens that tokenizer.json's post-processor puts before a text; None without that file.
    prefix_tokens: list[str] | None = None
    adds_bos: bool = False  # `add_bos_token`, in the tokenizer's config or in GGUF metadata

    def add_token(self, spelling: object, special: bool) -> None:
        if not isinstance(spelling, str):
            raise FormatError(f"a token is not a string, got {type(spelling).__name__}")
        # A model's files can disagree, and any of them may be the one that the server loads.
        self.added_tokens[spelling] = special or self.added_tokens.get(spelling, False)

    def add_named_token(self, name: str, spelling: str) -> None:
        self.add_token(spelling, special=True)
        self.named_tokens[name] = spelling
