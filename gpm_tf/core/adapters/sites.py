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
        tensor = ops.reshape(matrix, self._sliced)
        if self.window:
            axis, start, stop = self.window
            padding = [(0, 0)] * len(self._sliced)
            padding[axis] = (start, self.variable.shape[axis] - stop)
            tensor = ops.pad(tensor, padding)
        return tensor


def is_coarse(weight: keras.Variable) -> bool:
    """Whether a weight has too few bits to hold a projected change."""
    return weight.dtype not in ("float32", "float64")


def split_rows(matrix: Tensor, parts: list[Part]) -> list[Tensor]:
    """Cuts a matrix `[groups, d, out]` into the rows of a kernel and of any bias."""
    return [matrix[:, : parts[0].dim], matrix[:, parts[0].dim :]] if parts[1:] else [matrix]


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
        """Puts each of n Bs once for each head on a diagonal: `[n · groups, heads · r, out]`."""
        heads = self.down.out // self.rank
        blocks = ops.eye(heads, dtype=ups.dtype)[:, None, :, None] * ups[:, None, :, None, :]
        blocks = ops.reshape(blocks, [ups.shape[0], self.down.out, -1])
        return ops.repeat(blocks, self.down.groups, axis=0) if self.down.groups > 1 else blocks

    def fold(self, matrix: Tensor) -> Tensor:
        """The transpose of `spread`: sums the diagonal blocks."""
        heads, groups = self.down.out // self.rank, self.down.groups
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

    # Set for Keras' own layers. A `coarse` kernel has under 32 bits, and can learn only through
    # LoRA. The values of a `quantized` one count as zeros.
    lora: LowRank | None = None
    coarse: bool = False
    quantized: bool = False

    def __init__(
        self,
        name: str,
        kernel: keras.Variable | Part,
        bias: keras.Variable | Part | None = None,
        lookup: bool = False,
        effective: Callable[[], Any] | None = None,
    ) -> None:
        self.name, self.lookup, self.effective = name, lookup, effective
        self.kernel = kernel if isinstance(kernel, Part) else Part(kernel)
        self.bias = bias if bias is None or isinstance(bias, Part) else Part(bias, input_axes=())
        self.parts = [self.kernel] if self.bias is None else [self.kernel, self.bias]
        self.dim = sum(part.dim for part in self.parts)
        wanted = (self.kernel.groups, 1, self.kernel.out)
        if self.bias and (self.bias.groups, self.bias.dim, self.bias.out) != wanted:
            raise ValueError(f"The bias of site '{name}' must have one value for each output.")

    @property
    def variables(self) -> list[keras.Variable]:
        """The kernel, any bias, and any LoRA factors."""
        factors = [self.lora.down.variable, self.lora.up] if self.lora else []
        return [*(part.variable for part in self.parts), *factors]

    def tensor(self) -> Tensor:
        """Returns the matrix that the layer applies, as `[groups, d, out]`."""
        part = self.kernel
        if self.quantized:
            kernel = ops.zeros([part.groups, part.dim, part.out])
        else:
            value = backend.read(self.effective() if self.effective else part.variable)
            kernel = part.to_matrix(
                ops.cast(value, "float32" if self.coarse else part.variable.dtype)
            )
        if self.lora:
            kernel = kernel + ops.cast(self.lora.product(), kernel.dtype)
        if self.bias is None:
            return kernel
        bias = self.bias.to_matrix(backend.read(self.bias.variable))
        return ops.concatenate([kernel, ops.cast(bias, kernel.dtype)], axis=1)

    def distance(self, anchor: Tensor) -> Tensor:
        """Returns the matrix less an `anchor`, which may have only its first columns."""
        if self.quantized:  # Its kernel counts as zeros, and has not moved.
            is_bias = ops.arange(self.dim) >= self.kernel.dim
            anchor = anchor * ops.cast(is_bias, anchor.dtype)[:, None]
        return self.tensor()[:, :, : anchor.shape[2]] - anchor

    def widened(self, matrix: Tensor) -> Tensor:
        """Adds zeros for the columns that a matrix lacks."""
        extra = self.kernel.out - matrix.shape[2]
        return ops.pad(matrix, [(0, 0), (0, 0), (0, extra)]) if extra else matrix

    def put(self, anchor: Tensor, values: dict[int, Tensor]) -> None:
        """Puts into `values`, by the variables' ids, those under which the matrix is `anchor`."""
        is_partial = anchor.shape[2] < self.kernel.out or any(part.window for part in self.parts)
        if is_partial and not self.quantized:
            pieces = split_rows(self.widened(self.distance(anchor)), self.parts)
            for part, piece in zip(self.parts, pieces, strict=True):
                now: Tensor = values.get(id(part.variable), backend.read(part.variable))
                values[id(part.variable)] = now - ops.cast(part.from_matrix(piece), now.dtype)
            return
        if self.lora:  # The anchor has what LoRA had added by then.
            values[id(self.lora.up)] = ops.zeros(self.lora.up.shape, self.lora.up.dtype)
        if not self.quantized:
            for part, piece in zip(self.parts, split_rows(anchor, self.parts), strict=True):
                values[id(part.variable)] = ops.cast(part.from_matrix(piece), part.variable.dtype)

    def matrix(self) -> np.ndarray:
        """As `tensor`, in NumPy."""
        return np.array(backend.to_numpy(self.tensor()))


def is_pruned(matrix: np.ndarray) -> bool:
    """Whether a tenth of the entries are exactly 0, in the rows and columns that are in use."""
    is_zero = matrix.reshape(-1, matrix.shape[-1]) == 0
    in_use = is_zero[~is_zero.all(axis=1)][:, ~is_zero.all(axis=0)]
    return bool(10 * in_use.sum() > in_use.size)
