"""Fits a head to rows of features, by logistic regression."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import scipy.optimize
import scipy.special

from gpm_tf.core.anchored import objective
from gpm_tf.core.anchored.at_head.rows import Labelled
from gpm_tf.core.subspace.spectra import find_directions

# A head is fitted to at most this many rows, which bounds the time that it takes.
MAX_ROWS = 2**15
# The covariance within classes is measured on at most this many.
WHITENING_ROWS = 2**12
# The steps of L-BFGS. More gained nothing.
ITERATIONS = 20


def fit_head(
    parts: Sequence[tuple[Labelled, float]], classes: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a kernel and a bias, for sets of rows that each come with the weight of one row.

    The features are whitened first, so the penalty draws the head towards linear discriminant
    analysis. That does better on unseen inputs than a penalty on the plain weights.
    """
    kernel, bias = _fit(*_stack_rows(parts), np.zeros((1, classes), np.float32), rng)
    temperature = objective.TUNING.head_temperature
    return kernel / temperature, bias / temperature


def fit_some_classes(
    parts: Sequence[tuple[Labelled, float]],
    classes: Sequence[int],
    kernel: np.ndarray,
    bias: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """As `fit_head`, but all other classes keep their weights. In the fit they count as one."""
    features, labels, weights = _stack_rows(parts)
    head = np.vstack([kernel, bias])
    others = np.delete(head, classes, axis=1)
    logits = features @ others[:-1] + others[-1]
    # The other classes act as one, whose logit is their mean plus this lead.
    lead = scipy.special.logsumexp(logits, axis=1) - logits.mean(axis=1)
    offsets = np.zeros((len(labels), len(classes) + 1), np.float32)
    offsets[:, -1] = lead - weights @ lead
    columns = np.full(len(bias), len(classes))
    columns[classes] = np.arange(len(classes))
    fitted = np.vstack(_fit(features, columns[labels], weights, offsets, rng))
    fitted[-1, -1] -= weights @ lead
    head[:, classes] = others.mean(axis=1, keepdims=True) + fitted[:, :-1] - fitted[:, -1:]
    is_other = columns[labels] == len(classes)
    if is_other.any():  # The fitted classes gain a share of the margin by which the others win.
        best = (features[is_other] @ head[:-1, classes] + head[-1, classes]).max(axis=1)
        gaps = logits[is_other].max(axis=1) - best
        head[-1, classes] += objective.TUNING.head_start * np.median(gaps).clip(0)
    return head[:-1], head[-1]


def _fit(
    features: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a kernel and a bias. `offsets` are added to the logits, with a column per class."""
    centre = weights @ features
    features = features - centre
    whitening = _Whitening(features, labels, rng)
    kernel, bias = _logistic_regression(whitening(features), labels, weights, offsets)
    kernel = whitening(kernel.T).T
    return kernel, bias - centre @ kernel


def _stack_rows(
    parts: Sequence[tuple[Labelled, float]],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns features, labels, and weights that sum to 1."""
    share = min(1.0, MAX_ROWS / sum(len(rows.labels) for rows, _ in parts))
    features = []
    labels = []
    weights = []
    for rows, weight in parts:
        count = int(np.ceil(share * len(rows.labels)))
        features.append(rows.features[:count])
        labels.append(rows.labels[:count])
        weights.append(np.full(count, weight))
    joined = np.concatenate(weights)
    shares = (joined / joined.sum()).astype(np.float32)
    return np.concatenate(features), np.concatenate(labels), shares


class _Whitening:
    """Multiplies by the inverse root of the covariance within classes, shrunk towards a sphere."""

    def __init__(self, features: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> None:
        residuals = features.copy()
        for label in np.unique(labels):
            residuals[labels == label] -= features[labels == label].mean(axis=0)
        residuals = residuals[rng.permutation(len(residuals))[:WHITENING_ROWS]]
        residuals /= len(residuals) ** 0.5
        directions = find_directions(residuals, objective.TUNING.feature_rank, rng)
        variances = np.square(directions).sum(axis=1)
        width = features.shape[1]
        trace = float(np.square(residuals).sum()) or float(features.var(axis=0).sum()) or 1.0
        rest = max(0.0, trace - variances.sum()) / max(1, width - len(variances))
        floor = objective.TUNING.shrinkage * trace / width
        self._axes = directions / np.sqrt(np.maximum(variances, 1e-6 * floor))[:, None]
        self._outside = np.float32((rest + floor) ** -0.5)
        self._along = (variances + floor) ** -0.5 - self._outside

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return self._outside * rows + (rows @ self._axes.T * self._along) @ self._axes


def _logistic_regression(
    features: np.ndarray, labels: np.ndarray, weights: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    classes = offsets.shape[1]
    decay = objective.TUNING.head_decay
    true_class = np.arange(len(labels)), labels

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        matrix = flat.reshape(-1, classes).astype(np.float32)
        kernel = matrix[:-1]
        log_probabilities = scipy.special.log_softmax(
            features @ kernel + matrix[-1] + offsets, axis=1
        )
        errors = np.exp(log_probabilities)
        errors[true_class] -= 1
        errors *= weights[:, None]
        loss = decay / 2 * np.square(kernel).sum() - weights @ log_probabilities[true_class]
        gradient = np.vstack([features.T @ errors + decay * kernel, errors.sum(axis=0)])
        return float(loss), gradient.ravel().astype(np.float64)

    # A class without rows starts far down, as its bias would take many steps to get there.
    start = np.zeros((features.shape[1] + 1, classes))
    start[-1] = np.log(np.bincount(labels, weights, classes) + 1e-6)
    result = scipy.optimize.minimize(
        loss_and_gradient,
        start.ravel(),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": ITERATIONS},
    )
    matrix = result.x.reshape(-1, classes).astype(np.float32)
    return matrix[:-1], matrix[-1]
