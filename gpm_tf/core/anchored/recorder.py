"""Makes a task's record: samples its inputs, has stand-ins made, and notes the model's answers."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import tree

from gpm_tf.core import outputs
from gpm_tf.core.adapters.layers import takes_any_batch
from gpm_tf.core.adapters.lora import trains_factors_alone
from gpm_tf.core.anchored import answers, changes, drawing, objective, signatures
from gpm_tf.core.anchored.drawing import Draws
from gpm_tf.core.anchored.encoding import Encoding
from gpm_tf.core.anchored.entering import Entrance, NoStandIns
from gpm_tf.core.anchored.reservoir import Reservoir
from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.anchored.stand_ins import Arrays, Place, StandIns, shorten
from gpm_tf.core.anchored.strata import NO_CLASS, Census, Sample
from gpm_tf.core.anchored.tasks import Answer, Task, Tasks, known_classes, stand_ins_of
from gpm_tf.core.backend import backend
from gpm_tf.core.backend.base import Context, Workers
from gpm_tf.core.messages import listed
from gpm_tf.core.outputs import CONTINUOUS
from gpm_tf.core.privacy.ids import Ids
from gpm_tf.core.privacy.limits import MIN_EXAMPLES, MIN_HOLDERS

# Each class has this many held-out stand-ins, if the task has twice as many of it.
HELD_OUT_OF_A_CLASS = 32


@dataclasses.dataclass(frozen=True)
class OwnInputs:
    """Inputs that a model has made for itself.

    Attributes:
        origin: See `StandIns`.
        batches: As the model takes them.
        data: The same, as an update takes them.
    """

    origin: str
    batches: list[Any]
    data: Any


class Recorder:
    """Is given each batch of a task, and then makes its record.

    Args:
        model: What the batches are for.
        earlier: The tasks so far, with each layer named by its `id` as a string. Examples that
            are shorter than theirs are padded to fit, so that the tasks share a buffer.
        keep: How many examples to keep as they are.
        made: The model's own inputs, which it rehearses in place of drawn inputs.
        seed: For the sample and the stand-ins.
        draws: Whether to make stand-ins from the inputs' moments.

    Attributes:
        obstacle: Why the task has no stand-ins, and the fix, if it has none.
        caution: Names any class that is too small to have stand-ins of its own.
    """

    def __init__(
        self,
        model: keras.Layer,
        earlier: Tasks,
        keep: int,
        made: OwnInputs | None,
        seed: int,
        draws: bool,
    ) -> None:
        self.obstacle = ""
        self.caution = ""
        self._model = model
        self._keep = keep
        self._made = None if keep else made
        self._draws = draws
        self._seed = seed
        chain = Chain(model)
        layer = chain.entry(past_frozen=made is None or made.origin != "written")
        self._entrance = Entrance(chain, layer)
        places = {rows.place.entry: rows.place for rows in stand_ins_of(earlier)}
        self._known_place = places.get(str(id(layer)))
        self._known_classes = known_classes(earlier)
        # The number of the output whose classes are counted, if the model is a classifier.
        self._main: int | None = None
        self._census = Census("logits", ())
        self._reservoir = Reservoir(keep, np.random.default_rng(seed))
        self._place: Place | None = None
        # The count of each output's numbers, for one example.
        self._output_sizes: list[int] = []

    def add(
        self,
        batch: Any,
        results: Any,
        held: Mapping[int, Answer],
        undisguised: Callable[[], Context] | None,
    ) -> None:
        """Takes a batch, the model's `results` for it, and the outputs by their number.

        The frozen layers may disguise rare tokens, except within `undisguised`. An example that may
        be kept then has its arrays twice: for the moments, and as they are.
        """
        if self.obstacle or not (self._keep or self._draws):
            return
        try:
            if self._place is None:
                self._entrance.prove(batch, results)
                shapes = (getattr(value, "shape", ()) for value in tree.flatten(results))
                self._output_sizes = [math.prod(n or 1 for n in shape[1:]) for shape in shapes]
                self._choose_classifier(tree.flatten(results), held)
            place, arrays = self._entrance.take(batch)
        except NoStandIns as obstacle:
            self.obstacle = str(obstacle)
            return
        if self._keep and undisguised:
            with undisguised():
                arrays += self._entrance.take(batch)[1]
        self._place = place.holding(self._place or place)
        classes = np.full(len(arrays[0]), NO_CLASS)
        if self._main is None:
            self._census.counts += len(classes)
        else:
            scores = outputs.scores(tree.flatten(results)[self._main], held[self._main].kind)
            classes = self._census.add(backend.to_numpy(scores))
        self._reservoir.add(arrays, classes, self._place)

    def _choose_classifier(self, results: list[Any], held: Mapping[int, Answer]) -> None:
        """Takes the output with the heaviest loss, of those that classify whole examples."""
        for index, answer in sorted(held.items(), key=lambda pair: pair[1].weight):
            if answer.trained and answer.kind not in CONTINUOUS and len(results[index].shape) <= 2:
                self._main = index
                self._census = Census(answer.kind, self._known_classes[answer.key])

    def task(self, held: Mapping[int, Answer], ids: Ids, workers: Workers) -> Task:
        """Returns the task's record, with each layer named by its `id` as a string.

        `held` has the outputs by their number. With several workers, the sample is the first one's.
        """
        task = Task("", answers=tuple(held.values()))
        if not held:
            self.obstacle = "no output of the model has a gradient. Record one that gives scores"
        if workers.sum([bool(self.obstacle)])[0]:
            self.obstacle = self.obstacle or "another worker's inputs allow none. See its warning"
            return task
        rng = np.random.default_rng(self._seed)  # The same on every worker.
        if self._made is not None:
            return self._with_own_inputs(task, held, self._made, workers)
        if not (self._keep or self._draws):
            return task

        place, arrays, sample = self._sample(workers)
        count = len(place.leaves)
        kept = tuple(array[sample.fair_order()[: self._keep]] for array in arrays[-count:])
        if self._main is not None:
            rare = tuple(c for c in self._census.rare if self._census.counts[c] >= MIN_HOLDERS)
            main = dataclasses.replace(held[self._main], classes=self._census.common, rare=rare)
            task = Task("", answers=tuple({**held, self._main: main}.values()))
            self.caution = "" if self._keep else _too_small(self._census)
        drawn = None
        if self._draws:
            conceal = functools.partial(ids.conceal, rng=rng)
            encoding = Encoding(place, arrays[:count], conceal, ids.are_looked_up)
            try:
                drawn = drawing.draw(self._entrance, place, encoding, sample, workers, rng)
            except NoStandIns as obstacle:
                self.obstacle = str(obstacle)
        stored = {index for index in held if answers.are_storable(self._output_sizes[index], place)}
        answering = _Answering(self._entrance, place, held, stored, workers)
        task = answering.into(task, drawn, kept if self._keep else None)
        if not task.stand_ins and not self.obstacle:
            self.obstacle = "the model's outputs for its stand-ins are not finite. Use `keep=N`"
        return task

    def _sample(self, workers: Workers) -> tuple[Place, Arrays, Sample]:
        assert self._place is not None
        place = self._place.holding(self._known_place or self._place)
        if not self._entrance.chain.takes(place.shapes, self._entrance.start):
            place = self._place
        classes, arrays = self._reservoir.sample(place)
        self._census.counts = workers.from_chief(self._census.counts)
        sample = Sample(workers.from_chief(classes), self._census.shares())
        arrays = tuple(map(workers.from_chief, arrays))
        place = place.with_shapes(array.shape[1:] for array in arrays[: len(place.leaves)])
        return place, arrays, sample

    def _with_own_inputs(
        self, task: Task, held: Mapping[int, Answer], made: OwnInputs, workers: Workers
    ) -> Task:
        places, parts = zip(*map(self._entrance.take, made.batches), strict=True)
        arrays = tuple(map(np.concatenate, zip(*parts, strict=True)))
        # Whole matrices can learn so few inputs by heart, so they need all of the pull.
        pull_share = 1.0
        if trains_factors_alone(self._model):
            pull_share = objective.TUNING.least_pull
        if made.origin == "written":
            draws = Draws(made.origin, arrays, len(arrays[0]) // 16, pull_share)
            stored = set[int]()
        else:
            draws = Draws(made.origin, arrays, 0, pull_share)
            stored = set(held)
            task = dataclasses.replace(task, holds_features=True)
        return _Answering(self._entrance, places[0], held, stored, workers).into(task, draws, None)


def _too_small(census: Census) -> str:
    """A class that the model is never sure of may be common, and only hard to tell."""
    learned = (label for label in census.rare if census.is_sure[label])
    small = [str(label) for label in learned if census.counts[label] < MIN_EXAMPLES]
    if not small:
        return ""
    return (
        f"The model gives class {listed(small)} to under {MIN_EXAMPLES} of this task's "
        f"{census.counts.sum():,} examples. Moments of so few would give them away, so such a "
        "class is only weakly protected. Record more of it, or store some examples with `keep=N`."
    )


def _held_out(rows: StandIns, count: int, held: Sequence[Answer]) -> np.ndarray:
    """Marks the first `count` rows, and up to half of a class that is scarce among those."""
    is_held_out = np.arange(len(rows)) < count
    for answer in held:
        if answer.own and (scores := (rows.scores or {}).get(answer.key)) is not None:
            decisions = answers.decisions(scores, answer.kind)
            for label in answer.own:
                members = np.flatnonzero(changes.members(decisions, answer, label))
                is_held_out[members[: min(HELD_OUT_OF_A_CLASS, len(members) // 2)]] = True
    return is_held_out


class _Answering:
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

    def into(self, task: Task, draws: Draws | None, kept: Arrays | None) -> Task:
        """Returns the record with its stand-ins. Kept and made-up ones get half the weight each."""
        sets = [self._with_scores(StandIns("kept", self._place, kept))] if kept else []
        if draws:
            arrays = tuple(shorten(self._workers.from_chief(array)) for array in draws.arrays)
            rows = self._with_scores(StandIns(draws.origin, self._place, arrays))
            is_held_out = _held_out(rows, draws.held_out, task.answers)
            sets.append(rows.take(np.flatnonzero(~is_held_out)))
            task = dataclasses.replace(task, pull_share=draws.pull_share, mismatch=draws.mismatch)
            if self._can_run and is_held_out.any():
                task = self._with_held_out(task, rows.take(np.flatnonzero(is_held_out)))
        sets = list(filter(None, sets))
        shared = (dataclasses.replace(rows, share=1 / len(sets)) for rows in sets)
        return dataclasses.replace(task, stand_ins=tuple(shared))

    def _with_scores(self, rows: StandIns) -> StandIns:
        results = self._answerer(rows) if self._stored else {}
        return self._with(rows, {index: results[index] for index in self._stored})

    def _with_held_out(self, task: Task, rows: StandIns) -> Task:
        if all(answer.kind in CONTINUOUS for answer in task.answers):
            # A mean of numbers needs fewer than a share does.
            rows = rows.take(np.arange(min(len(rows), drawing.MEASURED)))
        results = self._answerer(rows)
        for index in self._stored:
            results[index] = answers.decisions(results[index], self._held[index].kind)
        task = dataclasses.replace(task, held_out=self._with(rows, results) or None)
        return signatures.signed(task, self._entrance.chain, self._entrance.start)

    def _with(self, rows: StandIns, results: answers.ByOutput) -> StandIns:
        """Drops the rows for which a result is not finite, as a logarithm may give for a draw."""
        is_finite = np.ones(len(rows), bool)
        scores = {}
        for index, array in sorted(results.items()):
            array = self._workers.from_chief(array.astype(np.float32)).astype(array.dtype)
            is_finite &= np.isfinite(array).reshape(len(rows), -1).all(axis=1)
            scores[self._held[index].key] = array
        return dataclasses.replace(rows, scores=scores).take(np.flatnonzero(is_finite))
