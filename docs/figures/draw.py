"""Draws the figures of how-it-works.md and memory.md: `python docs/figures/draw.py`."""

from __future__ import annotations

import contextlib
import pathlib
import re
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

OLD, NEW, KEPT, GREY = "#1f6fb2", "#d9730d", "#18864b", "#777777"
ALONG, ACROSS = np.array([0.94, 0.342]), np.array([-0.342, 0.94])
ORIGIN = np.zeros(2)
HERE = pathlib.Path(__file__).resolve().parent


def arrow(axes: Axes, start: Any, end: Any, colour: str) -> None:
    shape = {"arrowstyle": "-|>", "color": colour, "lw": 2, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", end, start, arrowprops=shape)


def label(axes: Axes, x: float, y: float, text: str, colour: str) -> None:
    axes.text(x, y, text, color=colour, ha="center", va="center")


def inputs(axes: Axes) -> None:
    points = np.random.default_rng(0).normal(size=(150, 2)) * [1.1, 0.13] @ [ALONG, ACROSS]
    axes.scatter(*points.T, s=8, color=OLD, alpha=0.3)
    arrow(axes, ORIGIN, 2.4 * ALONG, OLD)
    arrow(axes, ORIGIN, 1.8 * ACROSS, GREY)
    label(axes, 2.1, 1.25, "basis", OLD)
    label(axes, -0.7, 2.0, "free direction", GREY)
    label(axes, 0.2, -0.9, "the old task's inputs", OLD)
    axes.set_title("Record where the inputs lie")


def projection(axes: Axes) -> None:
    step, kept = 2.2 * ALONG + 1.6 * ACROSS, 1.6 * ACROSS
    axes.axline(ORIGIN, ALONG, color=OLD, alpha=0.5)
    axes.plot(*np.transpose([step, kept]), ":", color=GREY)
    arrow(axes, ORIGIN, step, NEW)
    arrow(axes, ORIGIN, kept, KEPT)
    label(axes, 1.4, 2.55, "the new task's step", NEW)
    label(axes, -1.5, 0.9, "the step\nthat is taken", KEPT)
    label(axes, 2.1, 0.35, "basis", OLD)
    axes.set_title("The paper's rule: project each step")


def pull(axes: Axes) -> None:
    anchor, wanted = np.array([0.0, -0.2]), np.array([1.5, 2.0])
    curvature = 5 * np.outer(ALONG, ALONG) + 0.2 * np.outer(ACROSS, ACROSS)
    rest = anchor + np.linalg.solve(np.eye(2) + curvature, wanted - anchor)
    grid = np.stack(np.meshgrid(*[np.linspace(-3, 3, 200)] * 2), axis=-1)
    old = np.einsum("...i,ij,...j", grid - anchor, curvature, grid - anchor)
    axes.contour(*grid.transpose(2, 0, 1), old, [0.15, 0.6, 1.4], colors=OLD, alpha=0.35)
    arrow(axes, anchor, wanted, NEW)
    arrow(axes, wanted, rest, KEPT)
    axes.scatter(*np.transpose([anchor, rest]), color=[OLD, KEPT], zorder=3)
    label(axes, -1.25, -0.45, "the old\nweights", OLD)
    label(axes, 1.55, 2.4, "the new task's step", NEW)
    label(axes, 0.55, 1.85, "the pull", KEPT)
    label(axes, 1.95, -0.6, "lines of equal\nold loss", OLD)
    axes.set_title("The anchored rule: pull back")


if __name__ == "__main__":
    figure = Figure(figsize=(10.5, 3.1), layout="constrained")
    for panel, axes in zip((inputs, projection, pull), figure.subplots(1, 3), strict=True):
        panel(axes)
        axes.set(xlim=(-2.8, 3), ylim=(-1.5, 2.9), xticks=[], yticks=[], aspect="equal")
    figure.savefig(HERE / "how_it_works.png", dpi=110, bbox_inches="tight")

    page = (HERE.parent / "memory.md").read_text("utf-8")
    with contextlib.chdir(HERE):  # The page's own code saves its picture.
        exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), {})
