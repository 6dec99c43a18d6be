"""A progress bar that suits both a terminal and a log file."""

from __future__ import annotations

import sys
from typing import Any

import tqdm


class ProgressBar(tqdm.tqdm):
    """Where stderr is not a terminal, it is drawn only every half minute."""

    def __init__(self, **options: Any) -> None:
        if not sys.stderr.isatty():
            options["mininterval"] = 30
        super().__init__(**options)
