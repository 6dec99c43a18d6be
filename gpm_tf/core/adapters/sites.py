"""Weights seen as matrices."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
from keras import ops

from gpm_tf.core.backend import backend
from gpm_tf.core.backend.base import Tensor


class Part:
    """A variable, or a slice of one, seen as matrices `[groups, d, out]`.

    Each of the `groups` matrices has d inputs and `out` outputs. Pass a part to `Site` in place of
    a variable whose last axis is not its outputs, or whose channels have separate inputs.

    Args:
        variable: The weight.
        input_axes: Axes that the inputs multiply, in the rows' order. By default all but the
            last. Empty for a bias.
        group_axes: Axes along which each index has inputs of its own. By default none.
        shape: A reshape to apply first; the axes above refer to it. By default none.
        window: `(axis, start, stop)`, to take a slice before anything else. By default the whole
            variable.

    Example:

    >>> kernel = keras.Variable(np.zeros((3, 5)))  # For a layer that computes x @ kernel.T
    >>> part = gpm_tf.Part(kernel, input_axes=[1])
    >>> part.dim, part.out
    (5, 3)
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
        self._sliced_shape = list(variable.shape)
        if window:
            axis, start, stop = window
            self._sliced_shape[axis] = stop - start
        self._shape = self._sliced_shape if shape is None else list(shape)

        axes = range(len(self._shape))
        group_axes = list(group_axes)
        if input_axes is None:
            input_axes = [axis for axis in axes[:-1] if axis not in group_axes]
        input_axes = list(input_axes)
        output_axes = [axis for axis in axes if axis not in group_axes + input_axes]
        self.groups = math.prod(self._shape[axis] for axis in group_axes)
        self.dim = math.prod(self._shape[axis] for axis in input_axes)
        self.out = math.prod(self._shape[axis] for axis in output_axes)
        self._order = group_axes + input_axes + output_axes
        self._in_order = self._order == sorted(self._order)

    @property
    def is_plain_matrix(self) -> bool:
        """Whether the variable is already `[d, out]`."""
        return self._in_order and tuple(self.variable.shape) == (self.dim, self.out)

    def to_matrix(self, tensor: Any) -> Tensor:
        """Takes this part from a tensor, or from a NumPy array, with the variable's shape."""
        library = np if isinstance(tensor, np.ndarray) else ops
        if self.window:
            axis, start, stop = self.window
            tensor = tensor[(slice(None),) * axis + (slice(start, stop),)]
        if not self._in_order:
            tensor = library.transpose(library.reshape(tensor, self._shape), self._order)
        return library.reshape(tensor, [self.groups, self.dim, self.out])

    def from_matrix(self, matrix: Tensor) -> Tensor:
        """Undoes `to_matrix`, with zeros outside the window."""
        if not self._in_order:
            matrix = ops.reshape(matrix, [self._shape[axis] for axis in self._order])
            matrix = ops.transpose(matrix, np.argsort(self._order).tolist())
        tensor = ops.reshape(matrix, self._sliced_shape)
        if self.window:
            axis, start, stop = self.window
            padding = [(0, 0)] * len(self._sliced_shape)
            padding[axis] = (start, self.variable.shape[axis] - stop)
            tensor = ops.pad(tensor, padding)
        return tensor


def is_coarse(weight: keras.Variable) -> bool:
    """Whether a weight has too few bits to hold a projected change."""
    return weight.dtype not in ("float32", "float64")


def split_rows(matrix: Tensor, parts: list[Part]) -> list[Tensor]:
    """Cuts a matrix `[groups, d, out]` into the rows of a kernel and of any bias."""
    if len(parts) == 1:
        return [matrix]
    kernel_rows = parts[0].dim
    return [matrix[:, :kernel_rows], matrix[:, kernel_rows:]]


@dataclasses.dataclass(frozen=True)
class LowRank:
    """A site's LoRA factors: its kernel gains `scale` · A · spread(B).

    Attributes:
        down: A, as `[groups, d, heads · r]`. An attention layer has an A for each head.
        up: B, `[r, out / heads]`, which the heads share.
        scale: LoRA's alpha over its rank r.
    """

    down: Part
    up: keras.Variable
    scale: float

    @property
    def rank(self) -> int:
        return self.up.shape[0]

    def spread(self, ups: Tensor) -> Tensor:
        """Turns each of n Bs into a block-diagonal matrix, with a copy of it for each head.

        The result is `[n · groups, heads · r, out]`.
        """
        heads = self.down.out // self.rank
        blocks = ops.eye(heads, dtype=ups.dtype)[:, None, :, None] * ups[:, None, :, None, :]
        blocks = ops.reshape(blocks, [ups.shape[0], self.down.out, -1])
        if self.down.groups > 1:
            return ops.repeat(blocks, self.down.groups, axis=0)
        return blocks

    def fold(self, matrix: Tensor) -> Tensor:
        """The transpose of `spread`: sums the diagonal blocks."""
        heads = self.down.out // self.rank
        groups = self.down.groups
        shape = matrix.shape[0] // groups, groups, heads, self.rank, heads, self.up.shape[1]
        diagonal = ops.eye(heads, dtype=matrix.dtype)[:, None, :, None]
        return ops.sum(ops.reshape(matrix, shape) * diagonal, (1, 2, 4))

    def product(self) -> Tensor:
        """Returns what the factors add to the kernel, `[groups, d, out]`."""
        down = self.down.to_matrix(backend.read(self.down.variable))
        up = self.scale * backend.read(self.up)
        product = backend.matmul(ops.reshape(down, [-1, self.rank]), up, exact=False)
        return ops.reshape(product, [self.down.groups, self.down.dim, -1])


class Site:
    """One weight matrix of a layer, with its bias as the last row, as `Adapter.sites` lists it.

    Args:
        name: Unique within the layer. Reports show it after the layer's name.
        kernel: A variable, flattened to `[d, out]`, or a `Part` for any other layout.
        bias: A variable or a `Part` with one value for each output. By default there is none.
        lookup: Whether the inputs are indices of rows, as in an embedding. By default they are
            vectors.
        effective: A function that returns the kernel that the layer applies. By default that is
            the variable itself.

    Raises:
        ValueError: The bias does not have one value for each output.

    Example:

    >>> layer = keras.layers.Dense(3)
    >>> layer.build((None, 5))
    >>> gpm_tf.Site("kernel", layer.kernel, layer.bias).matrix().shape
    (1, 6, 3)
    """

    # The adapters of Keras' own layers set the next three. This one holds any LoRA factors.
    lora: LowRank | None = None
    # Whether the kernel has under 32 bits, so that it can learn only through LoRA.
    coarse: bool = False
    # Whether the kernel is quantized. It never changes then, and its values count as zeros.
    quantized: bool = False

    def __init__(
        self,
        name: str,
        kernel: keras.Variable | Part,
        bias: keras.Variable | Part | None = None,
        lookup: bool = False,
        effective: Callable[[], Any] | None = None,
    ) -> None:
        if not isinstance(kernel, Part):
            kernel = Part(kernel)
        if bias is not None and not isinstance(bias, Part):
            bias = Part(bias, input_axes=())
        self.name = name
        self.lookup = lookup
        self.effective = effective
        self.kernel = kernel
        self.bias = bias
        self.parts = [part for part in (kernel, bias) if part is not None]
        self.dim = sum(part.dim for part in self.parts)
        if bias and (bias.groups, bias.dim, bias.out) != (kernel.groups, 1, kernel.out):
            raise ValueError(f"The bias of site '{name}' must have one value for each output.")

    @property
    def variables(self) -> list[keras.Variable]:
        """The kernel, any bias, and any LoRA factors."""
        variables = [part.variable for part in self.parts]
        if self.lora:
            variables += [self.lora.down.variable, self.lora.up]
        return variables

    def _read_kernel(self) -> Tensor:
        """Returns the kernel as `[groups, d, out]`, without what LoRA adds to it."""
        part = self.kernel
        if self.quantized:
            return ops.zeros([part.groups, part.dim, part.out])
        weight = self.effective() if self.effective else part.variable
        dtype = "float32" if self.coarse else part.variable.dtype
        return part.to_matrix(ops.cast(backend.read(weight), dtype))

    def tensor(self) -> Tensor:
        """Returns the matrix that the layer applies, as `[groups, d, out]`."""
        kernel = self._read_kernel()
        if self.lora:
            kernel = kernel + ops.cast(self.lora.product(), kernel.dtype)
        if self.bias is None:
            return kernel
        bias = self.bias.to_matrix(backend.read(self.bias.variable))
        return ops.concatenate([kernel, ops.cast(bias, kernel.dtype)], axis=1)

    def distance(self, anchor: Tensor) -> Tensor:
        """Returns the matrix minus `anchor`, in the columns that `anchor` has."""
        if self.quantized:  # Its kernel counts as zeros, and has not moved.
            is_bias = ops.arange(self.dim) >= self.kernel.dim
            anchor = anchor * ops.cast(is_bias, anchor.dtype)[:, None]
        return self.tensor()[:, :, : anchor.shape[2]] - anchor

    def widened(self, matrix: Tensor) -> Tensor:
        """Pads a matrix from before the layer was widened with zeros for the new columns."""
        new_columns = self.kernel.out - matrix.shape[2]
        if not new_columns:
            return matrix
        return ops.pad(matrix, [(0, 0), (0, 0), (0, new_columns)])

    def put(self, anchor: Tensor, values: dict[int, Tensor]) -> None:
        """Adds to `values`, by id, the values of the variables that make the matrix `anchor`."""
        is_partial = anchor.shape[2] < self.kernel.out or any(part.window for part in self.parts)
        if is_partial and not self.quantized:
            # The anchor covers a part of each variable. Subtract the change there; keep the rest.
            pieces = split_rows(self.widened(self.distance(anchor)), self.parts)
            for part, piece in zip(self.parts, pieces, strict=True):
                value: Tensor = values.get(id(part.variable), backend.read(part.variable))
                values[id(part.variable)] = value - ops.cast(part.from_matrix(piece), value.dtype)
            return
        if self.lora:  # The anchor already includes the product of the factors.
            values[id(self.lora.up)] = ops.zeros(self.lora.up.shape, self.lora.up.dtype)
        if not self.quantized:
            for part, piece in zip(self.parts, split_rows(anchor, self.parts), strict=True):
                values[id(part.variable)] = ops.cast(part.from_matrix(piece), part.variable.dtype)

    def matrix(self) -> np.ndarray:
        """As `tensor`, in NumPy."""
        return np.array(backend.to_numpy(self.tensor()))


def is_pruned(matrix: np.ndarray) -> bool:
    """Whether over a tenth of the entries are exactly 0, in the rows and columns in use."""
    is_zero = matrix.reshape(-1, matrix.shape[-1]) == 0
    in_use = is_zero[~is_zero.all(axis=1)][:, ~is_zero.all(axis=0)]
    return bool(10 * in_use.sum() > in_use.size)
