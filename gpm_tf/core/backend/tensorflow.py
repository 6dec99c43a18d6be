"""TensorFlow: graphs, `tf.distribute` and checkpoints. It has every private name of TensorFlow."""

from __future__ import annotations

import concurrent.futures
import contextlib
import re
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function

from gpm_tf.core.backend import base
from gpm_tf.core.backend.base import Context, F, Tensor
from gpm_tf.core.messages import warn

__all__ = ["BACKEND", "TRACED", "Function"]

# Every `tf.function` that has been traced since the import, by its id. `hooks.py` adds them.
TRACED: weakref.WeakValueDictionary[int, Function] = weakref.WeakValueDictionary()

_STALE = "the_gpm_memory_changed_after_this_function_was_traced__trace_it_again"

if not hasattr(getattr(tf.function(lambda: None), "_function_cache", None), "clear"):
    warn(
        f"TensorFlow {tf.__version__} has moved the cache of `tf.function`, so a compiled step "
        "will fail after an update of the memory. Compile the model again then, or upgrade gpm_tf."
    )


def _unwrap(variable: Any) -> Any:
    """Returns the TensorFlow variable behind a Keras variable or one replica's copy."""
    if isinstance(variable, keras.Variable):
        variable = variable._value
    for holder in (variable, getattr(variable, "__dict__", {}).get("_handle")):
        if holder is not None and hasattr(holder, "_distributed_container"):
            return holder._distributed_container()
    return variable


def _strategy_of(weight: keras.Variable) -> tf.distribute.Strategy | None:
    return getattr(_unwrap(weight), "distribute_strategy", None)


def outer_factors(gradient: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor] | None:
    """Returns X and Δ if the graph computes `gradient` as exactly Xᵀ Δ.

    That is a dense layer's gradient, and P Xᵀ Δ equals (X P)ᵀ Δ. Anything added to the gradient
    (a regulariser, a second use of the weight, clipping) ends the graph in another operation, so
    the shortcut never applies where it would be wrong. TensorFlow prunes the unused product.
    """
    if not tf.is_symbolic_tensor(gradient):
        return None
    op = gradient.op
    while op.type == "Identity":
        op = op.inputs[0].op
    if op.type != "MatMul" or not op.get_attr("transpose_a") or op.get_attr("transpose_b"):
        return None
    inputs, errors = op.inputs
    return tf.ensure_shape(inputs, [None, gradient.shape[0]]), errors


def _pieces(tensor: tf.Tensor) -> list[tf.Tensor]:
    """Returns three float32 tensors of 8 significant bits each, whose sum is `tensor`."""
    pieces = []
    for _ in range(2):
        pieces.append(tf.bitcast(tf.bitcast(tensor, tf.int32) & -(2**16), tf.float32))
        tensor = tensor - pieces[-1]
    return [*pieces, tensor]


class Traces(base.Traces):
    """Each stamped trace captures a small resource, by which its `tf.function` is found.

    The resource is then destroyed: a concrete function, which cannot trace again, fails instead of
    training with the old memory. An assertion would not do, as XLA drops them.
    """

    _handle: Any = None

    def stamp(self) -> None:
        if tf.executing_eagerly():
            return
        if self._handle is None:
            with tf.init_scope():
                name = f"{_STALE}__{uuid.uuid4().hex}"
                self._handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name=name)
                tf.raw_ops.AssignVariableOp(resource=self._handle, value=0.0)
            self._destroy = weakref.finalize(self, _destroy, self._handle)
            self._destroy.atexit = False
        tf.raw_ops.AssignAddVariableOp(resource=self._handle, value=1.0)  # Adding 0 is pruned.

    def retire(self, variables: Iterable[keras.Variable] = ()) -> None:
        handles = set[int]()
        for variable in map(_unwrap, variables):
            copies = getattr(variable, "values", (variable,))
            handles.update(id(copy.handle) for copy in copies)
        if self._handle is not None:
            handles.add(id(self._handle))
        for reference in TRACED.valuerefs():  # A list, which other threads do not change.
            if cache := getattr(reference(), "_function_cache", None):
                captures = (x for trace in cache.values() for x in trace.graph.external_captures)
                if not handles.isdisjoint(map(id, captures)):
                    cache.clear()
        if self._handle is not None:
            self._destroy()
            self._handle = None


def _destroy(handle: Any) -> None:
    with tf.init_scope():
        tf.raw_ops.DestroyResourceOp(resource=handle)


class Workers(base.Workers):
    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy = strategy
        local = len(strategy.extended.worker_devices)
        replicas = strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        self.rank = int(strategy.experimental_local_results(replicas)[0]) // local
        self.count = strategy.num_replicas_in_sync // local

    def sum(self, array: Any) -> np.ndarray:
        local = len(self._strategy.extended.worker_devices)
        return self._reduce(np.asarray(array, np.float64), local)

    def from_chief(self, array: np.ndarray) -> np.ndarray:
        everyone = self._strategy.num_replicas_in_sync
        shape = tuple(self._reduce(np.array(array.shape, np.float64), everyone).astype(int))
        if array.shape != shape:
            array = np.zeros(shape, array.dtype)
        if not array.size:
            return array
        return self._reduce(array, everyone)

    def _reduce(self, array: np.ndarray, every: int) -> np.ndarray:
        """Sums the arrays of each `every`-th replica."""

        def value(context: Any) -> tf.Tensor:
            if context.replica_id_in_sync_group % every == 0:
                return tf.constant(array)
            return tf.constant(np.zeros_like(array))

        values = self._strategy.experimental_distribute_values_from_function(value)
        return self._strategy.reduce("SUM", values, axis=None).numpy()


class Growing(base.Growing):
    def __init__(self, array: np.ndarray, fixed: bool = False) -> None:
        with tf.init_scope():
            shape = array.shape if fixed else [*array.shape[:-1], None]
            self._value = tf.Variable(array, trainable=False, shape=shape)

    def assign(self, array: np.ndarray) -> None:
        self._value.assign(array)

    def read(self, if_empty: str | None = None) -> Tensor:
        value = tf.convert_to_tensor(self._value)
        if not if_empty or tf.executing_eagerly():
            return value
        # XLA drops assertions. It does refuse this reshape if the array is empty, and names it.
        with tf.control_dependencies([tf.debugging.Assert(tf.size(value) > 0, [if_empty])]):
            shape = [*value.shape[:-1], tf.maximum(tf.shape(value)[-1], 1)]
            return tf.reshape(value, shape, name="_".join(re.findall(r"\w+", if_empty)))


class TensorFlow(base.Backend):
    Checkpointed = tf.train.experimental.PythonState
    Traces = Traces
    Growing = Growing

    def read(self, variable: Any) -> Tensor:
        return tf.convert_to_tensor(variable)

    def to_numpy(self, tensor: Any) -> np.ndarray:
        if isinstance(tensor, tf.SparseTensor):
            tensor = tf.sparse.to_dense(tensor)
        if isinstance(tensor, tf.RaggedTensor):
            tensor = tensor.flat_values
        tensor = tf.convert_to_tensor(tensor)
        if tensor.dtype == tf.bfloat16:
            tensor = tf.cast(tensor, tf.float32)
        return np.asarray(tensor)

    def examples_of(self, batch: Tensor) -> Any:
        if isinstance(batch, tf.RaggedTensor):
            return list(map(repr, batch.to_list()))
        if isinstance(batch, tf.SparseTensor):
            rows = map(np.atleast_1d, self.to_numpy(batch))
            return [repr((np.argwhere(row).tolist(), row[row.nonzero()].tolist())) for row in rows]
        return super().examples_of(batch)

    def select(self, batch: Tensor, marks: np.ndarray) -> Tensor:
        if isinstance(batch, tf.SparseTensor):
            return tf.sparse.from_dense(tf.boolean_mask(tf.sparse.to_dense(batch), marks))
        return tf.gather(batch, np.flatnonzero(marks))

    def padded(self, tensor: Tensor) -> np.ndarray:
        if isinstance(tensor, tf.RaggedTensor):
            tensor = tensor.to_tensor()
        return self.to_numpy(tensor)

    def shaped_like(self, tensor: Tensor, array: np.ndarray) -> Tensor:
        values = tf.cast(array, tensor.dtype)
        if isinstance(tensor, tf.RaggedTensor):
            return tf.RaggedTensor.from_tensor(values, tensor.nested_row_lengths())
        return values

    def to_tensor(self, array: np.ndarray) -> Tensor:
        return tf.convert_to_tensor(array)

    def sparse(self, array: Any) -> Any:
        return tf.SparseTensor(np.c_[array.row, array.col], array.data, array.shape)

    def variable(self, value: np.ndarray, beside: keras.Variable) -> Any:
        strategy = _strategy_of(beside)

        def create() -> tf.Variable:
            place = strategy.scope() if strategy else tf.device(_unwrap(beside).device)
            with place:
                return tf.Variable(value, trainable=False, name="gpm_basis")

        # A new thread is outside the trace, and the replica, that this may be called from.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(create).result()

    def key(self, variable: Any) -> int:
        return id(_unwrap(variable))

    def matmul(
        self, a: Tensor, b: Tensor, ta: bool = False, tb: bool = False, exact: bool = True
    ) -> Tensor:
        if not (exact and b.dtype == tf.float32 and self.rounds()):
            return tf.matmul(a, b, ta, tb)
        # No device rounds a piece of 8 bits. Products of two small pieces are too small to matter.
        left = _pieces(a)
        right = _pieces(b)
        pairs = [(i, order - i) for order in (2, 1, 0) for i in range(order + 1)]
        return sum(tf.matmul(left[i], right[j], ta, tb) for i, j in pairs)

    def rounds(self) -> bool:
        if tf.config.list_logical_devices("TPU"):
            return True
        if not tf.config.experimental.tensor_float_32_execution_enabled():
            return False
        gpus = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
        return any(detail.get("compute_capability", (8, 0)) >= (8, 0) for detail in gpus)

    @contextlib.contextmanager
    def exact(self) -> Iterator[None]:
        before = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(before)

    def principal_axes(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        wide = tf.cast(rows, tf.float64)  # XLA's SVD would make a square matrix of all the rows.
        values, axes = tf.linalg.eigh(tf.matmul(wide, wide, transpose_a=True))
        return tf.cast(tf.abs(values), rows.dtype), tf.cast(axes, rows.dtype)

    def factors(self, layer: keras.Layer, kernel: keras.Variable) -> base.Factors:
        return outer_factors

    def gather(self, array: Any, places: Tensor) -> Tensor:
        return tf.gather(array, places)

    def scatter(self, variable: Any, places: Tensor, rows: Tensor) -> None:
        variable.scatter_update(tf.IndexedSlices(rows, places))

    def scaled_rows(self, table: Tensor, factors: Tensor) -> Tensor:
        if not isinstance(table, tf.IndexedSlices):
            return tf.math.multiply_no_nan(table, tf.cast(factors, table.dtype)[:, None])
        values = self.scaled_rows(table.values, tf.gather(factors, table.indices))
        return tf.IndexedSlices(values, table.indices, table.dense_shape)

    def differentiate(
        self, function: Callable[[list[Tensor]], list[Tensor]], weights: Sequence[keras.Variable]
    ) -> base.Pullback:
        values = list(map(self.read, weights))
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(values)
            results = function(values)
        return lambda errors: tape.gradient(results, values, errors)

    @contextlib.contextmanager
    def eagerly(self, on: bool = True) -> Iterator[None]:
        before = tf.config.functions_run_eagerly()
        tf.config.run_functions_eagerly(on)
        try:
            yield
        finally:
            tf.config.run_functions_eagerly(before)

    def is_eager(self, *values: Any) -> bool:
        return bool(tf.executing_eagerly())

    def is_beside(self, tensor: Tensor, other: Tensor) -> bool:
        return getattr(tensor, "graph", None) is getattr(other, "graph", None)

    def compiled(self, function: F) -> F:
        traced = tf.function(function, reduce_retracing=True, autograph=False)
        # A direct call would log a warning if many such functions were each traced once.
        call: Any = lambda batch: traced.get_concrete_function(batch)(batch)  # noqa: E731
        return call

    def untraced(self, function: F) -> F:
        return tf.autograph.experimental.do_not_convert(function)

    def outside_trace(self) -> Context:
        return tf.init_scope()

    @contextlib.contextmanager
    def with_gradients(self) -> Iterator[None]:
        was_stopped = pywrap_tfe.TFE_Py_TapeSetIsStopped()
        pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
        try:
            yield
        finally:
            if was_stopped:
                pywrap_tfe.TFE_Py_TapeSetStopOnThread()

    @contextlib.contextmanager
    def same_draws(self) -> Iterator[Callable[[], None]]:
        """In a graph that has a seed, operations with the same number draw the same."""
        graph = tf.compat.v1.get_default_graph()
        seed = graph.seed
        number = getattr(graph, "_auto_random_seed", 0)
        graph.seed = seed or 1
        try:
            yield lambda: setattr(graph, "_auto_random_seed", number)
        finally:
            graph.seed = seed

    def when(self, condition: Tensor, action: Callable[[], None], changes: Sequence[Any]) -> None:
        tf.cond(condition, action, lambda: None)

    def after(self, tensor: Tensor) -> Context:
        return tf.control_dependencies([tensor])

    def over_replicas(self, tensor: Tensor) -> Tensor:
        context = tf.distribute.get_replica_context()
        if context is None or context.num_replicas_in_sync == 1:
            return tensor
        return context.all_reduce("SUM", tensor)

    def replica(self) -> Any:
        return getattr(tf.distribute.get_replica_context(), "replica_id_in_sync_group", 0)

    def replicas(self) -> int:
        return int(tf.distribute.get_strategy().num_replicas_in_sync)

    def scope_of(self, weight: keras.Variable) -> Context:
        return (_strategy_of(weight) or tf.distribute.get_strategy()).scope()

    def workers(self, weight: keras.Variable) -> base.Workers:
        strategy = _strategy_of(weight)
        if strategy and strategy.num_replicas_in_sync > len(strategy.extended.worker_devices):
            return Workers(strategy)
        return base.Workers()


BACKEND = TensorFlow()
