"""What a head has learned, as a plain value, and its stored format."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping

import numpy as np

from gpm_tf.classes.backbone import Imprint
from gpm_tf.classes.solve import Solution
from gpm_tf.classes.sums import Sums

# Raise it when the arrays or the lift change, and go on reading the earlier versions.
FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True, eq=False)
class HeadState:
    """The sums, their solution, and the backbone that they were taken under.

    Attributes:
        lift: The number of input features, the number of random features, and their seed.
    """

    lift: tuple[int, int, int]
    sums: Sums
    solution: Solution
    backbone: Imprint


def encode(state: HeadState) -> dict[str, np.ndarray]:
    """Returns the state as arrays of numbers, which any of Keras' stores can hold."""
    sums, backbone = state.sums, state.backbone
    manifest = {
        "version": FORMAT_VERSION,
        "lift": state.lift,
        "classes": sums.classes.tolist(),
        "class_type": sums.classes.dtype.str,
        "penalty": state.solution.penalty,
        "digests": backbone.digests,
        "copies": list(backbone.values),
    }
    return {
        "manifest": np.frombuffer(json.dumps(manifest).encode(), np.uint8),
        "counts": sums.counts,
        "totals": sums.totals,
        "products": sums.products,
        "centre": state.solution.centre,
        "kernel": state.solution.kernel,
        "bias": state.solution.bias,
        **{f"backbone_{index}": value for index, value in enumerate(backbone.values.values())},
    }


def decode(store: Mapping[str, np.ndarray]) -> HeadState | None:
    """Reads what `encode` wrote. An empty store is that of a head with no classes."""
    names = list(store.keys())
    if not names:
        return None
    if "manifest" not in names:
        raise ValueError("These weights are not an IncrementalHead's. Load them into their model.")
    manifest = json.loads(np.asarray(store["manifest"]).tobytes())
    if manifest["version"] > FORMAT_VERSION:
        raise ValueError(
            f"The head was saved in format {manifest['version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade gpm_tf."
        )
    arrays = {name: np.asarray(store[name]) for name in names}
    classes = np.array(manifest["classes"], manifest["class_type"])
    copies = {key: arrays[f"backbone_{index}"] for index, key in enumerate(manifest["copies"])}
    return HeadState(
        tuple(manifest["lift"]),
        Sums(classes, arrays["counts"], arrays["totals"], arrays["products"]),
        Solution(arrays["centre"], arrays["kernel"], arrays["bias"], manifest["penalty"]),
        Imprint(manifest["digests"], copies),
    )
