"""What a head has learned, as a plain value; its stored format; and its arrays on the device."""

from __future__ import annotations

import base64
import dataclasses
import io
import json
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from gpm_tf.core.backend import backend
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.classes import copies, priors
from gpm_tf.core.classes.backbone import Imprint
from gpm_tf.core.classes.lift import Lift
from gpm_tf.core.classes.solve import Solution, solve
from gpm_tf.core.classes.sums import Sums, add_products, packed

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


class Holder(backend.Checkpointed):  # type: ignore[name-defined]
    """Keeps all this out of Keras' sight, so that none of it is taken for a weight or a layer.

    The kernel has no fixed shape, so a function that was traced earlier sees new classes.

    Attributes:
        priors: The state's, or those for the first state.
        clone: Whether the head was made from the config of one that had classes, and has none.
        model: The model that the head last learned in, or was loaded with.
        calls: While the head is watched, the input and the output of each call.
        is_checked: Whether the backbone needs no check: it has just had one, or is being trained.
        saved_within: The model that is being saved, if any.
        given: The arrays that `indices` has returned, by their id.
        gave_any: Whether `indices` has been called at all.
    """

    def __init__(self, chosen: priors.Priors) -> None:
        self.state: HeadState | None = None
        self.lift, self.priors, self.clone, self.is_checked = Lift(0, 0, 0), chosen, False, False
        self.model: weakref.ref[keras.Layer] | None = None
        self.calls: list[tuple[Tensor, Tensor]] | None = None
        self.saved_within: keras.Layer | None = None
        self.given: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
        self.gave_any = False

    def build(self, lift: Lift) -> None:
        if self.lift.features:
            check_alike(self.lift, lift)
            return
        self.lift = lift
        self.matrices = backend.Growing(lift.matrices(), fixed=True)
        self.centre = backend.Growing(np.zeros(lift.columns, np.float32), fixed=True)
        self.kernel = backend.Growing(np.zeros((lift.columns, 0), np.float32))
        self.bias = backend.Growing(np.zeros(0, np.float32))

    def install(self, state: HeadState | None) -> None:
        """Makes `state` the head's. Whatever can fail comes before the first change."""
        if state is not None:
            found, missing = state.solution, (0, state.lift.columns - len(state.solution.centre))
            kernel, bias = priors.applied(state.priors, state.sums, found)
            kernel = np.pad(kernel, [missing, (0, 0)]).astype(np.float32)
            self.build(state.lift)
            self.centre.assign(np.pad(found.centre, missing).astype(np.float32))
            self.kernel.assign(kernel / np.float32(found.temperature))
            self.bias.assign((bias / found.temperature).astype(np.float32))
            self.priors = state.priors
        elif self.lift.features:
            self.kernel.assign(np.zeros((self.lift.columns, 0), np.float32))
            self.bias.assign(np.zeros(0, np.float32))
        self.state, self.clone = state, False

    def serialize(self) -> str:
        """Called by `tf.train.Checkpoint`."""
        arrays: dict[str, Any] = {} if self.state is None else encode(self.state)
        np.savez(buffer := io.BytesIO(), **arrays)
        return base64.b64encode(buffer.getbuffer()).decode()

    def deserialize(self, string_value: str) -> None:
        """Called by `tf.train.Checkpoint`."""
        self.install(decode(np.load(io.BytesIO(base64.b64decode(string_value)))))


def check_alike(ours: Lift, theirs: Lift) -> None:
    """Refuses sums that were taken over other random features."""
    for name, a, b in zip(("number of inputs", "`width`", "`seed`"), ours, theirs, strict=True):
        if a != b:
            raise ValueError(
                f"The two heads differ in their {name}: {a} here, and {b} in the other. Make both "
                "with the same arguments, on the same backbone."
            )
