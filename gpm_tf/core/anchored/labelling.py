"""Notes the model's answers to a task's stand-ins, and holds some of those out for the check."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from gpm_tf.core.adapters.layers import takes_any_batch
from gpm_tf.core.anchored import answers, changes, features, signatures
from gpm_tf.core.anchored.drawing import Draws
from gpm_tf.core.anchored.entering import Entrance
from gpm_tf.core.anchored.stand_ins import Arrays, Place, StandIns, shorten
from gpm_tf.core.anchored.tasks import Answer, Task
from gpm_tf.core.backend.base import Workers
from gpm_tf.core.outputs import CONTINUOUS

# Each class has this many held-out stand-ins, if the task has twice as many of it.
HELD_OUT_OF_A_CLASS = 32


def _mark_held_out(rows: StandIns, count: int, held: Sequence[Answer]) -> np.ndarray:
    """Marks the first `count` rows, and up to half of a class that is scarce among those."""
    is_held_out = np.arange(len(rows)) < count
    for answer in held:
        if answer.all_classes and rows.scores and answer.key in rows.scores:
            decisions = answers.decisions(rows.scores[answer.key], answer.kind)
            for label in answer.all_classes:
                members = np.flatnonzero(changes.members(decisions, answer, label))
                is_held_out[members[: min(HELD_OUT_OF_A_CLASS, len(members) // 2)]] = True
    return is_held_out


class Labeller:
    """Has the model answer a task's inputs. It keeps the scores of the outputs in `stored`."""

    def __init__(
        self,
        entrance: Entrance,
        place: Place,
        held: Mapping[int, Answer],
        stored: set[int],
        workers: Workers,
    ) -> None:
        self._entrance = entrance
        self._place = place
        self._held = held
        self._workers = workers
        self._can_run = takes_any_batch(entrance.chain.model)
        self._stored = stored if self._can_run else set()
        kinds = {index: answer.kind for index, answer in held.items()}
        self._answerer = answers.Answerer(entrance.chain, entrance.start, place, kinds, stored)

    def complete(self, task: Task, draws: Draws | None, kept: Arrays | None) -> Task:
        """Returns the record with its stand-ins. Kept and made-up ones get half the weight each."""
        sets = []
        if kept:
            sets.append(self._with_scores(StandIns("kept", self._place, kept)))
        if draws:
            arrays = tuple(shorten(self._workers.from_chief(array)) for array in draws.arrays)
            rows = self._with_scores(StandIns(draws.origin, self._place, arrays))
            is_held_out = _mark_held_out(rows, draws.held_out, task.answers)
            sets.append(rows.take(np.flatnonzero(~is_held_out)))
            task = dataclasses.replace(task, pull_share=draws.pull_share, mismatch=draws.mismatch)
            if self._can_run and is_held_out.any():
                task = self._with_held_out(task, rows.take(np.flatnonzero(is_held_out)))
        sets = list(filter(None, sets))
        shared = (dataclasses.replace(rows, share=1 / len(sets)) for rows in sets)
        return dataclasses.replace(task, stand_ins=tuple(shared))

    def _with_scores(self, rows: StandIns) -> StandIns:
        """Returns the rows with the scores of the outputs that are stored."""
        results = self._answerer(rows) if self._stored else {}
        return self._attach_results(rows, {index: results[index] for index in self._stored})

    def _with_held_out(self, task: Task, rows: StandIns) -> Task:
        """Returns the record with these rows for the check, of which only decisions are kept."""
        if all(answer.kind in CONTINUOUS for answer in task.answers):
            # A mean of numbers needs fewer than a share does.
            rows = rows.take(np.arange(min(len(rows), features.MEASURED)))
        results = self._answerer(rows)
        for index in self._stored:
            results[index] = answers.decisions(results[index], self._held[index].kind)
        task = dataclasses.replace(task, held_out=self._attach_results(rows, results) or None)
        return signatures.sign(task, self._entrance.chain, self._entrance.start)

    def _attach_results(self, rows: StandIns, results: answers.ByOutput) -> StandIns:
        """Gives the rows the first worker's results, and drops those whose results are not finite.

        A draw may lie outside the domain of a layer, such as one that takes a logarithm.
        """
        is_finite = np.ones(len(rows), bool)
        scores = {}
        for index, array in sorted(results.items()):
            array = self._workers.from_chief(array.astype(np.float32)).astype(array.dtype)
            is_finite &= np.isfinite(array).reshape(len(rows), -1).all(axis=1)
            scores[self._held[index].key] = array
        return dataclasses.replace(rows, scores=scores).take(np.flatnonzero(is_finite))
