"""Figures that compare a benchmark's groups of runs. Each is `None` if nothing can be drawn."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gpm_tf.reports.groups import Group
from gpm_tf.reports.tables import stored_share

_THRESHOLD = "method.threshold"


def plain(text: str) -> str:
    """Keeps a name from being read as a formula, or from running off the figure."""
    return textwrap.fill(text, 48).replace("$", r"\$")


def _style(number: int) -> dict[str, Any]:
    return {"color": f"C{number % 10}", "marker": "osD^"[number // 10 % 4], "markersize": 4}


def _over_tasks(figure: Figure, axes: Any, ylabel: str) -> Figure:
    axes.set(xlabel="After learning task", ylabel=ylabel)
    axes.xaxis.set_major_locator(MaxNLocator(10, integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False, fontsize=9)
    return figure


def first_task(groups: Sequence[Group]) -> Figure:
    """Draws the accuracy on the first task as further tasks are learned."""
    return _accuracy(groups, "The first task", lambda row: row[0])


def average(groups: Sequence[Group]) -> Figure:
    """Draws the mean accuracy on all tasks that have been learned so far."""
    return _accuracy(groups, "The mean over all learned tasks", np.mean)


def _accuracy(groups: Sequence[Group], title: str, of_row: Callable[[np.ndarray], Any]) -> Figure:
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    for number, group in enumerate(groups):
        matrices = [run.accuracy_matrix for run in group.runs]
        scores = np.array([[of_row(np.array(row, float)) for row in one] for one in matrices])
        tasks, mean = np.arange(scores.shape[1]) + 1, scores.mean(axis=0)
        (line,) = axes.plot(tasks, mean, label=plain(group.label), **_style(number))
        if len(scores) > 1:
            spread = scores.std(axis=0, ddof=1)
            axes.fill_between(tasks, mean - spread, mean + spread, fc=line.get_color(), alpha=0.2)
    axes.set_title(plain(f"{title} of {groups[0].first.benchmark}"))
    return _over_tasks(figure, axes, f"{groups[0].first.split.capitalize()} accuracy (%)")


def ranks(group: Group) -> Figure | None:
    """Draws the rank of each layer's memory after each task."""
    if not group.first.ranks[-1]:
        return None
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    for number, name in enumerate(group.first.ranks[-1]):
        counts = np.mean([[row.get(name, 0) for row in run.ranks] for run in group.runs], axis=0)
        axes.plot(np.arange(len(counts)) + 1, counts, label=plain(name), **_style(number))
    axes.set_ylim(bottom=0)
    axes.set_title(plain(f"{group.label} on {group.first.benchmark}"))
    return _over_tasks(figure, axes, "Protected directions")


def memory(groups: Sequence[Group]) -> Figure | None:
    """Draws what each method stores beyond the network, relative to GPM's ceiling."""
    bars = sorted(((group.mean(stored_share) or 0) / 100, group.label) for group in groups)
    if bars[-1][0] <= 0:
        return None
    figure = Figure(figsize=(7, 1.4 + 0.34 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colors = ["C1" if label.partition(" ")[0] == "gpm" else "C0" for _, label in bars]
    drawn = axes.barh(range(len(bars)), [share for share, _ in bars], color=colors)
    axes.bar_label(drawn, fmt="%.2f", padding=3)
    axes.set_yticks(range(len(bars)), [plain(label) for _, label in bars])
    axes.axvline(1, color="black", linestyle=":", linewidth=1)
    axes.margins(x=0.12)
    axes.set_xlabel("Numbers stored beyond the network, as a multiple of GPM's ceiling")
    axes.set_title(plain(f"Memory on {groups[0].first.benchmark}"))
    return figure


def _threshold_series(groups: Sequence[Group]) -> list[Group]:
    """Returns the largest set of groups that differ in the threshold alone, in its order."""
    series: dict[str, list[Group]] = {}
    for group in groups:
        if _THRESHOLD in group.settings:
            series.setdefault(repr({**group.settings, _THRESHOLD: None}), []).append(group)
    largest = max(series.values(), key=len, default=[])
    return sorted(largest, key=lambda group: float(np.mean(group.settings[_THRESHOLD])))


def thresholds(groups: Sequence[Group]) -> Figure | None:
    """Draws ACC and BWT against the threshold, and each layer's interference if it was recorded."""
    series = _threshold_series(groups)
    if len(series) < 2:
        return None
    layers = list(series[0].first.analyses.get("interference", ()))
    columns = max(2, min(len(layers), 3 if len(layers) < 7 else 5))
    rows = math.ceil(len(layers) / columns)
    figure = Figure(figsize=(3.2 * columns, 2.9 * (rows + 1)), layout="constrained")
    grid = figure.add_gridspec(rows + 1, 2 * columns)
    names = [plain(str(group.settings[_THRESHOLD])) for group in series]
    colors = matplotlib.colormaps["viridis"](np.linspace(0, 0.9, len(series)))
    for number, layer in enumerate(layers):
        row, column = divmod(number, columns)
        axes = figure.add_subplot(grid[row, 2 * column : 2 * column + 2])
        for group, name, color in zip(series, names, colors, strict=True):
            found = group.first.analyses["interference"][layer]
            edges = np.linspace(-found["limit"], found["limit"], len(found["shares"]) + 1)
            density = np.array(found["shares"]) / np.diff(edges)
            axes.plot((edges[1:] + edges[:-1]) / 2, density, color=color, label=name)
        axes.set(title=plain(layer), xlabel="ΔWᵀx on the first task", yscale="log")
        if not column:
            axes.set_ylabel("Density")
        if not number:
            axes.legend(title="Threshold", fontsize=8, title_fontsize=8, frameon=False)
    measures = {"ACC (%)": lambda run: run.acc, "BWT (points)": lambda run: run.bwt}
    for side, (label, value_of) in enumerate(measures.items()):
        axes = figure.add_subplot(grid[rows, side * columns : (side + 1) * columns])
        means = np.array([group.mean(value_of) for group in series], float)
        spreads = np.array([group.deviation(value_of) for group in series], float)
        axes.errorbar(names, means, np.nan_to_num(spreads), marker="o")
        axes.set(xlabel="Threshold", ylabel=label)
        axes.grid(alpha=0.3)
    figure.suptitle(plain(f"Controlling forgetting on {series[0].first.benchmark}"))
    return figure
