"""Trust Region Gradient Projection (Lin et al., ICLR 2022)."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gpm_tf import Rule
from gpm_tf.architectures import Architecture
from gpm_tf.benchmarks import Task, TaskSpec
from gpm_tf.methods.gpm import GPM
from gpm_tf.methods.parts import checks, kernels
from gpm_tf.methods.parts.substitution import (
    Substitutes,
    TaskViews,
    call_with,
    loss_gradients,
    variable,
)
from gpm_tf.training import Step, Trainer
from gpm_tf.training.step import cross_entropy


class TRGP(GPM):
    """GPM in which a task may rescale the frozen subspaces of the old tasks most like it.

    A layer's kernel is W + Σ B (Q - I) Bᵀ W, over the bases B of the chosen tasks. Each task keeps
    its own matrices Q, so testing needs the task's identity and the bases. Unlike the paper's, it
    scales shortcuts too, chooses its regions from as many examples as it records, and lets the
    first task's rank reach the threshold, as our GPM and SGP do.

    Args:
        trust: An old task is chosen if more than this share of the gradient's norm lies in it.
        regions: The most old tasks to choose in each layer.
        options: Those of `GPM`.

    Attributes:
        columns: By task and layer, which of the memory's columns are that task's basis.
        chosen: By task and layer, the old tasks in its trust region.
        scales: Likewise, their Q.
    """

    name = "trgp"
    needs_identity = True

    def __init__(self, trust: float = 0.5, regions: int = 2, **options: Any) -> None:
        super().__init__(**options)
        self.trust, self.regions = checks.amount("trust", trust), checks.count("regions", regions)

    def build(self, architecture: Architecture, specs: Sequence[TaskSpec], seed: int) -> None:
        super().build(architecture, specs, seed)
        self.kernels = [one.kernel for one in kernels.kernel_layers(self.network.shared(), "TRGP")]
        self._views = TaskViews(self.network, self.substitutes, self.reads)
        self.columns: list[list[np.ndarray]] = []
        self.chosen: list[list[list[int]]] = []
        self.scales: list[list[list[keras.Variable]]] = []
        self._bases: list[list[tf.Tensor]] = []

    def _keep_basis(self, columns: list[np.ndarray]) -> None:
        """The memory only ever appends columns, so a task's stay where they are."""
        self.columns.append(columns)
        pairs = zip(self.kernels, columns, strict=True)
        self._bases.append([tf.gather(self.memory.basis(k), own, axis=1) for k, own in pairs])

    def _choose(self, task: Task, trainer: Trainer) -> list[list[int]]:
        sample = trainer.random(task, 3).permutation(len(task.train))[: np.max(self.examples)]
        model = self.network.model(task.spec.index)
        chosen = []
        for layer, one in enumerate(loss_gradients(model, self.kernels, *task.train.take(sample))):
            gradient = kernels.matrix(one)
            norms = [tf.norm(tf.matmul(own[layer], gradient, True)) for own in self._bases]
            *inside, whole = trainer.cluster.agreed([*norms, tf.norm(gradient)])
            best = np.argsort(inside)[::-1][: self.regions].tolist()
            chosen.append([earlier for earlier in best if inside[earlier] > self.trust * whole])
        return chosen

    def learn(self, task: Task, past: Callable[[int], Task], trainer: Trainer) -> None:
        self.chosen.append(
            self._choose(task, trainer) if self.columns else [[] for _ in self.kernels]
        )
        self.scales.append(
            [
                [variable(np.eye(len(self.columns[earlier][layer]))) for earlier in region]
                for layer, region in enumerate(self.chosen[-1])
            ]
        )
        super().learn(task, past, trainer)

    def regions_of(self, index: int, layer: int) -> list[tuple[tf.Tensor, tf.Tensor]]:
        """Returns each B with its Q - I."""
        pairs = zip(self.chosen[index][layer], self.scales[index][layer], strict=True)
        return [(self._bases[old][layer], q - tf.eye(q.shape[0])) for old, q in pairs]

    def substitutes(self, index: int, dense: bool = True) -> Substitutes:
        found = []
        for layer, kernel in enumerate(self.kernels):
            if len(kernel.shape) == 2 and not dense:
                continue
            plain = scaled = kernels.matrix(tf.convert_to_tensor(kernel))
            for basis, change in self.regions_of(index, layer):
                scaled += basis @ (change @ tf.matmul(basis, plain, transpose_a=True))
            found.append((kernel, tf.reshape(scaled, kernel.shape)))
        return found

    def reads(self, index: int) -> list[keras.Variable]:
        return keras.tree.flatten(self.scales[index])

    def measure_statistics(self, task: Task, trainer: Trainer) -> None:
        self._views.measure_statistics(task, trainer)

    def model_for(self, index: int) -> keras.Model:
        return self._views.for_testing(index)

    def for_serving(self) -> dict[str, keras.Model]:
        return self._views.for_serving()

    def unprotected(self, task: Task) -> Step:
        return _Step(self, task.spec.index)

    def consolidate(self, task: Task, trainer: Trainer) -> None:
        self.memory.rule = rule = _SharingRule()
        super().consolidate(task, trainer)
        self.memory.rule = Rule()
        self._keep_basis(rule.found[: len(self.kernels)])  # A head comes last.

    def get_state(self) -> dict[str, Any]:
        scales = keras.tree.map_structure(lambda q: q.numpy(), self.scales)
        own = {"columns": list(self.columns), "chosen": list(self.chosen), "scales": scales}
        return {**super().get_state(), **own}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.chosen = list(state["chosen"])
        self.scales = keras.tree.map_structure(variable, state["scales"])
        for columns in state["columns"]:
            self._keep_basis(columns)

    def footprint(self) -> dict[str, int]:
        size = sum(q.shape[0] ** 2 for q in keras.tree.flatten(self.scales))
        return {**super().footprint(), "added_weights": size}


@dataclasses.dataclass(frozen=True)
class _SharingRule(Rule):
    """A task's basis is the strongest among the old columns and the new directions together.

    Attributes:
        found: The columns of that basis, for each matrix in turn.
    """

    found: list[np.ndarray] = dataclasses.field(default_factory=list)

    def get_config(self) -> dict[str, Any]:
        return Rule().get_config()

    def grown(
        self, old: Any, moment: Any, threshold: float, cap: int | None, tasks: int = 1
    ) -> Any:
        every = old.grown(moment, 1.0, cap).basis
        energies = moment.along(every)[0]
        order = np.argsort(-energies, kind="stable")
        short = np.cumsum(energies[order]) < threshold * moment.energy()[0]
        own = np.sort(order[: short.sum() + 1])
        self.found.append(own)
        rank = max(old.basis.shape[2], own.max(initial=-1) + 1)
        return dataclasses.replace(old, basis=every[:, :, :rank].copy())


class _Scaling(keras.layers.Layer):
    """Applies I + Σ B (Q - I) Bᵀ to a dense layer's inputs, which are smaller than its kernel."""

    def __init__(self, regions: Callable[[], list[tuple[tf.Tensor, tf.Tensor]]]) -> None:
        super().__init__(dtype="float32")
        self._regions = regions

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        terms = [tf.matmul(inputs @ b @ q, b, transpose_b=True) for b, q in self._regions()]
        return sum(terms, inputs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape


class _Step(Step):
    def __init__(self, method: TRGP, index: int) -> None:
        super().__init__(method.network.model(index), validating=method.network.validating)
        self._method, self._index = method, index

        def call(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
            for place, kernel in enumerate(method.kernels):
                if isinstance(layer, keras.layers.Dense) and layer.kernel is kernel:
                    return layer(
                        _Scaling(functools.partial(method.regions_of, index, place))(*args)
                    )
            return layer(*args, **kwargs)

        self._scaled = keras.models.clone_model(
            self.model, clone_function=lambda layer: layer, call_function=call
        )

    @property
    def trainable_variables(self) -> list[Any]:
        return [*super().trainable_variables, *self._method.reads(self._index)]

    @property
    def variables(self) -> list[Any]:
        return [*super().variables, *self._method.reads(self._index)]

    def loss(self, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        substitutes = self._method.substitutes(self._index, dense=False)
        return cross_entropy(y, call_with(self._scaled, substitutes, x, True))

    def predict(self, x: Any) -> tf.Tensor:
        with self.validating():
            return call_with(self.model, self._method.substitutes(self._index), x, False)
