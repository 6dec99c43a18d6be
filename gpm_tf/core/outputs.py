"""What a model's outputs mean, and random errors that stand in for the labels of an old task.

The errors have a mean of zero, and the curvature of the output's loss as their covariance. So the
gradients that they send back measure the curvature along each weight, with no labels, as in K-FAC.

Where a classifier is sure, the true curvature vanishes, though a large change would still do harm.
There the errors take the curvature tanh(m / 2) / 2m of the parabola that bounds the loss from
above, for a margin m (Jaakkola and Jordan, 2000). That lets one strength suit both a network that
has fitted its data and a language model that never will.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.subspace.moments import CHUNK_ENTRIES

# The kinds of output that choose one of several classes.
SOFTMAX = ("logits", "probabilities")
# The kinds of output that are quantities, and no choice of a class.
CONTINUOUS = ("regression", "embedding")
# Every kind of output. The two sigmoid kinds answer yes or no for each label.
KINDS = (*SOFTMAX, "sigmoid_logits", "sigmoid", *CONTINUOUS)
# One of `KINDS` for all outputs, or one for each in a list or a dict by name.
Kinds = str | Sequence[str] | Mapping[str, str] | None

# Only these packages' names say what a function computes. A user may call one anything.
_FRAMEWORKS = ("keras", "tensorflow", "jax", "torch")
# The kind of output that each of Keras' losses implies, by a part of the loss's name. The first
# match counts. Under any other loss the activation decides, and failing that the output is taken
# for a regression, whose curvature `scale.py` measures.
_BY_LOSS = {
    "logits": ("categorical_hinge", "ctc"),
    "probabilities": ("categorical_", "kl_divergence"),
    "sigmoid_logits": ("hinge",),
    "sigmoid": ("binary_crossentropy", "binary_focal", "dice", "tversky"),
    "embedding": ("cosine", "circle"),
}
# The kind that an output has instead if its loss has `from_logits=True`.
_FROM_LOGITS = {"probabilities": "logits", "sigmoid": "sigmoid_logits"}
# Keeps the logarithm and the reciprocal of a probability of 0 finite in float32.
_TINY = 1e-30


@dataclasses.dataclass(frozen=True)
class Output:
    """One output of a model.

    Attributes:
        kind: One of `KINDS`, or `None` if that is unknown.
        weight: The weight of its loss, divided by the largest such weight.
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
    names = _name_outputs(model, outputs)
    if isinstance(given, list | tuple) and len(given) != len(names):
        raise ValueError(f"`outputs` has {len(given)} kinds, but the model's outputs are {names}.")
    if isinstance(given, Mapping) and not set(given) <= set(names):
        raise ValueError(f"`outputs` names {list(given)}, but the model's outputs are {names}.")

    compiled_losses, loss_weights = internals.compiled_losses(model)
    losses = _match_to_outputs(compiled_losses, names)
    weights, trained = _weigh_losses(losses, _match_to_outputs(loss_weights, names))
    operations = internals.last_operations(model)
    if len(operations) != len(names):
        operations = [None] * len(names)
    evidence = zip(
        _match_to_outputs(given, names), losses, operations, tree.flatten(outputs), strict=True
    )
    kinds = [
        kind or _infer_kind(loss, operation, value) for kind, loss, operation, value in evidence
    ]
    return list(map(Output, names, kinds, weights, trained))


def _name_outputs(model: keras.Layer, outputs: Any) -> list[str]:
    """Returns the model's own names for its outputs if they fit, and else their keys or indices."""
    paths = [path for path, _ in tree.flatten_with_path(outputs)]
    names = list(getattr(model, "output_names", None) or [])
    if len(names) == len(paths) and not isinstance(outputs, Mapping):
        return names
    if not all(paths):  # A single tensor has an empty path.
        return [model.name]
    return [str(path[0]) for path in paths]


def _match_to_outputs(setting: Any, names: list[str]) -> list[Any]:
    """Returns a value for each output, from a dict by name, a list, or one value for all."""
    if isinstance(setting, Mapping):
        return [setting.get(name) for name in names]
    values = tree.flatten(setting)
    if len(values) == len(names):
        return values
    if len(values) == 1:
        return values * len(names)
    return [None] * len(names)


def _weigh_losses(losses: list[Any], loss_weights: list[Any]) -> tuple[list[float], list[bool]]:
    """Returns each output's `Output.weight` and `Output.trained`."""
    weights = [1.0 if weight is None else abs(float(weight)) for weight in loss_weights]
    trained = [
        weight != 0 and (loss is not None or not any(losses))
        for loss, weight in zip(losses, weights, strict=True)
    ]
    heaviest = max(itertools.compress(weights, trained), default=1.0)
    relative_weights = [1.0] * len(weights)
    for index, weight in enumerate(weights):
        if trained[index]:
            relative_weights[index] = weight / heaviest
    return relative_weights, trained


def describe_graph(model: keras.Layer) -> list[Output]:
    """Describes the outputs of a Functional or Sequential model. Those of any other are unknown."""
    if not internals.nodes_of(model):
        return []
    return describe(model, internals.graph_ends(model)[1], None)


def match_labels(y: Any, outputs: Sequence[Output], count: int) -> list[Any]:
    """Returns the labels of each of `count` outputs, or `None` where they cannot be matched."""
    if isinstance(y, Mapping):
        labels = [y.get(output.name) for output in outputs]
    else:
        labels = tree.flatten(y)
    if len(labels) != count:
        return [None] * count
    return labels


def is_scored(value: Any) -> bool:
    """Whether an output has a gradient, and a value for each example."""
    return bool(ops.is_tensor(value) and "float" in str(value.dtype) and len(value.shape))


def _get_framework_name(function: Any) -> str:
    """Returns the name of a framework's own function or class, and "" for any other."""
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    if package not in _FRAMEWORKS:
        return ""
    return getattr(function, "__name__", "")


def _infer_kind(loss: Any, operation: Any, value: Any) -> str | None:
    kind = _infer_kind_from_loss(loss) or _infer_kind_from_activation(operation, value)
    if kind is None and loss is not None:
        return "regression"
    return kind


def _infer_kind_from_loss(loss: Any) -> str | None:
    if isinstance(loss, str):
        loss = keras.losses.get(loss)
    if isinstance(loss, type):
        loss = loss()
    name = _get_framework_name(getattr(loss, "fn", loss))
    from_logits = isinstance(loss, keras.Loss) and loss.get_config().get("from_logits")
    for kind, words in _BY_LOSS.items():
        if any(word in name for word in words):
            return _FROM_LOGITS.get(kind, kind) if from_logits else kind
    return None


def _infer_kind_from_activation(operation: Any, value: Any) -> str | None:
    name = _get_framework_name(getattr(operation, "activation", type(operation))).lower()
    if name == "softmax":
        return "probabilities"
    if name == "sigmoid":
        return "sigmoid"
    if isinstance(operation, keras.layers.UnitNormalization):
        return "embedding"
    if not ops.is_tensor(value):
        return None
    # A subclassed model has no graph to read, but Keras' activations note their logits on a tensor.
    logits = internals.noted(value, "logits")
    if logits is None or not backend.is_eager(value):
        return None
    is_sigmoid = np.allclose(backend.to_numpy(value), backend.to_numpy(ops.sigmoid(logits)))
    return "sigmoid" if is_sigmoid else "probabilities"


def scores(value: Tensor, kind: str) -> Tensor:
    """Returns the tensor that the errors apply to: the logits, if the output is probabilities."""
    if kind not in ("probabilities", "sigmoid"):
        return value
    logits = internals.noted(value, "logits")
    if logits is not None:
        return logits
    value = ops.cast(value, "float32")
    if backend.is_eager(value) and (ops.min(value) < 0 or ops.max(value) > 1.001):
        raise ValueError(
            f"An output is taken for '{kind}', but it has values outside [0, 1]. If they are "
            "logits, give the loss `from_logits=True`, or say so with `outputs=`."
        )
    log_probabilities = ops.log(value + _TINY)
    if kind == "probabilities":
        return log_probabilities
    return log_probabilities - ops.log(1 - value + 1e-7)


def from_scores(values: Tensor, kind: str) -> Tensor:
    """Undoes `scores`."""
    if kind == "probabilities":
        return ops.softmax(values)
    if kind == "sigmoid":
        return ops.sigmoid(values)
    return values


def lift_clipped_probabilities(probabilities: Tensor) -> Tensor:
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


def draw_output_gradients(
    values: Tensor, kind: str, weight: float, mask: np.ndarray | None, rng: np.random.Generator
) -> np.ndarray:
    """Draws errors for `scores`, such that a sum over batches stands for a sum over examples.

    An example's loss is taken to be the mean over its positions, as Keras computes it.
    """
    array = backend.to_numpy(values)
    width = array.shape[-1] if array.ndim > 1 else 1
    rows = array.reshape(-1, width)
    is_unpadded = np.ones(len(rows), bool)
    if mask is not None and mask.shape == array.shape[: mask.ndim] and mask.size <= len(rows):
        is_unpadded = np.repeat(mask.ravel(), len(rows) // mask.size)
    scale = is_unpadded * np.float32((weight * len(array) / max(1, is_unpadded.sum())) ** 0.5)

    drawn = np.empty(rows.shape, np.float32)
    chunk_size = max(1, CHUNK_ENTRIES // width)
    for start in range(0, len(rows), chunk_size):
        chunk = slice(start, start + chunk_size)
        drawn[chunk] = rows[chunk]
        if kind in SOFTMAX:
            _draw_softmax_errors(drawn[chunk], scale[chunk], rng)
        else:
            curvature = _compute_curvature(drawn[chunk], kind)
            signs = 2 * rng.integers(2, size=drawn[chunk].shape, dtype=np.int8) - 1
            drawn[chunk] = signs * np.sqrt(curvature / width) * scale[chunk, None]
    return drawn.reshape(array.shape)


def _compute_curvature(rows: np.ndarray, kind: str) -> np.ndarray | float:
    """Returns the second derivative of the loss at each score, for any kind but a softmax."""
    if kind == "embedding":
        return 1 / np.maximum(np.square(rows).mean(axis=1, keepdims=True), 1e-12)
    if kind == "regression":
        return 2.0
    return _bound_curvature(np.abs(rows))


def _bound_curvature(margin: np.ndarray) -> np.ndarray:
    """Returns the curvature of Jaakkola and Jordan's upper bound on the logistic loss."""
    margin = np.maximum(margin, 1e-3)
    return np.tanh(margin / 2) / (2 * margin)


def _draw_softmax_errors(logits: np.ndarray, scale: np.ndarray, rng: np.random.Generator) -> None:
    """Overwrites logits `[n, classes]` with errors.

    With p the top class's probability and q the softmax of the others, the curvature is
    (1 - p) (p (top - q)(top - q)ᵀ + the covariance of a class that is drawn from q).
    """
    if logits.shape[1] == 1:
        raise ValueError("A softmax over one output is constant. Is it a 'sigmoid' output?")
    rows = np.arange(len(logits))
    top = logits.argmax(axis=1)
    top_logit = logits[rows, top]
    logits[rows, top] = -np.inf
    second_logit = np.maximum(logits.max(axis=1), top_logit - 1e4)
    logits -= second_logit[:, None]
    others = np.exp(logits, out=logits)  # This is q times `total`.
    total = np.maximum(others.sum(axis=1), 1)
    margin = top_logit - second_logit - np.log(total)
    p = 1 / (1 + np.exp(-margin))

    # The error is size · (±√p (top - q) + (the drawn class - q)). Where the top class has over half
    # the probability, the bound's curvature takes the place of p (1 - p).
    size = scale * np.sqrt(np.where(margin > 0, _bound_curvature(margin) / p, 1 - p))
    signed_root = (2 * rng.integers(2, size=len(rows)) - 1) * np.sqrt(p)
    levels = rng.random(len(rows)) * total
    drawn_class = (others[:, :-1].cumsum(axis=1) <= levels[:, None]).sum(axis=1)
    others *= (-size * (signed_root + 1) / total).astype(np.float32)[:, None]
    others[rows, top] += size * signed_root
    others[rows, drawn_class] += size
