"""Tokens, matching and rewriting. No I/O and no dependency."""
