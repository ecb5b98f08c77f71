"""Buffer request bodies in memory, with a per-request limit and a limit on their total size."""

import asyncio

from ..policy.errors import RequestError
from ..policy.request.body import build_too_large_error
from ..policy.upload import MAX_SPOOL_BYTES
from .messages import Message, Receive
from .metrics import Metrics

READ_TIMEOUT_SECONDS = 30
_CHUNK_BYTES = 1 << 20
_MIN_TOTAL_BYTES = 128 << 20
_SMALL_BODY_RESERVE_BYTES = 32 << 20  # so that large uploads cannot starve small requests


class BodyBudget:
    """Counts the bytes that all requests have buffered. The limit is at least `2 * max_body`."""

    def __init__(self, max_body: int, metrics: Metrics) -> None:
        self.max_body = max_body
        self._total_limit = max(2 * max_body, _MIN_TOTAL_BYTES)
        self._used_bytes = self._spooled_bytes = 0
        self._metrics = metrics

    def resize_reservation(self, old_size: int, new_size: int) -> None:
        """Changes a reservation to `new_size` bytes. Raises `RequestError` over the limit."""
        limit = self._total_limit + (_SMALL_BODY_RESERVE_BYTES if new_size <= _CHUNK_BYTES else 0)
        if new_size > old_size and self._used_bytes + new_size - old_size > limit:
            message = "too many request bodies are in flight; try again shortly"
            raise RequestError(message, "overloaded", 503)
        self._used_bytes += new_size - old_size
        self._metrics.add_value("body_bytes_in_flight", new_size - old_size)

    def resize_spool(self, old_size: int, new_size: int) -> None:
        """Like `resize_reservation`, for the bytes that uploads keep in temporary files."""
        if new_size > old_size and self._spooled_bytes + new_size - old_size > MAX_SPOOL_BYTES:
            message = "too many uploads are in flight; try again shortly"
            raise RequestError(message, "overloaded", 503)
        self._spooled_bytes += new_size - old_size


class BufferedBody:
    """One request's body, buffered until the application has received its last byte."""

    def __init__(self, budget: BodyBudget, receive: Receive) -> None:
        self._budget = budget
        self.receive = receive
        self._reserved_bytes = self._spooled_bytes = 0
        self._replay_offset: int | None = 0  # None after the last chunk
        self.data = b""

    async def read_all(self) -> bool:
        """Reads the body into `data`. Returns False if the client disconnects first."""
        chunks, size, has_more = [], 0, True
        while has_more:
            if not (message := await self.read_message()):
                return False
            chunks.append(message.get("body", b""))
            size, has_more = size + len(chunks[-1]), message.get("more_body", False)
            if size > self._budget.max_body:
                raise build_too_large_error(self._budget.max_body)
            self.reserve_bytes(size)
        # `join` releases the GIL while it copies a large body.
        self.data = (
            await asyncio.to_thread(b"".join, chunks) if size > _CHUNK_BYTES else b"".join(chunks)
        )
        return True

    async def read_message(self) -> Message | None:
        """Returns the next chunk's message, or None if the client has disconnected."""
        try:
            async with asyncio.timeout(READ_TIMEOUT_SECONDS):
                message = await self.receive()
        except TimeoutError:
            reason = f"timed out after {READ_TIMEOUT_SECONDS} s waiting for the request body"
            raise RequestError(reason, "timeout", 408) from None
        return message if message["type"] == "http.request" else None

    def reserve_spool_bytes(self, size: int) -> None:
        self._budget.resize_spool(self._spooled_bytes, size)
        self._spooled_bytes = size

    def reserve_bytes(self, size: int) -> None:
        self._budget.resize_reservation(self._reserved_bytes, size)
        self._reserved_bytes = size

    def release_memory(self) -> None:
        self.data = b""
        self.reserve_bytes(0)
        self.reserve_spool_bytes(0)

    async def replay_chunk(self) -> Message:
        """The application's `receive`. A large body stays reserved until its last chunk is read."""
        if self._replay_offset is None:
            return await self.receive()
        chunk = self.data[self._replay_offset : self._replay_offset + _CHUNK_BYTES]
        self._replay_offset += _CHUNK_BYTES
        if self._replay_offset >= len(self.data):
            self._replay_offset = None
            self.release_memory()
        return {"type": "http.request", "body": chunk, "more_body": self._replay_offset is not None}
