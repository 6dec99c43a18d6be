"""The measurements behind `python -m launch.check`. Each runs on TensorFlow's default device."""

from __future__ import annotations

import tempfile
import time

import keras
import numpy as np

import gpm_tf
from gpm_tf import benchmarks, runner, training
from launch import experiment

RANK = 5
# Whether the layer is a convolution, the inner optimizer, and whether XLA compiles the step.
LEAK_CASES = (
    (False, "SGD", False),
    (False, "SGD", True),
    (False, "Adam", True),
    (True, "SGD", False),
    (True, "Adam", True),
)


def protection(convolution: bool, optimizer: str, xla: bool) -> tuple[int, float]:
    """Records inputs of rank `RANK` at one layer, and trains it on other inputs.

    Returns:
        The rank that the memory found, and the leak: the share of the weights' change, by norm,
        that lies in the span of the recorded inputs.
    """
    random, width = np.random.default_rng(0), 256
    span = np.linalg.qr(random.normal(size=(width, RANK))).Q
    old = (random.normal(size=(256, RANK)) @ span.T).astype(np.float32)
    new, targets = random.normal(size=(2, 256, width)).astype(np.float32)
    shape = (4, 4, 16) if convolution else (width,)
    layer = (
        keras.layers.Conv2D(width, 4, use_bias=False)  # Its one patch is the whole input.
        if convolution
        else keras.layers.Dense(width, use_bias=False)
    )
    model = keras.Sequential([keras.Input(shape), layer, keras.layers.Flatten()])
    inner = getattr(keras.optimizers, optimizer)(1.0 if optimizer == "SGD" else 0.01)
    protected = gpm_tf.GPMOptimizer(inner)
    model.compile(optimizer=protected, loss="mse", jit_compile=xla)
    protected.update_memory(model, old.reshape(-1, *shape), threshold=1.0)
    before = layer.kernel.numpy().astype(np.float64)
    model.fit(new.reshape(-1, *shape), targets, batch_size=16, verbose=0)
    change = (layer.kernel.numpy() - before).reshape(width, width)
    (rank,) = protected.memory.ranks().values()
    return rank, float(np.linalg.norm(span.T @ change) / np.linalg.norm(change))


def quickstart() -> tuple[float, float]:
    """Runs `quickstart.gin` to its export, and returns ACC and BWT."""
    experiment.configure(["gin_configs/quickstart.gin"], [], {})
    with tempfile.TemporaryDirectory() as folder:
        results = runner.run(**vars(experiment.build()), output_dir=folder, progress=False)
    assert results.acc is not None and results.bwt is not None
    return results.acc, results.bwt


def step_seconds(steps: int) -> list[float]:
    """Times a step of `miniimagenet.gin` on random images, in its first task and in its second."""
    experiment.configure(["gin_configs/miniimagenet.gin"], [], {"Trainer.epochs": 2})
    parts, random = experiment.build(), np.random.default_rng(0)
    specs, count = parts.benchmark.specs(), steps * parts.trainer.batch_size
    parts.method.build(parts.architecture, specs, 0)
    seconds = []
    for spec in specs[:2]:
        x = random.standard_normal((count, *spec.input_shape), np.float32)
        y = random.integers(spec.classes, size=count)
        nothing = benchmarks.ArrayExamples(x[:0], y[:0])
        task, clock = benchmarks.Task(spec, benchmarks.ArrayExamples(x, y), nothing), _EpochClock()
        xla = parts.architecture.gains_from_xla(training.on_gpu())
        trainer = parts.trainer.for_task(training.Cluster(), 0, clock, xla)
        parts.method.learn(task, parts.benchmark.load, trainer)
        seconds.append((clock.ends[1] - clock.ends[0]) / steps)  # The first epoch compiles.
        if spec.index == 0:
            parts.method.consolidate(task, trainer)
    return seconds


class _EpochClock(training.Journal):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def epoch(self, loss: float, validation: training.Score, rate: float) -> None:
        self.ends.append(time.perf_counter())
