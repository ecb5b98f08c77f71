"""What the proxy, the middleware and the adapters do to a request and its response. No I/O."""
