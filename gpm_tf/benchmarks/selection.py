"""Picks a task's examples out of a data set."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpm_tf.benchmarks.base import DataError
from gpm_tf.benchmarks.examples import Pixels, RowExamples
from gpm_tf.benchmarks.readers import listing
from gpm_tf.benchmarks.readers.cache import Dataset


def select(
    name: str, dataset: Dataset, split: str, classes: Sequence[int], pixels: Pixels
) -> RowExamples:
    """Returns a split's examples of `classes`, labelled by their position in `classes`."""
    data = dataset.splits[split]
    table = np.full(len(dataset.classes), -1, np.int32)
    table[list(classes)] = np.arange(len(classes))
    labels = table[data.y]
    rows = np.flatnonzero(labels >= 0)
    absent = np.flatnonzero(np.bincount(labels[rows], minlength=len(classes)) == 0).tolist()
    if not len(rows) or (absent and split == "train"):
        raise DataError(
            f"The data for {name} has no {split} examples of the classes "
            f"{listing.some(dataset.classes[classes[i]] for i in absent)}. Check that it is "
            "complete, and that it is the right data set."
        )
    return RowExamples(data.x, rows, labels[rows], pixels)
