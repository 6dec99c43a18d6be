"""Tells, after a `fit`, if projection has left it next to nothing to learn."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from gpm_tf.adapters.layers import weighted_layers
from gpm_tf.backend import backend, internals
from gpm_tf.memory.records import Layers
from gpm_tf.messages import warn
from gpm_tf.recording.batches import Batches, Data, is_stream, size_of
from gpm_tf.recording.capture import Capture
from gpm_tf.recording.sums import rows_of
from gpm_tf.subspace import Subspace

# Learning counts as blocked if every matrix has the first share of its inputs' variance in the
# memory, and the loss has fallen by less than the second. The first alone does not tell: turned
# digits are learned well at 0.92, and more of the same digits not at all at 0.95.
INSIDE, LEAST_FALL = 0.75, 0.25
# So many examples are looked at, and so many rows of each matrix's inputs.
EXAMPLES, ROWS = 128, 512


class Room:
    """What the memory leaves to one `fit`, judged on its first batch.

    Args:
        model: The model, before the `fit`.
        layers: Its memory.
        x: As `fit` takes it. An iterator is not looked at, since that would use it up.
        y: Likewise.
    """

    def __init__(self, model: keras.Model, layers: Layers, x: Data, y: Any) -> None:
        self._model, self._inside, self._before = model, 0.0, 0.0
        bases = _hard_bases(model, layers)
        if not bases or isinstance(x, Iterator) or internals.loss_function(model) is None:
            return
        # `fit` knows more kinds of data, and has its own errors.
        with contextlib.suppress(TypeError, ValueError, StopIteration):
            self._x, self._y = next(Batches(model, x, steps=1, largest=EXAMPLES).labelled())
            if not is_stream(x) and y is not None:
                self._y = _first_labels(y, size_of(self._x))
            inside = _least_inside(model, bases, self._x)
            if inside >= INSIDE and self._y is not None:
                self._inside, self._before = inside, self._loss()

    def warn_if_blocked(self) -> bool:
        """Call it after the `fit`. Returns whether it warned."""
        if self._before <= 0 or (after := self._loss()) < (1 - LEAST_FALL) * self._before:
            return False
        warn(
            f"GPM blocks most of this task's learning: its loss went from {self._before:.3g} to "
            f"{after:.3g}, and in every layer {self._inside:.0%} or more of what varies in its "
            "inputs lies in the memory. For tasks with inputs so alike, record the old ones with "
            'GPMOptimizer(optimizer, rule="anchored"), which lets such weights move.'
        )
        return True

    def _loss(self) -> float:
        with backend.in_step(), keras.StatelessScope():
            outputs = self._model(self._x, training=False)
            return float(internals.copy_of_loss(self._model)(self._y, outputs, None))


def _hard_bases(model: keras.Model, layers: Layers) -> dict[tuple[int, str], Subspace]:
    """Returns the basis of each matrix that trains, or none unless all are projected in full."""
    training, bases = set(map(id, model.trainable_weights)), {}
    for layer in weighted_layers(model):
        own = {k for k, weight in internals.own_weights(layer).items() if id(weight) in training}
        bound = layers.get(id(layer))
        if own and (bound is None or any(bound.treatment()[key][0] == "free" for key in own)):
            return {}  # A free weight, such as a new head, learns whatever the others do.
        for site, matrix in bound.sites() if bound and own else ():
            if matrix.curvature or matrix.outputs or matrix.subspace.importance is not None:
                return {}
            bases[id(layer), site.name] = matrix.subspace
    return bases


def _first_labels(y: Any, count: int) -> Any:
    if isinstance(y, list) and not hasattr(y[0], "shape"):
        y = np.asarray(y)
    return keras.tree.map_structure(lambda one: np.asarray(one[:count]), y)


def _least_inside(model: keras.Model, bases: dict[tuple[int, str], Subspace], batch: Any) -> float:
    capture = Capture(model, {key for key, _ in bases})
    with capture.hooks():
        calls = capture.calls(batch, capture.run(batch))
    found = (
        (bases.get((id(layer), n)), r) for layer, call in calls for n, r in rows_of(layer, call)
    )
    return min((_inside(basis, rows) for basis, rows in found if basis), default=0.0)


def _inside(subspace: Subspace, rows: Any) -> float:
    if subspace.lookup:
        return float(subspace.basis[0][np.ravel(rows).astype(int)].mean()) if rows.size else 0.0
    rows = rows.reshape(-1, *rows.shape[-2:])[:, :: 1 + rows.shape[-2] // ROWS]
    rows = rows - rows.mean(axis=1, keepdims=True)
    whole = np.square(rows).sum()
    return (
        float(np.square(rows @ subspace.basis[:, : rows.shape[2]]).sum() / whole) if whole else 0.0
    )
