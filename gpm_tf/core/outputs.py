"""What a model's outputs mean, and random errors that stand in for the labels of an old task.

The errors have a mean of zero, and the curvature of the output's loss as their covariance. So the
gradients that they send back measure the curvature along each weight, with no labels.

Where a classifier is sure, the true curvature vanishes, though a large change would still do harm.
There the errors take the curvature tanh(m / 2) / 2m of the parabola that bounds the loss from
above, for a margin m (Jaakkola and Jordan, 2000). That lets one strength suit both a network that
has fitted its data and a language model that never will.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Tensor

KINDS = ("logits", "probabilities", "sigmoid_logits", "sigmoid", "regression", "embedding")
# The kinds that choose one of several classes, and those that choose nothing.
SOFTMAX, CONTINUOUS = KINDS[:2], KINDS[4:]
# One of `KINDS` for all outputs, or one for each in a list or a dict by name.
Kinds = str | Sequence[str] | Mapping[str, str] | None

# Only these packages' names say what a function computes. A user may call one anything.
_FRAMEWORKS = ("keras", "tensorflow", "jax", "torch")
# By a part of the name of one of Keras' losses. The first that fits counts. Under any other loss
# the activation tells, and else the output is a regression, whose curvature `scale.py` measures.
_BY_LOSS = {
    "logits": ("categorical_hinge", "ctc"),
    "probabilities": ("categorical_", "kl_divergence"),
    "sigmoid_logits": ("hinge",),
    "sigmoid": ("binary_crossentropy", "binary_focal", "dice", "tversky"),
    "embedding": ("cosine", "circle"),
}
_FROM_LOGITS = {"probabilities": "logits", "sigmoid": "sigmoid_logits"}
_TINY = 1e-30
_CHUNK_ENTRIES = 2**19


@dataclasses.dataclass(frozen=True)
class Output:
    """One output of a model.

    Attributes:
        kind: One of `KINDS`, or `None` if that is unknown.
        weight: That of its loss, against the heaviest one's.
        trained: False if the model is compiled with no loss for it.
    """

    name: str
    kind: str | None
    weight: float
    trained: bool = True


def check_kinds(kinds: Kinds) -> None:
    if any(kind not in KINDS for kind in tree.flatten(kinds) if kind is not None):
        raise ValueError(
            f"`outputs` must be one of {KINDS}, or a list or dict of them. Received: {kinds!r}"
        )


def describe(model: keras.Layer, outputs: Any, given: Kinds) -> list[Output]:
    """Tells each output's kind from `given`, else its compiled loss, else its activation."""
    paths = [path for path, _ in tree.flatten_with_path(outputs)]
    names = list(getattr(model, "output_names", None) or [])
    if isinstance(outputs, Mapping) or len(names) != len(paths):
        names = [str(path[0]) if path else model.name for path in paths]
    if isinstance(given, list | tuple) and len(given) != len(names):
        raise ValueError(f"`outputs` has {len(given)} kinds, but the model's outputs are {names}.")
    if isinstance(given, Mapping) and not set(given) <= set(names):
        raise ValueError(f"`outputs` names {list(given)}, but the model's outputs are {names}.")

    def spread(setting: Any) -> list[Any]:
        if isinstance(setting, Mapping):
            return [setting.get(name) for name in names]
        flat = tree.flatten(setting)
        return (
            flat if len(flat) == len(names) else [flat[0] if len(flat) == 1 else None] * len(names)
        )

    losses, weights = map(spread, internals.compiled_losses(model))
    weights = [1.0 if weight is None else float(weight) for weight in weights]
    trained = [
        bool(w) and (x is not None or not any(losses)) for x, w in zip(losses, weights, strict=True)
    ]
    heaviest = max((abs(w) for w, on in zip(weights, trained, strict=True) if on), default=1.0)
    operations = internals.last_operations(model)
    operations = operations if len(operations) == len(names) else [None] * len(names)
    found = zip(tree.flatten(outputs), spread(given), losses, operations, strict=True)
    kinds = [kind or _read_kind(loss, operation, value) for value, kind, loss, operation in found]
    weights = [abs(w) / heaviest if on else 1.0 for w, on in zip(weights, trained, strict=True)]
    return list(map(Output, names, kinds, weights, trained))


def of_graph(model: keras.Layer) -> list[Output]:
    """Describes the outputs of a Functional or Sequential model. Those of any other are unknown."""
    return (
        describe(model, internals.graph_ends(model)[1], None) if internals.nodes_of(model) else []
    )


def labels_of(y: Any, found: Sequence[Output], count: int) -> list[Any]:
    """Returns the labels of each of `count` outputs, or `None` where they cannot be matched."""
    labels = [y.get(one.name) for one in found] if isinstance(y, Mapping) else tree.flatten(y)
    return labels if len(labels) == count else [None] * count


def is_scored(value: Any) -> bool:
    """Whether an output has a gradient, and a value for each example."""
    return bool(ops.is_tensor(value) and "float" in str(value.dtype) and len(value.shape))


def _framework_name(function: Any) -> str:
    """Returns the name of a framework's own function or class, and "" for any other."""
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    return getattr(function, "__name__", "") if package in _FRAMEWORKS else ""


def _read_kind(loss: Any, operation: Any, value: Any) -> str | None:
    kind = _from_loss(loss) or _from_activation(operation, value)
    return "regression" if kind is None and loss is not None else kind


def _from_loss(loss: Any) -> str | None:
    loss = keras.losses.get(loss) if isinstance(loss, str) else loss
    loss = loss() if isinstance(loss, type) else loss
    name = _framework_name(getattr(loss, "fn", loss))
    from_logits = isinstance(loss, keras.Loss) and loss.get_config().get("from_logits")
    for kind, words in _BY_LOSS.items():
        if any(word in name for word in words):
            return _FROM_LOGITS.get(kind, kind) if from_logits else kind
    return None


def _from_activation(operation: Any, value: Any) -> str | None:
    name = _framework_name(getattr(operation, "activation", type(operation)))
    if name.lower() in ("softmax", "sigmoid"):
        return "probabilities" if name.lower() == "softmax" else "sigmoid"
    if isinstance(operation, keras.layers.UnitNormalization):
        return "embedding"
    logits = internals.noted(value, "logits") if ops.is_tensor(value) else None
    if logits is not None and backend.is_eager(value):  # A subclassed model's.
        is_sigmoid = np.allclose(backend.to_numpy(value), backend.to_numpy(ops.sigmoid(logits)))
        return "sigmoid" if is_sigmoid else "probabilities"
    return None


def scores(value: Tensor, kind: str) -> Tensor:
    """Returns the tensor that the errors apply to: the logits, if the output is probabilities."""
    if kind not in ("probabilities", "sigmoid"):
        return value
    if internals.noted(value, "logits") is not None:
        return internals.noted(value, "logits")
    value = ops.cast(value, "float32")
    if backend.is_eager(value) and (ops.min(value) < 0 or ops.max(value) > 1.001):
        raise ValueError(
            f"An output is taken for '{kind}', but it has values outside [0, 1]. If they are "
            "logits, give the loss `from_logits=True`, or say so with `outputs=`."
        )
    log = ops.log(value + _TINY)
    return log if kind == "probabilities" else log - ops.log(1 - value + 1e-7)


def from_scores(values: Tensor, kind: str) -> Tensor:
    """Undoes `scores`."""
    return {"probabilities": ops.softmax, "sigmoid": ops.sigmoid}.get(kind, lambda x: x)(values)


def above_the_clip(probabilities: Tensor) -> Tensor:
    """Scales up the probabilities that Keras' cross-entropy would clip, and so give no gradient.

    A constant factor leaves the gradient of a logarithm as it is.
    """
    if (
        keras.config.backend() == "tensorflow"
        and internals.noted(probabilities, "logits") is not None
    ):
        return probabilities  # There the loss reads the logits.
    values = ops.cast(probabilities, "float32")
    factor = ops.maximum(2 * keras.config.epsilon() / ops.maximum(values, _TINY), 1.0)
    raised = values * ops.stop_gradient(factor)
    internals.note(raised, "mask", internals.noted(probabilities, "mask"))
    return raised


def errors(
    values: Tensor, kind: str, weight: float, mask: np.ndarray | None, rng: np.random.Generator
) -> Tensor:
    """Draws errors for `scores`, such that a sum over batches stands for a sum over examples.

    An example's loss is taken to be the mean over its positions, as Keras computes it.
    """
    array = backend.to_numpy(values)
    rows = array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1)
    live = np.ones(len(rows), bool)
    if mask is not None and mask.shape == array.shape[: mask.ndim] and mask.size <= len(rows):
        live = np.repeat(mask.ravel(), len(rows) // mask.size)
    scale = live * np.float32((weight * len(array) / max(1, live.sum())) ** 0.5)
    drawn, step = np.empty(rows.shape, np.float32), max(1, _CHUNK_ENTRIES // rows.shape[1])
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        drawn[part] = rows[part]
        if kind in SOFTMAX:
            _softmax_errors(drawn[part], scale[part], rng)
        else:
            curvature = _curvature(drawn[part], kind)
            signs = 2 * rng.integers(2, size=drawn[part].shape, dtype=np.int8) - 1
            drawn[part] = signs * np.sqrt(curvature / rows.shape[1]) * scale[part, None]
    return ops.cast(drawn.reshape(array.shape), values.dtype)


def _curvature(rows: np.ndarray, kind: str) -> np.ndarray | float:
    if kind == "embedding":
        return 1 / np.maximum(np.square(rows).mean(axis=1, keepdims=True), 1e-12)
    return 2.0 if kind == "regression" else _bound(np.abs(rows))


def _bound(margin: np.ndarray) -> np.ndarray:
    margin = np.maximum(margin, 1e-3)
    return np.tanh(margin / 2) / (2 * margin)


def _softmax_errors(logits: np.ndarray, scale: np.ndarray, rng: np.random.Generator) -> None:
    """Overwrites logits `[n, classes]` with errors.

    With p the top class's probability and q the softmax of the others, the curvature is
    (1 - p) (p (top - q)(top - q)ᵀ + the covariance of a class that is drawn from q).
    """
    if logits.shape[1] == 1:
        raise ValueError("A softmax over one output is constant. Is it a 'sigmoid' output?")
    rows, top = np.arange(len(logits)), logits.argmax(axis=1)
    best = logits[rows, top]
    logits[rows, top] = -np.inf
    second = np.maximum(logits.max(axis=1), best - 1e4)
    logits -= second[:, None]
    others = np.exp(logits, out=logits)
    total = np.maximum(others.sum(axis=1), 1)
    margin = best - second - np.log(total)
    p = 1 / (1 + np.exp(-margin))
    size = scale * np.sqrt(np.where(margin > 0, _bound(margin) / p, 1 - p))
    signed = (2 * rng.integers(2, size=len(rows)) - 1) * np.sqrt(p)
    drawn = _drawn(others, rng.random(len(rows)) * total)
    others *= (-size * (signed + 1) / total).astype(np.float32)[:, None]
    others[rows, top] += size * signed
    others[rows, drawn] += size


def _drawn(weights: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Returns where each row's running sum passes its level: first the block, then within it."""
    rows, width = np.arange(len(weights)), int(weights.shape[1] ** 0.5) + 1
    blocks = np.add.reduceat(weights, np.arange(0, weights.shape[1], width), axis=1)
    running = blocks.cumsum(axis=1)
    block = np.minimum((running <= levels[:, None]).sum(axis=1), blocks.shape[1] - 1)
    levels = levels - (running - blocks)[rows, block]
    places = np.minimum(block[:, None] * width + np.arange(width), weights.shape[1] - 1)
    within = (weights[rows[:, None], places].cumsum(axis=1) <= levels[:, None]).sum(axis=1)
    return places[rows, np.minimum(within, width - 1)]
