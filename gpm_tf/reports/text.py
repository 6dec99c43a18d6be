"""A run's results, for a terminal."""

from __future__ import annotations

from gpm_tf.results import Results

# Of a longer run, this many rows and columns are shown, evenly spaced.
MAX_SHOWN = 20
MAX_CLASSES_SHOWN = 12


def describe(results: Results) -> str:
    """Returns the classes, the accuracy matrix, ACC, BWT and the rank of each layer."""
    count = len(results.accuracy_matrix)
    shown = sorted({round(i * (count - 1) / (MAX_SHOWN - 1)) for i in range(MAX_SHOWN)})
    lines = [
        *_classes(results, shown),
        f"Accuracy (%) on each task's {results.split} set, after each task",
        "after" + "".join(f"{task + 1:>6}" for task in shown),
    ]
    for after in shown:
        row = results.accuracy_matrix[after]
        cells = ["     -" if row[i] is None else f"{row[i]:6.1f}" for i in shown if i <= after]
        lines.append(f"{after + 1:>5}" + "".join(cells))
    undefined = "undefined for one task" if count == 1 else "undefined"
    bwt = undefined if results.bwt is None else f"{results.bwt:+.2f} points"
    identity = "given" if results.task_identity_given else "not given"
    lines += ["", f"ACC {results.acc:.2f}%   BWT {bwt}   (task identity {identity} at test time)"]
    if results.class_incremental:
        average = results.average_incremental_accuracy
        lines.append(
            f"Final accuracy over all classes {results.final_accuracy:.2f}%   Average incremental "
            f"accuracy {'undefined' if average is None else f'{average:.2f}%'}"
        )
    if results.capacity not in (None, 100):
        lines.append(f"Capacity: {results.capacity:.0f}% of the base network's weights")
    if results.ranks[-1]:
        lines.append(
            "Rank per layer: " + ", ".join(f"{n} {k}" for n, k in results.ranks[-1].items())
        )
    return "\n".join(lines)


def _classes(results: Results, shown: list[int]) -> list[str]:
    if not results.class_names:
        return []
    same = all(names == results.class_names[0] for names in results.class_names)
    kind = "New classes" if results.class_incremental else "Classes"
    lines = []
    for task in shown[:1] if same else shown:
        names = results.class_names[task]
        more = f" and {len(names) - MAX_CLASSES_SHOWN} more" if names[MAX_CLASSES_SHOWN:] else ""
        owner = "every task" if same else f"task {task + 1} ({results.task_names[task]})"
        lines.append(f"{kind} of {owner}: {', '.join(names[:MAX_CLASSES_SHOWN]) or 'none'}{more}")
    return [*lines, ""]
