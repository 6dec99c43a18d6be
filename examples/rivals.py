"""What the examples share: tasks in turn, by the anchored rule and by each of its rivals."""

from __future__ import annotations

import argparse
import dataclasses
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

import gpm_tf

WAYS = ("fine-tuning", "averaged", "replay 1%", "replay 5%", "gpm", "anchored", "joint")
MORE_WAYS = ("sgp", "pull alone", "anchored, keeping 1%")

# Inputs and their labels.
Pair = tuple[np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Settings:
    """How every way trains, and each way's one dial.

    Attributes:
        strength: The anchored rule's.
        replayed: How many old examples replay mixes in for each new one.
        share: How much of each task's change the averaged weights keep.
        decay: Whether the learning rate falls to 0 in the second half of each task.
        loss_factor: Multiplies the loss, which should change nothing.
    """

    epochs: int
    batch_size: int = 64
    rate: float = 1e-3
    strength: float = 1.0
    replayed: float = 1.0
    share: float = 0.5
    decay: bool = False
    loss_factor: float = 1.0


def joined(pairs: Sequence[Pair]) -> Pair:
    return np.concatenate([x for x, _ in pairs]), np.concatenate([y for _, y in pairs])


def with_replay(
    new: Pair, old: Sequence[Pair], kept: float, replayed: float
) -> tuple[np.ndarray, ...]:
    """Mixes in the first `kept` share of each old task's examples, as often as it takes.

    Also returns sample weights, under which each old task counts as much as the new one.
    """
    x, y = joined([(x[: round(kept * len(x))], y[: round(kept * len(x))]) for x, y in old])
    rows = np.arange(round(replayed * len(new[0]))) % len(x)
    weights = np.repeat([1, len(old) * len(new[0]) / len(rows)], [len(new[0]), len(rows)])
    return *joined([new, (x[rows], y[rows])]), weights / weights.mean()


def fit(
    model: keras.Model, x: np.ndarray, y: np.ndarray, settings: Settings, weights: Any = None
) -> None:
    def rate(epoch: int) -> float:
        return settings.rate * min(1.0, 2 - (2 * epoch + 1) / settings.epochs)

    callbacks = [keras.callbacks.LearningRateScheduler(rate)] if settings.decay else []
    options = {"batch_size": settings.batch_size, "epochs": settings.epochs, "verbose": 0}
    model.fit(x, y, sample_weight=weights, callbacks=callbacks, **options)


def learn(model: keras.Model, loss: Any, tasks: list[Pair], way: str, settings: Settings) -> None:
    """Teaches the tasks in turn. Their examples must be in random order."""
    rule = gpm_tf.AnchoredRule(settings.strength, rehearse=way != "pull alone")
    rules = {name: name for name in ("gpm", "sgp")}
    rules |= dict.fromkeys(("anchored", "pull alone", "anchored, keeping 1%"), rule)
    optimizer = keras.optimizers.Adam(settings.rate)
    optimizer = gpm_tf.GPMOptimizer(optimizer, rule=rules[way]) if way in rules else optimizer
    model.compile(optimizer, loss, loss_weights=settings.loss_factor, steps_per_execution=16)
    for number, (x, y) in enumerate([joined(tasks)] if way == "joint" else tasks):
        before, weights = model.get_weights(), None
        if number and way.startswith("replay"):
            x, y, weights = with_replay(
                (x, y), tasks[:number], int(way[-2]) / 100, settings.replayed
            )
        fit(model, x, y, settings, weights)
        if number and way == "averaged":
            pairs = zip(before, model.get_weights(), strict=True)
            model.set_weights([a + settings.share * (b - a) for a, b in pairs])
        if way in rules and number < len(tasks) - 1:
            keep = len(x) // 100 if way.endswith("1%") else None
            optimizer.update_memory(model, x[:6000], keep=keep, verbose=False)


def add_arguments(parser: argparse.ArgumentParser, settings: Settings) -> None:
    parser.add_argument("--ways", nargs="+", choices=WAYS + MORE_WAYS, default=list(WAYS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--validation", action="store_true", help="score the validation data")
    for name, default in dataclasses.asdict(settings).items():
        parser.add_argument(f"--{name}", type=type(default), default=default)


def compare(
    build: Callable[[], keras.Model],
    loss: Any,
    tasks: list[Pair],
    score: Callable[[keras.Model], dict[str, float]],
    options: argparse.Namespace,
) -> dict[str, dict[str, float]]:
    """Prints and returns each way's scores, as means over the seeds."""
    settings = Settings(**{f.name: getattr(options, f.name) for f in dataclasses.fields(Settings)})
    results = {}
    for way in options.ways:
        began, runs = time.process_time(), []
        for seed in options.seeds:
            keras.utils.set_random_seed(seed)
            with warnings.catch_warnings(action="ignore", category=gpm_tf.ProtectionWarning):
                learn(model := build(), loss, tasks, way, settings)  # GPM warns as it fills up.
            runs.append(score(model))
        results[way] = {name: float(np.mean([run[name] for run in runs])) for name in runs[0]}
        figures = (
            f"{n} {v:.3f} ± {np.std([r[n] for r in runs]):.3f}" for n, v in results[way].items()
        )
        seconds = (time.process_time() - began) / len(runs)
        print(f"{way}: {', '.join(figures)}; {seconds:.0f} CPU s a run", flush=True)
    return results
