"""A progress bar that suits both a terminal and a log file."""

from __future__ import annotations

import math
import sys
import time
from typing import Any

import tqdm

SECONDS_BETWEEN_LINES = 30.0


class ProgressBar(tqdm.tqdm):
    """A `tqdm` bar that, where stderr is not a terminal, writes a whole line now and then."""

    def __init__(self, **options: Any) -> None:
        self._lines = None if sys.stderr.isatty() else _Lines()
        super().__init__(file=self._lines or sys.stderr, **options)

    def close(self) -> None:
        super().close()
        if self._lines is not None:
            self._lines.show()


class _Lines:
    """Takes a bar's redraws, and passes few of them on."""

    def __init__(self) -> None:
        self._newest, self._shown, self._shown_at = "", "", -math.inf

    def write(self, text: str) -> None:
        self._newest = text.strip() or self._newest
        if time.monotonic() - self._shown_at >= SECONDS_BETWEEN_LINES:
            self.show()

    def show(self) -> None:
        if self._newest != self._shown:
            print(self._newest, file=sys.stderr, flush=True)
            self._shown, self._shown_at = self._newest, time.monotonic()
