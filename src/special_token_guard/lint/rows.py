"""Decide what each field of a row is, and apply the rules for it.

    a list of messages, under any key      contents; the order of the roles
    `instruction`, `prompt`, `output`...   contents, which a template has yet to frame
    a `prompt` that starts with a token    rendered text, continued by `completion` or `chosen`
    any other string, such as `text`       rendered text, or a document if it has no turn

A field's placeholders are compared with the media columns of the nearest object that has any.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from ..chat.index import Index
from ..chat.rules import fields
from ..core.results import Match
from . import media
from .columns import (
    MODALITY_BY_COLUMN,
    Columns,
    Placeholder,
    compare_counts,
    parse_cell,
    read_columns,
)
from .context import has_turns, is_rendered
from .finished import LATE_SYSTEM_MESSAGE
from .grammar import Function, Grammar, get_role
from .markup import check_content
from .rules import Location, Path, Violation, build_text_match
from .search import TokenSearch
from .turns import check_rendered

_PROMPT_KEYS = ("prompt", "input", "instruction", "question", "query")
_COMPLETION_KEYS = ("completion", "chosen", "rejected", "response", "output")
_ROLE_BY_KEY = {
    **dict.fromkeys((*_PROMPT_KEYS, "human", "user"), "user"),
    **dict.fromkeys((*_COMPLETION_KEYS, "answer", "assistant"), "assistant"),
    **dict.fromkeys(("system", "system_prompt"), "system"),
}
_CONTENT_LIST_KEYS = frozenset({"history", *fields.TOOL_LISTS})
_JSON_CELL_KEYS = frozenset({*fields.MESSAGE_LISTS, "prompt", "completion", "chosen", "rejected"})
_OBJECT_LIST_START = re.compile(r"\[\s*\{")
_MAX_REPLIES = 16  # whose placeholders are counted; each is combined with each conversation
_PART_METADATA_KEYS = frozenset({"type", "text", "index"})


def _get_message_role(value: Any) -> Any:
    """Return the role of `value` if it is a message, or else None."""
    if type(value) is not dict:
        return None
    role = value.get("role") or ("value" in value and value.get("from"))
    return role if type(role) is str else None


class RowChecker:
    """Checks rows. `violations` collects the results until the caller clears it."""

    def __init__(self, grammar: Grammar, search: TokenSearch) -> None:
        self._grammar = grammar
        self._search = search
        self.has_tokens = True  # the caller sets it to False for a row in which no string has any
        self.violations: list[tuple[Location, Violation]] = []

    def check_value(self, value: Any, path: Path, columns: Columns) -> None:
        """Check a row, or a value in it that no key gives a meaning."""
        if type(value) is dict:
            self._check_record(value, path, columns)
        elif type(value) is list:
            if value and _get_message_role(value[0]):
                self._compare_media(self._check_messages(value, path), columns, True)
                return
            for index, item in enumerate(value):
                if type(item) in (dict, list) or self.has_tokens:
                    self.check_value(item, (*path, index), columns)
        elif type(value) is str and self.has_tokens:
            self._check_text([(path, value)], columns)

    def _check_record(self, record: dict[str, Any], path: Path, columns: Columns) -> None:
        if not MODALITY_BY_COLUMN.keys().isdisjoint(record):
            columns = read_columns(record, path)
        conversations: list[list[Placeholder]] = []
        replies: list[list[Placeholder]] = []  # alternatives, such as `chosen` and `rejected`
        texts = {}
        for key, value in record.items():
            if type(value) is str and key in _JSON_CELL_KEYS and _OBJECT_LIST_START.match(value):
                value = self._decode_messages(value)
            if type(value) is str and key in _ROLE_BY_KEY:
                texts[key] = value
            elif type(value) is list and value and _get_message_role(value[0]):
                placeholders = self._check_messages(value, (*path, key))
                is_reply = get_role(_get_message_role(value[0])) == "assistant"
                (replies if is_reply and key not in fields.MESSAGE_LISTS else conversations).append(
                    placeholders
                )
            elif type(value) is dict and _get_message_role(value):
                replies.append(self._check_message(value, (*path, key)))
            elif key in _CONTENT_LIST_KEYS:
                self._check_contents(value, (*path, key), None, None)
            elif key == "text" and type(value) is str:
                self._check_text([((*path, key), value)], columns)
            elif self.has_tokens or type(value) is not str:
                self.check_value(value, (*path, key), columns)
        is_chat = bool(conversations) or "instruction" in texts
        if self.has_tokens:
            self._check_keys(record, path)
            if (prompt := self._check_texts(texts, path, columns, replies)) is None:
                return self._compare_conversations(conversations, replies, columns, True)
            history = self._find_placeholders(record.get("history"), (*path, "history"))
            conversations = conversations or [prompt + history]
        elif "instruction" in texts:
            conversations = conversations or [[]]
        return self._compare_conversations(conversations, replies, columns, is_chat)

    def _decode_messages(self, cell: str) -> Any:
        """Return the list of messages in the JSON text `cell`, or else `cell`."""
        messages = parse_cell(cell)
        if not _get_message_role(messages[0]):
            return cell
        self.has_tokens |= 0 in self._search.search_rows(Index([messages]))
        return messages

    def _compare_conversations(
        self,
        conversations: list[list[Placeholder]],
        replies: list[list[Placeholder]],
        columns: Columns,
        is_chat: bool,
    ) -> None:
        for conversation in conversations:
            for reply in replies[:_MAX_REPLIES] or ([],):
                self._compare_media(conversation + reply, columns, is_chat)

    def _check_texts(
        self,
        texts: dict[str, str],
        path: Path,
        columns: Columns,
        replies: list[list[Placeholder]],
    ) -> list[Placeholder] | None:
        """Check the prompt and completion fields `texts`, and add the latter to `replies`.

        Returns the placeholders of the prompt, or None if it is rendered and already compared.
        """
        rendered = [
            key
            for key, text in texts.items()
            if "instruction" not in texts and is_rendered(text, self._find_tokens(text))
        ]
        prompt_key = next((key for key in _PROMPT_KEYS if key in rendered), None)
        placeholders = []
        wordings = []  # `question` and `prompt` are two forms of one text
        has_completion = False
        for key, text in texts.items():
            field = (*path, key), text
            if prompt_key and key in _COMPLETION_KEYS and not text.startswith(texts[prompt_key]):
                self._check_text([((*path, prompt_key), texts[prompt_key]), field], columns)
                has_completion = True
            elif key in rendered:
                if key != prompt_key:
                    self._check_text([field], columns)
            else:
                role = _ROLE_BY_KEY[key]
                found = self._check_content(text, Location(field[0]), role, key == "completion")
                if role == "assistant":
                    replies.append(found)
                elif role == "user" and "instruction" not in texts and key != "input":
                    wordings.append(found)
                else:
                    placeholders += found
        if prompt_key and not has_completion:
            self._check_text([((*path, prompt_key), texts[prompt_key])], columns, is_prompt=True)
        return None if rendered else placeholders + max(wordings, key=len, default=[])

    def _find_tokens(self, text: str) -> Sequence[Match]:
        matches = self._search.get_matches(text)
        return matches and self._grammar.drop_ambiguous(matches)

    def _check_text(
        self, parts: list[tuple[Path, str]], columns: Columns, is_prompt: bool = False
    ) -> None:
        """Check the rendered text that is the concatenation of one or two `parts`."""
        (first_path, first), (last_path, last) = parts[0], parts[-1]
        offset = len(first) if len(parts) > 1 else 0
        matches = self._search.get_matches(last) if self.has_tokens else ()
        if offset:
            matches = [
                *self._search.get_matches(first),
                *(match.shift_by(offset) for match in matches),
            ]
        matches = matches and self._grammar.drop_ambiguous(matches)
        if not (matches or self._grammar.framing.eos_token):
            return

        def locate_match(match: Match) -> tuple[Location, Match]:
            if match.end <= offset:
                return Location(first_path), match
            return Location(last_path), match._replace(
                start=max(0, match.start - offset), end=match.end - offset
            )

        for violation in check_rendered(
            self._grammar, first + last if offset else last, matches, is_prompt
        ):
            location, match = locate_match(violation.match)
            self.violations.append((location, violation._replace(match=match)))
        if columns:  # without a column, the media of rendered text may be stored elsewhere
            placeholders = [
                Placeholder(modality, *locate_match(match))
                for modality, match in media.find_placeholders(self._grammar, matches)
            ]
            self._compare_media(placeholders, columns, has_turns(self._grammar, matches))

    def _check_messages(self, messages: list[Any], path: Path) -> list[Placeholder]:
        placeholders = []
        is_late = has_system = False
        for index, message in enumerate(messages):
            role = _get_message_role(message)
            if role is None:
                self._check_contents(message, (*path, index), None, None)
                continue
            if role in ("user", "assistant") or get_role(role) != "system":
                is_late = True
            elif is_late or (has_system and role.lower() == "system"):
                key = "role" if message.get("role") else "from"
                violation = Violation(
                    "turn-order", build_text_match(role, "turn"), LATE_SYSTEM_MESSAGE
                )
                self.violations.append((Location((*path, index, key), role), violation))
            else:
                has_system |= role.lower() == "system"
            if self.has_tokens or type(message.get("content")) is list:
                placeholders += self._check_message(message, (*path, index))
        return placeholders

    def _check_message(self, message: dict[str, Any], path: Path) -> list[Placeholder]:
        role = _get_message_role(message)
        placeholders = []
        self._check_keys(message, path)
        for key, value in message.items():
            if key not in fields.CONTENT_KEYS:
                self._check_contents(value, (*path, key), role, "tool")
            elif type(value) is str:
                location = Location((*path, key), role)
                placeholders += self._check_content(value, location, get_role(role))
            else:
                self._check_contents(value, (*path, key), role, get_role(role))
                placeholders += self._find_placeholders(value, (*path, key), role)
        return placeholders

    def _check_content(
        self, text: str, location: Location, role: str | None, may_end: bool = False
    ) -> list[Placeholder]:
        """Check one content string by `role`. With `may_end`, an EOS token may end it."""
        if not (matches := self._find_tokens(text)):
            return []
        if may_end and not text[matches[-1].end :].strip():
            symbol = self._grammar.get_symbol(matches[-1])
            if symbol.function is Function.END and not symbol.is_separator:
                matches = matches[:-1]
        violations = check_content(self._grammar, text, matches, role)
        self.violations += ((location, violation) for violation in violations)
        found = media.find_placeholders(self._grammar, matches, is_content=True)
        return [Placeholder(modality, location, match) for modality, match in found]

    def _check_contents(self, value: Any, path: Path, scope: str | None, role: str | None) -> None:
        """Check every string in `value` as content by `role`. `scope` is its message's role."""
        if not self.has_tokens:
            return
        if type(value) is str:
            self._check_content(value, Location(path, scope), role)
        elif type(value) is dict:
            self._check_keys(value, path)
        for key, item in _iter_members(value):
            self._check_contents(item, (*path, key), scope, role)

    def _check_keys(self, record: dict[str, Any], path: Path) -> None:
        for key in record if self.has_tokens else ():
            if self._search.get_matches(key):
                self._check_content(key, Location((*path, key), is_key=True), "tool")

    def _find_placeholders(
        self, value: Any, path: Path, role: str | None = None
    ) -> list[Placeholder]:
        """Return the placeholders in `value`: content parts, or Alpaca's `history`."""
        if type(value) is str:
            found = media.find_placeholders(self._grammar, self._search.get_matches(value), True)
            return [Placeholder(name, Location(path, role), match) for name, match in found]
        part_type = value.get("type") if type(value) is dict else None
        if type(part_type) is str and (modality := media.MODALITY_BY_PART_TYPE.get(part_type)):
            has_data = any(item for key, item in value.items() if key not in _PART_METADATA_KEYS)
            match = build_text_match(part_type, "media")
            return [Placeholder(modality, Location((*path, "type"), role), match, has_data)]
        return [
            placeholder
            for key, item in _iter_members(value)
            for placeholder in self._find_placeholders(item, (*path, key), role)
        ]

    def _compare_media(
        self, placeholders: list[Placeholder], columns: Columns, is_chat: bool
    ) -> None:
        """Unless the row `is_chat`, it may have media and no placeholder, as a caption does."""
        if placeholders or (is_chat and columns):
            self.violations += compare_counts(placeholders, columns)


def _iter_members(value: Any) -> Iterable[tuple[Any, Any]]:
    return value.items() if type(value) is dict else enumerate(value) if type(value) is list else ()
