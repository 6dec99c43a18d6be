"""The memory: what is protected in each layer, shared by any number of optimizers."""

from __future__ import annotations

import base64
import dataclasses
import os
from typing import Any

import keras

from gpm_tf.core import inspection
from gpm_tf.core.anchored import tasks
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.memory import (
    binding,
    checking,
    forgetting,
    growth,
    matching,
    reports,
    storage,
    stores,
    widening,
)
from gpm_tf.core.memory.check import Check
from gpm_tf.core.memory.live import LiveMemory, memories_in
from gpm_tf.core.memory.slots import Slot
from gpm_tf.core.memory.state import LayerMemory, anchor_values, named_matrices, reported_layers
from gpm_tf.core.messages import warn
from gpm_tf.core.outputs import Kinds
from gpm_tf.core.recording import threads
from gpm_tf.core.recording.batches import Data
from gpm_tf.core.recording.record import record
from gpm_tf.core.recording.survey import PerLayer, Request, Selection, Survey, select
from gpm_tf.core.subspace import MatrixMemory, Rule, rules

# What the user is told who asks an anchored memory for what only projection has.
_NO_THRESHOLD = (
    "The anchored rule has no threshold. To keep more or less, set "
    "`memory.rule = gpm_tf.AnchoredRule(strength=...)`."
)


class ProjectionMemory(backend.Checkpointed):  # type: ignore[name-defined]
    """What earlier tasks rely on, for every layer of a model.

    A recorded model carries its memory, and a `GPMOptimizer` finds it there. Make your own to
    change its settings, to record without an optimizer, or to start afresh.

    Args:
        unprojectable: What an update does with weights that the rule cannot protect, such as
            batch norm's statistics and, under projection, tied weights and those of unknown layers.
            `"freeze"` keeps them as they are, `"free"` lets them train, `"error"` raises.
        keep_statistics: Whether to keep what `drift` and `set_threshold` need. For a matrix
            `[d, out]` that takes at most 8 d² + 8 d out bytes. The anchored rule needs none.
        rule: How an update grows the memory: see `GPMOptimizer`.

    Raises:
        ValueError: `unprojectable` or `rule` is unknown.

    Example:

    >>> model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(2, name="out")])
    >>> memory = gpm_tf.ProjectionMemory()
    >>> report = memory.update(model, np.eye(8)[:3], threshold=1.0)
    >>> memory.ranks()
    {'out/kernel': 3}
    >>> model.compile(gpm_tf.GPMOptimizer("adam"), loss="mse")
    >>> model.optimizer.memory.tasks
    1
    """

    def __init__(
        self,
        unprojectable: str = "freeze",
        keep_statistics: bool = True,
        rule: rules.RuleLike = "gpm",
    ) -> None:
        self.live = LiveMemory()  # For the optimizer and the export. It is no part of the API.
        self.live.configure(unprojectable, keep_statistics, rule)

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments."""
        return self.live.settings

    @property
    def rule(self) -> Rule:
        """The rule of the next update. Only an `AnchoredRule`'s settings act before that.

        Setting it to a name, such as `"anchored"`, keeps the settings that it has for that rule.
        """
        return self.live.rule

    @rule.setter
    def rule(self, rule: rules.RuleLike) -> None:
        self.live.choose_rule(rule)

    @property
    def tasks(self) -> int:
        """The number of updates so far."""
        return len(self.live.tasks)

    @property
    def names(self) -> list[str]:
        """The name of each update's task, in the order in which they were recorded."""
        return [task.name for task in self.live.tasks]

    @property
    def variables(self) -> list[Any]:
        """The non-trainable variables that hold the bases, and any anchors."""
        by_array = {
            id(array): self.live.hold(bound.layer.weights[0])(array)
            for bound in reported_layers(self.live.layers)
            for matrix in bound.memory.matrices.values()
            for array in matrix.arrays
            if array.ndim == 3 or array is matrix.subspace.basis
        }
        return list(by_array.values())

    @property
    def nbytes(self) -> int:
        """The size of the bases, importances, anchors, statistics and inputs to rehearse."""
        return sum(inspection.sizes(self.live))

    def update(
        self,
        model: keras.Layer,
        data: Data = None,
        threshold: PerLayer[float] | None = None,
        *,
        include: Selection | None = None,
        exclude: Selection = (),
        max_rank: PerLayer[float] | None = None,
        batch_size: int | None = None,
        first_examples: PerLayer[int] | None = None,
        patches_per_image: int | None = 32,
        seed: int = 0,
        outputs: Kinds = None,
        steps: int | None = None,
        verbose: bool = True,
        keep: int | None = None,
        name: str | None = None,
        validation: Data = None,
    ) -> reports.UpdateReport:
        """Protects what `model` does on `data`. It succeeds for all layers, or changes nothing.

        `threshold`, `max_rank` and `first_examples` take one value, a list with one for each
        projected layer in the model's order, or a dict by layer or name.

        Args:
            model: The model, just after it has learned a task. Its weights are not changed.
            data: That task's inputs: arrays (in a list or dict for several inputs), a list or
                iterator of batches, a batched `tf.data.Dataset`, a `PyDataset` or a `DataLoader`.
                Labels are ignored. A KerasHub task's preprocessor is applied. With several
                workers, each passes its own shard. A language model needs none: it writes its own.
                Nor does a pretrained backbone, before the first task: the anchored rule then holds
                its features.
            threshold: The share of each layer's input energy to protect, in (0, 1]. At 1 the
                outputs on `data` no longer move; lower values leave more room for new tasks.
                By default it is 0.97 of the energy about the mean input, and more where that takes
                under 32 directions, and single examples are concealed. One that you give records
                the data as it is, so that examples can be read back from the memory. The anchored
                rule heeds only 1, and only in that way.
            include: `"trainable"` records only the layers that have a trainable weight now. Layers
                or their names record only those. By default all are recorded.
            exclude: Layers, their names, or weights, for which nothing is recorded.
            max_rank: The most directions to keep in a matrix: a count, or a share of all. By
                default there is no limit, except that the anchored rule keeps to a size budget.
            batch_size: For arrays. By default chosen from the size of an example.
            first_examples: Lets a layer see only this many examples, as the paper's code does.
            patches_per_image: Once a convolution has seen 50,000 patches, it takes this many at
                random from each further image, weighted to stand for all. `None`, or hard
                protection at a threshold of 1, takes every patch.
            seed: For that sampling, and for the anchored rule's random errors.
            outputs: For the anchored rule, what the model gives: `"logits"`, `"probabilities"`,
                `"sigmoid_logits"`, `"sigmoid"`, `"regression"` or `"embedding"`, or a list or dict
                of these. By default the compiled loss tells, or else the last activation.
            steps: The most batches to read. By default all, and 10,000 if their number is unknown.
                Of arrays with over 130,000 examples, a random 65,000 or more are recorded, unless
                the model has an embedding, or you give `steps` or a `threshold`.
            verbose: Whether a recording that takes over three seconds shows a progress bar.
            keep: For the anchored rule, how many random inputs to store as they are, and rehearse.
                By default it stores none, but only moments of groups of them.
            name: The task's name, which no earlier one may have. By default "1", "2" and so on.
            validation: Held-out inputs of the task, in any form that `data` takes. `check` needs
                them for a classifier of photographs or text. Only moments of their features are
                kept, and training is the same without them.

        Returns:
            The rank of each matrix, and the share of energy that it protects.

        Raises:
            ValueError: An argument is wrong, the data is empty, endless or not finite, or the
                recording would not fit in RAM.
        """
        if not backend.is_eager():
            raise RuntimeError("Update the memory between tasks, outside any compiled function.")
        request = Request(
            threshold=threshold,
            exclude=exclude,
            max_rank=max_rank,
            batch_size=batch_size,
            first_examples=first_examples,
            patches_per_image=patches_per_image,
            seed=seed,
            include=include,
            outputs=outputs,
            steps=steps,
            verbose=verbose,
            keep=keep,
            name=name,
            validation=validation,
        )
        survey = self._make_survey(model, request)
        with threads.updating(model):
            return self._record_task(survey, data)

    def _record_task(self, survey: Survey, data: Data) -> reports.UpdateReport:
        """Reads the data, grows the memory by it, and only then commits and binds."""
        model = survey.model
        live = self.live
        if live.waiting:
            binding.attach(live, model)
        old_layers = widening.add_widened_layers(live.layers, model)
        old_tasks = widening.widen_stand_ins(live.tasks, old_layers, [model])
        # A recording knows a layer by its id, and not by its name in the memory.
        ids = {bound.memory.name: str(id(bound.layer)) for bound in reported_layers(old_layers)}
        tasks_by_ids = tuple(task.on_layers(ids) for task in old_tasks)
        with backend.locally(model):
            recordings = record(
                survey, data, live.keep_statistics, tasks_by_ids, lambda: anchor_values(old_layers)
            )
            grown = growth.grow(
                old_layers, old_tasks, survey, recordings, live.unprojectable, live.keep_statistics
            )
        live.commit(grown.layers, grown.tasks, [model])
        live.note_recorded(model, grown.input_spec, survey.rehearses)
        if not binding.bind_if_free(live, model):
            warn(
                f"Model '{model.name}' is protected by another memory, which stays in force and "
                "lacks this task. To use this one, pass it to GPMOptimizer as `memory=`. To add "
                "the task to the model's own, call `update_memory` on a new GPMOptimizer."
            )
        return grown.report

    def check(self, model: keras.Layer, x: Data = None) -> Check:
        """Measures, without old data, how far a model's answers on each task have moved.

        It compares them to the answers at the task's update, on stand-ins that are never rehearsed.

        Args:
            model: The recorded model, or another with its inputs and outputs, such as a copy that
                was trained without protection, or quantized. Neither it nor the memory changes.
            x: Any current inputs, in any form that `update` takes. They show how the features of a
                classifier of photographs or text have moved, if it has learned since its update.

        Returns:
            A mapping from each task's name, which prints as a table. For a classifier it has the
            share of answers that have changed, with each class counting alike, and its `by_class`
            has each class's share. For a regression it has their root mean square change, in the
            output's units. A figure that cannot be trusted is NaN, and its `doubts` say why.

        Raises:
            ValueError: No task has stand-ins, or none fits the model.
        """
        return checking.check(self.live, model, x)

    def forget(self, name: str) -> None:
        """Stops protecting an anchored task, and deletes its stand-ins.

        The next `fit` first draws the model back to the answers of the tasks that came before it.
        The anchor and the pull's directions still include the task, so this is no way to erase
        data. Later tasks keep their own answers, with whatever harm it had done to them.

        Raises:
            ValueError: There is no such task, or it was recorded under another rule.
        """
        live = self.live
        layers, records = forgetting.forget_task(live.layers, live.tasks, name)
        live.commit(layers, records, live.roots)

    def check_arguments(self, model: keras.Layer, threshold: Any = None, **options: Any) -> None:
        """Raises what `update` would for these arguments, without any data, before training."""
        self._make_survey(model, Request(threshold, **options))

    def _make_survey(self, model: keras.Layer, request: Request) -> Survey:
        tasks.free_name(self.live.tasks, request.name)  # It refuses a name that is taken.
        return Survey(model, request, self.rule)

    def ranks(self) -> dict[str, int]:
        """Returns the number of protected directions in each matrix."""
        matrices = named_matrices(self._list_memories())
        return {name: int(matrix.directions.ranks.sum()) for name, matrix in matrices.items()}

    def basis(self, kernel: keras.Variable) -> Tensor:
        """Returns a weight's protected directions, as orthonormal columns `[d, k]`.

        The rows follow the kernel flattened to `[d, out]`, then one for the bias, if any. A
        grouped or depthwise kernel gives `[groups, d, k]`, padded with zero columns. An embedding's
        columns are one-hot, and come as a SciPy sparse array, or under TensorFlow as a sparse
        tensor, if they have over 4 million entries.
        """
        return inspection.columns(inspection.subspace_of(self.live.layers, kernel))

    def importance(self, kernel: keras.Variable) -> Tensor:
        """Returns the share of an update that is taken away along each column of `basis`.

        Under hard protection that is 1 for all. Under the anchored rule it ranks the directions:
        it is e / (e + the mean of all e), for a direction's energy e.
        """
        subspace = inspection.subspace_of(self.live.layers, kernel)
        importances = subspace.importances()
        if subspace.lookup:  # Only the protected rows of an embedding have a column in `basis`.
            importances = importances[:, subspace.basis[0] > 0]
        if len(importances) == 1:  # A kernel without groups needs no axis for them.
            importances = importances[0]
        return backend.to_tensor(importances.astype(subspace.basis.dtype))

    def summary(self, model: keras.Layer | None = None) -> str:
        """Returns a table of each weight's treatment and its reason, with `model`'s new ones."""
        models = self.live.roots if model is None else [model]
        return inspection.summary(self.live, models)

    def drift(self) -> dict[str, float]:
        """Measures, without old data, how far each matrix's response to its old inputs has moved.

        Each figure is ‖X W - X W₀‖ / ‖X W₀‖ over all recorded tasks, where X are the inputs that
        the matrix had when its task was recorded and W₀ its weights then. It does not include
        changes in X that come from drift in earlier layers. Under the anchored rule W₀ is the
        matrix at the last update, and X weighs each task by the size of its gradients.

        Raises:
            ValueError: The memory was recorded with `keep_statistics=False`.
        """
        drifts = {}
        for bound in reported_layers(self.live.layers):
            for name, drift in bound.drifts().items():
                if drift is None:
                    raise self._explain_missing_statistics(
                        bound.memory, bound.memory.matrices[name]
                    )
                drifts[f"{bound.memory.name}/{name}"] = drift
        return drifts

    def plot(self) -> inspection.Figure:
        """Returns a Matplotlib figure: how full each matrix is, its inputs' spectrum, its drift.

        If the tasks have stand-ins, a fourth panel shows the `check` of the memory's model.
        """
        live = self.live
        check = None
        if live.roots and any(task.held_out for task in live.tasks):
            check = checking.Checker(live, live.roots[0]).check()
        return inspection.draw(live.layers, check)

    def set_threshold(
        self, threshold: PerLayer[float], max_rank: PerLayer[float] | None = None
    ) -> reports.UpdateReport:
        """Rebuilds every basis at another threshold, under today's rule, from the statistics.

        After one task this equals `update` with that threshold. After several, their inputs are
        pooled with equal weight, and the threshold applies to the pool. It governs later training
        only: it does not undo drift.

        Raises:
            ValueError: The memory is empty, has no statistics, or uses the anchored rule.
        """
        memories = [memory for memory in self._list_memories() if memory.matrices]
        if not memories:
            raise ValueError("The memory has no bases yet. Call `update_memory` first.")
        if self.rule.needs_errors:
            raise ValueError(_NO_THRESHOLD)
        for memory in memories:
            for matrix in memory.matrices.values():
                if matrix.history is None:
                    raise self._explain_missing_statistics(memory, matrix)
        live = self.live
        layers, report = growth.regrow(
            live.layers, live.roots, self.rule, self.tasks, threshold, max_rank
        )
        live.commit(layers, live.tasks, live.roots)
        return report

    def release(self, layer: keras.Layer | str) -> None:
        """Lets the weights of a layer, and of those within it, change until the next update.

        The tasks keep their stand-ins, so the other layers stay rehearsed and can be checked.
        """
        layers = dict(self.live.layers)
        roots = [*self.live.roots, *(bound.layer for bound in layers.values())]
        if not roots:
            raise ValueError("The memory is empty, so there is nothing to release.")
        released = set()
        for selected in select(roots, layer, "release"):
            if bound := layers.get(id(selected)):
                released.add(bound.memory.name)
                free = dict.fromkeys(internals.own_weights(selected), "released")
                memory = LayerMemory(bound.memory.name, free=free)
                layers[id(selected)] = dataclasses.replace(bound, memory=memory)
        records = tuple(task.without_pull_on(released) for task in self.live.tasks)
        self.live.commit(layers, records, self.live.roots)

    def attach(self, model: keras.Layer) -> None:
        """Puts the memory in force on `model`, whose weights must be loaded already.

        Use it on a copy of the recorded model, or after a checkpoint without the model. It
        replaces any memory that the model had, so an empty one takes all protection away. An
        optimizer that trains only this model goes on with the new memory.

        Raises:
            ValueError: The memory belongs to another model.
        """
        ousted = [live for live in memories_in(Slot.within(model)) if live is not self.live]
        binding.attach(self.live, model)
        for live in ousted:
            for reader in list(live.readers):
                reader.follow(self, model)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the memory to the file `path`, atomically. Save the model's weights too."""
        stores.write(path, self.to_bytes())
        self.live.note_saved()

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], model: keras.Layer, skip_missing: bool = False
    ) -> ProjectionMemory:
        """Reads a memory onto `model`, whose weights should be loaded already.

        If the model carries a memory, that one stays in force until this is passed as `memory=`.

        Args:
            path: A file from `save`, a `.keras` or `.weights.h5` file, or an export's folder.
            model: The model that the memory was recorded on. It may have gained layers, and a
                layer may have been widened.
            skip_missing: Whether to drop the memory of layers that `model` lacks.

        Raises:
            ValueError: The file is damaged or newer than this release, or is another model's.
        """
        if not isinstance(model, keras.Layer) or not model.weights:
            raise ValueError(f"`model` must be a built Keras model. Received: {model!r}")
        snapshot = stores.read(path)
        memory = cls()
        placed = matching.match_and_place(snapshot, [model], skip_missing)
        memory.live.restore(snapshot, placed, [model])
        binding.bind_if_free(memory.live, model)
        memory.live.note_saved()
        return memory

    def to_bytes(self) -> bytes:
        """Returns the memory as `save` would write it, for a store of your own."""
        return storage.encode(self.live.waiting or self.live.snapshot())

    def restore(self, blob: bytes) -> None:
        """Replaces the memory by one from `to_bytes`. Call `attach` next, to name its model."""
        self.live.restore(storage.decode(blob, "The saved memory"), None, [])

    def serialize(self) -> str:
        """Called by `tf.train.Checkpoint`."""
        return base64.b64encode(self.to_bytes()).decode()

    def deserialize(self, string_value: str) -> None:
        """Called by `tf.train.Checkpoint`."""
        self.restore(base64.b64decode(string_value))

    def _list_memories(self) -> list[LayerMemory]:
        return [bound.memory for bound in reported_layers(self.live.layers)]

    def _explain_missing_statistics(self, memory: LayerMemory, matrix: MatrixMemory) -> ValueError:
        if matrix.curvature:
            return ValueError(_NO_THRESHOLD)
        if self.live.keep_statistics:
            cause = "it is quantized, or was read from an export, or an earlier update kept none"
        else:
            cause = "record with ProjectionMemory(keep_statistics=True) to have them"
        return ValueError(f"The memory has no statistics for {memory.name!r}: {cause}.")


def make_handle(live: LiveMemory) -> ProjectionMemory:
    """Returns a new `ProjectionMemory` that stands for `live`."""
    memory = ProjectionMemory()
    memory.live = live
    return memory


def memory_of(model: keras.Layer) -> ProjectionMemory | None:
    """Returns the memory that is in force on a model, if any."""
    live = binding.unite_memories(model)
    return make_handle(live) if live else None
