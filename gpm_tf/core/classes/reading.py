"""Turns data into checked chunks of features and labels, a few hundred examples at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

import keras
import numpy as np

from gpm_tf.core.backend import backend
from gpm_tf.core.classes import labels, naming
from gpm_tf.core.classes.features import FeatureExtractor, WeightValues, build_model
from gpm_tf.core.recording.batches import MAX_UNKNOWN_BATCHES, Batches, Data, is_stream, size_of
from gpm_tf.core.subspace.accumulators import BLOCK_ROWS

# Some examples' features under each version of the weights, and their labels.
_Chunk: TypeAlias = tuple[list[np.ndarray], np.ndarray]


class Reading:
    """One pass over the data that a user has given for a model. It builds the model if need be.

    Args:
        model: A model that ends in `head`.
        head: Its head.
        x: As `learn_classes` takes it.
        y: Likewise.
        batch_size: Likewise.
        steps: Likewise.
        progress: The name of a progress bar, if there is to be one.

    Attributes:
        columns: The names of the inputs: those that the head knows, or else the first table's.
    """

    def __init__(
        self,
        model: keras.Layer,
        head: keras.Layer,
        x: Data,
        y: Any = None,
        batch_size: int | None = None,
        steps: int | None = None,
        progress: str | None = None,
    ) -> None:
        self.columns = head.state.columns if head.state else None
        self._model = model
        self._head = head
        self._class_names = naming.read_class_names(x)
        self._parse_labels = labels.as_lists if head.multi_label else labels.as_labels
        self._batches = Batches(model, self._join_arguments(x, y), batch_size, steps)
        pairs = self._batches.labelled(progress)
        first = next(pairs, None)
        if first is None:
            raise ValueError("The data is empty. Pass at least one example.")
        build_model(model, head, first[0])
        self._pairs = itertools.chain([first], pairs)

    def read_chunks(
        self, earlier_weights: WeightValues = (), labelled: bool | None = True
    ) -> Iterator[_Chunk]:
        """Yields features and labels.

        Args:
            earlier_weights: If any, a second array has the features under these values.
            labelled: Whether the labels are needed. With `None`, they are read if there are any.
        """
        extractors = [FeatureExtractor(self._model, self._head)]
        if earlier_weights:
            extractors.append(FeatureExtractor(self._model, self._head, earlier_weights))
        known_classes = self._head.classes
        waiting: list[list[np.ndarray]] = []
        waiting_labels = np.zeros(0)
        examples_read = 0
        for batch, y in self._pairs:
            if labelled or (labelled is None and y is not None):
                y = self._read_labels(batch, y)
                labels.align(known_classes, labels.flatten(y))  # It refuses labels of another kind.
                if y.dtype != object:
                    waiting_labels, y = labels.align(waiting_labels, y)
                waiting_labels = np.concatenate([waiting_labels, y])
            waiting.append([_read_features(run, batch, examples_read) for run in extractors])
            examples_read += size_of(batch)
            if sum(len(versions[0]) for versions in waiting) >= BLOCK_ROWS // 2:
                yield from _cut_into_chunks(waiting, waiting_labels)
                waiting = []
                waiting_labels = np.zeros(0)
        if waiting:
            yield from _cut_into_chunks(waiting, waiting_labels)
        if self._batches.cut_short:
            raise ValueError(
                f"The data's length is unknown, and it goes on past {MAX_UNKNOWN_BATCHES:,} "
                "batches. Say how many to read at most with `steps`. The head is unchanged."
            )

    def _join_arguments(self, x: Data, y: Any) -> Data:
        """Joins the two arguments into data that `Batches` takes."""
        if y is None:  # A model that is not built cannot tell a list of batches from one of inputs.
            is_iterator = isinstance(x, Iterator) and not isinstance(x, itertools.cycle)
            if is_iterator or _is_list_of_batches(x):
                return map(self._order_columns, x)
            if isinstance(x, tuple) and len(x) == 2 and self._takes_one_input():
                return self._join_arguments(*x)
        elif is_stream(x):
            raise ValueError(
                "`y` goes with arrays only. Leave it out, and let each batch be `(inputs, labels)`."
            )
        if (
            self._takes_one_input()
            and not getattr(self._model, "inputs", None)
            and isinstance(x, list)
            and len({getattr(example, "shape", None) for example in x}) == 1
        ):
            x = np.asarray(x)  # Nor can it tell a list of examples from a list of inputs.
        x = self._order_columns(x)
        if y is None:
            return x
        return x, self._parse_labels(y)

    def _takes_one_input(self) -> bool:
        return (
            len(getattr(self._model, "inputs", None) or ()) == 1
            or self._model is self._head
            or isinstance(self._model, keras.Sequential)
        )

    def _order_columns(self, batch: Any) -> Any:
        if isinstance(batch, tuple) and batch:
            return self._order_columns(batch[0]), *batch[1:]
        if not self.columns:
            self.columns = naming.read_column_names(batch)
        return naming.order_columns(batch, self.columns)

    def _read_labels(self, batch: Any, y: Any) -> np.ndarray:
        if y is None:
            raise ValueError(
                "The data has no labels. Pass `y` with arrays, or batches of `(inputs, labels)`."
            )
        if self._class_names is not None:
            y = naming.name_labels(y, self._class_names)
            if self._head.multi_label:
                y = np.reshape(y, (-1, 1))
        y = self._parse_labels(y)
        if len(y) != size_of(batch):
            raise ValueError(f"A batch has {size_of(batch)} inputs and {len(y)} labels.")
        return y


def _is_list_of_batches(x: Any) -> bool:
    return isinstance(x, list) and all(
        isinstance(batch, tuple) and batch and not np.isscalar(batch[0]) for batch in x
    )


def _cut_into_chunks(batches: list[list[np.ndarray]], y: np.ndarray) -> Iterator[_Chunk]:
    """Joins the batches, each a list of its features under each version of the weights."""
    versions = list(map(np.concatenate, zip(*batches, strict=True)))
    for start in range(0, len(versions[0]), BLOCK_ROWS):
        rows = slice(start, start + BLOCK_ROWS)
        yield [features[rows] for features in versions], y[rows]


def _read_features(extractor: FeatureExtractor, batch: Any, examples_read: int) -> np.ndarray:
    """Returns a batch's features, or refuses them unless each example has one finite vector."""
    size = size_of(batch)
    features = extractor(batch)
    if len(features) != size:
        raise ValueError(
            f"The head must get one vector per example, not {len(features)} for {size}."
        )
    # A ReLU can turn NaN into zero, so the inputs are checked as well.
    for leaf in keras.tree.flatten(batch):
        if "float" in str(getattr(leaf, "dtype", "")):
            inputs = backend.to_numpy(leaf)
            if inputs.shape[:1] == (size,):
                _check_finite("input", inputs, examples_read)
    _check_finite("backbone's output", features, examples_read)
    return features


def _check_finite(name: str, array: np.ndarray, examples_read: int) -> None:
    bad_rows = np.flatnonzero(~np.isfinite(array.reshape(len(array), -1)).all(axis=1))
    if len(bad_rows):
        raise ValueError(
            f"The {name} holds NaN or infinity for example {examples_read + bad_rows[0]}. Fill in "
            "or drop missing values, and check that training has not diverged. The head is "
            "unchanged."
        )
