"""The optimizer wrapper that keeps updates out of the memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import keras

from gpm_tf.core.backend import backend, internals
from gpm_tf.core.memory.live import LiveMemory
from gpm_tf.core.memory.reports import UpdateReport
from gpm_tf.core.memory.slots import Slot
from gpm_tf.core.messages import warn
from gpm_tf.core.optimizer import checks
from gpm_tf.core.optimizer.guard import Guard
from gpm_tf.core.projection_memory import ProjectionMemory, make_handle
from gpm_tf.core.recording.batches import Data
from gpm_tf.core.subspace.rules import RuleLike


def _forward(name: str) -> Any:
    """Returns a property that stands for an attribute of the inner optimizer."""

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
        memory: By default the one that the model carries, or else a new one. A memory that is
            given replaces the model's, so `ProjectionMemory()` starts afresh.
        name: The optimizer's name.
        rule: `"anchored"`, or `AnchoredRule(strength)`, is the most accurate: it rehearses the old
            tasks without their examples, and pulls the weights back. `"gpm"` is the paper's rule,
            and forbids every change that would move a layer's response to the old inputs. `"sgp"`,
            or `ScaledRule`, forbids a share of it. The rule is kept in the memory, and by default
            stays what it is there: `"gpm"` in a new one. A name keeps the settings, such as the
            strength, that the memory has for that rule.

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
    learning_rate = _forward("learning_rate")
    iterations = _forward("iterations")
    optimizers = _forward("optimizers")  # By which callbacks know a MultiOptimizer.
    weight_decay = _forward("weight_decay")
    clipnorm = _forward("clipnorm")
    clipvalue = _forward("clipvalue")
    global_clipnorm = _forward("global_clipnorm")
    use_ema = _forward("use_ema")
    ema_momentum = _forward("ema_momentum")
    ema_overwrite_frequency = _forward("ema_overwrite_frequency")
    loss_scale_factor = _forward("loss_scale_factor")
    gradient_accumulation_steps = _forward("gradient_accumulation_steps")
    momentum = _forward("momentum")
    _model_variables_moving_average = _forward("_model_variables_moving_average")

    def __init__(
        self,
        inner_optimizer: keras.optimizers.Optimizer | str,
        memory: ProjectionMemory | None = None,
        name: str | None = None,
        *,
        rule: RuleLike | None = None,
    ) -> None:
        inner_optimizer = checks.resolve_inner(inner_optimizer)
        if memory is not None and not isinstance(memory, ProjectionMemory):
            raise TypeError(
                "`memory` must be a ProjectionMemory, such as `old_optimizer.memory` or the result "
                f"of `ProjectionMemory.load(path, model)`. Received: {memory!r}"
            )
        super().__init__(learning_rate=0.0, name=name or "gpm_optimizer")
        self.inner_optimizer = inner_optimizer
        if memory is None:
            memory = make_handle(LiveMemory(provisional=True))
        self.memory = memory
        if rule is not None:
            self.memory.rule = rule
        self.guard = Guard(self)  # For gpm_tf itself. It is no part of the API.

    @property
    def variables(self) -> list[keras.Variable]:
        """The inner optimizer's variables; under JAX, also all that a protected step reads."""
        if not (backend.stateless and self.built):
            return list(self.inner_optimizer.variables)
        # A stateless loop, or `train_on_batch`, calls nothing else of ours before its step. So
        # only here can the optimizer take up a memory that was loaded or recorded behind its back.
        self.guard.catch_up()
        memory_variables = self.guard.gather_state()
        return [*self.inner_optimizer.variables, *memory_variables]

    def update_memory(
        self, model: keras.Layer, data: Data = None, threshold: Any = None, **options: Any
    ) -> UpdateReport:
        """Protects what `model` does on `data`: see `ProjectionMemory.update`.

        Args:
            model: The model that this optimizer trains, just after it has learned a task.
            data: That task's inputs. A language model needs none.
            threshold: The share of each layer's input energy to protect.
            **options: The other arguments of `ProjectionMemory.update`.

        Returns:
            The rank of each matrix, and the share of energy that it protects.

        Raises:
            ValueError: This optimizer does not train `model`, or the update fails.
        """
        record = functools.partial(self.memory.update, model, data, threshold, **options)
        if not isinstance(model, keras.Layer) or not backend.is_eager():
            return record()  # It raises the error that says what is wrong.
        compiled_optimizer = optimizer_of(model)
        compiled_with = compiled_optimizer.memory.live if compiled_optimizer else None
        if not self.memory.live.is_blank or self.built:
            checks.check_model(self.memory.live, self._trainable_variables, model, compiled_with)
        self.guard.enter(model, recording=True)
        checks.check_copies(Slot.within(model))
        if compiled_with and compiled_with is not self.memory.live and not compiled_with.is_blank:
            warn(
                f"Model '{model.name}' is compiled with another memory. Compile it with this "
                "optimizer before the next `fit`, or this task is not protected."
            )
        return record()

    @backend.untraced
    def rehearsal_loss(self, model: keras.Layer, x: Any, scale: float = 1.0) -> Any:
        """Returns what a custom loop must add to its loss under the anchored rule. `fit` adds it.

        It is the divergence of the model's answers from the recorded model's, on inputs like the
        old ones. With nothing to rehearse it is 0.

        Args:
            model: The model that is being trained.
            x: The batch's inputs.
            scale: The size of your loss against a mean cross-entropy or a mean squared error. For a
                sum over the batch, that is the batch size.
        """
        return self.guard.rehearsal_loss(model, x, scale)

    @backend.untraced
    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        variables = list(variables)
        if not self.inner_optimizer.built:
            self.inner_optimizer.build(variables)
            self.inner_optimizer.built = True
        self._trainable_variables = variables
        self.built = True
        self.guard.note_built(variables)

    @backend.untraced
    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> Any:
        """Projects the gradients, runs the inner optimizer, and projects its change."""
        if trainable_variables is None:
            if not self.built:
                raise ValueError(
                    "Call `optimizer.build(variables)` before `apply` without variables."
                )
            trainable_variables = self._trainable_variables
        grads = list(grads)
        variables = list(trainable_variables)
        if len(grads) != len(variables):
            raise ValueError(f"Received {len(grads)} gradients for {len(variables)} variables.")
        if grads:
            self.guard.apply(grads, variables, lambda: self.build(variables))

    @backend.untraced
    def apply_gradients(self, grads_and_vars: Any) -> Any:
        """As `apply`, for pairs of a gradient and its variable. Returns the step count."""
        pairs = list(grads_and_vars)
        self.apply([grad for grad, _ in pairs], [variable for _, variable in pairs])
        return internals.step_counter(self.inner_optimizer)

    def stateless_apply(
        self, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        """As in Keras. Read `variables` anew after each change of the memory."""
        shapes = [tuple(value.shape) for value in optimizer_variables]
        if backend.stateless and shapes != [variable.shape for variable in self.variables]:
            raise ValueError(
                "The memory has changed since these `optimizer_variables` were read. Assign them "
                "to `optimizer.variables` before `update_memory`, and read those again after it."
            )
        return super().stateless_apply(optimizer_variables, grads, trainable_variables)

    @backend.untraced
    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """Ends a run of steps: makes the last anchored pull, and writes any moving averages.

        `fit` calls it. In a custom loop, call it with the trainable variables after each epoch.
        """
        variables = list(var_list)
        inner = self.inner_optimizer
        if backend.stateless and any(internals.held_value(weight) is None for weight in variables):
            return  # The first step of a `fit` has failed. Its error must be the one to show.
        with backend.in_step():
            plan = self.guard.finish_steps(variables)
            stock = keras.Optimizer.finalize_variable_values  # It only writes the averages.
            if self.use_ema or type(inner).finalize_variable_values is not stock:
                plan.guard(lambda: inner.finalize_variable_values(variables), variables)
        if backend.stateless and self.use_ema:
            # A weight and its average now share a buffer, which JAX's next step would refuse.
            for variable in variables:
                variable.assign(keras.ops.copy(variable.value))

    def scale_loss(self, loss: Any) -> Any:
        return self.inner_optimizer.scale_loss(loss)

    def set_weights(self, weights: Sequence[Any]) -> None:
        self.inner_optimizer.set_weights(weights)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def save_own_variables(self, store: Any) -> None:
        """Keras stores the inner optimizer by itself, and the memory with the model."""

    def load_own_variables(self, store: Any) -> None:
        """See `save_own_variables`."""

    def get_config(self) -> dict[str, Any]:
        inner = keras.optimizers.serialize(self.inner_optimizer)
        return {"name": self.name, "inner_optimizer": inner, "memory": self.memory.get_config()}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> GPMOptimizer:
        inner = config["inner_optimizer"]
        # Under PyTorch, Keras puts a class of its own in an optimizer's place. Load the public one.
        if str(inner.get("module")).startswith("keras.src.backend.torch"):
            inner = inner | {"module": "keras.optimizers", "registered_name": None}
        inner = keras.optimizers.deserialize(inner, custom_objects)
        optimizer = cls(inner, name=config["name"])
        optimizer.memory.live.configure(**config["memory"])
        return optimizer


def optimizer_of(model: keras.Layer | None) -> GPMOptimizer | None:
    """Returns the model's `GPMOptimizer`, or `None`. Under mixed precision it is inside another."""
    optimizer = getattr(model, "optimizer", None)
    while optimizer is not None and not isinstance(optimizer, GPMOptimizer):
        optimizer = getattr(optimizer, "inner_optimizer", None)
    return optimizer
