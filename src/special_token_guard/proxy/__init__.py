"""`stg proxy`: the ASGI request handler in front of an upstream server."""
