"""`guard_client`: the proxy's policy inside a model provider's SDK client.

The guard sits under the SDK, around the transports of its HTTP client. So it sees the bytes that a
server would, whichever helper built them, and a response is restored before it is parsed.
"""

from typing import Any, cast

from ...policy.policy import build_policy_and_limits
from ...policy.request.gemini_files import GeminiUploads
from ...policy.selection import PolicySelector
from .clients import copy_client
from .discovery import ServerCaches
from .request import Settings
from .transport import guard_http_client

__all__ = ["guard_client"]


def guard_client[Client](client: Client, **options: Any) -> Client:
    """Return a copy of `client` whose requests are cleaned and whose responses are restored.

        client = guard_client(OpenAI())

    `client` is that of `openai`, `anthropic`, `ollama`, `google-genai` or `httpx`, sync or async.
    It stays unguarded itself, and shares its connections with the copy. `options` are those of
    `GuardMiddleware`. The copy reads each model's tokens from the server and caches them, so create
    it once. A refused request raises the SDK's own error for its status. The copy opens no
    WebSocket, whose messages it could not check.
    """
    policy, limits = build_policy_and_limits(options)
    selector, uploads = PolicySelector(policy), GeminiUploads(limits.max_body)

    def wrap_http_client(http_client: Any, base_url: Any) -> Any:
        settings = Settings(selector, ServerCaches(selector, base_url), limits, uploads)
        return guard_http_client(http_client, settings)

    return cast(Client, copy_client(client, wrap_http_client))
