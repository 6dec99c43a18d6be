"""Compares the names of files, classes and columns as people spell them."""

from __future__ import annotations

import re
import unicodedata


def display_name(name: str) -> str:
    """Returns a file name in composed Unicode, printable even if it is not valid UTF-8."""
    return unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode()).strip()


def name_key(name: str) -> str:
    """Returns what two spellings of one class's name have in common."""
    return display_name(name).casefold()


def loose_key(name: str) -> str:
    """Like `name_key` without separators, for names that we fix: `CIFAR-100` is `cifar100`."""
    return re.sub(r"[-_ ]", "", name_key(name))
