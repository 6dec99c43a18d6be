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
from gpm_tf.core.anchored import objective, stand_ins, tasks
from gpm_tf.core.anchored.tasks import Task, Tasks
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Workers
from gpm_tf.core.memory import unprojectable
from gpm_tf.core.memory.reports import SiteReport, UpdateReport, warn_of_limits
from gpm_tf.core.memory.state import BoundLayer, LayerMemory, Layers, free_name, reported_layers
from gpm_tf.core.messages import join_names, warn
from gpm_tf.core.privacy.concealing import DROPPED_SHARE
from gpm_tf.core.recording.record import Recording
from gpm_tf.core.recording.sums import too_large
from gpm_tf.core.recording.survey import (
    NOT_TRAINED,
    PerLayer,
    Survey,
    Target,
    check_max_rank,
    check_threshold,
    resolve_max_rank,
    rule_per_layer,
    spread_over_layers,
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

# A model's input columns count as unevenly scaled if a quarter of them have this many times less
# energy than the largest.
UNEVEN = 1e3
# Concealing examples may leave this share of the energy outside a basis without a warning.
MOST_LOST = 2 * DROPPED_SHARE
# A network whose signal passes through a few directions, as when most of its ReLUs are off, has
# none to spare, and its layers have much room. So by default a basis takes this many directions,
# up to a third of all. It was chosen on validation images of digits on a bright ground.
FEWEST_DIRECTIONS = 32
# Those extra directions stop at this share of the inputs' variance, since the rest is noise.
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
    layers = _add_new_layers(old, survey)
    grown = _GrownMatrices(layers, survey, statistics)
    name = tasks.free_name(earlier, survey.request.name)
    for recording in recordings:
        grown.add(recording)
    # From here on, `recording` is the last pass. It tells which layers ran, and has the task.
    layers = _put_into_layers(layers, grown.matrices, survey, recording, policy)
    if grown.pruned and not earlier:
        warn(
            f"Many entries of {join_names(grown.pruned)} are exactly 0. Projected steps will fill "
            'them, and pruning them again would undo the protection. rule="anchored" keeps them '
            "at 0."
        )
    if not any(layers[id(layer)].memory.protects for layer in survey.layers):
        warn("This update protects nothing: every weight is excluded, unused or left free.")
    rows = tuple(grown.rows[target] for target in survey.targets if target in grown.rows)
    warn_of_limits(rows)

    # A recording names each layer by its id, and a task's record by its name in the memory.
    layer_names = {str(key): bound.memory.name for key, bound in layers.items()}
    moved = {name: task.on_layers(layer_names) for name, task in recording.moved.items()}
    earlier = tuple(moved.get(task.name, task) for task in earlier)
    if not recording.task.has_data and survey.request.name is None and not earlier:
        name = "backbone"
    task = dataclasses.replace(
        recording.task.on_layers(layer_names),
        name=name,
        anchored=tuple(grown.traces),
        traces=dict(grown.traces),
        continues=bool(grown.traces) and not grown.has_learned,
        vocabularies=vocabularies.fingerprint(survey.model),
    )
    records = tasks.within_budget((*earlier, tasks.stamp(task, earlier)))
    rehearsal = ""
    if survey.rehearses:
        rehearsal = _describe_rehearsal(records, task, recording.obstacle)
        if not task.can_be_rehearsed:
            warn(rehearsal)
    report = UpdateReport(recording.examples, rows, rehearsal, grown.left_out, name)
    return Growth(layers, records, report, recording.input_spec)


class _GrownMatrices:
    """Grows each matrix as its statistics arrive, and notes what the report and the record need.

    Attributes:
        matrices: The new memory of each matrix.
        rows: The report on each matrix that is no vector.
        traces: What the task adds to the trace of each anchored layer's curvatures.
        has_learned: Whether any anchored matrix has moved since the last update.
        left_out: The most inputs that any matrix has left out.
        pruned: The paths of the projected matrices that have many zeros.
    """

    def __init__(self, layers: Layers, survey: Survey, keeps_history: bool) -> None:
        self._layers = layers
        self._keeps_history = keeps_history
        self._workers = backend.workers(survey.model.weights[0])
        self._first_target = next((target for target in survey.targets if not target.loose), None)
        self.matrices: dict[Target, MatrixMemory] = {}
        self.rows: dict[Target, SiteReport] = {}
        self.traces: dict[str, float] = collections.defaultdict(float)
        self.has_learned = False
        self.left_out = 0
        self.pruned: list[str] = []

    def add(self, recording: Recording) -> None:
        """Grows the matrices of one pass over the data.

        Twins are matrices with the same inputs, the same memory of earlier inputs and the same
        settings, such as attention's query and key. They share the input side of the new memory.
        """
        inputs = None
        # The keys hold ids of the old memories' arrays, so those memories are kept alive here too.
        twins: dict[Hashable, tuple[MatrixMemory, MatrixMemory]] = {}
        for target, seen in recording.statistics:
            bound = self._layers[id(target.layer)]
            if _is_frozen(bound, target):
                continue
            if seen.inputs is not inputs:  # Those that share inputs come one after another.
                inputs = seen.inputs
                twins = {}
            before = bound.memory.matrices.get(target.site.name) or _empty_matrix(target, seen)
            key = _input_key(before), target.threshold, repr(target.rule), seen.errors is None
            _, twin = twins.get(key, (None, None))
            after = _grow_matrix(target, before, seen, twin, self._keeps_history)
            after = _take_from_chief(after, self._workers)
            twins[key] = before, after
            self.matrices[target] = after
            self._note(bound.memory.name, target, before, after, seen)

    def _note(
        self,
        layer_name: str,
        target: Target,
        before: MatrixMemory,
        after: MatrixMemory,
        seen: Statistics,
    ) -> None:
        """Notes how a matrix has grown, and warns of inputs that it leaves unprotected."""
        self.left_out = max(self.left_out, seen.left_out)
        if after.curvature and after.curvature is not before.curvature:
            self.traces[layer_name] += after.trace - before.trace
            self.has_learned = (
                self.has_learned
                or not before.curvature
                or not np.array_equal(before.curvature.anchor, after.curvature.anchor)
            )
        if not after.is_vector:
            path = f"{layer_name}/{target.site.name}"
            cap = None if after.curvature else target.cap
            row = SiteReport.of(
                path, before.directions, after.directions, seen.inputs, target.threshold, cap
            )
            self.rows[target] = dataclasses.replace(row, anchored=after.curvature is not None)
        if not after.curvature:
            _warn_of_lost_energy(target, seen)
            if seen.weights is not None and is_pruned(
                backend.to_numpy(target.site.kernel.variable)
            ):
                self.pruned.append(target.path)
        if target is self._first_target:
            _warn_of_uneven_columns(target, after.directions, seen)


def _put_into_layers(
    layers: Layers,
    grown: dict[Target, MatrixMemory],
    survey: Survey,
    recording: Recording,
    policy: str,
) -> Layers:
    """Gives each layer its grown matrices, and freezes or frees its other weights."""
    layers = dict(layers)
    newly_frozen: dict[str, str] = {}
    for layer in survey.layers:
        bound = layers[id(layer)]
        targets = [target for target in grown if target.layer is layer]
        memory = unprojectable.freeze_or_free(bound, targets, survey, recording, policy)
        for key, reason in memory.frozen.items():
            if key not in bound.memory.frozen and reason != NOT_TRAINED:
                newly_frozen[f"{memory.name}/{key}"] = reason
        matrices = {target.site.name: grown[target] for target in targets}
        layers[id(layer)] = BoundLayer(layer, memory).with_matrices(matrices)
    unprojectable.report_frozen(newly_frozen, policy)
    return layers


def _describe_rehearsal(records: Tasks, task: Task, obstacle: str) -> str:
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
    tuning = objective.TUNING
    limit = tuning.poor_if_refined if "refined" in origins else tuning.poor
    if task.mismatch > limit:
        lines[-1] += " That is poor: to rehearse N real inputs as well, record with `keep=N`."
    return "\n".join(lines)


def _add_new_layers(old: Layers, survey: Survey) -> Layers:
    """Adds the model's new layers, and takes back those that had been superseded."""
    layers = dict(old)
    for layer in survey.layers:
        bound = old.get(id(layer))
        if bound is None or bound.superseded:
            name = free_name(layers, survey.paths[id(layer)])
            memory = LayerMemory(name)
            if bound:
                memory = dataclasses.replace(bound.memory, name=name)
            layers[id(layer)] = BoundLayer(layer, memory)
    return layers


def _is_frozen(bound: BoundLayer, target: Target) -> bool:
    weights = internals.own_weights(bound.layer)
    frozen = any(weights.get(key) is target.site.kernel.variable for key in bound.memory.frozen)
    return frozen and not target.site.coarse  # LoRA on it will need its inputs.


def _empty_matrix(target: Target, seen: Statistics) -> MatrixMemory:
    site = target.site
    dtype = "float32" if seen.weights is None else seen.weights.dtype.name
    return MatrixMemory(Subspace.empty(site.kernel.groups, site.dim, site.lookup, dtype))


def _input_key(matrix: MatrixMemory) -> Hashable:
    """Returns a key that is equal for matrices that share all they remember of their inputs."""
    key: dict[str, Hashable] = {"dtype": matrix.subspace.basis.dtype}
    if matrix.subspace.ranks.any():
        key["basis"] = id(matrix.subspace.basis)
    if matrix.history:
        key["history"] = id(matrix.history.moment.values)
    if matrix.curvature:
        key["curvature"] = id(matrix.curvature.inputs.values)
    return tuple(key.items())


def _grow_matrix(
    target: Target,
    old: MatrixMemory,
    seen: Statistics,
    twin: MatrixMemory | None,
    keeps_history: bool,
) -> MatrixMemory:
    """Returns a matrix's new memory, with the history that `drift` needs if that can be kept."""
    if seen.weights is not None:
        old = old.cover_new_outputs(seen.weights)
    new = _apply_rule(target, old, seen, twin)
    # A history that missed an earlier task would understate the drift.
    misses_a_task = old.history is None and old.subspace.ranks.any()
    if not keeps_history or misses_a_task or new.curvature or seen.weights is None:
        return dataclasses.replace(new, history=None)
    pooled = None
    if twin and twin.history:
        pooled = twin.history.moment
    try:
        history = History.of(seen.inputs, seen.weights, old.history, max(seen.rows, 1), pooled)
    except TooLargeError as error:
        raise too_large(target, error) from None
    return dataclasses.replace(new, history=history)


def _apply_rule(
    target: Target, old: MatrixMemory, seen: Statistics, twin: MatrixMemory | None
) -> MatrixMemory:
    """Has the rule grow a basis or a curvature. A centred threshold is a share of the variance."""
    if not target.centred:
        return target.rule.updated(old, seen, target.threshold, target.cap, twin)
    new = target.rule.updated(old, seen, seen.about_the_mean(target.threshold), target.cap, twin)
    if new.curvature or target.site.lookup:
        return new
    fewest = min(FEWEST_DIRECTIONS, target.site.dim // 3, target.cap or target.site.dim)
    if new.subspace.ranks.max() < fewest:
        return target.rule.updated(old, seen, seen.about_the_mean(ALL_BUT_NOISE), fewest, twin)
    return new


def _take_from_chief(matrix: MatrixMemory, workers: Workers) -> MatrixMemory:
    """Returns the first worker's result. Rounding may differ, and workers would drift apart."""
    if not workers.several:
        return matrix

    def broadcast(array: np.ndarray | None) -> Any:
        return None if array is None else workers.from_chief(array)

    def broadcast_factor(factor: Factor) -> Factor:
        return Factor(broadcast(factor.vectors), broadcast(factor.values), broadcast(factor.rest))

    curvature = matrix.curvature
    if curvature:
        inputs = broadcast_factor(curvature.inputs)
        outputs = broadcast_factor(curvature.outputs)
        curvature = dataclasses.replace(curvature, inputs=inputs, outputs=outputs)
    subspace = Subspace(broadcast(matrix.subspace.basis), broadcast(matrix.subspace.importance))
    return dataclasses.replace(matrix, subspace=subspace, curvature=curvature)


def _warn_of_lost_energy(target: Target, seen: Statistics) -> None:
    """Notices a matrix so wide that concealing its examples has left much of it unprotected."""
    lost = float(np.sum(seen.inputs.lost))
    energy = float(seen.inputs.energy().sum())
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
    columns = target.site.kernel.dim  # This leaves out the bias's constant input.
    energies = seen.inputs.diagonal()[:, :columns]
    is_used = energies > 0
    if not is_used.any() or energies.max() < UNEVEN * np.quantile(energies[is_used], 0.25):
        return
    shares = directions.protected(seen.inputs)[:, :columns][is_used] / energies[is_used]
    neglected = (shares < 0.2) & (energies[is_used] < energies.max() / UNEVEN)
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
    """Rebuilds every basis from its history of `count` tasks. Every matrix must have one."""
    layers = [bound.layer for bound in reported_layers(old) if bound.memory.matrices]
    roots = [*roots, *layers]
    thresholds = spread_over_layers(threshold, layers, roots, "threshold", check_threshold)
    caps = spread_over_layers(max_rank, layers, roots, "max_rank", check_max_rank)
    rules = rule_per_layer(rule, layers, roots)
    new = dict(old)
    rows = []
    for key in map(id, layers):
        for name, matrix in old[key].memory.matrices.items():
            assert matrix.history is not None
            before = matrix.subspace
            moment = matrix.history.moment
            cap = resolve_max_rank(caps[key], before.dim)
            dtype = before.basis.dtype.name
            empty = Subspace.empty(len(before.ranks), before.dim, before.lookup, dtype)
            after = rules[key].grown(empty, moment, thresholds[key], cap, count)
            new[key] = new[key].with_matrices({name: dataclasses.replace(matrix, subspace=after)})
            path = f"{old[key].memory.name}/{name}"
            rows.append(SiteReport.of(path, before, after, moment, thresholds[key], cap))
    warn_of_limits(rows)
    return new, UpdateReport(0, tuple(rows))
