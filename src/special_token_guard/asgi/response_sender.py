"""Add the guard's headers to a response, and rewrite its body."""

import asyncio
from dataclasses import dataclass

from ..policy.errors import RequestError
from ..policy.headers import ID_HEADER
from ..policy.logging import log
from ..policy.response.framing import ResponseRewriter, make_response_rewriter
from ..policy.response.restoration import ResponseEditor
from .messages import Message, Scope, Send, drop_headers, get_header, send_error

# Rewriting more could block the event loop, so it gets a thread. An escape, a token or a JSON
# string costs as much as many bytes of plain text.
_MAX_INLINE_COST_BYTES = 1 << 14
_DELIMITER_COST_BYTES = 16
_DELIMITERS = b'&<[\\"'


@dataclass(slots=True)
class ResponseSender:
    """Wraps `send` to add the guard's headers and, given an editor, to rewrite the body."""

    _scope: Scope
    _send: Send
    _headers: dict[bytes, bytes]
    _editor: ResponseEditor | None
    _adds_cors_headers: bool
    _rewriter: ResponseRewriter | None = None
    _deferred_start: Message | None = None
    _cost_bytes: int = 0  # of the bytes that the rewriter has not processed yet

    async def send_message(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            await self._handle_start(message)
            return
        if message["type"] == "http.response.body" and self._rewriter:
            chunk, is_last = message.get("body", b""), not message.get("more_body")
            self._cost_bytes += len(chunk)
            if self._cost_bytes <= _MAX_INLINE_COST_BYTES:
                delimiter_count = len(chunk) - len(chunk.translate(None, _DELIMITERS))
                self._cost_bytes += _DELIMITER_COST_BYTES * delimiter_count
            try:
                if self._cost_bytes > _MAX_INLINE_COST_BYTES:
                    body = await asyncio.to_thread(self._rewriter.feed, chunk, is_last)
                else:
                    body = self._rewriter.feed(chunk, is_last)
            except RequestError as error:  # only when not streaming, so nothing is sent yet
                error.event.log(self._scope["path"])
                await send_error(
                    self._scope, self._send, error, self._headers, self._adds_cors_headers
                )
                return
            # Bytes that are still buffered are processed with a later chunk.
            buffered_cost = (1 + _DELIMITER_COST_BYTES) * self._rewriter.buffered_byte_count
            self._cost_bytes = min(self._cost_bytes, buffered_cost)
            if not (body or is_last):
                return
            message = {**message, "body": body}
            if self._deferred_start:
                self._deferred_start["headers"].append((b"content-length", b"%d" % len(body)))
        if start := self._deferred_start:
            self._deferred_start = None
            await self._send(start)
        await self._send(message)

    async def _handle_start(self, message: Message) -> None:
        headers = list(message.get("headers", ()))
        if get_header(headers, ID_HEADER):  # Keep the provider's id, for its support team.
            self._headers.pop(ID_HEADER, None)
        headers = [*drop_headers(headers, self._headers), *self._headers.items()]
        if self._editor and message["status"] == 200:
            if get_header(headers, b"content-encoding") in ("", "identity"):
                self._rewriter = make_response_rewriter(
                    get_header(headers, b"content-type"), self._editor
                )
            else:
                log.warning(
                    "a response was compressed despite Accept-Encoding, so it is not edited"
                )
        if self._rewriter:
            headers = drop_headers(headers, (b"content-length", b"transfer-encoding", b"etag"))
        message = {**message, "headers": headers}
        if self._rewriter and not self._rewriter.is_streaming:
            self._deferred_start = message  # Content-Length is not known yet.
        else:
            await self._send(message)
