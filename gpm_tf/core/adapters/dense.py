"""Dense and EinsumDense, which attention uses too, and embeddings, whose inputs are one-hot."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from typing import Any

import keras
import numpy as np

from gpm_tf.core.adapters.base import Adapter, Call, Unprojectable
from gpm_tf.core.adapters.lora import make_site
from gpm_tf.core.adapters.sites import Part, Site
from gpm_tf.core.backend import backend


class DenseAdapter(Adapter):
    def sites(self, layer: Any) -> list[Site]:
        return [make_site(layer, "kernel", Part, layer.bias)]

    def reading(self, layer: Any) -> Hashable:
        return "last axis"

    def rows(self, layer: Any, call: Call) -> Iterator[tuple[str, np.ndarray]]:
        inputs = call.inputs
        if call.mask is not None and call.mask.ndim < inputs.ndim:
            inputs = call.unpadded(inputs)
        yield "kernel", inputs.reshape(-1, inputs.shape[-1])


class _Equation:
    """An einsum equation, with the letters of the kernel's axes sorted by what they do.

    Attributes:
        groups: Axes of both the input and the output. Each index has a matrix of its own.
        summed: Axes of the input that are summed over. They are the matrix's inputs.
        kept: Axes that reach the output, including `groups`.
    """

    def __init__(self, equation: str) -> None:
        operands, self.output = equation.replace(" ", "").split("->")
        self.input, self.kernel = operands.split(",")
        shared = [axis for axis in self.kernel if axis in self.input]
        self.groups = "".join(axis for axis in shared if axis in self.output)
        self.summed = "".join(axis for axis in shared if axis not in self.output)
        self.kept = "".join(axis for axis in self.kernel if axis in self.output)

    def lay_out(self, kernel: Any) -> Part:
        """Sees a kernel as the matrices that this equation applies."""
        input_axes = map(self.kernel.index, self.summed)
        group_axes = map(self.kernel.index, self.groups)
        return Part(kernel, input_axes, group_axes)


class EinsumDenseAdapter(Adapter):
    def sites(self, layer: Any) -> list[Site]:
        equation = _Equation(layer.equation)
        axes = equation.kernel
        if len(set(axes)) < len(axes) or set(axes) != set(equation.kept + equation.summed):
            raise Unprojectable(f"the kernel of '{layer.equation}' is not a matrix")
        if getattr(layer, "lora_enabled", False) and axes[-1] in equation.input:
            raise Unprojectable("LoRA along an input axis")
        return [make_site(layer, "kernel", equation.lay_out, self._lay_out_bias(layer, equation))]

    def reading(self, layer: Any) -> Hashable:
        equation = _Equation(layer.equation)
        return tuple(
            (equation.summed.find(axis), equation.groups.find(axis), axis in equation.output)
            for axis in equation.input
        )

    def widened(self, layer: Any, size: int) -> dict[str, Any]:
        return {"output_shape": (*layer.partial_output_shape[:-1], size)}

    def _lay_out_bias(self, layer: Any, equation: _Equation) -> Part | None:
        """Returns the bias if it has one value per output; any other bias is in no site."""
        if layer.bias is None or set(layer.bias_axes) != set(equation.kept):
            return None
        order = [axis for axis in equation.output if axis in equation.kept]
        outputs = [axis for axis in order if axis not in equation.groups]
        if outputs != [axis for axis in equation.kept if axis not in equation.groups]:
            return None
        shape = [layer.kernel.shape[equation.kernel.index(axis)] for axis in order]
        return Part(layer.bias, (), map(order.index, equation.groups), shape)

    def rows(self, layer: Any, call: Call) -> Iterator[tuple[str, np.ndarray]]:
        equation = _Equation(layer.equation)
        inputs = call.inputs
        named_axes = equation.input.replace("...", "")
        # This has a character for each axis of the inputs: its letter, or a dot if it has none.
        all_axes = equation.input.replace("...", "." * (inputs.ndim - len(named_axes)))
        sample_axes = "".join(
            axis for axis in named_axes if axis in equation.output and axis not in equation.kernel
        )
        if call.mask is not None:
            masked_axes = all_axes[: call.mask.ndim].replace(".", "")
            if set(masked_axes) <= set(sample_axes):
                inputs = call.unpadded(inputs)
        row_axes = f"{equation.groups}...{sample_axes}{equation.summed}"
        rows = np.einsum(f"{equation.input}->{row_axes}", inputs)
        sizes = dict(zip(all_axes, inputs.shape, strict=True))
        groups = math.prod(sizes[axis] for axis in equation.groups)
        dim = math.prod(sizes[axis] for axis in equation.summed)
        yield "kernel", rows.reshape(groups, -1, dim)


class EmbeddingAdapter(Adapter):
    def sites(self, layer: Any) -> list[Site]:
        return [make_site(layer, "embeddings", Part, lookup=True)]

    def widened(self, layer: Any, size: int) -> dict[str, Any]:
        return {"input_dim": size}

    def mask(self, layer: Any, arguments: dict[str, Any]) -> Any:
        if layer.mask_zero:
            return backend.to_numpy(arguments["inputs"]) != 0
        return super().mask(layer, arguments)

    def rows(self, layer: Any, call: Call) -> Iterator[tuple[str, np.ndarray]]:
        yield "embeddings", call.unpadded(call.inputs).ravel()


class ReversibleEmbeddingAdapter(EmbeddingAdapter):
    """An embedding that also turns hidden states into logits, when called with `reverse`."""

    def sites(self, layer: Any) -> list[Site]:
        if layer.tie_weights:
            return super().sites(layer)
        return [*super().sites(layer), Site("reverse_embeddings", layer.reverse_embeddings)]

    def covers(self, layer: Any, arguments: dict[str, Any]) -> bool:
        return not (layer.tie_weights and arguments["reverse"])

    def mask(self, layer: Any, arguments: dict[str, Any]) -> Any:
        if arguments["reverse"]:
            return Adapter.mask(self, layer, arguments)
        return super().mask(layer, arguments)

    def rows(self, layer: Any, call: Call) -> Iterator[tuple[str, np.ndarray]]:
        if call.arguments["reverse"]:
            yield "reverse_embeddings", call.unpadded(call.inputs).reshape(-1, layer.output_dim)
        else:
            yield from super().rows(layer, call)


ADAPTERS = {
    keras.layers.Dense: DenseAdapter(),
    keras.layers.EinsumDense: EinsumDenseAdapter(),
    keras.layers.Embedding: EmbeddingAdapter(),
    keras.layers.ReversibleEmbedding: ReversibleEmbeddingAdapter(),
}
