"""The HTTP headers that the guard adds or removes."""

COUNT_HEADER = b"x-stg-findings"
ID_HEADER = b"x-request-id"
# The `openai` and `anthropic` SDKs would otherwise retry after a 5xx, and generate a second
# response.
NO_RETRY_HEADERS = {b"x-should-retry": b"false"}
RETRY_HEADERS = {b"retry-after": b"1"}  # with status 503
# RFC 9110 requires this with status 426, which tells a WebSocket client to fall back to HTTP.
UPGRADE_HEADERS = {b"upgrade": b"HTTP/1.1"}
# These describe the original body, and are invalid once it is rewritten.
STALE_HEADERS = (b"content-encoding", b"transfer-encoding", b"content-md5", b"content-digest")


def parse_content_length(value: str) -> int | None:
    """Return the number in a Content-Length header, or None if `value` is not one."""
    # `int` raises for thousands of digits, and any number of 20 digits is over every limit.
    return int(value.lstrip("0")[:20] or "0") if value.isascii() and value.isdecimal() else None
