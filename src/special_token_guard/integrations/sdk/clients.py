"""Copy each SDK's client with a guarded HTTP client, and without its WebSockets.

`openai` and `google-genai` open WebSockets with the `websockets` package, so no HTTP transport sees
them. Each first reads a WebSocket setting from its client, and the copy refuses at that point.
"""

import copy
from collections.abc import Callable
from typing import Any, NoReturn

from ...core.errors import OptionError
from ..mixins import Mixin, create_instance, get_base_class
from .request import build_websocket_error
from .transport import get_http_library, remove_finalizer

# Takes an HTTP client and the SDK's base URL, and returns the guarded copy of that HTTP client.
type HttpClientWrapper = Callable[[Any, Any], Any]


def copy_client(client: Any, wrap_http_client: HttpClientWrapper) -> Any:
    """Return a copy of `client` that sends all requests through a result of `wrap_http_client`."""
    if get_http_library(client):
        return wrap_http_client(client, client.base_url)
    if get_http_library(getattr(getattr(client, "_api_client", None), "_httpx_client", None)):
        return _copy_genai_client(client, wrap_http_client)
    http_client: Any = getattr(client, "_client", None)
    if not get_http_library(http_client):
        raise OptionError(
            "guard_client takes an openai, anthropic, ollama, google-genai or httpx client, not "
            f"{type(client).__name__}; give a framework a guarded client to use"
        )
    # An SDK does not set its base URL on an HTTP client that it was given.
    guarded = wrap_http_client(http_client, getattr(client, "base_url", http_client.base_url))
    if not hasattr(client, "with_options"):
        result = copy.copy(client)
        vars(result)["_client"] = guarded
        return result
    result = client.with_options(http_client=guarded)  # `copy` keeps resources bound to `client`.
    return _disable_websockets(result) if "websocket_base_url" in vars(result) else result


def _refuse_websocket(*arguments: Any) -> NoReturn:
    error = build_websocket_error()
    error.event.log("websocket")
    raise error


class _OpenAiWithoutWebSockets(Mixin):
    """The Agents SDK reads `websocket_base_url` too, for the connections that it opens itself."""

    websocket_base_url = property(_refuse_websocket)

    def copy(self, **options: Any) -> Any:
        plain: Any = object.__new__(get_base_class(self))  # whose `copy` can read the URL
        vars(plain).update(vars(self))
        return _disable_websockets(plain.copy(**options))

    with_options = copy


def _disable_websockets(client: Any) -> Any:
    return _copy_with_mixin(client, _OpenAiWithoutWebSockets)


def _copy_with_mixin(instance: Any, mixin: type) -> Any:
    result = create_instance(mixin, get_base_class(instance))
    vars(result).update(vars(instance))
    return result


class _GenAiWithoutWebSockets(Mixin):
    """For `BaseApiClient`. Live sessions read its URL, and live interactions its TLS settings."""

    _websocket_base_url = _refuse_websocket
    _websocket_ssl_ctx = property(_refuse_websocket)

    def __del__(self) -> None:
        """Leave the connections open, since the original client shares them."""


def _copy_genai_client(client: Any, wrap_http_client: HttpClientWrapper) -> Any:
    original = client._api_client
    if original._use_google_auth_sync() or original._use_google_auth_async():
        raise OptionError(
            "this google-genai client sends its requests through google-auth, for mutual TLS; set "
            "httpx_client and httpx_async_client in its http_options, with your client certificate"
        )
    base_url = get_http_library(original._httpx_client).URL(original._http_options.base_url or "")
    api_client = _copy_with_mixin(original, _GenAiWithoutWebSockets)
    api_client._httpx_client = wrap_http_client(original._httpx_client, base_url)
    api_client._async_httpx_client = wrap_http_client(original._async_httpx_client, base_url)
    # Without `httpx_async_client`, async calls would use aiohttp if it is installed.
    api_client._http_options = original._http_options.model_copy(
        update={
            "httpx_client": api_client._httpx_client,
            "httpx_async_client": api_client._async_httpx_client,
        }
    )
    vars(api_client).update(
        _owner=client,  # If it were collected, it would close the connections.
        close=original.close,
        aclose=original.aclose,
    )
    result: Any = object.__new__(remove_finalizer(client.__class__))
    if not hasattr(client, "_get_api_client"):  # `Client.aio`
        result.__init__(api_client)
        return result
    result._get_api_client = lambda **settings: api_client
    result.__init__(debug_config=client._debug_config)
    return result
