"""The optimizer wrapper that keeps updates out of the memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gpm_tf.memory import Plan, ProjectionMemory, UpdateReport, memory_of, variable_key
from gpm_tf.memory.recording import Request
from gpm_tf.memory.records import warn
from gpm_tf.memory.storage import STORE_KEY
from gpm_tf.optimizer.step import guarded, protected_apply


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

    After a task, `update_memory` finds for each layer an orthonormal basis M of the inputs that
    it relies on. Every later change ΔW of that layer's weights then satisfies Mᵀ ΔW = 0. While
    the memory is empty, the wrapper trains exactly as the inner optimizer does.

    Args:
        inner_optimizer: A Keras optimizer, or its name. Settings such as the learning rate,
            clipping and weight decay belong to it.
        memory: A memory to go on with, such as `old_optimizer.memory`. By default a new one.
        name: The optimizer's name.
        rule: `"gpm"` protects in full. `ScaledRule(alpha)` and `CovarianceRule(alpha)`, or `"sgp"`
            and `"covariance"`, protect softly: an update keeps a share of its part along each
            direction, so old responses move a little and layers keep learning. The rule is kept
            in the memory, and by default stays what it is there: `"gpm"` in a new one.

    Example:

    >>> model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(2)])
    >>> optimizer = GPMOptimizer(keras.optimizers.Adam(0.1))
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
    variables = _forwarded("variables")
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
        rule: Any = None,
    ) -> None:
        inner_optimizer = _checked(inner_optimizer)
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
        self._checked_memory = 0

    def update_memory(
        self,
        model: keras.Layer,
        data: Any,
        threshold: Any = None,
        *,
        exclude: Any = (),
        max_rank: Any = None,
        batch_size: int | None = None,
        first_examples: Any = None,
        patches_per_image: int | None = 32,
        seed: int = 0,
    ) -> UpdateReport:
        """Protects what `model` does on `data`. It succeeds for all layers, or changes nothing.

        `threshold`, `max_rank` and `first_examples` take one value, a list with one for each
        projected layer in the model's order, or a dict by layer or name.

        Args:
            model: The model, just after it has learned a task.
            data: That task's inputs: arrays (in a list or dict for several inputs), a batched
                `tf.data.Dataset`, a `PyDataset` or an iterator of batches. Labels are ignored.
                All of it is read, in batches. With several workers, each passes its own shard.
            threshold: The share of each layer's input energy to protect, in (0, 1]. At 1 the
                outputs on `data` no longer move; lower values leave more room for new tasks.
                By default 0.97, and 1 under `CovarianceRule`.
            exclude: Layers, their names, or weights, for which nothing is recorded.
            max_rank: The most directions to protect in a matrix: a count, or a share of all.
            batch_size: For arrays. By default chosen from the size of an example.
            first_examples: Lets a layer see only this many examples, as the paper's code does.
            patches_per_image: Once a convolution has seen 50,000 patches, it takes this many at
                random from each further image, weighted to stand for all. `None`, or hard
                protection at a threshold of 1, takes every patch.
            seed: For that sampling.

        Returns:
            The rank of each matrix, and the share of energy that it protects.
        """
        self._check_model(model)
        request = Request(
            threshold, exclude, max_rank, batch_size, first_examples, patches_per_image, seed
        )
        return self.memory._update(model, data, request)

    def _check_model(self, model: keras.Layer) -> None:
        if not isinstance(model, keras.Layer):
            raise TypeError(
                "Call `update_memory(model, data)` with a Keras model first. "
                f"Received: {type(model).__name__}"
            )
        if not tf.executing_eagerly():
            raise RuntimeError("Call `update_memory` between tasks, outside any `tf.function`.")
        self.memory._state.entries(model)
        weights = set(map(variable_key, model.weights))
        trained = set(map(variable_key, self._trainable_variables))
        ours = trained | self.memory._state.keys()
        compiled_with = memory_of(model)
        if compiled_with is self.memory or not weights or weights & trained:
            return
        if not weights & ours and (ours or compiled_with is not None):
            raise ValueError(
                f"This optimizer was not made for model '{model.name}': it trains none of its "
                "weights. Use the optimizer that the model was compiled with."
            )
        if getattr(model, "optimizer", None) is not None:
            warn(
                f"Model '{model.name}' is compiled with another optimizer. Compile it with this "
                "one before the next `fit`, or nothing is protected."
            )

    @tf.autograph.experimental.do_not_convert
    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        variables = list(variables)
        if not self.inner_optimizer.built:
            self.inner_optimizer.build(variables)
            self.inner_optimizer.built = True
        self._trainable_variables = variables
        self.memory._state.trained = variables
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
            protected_apply(self.inner_optimizer, grads, variables, self._plan)

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(self, grads_and_vars: Any) -> Any:
        """As `apply`, for pairs of a gradient and its variable. Returns the step count."""
        pairs = list(grads_and_vars)
        self.apply([grad for grad, _ in pairs], [variable for _, variable in pairs])
        return self.inner_optimizer._iterations

    def _plan(self, variables: Sequence[Any]) -> Plan:
        plan = self.memory._state.plan(variables)
        if self._checked_memory != id(self.memory):
            self.memory._state.check_covers(list(self._trainable_variables))
            self._checked_memory = id(self.memory)
        return plan

    @tf.autograph.experimental.do_not_convert
    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        """Lets the inner optimizer write its averages to the weights, outside the memory."""
        variables = list(var_list)
        if type(self.inner_optimizer) is not keras.optimizers.SGD or self.use_ema:
            before = self.memory._state.plan(variables)
            guarded(
                lambda: self.inner_optimizer.finalize_variable_values(variables), variables, before
            )

    def scale_loss(self, loss: Any) -> Any:
        return self.inner_optimizer.scale_loss(loss)

    def set_weights(self, weights: Sequence[Any]) -> None:
        self.inner_optimizer.set_weights(weights)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def save_own_variables(self, store: Any) -> None:
        """Stores the memory. Keras stores the inner optimizer, as an object of its own."""
        store[STORE_KEY] = self.memory._dump(self._trainable_variables)

    def load_own_variables(self, store: Any) -> None:
        if STORE_KEY in store.keys():  # noqa: SIM118 - Keras' store is not a dict.
            self.memory._restore(np.asarray(store[STORE_KEY]).tobytes())

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "inner_optimizer": keras.optimizers.serialize(self.inner_optimizer),
            "memory": self.memory.get_config(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> GPMOptimizer:
        inner = keras.optimizers.deserialize(config["inner_optimizer"], custom_objects)
        return cls(inner, ProjectionMemory(**config["memory"]), config["name"])


def _checked(inner: Any) -> keras.optimizers.Optimizer:
    if isinstance(inner, str):
        inner = keras.optimizers.get(inner)
    if not isinstance(inner, keras.optimizers.Optimizer):
        raise TypeError(
            "`inner_optimizer` must be a Keras optimizer, such as keras.optimizers.SGD(0.01). "
            f"Received: {inner!r}"
        )
    if isinstance(inner, keras.optimizers.LossScaleOptimizer):
        raise ValueError(
            "A LossScaleOptimizer inside GPMOptimizer would stop learning after an overflow. Put "
            "it outside: LossScaleOptimizer(GPMOptimizer(...)). `compile` does that by itself."
        )
    if isinstance(inner, GPMOptimizer):
        raise ValueError(
            "The inner optimizer is a GPMOptimizer already. To go on with its memory, use "
            "GPMOptimizer(new_inner, memory=old_optimizer.memory)."
        )
    return inner
