"""The adapter interface, and the table from layer type to adapter."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gpm_tf.adapters import internals
from gpm_tf.adapters.patches import Sampler


class Unprojectable(Exception):
    """Raised by `Adapter.sites` for a layer that it cannot describe. The message says why."""


class Part:
    """A variable, or a slice of one, seen as matrices `[groups, d, out]`.

    Args:
        variable: The weight.
        input_axes: Axes that the inputs multiply, in the rows' order. By default all but the
            last. Empty for a bias.
        group_axes: Axes along which each index has inputs of its own.
        shape: A reshape to apply first; the axes above refer to it.
        window: `(axis, start, stop)`, to take a slice before anything else.
    """

    def __init__(
        self,
        variable: keras.Variable,
        input_axes: Iterable[int] | None = None,
        group_axes: Iterable[int] = (),
        shape: Iterable[int] | None = None,
        window: tuple[int, int, int] | None = None,
    ) -> None:
        self.variable = variable
        self.window = window
        self._sliced = list(variable.shape)
        if window:
            self._sliced[window[0]] = window[2] - window[1]
        self._shape = self._sliced if shape is None else list(shape)
        axes, groups = range(len(self._shape)), list(group_axes)
        inputs = [a for a in axes[:-1] if a not in groups] if input_axes is None else [*input_axes]
        outputs = [axis for axis in axes if axis not in groups + inputs]
        self._order = groups + inputs + outputs
        self.groups, self.dim, self.out = (
            math.prod(self._shape[axis] for axis in kind) for kind in (groups, inputs, outputs)
        )
        self._in_order = self._order == sorted(self._order)

    @property
    def is_plain_matrix(self) -> bool:
        """Whether the variable is already `[d, out]`."""
        return self._in_order and tuple(self.variable.shape) == (self.dim, self.out)

    def to_matrix(self, tensor: Any) -> tf.Tensor:
        """Takes this part from a tensor with the variable's shape."""
        if self.window:
            axis, start, stop = self.window
            tensor = tensor[(slice(None),) * axis + (slice(start, stop),)]
        if not self._in_order:
            tensor = tf.transpose(tf.reshape(tensor, self._shape), self._order)
        return tf.reshape(tensor, [self.groups, self.dim, self.out])

    def from_matrix(self, matrix: tf.Tensor) -> tf.Tensor:
        """Undoes `to_matrix`, with zeros outside the window."""
        if not self._in_order:
            matrix = tf.reshape(matrix, [self._shape[axis] for axis in self._order])
            matrix = tf.transpose(matrix, np.argsort(self._order))
        tensor = tf.reshape(matrix, self._sliced)
        if self.window:
            axis, start, stop = self.window
            padding = [(0, 0)] * len(self._sliced)
            padding[axis] = (start, self.variable.shape[axis] - stop)
            tensor = tf.pad(tensor, padding)
        return tensor


class Site:
    """A weight matrix, with its bias as the last row.

    Args:
        name: Unique within the layer.
        kernel: A variable, flattened to `[d, out]`, or a `Part` for any other layout.
        bias: Likewise, or `None`.
        lookup: Whether the inputs are indices of rows, as in an embedding.
        effective: Returns the kernel that the layer applies, if that is not the variable itself.
    """

    def __init__(
        self,
        name: str,
        kernel: keras.Variable | Part,
        bias: keras.Variable | Part | None = None,
        lookup: bool = False,
        effective: Callable[[], Any] | None = None,
    ) -> None:
        self.name, self.lookup, self._effective = name, lookup, effective
        self.kernel = kernel if isinstance(kernel, Part) else Part(kernel)
        self.bias = bias if bias is None or isinstance(bias, Part) else Part(bias, input_axes=())
        self.parts = [self.kernel] if self.bias is None else [self.kernel, self.bias]
        self.dim = sum(part.dim for part in self.parts)
        wanted = (self.kernel.groups, 1, self.kernel.out)
        if self.bias and (self.bias.groups, self.bias.dim, self.bias.out) != wanted:
            raise ValueError(f"The bias of site '{name}' must have one value for each output.")

    def matrix(self) -> np.ndarray:
        """Returns today's weights as `[groups, d, out]`."""
        values = [tf.convert_to_tensor(part.variable) for part in self.parts]
        if self._effective:
            values[0] = tf.cast(tf.convert_to_tensor(self._effective()), values[0].dtype)
        pairs = zip(self.parts, values, strict=True)
        return np.concatenate([part.to_matrix(value) for part, value in pairs], axis=1)


def to_numpy(tensor: Any) -> np.ndarray:
    if isinstance(tensor, tf.SparseTensor):
        tensor = tf.sparse.to_dense(tensor)
    if isinstance(tensor, tf.RaggedTensor):
        tensor = tensor.flat_values
    tensor = tf.convert_to_tensor(tensor)
    # A read-only view where the tensor is in host memory; `.numpy()` would copy.
    return np.asarray(tf.cast(tensor, tf.float32) if tensor.dtype == tf.bfloat16 else tensor)


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of a layer.

    Attributes:
        arguments: The arguments of `call` by name, as given, defaults included.
        mask: False at padded positions, over the inputs' leading axes; `None` without padding.
        sampler: Set when a convolution may take a sample of its patches.
    """

    arguments: dict[str, Any]
    mask: np.ndarray | None = None
    sampler: Sampler | None = None

    @property
    def inputs(self) -> np.ndarray:
        """The first argument."""
        return to_numpy(next(iter(self.arguments.values())))

    def unpadded(self, array: np.ndarray) -> np.ndarray:
        """Drops padded positions. They all move to axis 0, so the number of axes stays."""
        mask = self.mask
        if mask is None or mask.shape != array.shape[: mask.ndim]:
            return array
        return np.expand_dims(array[mask], tuple(range(1, mask.ndim)))


class Adapter:
    """Describes a layer type as matrices. Subclass it, and pass it to `register_adapter`.

    One law must hold for each site: its rows times its matrix are what the layer computes from
    those weights, before any activation. Weights that belong to no site cannot be projected.

    Attributes:
        method: The method of the layer that is watched.
    """

    method = "call"

    def sites(self, layer: Any) -> list[Site]:
        """Lists the layer's own matrices; child layers have their own adapters."""
        return []

    def rows(self, layer: Any, call: Call) -> Iterable[tuple[str, np.ndarray]]:
        """Yields a site's name with its inputs, `[n, d]` or `[groups, n, d]`, without the bias's 1.

        A site may be yielded many times, to keep each array small.
        """
        return ()

    def mask(self, layer: Any, arguments: dict[str, Any]) -> Any:
        """Returns the padding mask of this call, or `None`."""
        return internals.mask_of(next(iter(arguments.values()), None))

    def child_masks(self, layer: Any, arguments: dict[str, Any]) -> list[tuple[keras.Layer, Any]]:
        """Gives masks to children that the layer calls without them."""
        return []

    def steps(self, layer: Any, call: Call) -> Iterator[Any] | None:
        """For a layer that loops over time: yields each step's mask, then runs that step.

        Children are then recorded in these steps, and not in the layer's own call.
        """
        return None


_ADAPTERS: dict[type, Adapter] = {}
# A subclass that overrides one of these computes something that its parent's adapter cannot know.
_COMPUTATION = ("call", "convolution_op", "input_conv", "recurrent_conv", "kernel", "embeddings")


def register_adapter(layer_type: type, adapter: Adapter) -> None:
    """Uses `adapter` for `layer_type`, and for subclasses that compute the same way."""
    if not (isinstance(layer_type, type) and issubclass(layer_type, keras.Layer)):
        raise TypeError(f"`layer_type` must be a Keras layer class. Received: {layer_type!r}")
    if not isinstance(adapter, Adapter):
        raise TypeError(f"`adapter` must be an instance of gpm_tf.Adapter. Received: {adapter!r}")
    _ADAPTERS[layer_type] = adapter


def adapter_for(layer: keras.Layer) -> Adapter | None:
    kind = type(layer)
    for parent in kind.__mro__:
        if parent in _ADAPTERS:
            same = all(getattr(kind, n, None) is getattr(parent, n, None) for n in _COMPUTATION)
            return _ADAPTERS[parent] if same else None
    return None


def sites_of(layer: keras.Layer) -> list[Site]:
    """Lists a layer's sites, or raises `Unprojectable`."""
    adapter = adapter_for(layer)
    if adapter is None:
        raise Unprojectable(f"no adapter for {type(layer).__name__}")
    if getattr(layer, "quantization_mode", None):
        raise Unprojectable("quantized")
    return adapter.sites(layer)
