"""Matches the padding masks that a batch names, as KerasHub's do, to tensors within the model."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
from keras import ops, tree

from gpm_tf.core.backend import backend

# An input whose name ends like this is a mask, for the inputs whose names begin as its own does.
SUFFIX = "padding_mask"


class NamedMasks:
    """Tells which mask, if any, belongs to a tensor within the model.

    A mask fits a tensor that has a token or a vector at each of its positions, flattened or not.
    An encoder's and a decoder's may both fit. Then the tensor belongs to the one whose padded
    inputs change it, which one more pass for each mask finds out.

    A tensor is known by its place in a pass: any key that is the same in each pass.
    """

    def __init__(self) -> None:
        self._masks: dict[str, np.ndarray] = {}
        self._owners: dict[Hashable, str] = {}  # The name of the mask at each place.
        self._tried: set[str] = set()
        self._checksums: dict[Hashable, int] | None = None  # Only during an extra pass.

    def start_batch(self, batch: Any, run: Callable[[Any], Any]) -> None:
        """Takes a batch's masks. `run` runs the model, whose layers must call `match`."""
        masks = self._masks = _read_masks(batch)
        if len({mask.size for mask in masks.values()}) == len(masks):
            return  # Their sizes tell them apart.
        untried = [name for name in masks if name not in self._tried and not masks[name].all()]
        if not untried:
            return
        before = self._take_checksums(batch, run)
        for name in untried:
            after = self._take_checksums(_change_padding(batch, name, masks[name]), run)
            self._owners |= {place: name for place in before if after.get(place) != before[place]}
            self._tried.add(name)

    def _take_checksums(self, batch: Any, run: Callable[[Any], Any]) -> dict[Hashable, int]:
        """Runs the model, and returns a checksum of the tensor at each place."""
        checksums = self._checksums = {}
        for index, output in enumerate(tree.flatten(run(batch))):
            self.match(output, index)
        self._checksums = None
        return checksums

    def match(self, tensor: Any, place: Hashable) -> np.ndarray | None:
        """Returns False for the padded positions of the tensor at `place`, if it has any."""
        if not self._masks or not ops.is_tensor(tensor):
            return None
        if self._checksums is not None:
            self._checksums[place] = zlib.crc32(backend.to_numpy(tensor).tobytes())
        positions = tuple(tensor.shape)
        if "int" not in str(tensor.dtype):  # It has a vector at each position.
            positions = positions[:-1]
        fitting = {
            name: form
            for name, mask in self._masks.items()
            for form in (mask.ravel(), mask)
            if positions[: form.ndim] == form.shape
        }
        mask = next(iter(fitting.values()), None)
        if len(fitting) > 1:
            mask = fitting.get(self._owners.get(place, ""))
        if mask is None or mask.all():
            return None
        return mask


def _read_masks(batch: Any) -> dict[str, np.ndarray]:
    if not isinstance(batch, Mapping):
        return {}
    names = [name for name in batch if str(name).endswith(SUFFIX)]
    return {name: backend.to_numpy(batch[name]).astype(bool) for name in names}


def _change_padding(batch: Mapping[str, Any], name: str, mask: np.ndarray) -> dict[str, Any]:
    """Changes what lies under one mask's padding. An id becomes another that the batch has."""
    changed = dict(batch)
    for key, value in batch.items():
        fits = ops.is_tensor(value) and tuple(value.shape[: mask.ndim]) == mask.shape
        if fits and key.startswith(name.removesuffix(SUFFIX)) and not key.endswith("mask"):
            array = backend.to_numpy(value).copy()
            array[~mask] = np.where(array == array.max(), array.min(), array.max())[~mask]
            changed[key] = ops.cast(array, value.dtype)
    return changed
