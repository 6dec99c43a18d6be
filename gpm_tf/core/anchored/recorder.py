"""Makes a task's record: samples its inputs, has stand-ins made, and notes the model's answers."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
from keras import tree

from gpm_tf.core import outputs
from gpm_tf.core.adapters.batch_padding import first_examples
from gpm_tf.core.adapters.lora import trains_factors_alone
from gpm_tf.core.anchored import answers, drawing, objective
from gpm_tf.core.anchored.drawing import Draws
from gpm_tf.core.anchored.encoding import Encoding
from gpm_tf.core.anchored.entering import Entrance, NoStandIns
from gpm_tf.core.anchored.labelling import Labeller
from gpm_tf.core.anchored.reservoir import Reservoir
from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.anchored.stand_ins import Arrays, Place
from gpm_tf.core.anchored.strata import NO_CLASS, Census, Sample
from gpm_tf.core.anchored.tasks import Answer, Task, Tasks, known_classes, stand_ins_of
from gpm_tf.core.backend import backend
from gpm_tf.core.backend.base import Context, Workers
from gpm_tf.core.messages import join_names
from gpm_tf.core.outputs import CONTINUOUS
from gpm_tf.core.privacy.ids import Ids
from gpm_tf.core.privacy.limits import MIN_EXAMPLES, MIN_HOLDERS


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
        size: int,
        results: Any,
        held: Mapping[int, Answer],
        undisguised: Callable[[], Context] | None,
    ) -> None:
        """Takes a batch, the model's `results` for it, and the outputs by their number.

        Only its first `size` examples count, and any others are padding.

        The frozen layers may disguise rare tokens, except within `undisguised`. An example that may
        be kept then has its arrays twice: for the moments, and as they are.
        """
        if self.obstacle or not (self._keep or self._draws):
            return
        try:
            if self._place is None:
                self._entrance.prove(batch, results)
                self._output_sizes = list(map(_example_size, tree.flatten(results)))
                self._choose_classifier(tree.flatten(results), held)
            place, arrays = self._entrance.take(batch)
        except NoStandIns as obstacle:
            self.obstacle = str(obstacle)
            return
        if self._keep and undisguised:
            with undisguised():
                arrays += self._entrance.take(batch)[1]
        self._place = place.holding(self._place or place)
        if size < tree.flatten(batch)[0].shape[0]:
            arrays = first_examples(arrays, size)
        classes = np.full(len(arrays[0]), NO_CLASS)
        if self._main is None:
            self._census.counts += len(classes)
        else:
            scores = outputs.scores(tree.flatten(results)[self._main], held[self._main].kind)
            classes = self._census.add(backend.to_numpy(scores)[: len(classes)])
        self._reservoir.add(arrays, classes, self._place)

    def _choose_classifier(self, results: list[Any], held: Mapping[int, Answer]) -> None:
        """Takes the output with the heaviest loss, of those that classify whole examples."""
        for index, answer in sorted(held.items(), key=lambda pair: pair[1].weight):
            if answer.trained and answer.kind not in CONTINUOUS and len(results[index].shape) <= 2:
                self._main = index
                self._census = Census(answer.kind, self._known_classes[answer.key])

    def task(self, held: Mapping[int, Answer], ids: Ids, workers: Workers) -> Task:
        """Returns the task's record, with each layer named by its `id` as a string.

        `held` has the outputs by their number.
        """
        task = Task("", answers=tuple(held.values()))
        if not held:
            self.obstacle = "no output of the model has a gradient. Record one that gives scores"
        if workers.sum([bool(self.obstacle)])[0]:
            self.obstacle = self.obstacle or "another worker's inputs allow none. See its warning"
            return task
        if self._made is not None:
            return self._with_own_inputs(task, held, self._made, workers)
        if self._keep or self._draws:
            return self._with_stand_ins(task, held, ids, workers)
        return task

    def _with_stand_ins(
        self, task: Task, held: Mapping[int, Answer], ids: Ids, workers: Workers
    ) -> Task:
        """Returns the record with kept examples, drawn stand-ins, or both."""
        rng = np.random.default_rng(self._seed)  # The same on every worker.
        place, arrays, sample = self._sample(workers)
        count = len(place.leaves)
        kept = None
        if self._keep:
            chosen = sample.fair_order()[: self._keep]
            kept = tuple(array[chosen] for array in arrays[-count:])
        if self._main is not None:
            task = Task("", answers=self._add_classes(held, self._main))
            if not self._keep:
                self.caution = _warn_of_small_classes(self._census)
        drawn = None
        if self._draws:
            conceal = functools.partial(ids.conceal, rng=rng)
            encoding = Encoding(place, arrays[:count], conceal, ids.are_looked_up)
            try:
                drawn = drawing.draw(self._entrance, place, encoding, sample, workers, rng)
            except NoStandIns as obstacle:
                self.obstacle = str(obstacle)
        stored = {index for index in held if answers.are_storable(self._output_sizes[index], place)}
        task = Labeller(self._entrance, place, held, stored, workers).complete(task, drawn, kept)
        if not task.stand_ins and not self.obstacle:
            self.obstacle = "the model's outputs for its stand-ins are not finite. Use `keep=N`"
        return task

    def _add_classes(self, held: Mapping[int, Answer], main: int) -> tuple[Answer, ...]:
        """Returns the outputs' records, with the task's classes in that of the `main` one."""
        census = self._census
        rare = tuple(label for label in census.rare if census.counts[label] >= MIN_HOLDERS)
        counted = dataclasses.replace(held[main], classes=census.common, rare=rare)
        return tuple({**held, main: counted}.values())

    def _sample(self, workers: Workers) -> tuple[Place, Arrays, Sample]:
        """Returns a sample from all workers, padded like earlier tasks' if the model allows it."""
        assert self._place is not None
        place = self._place.holding(self._known_place or self._place)
        if not self._entrance.chain.takes(place.shapes, self._entrance.start):
            place = self._place
        classes, arrays = self._reservoir.sample(place)
        if workers.several:
            classes, arrays = self._pool(classes, arrays, place, workers)
        sample = Sample(classes, self._census.shares())
        place = place.with_shapes(array.shape[1:] for array in arrays[: len(place.leaves)])
        return place, arrays, sample

    def _pool(
        self, classes: np.ndarray, arrays: Arrays, place: Place, workers: Workers
    ) -> tuple[np.ndarray, Arrays]:
        """Joins the workers' samples in random order, as their shards may hold other inputs."""
        self._census.counts = workers.sum(self._census.counts).astype(int)
        part = slice(math.ceil(self._reservoir.room(place) / workers.count))
        classes = workers.gather(classes[part])
        order = np.random.default_rng(self._seed).permutation(len(classes))
        return classes[order], tuple(workers.gather(array[part])[order] for array in arrays)

    def _with_own_inputs(
        self, task: Task, held: Mapping[int, Answer], made: OwnInputs, workers: Workers
    ) -> Task:
        """Returns the record with the texts or the images that the model has made."""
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
        labeller = Labeller(self._entrance, places[0], held, stored, workers)
        return labeller.complete(task, draws, None)


def _example_size(output: Any) -> int:
    """Returns the count of an output's numbers for one example. An unknown length counts as 1."""
    return math.prod(length or 1 for length in getattr(output, "shape", ())[1:])


def _warn_of_small_classes(census: Census) -> str:
    """Returns a warning that names the classes that are too small for stand-ins, if any are."""
    # A class that the model is never sure of may be common, and only hard to tell.
    learned = (label for label in census.rare if census.is_sure[label])
    small = [str(label) for label in learned if census.counts[label] < MIN_EXAMPLES]
    if not small:
        return ""
    return (
        f"The model gives class {join_names(small)} to under {MIN_EXAMPLES} of this task's "
        f"{census.counts.sum():,} examples. Moments of so few would give them away, so such a "
        "class is only weakly protected. Record more of it, or store some examples with `keep=N`."
    )
