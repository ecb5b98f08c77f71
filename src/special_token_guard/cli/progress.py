"""A progress bar for long runs. It needs a terminal, and tqdm from the `data` extra."""

import sys
import time
from collections.abc import Sequence
from typing import Any

from ..files.input.reader import Source

DISPLAY_DELAY_SECONDS = 1.0  # a shorter run shows no bar and never imports tqdm


class ProgressBar:
    def __init__(self, sources: Sequence[Source], enabled: bool) -> None:
        self._sources = sources
        self._display_time = (
            time.monotonic() + DISPLAY_DELAY_SECONDS if enabled and sys.stderr.isatty() else None
        )
        self._processed_bytes = 0
        self._bar: Any = None

    def add_bytes(self, byte_count: int) -> None:
        self._processed_bytes += byte_count
        if self._bar is not None:
            self._bar.update(byte_count)
        elif self._display_time is not None and time.monotonic() >= self._display_time:
            self._display_time = None
            self._create_bar()

    def _create_bar(self) -> None:
        try:
            from tqdm import tqdm
        except ImportError:
            return
        total_bytes = sum(source.size for source in self._sources) or None  # a pipe has no size
        tqdm.monitor_interval = 0  # with a monitor thread, workers could not be forked
        self._bar = tqdm(
            total=total_bytes,
            initial=self._processed_bytes,
            unit="B",
            unit_scale=True,
            miniters=1,
            leave=False,
        )

    def clear_line(self) -> None:
        """Erases the bar before other output. The next update redraws it."""
        if self._bar is not None:
            self._bar.clear()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
