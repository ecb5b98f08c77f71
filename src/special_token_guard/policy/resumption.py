"""Keep a client from resuming an edited stream at a wrong offset.

llama-server buffers the response to a request with the header `X-Conversation-Id`, and replays it
from a byte offset at `GET /v1/stream?conv_id=ID&from=N`. A client counts the bytes that it got, and
those differ from the server's once an escape is restored. So such a request is sent without the
header, and resuming it gives the server's 404. Other streams resume as they do without a guard.
"""

from functools import partial
from urllib.parse import parse_qs, quote

from ..core.errors import GuardError
from ..models.remote.cache import Caller, ModelCache
from ..models.remote.cache.operations import Steps, start_thread, wait_for
from ..models.remote.client import Transport
from ..models.remote.listing import LLAMA_SERVER
from .errors import RequestError, build_bad_gateway_error
from .policy import Policy
from .requested_model import RequestHead

CONVERSATION_HEADER = "x-conversation-id"
_TIMEOUT_SECONDS = 10


def find_conversation_id(head: RequestHead, policy: Policy) -> str | None:
    """Return the id under which the server would buffer the response, if any."""
    if policy.server_type != LLAMA_SERVER:
        return None
    return next((value for name, value in head.headers if name == CONVERSATION_HEADER), None)


def discard_stream(conversation_id: str, transport: Transport, prefix: str = "") -> Steps[None]:
    """Delete the conversation's earlier stream, which a resuming client would otherwise get."""
    encoded_id = quote(conversation_id, safe="", encoding="latin-1")
    try:
        for suffix in f"?conv_id={encoded_id}", f"/{encoded_id}":  # Early builds have the second.
            target = f"{prefix}/v1/stream{suffix}"
            call = partial(transport, "DELETE", target, {}, None, _TIMEOUT_SECONDS)
            if (yield from wait_for(start_thread(call))).status != 404:
                return
    except GuardError as error:
        raise build_bad_gateway_error() from error


def check_resumption(
    head: RequestHead, policy: Policy, cache: ModelCache, transport: Transport | None
) -> Steps[None]:
    """Refuse a GET of `/v1/stream` if the stream may have been edited and buffered.

    That is possible behind a gateway that hides llama-server, since the header then passes.
    """
    if not (policy.restores_responses or policy.scrubs_responses):
        return
    if not {"conv_id", "from"}.isdisjoint(parse_qs(head.query)):
        yield from cache.refresh(Caller(head.credentials, transport))
        if cache.catalog.kind != LLAMA_SERVER:
            message = "a stream that may have been edited cannot be resumed; send the request again"
            raise RequestError(message, "stream_not_resumable", 404)
