"""The memory as a picture: how full each matrix is, the spectrum of its inputs, and its drift."""

from __future__ import annotations

import dataclasses
import io

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter

from gpm_tf.memory.records import Layers, current
from gpm_tf.subspace import MatrixMemory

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


def draw(layers: Layers) -> Figure:
    """Draws three panels, in which each matrix keeps one colour."""
    rows = _rows(layers)
    if not rows:
        raise ValueError("The memory has no matrix to draw yet. Call `update_memory` first.")
    figure = Picture(figsize=(12, max(3.2, 1.2 + 0.2 * len(rows))), layout="constrained")
    fullness, spectra, drift = figure.subplots(1, 3)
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


def _explain(axes: Axes) -> None:
    axes.text(0.5, 0.5, NO_STATISTICS, ha="center", va="center", transform=axes.transAxes)
    axes.set(xticks=[], yticks=[], xlabel="")
