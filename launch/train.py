"""Trains on a sequence of tasks.

  python -m launch.train --gin_file=gin_configs/quickstart.gin

Running the same command again resumes.
"""

from __future__ import annotations

import pathlib
from collections.abc import Sequence

from absl import app, flags

from launch import console, tuning

_FILES = flags.DEFINE_multi_string(
    "gin_file", [], "A benchmark's gin file, then any that amend it."
)
_PARAMS = flags.DEFINE_multi_string("gin_param", [], "A binding, such as Trainer.batch_size=32.")
_DATA = flags.DEFINE_string("data_dir", None, "Where to look for data before TFDS is tried.")
_OUTPUT = flags.DEFINE_string("output_dir", None, "By default a folder in runs/.")
_SEED = flags.DEFINE_integer("seed", None, "Decides tasks, weights and order. By default 0.", 0)
_TASKS = flags.DEFINE_integer("tasks", None, "How many tasks to run.", 1)
_EPOCHS = flags.DEFINE_integer("epochs", None, "The most epochs a task.", 1)
_STRATEGY = flags.DEFINE_enum(
    "strategy",
    "auto",
    ["auto", "cpu", "one_device", "mirrored", "multi_worker"],
    "auto joins the cluster in TF_CONFIG, or else takes every visible GPU, or else the CPU.",
)
_CPU_REPLICAS = flags.DEFINE_integer("cpu_replicas", 1, "Mirrors over parts of the CPU.", 1)
_DEBUG = flags.DEFINE_boolean("debug", False, "Shows TensorFlow's logs, and tracebacks.")


def main(argv: Sequence[str]) -> None:
    with console.plain_errors(_DEBUG.value):
        if len(argv) > 1:
            raise ValueError(f"Unexpected argument '{argv[1]}'. Use flags, as in --gin_file=FILE.")
        if not _FILES.value and not _PARAMS.value:
            raise ValueError("Pass a config, such as --gin_file=gin_configs/quickstart.gin.")
        tuning.tune_process()
        console.import_tensorflow(_DEBUG.value)
        _train()


def _train() -> None:
    import gin

    from gpm_tf import runner
    from gpm_tf.reports import text
    from gpm_tf.runner.folder import atomic
    from launch import experiment

    overrides = {
        "Experiment.data_dir": _DATA.value,
        "Experiment.seed": _SEED.value,
        "Experiment.tasks": _TASKS.value,
        "Trainer.epochs": _EPOCHS.value,
    }
    experiment.configure(_FILES.value, _PARAMS.value, overrides)
    strategy, devices = runner.choose_strategy(_STRATEGY.value, _CPU_REPLICAS.value)
    parts = experiment.build()
    folder = pathlib.Path(_OUTPUT.value).expanduser() if _OUTPUT.value else parts.default_folder()
    print(f"{parts.method.name} on {parts.benchmark.name}, using {devices}", flush=True)
    is_chief = False

    def on_start(path: pathlib.Path) -> None:
        nonlocal is_chief
        is_chief = True
        resuming = any(path.glob("checkpoints/task-*"))
        print(f"{'Resuming in' if resuming else 'Writing to'} {path}", flush=True)
        with atomic(path / "config.gin") as file:
            file.write(gin.config_str().encode())

    results = runner.run(**vars(parts), output_dir=folder, strategy=strategy, on_start=on_start)
    if is_chief:
        from gpm_tf.reports import figures

        with atomic(folder / "accuracy_matrix.png") as file:
            figures.accuracy_matrix(results).savefig(file, format="png", dpi=120)
        print(f"\n{text.describe(results)}")


if __name__ == "__main__":
    app.run(main)
