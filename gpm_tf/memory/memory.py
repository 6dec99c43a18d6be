"""The memory: what is protected in each layer, shared by any number of optimizers."""

from __future__ import annotations

import base64
import os
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gpm_tf.adapters import internals
from gpm_tf.adapters.lora import DOWN, UP
from gpm_tf.memory import binding, low_rank, reports, selection, storage, tracing
from gpm_tf.memory.recording import Recording, Request
from gpm_tf.memory.records import Entry, Record, SiteState, layer_paths, weighted_layers
from gpm_tf.memory.state import State, place
from gpm_tf.subspace import Rule, Subspace, rules

POLICIES = ("freeze", "free", "error")


class ProjectionMemory(tf.train.experimental.PythonState):
    """The input directions that earlier tasks rely on, for every layer of a model.

    Args:
        unprojectable: What `update_memory` does with weights that cannot be projected, such as
            normalisation weights, tied weights and those of unknown layers. `"freeze"` keeps
            them as they are, `"free"` lets them train unprotected, `"error"` raises.
        keep_statistics: Whether to keep what `drift` and `set_threshold` need. For a matrix
            `[d, out]` that takes at most 8 d² + 8 d out bytes.
        rule: How an update grows the memory: see `GPMOptimizer`.
    """

    def __init__(
        self, unprojectable: str = "freeze", keep_statistics: bool = True, rule: Any = "gpm"
    ) -> None:
        self._configure(unprojectable, keep_statistics, rule)
        self._state = State()
        self._input_specs: dict[int, Any] = {}

    def _configure(self, unprojectable: str, keep_statistics: bool, rule: Any = "gpm") -> None:
        if unprojectable not in POLICIES:
            raise ValueError(
                f"`unprojectable` must be one of {POLICIES}. Received: {unprojectable!r}"
            )
        self._settings = {"unprojectable": unprojectable, "keep_statistics": bool(keep_statistics)}
        self.rule = rule

    def get_config(self) -> dict[str, Any]:
        return {**self._settings, "rule": self._rule.get_config()}

    @property
    def rule(self) -> Rule:
        """The rule of the next update. Setting it changes nothing before that."""
        return self._rule

    @rule.setter
    def rule(self, rule: Any) -> None:
        self._rule = rules.get(rule)

    @property
    def tasks(self) -> int:
        """The number of updates so far."""
        return self._state.tasks

    @property
    def variables(self) -> list[tf.Variable]:
        """The non-trainable variables that hold the bases."""
        return [self._state.projector(state).basis for state in self._states().values()]

    @property
    def nbytes(self) -> int:
        """The size of the bases, importances and statistics."""
        return sum(
            state.subspace.nbytes + (state.history.nbytes if state.history else 0)
            for state in self._states().values()
        )

    def ranks(self) -> dict[str, int]:
        """Returns the number of protected directions in each matrix."""
        return {name: int(state.subspace.ranks.sum()) for name, state in self._states().items()}

    def basis(self, kernel: keras.Variable) -> tf.Tensor:
        """Returns a weight's protected directions, as orthonormal columns `[d, k]`.

        The rows follow the kernel flattened to `[d, out]`, then one for the bias, if any. A
        grouped or depthwise kernel gives `[groups, d, k]`, padded with zero columns.
        """
        columns = self._subspace_of(kernel).columns()
        return tf.constant(columns[0] if len(columns) == 1 else columns)

    def importance(self, kernel: keras.Variable) -> tf.Tensor:
        """Returns the share of an update that is taken away along each column of `basis`.

        Under hard protection that is 1 for all.
        """
        subspace = self._subspace_of(kernel)
        values = subspace.importances()
        values = values[:, subspace.basis[0] > 0] if subspace.lookup else values
        return tf.constant(values[0] if len(values) == 1 else values, subspace.basis.dtype)

    def _subspace_of(self, kernel: keras.Variable) -> Subspace:
        if not isinstance(kernel, keras.Variable | tf.Variable):
            raise TypeError(
                "Pass a weight, such as `layer.kernel` or, under LoRA, "
                f"`layer.lora_kernel_a`. Received: {type(kernel).__name__}"
            )
        key = internals.variable_key(kernel)
        for entry in self._state.entries().values():
            for site, state in entry.sites():
                if key in [internals.variable_key(part.variable) for part in site.parts]:
                    return state.subspace
        why = "`summary()` shows its treatment" if self.tasks else "call `update_memory` first"
        raise ValueError(f"'{getattr(kernel, 'path', kernel.name)}' has no basis: {why}.")

    def summary(self, model: keras.Layer | None = None) -> str:
        """Returns a table of every weight: projected (k of d), frozen or free, and why."""
        entries = self._state.entries(model)
        others = [
            (f"{paths[id(layer)]}/{key}", weight)
            for root in ([model] if model is not None else self._state.roots)
            for paths in [layer_paths(root)]
            for layer in weighted_layers(root)
            for key, weight in internals.own_weights(layer).items()
        ]
        others += [(getattr(v, "path", v.name), v) for v in self._state.trained]
        return reports.summary(entries, others, self.tasks)

    def drift(self) -> dict[str, float]:
        """Measures, without old data, how far each matrix's response to its old inputs has moved.

        Each figure is ‖X W - X W₀‖ / ‖X W₀‖ over all recorded tasks, where X are the inputs that
        the matrix had when its task was recorded and W₀ its weights then. It does not include
        changes in X that come from drift in earlier layers.
        """
        return {
            f"{entry.record.name}/{site.name}": self._history(entry, state).drift(site.matrix())
            for entry in self._state.entries().values()
            for site, state in entry.sites()
            if site.name not in (DOWN, UP)  # Their effect counts in the weight that they adapt.
        }

    def set_threshold(self, threshold: Any, max_rank: Any = None) -> reports.UpdateReport:
        """Rebuilds every basis at another threshold, under today's rule, from the statistics.

        After one task this equals `update_memory` with that threshold. After several, their
        inputs are pooled with equal weight, and the threshold applies to the pool. It governs
        later training only: it does not undo drift.
        """
        entries = dict(self._state.entries())
        layers = [entry.layer for entry in entries.values() if entry.record.states]
        if not layers:
            raise ValueError("The memory has no bases yet. Call `update_memory` first.")
        roots = [*self._state.roots, *layers]
        shares = selection.per_layer(
            threshold, layers, roots, "threshold", selection.check_threshold
        )
        caps = selection.per_layer(max_rank, layers, roots, "max_rank", selection.check_max_rank)
        rule_of, rows = selection.rule_per_layer(self._rule, layers, roots), []
        for key in map(id, layers):
            entry = entries[key]
            for name, state in entry.record.states.items():
                old, moment = state.subspace, self._history(entry, state).moment
                cap = selection.rank_cap(caps[key], old.dim)
                empty = Subspace.empty(len(old.ranks), old.dim, old.lookup, old.basis.dtype.name)
                new = rule_of[key].grown(empty, moment, shares[key], cap, self.tasks)
                entries[key] = entries[key].with_states({name: SiteState(new, state.history)})
                path = f"{entry.record.name}/{name}"
                rows.append(reports.SiteReport.of(path, old, new, moment, shares[key], cap))
        reports.warn_of_limits(rows)
        self._state.commit(entries, self.tasks, self._state.roots)
        return reports.UpdateReport(0, tuple(rows))

    def release(self, layer: keras.Layer | str) -> None:
        """Drops all protection of a layer, and of those within it, until the next update."""
        entries = dict(self._state.entries())
        roots = [*self._state.roots, *(entry.layer for entry in entries.values())]
        if not roots:
            raise ValueError("The memory is empty, so there is nothing to release.")
        for found in selection.select(roots, layer, "release"):
            if id(found) in entries:
                free = dict.fromkeys(internals.own_weights(found), "released")
                name = entries[id(found)].record.name
                entries[id(found)] = Entry(found, Record(name, {}, {}, free))
        self._state.commit(entries, self.tasks, self._state.roots)

    def attach(self, model: keras.Layer) -> None:
        """Puts a memory that a checkpoint restored without its model onto that model."""
        self._state.commit(self._state.entries(model), self.tasks, [model])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the memory to one file, atomically. The weights are not in it."""
        storage.write(path, storage.encode(self._snapshot()))

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], model: keras.Layer, skip_missing: bool = False
    ) -> ProjectionMemory:
        """Reads a memory onto `model`, whose weights should be loaded already.

        Args:
            path: A file from `save`, a `.keras` or `.weights.h5` file, or an export's folder.
            model: The model that the memory was recorded on; it may have gained layers.
            skip_missing: Whether to drop the records of layers that `model` lacks.
        """
        if not isinstance(model, keras.Layer) or not model.weights:
            raise ValueError(f"`model` must be a built Keras model. Received: {model!r}")
        snapshot = storage.read(path)
        layers = binding.bind(
            snapshot.identities, snapshot.layer_count, weighted_layers(model), skip_missing
        )
        memory = cls(**snapshot.settings)
        memory._state.commit(place(snapshot, layers), snapshot.tasks, [model])
        return memory

    def serialize(self) -> str:
        """Called by `tf.train.Checkpoint`."""
        return base64.b64encode(self._dump(self._state.trained).tobytes()).decode()

    def deserialize(self, string_value: str) -> None:
        """Called by `tf.train.Checkpoint`."""
        self._restore(base64.b64decode(string_value))

    def _update(self, model: keras.Layer, data: Any, request: Request) -> reports.UpdateReport:
        old = self._state.entries(model)
        recording = Recording(model, request, self._rule)
        recording.read(data)
        policy, statistics = self._settings["unprojectable"], self._settings["keep_statistics"]
        entries, report = recording.result(old, str(policy), bool(statistics))
        entries = {key: low_rank.make_room(e, only_new=False) for key, e in entries.items()}
        self._state.commit(entries, self.tasks + 1, [model])
        self._input_specs = {id(model): recording.input_spec}
        return report

    def _snapshot(
        self, roots: Sequence[keras.Layer] = (), trained: Sequence[Any] = ()
    ) -> storage.Snapshot:
        return self._state.snapshot(self.get_config(), list(roots), trained)

    def _dump(self, trained: Sequence[Any] = ()) -> np.ndarray:
        """Returns the memory of whatever model is being saved, and of the `trained` variables."""
        snapshot = self._snapshot(tracing.enclosing_models(), trained)
        return np.frombuffer(storage.encode(snapshot), np.uint8)

    def _restore(self, blob: bytes) -> None:
        snapshot = storage.decode(blob, "The saved memory")
        self._state.restore(snapshot, tracing.enclosing_models())
        self._configure(**snapshot.settings)

    def _states(self) -> dict[str, SiteState]:
        return {
            f"{entry.record.name}/{name}": state
            for entry in self._state.entries().values()
            for name, state in entry.record.states.items()
        }

    def _history(self, entry: Entry, state: SiteState) -> Any:
        if state.history is None:
            cause = "its LoRA factors were fresh when it was recorded"
            if not self._settings["keep_statistics"]:
                cause = "record with ProjectionMemory(keep_statistics=True) to have them"
            raise ValueError(f"The memory has no statistics for {entry.record.name!r}: {cause}.")
        return state.history
