"""The ways to learn a job: the anchored rule, and its rivals."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

import gpm_tf
from perf.jobs import Data, Job, Pair, Settings
from perf.jobs.base import joined

RULE = "anchored"
RIVALS = "fine-tuning", "replay", "frozen", "joint"
# These run only when they are named. Like the rule, they take the job's own settings.
EXTRAS = "gpm", "merged", "incremental", "loose", "unprotected"
# The rule's strength in the ways by which the check is judged. The last leaves no protection.
STRENGTHS = {RULE: 1.0, "loose": 0.01, "unprotected": 1e-9}
REPLAYED_SHARE = 0.05
# The ridge of a frozen regression, as a share of its features' mean energy.
RIDGE = 1e-4

# Gives a learner's outputs for some inputs.
Predict = Callable[[np.ndarray], np.ndarray]


@dataclasses.dataclass
class Learner:
    """One run of one way. `releases` yields what predicts after each task."""

    job: Job
    data: Data
    way: str
    settings: Settings
    model: Any = None

    def releases(self) -> Iterator[Predict]:
        self.model = self.job.network(self.data)
        self.job.compile(self.model, self._optimizer())
        if self.way == "frozen":
            return self._frozen()
        if self.way == "merged":
            return self._merged()
        if self.way == "incremental":
            return self._incremental()
        return self._joint() if self.way == "joint" else self._in_turn()

    def _optimizer(self) -> keras.optimizers.Optimizer:
        adam = keras.optimizers.Adam(self.settings.rate)
        if self.way in RIVALS:
            return adam
        rule = dataclasses.replace(self.job.rule(), strength=STRENGTHS.get(self.way, 1.0))
        return gpm_tf.GPMOptimizer(adam, rule="gpm" if self.way == "gpm" else rule)

    def _predict(self, x: np.ndarray) -> np.ndarray:
        return self.job.predict(self.model, x)

    def _learn(self, task: Pair, shares: np.ndarray | None = None, epochs: int = 0) -> None:
        weights = self.job.weights(task[1])
        if shares is not None:
            weights = shares if weights is None else shares * weights
        self.model = self.job.grown(self.model, task)
        settings = Settings(self.settings.rate, epochs or self.settings.epochs)
        self.job.fit(self.model, task, weights, settings)

    def _hold_backbone(self) -> None:
        if (backbone := self.job.backbone(self.model)) is not None:
            self.model.optimizer.update_memory(backbone, include="trainable", verbose=False)

    def _in_turn(self) -> Iterator[Predict]:
        tasks = self.data.train
        if self.way in STRENGTHS:
            self._hold_backbone()
        for number, task in enumerate(tasks):
            if number and self.way == "replay":
                self._learn(*with_replay(task, tasks[:number], self.job.replayed))
            elif number >= self.job.known_tasks:
                self._learn(task)
            if self.way not in RIVALS and number < len(tasks) - 1:
                self.job.record(self.model, task, self.data.validation[number])
            yield self._predict

    def _joint(self) -> Iterator[Predict]:
        """A job that scores every release trains on with all data so far, for fewer epochs."""
        tasks = self.data.train
        if not self.job.scores_each_release:
            self._learn(joined(tasks))
        for number in range(len(tasks)):
            if self.job.scores_each_release:
                epochs = math.ceil(self.settings.epochs / 5) if number else 0
                self._learn(joined(tasks[: number + 1]), epochs=epochs)
            yield self._predict

    def _frozen(self) -> Iterator[Predict]:
        """The head is exact: it equals one that is fitted to all tasks' features at once."""
        tasks = self.data.train
        if self.job.known_tasks:  # A language model has no head to fit, and stays as it is.
            yield from [self._predict] * len(tasks)
            return
        if self.settings.epochs:
            self._learn(tasks[0])
        body = keras.Model(self.model.inputs, self.model.layers[-1].input)
        if isinstance(inputs := self.job.inputs(tasks[0][0]), dict):
            body = keras.Model({name: self.model.input[name] for name in inputs}, body.output)
        head = _ClassHead(self.job) if self.job.is_classifier else _RidgeHead()
        for x, y in tasks:
            head.learn(self.job.predict(body, x), y)
            yield lambda x: head(self.job.predict(body, x))

    def _incremental(self) -> Iterator[Predict]:
        """The backbone learns under an `IncrementalHead`, and the rule holds its features."""
        head = gpm_tf.IncrementalHead()
        self.model = keras.Model(self.model.input, head(self.model.layers[-1].input))
        self.model.compile(self._optimizer(), "sparse_categorical_crossentropy")
        self._hold_backbone()
        for task in self.data.train:
            x = self.job.inputs(task[0])
            gpm_tf.learn_classes(self.model, x, task[1], verbose=False)
            self.job.fit(self.model, task, None, self.settings)
            gpm_tf.learn_classes(self.model, x, correct_only=True, force=True, verbose=False)
            self.job.record(self.model, task)
            yield self._predict

    def _merged(self) -> Iterator[Predict]:
        """Each task is learned at a site of its own, from one start."""
        start = self.model.get_weights()
        sites = []
        for task in self.data.train:
            self.model = self.job.network(self.data)
            self.model.set_weights(start)
            self.job.compile(self.model, self._optimizer())
            self._hold_backbone()
            self._learn(task)
            self.job.record(self.model, task)
            sites.append(self.model)
        self.model = gpm_tf.merge(sites, verbose=False)
        yield from [self._predict] * len(sites)


class _ClassHead:
    """An `IncrementalHead`. The tasks bring their classes in the order of their numbers."""

    def __init__(self, job: Job) -> None:
        has_weights = job.weights(np.zeros(1)) is not None
        self._head = gpm_tf.IncrementalHead(priors="equal" if has_weights else "auto")

    def learn(self, features: np.ndarray, y: np.ndarray) -> None:
        gpm_tf.learn_classes(self._head, features, y, verbose=False)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        scores = keras.ops.convert_to_numpy(self._head(features))
        return scores[:, np.argsort(self._head.classes)]


class _RidgeHead:
    """Least squares, from sums that need no old example."""

    def __init__(self) -> None:
        self._gram: Any = 0.0
        self._cross: Any = 0.0

    def learn(self, features: np.ndarray, y: np.ndarray) -> None:
        rows = np.c_[features, np.ones(len(features))]
        self._gram += rows.T @ rows
        self._cross += rows.T @ y

    def __call__(self, features: np.ndarray) -> np.ndarray:
        ridge = RIDGE * np.mean(np.diag(self._gram)) * np.eye(len(self._gram))
        weights = np.linalg.solve(self._gram + ridge, self._cross)
        return np.c_[features, np.ones(len(features))] @ weights


def with_replay(new: Pair, old: Sequence[Pair], replayed: float) -> tuple[Pair, np.ndarray]:
    """Mixes in the first 5% of each old task's examples, as often as it takes.

    Also returns sample weights, under which each old task counts as much as the new one.
    """
    counts = [math.ceil(REPLAYED_SHARE * len(y)) for _, y in old]
    x, y = joined([(x[:count], y[:count]) for (x, y), count in zip(old, counts, strict=True)])
    new_count = len(new[1])
    rows = np.arange(max(len(y), round(replayed * new_count))) % len(y)
    weights = np.repeat([1, len(old) * new_count / len(rows)], [new_count, len(rows)])
    return joined([new, (x[rows], y[rows])]), weights / weights.mean()


def run(job: Job, data: Data, way: str, settings: Settings, seed: int) -> dict[str, Any]:
    """Returns a run's scores on both held-out splits, and the CPU seconds of its learning."""
    keras.utils.set_random_seed(seed)
    learner = Learner(job, data, way, settings)
    splits = {"validation": data.validation, "test": data.test}
    outputs: dict[str, list[np.ndarray]] = {name: [] for name in splits}
    releases = learner.releases()
    seconds = 0.0
    judges_check = way in STRENGTHS and not job.scores_each_release
    then = []
    for number in range(len(data.train)):
        began = time.process_time()
        predict = next(releases)
        seconds += time.process_time() - began
        if judges_check and number < len(data.train) - 1:
            then.append(_outputs(predict, data.test[number]))
        for name, pairs in splits.items():
            if job.scores_each_release:
                outputs[name].append(_outputs(predict, pairs[number]))
            elif number == len(pairs) - 1:
                outputs[name] = [_outputs(predict, pair) for pair in pairs]
    result: dict[str, Any] = {name: job.scores(outputs[name], splits[name]) for name in splits}
    result["seconds"] = round(seconds, 1)
    if way == RULE:
        result["memory"] = learner.model.optimizer.memory.nbytes
    if judges_check and job.can_be_checked:
        memory = learner.model.optimizer.memory
        check = memory.check(learner.model, job.inputs(data.train[-1][0]))
        triples = zip(then, outputs["test"], data.test, strict=False)
        truths = [_change(job, old, new, y) if len(y) else None for old, new, (_, y) in triples]
        result["check"] = [
            pair for pair in zip(check.values(), truths, strict=True) if pair[1] is not None
        ]
    return result


def _outputs(predict: Predict, pair: Pair | None) -> np.ndarray:
    return predict(pair[0]) if pair is not None and len(pair[1]) else np.zeros(0)


def _change(job: Job, then: np.ndarray, now: np.ndarray, y: np.ndarray) -> float:
    """Returns what `memory.check` estimates: how far the answers to real inputs have moved."""
    if job.loss() == "mse":
        return float(np.sqrt(np.mean(np.square(now - then))))
    answers = then.argmax(axis=-1)
    has_changed = now.argmax(axis=-1) != answers
    if not job.is_classifier:
        return float(has_changed.mean())
    return float(np.mean([has_changed[answers == c].mean() for c in np.intersect1d(y, answers)]))
