"""The interface of a backend. Its defaults are those of one that runs each operation at once."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import keras
import numpy as np
from keras import ops

Tensor = Any
Context = contextlib.AbstractContextManager[Any]
F = TypeVar("F", bound=Callable[..., Any])
# From an error for each of some tensors to each watched weight's gradient, or `None`.
Pullback = Callable[[list[Tensor]], list[Tensor]]
# From a dense layer's gradient to the X and Δ of which it is Xᵀ Δ, or `None` if it is more.
Factors = Callable[[Tensor], tuple[Tensor, Tensor] | None]


class Traces:
    """Ties compiled functions to the state that they were traced with."""

    def stamp(self) -> None:
        """Marks the function that is being traced, if any."""

    def retire(self, variables: Iterable[keras.Variable] = ()) -> None:
        """Makes every stamped function trace again, and every one that uses `variables`."""


class Workers:
    """Sums over the processes that train one model. With one, each method returns its argument."""

    # The number of this process, and how many there are.
    rank = 0
    count = 1

    @property
    def several(self) -> bool:
        return self.count > 1

    def sum(self, array: Any) -> np.ndarray:
        return array

    def from_chief(self, array: np.ndarray) -> np.ndarray:
        """Returns the first worker's array, whose shape may differ from the others'."""
        return array

    def gather(self, array: np.ndarray) -> np.ndarray:
        """Joins all workers' arrays along the first axis, and pads the other axes with zeros."""
        if not self.several:
            return array
        shapes = np.zeros((self.count, array.ndim), int)
        shapes[self.rank] = array.shape
        shapes = self.sum(shapes).astype(int)
        joined = np.zeros([shapes[:, 0].sum(), *shapes[:, 1:].max(axis=0)])
        start = shapes[: self.rank, 0].sum()
        joined[start:][tuple(map(slice, array.shape))] = array
        return self.sum(joined).astype(array.dtype)


class Growing:
    """An array that compiled functions see change. Its last axis may grow, unless it is `fixed`."""

    def __init__(self, array: np.ndarray, fixed: bool = False) -> None:
        self.assign(array)

    def assign(self, array: np.ndarray) -> None:
        with keras.device("cpu"):  # Not on PyTorch's "meta" device, where Keras builds layers.
            self._value = ops.convert_to_tensor(array)

    def read(self, if_empty: str | None = None) -> Tensor:
        """Returns it. In a compiled function, an empty one fails with the message `if_empty`."""
        return ops.convert_to_tensor(self._value)


class Backend(abc.ABC):
    """Tensors, gradients, compiling and devices, as far as `keras.ops` does not cover them.

    Attributes:
        stateless: Whether a step sees only the variables that it is given.
        compiles_operations: Whether even an eager operation is compiled, for each new shape.
        Checkpointed: The base of a class whose `serialize` and `deserialize` a checkpoint calls.
    """

    stateless = False
    compiles_operations = False
    Checkpointed: Any = object
    Traces = Traces
    Growing = Growing

    def read(self, variable: Any) -> Tensor:
        """Returns a variable's value, or a gradient, as a dense tensor."""
        return ops.convert_to_tensor(variable)

    def snapshot(self, variable: Any) -> Tensor:
        """As `read`, and no later assignment changes the result."""
        return self.read(variable)

    def concrete(self, value: Any) -> Any:
        """Returns a tensor apart from any gradient that is being taken, and all else as it is."""
        return value

    def to_numpy(self, tensor: Any) -> np.ndarray:
        """Returns an array that may share the tensor's memory. Bfloat16 becomes float32."""
        array = ops.convert_to_numpy(self.concrete(tensor))
        if array.dtype.name == "bfloat16":
            return array.astype(np.float32)
        return array

    def is_dense(self, value: Any) -> bool:
        """Whether `value` is an array or tensor with a batch axis, and is not sparse or ragged."""
        uneven = any(kind in type(value).__name__ for kind in ("Sparse", "Ragged", "BCOO"))
        array = isinstance(value, np.ndarray) or ops.is_tensor(value)
        return bool(array and not uneven and len(value.shape))

    def examples_of(self, batch: Tensor) -> Any:
        """Returns what has each example's values, whatever the others in the batch are.

        For a dense tensor that is a NumPy array.
        """
        if isinstance(batch, np.ndarray):
            return batch
        return self.to_numpy(self.read(batch))

    def select(self, batch: Tensor, marks: np.ndarray) -> Tensor:
        """Returns the marked examples of a tensor, which may be sparse or ragged."""
        return self.to_tensor(self.examples_of(batch)[marks])

    def padded(self, tensor: Tensor) -> np.ndarray:
        """As `to_numpy`, but the rows of a ragged tensor stay apart, and are padded with zeros."""
        return self.to_numpy(tensor)

    def shaped_like(self, tensor: Tensor, array: np.ndarray) -> Tensor:
        """Undoes `padded`, for other values."""
        return ops.cast(self.to_tensor(array), tensor.dtype)

    def to_tensor(self, array: np.ndarray) -> Tensor:
        """Returns a batch's array as a model takes it. Only TensorFlow has tensors of strings."""
        is_text = array.dtype.kind in "OSUT"
        return array if is_text else ops.convert_to_tensor(array)

    def sparse(self, array: Any) -> Any:
        """Returns a SciPy COO array in the form that users of the backend expect."""
        return array

    def variable(self, value: np.ndarray, beside: keras.Variable) -> Any:
        """Creates a non-trainable variable, with a copy wherever `beside` has one."""
        with self.outside_trace():
            options = {"trainable": False, "autocast": False, "name": "gpm_basis"}
            # PyTorch would share the array's memory, and an assignment would then change both.
            return keras.Variable(value.copy(), dtype=value.dtype.name, **options)

    def schedule(self, value: np.ndarray, beside: keras.Variable) -> Any:
        """As `variable`, for a few numbers that decide what a step does.

        An eager backend keeps them on the host, so that a step never waits for its device. `read`
        then gives a NumPy array, so compute conditions with operators, and not with `keras.ops`.
        """
        return self.variable(value, beside)

    def constant(self, value: np.ndarray, beside: keras.Variable) -> Any:
        """As `variable`, for an array that steps only `read`. Devices may each hold a part."""
        return self.variable(value, beside)

    def replace(self, constant: Any, value: np.ndarray) -> None:
        """Gives a `constant` another value of the same shape."""
        constant.assign(value)

    def key(self, variable: Any) -> int:
        """Identifies a variable, however it is wrapped. Paths and names are not unique."""
        return id(variable)

    @abc.abstractmethod
    def matmul(
        self, a: Tensor, b: Tensor, ta: bool = False, tb: bool = False, exact: bool = True
    ) -> Tensor:
        """Returns a @ b, with either transposed first. An `exact` one does not suffer `rounds`."""

    def rounds(self) -> bool:
        """Whether float32 products may keep only 8 to 11 bits, as on TPUs and newer NVIDIA GPUs.

        That would leave about 1e-3 of each step inside the memory, a thousand times the usual.
        """
        return False

    @abc.abstractmethod
    def exact(self) -> Context:
        """Makes float32 products exact to 24 bits, so that rounding is not taken for input."""

    def principal_axes(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the eigenvalues and eigenvectors of rowsᵀ rows, right over 14 decades."""
        _, lengths, axes = ops.svd(ops.pad(rows, [(0, rows.shape[1]), (0, 0)]), full_matrices=False)
        return lengths**2, ops.transpose(axes)

    def factors(self, layer: keras.Layer, kernel: keras.Variable) -> Factors:
        """Returns what recognises the kernel's gradient. That may only ever change speed."""
        return lambda gradient: None

    def gather(self, array: Any, places: Tensor) -> Tensor:
        """Takes rows of a tensor, or of a variable without copying all of it."""
        return self.read(array)[places]

    def scatter(self, variable: Any, places: Tensor, rows: Tensor) -> None:
        """Overwrites some rows of a `variable`, without copying all of it."""
        variable.assign(ops.scatter_update(self.read(variable), places[:, None], rows))

    def scaled_rows(self, table: Tensor, factors: Tensor) -> Tensor:
        """Multiplies each row by its factor. A factor of 0 gives 0, even for a row of NaN."""
        factors = ops.cast(factors, table.dtype)[:, None]
        return ops.where(factors == 0, 0.0, table * factors)

    @abc.abstractmethod
    def differentiate(
        self, function: Callable[[list[Tensor]], list[Tensor]], weights: Sequence[keras.Variable]
    ) -> Pullback:
        """Calls `function` at once, with a tensor in place of each weight."""

    def eagerly(self, on: bool = True) -> Context:
        """Sets whether compiled functions run as plain Python."""
        return contextlib.nullcontext()

    def is_eager(self, *values: Any) -> bool:
        """Whether `values` can be read now, and are not being traced."""
        return True

    def is_beside(self, tensor: Tensor, other: Tensor) -> bool:
        """Whether `tensor` can be used where `other` is, and is not within a loop or a branch."""
        return self.is_eager(tensor)

    def compiled(self, function: F) -> F:
        """Returns a function of a batch, compiled if that still sees later changes of weights."""
        return function

    def compiled_pure(self, function: F) -> F:
        """As `compiled`, for a function whose one argument has all the weights that it reads."""
        return self.compiled(function)

    def untraced(self, function: F) -> F:
        """Keeps a compiler from rewriting `function`. The operations that it runs are traced."""
        return function

    def outside_trace(self) -> Context:
        """Runs a block at once, also while a step is being traced."""
        return contextlib.nullcontext()

    def in_step(self) -> Context:
        """The context in which weights are changed."""
        return contextlib.nullcontext()

    def with_gradients(self) -> Context:
        """Lets a layer take a gradient of its own within `outside_trace`."""
        return contextlib.nullcontext()

    def differentiable(self, model: keras.Layer) -> Context:
        """A context in which a pass of `model` in inference mode can have a backward pass."""
        return contextlib.nullcontext()

    def same_draws(self) -> contextlib.AbstractContextManager[Callable[[], None]]:
        """Yields a function that rewinds the framework's random numbers to the block's start.

        Keras' own generators are variables, which a stateless scope rewinds.
        """
        return contextlib.nullcontext(lambda: None)

    def when(self, condition: Tensor, action: Callable[[], None], changes: Sequence[Any]) -> None:
        """Runs `action`, which assigns only the variables in `changes`, if `condition` holds."""
        if condition:
            action()

    def after(self, tensor: Tensor) -> Context:
        """Orders a block's operations after those that make `tensor`."""
        return contextlib.nullcontext()

    def over_replicas(self, tensor: Tensor) -> Tensor:
        """Sums a tensor over the replicas of a step."""
        return tensor

    def over_processes(self, tensor: Tensor, model: keras.Model) -> Tensor:
        """Sums a tensor over processes that share only `model`'s gradients with one another."""
        return tensor

    def renew_step(self, model: keras.Model) -> None:
        """Lets `fit` go on after its optimizer's variables have changed in number or shape."""
        return None

    def replica(self) -> Any:
        """Returns the number of the replica that runs this step."""
        return 0

    def replicas(self) -> int:
        """Returns the number of replicas whose gradients are summed."""
        return 1

    def scope_of(self, weight: keras.Variable) -> Context:
        """A context in which new weights are spread over devices as `weight` is."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def workers(self, weight: keras.Variable) -> Workers:
        """Returns the processes that hold `weight`."""

    def locally(self, model: keras.Layer) -> Context:
        """Lets each of several processes run `model` on data of its own, outside a step."""
        return contextlib.nullcontext()
