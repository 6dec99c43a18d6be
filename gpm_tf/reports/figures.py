"""The accuracy matrix as a picture."""

from __future__ import annotations

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gpm_tf.results import Results


def accuracy_matrix(results: Results, *others: Results) -> Figure:
    """Draws the accuracy on each task after each task as a heat map, averaged with `others`."""
    count, runs = len(results.accuracy_matrix), (results, *others)
    values = np.array([run.to_json()["accuracy_matrix"] for run in runs], float).mean(axis=0)
    side = min(9.0, max(4.5, 1.5 + 0.42 * count))
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(values, cmap="viridis", extent=(0.5, count + 0.5, count + 0.5, 0.5))
    figure.colorbar(image, label=f"{results.split.capitalize()} accuracy (%)", shrink=0.8)
    if count <= 20:
        middle = np.nanmin(values) + 0.55 * (np.nanmax(values) - np.nanmin(values))
        for row, column in np.argwhere(np.isfinite(values)).tolist():
            value = values[row, column]
            color = "black" if value > middle else "white"
            axes.text(
                column + 1, row + 1, f"{value:.1f}", ha="center", va="center", c=color, size=8
            )
    acc, bwt = np.array([(run.acc, run.bwt) for run in runs], float).mean(axis=0)
    title = f"{results.method} on {results.benchmark}: ACC {acc:.2f}"
    title += "" if np.isnan(bwt) else f", BWT {bwt:+.2f}"
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="Task scored", ylabel="After learning task")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(20, integer=True, min_n_ticks=1))
    return figure
