"""Read a model's tokens from a running server."""
