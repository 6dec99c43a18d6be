"""Times our steps and memory update beside a plain PyTorch GPM, in one run.

    pip install ".[perf]"
    python -m perf.steps [mlp] [alexnet] [lenet] [resnet18]

With KERAS_BACKEND set to jax or torch, it times protected steps beside plain ones in `fit`.
The contestants take turns, round after round, and each figure is the median over rounds.
"""

from __future__ import annotations

import os
import sys
import warnings
from typing import Any

from launch import console, tuning
from perf.timing import RANKS, ROUNDS, Timer, enough, fit_timer, race, timer

CONFIGS = {
    "mlp": "pmnist",
    "alexnet": "cifar100",
    "lenet": "cifar100_superclass",
    "resnet18": "five_datasets",
}
# The steps of a round: the longest wait for an anchored pull, so that each round has one.
STEPS = 24
# The anchored rule's recording is timed on a task of this many examples.
TASK_EXAMPLES = 3000


def measure(network: str) -> dict[str, float]:
    import keras
    import numpy as np

    from gpm_tf import GPMOptimizer
    from gpm_tf.benchmarks import ArrayExamples, Task
    from gpm_tf.methods import Anchored
    from gpm_tf.training import Cluster
    from gpm_tf.training.loop import Loop
    from launch import experiment
    from perf.torch_baseline import Baseline

    experiment.configure([f"gin_configs/{CONFIGS[network]}.gin"], [], {})
    parts = experiment.build()
    gpm: Any = parts.method
    specs, size, xla = (
        parts.benchmark.specs(),
        parts.trainer.batch_size,
        parts.architecture.prefers_xla,
    )
    steps = 2048 if network == "mlp" else STEPS
    rng = np.random.default_rng(0)
    x = rng.normal(size=(max(steps * size, TASK_EXAMPLES), *specs[0].input_shape)).astype("float32")
    y = rng.integers(0, specs[0].classes, len(x))
    examples, order = ArrayExamples(x, y), np.arange(steps * size)
    task = Task(specs[1], examples, examples)

    gpm.build(parts.architecture, specs, 0)
    kept = [w for norm in gpm.network.norms for w in (norm.moving_mean, norm.moving_variance)]
    GPMOptimizer("sgd", gpm.memory).update_memory(
        gpm.protected(0),
        x[:1024],
        1.0,
        exclude=kept,
        max_rank=RANKS[network],
        first_examples=enough(network),
    )
    step = gpm.step(task)

    anchored = Anchored(recorded=TASK_EXAMPLES // 3)
    anchored.build(parts.architecture, specs, 0)
    first = Task(specs[0], examples, examples)
    recording = timer(lambda: anchored.consolidate(first, parts.trainer))()
    pulled = anchored.step(task)

    def loop(optimizer: Any, step: Any = step) -> Timer:
        optimizer.build(step.trainable_variables)
        optimizer.finalize_variable_values(step.trainable_variables)  # As after a first epoch.
        compiled = Loop(step, optimizer, Cluster(), specs[0].input_shape, xla)
        return timer(lambda: compiled.epoch(examples, order, size, lambda share: None), steps)

    def fit(optimizer: Any) -> Timer:
        model = keras.Model(step.model.input, step.model.output)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(optimizer, loss, steps_per_execution=256 if network == "mlp" else 1)
        return fit_timer(model, x[order], y[order], size)

    def sgd() -> Any:
        return keras.optimizers.SGD(1e-4)

    baseline = Baseline(network, list(gpm.ranks().values()))
    few = min(steps // 4, 256)
    times = race(
        {
            "plain": loop(sgd()),
            "protected": loop(step.wrap(sgd())),
            "anchored": loop(pulled.wrap(sgd()), pulled),
            "fit plain": fit(sgd()),
            "fit protected": fit(step.wrap(sgd())),
            "torch protected": timer(lambda: [baseline.protected_step() for _ in range(few)], few),
        },
        ROUNDS,
    )
    times["recording / epoch"] = recording / (times["plain"] * TASK_EXAMPLES / size)
    state = gpm.get_state()

    def update() -> float:
        gpm.set_state(state)
        return timer(lambda: gpm.consolidate(task, parts.trainer))()

    return times | race({"update": update, "torch update": timer(baseline.update_memory)}, ROUNDS)


def main(networks: list[str]) -> None:
    if unknown := set(networks) - set(RANKS):
        sys.exit(f"Unknown network {sorted(unknown)}. Choose from {list(RANKS)}.")
    tuning.tune_process()
    warnings.simplefilter("ignore")
    if os.environ.get("KERAS_BACKEND", "tensorflow") != "tensorflow":
        from perf import backends

        backends.main(networks or list(RANKS))
        return
    tuning.tune_for_one_cpu_device()
    console.import_tensorflow(verbose=False)
    print(
        "| Network | Plain step | Protected step | Protected / plain | The same in `fit` "
        "| Baseline step / ours | Baseline step / ours in `fit` | Update | Baseline update / ours "
        "| Anchored step / plain | Anchored recording / epoch |"
    )
    print("|---" * 11 + "|")
    for network in networks or RANKS:
        t = measure(network)
        print(
            f"| {network} | {1e3 * t['plain']:.3g} ms | {1e3 * t['protected']:.3g} ms "
            f"| {t['protected'] / t['plain']:.2f} | {t['fit protected'] / t['fit plain']:.2f} "
            f"| {t['torch protected'] / t['protected']:.2f} "
            f"| {t['torch protected'] / t['fit protected']:.2f} "
            f"| {t['update']:.2f} s | {t['torch update'] / t['update']:.2f} "
            f"| {t['anchored'] / t['plain']:.2f} | {t['recording / epoch']:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])
