"""Matches the padding masks that a batch names, as KerasHub's do, to tensors within the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from keras import ops

from gpm_tf.core.backend import backend

# An input whose name ends like this is a mask.
SUFFIX = "padding_mask"


def read_masks(batch: Any) -> list[np.ndarray]:
    """Returns the masks among a batch's inputs."""
    if not isinstance(batch, Mapping):
        return []
    names = [name for name in batch if str(name).endswith(SUFFIX)]
    return [backend.to_numpy(batch[name]).astype(bool) for name in names]


def match_mask(masks: Sequence[np.ndarray], tensor: Any) -> np.ndarray | None:
    """Returns False for the padded positions of a tensor, if it has any.

    A mask fits a tensor that has a token or a vector at each of its positions, flattened or not.
    An encoder's and a decoder's may both fit. A position then counts as padding only if both say
    so. That may record some padding, but it never leaves a real token out.
    """
    if not ops.is_tensor(tensor):
        return None
    positions = tuple(tensor.shape)
    if "int" not in str(tensor.dtype):  # It has a vector at each position.
        positions = positions[:-1]
    fitting = [mask for mask in masks if positions[: mask.ndim] == mask.shape]
    if not fitting:
        fitting = [mask.ravel() for mask in masks if positions[:1] == (mask.size,)]
    if not fitting:
        return None
    is_real = np.any(fitting, axis=0)
    return None if is_real.all() else is_real
