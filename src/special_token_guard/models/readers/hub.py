"""Download tokenizer files from the Hugging Face Hub."""

import os
import re

from ...core.errors import MissingExtraError, ModelError
from .files import TOKENIZER_FILES

_PREFIX = "hf://"
_HUB_ID = re.compile(r"(\w[\w.-]*)/\w[\w.-]*(?:@[\w./-]+)?", re.ASCII)
# Hub mirrors are configured with an `HF_HUB_ETAG_TIMEOUT` of decades. httpcore2 2.19 passes it to
# epoll, which raises `OverflowError` above 2**31 milliseconds.
MAX_TIMEOUT_SECONDS = 86_400


def is_hub_id(source: str) -> bool:
    """Return whether `source` is a Hub id and not a local path.

    A mistyped path must not be sent to the Hub, where a third party may own that name.
    """
    if source.startswith(_PREFIX):
        return True
    match = _HUB_ID.fullmatch(source)
    has_file_extension = source.lower().endswith((".json", ".jinja", ".gguf", ".model"))
    return match is not None and not has_file_extension and not os.path.lexists(match[1])


def download_tokenizer_files(source: str) -> str:
    """Download the tokenizer files of the Hub id `source` and return their cache directory."""
    try:
        from huggingface_hub import constants, snapshot_download
    except ImportError:
        feature = f"{source!r} is not a file or directory, and reading it from the Hub"
        raise MissingExtraError.for_extra(feature, "hub") from None
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    name, _, revision = source.removeprefix(_PREFIX).partition("@")
    try:
        return snapshot_download(
            name, revision=revision or None, allow_patterns=list(TOKENIZER_FILES)
        )
    except Exception as error:  # the client also propagates its HTTP library's errors
        cause = " ".join(str(error).split())[:200]
        raise ModelError(
            f"{source!r} is not a file or directory, and the download from the Hub failed; check "
            "the name, and run `hf auth login` for a gated model "
            f"({type(error).__name__}: {cause})"
        ) from error
