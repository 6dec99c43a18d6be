"""Finds the examples that can be read back from a head's sums or its weights, to warn of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gpm_tf.core.classes import copies
from gpm_tf.core.classes.lift import Lift
from gpm_tf.core.classes.sums import Sums


def describe_exposed_examples(
    sums: Sums, lift: Lift, lift_features: Callable[[np.ndarray], np.ndarray]
) -> str:
    """Returns a warning if the sums give an example away, or else an empty string.

    Args:
        sums: The head's.
        lift: Its settings.
        lift_features: Applies them to rows of features.
    """
    warning = describe_single_classes(sums, lift)
    if not _tells_examples_apart(sums, lift):
        return warning
    columns = _find_single_columns(sums, lift, lift_features)
    if columns:
        warning += (
            f" Only one distinct example has the features {_abbreviate(columns)} of the head's "
            "input, so its features and class can be read from the head's sums. These are in a "
            "saved model or checkpoint, and in no export or preset. Keep such files as private as "
            "the data. In a table, joining rare categories into one avoids this."
        )
    return warning.lstrip()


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


def _find_single_columns(
    sums: Sums, lift: Lift, lift_features: Callable[[np.ndarray], np.ndarray]
) -> list[int]:
    """Returns the inputs in which one distinct example differs from a value that all others share.

    Weighted by that difference, the mean of the lifted features is that example's. So this reads
    such a mean for each input, as an attacker would, and checks whether it is one example's lift.
    """
    sizes, means = sums.get_groups()
    total = sizes @ means
    count = sizes.sum()
    inputs = np.arange(lift.direct)
    squares = sums.get_squares()[inputs]
    input_means = means[:, inputs]
    exposed = set()
    # The shared value is 0, or in a standardised column the mean of a class without the example.
    for shared in np.zeros(lift.direct), input_means.min(axis=0), input_means.max(axis=0):
        deviation = total[inputs] - shared * count
        squared_deviation = squares - shared * (total[inputs] + deviation)
        # If k examples deviate by the same amount, and no others do, this ratio is k.
        outliers = deviation**2 / np.where(squared_deviation > 0, squared_deviation, np.inf)
        is_whole = np.abs(outliers - np.rint(outliers)) < 1e-3
        suspects = inputs[is_whole & (outliers > 0.5) & (outliers < count - 0.5)]
        if len(suspects):
            weighted_sums = sums.get_product_rows(suspects) - shared[suspects, None] * total
            recovered = weighted_sums / deviation[suspects, None]
            gaps = np.abs(lift_features(recovered[:, inputs])[:, : sums.columns] - recovered)
            # The waves magnify rounding, and tell apart examples that the random features do not.
            random_features_match = gaps[:, lift.random].max(axis=1) < 1e-4
            waves_match = (gaps[:, lift.random.stop :] < 0.1).all(axis=1)
            exposed.update(suspects[random_features_match & waves_match].tolist())
    return sorted(exposed)


def _abbreviate(names: Sequence[object]) -> str:
    if len(names) > 5:
        return f"{names[:5]} and {len(names) - 5} more"
    return str(names)
