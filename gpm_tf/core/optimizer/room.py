"""Warns when projection has kept a `fit` from learning its task, as its loss shows."""

from __future__ import annotations

import contextlib
from typing import Any

import keras
import numpy as np

from gpm_tf.core.adapters.layers import weighted_layers
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.memory.state import Layers
from gpm_tf.core.messages import warn
from gpm_tf.core.recording.batches import (
    Batches,
    Data,
    can_be_looked_at,
    is_stream,
    size_of,
    to_host,
)
from gpm_tf.core.recording.capture import Capture
from gpm_tf.core.recording.sums import rows_of
from gpm_tf.core.subspace import Subspace
from gpm_tf.core.subspace.accumulators import BLOCK_ROWS

# A `fit` may be blocked if every matrix has this share of its inputs' variance in the memory. That
# alone does not tell: turned digits are learned well at 0.92, and more of the same digits not at
# all at 0.95.
INSIDE = 0.75
# Such a `fit` counts as blocked if its loss has fallen by less than this share.
LEAST_FALL = 0.25
# A `fit` is judged on this many of its first examples.
EXAMPLES = 128

# The subspace of each matrix, by its layer's id and its site's name.
Bases = dict[tuple[int, str], Subspace]


class Room:
    """What the memory leaves to one `fit`, judged on its first batch.

    Args:
        model: The model, before the `fit`.
        layers: Its memory.
        x: The inputs, as `fit` takes them.
        y: The labels, as `fit` takes them.
    """

    def __init__(self, model: keras.Model, layers: Layers, x: Data, y: Any) -> None:
        self._model = model
        self._share_inside = 0.0
        self._loss_before = 0.0  # It stays 0 if the inputs have enough room.
        bases = _find_hard_bases(model, layers)
        batch = read_first_batch(model, x, y) if bases else None
        if batch is None:
            return
        self._inputs, self._labels = batch
        with contextlib.suppress(TypeError, ValueError):  # `fit` has its own errors.
            self._share_inside = _measure_least_inside(model, bases, self._inputs)
            if self._share_inside >= INSIDE:
                self._loss_before = self._measure_loss()

    def warn_if_blocked(self) -> bool:
        """Call it after the `fit`. Returns whether it warned."""
        if self._loss_before <= 0:
            return False
        loss_after = self._measure_loss()
        if loss_after < (1 - LEAST_FALL) * self._loss_before:
            return False
        warn(
            f"GPM blocks most of this task's learning: its loss went from {self._loss_before:.3g} "
            f"to {loss_after:.3g}, and in every layer {self._share_inside:.0%} or more of what "
            "varies in its inputs lies in the memory. For tasks with inputs so alike, record the "
            'old ones with GPMOptimizer(optimizer, rule="anchored"), which lets such weights move.'
        )
        return True

    def _measure_loss(self) -> float:
        with backend.in_step(), keras.StatelessScope():
            outputs = self._model(self._inputs, training=False)
            loss = internals.copy_of_loss(self._model)(self._labels, outputs, None)
            return float(keras.ops.mean(loss))


def _find_hard_bases(model: keras.Model, layers: Layers) -> Bases:
    """Returns the basis of each matrix that trains, or none unless all are projected in full."""
    trainable = set(map(id, model.trainable_weights))
    bases = {}
    for layer in weighted_layers(model):
        weights = internals.own_weights(layer)
        trained_keys = [key for key, weight in weights.items() if id(weight) in trainable]
        if not trained_keys:
            continue
        bound = layers.get(id(layer))
        if bound is None or any(bound.treatment()[key][0] == "free" for key in trained_keys):
            return {}  # A free weight, such as a new head, learns whatever the others do.
        for site, matrix in bound.sites():
            if matrix.curvature or matrix.outputs or matrix.subspace.importance is not None:
                return {}
            bases[id(layer), site.name] = matrix.subspace
    return bases


def read_first_batch(
    model: keras.Model, x: Data, y: Any, size: int = EXAMPLES
) -> tuple[Any, Any] | None:
    """Returns the first inputs and labels of what `fit` was given, if they can be had.

    A stream that may be read only once is not looked at, since `fit` would then miss a batch.
    """
    if not can_be_looked_at(x) or internals.loss_function(model) is None:
        return None
    with contextlib.suppress(TypeError, ValueError, StopIteration):  # `fit` knows more kinds.
        inputs, labels = next(Batches(model, x, steps=1, largest=size).labelled())
        if not is_stream(x) and y is not None:
            labels = _take_first_labels(y, size_of(inputs))
        if labels is not None:
            return inputs, labels
    return None


def _take_first_labels(y: Any, count: int) -> Any:
    if isinstance(y, list) and not hasattr(y[0], "shape"):  # It lists labels, and not outputs.
        y = np.asarray(y)
    return keras.tree.map_structure(lambda labels: to_host(labels[:count]), y)


def _measure_least_inside(model: keras.Model, bases: Bases, batch: Any) -> float:
    """Returns the least share of its inputs' variance that any matrix has within its basis."""
    capture = Capture(model, {layer_id for layer_id, _ in bases})
    with capture.hooks():
        calls = capture.calls(batch, capture.run(batch))
    shares = []
    for layer, call in calls:
        for site_name, rows in rows_of(layer, call):
            if subspace := bases.get((id(layer), site_name)):
                shares.append(_measure_inside(subspace, rows))
    return min(shares, default=0.0)


def _measure_inside(subspace: Subspace, rows: Any) -> float:
    """Returns the share of the rows' variance within a subspace, or of ids that it protects."""
    if subspace.lookup:
        if not rows.size:
            return 0.0
        return float(subspace.basis[0][np.ravel(rows).astype(int)].mean())
    stride = 1 + rows.shape[-2] // BLOCK_ROWS  # A sample of the rows is enough.
    rows = rows.reshape(-1, *rows.shape[-2:])[:, ::stride]
    rows = rows - rows.mean(axis=1, keepdims=True)
    variance = np.square(rows).sum()
    if not variance:
        return 0.0
    return float(np.square(rows @ subspace.basis[:, : rows.shape[2]]).sum() / variance)
