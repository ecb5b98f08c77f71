"""`app.add_middleware(GuardMiddleware)`, or vLLM's `--middleware` with this module's path."""

from .middleware import GuardMiddleware

__all__ = ["GuardMiddleware"]
