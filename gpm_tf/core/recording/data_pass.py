"""One pass over the data, which sums what each matrix sees.

The second moments of a matrix's inputs and of its output gradients are the two Kronecker factors of
its curvature, as in K-FAC. Gradient projection needs only the first.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from gpm_tf.core import outputs
from gpm_tf.core.adapters.batch_padding import BatchPadding, first_examples
from gpm_tf.core.adapters.layers import is_stateful, takes_any_batch
from gpm_tf.core.anchored.recorder import Recorder
from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.anchored.tasks import Answer
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Pullback, Tensor, Workers
from gpm_tf.core.messages import join_names, warn
from gpm_tf.core.privacy import tokens
from gpm_tf.core.privacy.concealing import conceal
from gpm_tf.core.privacy.copies import Distinct, keep_marked
from gpm_tf.core.recording.batches import size_of
from gpm_tf.core.recording.capture import Capture
from gpm_tf.core.recording.lookups import Lookups
from gpm_tf.core.recording.sifting import Sieve
from gpm_tf.core.recording.sums import GradientSum, InputSums, Summed, explaining_size, keep_first
from gpm_tf.core.recording.survey import Survey, Target
from gpm_tf.core.subspace import Moment, Statistics

# The curvature is estimated from at least this many gradients. Each draw of random errors at the
# outputs gives one for each position of an example, and if batches are few, each draws repeatedly.
GRADIENTS = 16
# One batch draws errors at most this many times.
MAX_DRAWS = 8
# If a gradient overflows in float16, the errors are multiplied by this.
SHRINKING = 2**-10

# An output's scores, its kind, the weight of its loss and its mask, as
# `outputs.draw_output_gradients` takes them.
Scored = tuple[Tensor, str, float, np.ndarray | None]


class DataPass:
    """One reading of the data. Call `read`, then `finish`, then `yield_statistics`.

    Args:
        survey: What the whole update records.
        targets: The matrices that this pass records.
        workers: The processes that record together.
        conceals: See `Survey`.
        share: The share of the distinct examples to run the model on.
        warns: Whether to give the warnings that a later pass would only repeat.

    Attributes:
        lookups: What has been seen of the ids that the model looks up.
        answers: The outputs that rehearsal can hold, by their index.
        examples: How many the model has run on. After `finish`, on all workers together.
        dropped: How many others were read, likewise.
        input_spec: See `Recording`, also for `called` and `tied`, which `finish` sets.
    """

    def __init__(
        self,
        survey: Survey,
        targets: list[Target],
        workers: Workers,
        conceals: bool,
        share: float = 1.0,
        warns: bool = True,
    ) -> None:
        seed = survey.request.seed
        watched = survey.model if conceals else None
        self.lookups = Lookups(watched, seed)
        self.answers: dict[int, Answer] = {}
        self.examples = 0
        self.dropped = 0
        self.input_spec: Any = None
        self._survey = survey
        self._targets = targets
        self._workers = workers
        self._conceals = conceals
        self._share = share
        self._warns = warns
        self._rng = np.random.default_rng(seed)
        self._input_sums = InputSums(targets, survey.request, not workers.several, conceals)
        self._gradient_sums = {
            target: GradientSum(target, self._rng)
            for target in targets
            if survey.rule.needs_errors and not target.site.quantized
        }
        # The weights whose gradients are summed, by their ids.
        self._weights = {
            id(part.variable): part.variable
            for target in self._gradient_sums
            for part in target.site.parts
        }
        self._capture = Capture(survey.model, self._input_sums.layers)
        self._sieve = Sieve(self.lookups, self._capture.run_quietly, seed)
        self._outputs: list[outputs.Output] | None = None
        self._chain = Chain(survey.model)
        self._padding = BatchPadding(survey.model)
        self._has_float16 = any(layer.compute_dtype == "float16" for layer in survey.layers)

    def read(self, batches: Iterator[Any], count: int | None, recorder: Recorder | None) -> None:
        """Reads the batches, whose `count` may be unknown, and shows each to the `recorder`."""
        distinct = Distinct(batches, self._share, self._survey.request.seed)
        if self._conceals:
            batches = self._sift(distinct)
        padded = None
        with self.lookups.hooks(), self._capture.hooks():
            for number, batch in enumerate(batches, 1):
                self.lookups.next_batch()
                if not self.examples and all(map(ops.is_tensor, tree.flatten(batch))):
                    self.input_spec = tree.map_structure(
                        lambda leaf: keras.KerasTensor([None, *leaf.shape[1:]], leaf.dtype), batch
                    )
                # A stream of unknown length is taken to be half read.
                expected_batches = math.ceil(self._share * count) if count else 2 * number
                size = size_of(batch)
                padded = self._padding.pad(batch, previous=padded)
                traced = self._add_batch(padded, size, expected_batches)
                predictions = tree.map_structure(backend.concrete, traced)
                if recorder is not None:
                    undisguised = self.lookups.undisguised if self.lookups else None
                    with self._capture.muted():
                        recorder.add(padded, size, predictions, self.answers, undisguised)
                self.examples += size
        if self._conceals:
            self.dropped = distinct.examples - self.examples

    def _sift(self, distinct: Distinct) -> Iterator[Any]:
        """Returns the batches without what would give an example away."""
        if is_stateful(self._survey.model):
            # Each row goes on in the next batch, so none can be dropped.
            return (batch for batch, _ in self._sieve.sift(distinct))
        marked = self._sieve.sift((batch, marks) for batch, marks in distinct if marks.any())
        return keep_marked(marked, whole=not takes_any_batch(self._survey.model))

    def _add_batch(self, batch: Any, size: int, expected_batches: int) -> Any:
        """Adds a batch's first `size` examples to the sums, and returns its outputs."""
        weights = list(self._weights.values())
        predictions = None
        scored: list[Scored] = []

        def run(values: list[Tensor]) -> list[Tensor]:
            nonlocal predictions
            predictions = self._capture.run(batch, list(zip(weights, values, strict=True)))
            if weights:
                scored.extend(self._score(predictions))
            return [scores for scores, *_ in scored]

        pullback = backend.differentiate(run, weights)
        calls = self._capture.calls(batch, predictions)
        unpadded = scored
        if size < size_of(batch):
            calls = [(layer, keep_first(call, size)) for layer, call in calls]
            unpadded = first_examples(scored, size)
        rows = self._input_sums.add(calls, self.examples, size)
        if not scored:
            return predictions

        positions = max(math.prod(scores.shape[:-1] or scores.shape) for scores, *_ in unpadded)
        draws = min(MAX_DRAWS, math.ceil(GRADIENTS * size / max(1, positions * expected_batches)))
        for _ in range(draws):
            errors = self._draw_errors(scored, unpadded)
            scaled, factor = self._pull_back(pullback, errors)
            gradients = dict(zip(self._weights, scaled, strict=True))
            for target, gradient_sum in self._gradient_sums.items():
                if gradients[id(target.site.kernel.variable)] is not None:
                    matrix = _assemble_gradient(target, gradients)
                    gradient_sum.add(matrix, factor**-2 / draws, rows.get(target, positions))
        return predictions

    def _draw_errors(self, scored: list[Scored], unpadded: list[Scored]) -> list[Tensor]:
        """Draws errors for each output. The examples that only pad the batch get none."""
        errors = []
        for (scores, *_), arguments in zip(scored, unpadded, strict=True):
            drawn = outputs.draw_output_gradients(*arguments, self._rng)
            if drawn.shape != tuple(scores.shape):
                missing = np.subtract(scores.shape, drawn.shape)
                drawn = np.pad(drawn, [(0, count) for count in missing])
            errors.append(ops.cast(drawn, scores.dtype))
        return errors

    def _pull_back(self, pullback: Pullback, errors: list[Tensor]) -> tuple[list[Tensor], float]:
        """Returns the gradients times a factor that keeps them within float16, and that factor."""
        gradients = pullback(errors)
        if not self._has_float16:
            return gradients, 1.0
        arrays = (backend.to_numpy(gradient) for gradient in gradients if gradient is not None)
        if all(np.isfinite(array).all() for array in arrays):
            return gradients, 1.0
        return pullback([error * SHRINKING for error in errors]), SHRINKING

    def _score(self, predictions: Any) -> list[Scored]:
        """Returns the scores of each output that has a gradient, and notes the `answers`."""
        tensors = {
            index: tensor
            for index, tensor in enumerate(tree.flatten(predictions))
            if outputs.is_scored(tensor)
        }
        if self._outputs is None:
            survey = self._survey
            self._outputs = outputs.describe(survey.model, predictions, survey.request.outputs)
            if self._warns:
                _warn_of_unknown_kinds([self._outputs[index] for index in tensors])
        scored = []
        self.answers = {}
        heads = self._chain.heads(len(self._outputs))
        for index, tensor in tensors.items():
            output = self._outputs[index]
            kind = output.kind or "regression"
            width = self._chain.width(index)
            if index < len(heads) and heads[index] is not None:
                if width != tensor.shape[-1]:
                    width = None
                position = heads[:index].count(heads[index])
                self.answers[index] = Answer(
                    str(id(heads[index])), position, kind, output.weight, width, output.trained
                )
            mask = self._capture.mask_of_output(tensor)
            scored.append((outputs.scores(tensor, kind), kind, output.weight, mask))
        return scored

    def finish(self) -> None:
        """Agrees with the other workers on what has been read."""
        failed, examples = self._workers.sum([0.0, self.examples])
        if failed:
            raise ValueError("The memory update failed on another worker. The memory is unchanged.")
        if not examples:
            raise ValueError("The data is empty. Pass examples of the task that was just learned.")
        self.examples = int(examples)
        self.dropped = int(self._workers.sum([self.dropped])[0])
        self.lookups.agree(self._workers)
        layers = self._survey.layers
        weights = [weight for layer in layers for weight in internals.own_weights(layer).values()]
        self.called = self._unite(self._capture.called, layers)
        self.tied = self._unite(self._capture.outsiders, weights)

    def _unite(self, seen_ids: set[int], candidates: list[Any]) -> frozenset[int]:
        """Returns the ids of the candidates that any worker has seen. Ids differ by process."""
        ids = list(map(id, candidates))
        return frozenset(
            itertools.compress(ids, self._workers.sum([key in seen_ids for key in ids]))
        )

    def yield_statistics(self) -> Iterator[tuple[Target, Statistics]]:
        """Yields each target that the data reached, and releases its sums."""
        reused = self.tied | self._survey.shared
        matrices = _count_matrices(self._survey.targets)
        loose = (([target], None) for target in self._targets if target.loose)
        for group, summed in itertools.chain(self._input_sums.take(), loose):
            group = list(filter(self._was_reached, group))
            if not group:
                continue
            inputs = None
            rows = 0.0
            shared = 0.0
            left_out = 0
            if summed is not None:
                summed = self._pool_sum(group[0], summed)
                inputs = self._hide_counts(group[0], _conceal_sum(group[0], summed))
                rows = summed.rows
                shared = float(np.square(summed.total).sum() / max(rows, 1))
                left_out = summed.left_out + self._sieve.left_out
            del summed
            measured = {target: self._take_gradient_moments(target) for target in group}
            mass = np.asarray(sum(moments[0].energy() for moments in measured.values() if moments))
            for target in group:
                errors, row_energies = measured.pop(target) or (None, None)
                weights = _read_weights(target)
                is_reused = any(id(variable) in reused for variable in target.site.variables)
                if errors and row_energies and (target.site.lookup or is_reused):
                    # Inputs are not all that this matrix is used on, so its gradients stand in.
                    input_factor = self._hide_counts(target, row_energies)
                    trace = errors.energy()
                elif inputs is not None and id(target.site.kernel.variable) not in reused:
                    input_factor = inputs
                    trace = mass
                else:
                    continue
                statistics = Statistics(input_factor, rows, self.examples, weights, errors, trace)
                yield (
                    target,
                    dataclasses.replace(
                        statistics, matrices=matrices, shared=shared, left_out=left_out
                    ),
                )

    def _was_reached(self, target: Target) -> bool:
        return id(target.layer) in self.called or id(target.site.kernel.variable) in self.tied

    def _hide_counts(self, target: Target, moment: Moment) -> Moment:
        """Blurs the energies of a table's rows, which count each id. Other moments stay."""
        if not self._conceals or moment.form != "counts" or moment.dim == 1:
            return moment
        energies = moment.values
        vocabulary = self.lookups.vocabulary_of(target.layer)
        if vocabulary and target.site.lookup and len(vocabulary.uses) == moment.dim:
            energies = vocabulary.even_out(energies)
        return Moment("counts", tokens.coarsen(energies))

    def _take_gradient_moments(self, target: Target) -> tuple[Moment, Moment] | None:
        """Returns the mean of ∇ᵀ∇, and the energy in each row of ∇, if any gradient arrived."""
        gradient_sum = self._gradient_sums.pop(target, None)
        if gradient_sum is None or not self._workers.sum([gradient_sum.reached])[0]:
            return None
        errors = self._pool_moment(target, gradient_sum.moment())
        row_energies = self._pool_moment(target, Moment("counts", gradient_sum.row_energies))
        return errors.scaled(1 / self.examples), row_energies.scaled(1 / self.examples)

    def _pool_sum(self, target: Target, local: Summed) -> Summed:
        """Adds up the input sums of all workers."""
        add_up = self._workers.sum
        rows, left_out = add_up([local.rows, local.left_out])
        powers = None if local.powers is None else add_up(local.powers)
        moment = self._pool_moment(target, local.moment)
        return Summed(moment, rows, add_up(local.total), powers, int(left_out))

    def _pool_moment(self, target: Target, moment: Moment) -> Moment:
        """Adds up the moments of all workers."""
        if not self._workers.several:
            return moment
        with explaining_size(target):
            moment = moment.expanded()
        return Moment(moment.form, self._workers.sum(moment.values), self._workers.sum(moment.lost))


def _warn_of_unknown_kinds(described: list[outputs.Output]) -> None:
    unknown = [f"'{output.name}'" for output in described if not output.kind]
    if unknown:
        warn(
            f"Neither a compiled loss nor an activation tells what the output "
            f"{join_names(unknown)} is, so it is protected as a regression. Compile the model "
            f"with its loss, or pass `outputs=` as one of {outputs.KINDS}."
        )


def _count_matrices(targets: list[Target]) -> int:
    """Counts the matrices with known inputs that train, or all of them if none trains."""
    sites = [target.site for target in targets if not target.loose]
    training = sum(any(variable.trainable for variable in site.variables) for site in sites)
    return training or max(1, len(sites))


def _conceal_sum(target: Target, summed: Summed) -> Moment:
    """Returns the moment of a matrix's inputs, as the rule may see it."""
    if summed.powers is None or not summed.rows:
        return summed.moment
    with explaining_size(target):
        return conceal(summed.moment, summed.total, summed.rows, summed.powers)


def _assemble_gradient(target: Target, gradients: dict[int, Any]) -> np.ndarray:
    """Joins the gradients of a site's kernel and bias into one matrix `[groups, d, out]`."""
    blocks = []
    for part in target.site.parts:
        gradient = gradients[id(part.variable)]
        if gradient is None:
            blocks.append(part.to_matrix(np.zeros(part.variable.shape, np.float32)))
        else:
            blocks.append(part.to_matrix(backend.to_numpy(gradient)))
    matrix = np.concatenate(blocks, axis=1) if len(blocks) > 1 else blocks[0]
    return matrix.astype(np.promote_types(matrix.dtype, np.float32), copy=False)


def _read_weights(target: Target) -> np.ndarray | None:
    """Returns a target's matrix, or `None` if it is quantized. Raises if it is not finite."""
    weights = target.site.matrix()
    if not np.isfinite(weights).all():
        raise ValueError(
            f"'{target.path}' holds NaN or infinity: training diverged. The memory is unchanged."
        )
    if target.site.quantized:
        return None
    return weights
