"""JAX, where a step is a pure function of the variables that it is given."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import jax
import keras
import numpy as np
from jax import numpy as jnp
from jax.experimental import multihost_utils

from gpm_tf.core.backend import base, internals
from gpm_tf.core.backend.base import Context, F, Tensor


def _is_abstract(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and value.to_concrete_value() is None


def _tracing() -> bool:
    return _is_abstract(jax.lax.iota(np.int32, 1))


def _unless_zero(gradient: Tensor) -> Tensor | None:
    """JAX gives zeros for a weight that the outputs do not depend on, and the others `None`."""
    if _is_abstract(gradient) or np.asarray(gradient).any():
        return gradient
    return None


def _outer_factors(gradient: Tensor) -> tuple[Tensor, Tensor] | None:
    """JAX traces a dense layer's gradient as (Δᵀ X)ᵀ, and prunes that if it is not used."""
    turn = getattr(gradient, "parent", None)
    if turn is None or turn.primitive is not jax.lax.transpose_p:
        return None
    product = getattr(turn.in_tracers[0], "parent", None)
    if product is None or product.primitive is not jax.lax.dot_general_p:
        return None
    plain = product.params["dimension_numbers"] == (((0,), (0,)), ((), ()))
    errors, inputs = product.in_tracers
    if plain and inputs.ndim == errors.ndim == 2:
        return inputs, errors
    return None


class Traces(base.Traces):
    """JAX does not say which functions hold a trace, so all of them are traced again."""

    _stamped = False

    def stamp(self) -> None:
        self._stamped = self._stamped or _tracing()

    def retire(self, variables: Iterable[keras.Variable] = ()) -> None:
        if self._stamped:
            jax.clear_caches()
        self._stamped = False


class Workers(base.Workers):
    """Arrays travel as bytes, since JAX would round float64 to float32."""

    def __init__(self) -> None:
        self.rank = jax.process_index()
        self.count = jax.process_count()

    def sum(self, array: Any) -> np.ndarray:
        array = np.asarray(array, np.float64)
        if not array.size:
            return array
        gathered = multihost_utils.process_allgather(np.frombuffer(array.tobytes(), np.uint8))
        return gathered.view(np.float64).sum(axis=0).reshape(array.shape)

    def from_chief(self, array: np.ndarray) -> np.ndarray:
        shape = array.shape
        if shape:
            shape = tuple(multihost_utils.broadcast_one_to_all(np.array(shape, np.int32)))
        if array.shape != shape:
            array = np.zeros(shape, array.dtype)
        if not array.size:
            return array
        received = multihost_utils.broadcast_one_to_all(np.frombuffer(array.tobytes(), np.uint8))
        return np.array(received, np.uint8).view(array.dtype).reshape(shape)


class Growing(base.Growing):
    """A trace holds the array as a constant."""

    def __init__(self, array: np.ndarray, fixed: bool = False) -> None:
        self._traces = Traces()
        super().__init__(array)

    def assign(self, array: np.ndarray) -> None:
        self._traces.retire()
        with jax.ensure_compile_time_eval():
            self._value = jnp.asarray(array)

    def read(self, if_empty: str | None = None) -> Tensor:
        self._traces.stamp()
        if if_empty and not self._value.size and _tracing() and not internals.is_symbolic():
            raise ValueError(if_empty)
        return self._value


class Jax(base.Backend):
    stateless = True
    compiles_operations = True
    Traces = Traces
    Growing = Growing

    def read(self, variable: Any) -> Tensor:
        value = keras.ops.convert_to_tensor(variable, sparse=False)
        if hasattr(variable, "unpadded_rows"):
            return value[:, : variable.unpadded_rows]
        return value

    def concrete(self, value: Any) -> Any:
        if isinstance(value, jax.core.Tracer):
            return value.to_concrete_value()
        return value

    def to_numpy(self, tensor: Any) -> np.ndarray:
        """All processes must call it for an array of which each holds only a part."""
        array = internals.held_value(tensor) if isinstance(tensor, keras.Variable) else tensor
        is_value = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
        if is_value and not array.is_fully_addressable and not array.is_fully_replicated:
            tensor = multihost_utils.process_allgather(array, tiled=True)
        return super().to_numpy(tensor)

    def variable(self, value: np.ndarray, beside: keras.Variable) -> Any:
        """JAX has no 64-bit types by default, and warns if one is asked for by name."""
        dtype = jax.dtypes.canonicalize_dtype(value.dtype)
        return super().variable(value.astype(dtype, copy=False), beside)

    def constant(self, value: np.ndarray, beside: keras.Variable) -> Any:
        """Under model parallelism, a stack of matrices is split by rows, padded to equal parts."""
        spread = keras.distribution.distribution()
        if not isinstance(spread, keras.distribution.ModelParallel) or value.ndim < 3:
            return self.variable(value, beside)
        mesh = spread.device_mesh
        axes = dict(zip(mesh.axis_names, mesh.shape, strict=True)) | {spread.batch_dim_name: 0}
        axis = max(axes, key=axes.__getitem__)
        if axes[axis] < 2 or value.shape[1] < axes[axis] or not value.size:
            return self.variable(value, beside)
        padding = [(0, 0), (0, -value.shape[1] % axes[axis]), (0, 0)]
        variable = self.variable(np.pad(value, padding), beside)
        variable.unpadded_rows = value.shape[1]
        with self.outside_trace():
            internals.lay_out(variable, keras.distribution.TensorLayout([None, axis, None], mesh))
        return variable

    def replace(self, constant: Any, value: np.ndarray) -> None:
        padding = [(0, n - m) for n, m in zip(constant.shape, value.shape, strict=True)]
        constant.assign(np.pad(value, padding))

    def matmul(
        self, a: Tensor, b: Tensor, ta: bool = False, tb: bool = False, exact: bool = True
    ) -> Tensor:
        if ta:
            a = a.mT
        if tb:
            b = b.mT
        return jnp.matmul(a, b, precision="highest")

    def exact(self) -> Context:
        return jax.default_matmul_precision("highest")

    def factors(self, layer: keras.Layer, kernel: keras.Variable) -> base.Factors:
        return _outer_factors

    def differentiate(
        self, function: Callable[[list[Tensor]], list[Tensor]], weights: Sequence[keras.Variable]
    ) -> base.Pullback:
        _, pullback = jax.vjp(function, list(map(self.read, weights)))
        return lambda errors: list(map(_unless_zero, pullback(errors)[0]))

    def eagerly(self, on: bool = True) -> Context:
        return jax.disable_jit(on)

    def is_eager(self, *values: Any) -> bool:
        if values:
            return not any(map(_is_abstract, keras.tree.flatten(values)))
        return not _tracing()

    def compiled_pure(self, function: F) -> F:
        return cast(F, jax.jit(function))

    @contextlib.contextmanager
    def outside_trace(self) -> Iterator[None]:
        with jax.ensure_compile_time_eval(), internals.stateless_scope(None):
            yield

    def when(self, condition: Tensor, action: Callable[[], None], changes: Sequence[Any]) -> None:
        if not _is_abstract(condition):
            return super().when(condition, action, changes)

        def run() -> list[Tensor]:
            with internals.stateless_scope(internals.scope_values()):
                action()
                return [variable.value for variable in changes]

        values = jax.lax.cond(condition, run, lambda: [variable.value for variable in changes])
        for variable, value in zip(changes, values, strict=True):
            variable.assign(value)

    def renew_step(self, model: keras.Model) -> None:
        if keras.distribution.distribution() is not None:  # Keras has fixed each one's sharding.
            model.make_train_function(force=True)

    def workers(self, weight: keras.Variable) -> base.Workers:
        return Workers() if jax.process_count() > 1 else base.Workers()

    @contextlib.contextmanager
    def locally(self, model: keras.Layer) -> Iterator[None]:
        """Gives the variables whole copies for a while, as their arrays span all processes."""
        with contextlib.ExitStack() as stack:
            if jax.process_count() > 1:
                stack.callback(
                    keras.distribution.set_distribution, keras.distribution.distribution()
                )
                keras.distribution.set_distribution(None)
                for variable in model.variables:
                    copy = jnp.asarray(self.to_numpy(variable.value))
                    stack.enter_context(internals.shadowed(variable, "_value", copy))
            yield


BACKEND = Jax()
