"""Writes a method's models as one SavedModel."""

from __future__ import annotations

import pathlib
from collections.abc import Mapping

import keras
import tensorflow as tf

import gpm_tf
from gpm_tf.benchmarks import Scaling, TaskSpec


def export(
    models: keras.Model | Mapping[str, keras.Model],
    spec: TaskSpec,
    path: pathlib.Path,
    memory: gpm_tf.ProjectionMemory | None = None,
) -> None:
    """Exports models for the inputs of `spec`. They take a table's columns before any scaling."""
    if spec.scaling is not None and isinstance(models, Mapping):
        models = {name: _Scaled(model, spec.scaling) for name, model in models.items()}
    elif spec.scaling is not None:
        models = _Scaled(models, spec.scaling)
    signature = [tf.TensorSpec([None, *spec.input_shape], name="inputs")]
    include = memory is not None
    gpm_tf.export(models, path, memory=memory, include_memory=include, input_signature=signature)


class _Scaled(keras.Model):
    def __init__(self, model: keras.Model, scaling: Scaling) -> None:
        super().__init__(name="scaled", autocast=False)
        self.model, self.scaling, self.built = model, scaling, True

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return self.model((inputs - self.scaling.mean) / self.scaling.std, training=False)
