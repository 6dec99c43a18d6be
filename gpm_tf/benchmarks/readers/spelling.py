"""Points at classes and categories that may be misspelled copies of each other."""

from __future__ import annotations

import collections
import re
import unicodedata
import warnings
from collections.abc import Iterable

from gpm_tf.benchmarks.readers import listing


def warn_of_slips(what: str, names: Iterable[str]) -> None:
    """Warns of names that look alike or hide characters. `what` starts the sentence."""
    keys = {name: _key(name) for name in names}
    counts = collections.Counter(keys.values())
    if alike := sorted(
        (name for name, key in keys.items() if counts[key] > 1), key=keys.__getitem__
    ):
        warnings.warn(
            f"{what} {listing.some(map(repr, alike))} look alike, but count as different. If they "
            "are one, spell them the same.",
            stacklevel=2,
        )
    if odd := [repr(name) for name in keys if not name.replace("\u200d", "").isprintable()]:
        warnings.warn(
            f"{what} {listing.some(odd)} hold invisible characters, and count as different from "
            "those without. Retype them if that is not meant.",
            stacklevel=2,
        )


def _key(name: str) -> str:
    key = unicodedata.normalize("NFKC", name).casefold()
    if re.fullmatch(r"\d+(\.\d+)?", key):
        key = (key.rstrip("0") if "." in key else key).lstrip("0")
    return key.rstrip(".")
