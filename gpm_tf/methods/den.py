"""Dynamically Expandable Networks (Yoon et al., ICLR 2018). A filter counts as a unit."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from gpm_tf.architectures import Architecture
from gpm_tf.benchmarks import Task, TaskSpec
from gpm_tf.methods.parts import checks
from gpm_tf.methods.parts.growing import Assembled, Growing, Stack
from gpm_tf.methods.parts.masking import MaskedStep
from gpm_tf.training import Trainer, score


@dataclasses.dataclass
class DEN(Growing):
    """For each task: retrains the units that it uses, adds units, and splits those that drifted.

    It selects the units whose outgoing weights are at least the layer's average, where the paper
    takes all that are not zero. It splits those that drifted most, where the paper's code takes the
    least. The last training of a task leaves old units fixed.

    Args:
        units: The most that expansion adds to a layer, and splitting too: one number, or one per
            layer.
        l1: After each step, sparse weights move this far towards zero.
        l2: The weight of ½ ‖W‖² while retraining and expanding.
        group_lasso: After each step, a new unit's incoming weights shrink by this length.
        pull: The weight of ½ ‖W - W_old‖² while old units are retrained.
        loss_threshold: Units are added if the training loss is above this after retraining.
        split_threshold: A unit is split if its incoming weights moved further than this. Beyond
            `units` splits it is put back without a copy, so no task moves an old unit further.
    """

    units: int | Sequence[int] = 10
    l1: float = 1e-5
    l2: float = 1e-4
    group_lasso: float = 1e-3
    pull: float = 0.5
    loss_threshold: float = 0.01
    split_threshold: float = 0.05
    name = "den"

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self)[1:]:
            checks.amount(field.name, getattr(self, field.name))

    def build(self, architecture: Architecture, specs: Sequence[TaskSpec], seed: int) -> None:
        super().build(architecture, specs, seed)
        counts = checks.per_layer("units", self.units, len(architecture.widths))
        self._most = [checks.count("units", count, 0) for count in counts]

    def start(self, task: Task, trainer: Trainer) -> Stack:
        assembled = self.assemble(self.fresh(task, self._architecture.widths), task)
        everything = assembled.read().newer_than([0] * len(self._most))
        trainer.fit(_Step(assembled, everything, l1=self.l1, l2=self.l2), task)
        return assembled.read()

    def grow(self, task: Task, trainer: Trainer) -> Stack:
        assembled = self._retrain_selected(task, trainer)
        loss = score(assembled.model, task.train, max(trainer.evaluation_batch_size, 64)).loss
        stack = assembled.read()
        if trainer.cluster.agreed([loss])[0] > self.loss_threshold and any(self._most):
            stack = self._expand(stack, task, trainer)
        stack = split(stack, self.layers, self._most, self.split_threshold)
        assembled = self.assemble(stack, task)
        # Old units stay fixed now, since nothing would check their drift again.
        trainer.fit(_Step(assembled, stack.newer_than(self.stamps[-1]), l2=self.l2), task)
        return assembled.read()

    def _retrain_selected(self, task: Task, trainer: Trainer) -> Assembled:
        stack = self.widened(task, [0] * len(self._most))
        assembled = self.assemble(stack, task)
        for layer in assembled.model.layers[:-1]:
            layer.trainable = False
        head_only = _Step(assembled, stack.newer_than(stack.widths), l1=self.l1)
        trainer.fit(head_only, task, epochs=math.ceil(trainer.epochs / 10))
        for layer in assembled.model.layers:  # Setting it on the model does not reach them.
            layer.trainable = True
        masks = selected(assembled.read())
        trainer.fit(_Step(assembled, masks, l2=self.l2, pull=self.pull, anchors=self.layers), task)
        return assembled

    def _expand(self, stack: Stack, task: Task, trainer: Trainer) -> Stack:
        wider = self.widened(task, self._most, stack)
        assembled = self.assemble(wider, task)
        masks = wider.newer_than(stack.widths)
        step = _Step(assembled, masks, l1=self.l1, l2=self.l2, group_lasso=self.group_lasso)
        trainer.fit(step, task)
        wider = assembled.read()
        alive = [
            array.any(axis=(0, 1)) | (np.arange(array.shape[2]) < width)
            for array, width in zip(wider.arrays, stack.widths, strict=False)
        ]
        return wider.keeping(alive)


def selected(stack: Stack) -> list[np.ndarray]:
    """Returns masks of the subnetwork that the head relies on.

    From the head down, a unit is selected if its weights into the selected units above are at least
    as large as the layer's average. An L1 penalty leaves too few exact zeros to select by those.
    """
    masks, units = [], np.ones(stack.arrays[-1].shape[2], bool)
    for array in reversed(stack.arrays):
        sizes = np.abs(array[:, :, units]).sum(axis=(0, 2), dtype=np.float64)
        inputs = (sizes >= min(sizes.mean(), sizes.max())) | (array is stack.arrays[0])
        masks.append(np.broadcast_to(inputs[:, None] & units, array.shape))
        units = inputs
    masks[0] = np.ones_like(masks[0])  # The whole head learns.
    return masks[::-1]


def split(stack: Stack, old: list[np.ndarray], most: list[int], threshold: float) -> Stack:
    """Puts back the old units that drifted, and appends those that drifted most as they became."""
    arrays = [array.copy() for array in stack.arrays]
    for layer, (before, limit) in enumerate(zip(old, most, strict=True)):
        array, (_, inputs, units) = arrays[layer], before.shape
        drift = np.sqrt(np.square(array[:, :inputs, :units] - before).sum(axis=(0, 1)))
        chosen = [unit for unit in np.argsort(-drift)[:limit] if drift[unit] > threshold]
        arrays[layer] = array = np.concatenate([array, array[:, :, chosen]], axis=2)
        drifted = np.flatnonzero(drift > threshold)
        array[:, :inputs, drifted] = before[:, :, drifted]
        # This task's own units read the copy from now on, and older ones the original.
        above = arrays[layer + 1]
        first_new = old[layer + 1].shape[2] if layer + 1 < len(old) else 0
        outgoing = above[:, chosen].copy()
        outgoing[:, :, :first_new] = 0
        above[:, chosen, first_new:] = 0
        arrays[layer + 1] = np.concatenate([above, outgoing], axis=1)
    return Stack(arrays)


class _Step(MaskedStep):
    def __init__(
        self,
        assembled: Assembled,
        masks: list[np.ndarray],
        l1: float = 0,
        l2: float = 0,
        group_lasso: float = 0,
        pull: float = 0,
        anchors: Sequence[np.ndarray] = (),
    ) -> None:
        super().__init__(assembled.model, [p for p in assembled.pair(masks) if p[0].trainable])
        self._kernels = [kernel for kernel in assembled.kernels if kernel.trainable]
        self._l1, self._l2, self._group_lasso, self._pull = l1, l2, group_lasso, pull
        self._anchors = [tf.constant(anchor) for anchor in anchors]

    def penalty(self) -> tf.Tensor | None:
        terms = [self._l2 * tf.nn.l2_loss(kernel) for kernel in self._kernels if self._l2]
        for kernel, anchor in zip(self._kernels, self._anchors, strict=False):
            positions, inputs, units = anchor.shape
            old_part = tf.reshape(kernel, [positions, -1, kernel.shape[-1]])[:, :inputs, :units]
            terms.append(self._pull * tf.nn.l2_loss(old_part - anchor))
        return tf.add_n(terms) if terms else None

    def shrink(self) -> None:
        for kernel in self._kernels if self._l1 or self._group_lasso else ():
            value = tf.convert_to_tensor(kernel)
            value -= tf.clip_by_value(value, -self._l1, self._l1)
            if self._group_lasso and kernel is not self._kernels[-1]:
                lengths = tf.sqrt(tf.reduce_sum(value * value, list(range(len(value.shape) - 1))))
                value *= tf.math.divide_no_nan(tf.nn.relu(lengths - self._group_lasso), lengths)
            kernel.assign(value)
