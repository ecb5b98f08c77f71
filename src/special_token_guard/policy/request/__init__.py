"""Decode, check and rewrite a request body."""
