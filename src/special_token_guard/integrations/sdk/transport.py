"""Wrap the transports of an `httpx` client, to clean its requests and restore its responses.

The SDKs use `httpx`, or its successor `httpx2`, and each refuses the other's objects. Nothing here
imports either: the classes come from whichever the client is built on.
"""

import contextlib
import copy
import sys
from collections.abc import AsyncIterator, Iterator
from functools import cache
from typing import Any

from ...models.remote.cache.operations import (
    LoopRunner,
    bind_event_loop,
)
from ...models.served import ServerUnreachableError
from ...policy.errors import RequestError, build_error_body
from ...policy.headers import (
    COUNT_HEADER,
    NO_RETRY_HEADERS,
    RETRY_HEADERS,
)
from ...policy.request.gemini_files import FINAL_STATUS_HEADERS
from ...policy.response.framing import ResponseRewriter, make_response_rewriter
from .request import CleanedRequest, RequestCleaning, Settings


def get_http_library(http_client: Any) -> Any:
    """Return the module `httpx` or `httpx2` if `http_client` is its client, or else None."""
    for library in filter(None, map(sys.modules.get, ("httpx", "httpx2"))):
        if isinstance(http_client, library.Client | library.AsyncClient):
            return library
    return None


def guard_http_client(http_client: Any, settings: Settings) -> Any:
    """Copy `http_client` and wrap its transports, which keep their TLS and proxy settings."""
    guarded = copy.copy(http_client)
    guarded.__class__ = remove_finalizer(http_client.__class__)
    guarded._transport = _GuardTransport(http_client._transport, http_client, settings)
    guarded._mounts = {
        pattern: transport and _GuardTransport(transport, http_client, settings)
        for pattern, transport in http_client._mounts.items()
    }
    # google-genai's async client bypasses its own transports, for one client per event loop.
    if get_inner_client := getattr(http_client, "_client_for_running_loop", None):
        guarded._client_for_running_loop = lambda: guard_http_client(get_inner_client(), settings)
    return guarded


@cache
def remove_finalizer(client_class: type) -> type:
    """Subclass `client_class` without the `__del__` that would close the shared connections."""
    return type(client_class.__name__, (client_class,), {"__del__": lambda self: None})


class _GuardTransport:
    """Wraps a transport of either library, sync or async."""

    def __init__(self, inner: Any, owner: Any, settings: Settings) -> None:
        self._inner = inner
        self._owner = owner  # If it were collected, it would close `inner`.
        self._library = get_http_library(owner)
        self._settings = settings

    def handle_request(self, request: Any) -> Any:
        if self._is_exempt(request):
            return self._inner.handle_request(request)
        try:
            with contextlib.ExitStack() as stack:
                cleaned = self._start_cleaning(request, None, stack).clean_request()
                with self._watch_connection(request):
                    response = self._inner.handle_request(cleaned.request)
            if not (rewriter := self._make_rewriter(response, cleaned)):
                return response
            document = None if rewriter.is_streaming else rewriter.feed(response.read(), True)
        except RequestError as error:
            return self._build_refusal(request, error)
        return self._build_edited_response(response, rewriter, document)

    async def handle_async_request(self, request: Any) -> Any:
        if self._is_exempt(request):
            return await self._inner.handle_async_request(request)
        try:
            with contextlib.ExitStack() as stack:
                cleaning = self._start_cleaning(request, bind_event_loop(), stack)
                cleaned = await cleaning.clean_async_request()
                with self._watch_connection(request):
                    response = await self._inner.handle_async_request(cleaned.request)
            if not (rewriter := self._make_rewriter(response, cleaned)):
                return response
            document = (
                None if rewriter.is_streaming else rewriter.feed(await response.aread(), True)
            )
        except RequestError as error:
            return self._build_refusal(request, error)
        return self._build_edited_response(response, rewriter, document)

    def close(self) -> None:
        self._owner.close()

    async def aclose(self) -> None:
        await self._owner.aclose()

    def __enter__(self) -> _GuardTransport:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> _GuardTransport:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    def _is_exempt(self, request: Any) -> bool:
        limits = self._settings.limits
        return bool(limits.exempt) and limits.is_exempt(request.url.raw_path.partition(b"?")[0])

    def _start_cleaning(
        self, request: Any, run_on_loop: LoopRunner | None, stack: contextlib.ExitStack
    ) -> RequestCleaning:
        cleaning = RequestCleaning(request, self._settings, self._inner, self._library, run_on_loop)
        stack.callback(cleaning.close)
        return cleaning

    @contextlib.contextmanager
    def _watch_connection(self, request: Any) -> Iterator[None]:
        """Invalidate the cache if the connection fails, since another server may start there."""
        try:
            yield
        except self._library.TransportError:
            self._settings.caches.locate_url(request.method, request.url).cache.invalidate()
            raise

    def _build_refusal(self, request: Any, error: RequestError) -> Any:
        """Return `error` as a response, or raise the library's own error if no connection was made.

        An SDK would retry any exception as a connection error.
        """
        if isinstance(error.__cause__, ServerUnreachableError):
            cause = error.__cause__.__cause__  # Concurrent requests share it, so it is copied.
            is_own = isinstance(cause, self._library.TransportError)
            error_class: Any = type(cause) if is_own else self._library.ConnectError
            raise error_class(str(cause or error), request=request) from cause
        error.event.log(request.url.path)
        body = build_error_body(error, request.url.path, "anthropic-version" in request.headers)
        headers = RETRY_HEADERS if error.status == 503 else NO_RETRY_HEADERS
        if "x-goog-upload-command" in request.headers:
            headers = headers | FINAL_STATUS_HEADERS
        return self._library.Response(error.status, json=body, headers=headers)

    def _make_rewriter(self, response: Any, cleaned: CleanedRequest) -> ResponseRewriter | None:
        if cleaned.finding_count:
            response.headers[COUNT_HEADER.decode()] = str(cleaned.finding_count)
        if response.status_code != 200 or not cleaned.editor:
            return None
        return make_response_rewriter(response.headers.get("content-type", ""), cleaned.editor)

    def _build_edited_response(
        self, response: Any, rewriter: ResponseRewriter, document: bytes | None
    ) -> Any:
        """Build the response to return. `document` is the edited body, or None if it streams."""
        headers = response.headers.copy()
        for name in "content-length", "content-encoding", "etag":
            headers.pop(name, None)
        if document is None:
            stream = _make_stream_class(self._library)(response, rewriter)
        else:
            stream = self._library.ByteStream(document)
        return self._library.Response(
            200, headers=headers, stream=stream, extensions=response.extensions
        )


class _EditedStream:
    """The body of another response, decompressed and rewritten."""

    def __init__(self, response: Any, rewriter: ResponseRewriter) -> None:
        self._response = response
        self._rewriter = rewriter

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._response.iter_bytes():
            yield self._rewriter.feed(chunk, False)
        yield self._rewriter.feed(b"", True)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._response.aiter_bytes():
            yield self._rewriter.feed(chunk, False)
        yield self._rewriter.feed(b"", True)

    def close(self) -> None:
        self._response.close()

    async def aclose(self) -> None:
        await self._response.aclose()


@cache
def _make_stream_class(library: Any) -> type:
    bases = _EditedStream, library.SyncByteStream, library.AsyncByteStream
    return type("EditedStream", bases, {})
