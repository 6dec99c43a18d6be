"""The results in Saha, Garg and Roy (ICLR 2021), and the budgets that they were reached with."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class Column:
    """One benchmark at one budget.

    Attributes:
        epochs: The most epochs a task.
        acc: By method.
        capacity: Likewise.
        method_epochs: For methods whose figure comes from another budget.
    """

    benchmark: str
    architecture: str
    tasks: int
    epochs: int
    acc: dict[str, float]
    capacity: dict[str, float] = dataclasses.field(default_factory=dict)
    method_epochs: dict[str, int] = dataclasses.field(default_factory=dict)


def _by_method(names: str, *values: float) -> dict[str, float]:
    return dict(zip(names.split(), values, strict=True))


_PERMUTED = "ogd owm gem agem er_res ewc gpm multitask"
_IMAGES = "agem er_res ewc hat gpm multitask"
_GROWING = "stl pgn den rcl apd gpm"
# fmt: off
COLUMNS = (
    Column("pmnist", "MLP", 10, 5,
           _by_method(_PERMUTED, 82.56, 90.71, 83.38, 83.56, 87.24, 89.97, 93.91, 96.70)),
    Column("pmnist", "MLP", 10, 1,
           _by_method(_PERMUTED, 85.18, 90.55, 88.65, 87.80, 90.63, 88.27, 91.74, 95.21)),
    Column("cifar100", "AlexNet", 10, 200,
           _by_method(f"owm {_IMAGES}", 50.94, 63.98, 71.73, 68.80, 72.06, 72.48, 79.58)),
    Column("miniimagenet", "ResNet18", 20, 10,
           _by_method(_IMAGES, 57.24, 58.94, 52.01, 59.78, 60.41, 69.46)),
    Column("five_datasets", "ResNet18", 5, 100,
           _by_method(_IMAGES, 84.04, 88.31, 88.64, 91.32, 91.22, 91.54)),
    Column("cifar100_superclass", "LeNet", 20, 50,
           _by_method(_GROWING, 61.00, 50.76, 51.10, 51.99, 56.81, 57.72),
           _by_method(_GROWING, 2000, 271, 191, 184, 130, 100),
           dict.fromkeys(_GROWING.split()[:-1], 20)),
)
# fmt: on


def column_for(benchmark: str, epochs: int | None) -> Column | None:
    """Returns the benchmark's column with that many epochs, or else its main one."""
    columns = [column for column in COLUMNS if column.benchmark == benchmark]
    return min(columns, key=lambda column: column.epochs != epochs, default=None)
