"""Feed the check of an upload from an ASGI `receive`, and pass its output to the application."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable

from ..policy.check import CheckResult
from ..policy.errors import RequestError
from ..policy.policy import Policy
from ..policy.request.gemini_files import GeminiChunk
from ..policy.upload import FormUpload
from .body_buffer import BufferedBody
from .messages import App, Message, Scope, Send, drop_headers, get_header

type SkeletonCheck = Callable[[bytes], Awaitable[tuple[Policy, CheckResult]]]

_UPLOAD_URL_HEADER = b"x-goog-upload-url"


class StreamedUpload:
    """One upload. `body` reads its chunks and accounts for its memory and its spool."""

    def __init__(self, form: FormUpload, body: BufferedBody, check_skeleton: SkeletonCheck) -> None:
        self._form = form
        self._body = body
        self._check_skeleton = check_skeleton
        self._has_more = True

    async def read_and_check(self) -> tuple[Policy, CheckResult] | None:
        """Reads until the form may be sent. Returns None if the client disconnects first."""
        while self._has_more and not self._form.can_relay:
            if await self._feed_chunk() is None:
                return None
        return await self._check_form()

    async def call_app(self, app: App, scope: Scope, send: Send) -> None:
        """Raises `RequestError` if the end of the form is refused before the response starts."""
        await _call_with_messages(app, scope, self._iter_messages(), self._body, send)

    async def _feed_chunk(self) -> bytes | None:
        if not (message := await self._body.read_message()):
            return None
        self._has_more = message.get("more_body", False)
        output = self._form.feed(message.get("body", b""), is_last=not self._has_more)
        self._body.reserve_bytes(self._form.skeleton_size)
        self._body.reserve_spool_bytes(self._form.spooled_size)
        return output

    async def _check_form(self) -> tuple[Policy, CheckResult]:
        policy, result = await self._check_skeleton(self._form.get_skeleton())
        return policy, await asyncio.to_thread(self._form.accept_result, result, policy)

    async def _iter_messages(self) -> AsyncGenerator[Message]:
        if self._has_more:
            for chunk in self._form.iter_output():
                yield _build_message(chunk)
            while self._has_more:
                if (output := await self._feed_chunk()) is None:
                    yield {"type": "http.disconnect"}
                    return
                if output:
                    yield _build_message(output)
            await self._check_form()
        chunks = self._form.iter_output()
        last_chunk = next(chunks)
        for chunk in chunks:
            yield _build_message(last_chunk)
            last_chunk = chunk
        self._form.close()  # The response can last minutes.
        self._body.release_memory()
        yield _build_message(last_chunk, has_more=False)


async def relay_gemini_chunk(
    chunk: GeminiChunk, app: App, scope: Scope, body: BufferedBody, send: Send
) -> None:
    """Passes `body` to `app` as `chunk` clears it, or raises `RequestError`."""

    async def read_block() -> Message:
        while message := await body.read_message():
            has_more = message.get("more_body", False)
            is_full = chunk.add_data(message.get("body", b""))
            body.reserve_bytes(chunk.buffered_size)
            if is_full or not has_more:
                output = await asyncio.to_thread(chunk.check_block, not has_more)
                return _build_message(output, has_more)
        return {"type": "http.disconnect"}

    async def iter_messages(message: Message) -> AsyncGenerator[Message]:
        while message.get("more_body"):
            yield message
            message = await read_block()
        yield message

    async def send_with_own_url(message: Message) -> None:
        headers = list(message.get("headers", ()))
        if upload_url := get_header(headers, _UPLOAD_URL_HEADER):
            own_url = _build_upload_url(scope, upload_url).encode("latin-1")
            headers = drop_headers(headers, [_UPLOAD_URL_HEADER])
            message = {**message, "headers": [*headers, (_UPLOAD_URL_HEADER, own_url)]}
        await send(message)

    _find_origin(scope)  # Its error must precede the response.
    if (first_message := await read_block())["type"] == "http.request":
        await _call_with_messages(app, scope, iter_messages(first_message), body, send_with_own_url)


def _build_upload_url(scope: Scope, upstream_url: str) -> str:
    """Returns `upstream_url` at the guard's address: a client sends the file to that URL."""
    path = (scope.get("raw_path") or scope["path"].encode()).decode("latin-1")
    prefix = get_header(scope["headers"], b"x-forwarded-prefix").rstrip("/")
    return f"{_find_origin(scope)}{prefix}{path}?{upstream_url.partition('?')[2]}"


def _find_origin(scope: Scope) -> str:
    """Returns the scheme and the host by which the client reached the guard."""
    scheme, forwarded_host, host, client = (
        get_header(scope["headers"], name).partition(",")[0].strip()
        for name in (b"x-forwarded-proto", b"x-forwarded-host", b"host", b"x-forwarded-for")
    )
    if client and host == "localhost" and not forwarded_host:
        raise RequestError(
            "the upload URL cannot be built, since a reverse proxy has replaced the Host header; "
            "have the operator set X-Forwarded-Host and X-Forwarded-Proto there",
            "unchecked_upload",
        )
    return f"{scheme or scope.get('scheme', 'http')}://{forwarded_host or host}"


async def _call_with_messages(
    app: App, scope: Scope, messages: AsyncGenerator[Message], body: BufferedBody, send: Send
) -> None:
    """Raises the `RequestError` of `messages`, if it comes before the response starts.

    `app` then gets the same error from `receive`, and its own response is dropped.
    """
    refusal: RequestError | None = None
    has_started = False

    async def receive() -> Message:
        nonlocal refusal
        try:
            if message := await anext(messages, None):
                return message
        except RequestError as error:
            refusal = error
        if refusal:
            raise refusal
        return await body.receive()

    async def send_unless_refused(message: Message) -> None:
        nonlocal has_started
        if has_started or not refusal:
            has_started = True
            await send(message)

    try:
        await app(scope, receive, send_unless_refused)
    except Exception:
        if not refusal:  # `app` may have wrapped it in another exception.
            raise
    if refusal and not has_started:
        raise refusal


def _build_message(chunk: bytes, has_more: bool = True) -> Message:
    return {"type": "http.request", "body": chunk, "more_body": has_more}
