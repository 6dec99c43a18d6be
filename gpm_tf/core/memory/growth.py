"""Makes the new memory from the old one, a task's statistics and a rule. It changes nothing."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any

import keras
import numpy as np

from gpm_tf.core.adapters import vocabularies
from gpm_tf.core.adapters.sites import is_pruned
from gpm_tf.core.anchored import features, stand_ins, tasks
from gpm_tf.core.anchored.tasks import Task, Tasks
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Workers
from gpm_tf.core.memory.reports import SiteReport, UpdateReport, warn_of_limits
from gpm_tf.core.memory.state import BoundLayer, LayerMemory, Layers, current, free_name
from gpm_tf.core.messages import listed, warn
from gpm_tf.core.privacy.concealing import DROPPED_SHARE
from gpm_tf.core.recording.record import Recording
from gpm_tf.core.recording.sums import too_large
from gpm_tf.core.recording.survey import (
    LEARNED_INPUT,
    NORMALISATION,
    NOT_TRAINED,
    TIED,
    PerLayer,
    Survey,
    Target,
    check_max_rank,
    check_threshold,
    per_layer,
    rank_cap,
    rule_per_layer,
)
from gpm_tf.core.subspace import (
    Factor,
    History,
    MatrixMemory,
    Rule,
    Statistics,
    Subspace,
    TooLargeError,
)

# A model's input columns count as unevenly scaled if the typical one has this much less energy.
UNEVEN = 1e3
# Concealing examples may leave this share of the energy outside a basis without a warning.
MOST_LOST = 2 * DROPPED_SHARE
# A network whose signal passes through a few directions, as when most of its ReLUs are off, has
# none to spare, and its layers have much room. So by default a basis takes this many directions,
# up to a third of all. It was chosen on validation images of digits on a bright ground.
FEWEST_DIRECTIONS = 32
# It takes none beyond this share of the inputs' variance.
ALL_BUT_NOISE = 0.9999


@dataclasses.dataclass(frozen=True)
class Growth:
    """The memory after one more task, the report on it, and what the task's batches looked like."""

    layers: Layers
    tasks: Tasks
    report: UpdateReport
    input_spec: Any


def grow(
    old: Layers,
    earlier: Tasks,
    survey: Survey,
    recordings: Iterable[Recording],
    policy: str,
    statistics: bool,
) -> Growth:
    """Returns the new memory, or raises if `policy` forbids it.

    Args:
        old: The layers' memory so far.
        earlier: The tasks so far.
        survey: The model's weights, and the update's settings.
        recordings: One for each pass over the data.
        policy: What becomes of weights that cannot be protected: see `ProjectionMemory`.
        statistics: Whether to keep what `drift` needs.
    """
    layers, workers = _with_all_layers(old, survey), backend.workers(survey.model.weights[0])
    first = next((target for target in survey.targets if not target.loose), None)
    twins: dict[Hashable, tuple[MatrixMemory, MatrixMemory]] = {}
    grown: dict[Target, MatrixMemory] = {}
    rows: dict[Target, SiteReport] = {}
    traces = collections.defaultdict[str, float](float)
    name, learned, left_out = tasks.free_name(earlier, survey.request.name), False, 0
    pruned: list[str] = []
    for recording in recordings:
        inputs = None
        for target, seen in recording.statistics:
            bound = layers[id(target.layer)]
            if _is_frozen(bound, target):
                continue
            left_out = max(left_out, seen.left_out)
            if seen.inputs is not inputs:  # Those that share inputs come one after another.
                inputs, twins = seen.inputs, {}
            before = bound.memory.matrices.get(target.site.name) or _empty(target, seen)
            key = _input_side(before), target.threshold, repr(target.rule), seen.errors is None
            twin = twins[key][1] if key in twins else None
            grown[target] = after = _agreed(
                _matrix(target, before, seen, twin, statistics), workers
            )
            twins[key] = before, after
            if after.curvature and after.curvature is not before.curvature:
                traces[bound.memory.name] += after.trace - before.trace
                old_anchor = before.curvature.anchor if before.curvature else np.zeros(0)
                learned = learned or not np.array_equal(old_anchor, after.curvature.anchor)
            if not after.is_vector:
                path, spaces = (
                    f"{bound.memory.name}/{target.site.name}",
                    (before.directions, after.directions),
                )
                limits = target.threshold, None if after.curvature else target.cap
                row = SiteReport.of(path, *spaces, inputs, *limits)
                rows[target] = dataclasses.replace(
                    row,
                    anchored=after.curvature is not None,
                    room=seen.variance_outside(before.subspace),
                )
            if not after.curvature:
                _warn_of_lost_energy(target, seen)
            is_projected = not after.curvature and seen.weights is not None
            if is_projected and is_pruned(backend.to_numpy(target.site.kernel.variable)):
                pruned.append(target.path)
            if target is first:
                _warn_of_uneven_columns(target, after.directions, seen)

    newly_frozen: dict[str, str] = {}
    for layer in survey.layers:
        bound, own = layers[id(layer)], {t: m for t, m in grown.items() if t.layer is layer}
        memory = _treated(bound, list(own), survey, recording, policy)
        newly_frozen.update(
            (f"{memory.name}/{key}", reason)
            for key, reason in memory.frozen.items()
            if key not in bound.memory.frozen and reason != NOT_TRAINED
        )
        matrices = {target.site.name: matrix for target, matrix in own.items()}
        layers[id(layer)] = BoundLayer(layer, memory).with_matrices(matrices)
    _report_frozen(newly_frozen, policy)
    if pruned and not earlier:
        warn(
            f"Many entries of {listed(pruned)} are exactly 0. Projected steps will fill them, and "
            'pruning them again would undo the protection. rule="anchored" keeps them at 0.'
        )
    if not any(layers[id(layer)].memory.protects for layer in survey.layers):
        warn("This update protects nothing: every weight is excluded, unused or left free.")
    ordered = tuple(rows[target] for target in survey.targets if target in rows)
    warn_of_limits(ordered)
    names = {str(key): one.memory.name for key, one in layers.items()}
    moved = {name: task.on_layers(names) for name, task in recording.moved.items()}
    earlier = tuple(moved.get(task.name, task) for task in earlier)
    task = recording.task.on_layers(names)
    if not task.has_data and survey.request.name is None and not earlier:
        name = "backbone"
    task = dataclasses.replace(
        task,
        name=name,
        anchored=tuple(traces),
        traces=dict(traces),
        continues=bool(traces) and not learned,
        vocabularies=vocabularies.identified(survey.model),
    )
    records = tasks.within_budget((*earlier, tasks.stamp(task, earlier)))
    rehearsal = _rehearsal(records, task, recording.obstacle) if survey.rehearses else ""
    if survey.rehearses and not task.can_be_rehearsed:
        warn(rehearsal)
    report = UpdateReport(recording.examples, ordered, rehearsal, left_out, name)
    return Growth(layers, records, report, recording.input_spec)


def _rehearsal(records: Tasks, task: Task, obstacle: str) -> str:
    """Says what later training will rehearse."""
    if not task.can_be_rehearsed:
        return f"No inputs of this task are rehearsed, and only the pull protects it: {obstacle}."
    lines = [stand_ins.describe(tasks.rows_of(records))]
    if task.holds_features:
        return f"Later training holds what enters the head.\n{lines[0]}".strip()
    origins = {rows.origin for rows in task.stand_ins}
    if task.held_out and "written" not in origins:
        lines.append(
            f"The features of this task's stand-ins are off by {task.mismatch:.0%} of the real "
            "ones' variance."
        )
    refined = "refined" in origins
    if task.mismatch > (features.POOR_IF_REFINED if refined else features.POOR):
        lines[-1] += " That is poor: to rehearse N real inputs as well, record with `keep=N`."
    return "\n".join(lines)


def _with_all_layers(old: Layers, survey: Survey) -> Layers:
    """Adds the model's new layers, and takes back those that had been superseded."""
    layers = dict(old)
    for layer in survey.layers:
        bound = old.get(id(layer))
        if bound is None or bound.superseded:
            name = free_name(layers, survey.paths[id(layer)])
            memory = dataclasses.replace(bound.memory, name=name) if bound else LayerMemory(name)
            layers[id(layer)] = BoundLayer(layer, memory)
    return layers


def _is_frozen(bound: BoundLayer, target: Target) -> bool:
    weights = internals.own_weights(bound.layer)
    frozen = any(weights.get(key) is target.site.kernel.variable for key in bound.memory.frozen)
    return frozen and not target.site.coarse  # LoRA on it will need its inputs.


def _empty(target: Target, seen: Statistics) -> MatrixMemory:
    site, dtype = target.site, "float32" if seen.weights is None else seen.weights.dtype.name
    return MatrixMemory(Subspace.empty(site.kernel.groups, site.dim, site.lookup, dtype))


def _input_side(matrix: MatrixMemory) -> Hashable:
    """Is equal for two matrices that share all that they remember of their inputs."""
    return (
        id(matrix.subspace.basis) if matrix.subspace.ranks.any() else matrix.subspace.basis.dtype,
        matrix.history and id(matrix.history.moment.values),
        matrix.curvature and id(matrix.curvature.inputs.values),
    )


def _matrix(
    target: Target, old: MatrixMemory, seen: Statistics, twin: MatrixMemory | None, statistics: bool
) -> MatrixMemory:
    if seen.weights is not None:
        old = old.covering(seen.weights)
    threshold = seen.about_the_mean(target.threshold) if target.centred else target.threshold
    new = target.rule.updated(old, seen, threshold, target.cap, twin)
    if target.centred and not (new.curvature or target.site.lookup):
        fewest = min(FEWEST_DIRECTIONS, target.site.dim // 3, target.cap or target.site.dim)
        if new.subspace.ranks.max() < fewest:
            new = target.rule.updated(old, seen, seen.about_the_mean(ALL_BUT_NOISE), fewest, twin)
    # Statistics that miss an earlier task would understate the drift.
    whole = old.history is not None or not old.subspace.ranks.any()
    if not (statistics and whole) or new.curvature or seen.weights is None:
        return dataclasses.replace(new, history=None)
    pooled = twin.history.moment if twin and twin.history else None
    try:
        history = History.of(seen.inputs, seen.weights, old.history, max(seen.rows, 1), pooled)
    except TooLargeError as error:
        raise too_large(target, error) from None
    return dataclasses.replace(new, history=history)


def _agreed(matrix: MatrixMemory, workers: Workers) -> MatrixMemory:
    """Returns the first worker's result. Rounding may differ, and workers would drift apart."""
    if not workers.several:
        return matrix

    def each(*arrays: np.ndarray | None) -> list[Any]:
        return [None if array is None else workers.from_chief(array) for array in arrays]

    subspace, curvature = matrix.subspace, matrix.curvature
    if curvature:
        sides = curvature.inputs, curvature.outputs
        inputs, outputs = (Factor(*each(one.vectors, one.values, one.rest)) for one in sides)
        curvature = dataclasses.replace(curvature, inputs=inputs, outputs=outputs)
    subspace = Subspace(*each(subspace.basis, subspace.importance))
    return dataclasses.replace(matrix, subspace=subspace, curvature=curvature)


def _treated(
    before: BoundLayer, grown: list[Target], survey: Survey, recording: Recording, policy: str
) -> LayerMemory:
    """Decides which of a layer's weights are frozen or free. Protection that one has, it keeps."""
    layer, frozen, free = before.layer, dict(before.memory.frozen), {}
    earlier, tied = before.treatment(), recording.tied | survey.shared
    weights = internals.own_weights(layer)
    obstacles = {
        id(w): TIED for w in weights.values() if id(w) in tied and not survey.rule.needs_errors
    }
    obstacles |= survey.obstacles
    covered = {id(variable) for target in grown for variable in target.site.variables}
    anchored = {id(target.site.kernel.variable) for target in grown if target.loose}
    # A bias or LoRA factor has no obstacle of its own when its kernel could not be recorded.
    fallback = next((obstacles[id(w)] for w in weights.values() if id(w) in obstacles), TIED)
    for key, weight in weights.items():
        obstacle = obstacles.get(id(weight), None if id(weight) in covered else fallback)
        if key in frozen or id(weight) in anchored:
            continue
        if id(weight) in survey.left_out:
            reason = survey.left_out[id(weight)]
        elif id(layer) not in recording.called and id(weight) not in recording.tied:
            reason = "not reached by the data"
        elif obstacle is None:
            continue
        elif policy != "free" or obstacle == NOT_TRAINED:
            frozen[key] = obstacle
            continue
        else:
            reason = obstacle
        if earlier[key][0] == "free":
            free[key] = reason
    return dataclasses.replace(before.memory, frozen=frozen, free=free)


def _report_frozen(frozen: dict[str, str], policy: str) -> None:
    if frozen and policy == "error":
        names = listed([f"{name} ({reason})" for name, reason in frozen.items()])
        raise ValueError(
            f"These weights cannot be projected: {names}. Exclude them, register an adapter, or "
            "use ProjectionMemory(unprojectable='freeze'). The memory is unchanged."
        )
    usual = NORMALISATION, LEARNED_INPUT
    unusual = [f"{name} ({reason})" for name, reason in frozen.items() if reason not in usual]
    if unusual:
        warn(f"These weights cannot be projected, so they stop learning: {listed(unusual)}.")


def _warn_of_lost_energy(target: Target, seen: Statistics) -> None:
    """Notices a matrix so wide that concealing its examples has left much of it unprotected."""
    lost, energy = float(np.sum(seen.inputs.lost)), float(seen.inputs.energy().sum())
    if lost > MOST_LOST * energy:
        warn(
            f"The inputs of '{target.path}' are too few or too sparse to protect without giving "
            f"examples away, so {lost / energy:.0%} of their energy is left unprotected. Record "
            'more examples, or use rule="anchored". A `threshold` protects them as they are.'
        )


def _warn_of_uneven_columns(target: Target, directions: Subspace, seen: Statistics) -> None:
    """Notices a few of the model's input columns that hold all the energy that was protected."""
    if directions.lookup or seen.inputs.form == "counts":
        return
    energies = seen.inputs.diagonal()[:, : target.site.kernel.dim]
    live = energies > 0
    if not live.any() or energies.max() < UNEVEN * np.quantile(energies[live], 0.25):
        return
    shares = directions.protected(seen.inputs)[:, : target.site.kernel.dim][live] / energies[live]
    neglected = (shares < 0.2) & (energies[live] < energies.max() / UNEVEN)
    if neglected.mean() >= 0.25 and directions.ranks.max() <= (~neglected).sum() / 2 + 1:
        warn(
            f"A few inputs of '{target.path}' are so much larger than the others that they hold "
            f"nearly all the energy, and {neglected.sum()} inputs are left unprotected. Scale the "
            "columns alike, with keras.layers.Normalization, or use the paper's rule at a "
            "threshold of 1."
        )


def regrow(
    old: Layers,
    roots: list[keras.Layer],
    rule: Rule,
    count: int,
    threshold: PerLayer[float],
    max_rank: PerLayer[float] | None,
) -> tuple[Layers, UpdateReport]:
    """Rebuilds every basis from its history, which every matrix must have, of `count` tasks."""
    layers = [bound.layer for bound in current(old) if bound.memory.matrices]
    roots = [*roots, *layers]
    shares = per_layer(threshold, layers, roots, "threshold", check_threshold)
    caps = per_layer(max_rank, layers, roots, "max_rank", check_max_rank)
    rules, new, rows = rule_per_layer(rule, layers, roots), dict(old), []
    for key in map(id, layers):
        for name, matrix in old[key].memory.matrices.items():
            assert matrix.history is not None
            before, moment = matrix.subspace, matrix.history.moment
            cap = rank_cap(caps[key], before.dim)
            dtype = before.basis.dtype.name
            empty = Subspace.empty(len(before.ranks), before.dim, before.lookup, dtype)
            after = rules[key].grown(empty, moment, shares[key], cap, count)
            new[key] = new[key].with_matrices({name: dataclasses.replace(matrix, subspace=after)})
            path = f"{old[key].memory.name}/{name}"
            rows.append(SiteReport.of(path, before, after, moment, shares[key], cap))
    warn_of_limits(rows)
    return new, UpdateReport(0, tuple(rows))
