"""Notices training that a memory was meant to protect, and would not."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from typing import Any

from gpm_tf.adapters import internals
from gpm_tf.adapters.internals import variable_key
from gpm_tf.memory import marks, tracing
from gpm_tf.memory.binding import BINDINGS, Binding
from gpm_tf.memory.marks import Mark
from gpm_tf.memory.records import SKIPPED, Layers, keys_of, listed, warn

_FOR_A_COPY = (
    "Pass `memory=old_optimizer.memory` to GPMOptimizer and call `memory.attach(model)`, or read "
    "the memory from a file with `ProjectionMemory.load`."
)


def check_weights(
    binding: Binding, layers: Layers, variables: Sequence[Any], expected: Sequence[Mark] = ()
) -> None:
    """Warns of weights that were protected, or are copies of such, and that a memory lacks.

    Args:
        binding: The memory that is about to be used.
        layers: What it holds.
        variables: The weights that it is used on.
        expected: The marks of the memory that the optimizer's config was taken from.
    """
    known = keys_of(layers)
    unknown = [variable for variable in variables if variable_key(variable) not in known]
    if theirs := [variable for variable in unknown if marks.is_protected(variable)]:
        warn(
            f"{_names(theirs)} were protected by another memory, which this optimizer does not "
            "have. To keep the protection, use GPMOptimizer(..., memory=old_optimizer.memory)."
        )
    elif copies := _marked(unknown, expected) or _copied_from_others(binding, unknown):
        warn(
            f"{_names(copies)} are copies of protected weights, but their memory did not come with "
            f"them, as after `clone_model`, `set_weights` or an .h5 file. {_FOR_A_COPY}"
        )
    elif unknown and (copies := _marked(unknown, marks.marks_of(layers))):
        warn(
            f"{_names(copies)} hold copies of protected weights, and are not protected themselves. "
            "To give a layer more outputs or rows, use `gpm_tf.widen`. For a copy of the whole "
            "model, call `memory.attach(model)`. Ignore this if the copies are meant to learn "
            "freely."
        )


def check_step(binding: Binding, variables: Sequence[Any], expected: Sequence[Mark]) -> None:
    """Runs every check on an optimizer's variables, before its first step with this memory."""
    binding.prepare()
    models, keys = tracing.enclosing_models(), set(map(variable_key, variables))
    for model in models:
        binding.follow_widened(model)
    known = keys_of(binding.installed)
    if known and models and known.isdisjoint(keys | set(map(variable_key, models[0].weights))):
        raise ValueError(
            f"The memory belongs to another model: it covers no weight of '{models[0].name}'. To "
            "move it to a copy of its model, call `memory.attach(model)`."
        )
    check_weights(binding, binding.installed, variables, expected)
    if known and not models and known.isdisjoint(keys):
        warn("The memory covers none of the variables being trained. Is it another model's?")
    skipped = [
        weights[key]
        for bound in binding.installed.values()
        for weights in [internals.own_weights(bound.layer)]
        for key, treatment in bound.treatment().items()
        if treatment == ("free", SKIPPED) and variable_key(weights[key]) in keys
    ]
    if skipped:
        warn(
            f'{_names(skipped)} are being trained, but `include="trainable"` did not record them: '
            "they were frozen then. Freeze them again, or record the old data once more."
        )
    matrices = [m for b in binding.installed.values() for s, m in b.sites() if not s.quantized]
    if binding.rule.needs_errors and matrices and not any(m.curvature for m in matrices):
        warn(
            "The memory was recorded under another rule, which goes on protecting those tasks: the "
            "anchored rule starts with the next update. To anchor them, record their data into "
            'ProjectionMemory(rule="anchored").'
        )
    if binding.unrecorded:
        warn(
            "These weights were saved during a `fit`, before `UpdateMemory` recorded its task, so "
            "that task is not protected. Call `update_memory` on its data before training on "
            "another. `EarlyStopping(restore_best_weights=True)` and a save after `fit` avoid this."
        )


def _names(variables: Sequence[Any]) -> str:
    return listed([getattr(variable, "path", variable.name) for variable in variables], 3)


def _marked(variables: Sequence[Any], candidates: Sequence[Mark]) -> list[Any]:
    return [v for v in variables if len(v.shape) > 1 and any(m.is_on(v) for m in candidates)]


def _copied_from_others(binding: Binding, variables: Sequence[Any]) -> list[Any]:
    """Looks only at memories of trained models: two fresh models with one seed are no copies."""

    def found() -> list[Any]:
        shapes = {tuple(variable.shape) for variable in variables}
        candidates = [
            mark
            for other in list(BINDINGS)
            if other is not binding and other.tasks and _was_trained(other)
            for mark in marks.marks_of(other.installed)
            if tuple(mark.shape) in shapes
        ]
        return _marked(variables, candidates)

    if not variables or not found():
        return []
    gc.collect()  # A memory that its user has dropped does not count.
    return found()


def _was_trained(binding: Binding) -> bool:
    optimizers = [getattr(root, "optimizer", None) for root in binding.roots]
    counters = [internals.tf_variable(one.iterations) for one in optimizers if one is not None]
    return binding.in_use or any(int(getattr(c, "values", [c])[0]) for c in counters)
