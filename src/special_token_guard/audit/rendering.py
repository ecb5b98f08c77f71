"""An audit target that gets prompts from a server's render route, which runs no inference."""

from collections import Counter

from ..core.json_tree import get_member
from ..core.tokens.types import Model
from ..models.remote.catalog import DIALECTS, OLLAMA, ServedModel
from ..models.remote.probing import RemoteTokenizer, extract_token_ids
from ..models.selection import is_plain_text
from .client import ChatClient, CountedConnection, Endpoint, InconclusiveError
from .routes import OLLAMA_CHAT, OPENAI_CHAT, convert_to_openai
from .scenarios import Json
from .target import AuditTarget, Prompt


class RemoteTarget(AuditTarget):
    """A running server. `render_prompt` always returns None if it has no render route."""

    def __init__(self, connection: CountedConnection, served: ServedModel, model: Model) -> None:
        # A server may try to load an image for a media token, so none is sent.
        tokens = [t for t in model.own_tokens if not t.numbered and t.kind != "media"]
        self.kinds = {t.text: t.kind for t in tokens}
        self.turn_kind_tokens = [t.text for t in tokens if t.kind in ("header", "turn")]
        super().__init__(
            dict.fromkeys([*self.turn_kind_tokens, *(t.text for t in tokens)]),
            markup=[t.text for t in tokens if t.kind == "reasoning"],
        )
        self.text_markers = {text for text in self.tokens if is_plain_text(model.reasons[text])}
        self.raises_errors = False  # if False, a 5xx is a rejection, as in llama-server
        route = OLLAMA_CHAT if served.kind == OLLAMA else OPENAI_CHAT
        self._client = ChatClient(connection, Endpoint(route, served.name))
        self._tokenizer = None
        self.route = "_debug_render_only" if served.kind == OLLAMA else ""
        if dialect := DIALECTS.get(served.kind):
            self._tokenizer = RemoteTokenizer(connection, dialect, served.name)
            self.route = dialect.render_route or "/tokenize"
        self.label = f"{self.route} (render only)"

    def render_prompt(self, request: Json) -> Prompt | None:
        try:
            return self._fetch_prompt(request) if self.route else None
        except InconclusiveError:
            if self.raises_errors:
                raise
            return None

    def count_text_tokens(self, text: str) -> int | None:
        """Return the number of tokens in `text`, or None if the server exposes no tokenizer."""
        ids = self._tokenizer.encode(text) if self._tokenizer else None
        return len(ids) if ids else None

    def _fetch_prompt(self, request: Json) -> Prompt | None:
        if self._tokenizer:
            response = self._client.post_request(self.route, convert_to_openai(request))
        else:
            response = self._client.send_chat(request | {self.route: True})
        if response is None:
            return None
        document = response.document
        if self._tokenizer and (ids := extract_token_ids(document)):
            return self._decode_prompt(self._tokenizer, ids)
        text = document.get("prompt") or get_member(document, "_debug_info", "rendered_template")
        if not isinstance(text, str):
            raise InconclusiveError(f"{self.route} shows no prompt")
        # llama.cpp, and so Ollama, emits an id wherever it finds a token's spelling.
        return Prompt(text, +Counter({token: text.count(token) for token in self.tokens}))

    def _decode_prompt(self, tokenizer: RemoteTokenizer, ids: list[int]) -> Prompt:
        """Decode `ids`. A token's spelling made of ordinary ids, as in Mistral, is not counted."""
        text, segments = tokenizer.decode(ids), tokenizer.decode_pieces(ids)
        if text is None or segments is None:
            raise InconclusiveError("/detokenize does not decode a prompt")
        self.text_markers.difference_update(segments)
        counts = {
            t: text.count(t) if t in self.text_markers else segments.count(t) for t in self.tokens
        }
        return Prompt(text, +Counter(counts))
