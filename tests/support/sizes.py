"""The sizes of generated test inputs: small by default, and full if `CI` or `EXAMPLES` is set."""

import os


def select_size(*, local, full):
    return full if os.environ.get("CI") or "EXAMPLES" in os.environ else local
