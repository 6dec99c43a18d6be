"""Turns data into checked chunks of features and labels, a few hundred examples at a time."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
from keras import tree

from gpm_tf.core.backend import backend
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.classes import labels
from gpm_tf.core.recording.batches import (
    MAX_UNKNOWN_BATCHES,
    Batches,
    Data,
    is_stream,
    size_of,
    take,
)

# Pairs of a weight and the value to use in its place.
Values: TypeAlias = Sequence[tuple[keras.Variable, np.ndarray]]


class _HiddenCallError(Exception):
    """The head did not run in the graph that is being traced."""


class Features:
    """A function from a batch to the head's input. It changes no weight.

    Args:
        model: A model that ends in `head`.
        head: Its head.
        values: Those of some weights, for this function alone.
    """

    def __init__(self, model: keras.Layer, head: keras.Layer, values: Values = ()) -> None:
        self._model, self._head = model, head
        self._scope = keras.StatelessScope(values) if values else contextlib.nullcontext()
        self._traced = backend.compiled(self._run)
        self._eager = model is head or getattr(model, "run_eagerly", False)

    def __call__(self, batch: Any) -> np.ndarray:
        if not self._eager:
            try:
                return backend.to_numpy(self._traced(batch))
            except _HiddenCallError:  # The model has a `tf.function` of its own around the head.
                self._eager = True
        with backend.eagerly():
            return backend.to_numpy(self._run(batch))

    def _run(self, batch: Any) -> Tensor:
        with self._head.watched() as calls, self._scope:
            outputs = self._model(batch, training=False)
        if graph := getattr(tree.flatten(batch)[0], "graph", None):  # TensorFlow is tracing.
            calls = [call for call in calls if call[1].graph is graph]
            if not calls:
                raise _HiddenCallError
        ends = [x for x, output in calls if any(output is one for one in tree.flatten(outputs))]
        if len(ends) != 1:
            raise ValueError(
                f"Model '{self._model.name}' must end in its IncrementalHead, and call it once. "
                "Remove what follows the head: it gives probabilities already."
            )
        return ends[0]


def build(model: keras.Layer, head: keras.Layer, batch: Any) -> None:
    """Builds a model that has not run yet, without tying it to this batch's size."""
    if not model.built and isinstance(model, keras.Sequential) and keras.ops.is_tensor(batch):
        model.build((None, *batch.shape[1:]))
    if not (model.built and head.built):
        with backend.eagerly(), head.watched():
            model(tree.map_structure(lambda leaf: take(leaf, slice(0, 1)), batch), training=False)


# Features are lifted and summed about this many at a time.
CHUNK_ROWS = 512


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
        self._model, self._head, self._names = model, head, labels.class_names(x)
        self._as_labels = labels.as_lists if head.multi_label else labels.as_labels
        self._batches = Batches(model, self._joined(x, y), batch_size, steps)
        pairs = self._batches.labelled(progress)
        first = next(pairs, None)
        if first is None:
            raise ValueError("The data is empty. Pass at least one example.")
        build(model, head, first[0])
        self._pairs = itertools.chain([first], pairs)

    def chunks(
        self, earlier: Values = (), labelled: bool | None = True
    ) -> Iterator[tuple[list[np.ndarray], np.ndarray]]:
        """Yields features and labels.

        Args:
            earlier: If any, a second array has the features under these values of the weights.
            labelled: Whether the labels are needed. With `None`, they are read if there are any.
        """
        views = [Features(self._model, self._head)]
        views += [Features(self._model, self._head, earlier)] if earlier else []
        waiting: list[list[np.ndarray]] = []
        tags, known, read = np.zeros(0), self._head.classes, 0
        for pair in itertools.chain(self._pairs, [None]):
            if pair is not None:
                if labelled or (labelled is None and pair[1] is not None):
                    y = self._checked_labels(*pair)
                    labels.aligned(known, labels.flat(y))
                    tags = np.concatenate(
                        (tags, y) if y.dtype == object else labels.aligned(tags, y)
                    )
                waiting.append([_checked_features(view, pair[0], read) for view in views])
                read += size_of(pair[0])
            rows = sum(len(one[0]) for one in waiting)
            if pair is None or rows >= CHUNK_ROWS:
                joined = [np.concatenate(parts) for parts in zip(*waiting, strict=True)]
                for start in range(0, rows, 2 * CHUNK_ROWS):
                    part = slice(start, start + 2 * CHUNK_ROWS)
                    yield [one[part] for one in joined], tags[part]
                waiting, tags = [], np.zeros(0)
        if self._batches.cut_short:
            raise ValueError(
                f"The data's length is unknown, and it goes on past {MAX_UNKNOWN_BATCHES:,} "
                "batches. Say how many to read at most with `steps`. The head is unchanged."
            )

    def _joined(self, x: Data, y: Any) -> Data:
        """Joins the two arguments into data that `Batches` takes."""
        listed = isinstance(x, list) and all(
            isinstance(item, tuple) and item and not np.isscalar(item[0]) for item in x
        )
        if y is None:  # A model that is not built cannot tell a list of batches from one of inputs.
            if listed or (isinstance(x, Iterator) and not isinstance(x, itertools.cycle)):
                return map(self._ordered, x)
            if isinstance(x, tuple) and len(x) == 2 and self._takes_one_input():
                return self._joined(*x)
        elif is_stream(x):
            raise ValueError(
                "`y` goes with arrays only. Leave it out, and let each batch be `(inputs, labels)`."
            )
        if (
            self._takes_one_input()
            and not getattr(self._model, "inputs", None)
            and isinstance(x, list)
            and len({getattr(item, "shape", None) for item in x}) == 1
        ):
            x = np.asarray(x)  # Nor can it tell a list of examples from a list of inputs.
        return self._ordered(x) if y is None else (self._ordered(x), self._as_labels(y))

    def _takes_one_input(self) -> bool:
        one = len(getattr(self._model, "inputs", None) or ()) == 1
        return one or self._model is self._head or isinstance(self._model, keras.Sequential)

    def _ordered(self, batch: Any) -> Any:
        if isinstance(batch, tuple) and batch:
            return self._ordered(batch[0]), *batch[1:]
        self.columns = self.columns or labels.columns_of(batch)
        return labels.in_order(batch, self.columns)

    def _checked_labels(self, batch: Any, y: Any) -> np.ndarray:
        if y is None:
            raise ValueError(
                "The data has no labels. Pass `y` with arrays, or batches of `(inputs, labels)`."
            )
        if self._names is not None:
            y = labels.named(y, self._names)
            y = np.reshape(y, (-1, 1)) if self._head.multi_label else y
        y = self._as_labels(y)
        if len(y) != size_of(batch):
            raise ValueError(f"A batch has {size_of(batch)} inputs and {len(y)} labels.")
        return y


def _checked_features(view: Features, batch: Any, read: int) -> np.ndarray:
    size = size_of(batch)
    found = view(batch)
    if len(found) != size:
        raise ValueError(f"The head must get one vector per example, not {len(found)} for {size}.")
    # A ReLU can turn NaN into zero, so the inputs are checked as well.
    leaves = [a for a in keras.tree.flatten(batch) if "float" in str(getattr(a, "dtype", ""))]
    floats = [a for a in map(backend.to_numpy, leaves) if a.shape[:1] == (size,)]
    for what, array in [*(("input", a) for a in floats), ("backbone's output", found)]:
        bad = np.flatnonzero(~np.isfinite(array.reshape(size, -1)).all(axis=1))
        if len(bad):
            raise ValueError(
                f"The {what} holds NaN or infinity for example {read + bad[0]}. Fill in or drop "
                "missing values, and check that training has not diverged. The head is unchanged."
            )
    return found
