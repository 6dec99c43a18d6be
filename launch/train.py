"""Trains on a sequence of tasks.

  python -m launch.train --gin_file=gin_configs/quickstart.gin

Running the same command again resumes.
"""

from __future__ import annotations

import pathlib
from collections.abc import Sequence

from absl import app, flags

from launch import console, options, tuning

_SEED = flags.DEFINE_integer(
    "seed", None, "Decides tasks, weights and order. By default the config's, or else 0.", 0
)
flags.adopt_module_key_flags(options)


def main(argv: Sequence[str]) -> None:
    with console.plain_errors(options.DEBUG.value):
        options.check(argv)
        tuning.tune_process()
        console.import_tensorflow(options.DEBUG.value)
        _train()


def _train() -> None:
    import gin
    import tensorflow as tf

    from gpm_tf import benchmarks, runner, training
    from gpm_tf.core.files import atomic
    from gpm_tf.reports import text
    from launch import experiment

    experiment.configure(options.FILES.value, options.PARAMS.value, options.overrides(_SEED.value))
    strategy, devices = runner.choose_strategy(options.STRATEGY.value, options.CPU_REPLICAS.value)
    if strategy is None and not training.on_gpu():
        tuning.tune_for_one_cpu_device()
    if options.DETERMINISTIC.value:
        tf.config.experimental.enable_op_determinism()
    parts = experiment.build()
    if options.DETERMINISTIC.value:  # XLA lacks deterministic forms of some GPU operations.
        parts.architecture.supports_xla = False
    output = options.OUTPUT.value
    folder = benchmarks.local_path("--output_dir", output) if output else parts.default_folder()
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
