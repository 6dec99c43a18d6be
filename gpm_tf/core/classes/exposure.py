"""Finds the classes whose one example can be read back from a head's weights, to warn of them."""

from __future__ import annotations

from collections.abc import Sequence

from gpm_tf.core.classes import copies
from gpm_tf.core.classes.lift import Lift
from gpm_tf.core.classes.sums import Sums


def describe_single_classes(sums: Sums, lift: Lift) -> str:
    """Returns a warning if a class has one distinct example, or else an empty string."""
    is_single = sums.counts == 1
    if _tells_examples_apart(sums, lift):
        is_single |= copies.are_all_alike(sums.sketches, sums.counts)
    if not is_single.any():
        return ""
    return (
        f"The classes {_abbreviate(sums.classes[is_single].tolist())} have one distinct example "
        "each, whose features can be read from the head, even in an export or preset. Add examples "
        "before you share it."
    )


def _tells_examples_apart(sums: Sums, lift: Lift) -> bool:
    """Whether the random features differ between examples, which they do not in tiny units."""
    _, variances = sums.compute_moments()
    return bool(variances[lift.random].mean() * copies.SCALES[-1] ** 2 > 1)


def _abbreviate(names: Sequence[object]) -> str:
    if len(names) > 5:
        return f"{names[:5]} and {len(names) - 5} more"
    return str(names)
