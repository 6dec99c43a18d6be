"""Low-rank adaptation: x A B is two matrices, A on x and B on x A."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpm_tf.adapters import internals
from gpm_tf.adapters.base import Part, Site

DOWN, UP = "lora_a", "lora_b"


def with_lora(
    layer: Any, name: str, layout: Callable[[Any], Part], bias: Any = None, lookup: bool = False
) -> list[Site]:
    """Returns the site of the weight `name`, then those of its two factors if LoRA is on."""
    kernel = layout(internals.base_weight(layer, name))
    sites = [Site(name, kernel, bias, lookup, effective=lambda: getattr(layer, name))]
    if getattr(layer, "lora_enabled", False):
        sites.append(Site(DOWN, layout(getattr(layer, f"lora_{name}_a")), lookup=lookup))
        sites.append(Site(UP, getattr(layer, f"lora_{name}_b")))
    return sites


def rows_with_lora(sites: list[Site], rows: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the rows of each site of `with_lora`, given those of the first."""
    yield sites[0].name, rows
    if len(sites) > 1 and sites[1].name == DOWN:
        yield DOWN, rows
        down = sites[1].matrix()
        hidden = down[0, rows.astype(np.int64)] if sites[1].lookup else rows @ down
        yield UP, hidden.reshape(-1, sites[2].dim)
