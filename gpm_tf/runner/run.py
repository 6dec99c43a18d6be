"""The task loop: learn, record, score and save, one task after another."""

from __future__ import annotations

import contextlib
import gc
import os
import pathlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from gpm_tf.architectures import Architecture
from gpm_tf.benchmarks import Benchmark, Examples, adds_classes, local_path, shares_head
from gpm_tf.methods.base import Method
from gpm_tf.results import Results
from gpm_tf.runner import folder, labels
from gpm_tf.runner.checkpoints import Checkpoints
from gpm_tf.runner.folder import RunError
from gpm_tf.runner.monitor import Monitor
from gpm_tf.runner.settings import settings_of
from gpm_tf.training import Cluster, Journal, Score, Trainer, on_gpu, score


def run(
    benchmark: Benchmark,
    architecture: Architecture,
    method: Method,
    trainer: Trainer,
    output_dir: str | os.PathLike[str],
    *,
    strategy: tf.distribute.Strategy | None = None,
    split: str = "test",
    progress: bool = True,
    on_start: Callable[[pathlib.Path], None] | None = None,
) -> Results:
    """Runs a task sequence, or resumes the one in `output_dir`.

    Args:
        benchmark: The tasks. Its seed is the run's.
        architecture: The network.
        method: The algorithm. Afterwards `method.model_for(i)` gives task i's final model.
        trainer: How to train on each task.
        output_dir: Receives `results.json`, `checkpoints/`, `tensorboard/` and `saved_model/`.
        strategy: Where to train; by default on one device. All workers call `run`, with an
            `output_dir` that they share.
        split: What to score: `test`, or `validation` while tuning.
        progress: Whether to show a progress bar.
        on_start: Called by the chief with the folder, once it is known to be this run's.
    """
    if split not in ("test", "validation"):
        raise ValueError(f"`split` must be 'test' or 'validation'. Received: {split!r}")
    job = _Run(benchmark, architecture, method, trainer, output_dir, Cluster(strategy), split)
    with contextlib.ExitStack() as stack:
        with job.scope():
            job.prepare(stack)
            if job.cluster.is_chief:
                if on_start is not None:
                    on_start(job.path)
                logs, count = job.path / "tensorboard", len(job.specs)
                stack.enter_context(job.monitor.watching(logs, job.position(), count, progress))
            for index in range(len(job.results.accuracy_matrix), len(job.specs)):
                job.run_task(index)
        if job.cluster.is_chief:
            job.finish()
        job.cluster.gather([0])  # A worker that left early would look as if it had failed.
    return job.results


class _Run:
    def __init__(
        self,
        benchmark: Benchmark,
        architecture: Architecture,
        method: Method,
        trainer: Trainer,
        output_dir: str | os.PathLike[str],
        cluster: Cluster,
        split: str,
    ) -> None:
        self.benchmark, self.architecture, self.method = benchmark, architecture, method
        self.trainer, self.cluster = trainer, cluster
        self.path = local_path("output_dir", output_dir)
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.monitor = Monitor()
        self.results = Results(method.name, benchmark.name, benchmark.seed, split)
        self.fingerprints: list[str] = []
        self.unfinished: dict[int, dict[str, Any]] = {}

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        policy = keras.config.dtype_policy()
        if self.trainer.mixed_precision:
            keras.config.set_dtype_policy("mixed_float16")
        try:
            with self.cluster.strategy.scope():
                yield
        finally:
            keras.config.set_dtype_policy(policy)

    def prepare(self, stack: contextlib.ExitStack) -> None:
        """Finds every mistake that can be found before training, then loads the checkpoints."""
        self.specs = self.benchmark.specs()
        if self.method.needs_identity and adds_classes(self.specs):
            raise ValueError(
                f"{self.method.name} needs the task's identity at test time, which a "
                "class-incremental benchmark does not give. Choose another method, such as "
                "incremental_head."
            )
        self.method.build(self.architecture, self.specs, self.benchmark.seed)
        self.benchmark.prepare()
        if self.results.split == "validation" and not all(
            len(self.benchmark.load(spec.index).validation) for spec in self.specs
        ):
            raise RunError("A task has no validation examples to score. Raise `validation_share`.")
        if self.cluster.is_chief:
            stack.enter_context(folder.locked(self.path))
        self._resume()
        done = range(len(self.results.accuracy_matrix))
        self.results.class_names = [self.benchmark.class_names(index) for index in done]
        self.results.task_identity_given = self.method.needs_identity or not shares_head(self.specs)
        self.results.class_incremental = adds_classes(self.specs)
        self.results.scored_examples = [len(self._scored(index)) for index in done]
        if len(np.unique(self.cluster.gather([self.position()]))) > 1:
            raise RunError(
                f"The workers see different checkpoints in '{self.path}'. To resume, give them one "
                "shared folder, or copy the chief's to the others."
            )

    def _resume(self) -> None:
        finished = self.checkpoints.last_task()
        saved = Results.from_json(finished["results"]) if finished else self.results
        self.unfinished = self.checkpoints.last_epochs(len(saved.accuracy_matrix) + 1)
        if newest := finished or next(iter(self.unfinished.values()), None):
            self.benchmark.follow(newest["fingerprints"][0])
        elif (self.path / "results.json").exists():
            raise RunError(
                f"'{self.path}' holds the results of a run, but no checkpoint to go on from. They "
                "are left as they are. To train again, choose another output folder, or delete "
                "its results.json."
            )
        self.results.settings = settings_of(
            benchmark=self.benchmark,
            architecture=self.architecture,
            method=self.method,
            trainer=self.trainer,
            split=self.results.split,
        )
        if (specs := self.benchmark.specs()) != self.specs:
            self.specs = specs
            self.method.build(self.architecture, specs, self.benchmark.seed)
        self.fingerprints = [self.benchmark.fingerprint(spec.index) for spec in self.specs]
        if finished:
            self._check(saved.settings, finished["fingerprints"])
            self.method.set_state(finished["method"])
        for state in self.unfinished.values():
            self._check(state["settings"], state["fingerprints"])
        self.results = saved

    def _check(self, settings: dict[str, Any], fingerprints: list[str]) -> None:
        folder.check_settings(self.path, settings, self.results.settings)
        if len(fingerprints) > len(self.fingerprints):
            raise RunError(
                f"'{self.path}' holds a run that has reached task {len(fingerprints)}. Ask for at "
                "least that many tasks, or choose another output folder."
            )
        for spec, old, new in zip(self.specs, fingerprints, self.fingerprints, strict=False):
            if old != new:
                raise RunError(
                    f"The data of task {spec.index + 1} ('{spec.name}') is not what the run in "
                    f"'{self.path}' learned from. Restore it, or choose another output folder."
                )

    def position(self) -> float:
        """Returns the tasks that are done, the unfinished one counting in part."""
        epochs = [len(state["trainer"]["losses"]) for state in self.unfinished.values()]
        return len(self.results.accuracy_matrix) + max(epochs, default=0) / (
            self.trainer.epochs + 1
        )

    def run_task(self, index: int) -> None:
        task, results = self.benchmark.load(index), self.results
        journal = _TaskJournal(self, index)
        trainer = self.trainer.for_task(
            self.cluster,
            self.benchmark.seed,
            journal,
            self.architecture.gains_from_xla(on_gpu()),
            len(self.specs),
        )
        self.method.learn(task, self.benchmark.load, trainer)
        results.train_seconds.append(journal.seconds())
        start = time.perf_counter()
        self.method.consolidate(task, trainer)
        results.memory_seconds.append(time.perf_counter() - start)
        results.accuracy_matrix.append([self._accuracy(earlier) for earlier in range(index + 1)])
        results.scored_examples.append(len(self._scored(index)))
        results.task_names.append(task.spec.name)
        results.class_names.append(self.benchmark.class_names(index))
        results.epochs.append(journal.epochs)
        results.ranks.append(self.method.ranks())
        results.footprint, results.complete = self.method.footprint(), False
        results.ceiling, results.analyses = self.method.ceiling(), self.method.analyses()
        self.unfinished = {}
        if self.cluster.is_chief:
            state = {
                "results": results.to_json(),
                "fingerprints": self.fingerprints[: index + 1],
                "method": self.method.get_state(),
            }
            self.checkpoints.save_task(index + 1, state)
            folder.write_json(self.path / "results.json", results.to_json())
            self.monitor.task(results)
            self.monitor.progress(index, 1.0)
        gc.collect()  # A task's graphs refer to each other, and would pile up until a rare pass.
        if not self.cluster.distributed:
            context.context().clear_kernel_cache()  # It grows with each new rank's shapes.

    def _accuracy(self, index: int) -> float | None:
        model, size = self.method.model_for(index), self.trainer.evaluation_batch_size
        if model is None:
            return None
        return score(lambda x: model(x, training=False), self._scored(index), size).accuracy

    def _scored(self, index: int) -> Examples:
        if self.results.split == "test":
            return self.benchmark.test_set(index)
        return self.benchmark.load(index).validation

    def finish(self) -> None:
        if self.cluster.distributed or self.trainer.mixed_precision:
            # Export a plain float32 copy, which needs no other worker and no particular device.
            state = self.method.get_state()
            self.method.build(self.architecture, self.specs, self.benchmark.seed)
            self.method.set_state(state)
        export = self.path / "saved_model"
        self.method.export(export)
        if export.is_dir():
            labels.write(export, self.specs, self.results.class_names)
        self.results.complete = True
        folder.write_json(self.path / "results.json", self.results.to_json())


class _TaskJournal(Journal):
    def __init__(self, job: _Run, index: int) -> None:
        self._job, self._index = job, index
        earlier = job.unfinished.values()
        self.epochs = max((state["epochs"] for state in earlier), default=0)
        self._start = time.perf_counter() - max((state["seconds"] for state in earlier), default=0)

    def seconds(self) -> float:
        return time.perf_counter() - self._start

    def restore(self, fit: int) -> dict[str, Any] | None:
        return self._job.unfinished.get(fit, {}).get("trainer")

    def save(self, fit: int, state: dict[str, Any]) -> None:
        job = self._job
        if job.cluster.is_chief:
            whole = {
                "trainer": state,
                "settings": job.results.settings,
                "fingerprints": job.fingerprints[: self._index + 1],
                "epochs": self.epochs,
                "seconds": self.seconds(),
            }
            job.checkpoints.save_epoch(self._index + 1, fit, len(state["losses"]), whole)

    def progress(self, share: float) -> None:
        self._job.monitor.progress(self._index, share)

    def epoch(self, loss: float, validation: Score, rate: float) -> None:
        self.epochs += 1
        self._job.monitor.epoch(sum(self._job.results.epochs) + self.epochs, loss, validation, rate)
