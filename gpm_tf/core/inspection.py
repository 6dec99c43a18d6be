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
from gpm_tf.core.memory.reports import SATURATED, format_table
from gpm_tf.core.memory.state import BoundLayer, Layers, reported_layers
from gpm_tf.core.messages import name_variables
from gpm_tf.core.subspace import MatrixMemory, Moment, Subspace
from gpm_tf.core.subspace.span import HARD_ODDS

# An embedding's basis with more entries than this is returned in a sparse form.
DENSE_MAX_ENTRIES = 2**22
# Energies below this share of a matrix's total are rounding errors, and are not drawn.
MIN_ENERGY_SHARE = 1e-9
# The picture shows at most this many characters of a name, from its end.
NAME_LENGTH = 48


def subspace_of(layers: Layers, kernel: keras.Variable) -> Subspace:
    """Returns the protected directions of a kernel, a bias or one of LoRA's factors."""
    if not hasattr(kernel, "assign"):
        raise TypeError(
            "Pass a weight, such as `layer.kernel` or, under LoRA, "
            f"`layer.lora_kernel_a`. Received: {type(kernel).__name__}"
        )
    key = backend.key(kernel)
    for bound in layers.values():
        for site, matrix in bound.sites():
            keys = list(map(backend.key, site.variables))
            if key in keys[: len(site.parts)]:
                return matrix.directions
            if site.lora and key in keys:
                inputs = matrix.directions.restrict(slice(site.kernel.dim))
                if key == backend.key(site.lora.down.variable):
                    return inputs
                return _map_through_down_factor(site.lora, inputs)
    advice = "`summary()` shows its treatment" if layers else "call `update_memory` first"
    raise ValueError(f"'{name_variables([kernel])}' has no basis: {advice}.")


def columns(subspace: Subspace) -> Any:
    """Returns the basis as a tensor `[d, k]`, or `[groups, d, k]` for a grouped kernel."""
    if subspace.lookup and subspace.dim * subspace.ranks[0] > DENSE_MAX_ENTRIES:
        (rows,) = np.nonzero(subspace.basis[0])
        entries = subspace.basis[0, rows], (rows, np.arange(len(rows)))
        return backend.sparse(scipy.sparse.coo_array(entries, (subspace.dim, len(rows))))
    basis = subspace.columns()
    if len(basis) == 1:
        basis = basis[0]
    return backend.to_tensor(np.array(basis))


def _map_through_down_factor(lora: LowRank, inputs: Subspace) -> Subspace:
    """Returns the directions of B's rows that the protected `inputs` reach through A."""
    empty = Subspace.empty(1, lora.rank, False, inputs.basis.dtype.name)
    down = backend.to_numpy(lora.down.to_matrix(backend.read(lora.down.variable))).astype(float)
    reached = down * inputs.basis[:, :, None] if inputs.lookup else inputs.basis.mT @ down
    reached = reached.reshape(1, -1, lora.rank)
    if not np.any(lora.up) or HARD_ODDS * np.square(reached).sum() < np.square(down).sum():
        return empty
    return empty.grown(Moment("gram", reached.mT @ reached), 1.0)


def sizes(live: LiveMemory) -> tuple[int, int]:
    """Returns the bytes of protection and of statistics. An array that is shared counts once."""
    protection = [array for rows in tasks.rows_of(live.tasks) for array in rows.stored]
    statistics: list[np.ndarray] = []
    for task in live.tasks:
        if task.held_out:
            statistics.extend(task.held_out.stored)
    for bound in reported_layers(live.layers):
        for matrix in bound.memory.matrices.values():
            protection.extend(matrix.arrays)
            if matrix.history:
                statistics.extend(matrix.history.arrays)
    return _count_bytes(protection), _count_bytes(statistics)


def _count_bytes(arrays: list[np.ndarray]) -> int:
    bytes_by_id = {id(array): array.nbytes for array in arrays}
    return sum(bytes_by_id.values())


def summary(live: LiveMemory, models: Sequence[keras.Layer]) -> str:
    """Lists every recorded weight, then the weights of `models` that have no record."""
    strength = live.anchoring.strength
    rows = [
        row for bound in reported_layers(live.layers) for row in _describe_weights(bound, strength)
    ]
    paths = {key: path for model in models for key, path in layer_paths(model).items()}
    reason = "new since the last update" if live.tasks else "no memory yet"
    for layer in weighted_layers(*models):
        if id(layer) not in live.layers:
            for key in internals.own_weights(layer):
                rows.append((f"{paths[id(layer)]}/{key}", "free", reason))
    basis_bytes, statistics_bytes = sizes(live)
    sections = [
        format_table(("Weight", "Treatment", "Why"), rows),
        stand_ins.describe(tasks.rows_of(live.tasks)),
        f"Tasks recorded: {len(live.tasks)}. Bases: {basis_bytes:,} bytes. "
        f"Statistics: {statistics_bytes:,} bytes.",
    ]
    return "\n".join(filter(None, sections))


def _describe_weights(bound: BoundLayer, strength: float) -> Iterable[tuple[str, str, str]]:
    """Yields a row of the summary for each weight of a layer."""
    weights = internals.own_weights(bound.layer)
    sites = list(bound.sites())
    for key, (treatment, reason) in bound.treatment().items():
        if treatment == "protected":
            matrices = [
                matrix
                for site, matrix in sites
                if any(variable is weights[key] for variable in site.variables)
            ]
            treatment, reason = _describe_protection(matrices, strength)
        yield f"{bound.memory.name}/{key}", treatment, reason


def _describe_protection(matrices: list[MatrixMemory], strength: float) -> tuple[str, str]:
    """Returns the treatment of a weight that is made of `matrices`, and remarks on it."""
    first = matrices[0]
    subspaces = [matrix.directions for matrix in matrices]
    rank = sum(int(subspace.ranks.sum()) for subspace in subspaces)
    dim = sum(len(subspace.ranks) * subspace.dim for subspace in subspaces)
    remarks = []
    if first.directions is first.subspace:
        treatment = f"projected ({rank} of {dim})"
        strength_label = "anchored at strength"
        fullness = sum(float(subspace.importances().sum()) for subspace in subspaces) / dim
        remarks.append(f"{fullness:.0%} full")
        if fullness >= SATURATED:
            remarks.append("saturated")
        if any(subspace.importance is not None for subspace in subspaces):
            remarks.append("soft")
    else:
        treatment = "anchored" if first.is_vector else f"anchored ({rank} of {dim})"
        strength_label = "strength"
    if first.outputs:
        remarks.append(f"the first {first.outputs} outputs")
    if first.curvature:
        remarks.append(f"{strength_label} {strength:g}")
    return treatment, ", ".join(remarks)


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
        spectrum: Each direction's share of the inputs' energy, largest first, if that is known.
    """

    name: str
    rank: int
    dim: int
    filled: float
    spectrum: np.ndarray | None
    drift: float | None


def draw(layers: Layers, check: Check | None) -> Figure:
    """Draws three panels, in which each matrix keeps one colour, and a fourth for any `check`."""
    rows = _collect_rows(layers)
    if not rows:
        raise ValueError("The memory has no matrix to draw yet. Call `update_memory` first.")
    panel_count = 3
    bar_count = len(rows)
    if check:
        panel_count += 1
        bar_count = max(bar_count, len(check))
    height = max(3.2, 1.2 + 0.2 * bar_count)
    figure = Picture(figsize=(4 * panel_count, height), layout="constrained")
    panels = figure.subplots(1, panel_count)
    if check:
        _draw_check(panels[3], check)
    colours = matplotlib.colormaps["viridis"](np.linspace(0, 0.85, len(rows)))
    _draw_fullness(panels[0], rows, colours)
    _draw_spectra(panels[1], rows, colours)
    _draw_drift(panels[2], rows, colours)
    return figure


def _collect_rows(layers: Layers) -> list[_Row]:
    rows = []
    spectra: dict[int, np.ndarray | None] = {}
    for bound in reported_layers(layers):
        for site, matrix in bound.sites():
            if matrix.is_vector:
                continue
            key = id(matrix)
            if matrix.history:  # Matrices with the same inputs share their statistics.
                key = id(matrix.history.moment.values)
            if key not in spectra:
                spectra[key] = _compute_spectrum(matrix)
            subspace = matrix.directions
            drift = None if site.quantized else matrix.drift(site.matrix())
            row = _Row(
                name=f"{bound.memory.name}/{site.name}",
                rank=int(subspace.ranks.sum()),
                dim=len(subspace.ranks) * subspace.dim,
                filled=subspace.importances().sum(),
                spectrum=spectra[key],
                drift=drift,
            )
            rows.append(row)
    return rows


def _compute_spectrum(matrix: MatrixMemory) -> np.ndarray | None:
    """Returns the eigenvalues of the inputs' second moment, as shares of their sum."""
    values: np.ndarray
    if matrix.history:
        moment = matrix.history.moment
        values = moment.values.astype(np.float64)
        total = moment.energy().sum()
        if moment.form == "rows":
            values = values @ values.mT
        if moment.form != "counts":  # Counts are the diagonal of a diagonal matrix.
            values = np.linalg.eigvalsh(values)
    elif matrix.curvature:
        values = matrix.curvature.inputs.values
        total = matrix.curvature.inputs.trace().sum()
    else:
        return None
    return np.sort(values[values > MIN_ENERGY_SHARE * total])[::-1] / total


def _shorten(name: str) -> str:
    if len(name) <= NAME_LENGTH:
        return name
    return "…" + name[-NAME_LENGTH:]


def _format_value(value: float, number_format: str) -> str:
    if np.isnan(value):
        return "unknown"
    return format(value, number_format)


def _draw_fullness(axes: Axes, rows: list[_Row], colours: np.ndarray) -> None:
    positions = np.arange(len(rows))
    axes.barh(positions, [row.rank / row.dim for row in rows], color=colours, alpha=0.3)
    axes.barh(positions, [row.filled / row.dim for row in rows], color=colours)
    for position, row in enumerate(rows):
        axes.text(1.02, position, f"{row.rank} of {row.dim}", va="center", size=8)
    names = [_shorten(row.name) for row in rows]
    axes.set_yticks(positions, names, size=8, parse_math=False)
    axes.set(title="How full", xlabel="Share of the input directions")
    axes.set(xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))


def _draw_spectra(axes: Axes, rows: list[_Row], colours: np.ndarray) -> None:
    axes.set(title="Spectrum of the recorded inputs", xlabel="Direction (dot: the rank)")
    for row, colour in zip(rows, colours, strict=True):
        if row.spectrum is None or not len(row.spectrum):
            continue
        count = len(row.spectrum)
        dot = [min(row.rank, count) - 1] if row.rank else []
        axes.loglog(np.arange(count) + 1, row.spectrum, "o-", c=colour, markevery=dot, ms=5)
    if axes.lines:
        axes.set(ylabel="Share of the energy", xlim=(0.9, max(10, axes.get_xlim()[1])))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        _explain_empty_panel(axes)


def _draw_drift(axes: Axes, rows: list[_Row], colours: np.ndarray) -> None:
    axes.set(title="Drift", xlabel="Change of the old responses")
    if all(row.drift is None for row in rows):
        _explain_empty_panel(axes)
        return
    values = np.array([row.drift for row in rows], float)
    widths = np.where(np.isfinite(values), values, 0)
    bars = axes.barh(np.arange(len(rows)), widths, color=colours)
    axes.bar_label(bars, [_format_value(value, ".2%") for value in values], padding=3, size=8)
    axes.set(xlim=(0, max(0.01, 1.25 * widths.max())), ylim=(len(rows) - 0.5, -0.5), yticks=[])
    axes.locator_params(axis="x", nbins=4)
    axes.xaxis.set_major_formatter(PercentFormatter(1))


def _draw_check(axes: Axes, check: Check) -> None:
    values = np.array(list(check.values()))
    positions = np.arange(len(check))
    colours = ["silver" if name in check.doubts else "tab:blue" for name in check]
    bars = axes.barh(positions, np.nan_to_num(values, posinf=0), color=colours)
    axes.bar_label(bars, [_format_value(value, ".3g") for value in values], padding=3, size=8)
    axes.set_yticks(positions, [name[-NAME_LENGTH:] for name in check], size=8, parse_math=False)
    axes.set(title="Check", xlabel="Change of each task's answers (grey: in doubt)")
    axes.set(xlim=(0, 1.2 * axes.get_xlim()[1]), ylim=(len(check) - 0.5, -0.5))


def _explain_empty_panel(axes: Axes) -> None:
    text = "Needs a memory with\nkeep_statistics=True"
    axes.text(0.5, 0.5, text, ha="center", va="center", transform=axes.transAxes)
    axes.set(xticks=[], yticks=[], xlabel="")
