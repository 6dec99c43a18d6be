"""Takes one task out of a memory. It changes nothing."""

from __future__ import annotations

import dataclasses

import numpy as np

from gpm_tf.core.anchored.tasks import Task, Tasks
from gpm_tf.core.memory.state import BoundLayer, LayerMemory, Layers
from gpm_tf.core.messages import listed
from gpm_tf.core.subspace import Factor

# Factors that several matrices share, by the ids of the vectors and the values that they had.
# A widened factor has the values of the narrow one, and other vectors.
_Scaled = dict[tuple[int, int], Factor]


def without(layers: Layers, tasks: Tasks, name: str) -> tuple[Layers, Tasks]:
    """Returns the memory without a task's record, and without its share of each curvature."""
    names = [task.name for task in tasks]
    if name not in names:
        raise ValueError(f"The memory has no task {name!r}. It has: {listed(names, 30) or 'none'}.")
    place = names.index(name)
    task, others = tasks[place], [*tasks[:place], *tasks[place + 1 :]]
    if not others:
        return {}, ()
    if not task.anchored:
        raise ValueError(
            f"Task {name!r} was recorded by projection, whose bases all tasks share. "
            'Only a task that rule="anchored" has recorded can be forgotten by itself.'
        )
    if others[place:] and not task.continues:  # The rest of a task that came in parts stays a task.
        others[place] = dataclasses.replace(others[place], continues=False)
    others[:place] = (dataclasses.replace(t, awaits_repair=True) for t in others[:place])
    scaled: _Scaled = {}
    return {key: _layer(one, task, others, scaled) for key, one in layers.items()}, tuple(others)


def _layer(bound: BoundLayer, task: Task, others: list[Task], scaled: _Scaled) -> BoundLayer:
    """`scaled` has the factors that were scaled already, since several matrices may share one."""
    memory = bound.memory
    users = [one for one in others if memory.name in one.anchored]
    if memory.name not in task.anchored or not all(one.can_be_rehearsed for one in users):
        return bound  # A task without stand-ins has only the pull, which must not get weaker.
    if not users:
        matrices = {
            name: dataclasses.replace(matrix, curvature=None)
            for name, matrix in memory.matrices.items()
            if matrix.subspace.ranks.any()
        }
        left = (
            dataclasses.replace(memory, matrices=matrices) if matrices else LayerMemory(memory.name)
        )
        return dataclasses.replace(bound, memory=left)
    total = sum(matrix.trace for matrix in memory.matrices.values())
    share = 1 - task.traces.get(memory.name, total / (len(users) + 1)) / (total or 1)

    def smaller(factor: Factor) -> Factor:
        new = factor.scaled(np.full(len(factor.rest), max(share, 1e-12)))
        return scaled.setdefault((id(factor.vectors), id(factor.values)), new)

    matrices = {}
    for name, matrix in memory.matrices.items():
        if old := matrix.curvature:
            new = dataclasses.replace(old, inputs=smaller(old.inputs), outputs=smaller(old.outputs))
            matrices[name] = dataclasses.replace(matrix, curvature=new)
    return bound.with_matrices(matrices)
