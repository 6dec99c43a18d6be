"""The protected directions of one weight."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import scipy.sparse

from gpm_tf.adapters.sites import LowRank
from gpm_tf.backend import backend
from gpm_tf.memory.records import Layers
from gpm_tf.messages import named
from gpm_tf.subspace import Moment, Subspace
from gpm_tf.subspace.span import HARD_ODDS

# An embedding's basis with more entries than this is returned in a sparse form.
DENSE_MAX_ENTRIES = 2**22


def subspace_of(layers: Layers, kernel: keras.Variable) -> Subspace:
    if not hasattr(kernel, "assign"):
        raise TypeError(
            "Pass a weight, such as `layer.kernel` or, under LoRA, "
            f"`layer.lora_kernel_a`. Received: {type(kernel).__name__}"
        )
    key = backend.key(kernel)
    for site, matrix in (pair for bound in layers.values() for pair in bound.sites()):
        keys = list(map(backend.key, site.variables))
        if key in keys[: len(site.parts)]:
            return matrix.directions
        if site.lora and key in keys:
            inputs = matrix.directions.restricted(slice(site.kernel.dim))
            return inputs if key == keys[-2] else _reached_through(site.lora, inputs)
    why = "`summary()` shows its treatment" if layers else "call `update_memory` first"
    raise ValueError(f"'{named([kernel])}' has no basis: {why}.")


def columns(subspace: Subspace) -> Any:
    if subspace.lookup and subspace.dim * subspace.ranks[0] > DENSE_MAX_ENTRIES:
        (rows,) = np.nonzero(subspace.basis[0])
        entries = subspace.basis[0, rows], (rows, np.arange(len(rows)))
        return backend.sparse(scipy.sparse.coo_array(entries, (subspace.dim, len(rows))))
    found = subspace.columns()
    return backend.to_tensor(np.array(found[0] if len(found) == 1 else found))


def _reached_through(lora: LowRank, inputs: Subspace) -> Subspace:
    """Returns the directions of B's rows that the protected `inputs` reach through A."""
    empty = Subspace.empty(1, lora.rank, False, inputs.basis.dtype.name)
    down = backend.to_numpy(lora.down.to_matrix(backend.read(lora.down.variable))).astype(float)
    inside = down * inputs.basis[:, :, None] if inputs.lookup else inputs.basis.mT @ down
    inside = inside.reshape(1, -1, lora.rank)
    if not np.any(lora.up) or HARD_ODDS * np.square(inside).sum() < np.square(down).sum():
        return empty
    return empty.grown(Moment("gram", inside.mT @ inside), 1.0)
