"""Writes a method's models as one SavedModel."""

from __future__ import annotations

import pathlib
from collections.abc import Mapping

import keras
import tensorflow as tf

import gpm_tf


def export(
    models: keras.Model | Mapping[str, keras.Model],
    input_shape: tuple[int, ...],
    path: pathlib.Path,
    memory: gpm_tf.ProjectionMemory | None = None,
) -> None:
    signature = [tf.TensorSpec([None, *input_shape], name="inputs")]
    include = memory is not None
    gpm_tf.export(models, path, memory=memory, include_memory=include, input_signature=signature)
