"""What a head has learned, as a plain value, and its stored format."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Mapping

import numpy as np

from gpm_tf.classes import copies, priors
from gpm_tf.classes.backbone import Imprint
from gpm_tf.classes.lift import Lift
from gpm_tf.classes.solve import Solution, solve
from gpm_tf.classes.sums import Sums, add_products, packed

# Raise it when the arrays or the lift change, and go on reading the earlier versions. Version 2
# added the waves, the sketches, several labels an example, and `_shortened` products. Version 3
# added the sketches' counts, a state without sums, and a novelty score that can be exported.
FORMAT_VERSION = 3
# With more columns than this, the products are stored in 3 bytes each and not in 8.
EXACT_COLUMNS = 2560
_UNIT = 2**23 - 1


@dataclasses.dataclass(frozen=True, eq=False)
class HeadState:
    """The sums, their solution, and the backbone that they were taken under.

    Attributes:
        columns: The names of the inputs, if they came in a DataFrame.
        corrected: Whether some of the sums are estimates, carried over from an earlier backbone.
    """

    lift: Lift
    sums: Sums
    solution: Solution
    backbone: Imprint
    priors: priors.Priors
    columns: tuple[str, ...] | None = None
    corrected: bool = False

    def published(self) -> HeadState:
        """Returns what predicting takes, without the sums or any earlier weights."""
        backbone = dataclasses.replace(self.backbone, values={})
        return dataclasses.replace(self, sums=self.sums.counts_only(), backbone=backbone)

    def whole(self) -> HeadState:
        """Returns this state, or refuses if it is a `published` one."""
        if not self.sums.columns:
            raise ValueError(
                "This IncrementalHead came from a preset, which leaves out the sums over its "
                "examples. It predicts, but needs those to learn on, to be corrected or merged, "
                "and for `novelty`. Load the .keras or .weights.h5 file of the model that learned."
            )
        return self

    def with_sums(self, sums: Sums, penalty: float | None) -> HeadState | None:
        """Returns the state solved anew from other sums, or `None` if these have no class."""
        if not len(sums.classes):
            return None
        return dataclasses.replace(self, sums=sums, solution=solve(sums, self.lift, penalty))


def encode(state: HeadState) -> dict[str, np.ndarray]:
    """Returns the state as arrays of numbers, which any of Keras' stores can hold."""
    sums, backbone, solution = state.sums, state.backbone, state.solution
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
        "priors": priors.stored(state.priors),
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
        **({"products": sums.products} if sums.columns <= EXACT_COLUMNS else _shortened(sums)),
        "centre": solution.centre,
        "kernel": solution.kernel,
        "bias": solution.bias,
        "gain": solution.gain,
        "overlap": solution.overlap,
        **{f"backbone_{index}": value for index, value in enumerate(backbone.values.values())},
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
    if manifest["version"] < 3:  # Format 2 has zeros for a class that it took over from format 1.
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
        sums = dataclasses.replace(sums, products=_lengthened(sums, arrays))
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
        priors.restored(manifest.get("priors", "auto")),
        tuple(manifest.get("columns") or ()) or None,
        manifest.get("corrected", False),
    )


def _shortened(sums: Sums) -> dict[str, np.ndarray]:
    """Returns the products as correlations within classes, to seven decimals.

    The means are taken out first, or their size would use up the digits.
    """
    upper = add_products(sums.upper(), _weighted_means(sums), -1.0)
    lengths = np.sqrt(np.maximum(upper.diagonal(), 0) + 1e-12 * np.abs(sums.squares()) + 1e-100)
    whole = np.empty(len(sums.products), "<u4")
    for column, part in _columns(sums):
        ratios = upper[: column + 1, column] / lengths[: column + 1] / lengths[column]
        whole[part] = np.rint(np.clip(ratios, -1, 1) * _UNIT) + _UNIT
    return {"lengths": lengths, "correlations": whole.view(np.uint8).reshape(-1, 4)[:, :3].copy()}


def _lengthened(sums: Sums, arrays: dict[str, np.ndarray]) -> np.ndarray:
    """Undoes `_shortened`, for sums that lack only their products."""
    whole, lengths = np.pad(arrays["correlations"], [(0, 0), (0, 1)]).view("<u4"), arrays["lengths"]
    upper = np.zeros((sums.columns, sums.columns), order="F")
    for column, part in _columns(sums):
        ratios = whole[part, 0] / _UNIT - 1
        upper[: column + 1, column] = ratios * lengths[: column + 1] * lengths[column]
    return packed(add_products(upper, _weighted_means(sums)))


def _weighted_means(sums: Sums) -> np.ndarray:
    sizes, means = sums.groups()
    return means * np.sqrt(sizes)[:, None]


def _columns(sums: Sums) -> Iterator[tuple[int, slice]]:
    """Yields each column, with its place in a packed triangle."""
    for n in range(sums.columns):
        yield n, slice(n * (n + 1) // 2, (n + 1) * (n + 2) // 2)
