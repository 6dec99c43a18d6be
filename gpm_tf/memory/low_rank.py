"""Lets a fresh LoRA adapter learn on a protected layer.

While B is zero, A has no effect on the output, so it can be replaced by its part outside the
memory. Then x A is zero for protected x, and B is free. Protecting B on x A instead would fill
its few inputs at once, and hold it at zero for good.
"""

from __future__ import annotations

import numpy as np

from gpm_tf.adapters.base import Unprojectable, sites_of
from gpm_tf.adapters.lora import DOWN, UP
from gpm_tf.memory.records import Entry, SiteState
from gpm_tf.subspace import Projector, Subspace


def make_room(entry: Entry, only_new: bool) -> Entry:
    """Returns the entry with room for its LoRA factors, if it has fresh ones. Rewrites A.

    Args:
        entry: Any entry.
        only_new: Whether to leave alone factors that the entry already covers.
    """
    states = entry.record.states
    if not getattr(entry.layer, "lora_enabled", False) or (only_new and DOWN in states):
        return entry
    try:
        base, down, up = sites_of(entry.layer)[:3]
    except (Unprojectable, ValueError):
        return entry
    if base.name not in states or entry.record.frozen or up.matrix().any():
        return entry
    if any(key.startswith("lora_") for key in entry.record.free):
        return entry
    subspace = states[base.name].subspace.restricted(slice(0, down.dim))
    free_part = Projector(subspace.root(), np.asarray).columns(down.matrix())
    down.kernel.variable.assign(down.kernel.from_matrix(free_part))
    nothing = Subspace.empty(1, up.dim, False, subspace.basis.dtype.name)
    return entry.with_states({DOWN: SiteState(subspace), UP: SiteState(nothing)})
