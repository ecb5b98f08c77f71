"""Headers that describe one connection, and so are not forwarded (RFC 9110, 7.6.1)."""

from collections.abc import Sequence

from ..asgi.messages import drop_headers, get_header

HOP_BY_HOP_HEADERS = frozenset(
    {
        b"connection",
        b"expect",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"trailer",
        b"transfer-encoding",
        b"upgrade",
    }
)


def drop_connection_options(headers: Sequence[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    """Returns `headers` without those that `Connection` names, other than `HOP_BY_HOP_HEADERS`.

    A request needs this before it is checked. Otherwise `Connection: content-type` would make the
    guard and the upstream decode its body differently.
    """
    if not (connection := get_header(headers, b"connection")):
        return list(headers)
    options = connection.encode("latin-1").lower().split(b",")
    return drop_headers(headers, {option.strip() for option in options} - HOP_BY_HOP_HEADERS)
