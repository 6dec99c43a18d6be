"""The optimizer wrapper that keeps updates out of the memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gpm_tf.adapters import internals
from gpm_tf.adapters.batches import Data
from gpm_tf.memory import (
    Plan,
    ProjectionMemory,
    UpdateReport,
    coverage,
    marks,
    tracing,
)
from gpm_tf.memory.records import warn
from gpm_tf.memory.storage import STORE_KEY, encode
from gpm_tf.optimizer import checks
from gpm_tf.optimizer.step import protected_apply
from gpm_tf.subspace.rules import RuleLike

# A config carries the marks of this many protected weights.
CONFIG_MARKS = 4


def _forwarded(name: str) -> Any:
    """An attribute of the inner optimizer. The base class's own would act on the wrapper alone."""

    def read(self: GPMOptimizer) -> Any:
        return getattr(self.inner_optimizer, name)

    def write(self: GPMOptimizer, value: Any) -> None:
        if "inner_optimizer" in vars(self):  # The base class's defaults come before it.
            setattr(self.inner_optimizer, name, value)

    return property(read, write)


@keras.saving.register_keras_serializable(package="gpm_tf")
class GPMOptimizer(keras.optimizers.Optimizer):
    """Wraps a Keras optimizer, so that new tasks leave the responses to old inputs alone.

    After a task, `update_memory` records what each layer relies on. Under the paper's rule that is
    an orthonormal basis M of the layer's inputs, and every later change ΔW of its weights satisfies
    Mᵀ ΔW = 0. While the memory is empty, the wrapper trains exactly as the inner optimizer does.

    Args:
        inner_optimizer: A Keras optimizer, or its name. Settings such as the learning rate,
            clipping and weight decay belong to it.
        memory: A memory to go on with, such as `old_optimizer.memory`. By default a new one.
        name: The optimizer's name.
        rule: `"anchored"`, or `AnchoredRule(strength)`, is the most accurate: it pulls the weights
            back where the old outputs would change. `"gpm"` is the paper's rule, and forbids every
            change that the old inputs would feel. `"sgp"` and `"covariance"`, or `ScaledRule` and
            `CovarianceRule`, forbid a share of it. The rule is kept in the memory, and by
            default stays what it is there: `"gpm"` in a new one.

    Attributes:
        memory: The `ProjectionMemory`.
        inner_optimizer: The wrapped optimizer.

    Raises:
        TypeError: `inner_optimizer` or `memory` is of another type.
        ValueError: `rule` is unknown, or `inner_optimizer` is a `LossScaleOptimizer` or a
            `GPMOptimizer`.

    Example:

    >>> model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(2)])
    >>> optimizer = gpm_tf.GPMOptimizer(keras.optimizers.Adam(0.1))
    >>> model.compile(optimizer=optimizer, loss="mse")
    >>> old, new = np.eye(8)[:3], np.ones((3, 8))
    >>> report = optimizer.update_memory(model, old, threshold=1.0)
    >>> before = model(old)
    >>> history = model.fit(new, np.ones((3, 2)), epochs=5, verbose=0)
    >>> np.allclose(model(old), before, atol=1e-5)
    True

    Reference:
        Saha, Garg and Roy, "Gradient Projection Memory for Continual Learning", ICLR 2021.
    """

    built: bool
    learning_rate = _forwarded("learning_rate")
    iterations = _forwarded("iterations")
    optimizers = _forwarded("optimizers")  # By which callbacks know a MultiOptimizer.
    weight_decay = _forwarded("weight_decay")
    clipnorm = _forwarded("clipnorm")
    clipvalue = _forwarded("clipvalue")
    global_clipnorm = _forwarded("global_clipnorm")
    use_ema = _forwarded("use_ema")
    ema_momentum = _forwarded("ema_momentum")
    ema_overwrite_frequency = _forwarded("ema_overwrite_frequency")
    loss_scale_factor = _forwarded("loss_scale_factor")
    gradient_accumulation_steps = _forwarded("gradient_accumulation_steps")
    momentum = _forwarded("momentum")
    _model_variables_moving_average = _forwarded("_model_variables_moving_average")

    def __init__(
        self,
        inner_optimizer: keras.optimizers.Optimizer | str,
        memory: ProjectionMemory | None = None,
        name: str | None = None,
        *,
        rule: RuleLike | None = None,
    ) -> None:
        inner_optimizer = checks.checked_inner(inner_optimizer)
        if memory is not None and not isinstance(memory, ProjectionMemory):
            raise TypeError(
                "`memory` must be a ProjectionMemory, such as `old_optimizer.memory` or the result "
                f"of `ProjectionMemory.load(path, model)`. Received: {memory!r}"
            )
        super().__init__(learning_rate=0.0, name=name or "gpm_optimizer")
        self.inner_optimizer = inner_optimizer
        self.memory = ProjectionMemory() if memory is None else memory
        if rule is not None:
            self.memory.rule = rule
        self._notes = _Notes(checks.rate_of(inner_optimizer))

    @property
    def variables(self) -> list[keras.Variable]:
        """The inner optimizer's variables."""
        if self.memory.tasks and tracing.called_from("keras.src.models", "get_state_tree"):
            warn(
                "A state tree does not hold the memory. Save it too, with `optimizer.memory.save`, "
                "or use `model.save_weights`, which holds both."
            )
        return self.inner_optimizer.variables

    def update_memory(
        self, model: keras.Layer, data: Data, threshold: Any = None, **options: Any
    ) -> UpdateReport:
        """Protects what `model` does on `data`: see `ProjectionMemory.update`.

        Args:
            model: The model that this optimizer trains, just after it has learned a task.
            data: That task's inputs.
            threshold: The share of each layer's input energy to protect. By default 0.97.
            **options: The other arguments of `ProjectionMemory.update`.

        Returns:
            The rank of each matrix, and the share of energy that it protects.

        Raises:
            ValueError: This optimizer does not train `model`, or the update fails.
        """
        if isinstance(model, keras.Layer) and tf.executing_eagerly():
            checks.check_model(self.memory, self._trainable_variables, model)
            if expected := self._expected():
                binding = self.memory.binding
                coverage.check_weights(binding, binding.layers(model), model.weights, expected)
        return self.memory.update(model, data, threshold, **options)

    @tf.autograph.experimental.do_not_convert
    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        variables = list(variables)
        if not self.inner_optimizer.built:
            self.inner_optimizer.build(variables)
            self.inner_optimizer.built = True
        self._trainable_variables = variables
        self.memory.binding.trained = variables
        self.built = True

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> Any:
        """Projects the gradients, runs the inner optimizer, and projects its change."""
        if trainable_variables is None and not self.built:
            raise ValueError("Call `optimizer.build(variables)` before `apply` without variables.")
        given = self._trainable_variables if trainable_variables is None else trainable_variables
        grads, variables = list(grads), list(given)
        if len(grads) != len(variables):
            raise ValueError(f"Received {len(grads)} gradients for {len(variables)} variables.")
        if grads:
            self.build(variables)
            checks.check_known(self.inner_optimizer, variables)
            protected_apply(self.inner_optimizer, grads, variables, self._plan)

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(self, grads_and_vars: Any) -> Any:
        """As `apply`, for pairs of a gradient and its variable. Returns the step count."""
        pairs = list(grads_and_vars)
        self.apply([grad for grad, _ in pairs], [variable for _, variable in pairs])
        return internals.step_counter(self.inner_optimizer)

    def _plan(self, variables: Sequence[Any]) -> Plan:
        binding = self.memory.binding
        if self._notes.checked != (id(binding), binding.version):
            with tf.init_scope():
                coverage.check_step(binding, list(self._trainable_variables), self._expected())
                if binding.tasks:
                    checks.check_rate(self.inner_optimizer, self._notes.first_rate)
            self._notes.checked = id(binding), binding.version
        return binding.plan(variables)

    def _expected(self) -> list[marks.Mark]:
        return [] if self.memory.tasks else self._notes.expected

    @tf.autograph.experimental.do_not_convert
    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """Ends a run of steps: makes the last anchored pull, and writes any moving averages.

        `fit` calls it. In a custom loop, call it with the trainable variables after the last step.
        """
        variables, binding = list(var_list), self.memory.binding
        plan = binding.plan(variables)
        binding.settle()
        if type(self.inner_optimizer) is not keras.optimizers.SGD or self.use_ema:
            plan.guard(lambda: self.inner_optimizer.finalize_variable_values(variables), variables)

    def scale_loss(self, loss: Any) -> Any:
        return self.inner_optimizer.scale_loss(loss)

    def set_weights(self, weights: Sequence[Any]) -> None:
        self.inner_optimizer.set_weights(weights)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def save_own_variables(self, store: Any) -> None:
        """Stores the memory. Keras stores the inner optimizer, as an object of its own."""
        models = tracing.enclosing_models()
        snapshot = self.memory.binding.snapshot(
            self.memory.get_config(), models, self._trainable_variables
        )
        store[STORE_KEY] = np.frombuffer(encode(snapshot), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        if STORE_KEY in store.keys():  # noqa: SIM118 - Keras' store is not a dict.
            self.memory.restore(np.asarray(store[STORE_KEY]).tobytes())

    def get_config(self) -> dict[str, Any]:
        """A config cannot hold the memory, so it holds marks by which its absence is noticed."""
        config = {
            "name": self.name,
            "inner_optimizer": keras.optimizers.serialize(self.inner_optimizer),
            "memory": self.memory.get_config(),
        }
        found = self._expected() or marks.marks_of(self.memory.binding.installed)[:CONFIG_MARKS]
        if self.memory.tasks and tracing.called_from("keras.src.legacy.saving"):
            warn("Keras' old .h5 format cannot hold the memory. Save the model as a .keras file.")
        return config | ({"marks": list(map(dataclasses.asdict, found))} if found else {})

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> GPMOptimizer:
        inner = keras.optimizers.deserialize(config["inner_optimizer"], custom_objects)
        optimizer = cls(inner, ProjectionMemory(**config["memory"]), config["name"])
        optimizer._notes.expected = [marks.Mark(**mark) for mark in config.get("marks", [])]
        return optimizer


@dataclasses.dataclass
class _Notes:
    """What the optimizer's checks go by. Keras would try to save plain lists and tuples.

    Attributes:
        first_rate: The inner optimizer's learning rate when it was wrapped.
        expected: The marks of the memory that this optimizer's config was taken from.
        checked: Which state of which memory the checks last ran on.
    """

    first_rate: float | None
    expected: list[marks.Mark] = dataclasses.field(default_factory=list)
    checked: tuple[int, int] | None = None
