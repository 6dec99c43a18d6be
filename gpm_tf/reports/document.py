"""A whole report: a Markdown page, a CSV table per benchmark, and the figures."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator, Sequence

from matplotlib.figure import Figure

from gpm_tf.reports import comparisons, figures, groups, tables
from gpm_tf.results import Results

PAGE = "report.md"
_KEY = (
    "Figures are means over seeds, ± their standard deviation. Published figures are those of "
    "Saha, Garg and Roy (2021): they compare with ours only where the budget and the data are the "
    "paper's."
)


def files(runs: Sequence[Results]) -> dict[str, bytes]:
    """Returns the report's files by name."""
    found: dict[str, bytes] = {}

    def add(title: str, suffix: str, content: bytes) -> str:
        stem = re.sub(r"[^a-z0-9]+", "_", title.lower()).strip("_")[:100]
        while stem + suffix in found:
            stem += "_"
        found[stem + suffix] = content
        return stem + suffix

    page = ["# Results\n", f"{_KEY}\n"]
    for benchmark, members in groups.by_benchmark(runs).items():
        add(benchmark, ".csv", tables.as_csv(members).encode("utf-8-sig"))
        page += [f"## {tables.escaped(benchmark)}\n", tables.as_markdown(members)]
        for title, figure in _figures(members):
            if figure is not None:
                image = io.BytesIO()
                figure.savefig(image, format="png", dpi=110)
                name = add(f"{benchmark} {title}", ".png", image.getvalue())
                page.append(f"![{tables.escaped(title)}]({name})\n")
    found[PAGE] = "\n".join(page).encode()
    return found


def _figures(members: list[groups.Group]) -> Iterator[tuple[str, Figure | None]]:
    yield "average", comparisons.average(members)
    yield "first task", comparisons.first_task(members)
    yield "memory", comparisons.memory(members)
    yield "thresholds", comparisons.thresholds(members)
    for group in members:
        yield f"matrix {group.label}", figures.accuracy_matrix(*group.runs)
        yield f"ranks {group.label}", comparisons.ranks(group)
