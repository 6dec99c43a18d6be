"""Compiles a rebuilt model as its original was, whether or not Keras could save those settings."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import keras

from gpm_tf.backend import internals


def compile_like(new: keras.Model, old: keras.Model) -> None:
    """Gives `new` the losses of `old`, and an optimizer and metrics that have no state yet."""
    if not old.compiled:
        return
    arguments = internals.compile_arguments(old)
    classes = {keras.saving.get_registered_name(c): c for c in _classes(arguments["optimizer"])}
    arguments["optimizer"] = _copy(arguments["optimizer"], classes)
    for name in "metrics", "weighted_metrics":
        arguments[name] = keras.tree.map_structure(_fresh_metric, arguments[name])
    new.compile(**arguments)


def _copy(thing: Any, classes: dict[str, type]) -> Any:
    config = keras.saving.serialize_keras_object(thing)
    return keras.saving.deserialize_keras_object(config, custom_objects=classes)


def _classes(thing: Any) -> Iterator[type]:
    """Yields the class of an optimizer, and those of the optimizers and schedules within it."""
    if isinstance(thing, keras.Optimizer | keras.optimizers.schedules.LearningRateSchedule):
        yield type(thing)
        for part in keras.tree.flatten(list(vars(thing).values())):
            yield from _classes(part)


def _fresh_metric(metric: Any) -> Any:
    """A metric's state may have the old number of outputs. One that Keras cannot copy is shared."""
    try:
        return _copy(metric, {}) if isinstance(metric, keras.Metric) else metric
    except (TypeError, ValueError, NotImplementedError):
        metric.reset_state()
        return metric
