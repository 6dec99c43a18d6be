"""Batch-norm statistics: taken from the batch, measured on a task's data, or stored per task.

Statistics are a flat list: the mean and then the variance of each of `norm_layers(body)`.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.layers import BatchNormalization

# The number of values behind each channel's moments, then its mean and its variance.
_Moments = tuple[Any, Any, Any]

_MEASURERS: weakref.WeakKeyDictionary[keras.Layer, Any] = weakref.WeakKeyDictionary()


def norm_layers(body: keras.Layer) -> list[BatchNormalization]:
    """Returns every batch-norm layer in `body`, nested ones too, once each and in a fixed order."""
    return [layer for layer in body._flatten_layers() if isinstance(layer, BatchNormalization)]


def batch_statistics(body: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """Makes `body(x, training=False)` normalise with the statistics of `x`, as the paper tests.

    Dropout stays off and no variable changes. Layers with `trainable=False` keep using their
    stored statistics. A `tf.function` keeps the behaviour that it was traced with.
    """
    return _normalising_by_batch(body, lambda layer, moments: None)


def measure_statistics(body: keras.Layer, batches: Iterable[Any]) -> list[np.ndarray]:
    """Returns the mean and variance of each batch-norm layer's inputs over all of `batches`.

    The body runs as under `batch_statistics`, and no variable changes. A layer with
    `trainable=False` reports the statistics that it holds.

    Args:
        body: A built model.
        batches: Batches of inputs, without labels. Their sizes may differ.
    """
    layers = norm_layers(body)
    statistics = [np.array(variable.value) for variable in _variables(layers)]
    trainable = tuple(layer.trainable for layer in layers)
    if not any(trainable):
        return statistics
    # Weights are arguments of the graph, so values from an enclosing StatelessScope count.
    weights = [tf.convert_to_tensor(weight.value) for weight in body.weights]
    pooled: dict[int, _Moments] = {}
    for batch in batches:
        inputs = tf.nest.map_structure(tf.convert_to_tensor, batch)
        specs = tf.nest.map_structure(
            lambda x: tf.TensorSpec([None, *x.shape[1:]], x.dtype), inputs
        )
        measure = _measurer(body).get_concrete_function(specs, weights, trainable)
        for index, calls in enumerate(measure(inputs, weights, trainable)):
            for call in calls:
                count, mean, variance = (np.asarray(part, np.float64) for part in call)
                if count:
                    pooled[index] = _pool(pooled.get(index, (0, 0, 0)), (count, mean, variance))
    if not pooled:
        raise ValueError("`batches` held no examples. Pass at least one batch of inputs.")
    for index, (_, mean, variance) in pooled.items():
        dtype = statistics[2 * index].dtype
        statistics[2 * index : 2 * index + 2] = mean.astype(dtype), variance.astype(dtype)
    return statistics


def moved_statistics(
    body: keras.Layer,
    statistics: Sequence[np.ndarray],
    before: Sequence[np.ndarray],
    after: Sequence[np.ndarray],
) -> list[np.ndarray]:
    """Carries a task's statistics across a change of the weights, without that task's data.

    Each channel is taken to shift and stretch for the task as it did for some other inputs, whose
    statistics were `before` the change and are `after` it.
    """
    moved = []
    for index, layer in enumerate(norm_layers(body)):
        (mean, variance), (m0, v0), (m1, v1) = (
            np.array(one[2 * index : 2 * index + 2], np.float64)
            for one in (statistics, before, after)
        )
        ratio = (v1 + layer.epsilon) / (v0 + layer.epsilon)
        moved += [m1 + (mean - m0) * np.sqrt(ratio), variance * ratio]
    return [new.astype(old.dtype) for new, old in zip(moved, statistics, strict=True)]


def unlikeness(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> float:
    """Returns how far apart two sets of statistics are, in deviations, as a mean over layers."""
    found = []
    for m0, v0, m1, v1 in zip(first[::2], first[1::2], second[::2], second[1::2], strict=True):
        v0, v1 = v0 + 1e-12, v1 + 1e-12
        found.append(np.sqrt(np.mean(2 * (m0 - m1) ** 2 / (v0 + v1) + np.log(v0 / v1) ** 2 / 4)))
    return float(np.mean(found))


def assign_statistics(body: keras.Layer, statistics: Sequence[Any]) -> None:
    """Stores `statistics` in the body's batch-norm layers: all of them, or on an error none."""
    variables = _variables(norm_layers(body))
    _check_fit(variables, statistics)
    for variable, value in zip(variables, statistics, strict=True):
        variable.assign(value)


@keras.saving.register_keras_serializable(package="gpm_tf")
class TaskModel(keras.Model):
    """One task's logits, for inference: a shared body and head with the task's own statistics.

    It follows later changes to the weights of `body` and `head`, and always runs them with
    `training=False`.

    Args:
        body: A built model from inputs to features.
        head: A layer from features to logits.
        statistics: As from `measure_statistics`; they are copied. With `None`, the model uses
            whatever the body holds when it is called.

    Attributes:
        statistics: The variables that hold the copy; empty if there is none.
    """

    def __init__(
        self,
        body: keras.Layer,
        head: keras.Layer,
        statistics: Sequence[Any] | None = None,
        name: str | None = None,
    ) -> None:
        # Full precision here, or a mixed policy would round the substituted values.
        super().__init__(name=name, dtype=body.variable_dtype, autocast=False)
        self.body = body
        self.head = head
        self.statistics: list[keras.Variable] = []
        if statistics is not None:
            _check_fit(_variables(norm_layers(body)), statistics)
            self._copy(statistics)
        self.built = body.built and head.built

    def _copy(self, statistics: Sequence[Any]) -> None:
        for index, value in enumerate(statistics):
            copy = self.add_weight(
                shape=np.shape(value),
                initializer="zeros",
                trainable=False,
                name=f"{'variance' if index % 2 else 'mean'}_{index // 2}",
            )
            copy.assign(value)
            self.statistics.append(copy)

    def call(self, inputs: Any) -> Any:
        scope: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if self.statistics:
            originals = _variables(norm_layers(self.body))
            own = dict(zip(map(id, originals), self.statistics, strict=True))
            # Scopes do not inherit, so this one repeats the weights that an outer one may replace.
            scope = keras.StatelessScope([(w, own.get(id(w), w)) for w in self.body.weights])
        with scope:
            features = self.body(inputs, training=False)
        return self.head(features, training=False)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "body": keras.saving.serialize_keras_object(self.body),
            "head": keras.saving.serialize_keras_object(self.head),
            "channels": [variable.shape[0] for variable in self.statistics],
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> TaskModel:
        body, head = (keras.saving.deserialize_keras_object(config[k]) for k in ("body", "head"))
        model = cls(body, head, name=config["name"])
        # Keras may build the body only after this returns, so its shapes cannot be checked here.
        model.built = False
        model._copy([np.zeros(count) for count in config["channels"]])
        return model


def _variables(layers: Sequence[BatchNormalization]) -> list[keras.Variable]:
    return [variable for layer in layers for variable in (layer.moving_mean, layer.moving_variance)]


def _check_fit(variables: Sequence[keras.Variable], statistics: Sequence[Any]) -> None:
    expected = [tuple(variable.shape) for variable in variables]
    received = [tuple(np.shape(value)) for value in statistics]
    if expected != received:
        raise ValueError(
            f"The body's batch-norm layers need statistics of shapes {expected}, but received "
            f"{received}. Take them from `measure_statistics` on a body of the same widths."
        )


def _pool(a: _Moments, b: _Moments) -> _Moments:
    """Returns the moments of the union of two samples."""
    count = a[0] + b[0]
    share, gap = b[0] / count, b[1] - a[1]
    variance = (1 - share) * a[2] + share * b[2] + share * (1 - share) * gap**2
    return count, a[1] + share * gap, variance


def _measurer(body: keras.Layer) -> Any:
    """Returns the body's graph function from a batch to the moments of each call of each layer."""
    if body not in _MEASURERS:
        reference = weakref.ref(body)  # A strong one would keep the dictionary's key alive.

        def measure(inputs: Any, weights: list[Any], trainable: Any) -> list[list[_Moments]]:
            del trainable  # It only selects the trace.
            model: Any = reference()
            seen: dict[int, list[_Moments]] = {id(layer): [] for layer in norm_layers(model)}
            with (
                keras.StatelessScope(list(zip(model.weights, weights, strict=True))),
                _normalising_by_batch(model, lambda layer, found: seen[id(layer)].append(found)),
            ):
                model(inputs, training=False)
            return list(seen.values())

        _MEASURERS[body] = tf.function(measure, autograph=False)
    return _MEASURERS[body]


@contextlib.contextmanager
def _normalising_by_batch(
    body: keras.Layer, observe: Callable[[BatchNormalization, _Moments], None]
) -> Iterator[None]:
    def replacement(layer: BatchNormalization) -> Callable[..., Any]:
        original = layer.call

        def call(inputs: Any, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("training") or not layer.trainable:
                return original(inputs, *args, **kwargs)
            moments = _batch_moments(inputs, layer.axis, kwargs.get("mask"))
            observe(layer, moments)
            with _attributes(layer, moving_mean=moments[1], moving_variance=moments[2]):
                return original(inputs, *args, **kwargs)

        return tf.autograph.experimental.do_not_convert(call)

    with contextlib.ExitStack() as stack:
        for layer in norm_layers(body):
            stack.enter_context(_attributes(layer, call=replacement(layer)))
        yield


def _batch_moments(inputs: tf.Tensor, axis: int, mask: tf.Tensor | None) -> _Moments:
    x = tf.cast(inputs, keras.backend.result_type(inputs.dtype, "float32"))
    rows = tf.reshape(keras.ops.moveaxis(x, axis, -1), [-1, x.shape[axis]])
    if mask is not None:
        rows = tf.boolean_mask(rows, tf.reshape(mask, [-1]))
    mean, variance = tf.nn.moments(rows, [0])
    return tf.shape(rows)[0], mean, variance


@contextlib.contextmanager
def _attributes(layer: keras.Layer, **values: Any) -> Iterator[None]:
    """Sets instance attributes unseen by Keras' tracking, then restores what was there."""
    attributes = vars(layer)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            attributes.pop(name, None)
        attributes.update(before)
