"""Restore a request's escapes in its response, whole or streamed."""
