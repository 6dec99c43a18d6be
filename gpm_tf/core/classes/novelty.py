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

from gpm_tf.core.backend import backend
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.classes import backbone, labels, ridge, solve
from gpm_tf.core.classes.lift import Lift
from gpm_tf.core.classes.reading import Reading
from gpm_tf.core.classes.state import HeadState
from gpm_tf.core.classes.sums import Sums
from gpm_tf.core.recording.batches import Data

# Distances are taken over this many random features, which bounds the size of an export.
WIDTH = 1024
# The weight of the distance against the regression's score. It was chosen on CLINC150's validation
# sentences, against those that are out of scope and those of intents that were held back.
DISTANCE_WEIGHT = 1.5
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
        sums = state.require_sums().sums
        centre = state.solution.centre
        kernel = state.solution.kernel
        columns, whitening = _compute_whitening(sums, state.lift, older)
        _, group_means = sums.get_groups()
        whitened_means = (group_means - centre)[:, columns] @ whitening
        usual_score = np.mean(np.sum((sums.means - centre) * kernel.T, axis=1))
        arrays = centre, kernel / max(usual_score, 1e-6), whitening, whitened_means.T
        self._arrays = [array.astype(np.float32) for array in arrays]
        self._columns = columns.astype(np.int32)

    def __call__(self, lifted: Tensor) -> Tensor:
        centre, kernel, whitening, means = map(ops.convert_to_tensor, self._arrays)
        centred = lifted[:, : centre.shape[0]] - centre
        whitened = ops.take(centred, self._columns, axis=1) @ whitening
        squared_norms = ops.sum(whitened * whitened, 1, True) + ops.sum(means * means, 0)
        distances = squared_norms - 2 * (whitened @ means)
        return ops.min(DISTANCE_WEIGHT * distances - centred @ kernel, axis=1)


def _compute_whitening(sums: Sums, lift: Lift, older: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns the columns that distances are taken on, and the ZCA whitening of those."""
    scale = ridge.compute_scales(sums, lift, min(WIDTH, lift.width))
    columns = np.flatnonzero(scale)
    covariance = sums.compute_covariance(columns) * np.outer(scale[columns], scale[columns])
    is_random = (lift.random.start <= columns) & (columns < lift.random.stop)
    if not older:
        covariance *= np.outer(is_random, is_random) | np.eye(len(columns), dtype=bool)
    variances, axes = scipy.linalg.eigh(covariance, lower=False, driver="evd", check_finite=False)
    if not older:
        examples = ridge.count_distinct_examples(sums, lift)
        variance_per_example = covariance.diagonal()[is_random].sum() / examples
        is_revealing = variances < FEWEST_EXAMPLES * variance_per_example
        if is_revealing.any():
            variances[is_revealing] = variances[is_revealing].mean()
    variances = np.maximum(variances, 0) + LEAST_VARIANCE
    shrunk = variances + variances.mean()
    # Rotating back hides the eigenvectors whose variances were made equal.
    whitening = axes / np.sqrt(shrunk * np.sum(variances / shrunk)) @ axes.T
    whitening *= scale[columns, None]
    return columns, whitening


def score_novelty(
    model: keras.Layer, head: keras.Layer, x: Data, batch_size: int | None
) -> np.ndarray:
    """See `IncrementalHead.novelty`."""
    older = head.learned().solution.older_novelty
    chunks = _score_chunks(model, head, x, None, batch_size, labelled=False, older=older)
    return np.concatenate([scores for scores, *_ in chunks])


def calibrate(
    model: keras.Layer, head: keras.Layer, x: Data, y: Any, keep: float, batch_size: int | None
) -> tuple[float, float]:
    """Returns the temperature and the threshold. See `IncrementalHead.calibrate`."""
    if not (isinstance(keep, numbers.Real) and 0 < keep < 1):
        raise ValueError(f"`keep` must be a share between 0 and 1. Received: {keep!r}")
    scores = []
    logits = []
    targets = []
    for new_scores, lifted, truth in _score_chunks(model, head, x, y, batch_size, labelled=None):
        scores += new_scores.tolist()
        if len(truth):
            logits.append(backend.to_numpy(head.compute_logits(lifted)))
            targets.append(labels.encode_for_loss(head.classes, truth, head.multi_label))
    # As in conformal prediction: a new example is as likely to take any rank among these, so the
    # score of this rank keeps a share `keep` of new examples.
    rank = math.ceil(keep * (len(scores) + 1) - 1e-9)
    if rank > len(scores):
        raise ValueError(
            f"To keep {keep:.1%} takes at least {math.ceil(keep / (1 - keep) - 1e-9)} held-out "
            f"examples, and there are {len(scores)}. Pass more, or lower `keep`."
        )
    temperature = head.learned().solution.temperature
    if logits:
        unscaled = np.concatenate(logits).astype(np.float64) * temperature
        temperature = solve.fit_temperature(unscaled, np.concatenate(targets))
    return temperature, sorted(scores)[rank - 1]


def _score_chunks(
    model: keras.Layer,
    head: keras.Layer,
    x: Data,
    y: Any,
    batch_size: int | None,
    labelled: bool | None,
    older: bool = False,
) -> Iterator[tuple[np.ndarray, Tensor, np.ndarray]]:
    """Yields the novelty, the lifted features and the labels of a chunk at a time."""
    if not (isinstance(model, keras.Layer) and backbone.contains_layer(model, head)):
        raise TypeError(
            "Pass the model that ends in this head first, and then its data. Received: "
            f"{type(model).__name__}"
        )
    head.check_current(model)
    score = Novelty(head.learned(), older)
    reading = Reading(model, head, x, y, batch_size)
    for (features,), chunk_labels in reading.read_chunks(labelled=labelled):
        lifted = head.lift_features(features)
        yield backend.to_numpy(score(lifted)), lifted, chunk_labels
