"""Tells, before a `fit`, if projection will leave it next to nothing to learn."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np

from gpm_tf.adapters.layers import weighted_layers
from gpm_tf.backend import internals
from gpm_tf.memory.records import Layers
from gpm_tf.messages import warn
from gpm_tf.recording.batches import Batches, Data, is_stream
from gpm_tf.recording.capture import Capture
from gpm_tf.recording.sums import rows_of
from gpm_tf.subspace import Subspace

# Learning counts as blocked if every matrix has this share of its inputs' variance in the memory.
BLOCKED = 0.9
# So many rows of each matrix's inputs are looked at.
ROWS = 512


def check_room(model: keras.Model, layers: Layers, data: Data) -> bool:
    """Looks at the first batch of `data`, if reading that changes nothing. Returns if it warned."""
    training, bases = set(map(id, model.trainable_weights)), dict[tuple[int, str], Subspace]()
    for layer in weighted_layers(model):
        own = {k for k, weight in internals.own_weights(layer).items() if id(weight) in training}
        bound = layers.get(id(layer))
        if own and (bound is None or any(bound.treatment()[key][0] == "free" for key in own)):
            return False  # A free weight, such as a new head, learns whatever the others do.
        for site, matrix in bound.sites() if bound and own else ():
            if matrix.curvature or matrix.outputs or matrix.subspace.importance is not None:
                return False
            bases[id(layer), site.name] = matrix.subspace
    if not bases or (is_stream(data) and not hasattr(data, "element_spec")):
        return False
    try:
        batch = Batches(model, data, steps=1, largest=32).first()
    except (TypeError, ValueError):  # `fit` knows more kinds of data, and has its own errors.
        return False
    capture = Capture(model, {key for key, _ in bases})
    with capture.hooks():
        calls = [] if batch is None else capture.calls(batch, capture.run(batch))
    found = (
        (bases.get((id(layer), n)), r) for layer, call in calls for n, r in rows_of(layer, call)
    )
    least = min((_inside(basis, rows) for basis, rows in found if basis), default=0.0)
    if least >= BLOCKED:
        warn(
            f"GPM blocks most of this task's learning: in every layer, {least:.0%} or more of what "
            "varies in its inputs lies in the memory. For tasks with inputs so alike, record the "
            'old ones with GPMOptimizer(optimizer, rule="anchored"), which lets such weights move.'
        )
    return least >= BLOCKED


def _inside(subspace: Subspace, rows: Any) -> float:
    if subspace.lookup:
        return float(subspace.basis[0][np.ravel(rows).astype(int)].mean()) if rows.size else 0.0
    rows = rows.reshape(-1, *rows.shape[-2:])[:, :: 1 + rows.shape[-2] // ROWS]
    rows = rows - rows.mean(axis=1, keepdims=True)
    whole = np.square(rows).sum()
    return (
        float(np.square(rows @ subspace.basis[:, : rows.shape[2]]).sum() / whole) if whole else 0.0
    )
