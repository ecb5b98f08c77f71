"""Edit the bytes of a response: one JSON document, server-sent events, or JSON Lines.

What needs no change, or is not JSON, keeps its bytes. JSON that is nested too deeply to edit is
never passed on unedited: a document raises `RequestError`, and a stream ends with an error event.
"""

import re
from typing import Any

from ...chat.rules import MAX_DEPTH
from ...core.json_syntax import DepthError, parse_json
from ..errors import RequestError, build_error_body
from ..request.body import dump_json
from .document import edit_response, edit_unknown
from .event_shapes import StreamEvent
from .events import EventEditor
from .restoration import ResponseEditor


def make_response_rewriter(content_type: str, editor: ResponseEditor) -> ResponseRewriter | None:
    """Return a rewriter for `content_type`, or None if that media type is not edited."""
    if editor.is_file_download:
        return BatchResultsRewriter(editor)
    media_type = content_type.partition(";")[0].strip().lower()
    rewriter = _REWRITERS.get("application/json" if media_type.endswith("+json") else media_type)
    return rewriter(editor) if rewriter else None


def _parse_body(data: bytes) -> Any:
    """Parse `data`, or return None if it is not JSON. Raise `RequestError` if it is too deep."""
    try:
        return parse_json(data, MAX_DEPTH)  # the client could not send a deeper one back
    except DepthError as error:
        message = f"the upstream's response cannot be edited: {error}"
        raise RequestError(message, "response_too_deep", 502) from error
    except ValueError:
        return None


def _is_gemini_chunk(value: Any) -> bool:
    return isinstance(value, dict) and ("candidates" in value or "usageMetadata" in value)


class ResponseRewriter:
    """Rewrites one JSON document, which it buffers until the last chunk."""

    is_streaming = False

    def __init__(self, editor: ResponseEditor) -> None:
        self._editor = editor
        self._buffer = bytearray()

    @property
    def buffered_byte_count(self) -> int:
        return len(self._buffer)

    def feed(self, chunk: bytes, last: bool) -> bytes:
        self._buffer += chunk
        if not last:
            return b""
        data = bytes(self._buffer)
        if not (self._editor.leak_matcher or b"&" in data or rb"\u0026" in data):
            return data
        response = _parse_body(data)
        if isinstance(response, list) and response and all(map(_is_gemini_chunk, response)):
            return self._rewrite_chunk_array(response)
        edited = edit_response(response, self._editor)
        return data if edited == response else dump_json(edited)

    def _rewrite_chunk_array(self, chunks: list[StreamEvent]) -> bytes:
        """Edit Gemini's stream without `alt=sse`: one array, whose chunks can split an escape."""
        event_editor = EventEditor(self._editor)
        edited = [event for chunk in chunks for event in (*event_editor.feed(chunk)[0], chunk)]
        return dump_json([*edited, *event_editor.finish()])


class JsonLinesRewriter(ResponseRewriter):
    is_streaming = True
    _RECORD_END = re.compile(rb"\n")

    def __init__(self, editor: ResponseEditor) -> None:
        super().__init__(editor)
        self._event_editor = EventEditor(editor)
        self._has_failed = False

    def feed(self, chunk: bytes, last: bool) -> bytes:
        output: list[bytes] = []
        try:
            if not self._has_failed:
                self._rewrite_chunk(chunk, last, output)
        except RequestError as error:
            self._has_failed = True
            output.append(
                self._encode_events([*self._event_editor.finish(), self._make_error_event(error)])
            )
        return b"".join(output)

    def _make_error_event(self, error: RequestError) -> StreamEvent:
        return build_error_body(error, "/api/", is_anthropic=False)

    def _rewrite_chunk(self, chunk: bytes, last: bool, output: list[bytes]) -> None:
        # A separator of up to 3 bytes may span two chunks.
        search_start = max(len(self._buffer) - 3, 0)
        self._buffer += chunk
        start = 0
        for match in list(self._RECORD_END.finditer(self._buffer, search_start)):
            output.append(self._rewrite_record(bytes(self._buffer[start : match.end()])))
            start = match.end()
        del self._buffer[:start]
        if last:
            unterminated = self._rewrite_record(bytes(self._buffer)) if self._buffer else b""
            flushed = self._encode_events(self._event_editor.finish())
            output += [unterminated, b"\n\n" if unterminated and flushed else b"", flushed]

    def _rewrite_record(self, record: bytes) -> bytes:
        event = _parse_body(record)
        if not isinstance(event, dict):
            return record
        inserted, changed = self._event_editor.feed(event)
        return self._encode_events(inserted) + (self._encode_events([event]) if changed else record)

    def _encode_events(self, events: list[StreamEvent]) -> bytes:
        return b"".join([dump_json(event) + b"\n" for event in events])


class BatchResultsRewriter(JsonLinesRewriter):
    """Restores a downloaded file if its start shows that it is a batch's. Any other file passes."""

    _HEAD_BYTES = 512
    _BATCH_LINE = re.compile(rb'\{(?:"id": ?"[^"]*", ?)?"custom_id":')
    _is_batch: bool | None = None

    def feed(self, chunk: bytes, last: bool) -> bytes:
        if self._is_batch is None:
            self._buffer += chunk
            if len(self._buffer) < self._HEAD_BYTES and not last:
                return b""
            chunk, self._buffer = bytes(self._buffer), bytearray()
            self._is_batch = bool(self._BATCH_LINE.match(chunk, 0, self._HEAD_BYTES))
        return super().feed(chunk, last) if self._is_batch else chunk

    def _rewrite_record(self, record: bytes) -> bytes:
        line = _parse_body(record) if b"&" in record or rb"\u0026" in record else None
        edited = edit_unknown(line, self._editor)
        return record if edited == line else dump_json(edited) + b"\n" * record.endswith(b"\n")


class ServerSentEventsRewriter(JsonLinesRewriter):
    _RECORD_END = re.compile(rb"\n\r?\n|\r\r")

    def _make_error_event(self, error: RequestError) -> StreamEvent:
        # OpenAI's SDKs raise an exception for Anthropic's error shape too.
        return build_error_body(error, "", is_anthropic=True)

    def _rewrite_record(self, record: bytes) -> bytes:
        lines = record.splitlines()
        data = b"\n".join([line[5:] for line in lines if line.startswith(b"data:")])
        if data.strip() == b"[DONE]":
            return self._encode_events(self._event_editor.finish()) + record
        event = _parse_body(data)
        if not isinstance(event, dict):
            return record
        inserted, changed = self._event_editor.feed(event)
        if changed:
            fields = [line for line in lines if line and not line.startswith(b"data:")]
            record = b"\n".join([*fields, b"data: " + dump_json(event), b"\n"])
        return self._encode_events(inserted) + record

    def _encode_events(self, events: list[StreamEvent]) -> bytes:
        return b"".join(
            (f"event: {event['type']}\n".encode() if "type" in event else b"")
            + b"data: %s\n\n" % dump_json(event)
            for event in events
        )


_REWRITERS = {
    "application/json": ResponseRewriter,
    "application/x-ndjson": JsonLinesRewriter,
    "application/jsonl": JsonLinesRewriter,
    "text/event-stream": ServerSentEventsRewriter,
}
