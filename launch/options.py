"""The flags that training and sweeps share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from absl import flags

FILES = flags.DEFINE_multi_string("gin_file", [], "A benchmark's gin file, then any that amend it.")
PARAMS = flags.DEFINE_multi_string("gin_param", [], "A binding, such as Trainer.batch_size=32.")
DATA = flags.DEFINE_string("data_dir", None, "Where to look for data before it is downloaded.")
OUTPUT = flags.DEFINE_string("output_dir", None, "By default a folder in runs/.")
TASKS = flags.DEFINE_integer("tasks", None, "How many tasks to run.", 1)
EPOCHS = flags.DEFINE_integer("epochs", None, "The most epochs a task.", 1)
STRATEGY = flags.DEFINE_string(
    "strategy",
    "auto",
    "auto, cpu, one_device, mirrored or multi_worker. auto joins the cluster in TF_CONFIG, or else "
    "takes every visible GPU, or else the CPU.",
)
CPU_REPLICAS = flags.DEFINE_integer("cpu_replicas", 1, "Mirrors over parts of the CPU.", 1)
DETERMINISTIC = flags.DEFINE_boolean(
    "deterministic", False, "Makes a GPU give the same result each time, at some cost in speed."
)
DEBUG = flags.DEFINE_boolean("debug", False, "Shows TensorFlow's logs, and tracebacks.")


def check(argv: Sequence[str]) -> None:
    """Finds the mistakes that need no TensorFlow to be found."""
    if len(argv) > 1:
        raise ValueError(f"Unexpected argument '{argv[1]}'. Use flags, as in --gin_file=FILE.")
    if not FILES.value and not PARAMS.value:
        raise ValueError("Pass a config, such as --gin_file=gin_configs/quickstart.gin.")


def overrides(seed: int | None) -> dict[str, Any]:
    """Returns the bindings that flags stand for."""
    return {
        "Experiment.data_dir": DATA.value,
        "Experiment.seed": seed,
        "Experiment.tasks": TASKS.value,
        "Trainer.epochs": EPOCHS.value,
    }


def repeated() -> list[str]:
    """Returns the flags with one value each, as another process would take them."""
    holders: list[Any] = [DATA, TASKS, EPOCHS, STRATEGY, CPU_REPLICAS, DETERMINISTIC, DEBUG]
    return [f"--{holder.name}={holder.value}" for holder in holders if holder.present]
