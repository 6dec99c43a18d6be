"""Runs a head on examples that it is not to learn: to score their novelty, and to calibrate."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from gpm_tf.backend import backend, internals
from gpm_tf.backend.base import Tensor
from gpm_tf.classes import calibration, labels
from gpm_tf.classes.novelty import Novelty
from gpm_tf.classes.reading import Reading
from gpm_tf.recording.batches import Data

if TYPE_CHECKING:
    from gpm_tf.classes.head import IncrementalHead


def novelty(
    model: keras.Layer, head: IncrementalHead, x: Data, batch_size: int | None
) -> np.ndarray:
    """See `IncrementalHead.novelty`."""
    older = head.learned().solution.older_novelty
    scored = _scored(model, head, x, None, batch_size, False, older)
    return np.concatenate([one for one, *_ in scored])


def calibrated(
    model: keras.Layer, head: IncrementalHead, x: Data, y: Any, keep: float, batch_size: int | None
) -> tuple[float, float]:
    """Returns the temperature and the threshold. See `IncrementalHead.calibrate`."""
    if not (isinstance(keep, numbers.Real) and 0 < keep < 1):
        raise ValueError(f"`keep` must be a share between 0 and 1. Received: {keep!r}")
    scores, logits, truth = [], [], []
    for some, lifted, tags in _scored(model, head, x, y, batch_size, None):
        scores += some.tolist()
        if len(tags):
            logits.append(backend.to_numpy(head.logits(lifted)))
            truth.append(labels.for_loss(head.classes, tags, head.multi_label))
    # A new example is as likely to take any rank among these, so this one keeps `keep` of them.
    rank = math.ceil(keep * (len(scores) + 1) - 1e-9)
    if rank > len(scores):
        raise ValueError(
            f"To keep {keep:.1%} takes at least {math.ceil(keep / (1 - keep) - 1e-9)} held-out "
            f"examples, and there are {len(scores)}. Pass more, or lower `keep`."
        )
    temperature = head.learned().solution.temperature
    if logits:
        unscaled = np.concatenate(logits).astype(np.float64) * temperature
        temperature = calibration.best_temperature(unscaled, np.concatenate(truth))
    return temperature, sorted(scores)[rank - 1]


def _scored(
    model: keras.Layer,
    head: IncrementalHead,
    x: Data,
    y: Any,
    batch_size: int | None,
    labelled: bool | None,
    older: bool = False,
) -> Iterator[tuple[np.ndarray, Tensor, np.ndarray]]:
    """Yields the novelty, the lifted features and the labels of a chunk at a time."""
    if not (isinstance(model, keras.Layer) and any(x is head for x in internals.all_layers(model))):
        raise TypeError(
            "Pass the model that ends in this head first, and then its data. Received: "
            f"{type(model).__name__}"
        )
    head.check_current(model)
    score = Novelty(head.learned(), older)
    for (found,), tags in Reading(model, head, x, y, batch_size).chunks(labelled=labelled):
        lifted = head.lifted(found)
        yield backend.to_numpy(score(lifted)), lifted, tags
