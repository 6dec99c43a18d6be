"""Decides what becomes of the weights that an update cannot protect: frozen, or left free."""

from __future__ import annotations

import dataclasses

from gpm_tf.core.backend import internals
from gpm_tf.core.memory.state import BoundLayer, LayerMemory
from gpm_tf.core.messages import join_names, warn
from gpm_tf.core.recording.record import Recording
from gpm_tf.core.recording.survey import (
    LEARNED_INPUT,
    NORMALISATION,
    NOT_TRAINED,
    TIED,
    Survey,
    Target,
)


def freeze_or_free(
    before: BoundLayer, grown: list[Target], survey: Survey, recording: Recording, policy: str
) -> LayerMemory:
    """Decides which of a layer's weights are frozen or free. A protected weight stays protected.

    `grown` has the layer's matrices that this update has recorded.
    """
    frozen = dict(before.memory.frozen)
    free = {}
    earlier = before.treatment()
    obstacles = _find_obstacles(before, grown, survey, recording)
    anchored = {id(target.site.kernel.variable) for target in grown if target.loose}
    for key, weight in internals.own_weights(before.layer).items():
        if key in frozen or id(weight) in anchored:
            continue
        if id(weight) in survey.left_out:
            reason = survey.left_out[id(weight)]
        elif id(before.layer) not in recording.called and id(weight) not in recording.tied:
            reason = "not reached by the data"
        elif id(weight) not in obstacles:
            continue
        else:
            reason = obstacles[id(weight)]
            if policy != "free" or reason == NOT_TRAINED:
                frozen[key] = reason
                continue
        treatment, _ = earlier[key]
        if treatment == "free":
            free[key] = reason
    return dataclasses.replace(before.memory, frozen=frozen, free=free)


def _find_obstacles(
    bound: BoundLayer, grown: list[Target], survey: Survey, recording: Recording
) -> dict[int, str]:
    """Maps the id of each weight of a layer that cannot be projected to the reason."""
    tied = recording.tied | survey.shared
    weight_ids = list(map(id, internals.own_weights(bound.layer).values()))
    obstacles = {}
    for weight_id in weight_ids:
        if weight_id in survey.obstacles:
            obstacles[weight_id] = survey.obstacles[weight_id]
        elif weight_id in tied and not survey.rule.needs_errors:
            obstacles[weight_id] = TIED
    # A bias or LoRA factor has no obstacle of its own when its kernel could not be recorded.
    fallback = next(iter(obstacles.values()), TIED)
    covered = {id(variable) for target in grown for variable in target.site.variables}
    return dict.fromkeys(set(weight_ids) - covered, fallback) | obstacles


def report_frozen(frozen: dict[str, str], policy: str) -> None:
    """Raises if the policy forbids freezing. Otherwise it warns, unless the reason is usual."""
    if frozen and policy == "error":
        names = join_names([f"{name} ({reason})" for name, reason in frozen.items()])
        raise ValueError(
            f"These weights cannot be projected: {names}. Exclude them, register an adapter, or "
            "use ProjectionMemory(unprojectable='freeze'). The memory is unchanged."
        )
    usual = NORMALISATION, LEARNED_INPUT
    unusual = [f"{name} ({reason})" for name, reason in frozen.items() if reason not in usual]
    if unusual:
        warn(f"These weights cannot be projected, so they stop learning: {join_names(unusual)}.")
