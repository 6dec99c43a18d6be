"""Masks that a batch brings as inputs of their own, as KerasHub's `padding_mask` is."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
from keras import ops, tree

from gpm_tf.backend import backend

SUFFIX = "padding_mask"


class NamedMasks:
    """Tells which mask, if any, belongs to a tensor within the model.

    A mask fits a tensor that has a token or a vector at each of its positions, flattened or not.
    An encoder's and a decoder's may both fit. Then the tensor belongs to the one whose padded
    inputs change it, which one more pass for each mask finds out.
    """

    def __init__(self) -> None:
        self._masks: dict[str, np.ndarray] = {}
        self._owners: dict[Hashable, str] = {}
        self._tried: set[str] = set()
        self._sums: dict[Hashable, int] | None = None

    def take(self, batch: Any, run: Callable[[Any], Any]) -> None:
        """Turns to a batch. `run` runs the model, whose layers must call `fitting`."""
        names = [n for n in batch if str(n).endswith(SUFFIX)] if isinstance(batch, Mapping) else []
        masks = self._masks = {name: backend.to_numpy(batch[name]).astype(bool) for name in names}
        if len({mask.size for mask in masks.values()}) == len(masks):
            return
        untried = [name for name in names if name not in self._tried and not masks[name].all()]
        before = self._checksums(batch, run) if untried else {}
        for name in untried:
            after = self._checksums(_repadded(batch, name, masks[name]), run)
            self._owners |= {place: name for place in before if after.get(place) != before[place]}
            self._tried.add(name)

    def _checksums(self, batch: Any, run: Callable[[Any], Any]) -> dict[Hashable, int]:
        sums = self._sums = {}
        for index, output in enumerate(tree.flatten(run(batch))):
            self.fitting(output, index)
        self._sums = None
        return sums

    def fitting(self, tensor: Any, place: Hashable) -> np.ndarray | None:
        """Returns False for the padded positions of the tensor at `place` in a pass."""
        if not self._masks or not ops.is_tensor(tensor):
            return None
        if self._sums is not None:
            self._sums[place] = zlib.crc32(backend.to_numpy(tensor).tobytes())
        shape = tuple(tensor.shape if "int" in str(tensor.dtype) else tensor.shape[:-1])
        fits = {
            name: form
            for name, mask in self._masks.items()
            for form in (mask.ravel(), mask)
            if shape[: form.ndim] == form.shape
        }
        mask = (
            fits.get(self._owners.get(place, ""))
            if len(fits) > 1
            else next(iter(fits.values()), None)
        )
        return None if mask is None or mask.all() else mask


def _repadded(batch: Mapping[str, Any], name: str, mask: np.ndarray) -> dict[str, Any]:
    """Changes what lies under one mask's padding. Whole numbers become others that are there."""
    changed = dict(batch)
    for key, value in batch.items():
        alike = ops.is_tensor(value) and tuple(value.shape[: mask.ndim]) == mask.shape
        if alike and key.startswith(name.removesuffix(SUFFIX)) and not key.endswith("mask"):
            array = backend.to_numpy(value).copy()
            array[~mask] = np.where(array == array.max(), array.min(), array.max())[~mask]
            changed[key] = ops.cast(array, value.dtype)
    return changed
