"""Works out the memory after one more task. Nothing here changes the memory itself."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gpm_tf.adapters import internals
from gpm_tf.adapters.base import Call, Site, Unprojectable, adapter_for, sites_of
from gpm_tf.adapters.batches import input_batches
from gpm_tf.adapters.capture import Capture
from gpm_tf.adapters.hold import rewrites_itself
from gpm_tf.adapters.patches import Sampler
from gpm_tf.memory import selection
from gpm_tf.memory.records import (
    Entries,
    Entry,
    Record,
    SiteState,
    layer_paths,
    some,
    warn,
    weighted_layers,
)
from gpm_tf.memory.reports import SiteReport, UpdateReport, warn_of_limits
from gpm_tf.memory.workers import Workers
from gpm_tf.subspace import Accumulator, History, Rule, Subspace, TooLargeError

NORMALISATION = "normalisation"
NOT_TRAINED = "not trainable"
# A layer takes at least this many rows in full before its patches are sampled.
UNSAMPLED_ROWS = 50_000


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `GPMOptimizer.update_memory`."""

    threshold: Any = None
    exclude: Any = ()
    max_rank: Any = None
    batch_size: int | None = None
    first_examples: Any = None
    patches_per_image: int | None = 32
    seed: int = 0


class Recording:
    """One update. Constructing it checks the arguments; `read` then `result` do the work."""

    def __init__(self, model: keras.Layer, request: Request, rule: Rule) -> None:
        if request.threshold is None:
            request = dataclasses.replace(request, threshold=rule.threshold)
        self.input_spec: Any = None
        self._model, self._request = model, request
        self._layers = weighted_layers(model)
        if not self._layers:
            raise ValueError(
                f"Model '{model.name}' has no weights yet. Build and train it before its memory."
            )
        self._paths = layer_paths(model)
        self._excluded = selection.excluded_weights(model, request.exclude)
        self._sites: dict[int, list[Site]] = {}
        self._obstacles: dict[int, str] = {}  # Why a weight cannot be projected, by its id.
        for layer in self._layers:
            self._inspect(layer)
        projected = [layer for layer in self._layers if self._sites[id(layer)]]

        def spread(argument: str, check: Any) -> dict[int, Any]:
            value = getattr(request, argument)
            return selection.per_layer(value, projected, [model], argument, check)

        self._thresholds = spread("threshold", selection.check_threshold)
        self._rules = selection.rule_per_layer(rule, projected, [model])
        self._caps = spread("max_rank", selection.check_max_rank)
        self._limits = spread("first_examples", selection.check_count)
        self._sums = {
            (id(layer), site.name): Accumulator(
                site.kernel.groups, site.kernel.dim, site.bias is not None, site.lookup
            )
            for layer in projected
            for site in self._sites[id(layer)]
        }
        selection.check_count(request.patches_per_image, "patches_per_image")
        self._rng = np.random.default_rng(request.seed)
        self._capture = Capture(model, self._add)
        self._workers = Workers(model.weights[0])

    def _inspect(self, layer: keras.Layer) -> None:
        try:
            sites, reason = sites_of(layer), "not a matrix"
        except Unprojectable as error:
            sites, reason = [], str(error)
        if type(layer).__name__.endswith(("Normalization", "Norm")):
            reason = NORMALISATION
        self._sites[id(layer)] = [s for s in sites if id(s.kernel.variable) not in self._excluded]
        for site in sites:
            if id(site.kernel.variable) in self._excluded:
                self._excluded.update(id(part.variable) for part in site.parts)
        in_sites = {id(part.variable) for site in sites for part in site.parts}
        state = {id(weight) for weight in internals.state_weights(layer)}
        for weight in internals.own_weights(layer).values():
            if id(weight) not in in_sites:
                inert = id(weight) in state and not rewrites_itself(layer)
                self._obstacles.setdefault(id(weight), NOT_TRAINED if inert else reason)
            elif weight.constraint is not None:
                self._obstacles[id(weight)] = "its constraint would undo the projection"
            elif weight.dtype not in ("float32", "float64"):
                self._obstacles[id(weight)] = (
                    f"rounding to {weight.dtype} would undo the projection"
                )

    def _add(self, layer: keras.Layer, call: Call, start: int) -> None:
        adapter, limit = adapter_for(layer), self._limits.get(id(layer))
        if adapter is None or not self._sites.get(id(layer)):
            return
        if limit is not None:
            if start >= limit:
                return
            call = _first(call, limit - start)
        sampler = self._sampler(layer)
        try:
            for name, rows in adapter.rows(layer, dataclasses.replace(call, sampler=sampler)):
                if (id(layer), name) in self._sums:
                    self._sums[id(layer), name].add(rows, sampler.weight if sampler else 1.0)
        except FloatingPointError:
            raise _Refusal(
                f"The inputs of layer '{self._paths[id(layer)]}' hold NaN or infinity. Check the "
                "data, and whether training diverged. The memory is unchanged."
            ) from None
        except TooLargeError as error:
            raise _Refusal(self._too_large(layer, error)) from None

    def _sampler(self, layer: keras.Layer) -> Sampler | None:
        """Hard protection at a threshold of 1 samples nothing: one patch could add a direction."""
        count, key = self._request.patches_per_image, id(layer)
        seen = min(self._sums[key, site.name].count for site in self._sites[key])
        exact = self._thresholds[key] == 1 and not self._rules[key].soft
        sampling = count is not None and seen >= UNSAMPLED_ROWS and not exact
        return Sampler(count or 0, self._rng) if sampling else None

    def _too_large(self, layer: keras.Layer, error: TooLargeError) -> str:
        return (
            f"Layer '{self._paths[id(layer)]}' is too wide: {error}. Pass fewer examples, pool "
            "its inputs, or exclude it. The memory is unchanged."
        )

    def read(self, data: Any) -> None:
        """Runs the model over `data`, and agrees on the outcome with the other workers."""
        try:
            self._capture.run(self._batches(data))
        except BaseException as error:
            self._workers.sum([1.0, 0.0])  # Tell the others, who would wait for ever.
            if isinstance(error, _Refusal):
                raise ValueError(error.message) from None
            raise
        failed, examples = self._workers.sum([0.0, self._capture.examples])
        if failed:
            raise ValueError("The memory update failed on another worker. The memory is unchanged.")
        if not examples:
            raise ValueError("The data is empty. Pass examples of the task that was just learned.")
        self._capture.examples = int(examples)
        weights = [w for layer in self._layers for w in internals.own_weights(layer).values()]
        for seen, things in (self._capture.called, self._layers), (self._capture.borrowed, weights):
            flags = self._workers.sum([id(thing) in seen for thing in things])
            seen.update(id(thing) for thing, flag in zip(things, flags, strict=True) if flag)
        owners = collections.Counter(map(id, weights))
        for weight in weights:
            shared = id(weight) in self._capture.borrowed or owners[id(weight)] > 1
            if shared and id(weight) not in self._obstacles:
                self._obstacles[id(weight)] = "tied: also used outside its layer"

    def _batches(self, data: Any) -> Iterator[Any]:
        for batch in input_batches(self._model, data, self._request.batch_size):
            if self.input_spec is None and all(tf.is_tensor(x) for x in tf.nest.flatten(batch)):
                self.input_spec = tf.nest.map_structure(
                    lambda x: tf.TensorSpec([None, *x.shape[1:]], x.dtype), batch
                )
            yield batch

    def result(self, old: Entries, policy: str, statistics: bool) -> tuple[Entries, UpdateReport]:
        """Returns the new entries, or raises if the policy forbids them."""
        entries, rows = dict(old), []
        names = {entry.record.name for entry in old.values()}
        newly_frozen: dict[str, str] = {}
        for layer in self._layers:
            before = old.get(id(layer)) or Entry(layer, _new_record(self._paths[id(layer)], names))
            record, sites = self._classify(before, policy)
            newly_frozen.update(
                (f"{record.name}/{key}", reason)
                for key, reason in record.frozen.items()
                if key not in before.record.frozen and reason != NOT_TRAINED
            )
            entries[id(layer)] = Entry(layer, record)
            for site in sites:
                try:
                    state, row = self._grow(entries[id(layer)], site, statistics)
                except TooLargeError as error:
                    raise ValueError(self._too_large(layer, error)) from None
                entries[id(layer)] = entries[id(layer)].with_states({site.name: state})
                rows.append(row)
        _report_frozen(newly_frozen, policy)
        if not any(entries[id(layer)].protects for layer in self._layers):
            warn("This update protects nothing: every weight is excluded, unused or left free.")
        warn_of_limits(rows)
        return entries, UpdateReport(self._capture.examples, tuple(rows))

    def _classify(self, before: Entry, policy: str) -> tuple[Record, list[Site]]:
        """Decides each weight's treatment. Protection that a weight has, it keeps."""
        layer, frozen, free = before.layer, dict(before.record.frozen), {}
        earlier = before.treatment()
        obstacles = dict(self._obstacles)
        for site in self._sites[id(layer)]:
            if id(site.kernel.variable) in obstacles and site.bias is not None:
                obstacles.setdefault(id(site.bias.variable), obstacles[id(site.kernel.variable)])
        usable = set()
        for key, weight in internals.own_weights(layer).items():
            reached = id(layer) in self._capture.called or id(weight) in self._capture.borrowed
            obstacle = obstacles.get(id(weight))
            if key in frozen:
                continue
            if id(weight) in self._excluded:
                reason = "excluded"
            elif not reached:
                reason = "not reached by the data"
            elif obstacle is None:
                usable.add(id(weight))
                continue
            elif policy != "free" or obstacle == NOT_TRAINED:
                frozen[key] = obstacle
                continue
            else:
                reason = obstacle
            if earlier[key][0] == "free":
                free[key] = reason
        sites = [site for site in self._sites[id(layer)] if id(site.kernel.variable) in usable]
        return dataclasses.replace(before.record, frozen=frozen, free=free), sites

    def _grow(self, entry: Entry, site: Site, statistics: bool) -> tuple[SiteState, SiteReport]:
        key, name = id(entry.layer), f"{entry.record.name}/{site.name}"
        accumulator = self._sums.pop((key, site.name))
        moment, count = accumulator.moment(), accumulator.count
        if self._workers.several:
            moment = moment.expanded()
            moment = dataclasses.replace(moment, values=self._workers.sum(moment.values))
            (count,) = self._workers.sum([count])
        weights = site.matrix()
        if not np.isfinite(weights).all():
            raise ValueError(
                f"'{name}' holds NaN or infinity: training diverged. The memory is unchanged."
            )
        empty = Subspace.empty(site.kernel.groups, site.dim, site.lookup, weights.dtype.name)
        old = entry.record.states.get(site.name, SiteState(empty))
        cap = selection.rank_cap(self._caps[key], site.dim)
        grown = self._rules[key].grown(old.subspace, moment, self._thresholds[key], cap)
        arrays = [array for array in (grown.basis, grown.importance) if array is not None]
        subspace = Subspace(*map(self._workers.from_chief, arrays))
        history = None
        # Statistics that miss an earlier task would understate the drift.
        if statistics and (old.history is not None or not old.subspace.ranks.any()):
            history = History.of(moment.scaled(1 / max(count, 1)), weights, old.history)
        report = SiteReport.of(name, old.subspace, subspace, moment, self._thresholds[key], cap)
        return SiteState(subspace, history), report


class _Refusal(BaseException):
    """Carries a message past Keras, which rewrites any `Exception` raised within a layer."""

    def __init__(self, message: str) -> None:
        self.message = message


def _first(call: Call, count: int) -> Call:
    def cut(value: Any) -> Any:
        return value[:count] if len(getattr(value, "shape", ())) else value

    return Call(tf.nest.map_structure(cut, collections.OrderedDict(call.arguments)), cut(call.mask))


def _new_record(path: str, taken: set[str]) -> Record:
    name, copies = path, 1
    while name in taken:
        copies += 1
        name = f"{path}~{copies}"
    taken.add(name)
    return Record(name, {}, {}, {})


def _report_frozen(frozen: dict[str, str], policy: str) -> None:
    if frozen and policy == "error":
        listed = some([f"{name} ({reason})" for name, reason in frozen.items()])
        raise ValueError(
            f"These weights cannot be projected: {listed}. Exclude them, register an adapter, or "
            "use ProjectionMemory(unprojectable='freeze'). The memory is unchanged."
        )
    unusual = [f"{name} ({reason})" for name, reason in frozen.items() if reason != NORMALISATION]
    if unusual:
        warn(f"These weights cannot be projected, so they stop learning: {some(unusual)}.")
