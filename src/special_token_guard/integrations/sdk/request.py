"""Read and check the body of one `httpx` request, and build the request to send in its place."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple

from ...models.remote.cache.operations import (
    LoopRunner,
    Steps,
    run_steps,
    run_steps_async,
    start_thread,
    wait_for,
)
from ...policy.check import CheckResult, RawRequest, check_request, decode_request
from ...policy.config import Limits
from ...policy.errors import RequestError
from ...policy.headers import STALE_HEADERS, parse_content_length
from ...policy.policy import Policy
from ...policy.request.body import build_too_large_error, decompress_body
from ...policy.request.gemini_files import GeminiChunk, GeminiUploads
from ...policy.requested_model import RequestHead, find_requested_model
from ...policy.response.restoration import ResponseEditor
from ...policy.resumption import (
    CONVERSATION_HEADER,
    check_resumption,
    discard_stream,
    find_conversation_id,
)
from ...policy.selection import PolicySelector
from ...policy.upload import CHUNK_BYTES, FormUpload, is_form_upload
from .discovery import ClientTransport, ServerCaches


class Settings(NamedTuple):
    """What the transports of one guarded client share."""

    selector: PolicySelector
    caches: ServerCaches
    limits: Limits
    gemini_uploads: GeminiUploads


class CleanedRequest(NamedTuple):
    request: Any
    editor: ResponseEditor | None = None
    finding_count: int = 0


class RequestCleaning:
    """The check of `request`. `inner` is the transport, and `library` is `httpx` or `httpx2`.

    `run_on_loop` is None for a sync client. Call `close` once the request has been sent.
    """

    def __init__(
        self,
        request: Any,
        settings: Settings,
        inner: Any,
        library: Any,
        run_on_loop: LoopRunner | None,
    ) -> None:
        self._request, self._library = request, library
        self._selector, caches, self._limits, self._gemini_uploads = settings
        self._endpoint = endpoint = caches.locate_url(request.method, request.url)
        self._cache, self._route = endpoint.cache, endpoint.route
        self._head = RequestHead.from_bytes(
            endpoint.relative_path, endpoint.query, request.headers.raw
        )
        self._transport = ClientTransport(inner, library, request, self._head, run_on_loop)
        if "websocket" in self._get_header("upgrade").lower():
            raise build_websocket_error()
        self._content_type = self._get_header("content-type")
        self._encoding = self._get_header("content-encoding")
        self._chunks: list[bytes] = []
        self._size = 0
        self._form: FormUpload | None = None
        if is_form_upload(self._route, self._content_type, self._encoding):
            self._form = FormUpload(
                self._route,
                self._endpoint.is_exact,
                self._content_type,
                parse_content_length(self._get_header("content-length")),
                self._limits.max_body,
                partial(SpooledTemporaryFile, CHUNK_BYTES),
            )

    def close(self) -> None:
        if self._form:
            self._form.close()

    def clean_request(self) -> CleanedRequest:
        if self._endpoint.is_data and not self._route.may_hold_batch:
            return CleanedRequest(self._request)
        chunks = (piece for chunk in self._request.stream for piece in self._split_chunk(chunk))
        if self._endpoint.is_data:
            blocks = self._iter_gemini_blocks(chunks)
            return self._replace_content(chain([next(blocks)], blocks))
        has_ended = not any(map(self._add_chunk, chunks))
        if not (form := self._form):
            return run_steps(self._clean_buffered_body())
        checked = run_steps(self._check_form(form, has_ended))

        def iter_content() -> Iterator[bytes]:
            yield from form.iter_output()
            if not has_ended:
                yield from filter(None, (form.feed(chunk, False) for chunk in chunks))
                run_steps(self._check_form(form, True))
                yield from form.iter_output()

        return run_steps(self._build_upload(form, *checked, iter_content()))

    async def clean_async_request(self) -> CleanedRequest:
        if self._endpoint.is_data and not self._route.may_hold_batch:
            return CleanedRequest(self._request)
        stream = self._request.stream
        chunks = (piece async for chunk in stream for piece in self._split_chunk(chunk))
        if self._endpoint.is_data:
            blocks = self._iter_gemini_blocks_async(chunks)
            return self._replace_content(_prepend_block(await anext(blocks), blocks))
        has_ended = True
        async for chunk in chunks:
            if self._add_chunk(chunk):
                has_ended = False
                break
        if not (form := self._form):
            return await run_steps_async(self._clean_buffered_body())
        checked = await run_steps_async(self._check_form(form, has_ended))

        async def iter_content() -> AsyncIterator[bytes]:
            for output in form.iter_output():
                yield output
            if not has_ended:
                async for chunk in chunks:
                    if output := form.feed(chunk, False):
                        yield output
                await run_steps_async(self._check_form(form, True))
                for output in form.iter_output():
                    yield output

        return await run_steps_async(self._build_upload(form, *checked, iter_content()))

    def _get_header(self, name: str) -> str:
        return ", ".join([value for key, value in self._head.headers if key == name])

    def _has_signed_body(self) -> bool:
        is_signed = self._get_header("authorization").startswith("AWS4-")
        return is_signed and self._get_header("x-amz-content-sha256") != "UNSIGNED-PAYLOAD"

    def _split_chunk(self, chunk: bytes) -> Iterable[bytes]:
        """Return `chunk` in pieces if it is of an upload: an SDK may pass a whole file as one."""
        if not (self._form or self._endpoint.is_data):
            return [chunk]
        return (chunk[start : start + CHUNK_BYTES] for start in range(0, len(chunk), CHUNK_BYTES))

    def _iter_gemini_blocks(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        upload = GeminiChunk(self._gemini_uploads, self._head, self._selector.fallback)
        for chunk in chunks:
            if upload.add_data(chunk):
                yield upload.check_block(False)
        yield self._check_last_block(upload)

    async def _iter_gemini_blocks_async(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        upload = GeminiChunk(self._gemini_uploads, self._head, self._selector.fallback)
        async for chunk in chunks:
            if upload.add_data(chunk):
                yield await _run_in_thread(partial(upload.check_block, False))
        yield await _run_in_thread(partial(self._check_last_block, upload))

    def _check_last_block(self, upload: GeminiChunk) -> bytes:
        block = upload.check_block(True)
        if upload.total.event:
            upload.total.event.log(self._endpoint.path)
        return block

    def _replace_content(self, content: Any) -> CleanedRequest:
        """Return the request with `content`, an iterator over the same bytes, as its body."""
        return CleanedRequest(self._copy_request(self._request.headers, content))

    def _copy_request(self, headers: Any, content: Any) -> Any:
        request = self._request
        return self._library.Request(
            request.method,
            request.url,
            headers=headers,
            content=content,
            extensions=request.extensions,
        )

    def _add_chunk(self, chunk: bytes) -> bool:
        """Return whether the request can be sent before the rest of its body is read."""
        if self._form:
            self._form.feed(chunk, False)
            return self._form.can_relay
        self._chunks.append(chunk)
        self._size += len(chunk)
        if self._size > self._limits.max_body:
            raise build_too_large_error(self._limits.max_body)
        return False

    def _check_data(self, data: bytes, was_compressed: bool) -> Steps[tuple[Policy, CheckResult]]:
        """Check `data` with the policy of the model that it names."""
        raw_request = RawRequest(
            data, self._content_type, self._endpoint.path, was_compressed, self._endpoint.is_exact
        )
        body = decode_request(raw_request)
        selection = yield from self._selector.select_policy(
            self._cache,
            self._head,
            find_requested_model(body.value),
            self._transport,
            may_load=not self._head.forbids_loading,
        )
        return selection.policy, check_request(raw_request, selection.policy, body)

    def _check_form(self, form: FormUpload, has_ended: bool) -> Steps[tuple[Policy, CheckResult]]:
        if has_ended:
            form.feed(b"", True)
        policy, result = yield from self._check_data(form.get_skeleton(), False)
        return policy, (
            yield from wait_for(start_thread(partial(form.accept_result, result, policy)))
        )

    def _clean_buffered_body(self) -> Steps[CleanedRequest]:
        data, policy, result = b"".join(self._chunks), self._selector.fallback, CheckResult()
        self._chunks.clear()
        if self._route.label == "resume_stream" and self._request.method == "GET":
            yield from check_resumption(self._head, policy, self._cache, self._transport)
        if not data:
            editor = policy.make_response_editor(result.escapes, self._endpoint.path)
            return CleanedRequest(self._request, editor)
        decompressed = decompress_body(data, self._encoding, self._limits.max_body)
        policy, result = yield from self._check_data(decompressed, decompressed is not data)
        is_rewritten = result.rewritten_body is not None
        data = result.rewritten_body or data
        return (yield from self._build_request(policy, result, data, len(data), is_rewritten))

    def _build_upload(
        self, form: FormUpload, policy: Policy, result: CheckResult, content: Any
    ) -> Steps[CleanedRequest]:
        return self._build_request(policy, result, content, form.content_length, form.is_rewritten)

    def _build_request(
        self,
        policy: Policy,
        result: CheckResult,
        content: Any,
        content_length: int | None,
        is_rewritten: bool,
    ) -> Steps[CleanedRequest]:
        if is_rewritten and self._has_signed_body():
            raise RequestError(
                "the request must be edited, which would invalidate its AWS signature; clean the "
                "messages with special_token_guard.transform_chat, and use the unguarded client",
                "signed_request",
            )
        editor = policy.make_response_editor(result.escapes, self._endpoint.path)
        conversation_id = editor and find_conversation_id(self._head, policy)
        if conversation_id:
            yield from discard_stream(conversation_id, self._transport, self._endpoint.prefix)
        if result.event:
            result.event.log(self._endpoint.path)
        request = self._request
        # Any other stream has been consumed.
        is_reusable = isinstance(request.stream, self._library.ByteStream) and not self._form
        if is_rewritten or conversation_id or not is_reusable:
            headers = request.headers.copy()
            for name in STALE_HEADERS if is_rewritten else (b"transfer-encoding",):
                headers.pop(name.decode(), None)
            if content_length is not None:
                headers["content-length"] = str(content_length)
            if conversation_id:
                del headers[CONVERSATION_HEADER]
            request = self._copy_request(headers, content)
        return CleanedRequest(request, editor, result.event.findings if result.event else 0)


def build_websocket_error() -> RequestError:
    return RequestError(
        "a WebSocket cannot be checked; use HTTP, or connect with the unguarded client and clean "
        "the text of each message with special_token_guard.escape",
        "websocket",
        426,
    )


async def _run_in_thread[T](function: Callable[[], T]) -> T:
    return await run_steps_async(wait_for(start_thread(function)))


async def _prepend_block(first: bytes, blocks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    yield first
    async for block in blocks:
        yield block
