"""Find tokens in text. `matcher.py` explains how the modules fit together."""
