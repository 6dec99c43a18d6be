"""Takes one task out of a memory. It changes nothing."""

from __future__ import annotations

import dataclasses

import numpy as np

from gpm_tf.core.anchored.tasks import Task, Tasks
from gpm_tf.core.memory.state import BoundLayer, LayerMemory, Layers
from gpm_tf.core.messages import join_names
from gpm_tf.core.subspace import Factor

# The scaled factors, by the ids of the vectors and the values that they had, so that matrices which
# shared a factor go on sharing it. Both ids are needed: a widened factor has the values of the
# narrow one, and other vectors.
_ScaledFactors = dict[tuple[int, int], Factor]


def forget_task(layers: Layers, tasks: Tasks, name: str) -> tuple[Layers, Tasks]:
    """Returns the memory without a task's record, and without its share of each curvature."""
    names = [task.name for task in tasks]
    if name not in names:
        raise ValueError(
            f"The memory has no task {name!r}. It has: {join_names(names, 30) or 'none'}."
        )
    index = names.index(name)
    task = tasks[index]
    earlier = [dataclasses.replace(other, awaits_repair=True) for other in tasks[:index]]
    later = list(tasks[index + 1 :])
    if not earlier and not later:
        return {}, ()
    if not task.anchored:
        raise ValueError(
            f"Task {name!r} was recorded by projection, whose bases all tasks share. "
            'Only a task that rule="anchored" has recorded can be forgotten by itself.'
        )
    if later and not task.continues:  # The rest of a task that came in parts stays a task.
        later[0] = dataclasses.replace(later[0], continues=False)
    others = (*earlier, *later)
    scaled: _ScaledFactors = {}
    layers = {key: _forget_in_layer(bound, task, others, scaled) for key, bound in layers.items()}
    return layers, others


def _forget_in_layer(
    bound: BoundLayer, task: Task, others: Tasks, scaled: _ScaledFactors
) -> BoundLayer:
    """Shrinks a layer's K-FAC factors by the task's share of their trace.

    The factors are sums over tasks, from which one task's term cannot be taken out exactly.
    """
    memory = bound.memory
    users = [other for other in others if memory.name in other.anchored]
    if memory.name not in task.anchored or not all(user.can_be_rehearsed for user in users):
        return bound  # A task without stand-ins has only the pull, which must not get weaker.
    if not users:
        return dataclasses.replace(bound, memory=_drop_curvatures(memory))
    total = sum(matrix.trace for matrix in memory.matrices.values())
    # Older files do not have each task's trace, so their tasks count as equal.
    task_trace = task.traces.get(memory.name, total / (len(users) + 1))
    kept_share = max(1 - task_trace / (total or 1), 1e-12)

    def shrink(factor: Factor) -> Factor:
        smaller = factor.scaled(np.full(len(factor.rest), kept_share))
        return scaled.setdefault((id(factor.vectors), id(factor.values)), smaller)

    matrices = {}
    for name, matrix in memory.matrices.items():
        if old := matrix.curvature:
            new = dataclasses.replace(old, inputs=shrink(old.inputs), outputs=shrink(old.outputs))
            matrices[name] = dataclasses.replace(matrix, curvature=new)
    return bound.with_matrices(matrices)


def _drop_curvatures(memory: LayerMemory) -> LayerMemory:
    """Keeps only what projection protects. A layer without any of that becomes wholly free."""
    projected = {
        name: dataclasses.replace(matrix, curvature=None)
        for name, matrix in memory.matrices.items()
        if matrix.subspace.ranks.any()
    }
    if not projected:
        return LayerMemory(memory.name)
    return dataclasses.replace(memory, matrices=projected)
