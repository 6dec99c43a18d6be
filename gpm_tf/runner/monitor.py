"""Shows a run as it goes: a progress bar, and TensorBoard curves."""

from __future__ import annotations

import contextlib
import pathlib
from collections.abc import Iterator

import tensorflow as tf

from gpm_tf.benchmarks.readers.progress import ProgressBar
from gpm_tf.results import Results
from gpm_tf.training import Score

_BAR = "{desc} {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left{postfix}"


class Monitor:
    """Does nothing until it is `watching`, so workers other than the chief stay silent."""

    def __init__(self) -> None:
        self._bar: ProgressBar | None = None
        self._writer: tf.summary.SummaryWriter | None = None

    @contextlib.contextmanager
    def watching(self, folder: pathlib.Path, done: float, tasks: int, bar: bool) -> Iterator[None]:
        self._writer = tf.summary.create_file_writer(str(folder))
        self._bar = ProgressBar(
            total=tasks,
            initial=done,
            bar_format=_BAR,
            mininterval=0.2,
            maxinterval=60,
            miniters=0,
            smoothing=0,
            disable=not bar or done >= tasks,
        )
        try:
            yield
        finally:
            self._bar.close()
            with contextlib.suppress(tf.errors.OpError):  # A full disk is reported elsewhere.
                self._writer.close()

    def progress(self, task: int, share: float) -> None:
        if self._bar is not None and not self._bar.disable:
            shown = f"Task {min(task + 1, self._bar.total)}/{self._bar.total}"
            self._bar.set_description_str(shown, refresh=False)
            self._bar.update(max(0.0, min(task + share, self._bar.total) - self._bar.n))

    def epoch(self, step: int, loss: float, validation: Score, rate: float) -> None:
        """Takes an epoch's outcome. `step` counts the epochs of all tasks."""
        if self._bar is not None:
            text = f"loss {loss:.3f}, validation {validation.accuracy:.1f}%"
            self._bar.set_postfix_str(text, refresh=False)
        values = {
            "loss/train": loss,
            "loss/validation": validation.loss,
            "validation_accuracy": validation.accuracy,
            "learning_rate": rate,
        }
        self._write(step, values)

    def task(self, results: Results) -> None:
        row = results.accuracy_matrix[-1]
        values = {f"accuracy/task_{i + 1:02}": accuracy for i, accuracy in enumerate(row)}
        values.update((f"rank/{name}", rank) for name, rank in results.ranks[-1].items())
        values.update(ACC=results.acc, BWT=results.bwt)
        self._write(len(row), {name: value for name, value in values.items() if value is not None})

    def _write(self, step: int, values: dict[str, float]) -> None:
        if self._writer is not None:
            with self._writer.as_default(step):
                for name, value in values.items():
                    tf.summary.scalar(name, value)
            self._writer.flush()
