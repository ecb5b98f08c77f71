"""Hedged requests, which recover from a request that hangs without giving up on a slow server.

No timeout serves both: a short one never reads a slow server, and a long one keeps waiting after
the fault has ended. So a request keeps its long timeout, and while it has no response, a duplicate
with a short timeout is sent every `HEDGE_INTERVAL_SECONDS`. The first response wins:

    0 s  request, hangs      2 s  duplicate, hangs      3 s  fault ends      4 s  duplicate, 200

Discovery requests change nothing on the server, so they can be repeated.
"""

import time
from collections.abc import Mapping
from concurrent import futures
from functools import partial

from ....core.errors import GuardError
from ...served import ServerDownError
from ..client import Connection, Response, Transport
from .operations import start_thread

HEDGE_INTERVAL_SECONDS = 2.0
_DUPLICATE_TIMEOUT_SECONDS = 5.0


class TransportCrashError(ServerDownError):
    """An in-process application or a mock transport raised an exception instead of responding."""


def check_content_type(content_type: str) -> None:
    """Raise `TransportCrashError` for an event stream, which is no document and may never end."""
    if "event-stream" in content_type:
        raise TransportCrashError("the response to a discovery request is an event stream")


class HedgingTransport:
    """Wraps the transport `inner`, or HTTP to `url` if that is None."""

    def __init__(self, url: str, inner: Transport | None) -> None:
        self._url = url
        self._inner = inner

    def __call__(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes | None, timeout: float
    ) -> Response:
        send_request = partial(self.send_once, method, path, headers, body)
        original = start_thread(partial(send_request, timeout))
        pending, hedge_time = {original}, time.monotonic() + HEDGE_INTERVAL_SECONDS
        while True:
            wait_seconds = hedge_time - time.monotonic()
            done, pending = futures.wait(pending, wait_seconds, futures.FIRST_COMPLETED)
            for future in done:
                # A duplicate's failure is ignored, since the original may still succeed.
                if future is original or _is_definite(future):
                    return future.result()
            if not done:
                pending.add(start_thread(partial(send_request, _DUPLICATE_TIMEOUT_SECONDS)))
                hedge_time = time.monotonic() + HEDGE_INTERVAL_SECONDS

    def send_once(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes | None, timeout: float
    ) -> Response:
        transport = self._inner or Connection(self._url, (), timeout).send_over_http
        try:
            return transport(method, path, headers, body, timeout)
        except GuardError:
            raise
        except Exception as error:  # Its message is omitted, since it could hold a credential.
            raise TransportCrashError(f"{method} {path} raised {type(error).__name__}") from error


def _is_definite(future: futures.Future[Response]) -> bool:
    return not future.exception() and future.result().status < 500 and future.result().status != 429
