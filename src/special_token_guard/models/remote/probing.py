"""Send probes to a server's tokenizer routes: texts, token ids and sample conversations.

A server rejects some probes on purpose, even with status 500: a conversation that the template
forbids, or an id past the vocabulary. Taking a fault for a rejection would lose tokens, so a
rejection must recur while the same route accepts a request that it has accepted before.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ..served import SilentServerError
from .client import Connection, Response

_TEMPLATE_ERROR = re.compile(rb"jinja|template", re.I)

PROBE_TEXT = "stgText"  # any change of case alters it
PROBE_VALUE = "stgvalue0"  # Mistral requires 9 alphanumerics in a call id
_USER, _ASSISTANT, _SYSTEM = (
    {"role": r, "content": PROBE_TEXT} for r in ("user", "assistant", "system")
)
# The non-standard key is for Qwen3-Coder's template, which prints such a key as a tag.
_PROPERTY = {"type": "string", "description": PROBE_VALUE, PROBE_VALUE: PROBE_VALUE}
_SCHEMA = {"type": "object", "properties": {PROBE_VALUE: _PROPERTY}}
_TOOL = {
    "name": PROBE_VALUE,
    "description": PROBE_VALUE,
    "parameters": {**_SCHEMA, "required": [PROBE_VALUE]},
}
_CALL = {"name": PROBE_VALUE, "arguments": f'{{"{PROBE_VALUE}": "{PROBE_VALUE}"}}'}
_ASSISTANT_CALL = {
    **_ASSISTANT,
    "tool_calls": [{"id": PROBE_VALUE, "type": "function", "function": _CALL}],
}
_TOOL_RESULT = {
    "role": "tool",
    "content": PROBE_TEXT,
    "name": PROBE_VALUE,
    "tool_call_id": PROBE_VALUE,
}
# A template may reject any of these but the first, so each adds one feature.
CONVERSATIONS: tuple[dict[str, Any], ...] = (
    {"messages": [_USER, _ASSISTANT, _USER]},
    {"messages": [_SYSTEM, _USER]},
    {"messages": [{**_SYSTEM, "role": "developer"}, _USER]},
    {
        "messages": [
            _USER,
            {**_ASSISTANT, "reasoning_content": PROBE_VALUE, "reasoning": PROBE_VALUE},
            _USER,
        ]
    },
    {"messages": [_USER], "chat_template_kwargs": {"enable_thinking": True, "thinking": True}},
    {"messages": [_USER], "chat_template_kwargs": {"enable_thinking": False, "thinking": False}},
    {
        "messages": [_USER, _ASSISTANT_CALL, _TOOL_RESULT],
        "tools": [{"type": "function", "function": _TOOL}],
    },
    {"messages": [_USER, _ASSISTANT_CALL, _TOOL_RESULT]},
    {"messages": [_USER], "documents": [{"title": PROBE_VALUE, "text": PROBE_TEXT}]},
)


class Dialect(NamedTuple):
    """The request and response fields of `/tokenize` and `/detokenize` on one kind of server."""

    text_key: str
    decoded_key: str
    encoding: Mapping[str, bool]
    decoding: Mapping[str, bool] = {}
    # Either of these makes a round trip drop the tokens that are flagged special.
    encoding_without_special: Mapping[str, bool] = {}
    decoding_without_special: Mapping[str, bool] = {}
    render_route: str = ""  # returns a prompt as text; if empty, `/tokenize` takes messages
    route_prefix: str = ""
    ids_key: str = "tokens"


LLAMA_CPP = Dialect(
    "content",
    "content",
    encoding={"add_special": False},
    encoding_without_special={"parse_special": False},
    render_route="/apply-template",
)
VLLM = Dialect("prompt", "prompt", encoding={"add_special_tokens": False})
SGLANG = Dialect(
    "prompt",
    "text",
    encoding={"add_special_tokens": False},
    decoding={"skip_special_tokens": False},
    decoding_without_special={"skip_special_tokens": True},
)
KOBOLDCPP = Dialect(
    "prompt",
    "result",
    encoding={"special": False},
    decoding={"special": True},
    decoding_without_special={"special": False},
    render_route="/api/extra/tokenize",
    route_prefix="/api/extra",
    ids_key="ids",
)


class RemoteTokenizer:
    """A served model's tokenizer and template.

    A method returns None if its request is rejected, and raises `ServerDownError` on a fault.
    """

    def __init__(
        self, connection: Connection, dialect: Dialect, model: str, wake: bool = False
    ) -> None:
        self.dialect = dialect
        self._connection, self._model = connection, model
        # A llama-server in router mode would otherwise load the model to answer.
        self._query = "?autoload=false" if dialect is LLAMA_CPP and not wake else ""
        self._encode_route = f"{dialect.route_prefix}/tokenize"
        # The first request that succeeded, by route and by whether it has messages.
        self._accepted_requests: dict[tuple[str, bool], Mapping[str, Any]] = {}

    def encode(self, text: str, **options: bool) -> list[int] | None:
        request = {self.dialect.text_key: text, **self.dialect.encoding, **options}
        return self._fetch_ids(request, may_fail=False)

    def encode_conversation(self, conversation: Mapping[str, Any]) -> list[int] | None:
        return self._fetch_ids(conversation, may_fail=True)

    def decode(self, ids: Sequence[int], may_fail: bool = False, **options: bool) -> str | None:
        """Return the text of `ids`. Set `may_fail` if some may be past the vocabulary."""
        request = {self.dialect.ids_key: ids, **self.dialect.decoding, **options}
        route = f"{self.dialect.route_prefix}/detokenize"
        return self._fetch_field(route, request, self.dialect.decoded_key, str, may_fail)

    def render_prompt(self, conversation: Mapping[str, Any]) -> str | None:
        if route := self.dialect.render_route:
            return self._fetch_field(route, conversation, "prompt", str, may_fail=True)
        ids = self.encode_conversation(conversation)
        return self.decode(ids) if ids else None

    def decode_pieces(
        self, ids: Iterable[int], may_fail: bool = False, **options: bool
    ) -> list[str] | None:
        """Return the spellings of `ids`. A spelling with a line break is returned as several."""
        character, separator = self._separator
        text = self.decode(
            [n for token_id in ids for n in (token_id, separator)], may_fail, **options
        )
        return None if text is None else [piece.strip() for piece in text.split(character)]

    @cached_property
    def _separator(self) -> tuple[str, int]:
        for character in "\n;":  # BERT and T5 have no token for a line break
            ids = (self.encode(character) or [])[-1:]
            if ids and character in (self.decode(ids * 2) or ""):
                return character, ids[0]
        raise SilentServerError(f"{self._connection.url} does not show its model's vocabulary")

    def _fetch_ids(self, request: Mapping[str, Any], may_fail: bool) -> list[int] | None:
        ids = self._fetch_field(self._encode_route, request, self.dialect.ids_key, list, may_fail)
        return extract_token_ids({"tokens": ids})

    def _fetch_field[T](
        self, route: str, request: Mapping[str, Any], key: str, value_type: type[T], may_fail: bool
    ) -> T | None:
        """Return the field `key` of the response. With `may_fail`, a 500 can be a rejection."""
        request_kind = route, "messages" in request
        response = self._post_request(route, request)
        if response.status != 200:
            self._confirm_rejection(
                route, request, response, self._accepted_requests.get(request_kind), may_fail
            )
            return None
        document = self._connection.parse_document(route, response, [key])
        if document is None and request_kind not in self._accepted_requests:
            return None
        value = (document or {}).get(key)
        if not isinstance(value, value_type):
            raise self._connection.make_fault_error(route, response)
        self._accepted_requests.setdefault(request_kind, request)
        return value

    def _confirm_rejection(
        self,
        route: str,
        request: Mapping[str, Any],
        response: Response,
        accepted_request: Mapping[str, Any] | None,
        may_fail: bool,
    ) -> None:
        """Raise `ServerDownError` unless `response` is a deterministic rejection of `request`."""
        error = self._connection.make_fault_error(route, response)
        if response.is_server_error:
            has_error_format = not {"error", "message", "detail"}.isdisjoint(response.document)
            # If the route has accepted nothing yet, only the message tells a rejection.
            is_explained = accepted_request or _TEMPLATE_ERROR.search(response.body)
            if not (may_fail and has_error_format and is_explained):
                raise error
        for _ in range(2 if response.is_server_error else 1):
            if accepted_request and self._post_request(route, accepted_request).status != 200:
                raise error
            if self._post_request(route, request).status != response.status:
                raise error

    def _post_request(self, route: str, request: Mapping[str, Any]) -> Response:
        return self._connection.send_request(route + self._query, {"model": self._model, **request})


def detect_tag_stripping(tokenizer: RemoteTokenizer) -> bool:
    """Return whether the template deletes HTML tags from content, as `striptags` does."""
    message = {**_USER, "content": f"{PROBE_TEXT}<wbr>{PROBE_TEXT}"}
    prompt = tokenizer.render_prompt({"messages": [message]}) or ""
    return (PROBE_TEXT * 2).lower() in prompt.lower()


def extract_token_ids(response: dict[str, Any]) -> list[int] | None:
    ids = response.get("tokens")
    return ids if isinstance(ids, list) and all(type(token_id) is int for token_id in ids) else None
