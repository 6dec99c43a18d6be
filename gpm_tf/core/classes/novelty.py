"""Scores inputs for being of none of the head's classes, and calibrates that on held-out ones."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import scipy.linalg
from keras import ops

from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.classes import labels, solve
from gpm_tf.core.classes.reading import Reading
from gpm_tf.core.classes.state import HeadState
from gpm_tf.core.recording.batches import Data

# Distances are taken over this many random features, which bounds the size of an export.
WIDTH = 1024
# The weight of the distance against the regression's score. It was chosen on CLINC150's validation
# sentences, against those that are out of scope and those of intents that were held back.
DISTANCE = 1.5
# The variance that a class is taken to have at least, as a share of that between all examples.
LEAST_VARIANCE = 0.02
# A direction is kept if it has as much variance as this many examples would give it. Gaussian
# examples that are fewer than their dimensions reach at most 4 by chance.
FEWEST_EXAMPLES = 5


class Novelty:
    """A function of lifted features: the least, over the classes, of a distance less a score.

    The distance is Mahalanobis' squared, to the class's mean, and notices inputs that are unlike
    any seen. The score is the regression's, and notices those that lie between classes. Each is
    scaled to be about 1 for the examples that were learned.

    The score goes into exports, and a whole covariance would give examples away as the sums do. So
    it takes only the variance of each raw input, and those directions of the random features that
    several examples share.

    Args:
        state: The head's.
        older: Whether to take the whole covariance, for a threshold that was set in format 2.
    """

    def __init__(self, state: HeadState, older: bool = False) -> None:
        sums, solution = state.whole().sums, state.solution
        scale = solve.scales(sums, state.lift, min(WIDTH, state.lift.width))
        used = np.flatnonzero(scale)
        within = sums.within(used) * np.outer(scale[used], scale[used])
        if not older:
            random = (state.lift.random.start <= used) & (used < state.lift.random.stop)
            within *= np.outer(random, random) | np.eye(len(used), dtype=bool)
        values, vectors = scipy.linalg.eigh(within, lower=False, driver="evd", check_finite=False)
        if not older:
            one = within.diagonal()[random].sum() / solve.distinct_examples(sums, state.lift)
            if (few := values < FEWEST_EXAMPLES * one).any():
                values[few] = values[few].mean()
        values = np.maximum(values, 0) + LEAST_VARIANCE
        shrunk = values + values.mean()
        # Turning back hides the eigenvectors of the values that were made equal.
        whitening = vectors / np.sqrt(shrunk * np.sum(values / shrunk)) @ vectors.T
        whitening *= scale[used, None]
        means = (sums.groups()[1] - solution.centre)[:, used] @ whitening
        own = np.mean(np.sum((sums.means - solution.centre) * solution.kernel.T, axis=1))
        arrays = solution.centre, solution.kernel / max(own, 1e-6), whitening, means.T
        self._arrays, self._used = [one.astype(np.float32) for one in arrays], used.astype(np.int32)

    def __call__(self, lifted: Tensor) -> Tensor:
        centre, kernel, whitening, means = map(ops.convert_to_tensor, self._arrays)
        centred = lifted[:, : centre.shape[0]] - centre
        white = ops.take(centred, self._used, axis=1) @ whitening
        lengths = ops.sum(white * white, 1, True) + ops.sum(means * means, 0)
        return ops.min(DISTANCE * (lengths - 2 * (white @ means)) - centred @ kernel, axis=1)


def novelty(model: keras.Layer, head: keras.Layer, x: Data, batch_size: int | None) -> np.ndarray:
    """See `IncrementalHead.novelty`."""
    older = head.learned().solution.older_novelty
    scored = _scored(model, head, x, None, batch_size, False, older)
    return np.concatenate([one for one, *_ in scored])


def calibrated(
    model: keras.Layer, head: keras.Layer, x: Data, y: Any, keep: float, batch_size: int | None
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
        temperature = solve.best_temperature(unscaled, np.concatenate(truth))
    return temperature, sorted(scores)[rank - 1]


def _scored(
    model: keras.Layer,
    head: keras.Layer,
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
