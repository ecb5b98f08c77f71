"""Rules for the token structure of training rows. `linter.py` explains the steps."""
