"""What people read of a memory: a weight's basis, the summary and the picture."""

from __future__ import annotations

import dataclasses
import io
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import matplotlib
import numpy as np
import scipy.sparse
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter

from gpm_tf.core.adapters.layers import layer_paths, weighted_layers
from gpm_tf.core.adapters.sites import LowRank
from gpm_tf.core.anchored import stand_ins, tasks
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.memory.check import Check
from gpm_tf.core.memory.live import LiveMemory
from gpm_tf.core.memory.reports import SATURATED, table
from gpm_tf.core.memory.state import BoundLayer, Layers, current
from gpm_tf.core.messages import named
from gpm_tf.core.subspace import MatrixMemory, Moment, Subspace
from gpm_tf.core.subspace.span import HARD_ODDS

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


def sizes(live: LiveMemory) -> tuple[int, int]:
    """Returns the bytes of protection and of statistics. An array that is shared counts once."""
    memories = [bound.memory for bound in current(live.layers)]
    protection = {id(a): a for rows in tasks.rows_of(live.tasks) for a in rows.stored}
    statistics = {id(a): a for task in live.tasks if task.held_out for a in task.held_out.stored}
    for matrix in (matrix for memory in memories for matrix in memory.matrices.values()):
        protection.update((id(array), array) for array in matrix.arrays)
        statistics.update((id(a), a) for a in (matrix.history.arrays if matrix.history else []))
    return sum(a.nbytes for a in protection.values()), sum(a.nbytes for a in statistics.values())


def summary(live: LiveMemory, models: Sequence[keras.Layer]) -> str:
    """Lists every recorded weight, then the weights of `models` that have no record."""
    layers, strength = live.layers, live.anchoring.strength
    rows = [row for bound in current(layers) for row in _weight_rows(bound, strength)]
    paths = {key: path for model in models for key, path in layer_paths(model).items()}
    why = "new since the last update" if live.tasks else "no memory yet"
    for layer in (layer for layer in weighted_layers(*models) if id(layer) not in layers):
        rows += [(f"{paths[id(layer)]}/{key}", "free", why) for key in internals.own_weights(layer)]
    bases, statistics = sizes(live)
    rehearsed = stand_ins.describe(tasks.rows_of(live.tasks))
    last = f"Tasks recorded: {len(live.tasks)}. Bases: {bases:,} bytes. "
    last += f"Statistics: {statistics:,} bytes."
    return "\n".join(filter(None, [table(("Weight", "Treatment", "Why"), rows), rehearsed, last]))


def _weight_rows(bound: BoundLayer, strength: float) -> Iterable[tuple[str, str, str]]:
    weights, sites = internals.own_weights(bound.layer), list(bound.sites())
    for key, (treatment, reason) in bound.treatment().items():
        if treatment == "protected":
            own = [m for site, m in sites if any(v is weights[key] for v in site.variables)]
            treatment, reason = _described(own, strength)
        yield f"{bound.memory.name}/{key}", treatment, reason


def _described(matrices: list[MatrixMemory], strength: float) -> tuple[str, str]:
    first, spaces = matrices[0], [matrix.directions for matrix in matrices]
    rank = sum(int(space.ranks.sum()) for space in spaces)
    dim = sum(len(space.ranks) * space.dim for space in spaces)
    filled = sum(float(space.importances().sum()) for space in spaces) / dim
    notes = [f"the first {first.outputs} outputs"] if first.outputs else []
    notes += [f"anchored at strength {strength:g}"] if first.curvature else []
    if first.directions is not first.subspace:
        treatment = "anchored" if first.is_vector else f"anchored ({rank} of {dim})"
        return treatment, ", ".join(notes).replace("anchored at ", "")
    words = [f"{filled:.0%} full"] + ["saturated"] * (filled >= SATURATED)
    words += ["soft"] * any(space.importance is not None for space in spaces)
    return f"projected ({rank} of {dim})", ", ".join(words + notes)


# Energies below this share of a matrix's total are rounding, and are not drawn.
FLOOR = 1e-9
NAME_LENGTH = 48
NO_STATISTICS = "Needs a memory with\nkeep_statistics=True"


class Picture(Figure):
    """A figure that a notebook shows even if pyplot has not been used."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


@dataclasses.dataclass(frozen=True, eq=False)
class _Row:
    """One matrix. A grouped convolution's counts are sums over its groups.

    Attributes:
        filled: The sum of the importances. Under hard protection it is the rank.
        spectrum: Each direction's share of the inputs' energy, falling, if that is known.
    """

    name: str
    rank: int
    dim: int
    filled: float
    spectrum: np.ndarray | None
    drift: float | None


def draw(layers: Layers, check: Check | None) -> Figure:
    """Draws three panels, in which each matrix keeps one colour, and a fourth for any `check`."""
    rows = _rows(layers)
    if not rows:
        raise ValueError("The memory has no matrix to draw yet. Call `update_memory` first.")
    panels, bars = (4, max(len(rows), len(check))) if check else (3, len(rows))
    figure = Picture(figsize=(4 * panels, max(3.2, 1.2 + 0.2 * bars)), layout="constrained")
    fullness, spectra, drift, *more = figure.subplots(1, panels)
    if check:
        _draw_check(more[0], check)
    colours = matplotlib.colormaps["viridis"](np.linspace(0, 0.85, len(rows)))
    _draw_fullness(fullness, rows, colours)
    _draw_spectra(spectra, rows, colours)
    _draw_drift(drift, rows, colours)
    return figure


def _rows(layers: Layers) -> list[_Row]:
    rows, spectra = [], dict[int, np.ndarray | None]()
    for bound in current(layers):
        for site, matrix in bound.sites():
            if matrix.is_vector:
                continue
            key = id(matrix.history.moment.values if matrix.history else matrix)
            if key not in spectra:  # Matrices with the same inputs share their statistics.
                spectra[key] = _spectrum(matrix)
            space, name = matrix.directions, f"{bound.memory.name}/{site.name}"
            rank, dim = int(space.ranks.sum()), len(space.ranks) * space.dim
            drift = None if site.quantized else matrix.drift(site.matrix())
            rows.append(_Row(name, rank, dim, space.importances().sum(), spectra[key], drift))
    return rows


def _spectrum(matrix: MatrixMemory) -> np.ndarray | None:
    values: np.ndarray
    if matrix.history:
        moment = matrix.history.moment
        values, total = moment.values.astype(np.float64), moment.energy().sum()
        if moment.form != "counts":
            values = np.linalg.eigvalsh(values @ values.mT if moment.form == "rows" else values)
    elif matrix.curvature:
        values, total = matrix.curvature.inputs.values, matrix.curvature.inputs.trace().sum()
    else:
        return None
    return np.sort(values[values > FLOOR * total])[::-1] / total


def _draw_fullness(axes: Axes, rows: list[_Row], colours: np.ndarray) -> None:
    places = np.arange(len(rows))
    axes.barh(places, [row.rank / row.dim for row in rows], color=colours, alpha=0.3)
    axes.barh(places, [row.filled / row.dim for row in rows], color=colours)
    for place, row in enumerate(rows):
        axes.text(1.02, place, f"{row.rank} of {row.dim}", va="center", size=8)
    names = [r.name if len(r.name) <= NAME_LENGTH else "…" + r.name[-NAME_LENGTH:] for r in rows]
    axes.set_yticks(places, names, size=8, parse_math=False)
    axes.set(title="How full", xlabel="Share of the input directions")
    axes.set(xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))


def _draw_spectra(axes: Axes, rows: list[_Row], colours: np.ndarray) -> None:
    axes.set(title="Spectrum of the recorded inputs", xlabel="Direction (dot: the rank)")
    for row, colour in zip(rows, colours, strict=True):
        if row.spectrum is not None and (count := len(row.spectrum)):
            dot = [min(row.rank, count) - 1] if row.rank else []
            axes.loglog(np.arange(count) + 1, row.spectrum, "o-", c=colour, markevery=dot, ms=5)
    if axes.lines:
        axes.set(ylabel="Share of the energy", xlim=(0.9, max(10, axes.get_xlim()[1])))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        _explain(axes)


def _draw_drift(axes: Axes, rows: list[_Row], colours: np.ndarray) -> None:
    axes.set(title="Drift", xlabel="Change of the old responses")
    if all(row.drift is None for row in rows):
        _explain(axes)
        return
    values = np.array([row.drift for row in rows], float)
    widths = np.where(np.isfinite(values), values, 0)
    bars = axes.barh(np.arange(len(rows)), widths, color=colours)
    labels = ["unknown" if np.isnan(value) else f"{value:.2%}" for value in values]
    axes.bar_label(bars, labels, padding=3, size=8)
    axes.set(xlim=(0, max(0.01, 1.25 * widths.max())), ylim=(len(rows) - 0.5, -0.5), yticks=[])
    axes.locator_params(axis="x", nbins=4)
    axes.xaxis.set_major_formatter(PercentFormatter(1))


def _draw_check(axes: Axes, check: Check) -> None:
    values, places = np.array(list(check.values())), np.arange(len(check))
    colours = ["silver" if name in check.doubts else "tab:blue" for name in check]
    bars = axes.barh(places, np.nan_to_num(values, posinf=0), color=colours)
    axes.bar_label(
        bars, ["unknown" if np.isnan(x) else f"{x:.3g}" for x in values], padding=3, size=8
    )
    axes.set_yticks(places, [name[-NAME_LENGTH:] for name in check], size=8, parse_math=False)
    axes.set(title="Check", xlabel="Change of each task's answers (grey: in doubt)")
    axes.set(xlim=(0, 1.2 * axes.get_xlim()[1]), ylim=(len(check) - 0.5, -0.5))


def _explain(axes: Axes) -> None:
    axes.text(0.5, 0.5, NO_STATISTICS, ha="center", va="center", transform=axes.transAxes)
    axes.set(xticks=[], yticks=[], xlabel="")
