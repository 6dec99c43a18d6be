"""Writes a method's models as one SavedModel, which takes a table's rows as they are."""

from __future__ import annotations

import pathlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import gpm_tf
from gpm_tf.benchmarks import Encoding, Scaling, TaskSpec

# The export of a table without text takes an array. This folder in it takes columns by name.
BY_NAME = "by_name"
_SPACE = r"^[\s\pZ]+|[\s\pZ]+$"


def export(
    models: keras.Model | Mapping[str, keras.Model],
    spec: TaskSpec,
    path: pathlib.Path,
    memory: gpm_tf.ProjectionMemory | None = None,
) -> None:
    """Exports models for the inputs of `spec`. They take a table's columns before any scaling."""

    def write(
        path: pathlib.Path,
        signature: Any,
        first: Callable[[Any], tf.Tensor] | None,
        memory: gpm_tf.ProjectionMemory | None,
    ) -> None:
        served = models
        if first is not None and isinstance(models, Mapping):
            served = {name: _Preceded(model, first) for name, model in models.items()}
        elif first is not None:
            served = _Preceded(models, first)
        include = memory is not None
        gpm_tf.export(
            served, path, memory=memory, include_memory=include, input_signature=[signature]
        )

    table, scaling = spec.encoding, spec.scaling
    if table is None or len(table.numbers) == len(table.columns):
        shape = spec.input_shape if table is None else (len(table.columns),)
        array = tf.TensorSpec([None, *shape], _precision(scaling), name="inputs")
        numbers = _Numbers(scaling, table.flagged if table else ()) if table or scaling else None
        write(path, array, numbers, memory)
        path, memory = path / BY_NAME, None
    if table is not None:
        write(path, _signature(table), _Columns(table), memory)


def _precision(scaling: Scaling | None) -> tf.DType:
    """Returns float64 only if float32's steps exceed a hundredth of some column's deviation."""
    if scaling is None or scaling.limit is None:
        return tf.float32
    steps = np.abs(scaling.mean) * np.finfo(np.float32).eps
    return tf.float64 if (100 * steps > scaling.std).any() else tf.float32


def _signature(table: Encoding) -> dict[str, tf.TensorSpec]:
    """The keys are the columns' names. TF Serving knows an input by its spec's plainer name."""
    specs: dict[str, tf.TensorSpec] = {}
    for place, column in enumerate(table.columns):
        name = re.sub(r"\W+", "_", column.name.lower(), flags=re.A).strip("_")
        if not name[:1].isalpha() or any(name == spec.name for spec in specs.values()):
            name = f"column_{place + 1}"
        dtype = tf.float64 if column.values is None else tf.string
        specs[column.name] = tf.TensorSpec([None], dtype, name=name)
    return specs


class _Preceded(keras.Model):
    def __init__(self, model: keras.Model, first: Callable[[Any], tf.Tensor]) -> None:
        super().__init__(name="served", autocast=False)
        self.model, self.first, self.built = model, first, True

    def call(self, inputs: Any) -> tf.Tensor:
        return self.model(self.first(inputs), training=False)


class _Numbers(keras.Layer):
    """Does what `Encoding` does to numbers. Keras' `Normalization` has no limit and no gaps."""

    def __init__(self, scaling: Scaling | None, flagged: tuple[int, ...]) -> None:
        super().__init__(autocast=False, dtype="float32")
        self.scaling, self.flagged, self.built = scaling, flagged, True

    def call(self, x: tf.Tensor) -> tf.Tensor:
        gaps = tf.not_equal(x, x)
        if self.scaling is not None:
            x = (x - np.array(self.scaling.mean)) / np.array(self.scaling.std)
            if (limit := self.scaling.limit) is not None:
                near = tf.maximum(tf.minimum(x, limit), -limit)
                x = near + tf.sign(x) * tf.math.log(1 + tf.abs(x - near))
        parts = [tf.where(gaps, tf.zeros_like(x), x), *(gaps[:, at, None] for at in self.flagged)]
        return tf.concat([tf.cast(part, tf.float32) for part in parts], axis=1)


class _Columns(keras.Layer):
    """Does what `Encoding` does to a dict of columns."""

    def __init__(self, table: Encoding) -> None:
        super().__init__(autocast=False, dtype="float32")
        self.table, self.numbers = table, _Numbers(table.scaling, table.flagged)
        self.lookups = {
            str(place): keras.layers.StringLookup(vocabulary=list(known), oov_token="\0unknown")
            for place, column in enumerate(table.columns)
            if (known := column.spellings())
        }
        self.built = True

    def call(self, rows: dict[str, tf.Tensor]) -> tf.Tensor:
        columns, parts = self.table.columns, []
        if numbers := [rows[columns[place].name] for place in self.table.numbers]:
            parts.append(self.numbers(tf.stack(numbers, axis=1)))
        for place, column in enumerate(columns):
            texts = rows[column.name]
            if lookup := self.lookups.get(str(place)):
                found = lookup(tf.strings.regex_replace(texts, _SPACE, ""))
                places = tf.gather([-1, *column.spellings().values()], found)
                parts.append(tf.one_hot(places, column.width))
            elif column.width:  # All of its values are rare.
                parts.append(tf.zeros([tf.shape(texts)[0], column.width]))
        return tf.concat(parts, axis=1)
