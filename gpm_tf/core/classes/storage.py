"""The stored format of a head's state: arrays of numbers, and a JSON manifest among them."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Mapping

import numpy as np

from gpm_tf.core.classes import copies
from gpm_tf.core.classes.backbone import Imprint
from gpm_tf.core.classes.lift import Lift
from gpm_tf.core.classes.priors import decode_priors, encode_priors
from gpm_tf.core.classes.solve import Solution
from gpm_tf.core.classes.state import HeadState
from gpm_tf.core.classes.sums import Sums, add_products, count_packed_entries, pack_triangle

# Raise it when the arrays or the lift change, and go on reading the earlier versions. Version 2
# added the waves, the sketches, several labels an example, and quantised products. Version 3 added
# the sketches' counts, a state without sums, and a novelty score that can be exported.
FORMAT_VERSION = 3
# With more columns than this, the products are quantised to 3 bytes each, where they would take 8.
EXACT_COLUMNS = 2560
# A correlation of 1 is this many steps of the quantisation, so that -1 to 1 fits in 24 bits.
_UNIT = 2**23 - 1


def encode(state: HeadState) -> dict[str, np.ndarray]:
    """Returns the state as arrays of numbers, which any of Keras' stores can hold."""
    sums = state.sums
    backbone = state.backbone
    solution = state.solution
    manifest = {
        "version": FORMAT_VERSION,
        "lift": state.lift,
        "classes": sums.classes.tolist(),
        "class_type": sums.classes.dtype.str,
        "examples": sums.examples,
        "penalty": solution.penalty,
        "temperature": solution.temperature,
        "threshold": solution.threshold,
        "older_novelty": solution.older_novelty,
        "priors": encode_priors(state.priors),
        "columns": state.columns,
        "corrected": state.corrected,
        "digests": backbone.digests,
        "copies": list(backbone.values),
        "tables": backbone.tables,
    }
    arrays = {
        "manifest": np.frombuffer(json.dumps(manifest).encode(), np.uint8),
        "counts": sums.counts,
        "totals": sums.totals,
        "sketches": sums.sketches.astype(np.float32),
        "overall": sums.overall,
        "together": sums.together,
        **_encode_products(sums),
        "centre": solution.centre,
        "kernel": solution.kernel,
        "bias": solution.bias,
        "gain": solution.gain,
        "overlap": solution.overlap,
        **{f"backbone_{index}": copy for index, copy in enumerate(backbone.values.values())},
    }
    return {name: array for name, array in arrays.items() if array is not None}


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
    counts = arrays["counts"]
    sketches = arrays.get("sketches", np.zeros((len(counts), 0))).astype(np.float64)
    if manifest["version"] < 3:
        # What an older format lacks is marked as unknown. Format 2 has zeros for a class that it
        # took over from format 1.
        sketches[~sketches.any(axis=1)] = np.nan
        missing = (0, 0), (0, copies.SIZE - sketches.shape[1])
        sketches = np.pad(sketches, missing, constant_values=np.nan)
    sums = Sums(
        np.array(manifest["classes"], manifest["class_type"]),
        counts,
        arrays["totals"],
        sketches,
        arrays.get("products", np.zeros(0)),
        manifest.get("examples", int(counts.sum())),
        arrays.get("overall"),
        arrays.get("together"),
    )
    if "products" not in arrays:
        sums = dataclasses.replace(sums, products=_dequantise_products(sums, arrays))
    solution = Solution(
        arrays["centre"],
        arrays["kernel"],
        arrays["bias"],
        arrays.get("gain", np.ones(len(counts))),
        arrays.get("overlap", np.zeros(len(counts))),
        manifest["penalty"],
        manifest.get("temperature", 1.0),
        manifest.get("threshold"),
        manifest.get("older_novelty", manifest.get("threshold") is not None),
    )
    values = {key: arrays[f"backbone_{index}"] for index, key in enumerate(manifest["copies"])}
    return HeadState(
        Lift(*manifest["lift"]),
        sums,
        solution,
        Imprint(manifest["digests"], values, tuple(manifest.get("tables", ()))),
        decode_priors(manifest.get("priors", "auto")),
        tuple(manifest.get("columns") or ()) or None,
        manifest.get("corrected", False),
    )


def _encode_products(sums: Sums) -> dict[str, np.ndarray]:
    """Returns the products as they are, or a wide head's as correlations within classes.

    The correlations have seven decimals. The means are taken out first, or their size would use up
    the digits.
    """
    if sums.columns <= EXACT_COLUMNS:
        return {"products": sums.products}
    upper = add_products(sums.unpack_products(), sums.weigh_group_means(), -1.0)
    lengths = np.sqrt(np.maximum(upper.diagonal(), 0) + 1e-12 * np.abs(sums.get_squares()) + 1e-100)
    quantised = np.empty(len(sums.products), "<u4")
    for column, entries in _iterate_columns(sums):
        correlations = upper[: column + 1, column] / lengths[: column + 1] / lengths[column]
        quantised[entries] = np.rint(np.clip(correlations, -1, 1) * _UNIT) + _UNIT
    low_bytes = quantised.view(np.uint8).reshape(-1, 4)[:, :3].copy()
    return {"lengths": lengths, "correlations": low_bytes}


def _dequantise_products(sums: Sums, arrays: dict[str, np.ndarray]) -> np.ndarray:
    """Undoes `_encode_products` of a wide head, for sums that lack only their products."""
    quantised = np.pad(arrays["correlations"], [(0, 0), (0, 1)]).view("<u4")
    lengths = arrays["lengths"]
    upper = np.zeros((sums.columns, sums.columns), order="F")
    for column, entries in _iterate_columns(sums):
        correlations = quantised[entries, 0] / _UNIT - 1
        upper[: column + 1, column] = correlations * lengths[: column + 1] * lengths[column]
    return pack_triangle(add_products(upper, sums.weigh_group_means()))


def _iterate_columns(sums: Sums) -> Iterator[tuple[int, slice]]:
    """Yields each column, with the entries that it has in a packed triangle."""
    for column in range(sums.columns):
        yield column, slice(count_packed_entries(column), count_packed_entries(column + 1))
