"""Convolutions of any rank: plain, grouped, depthwise, separable and transposed."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from keras import layers

from gpm_tf.adapters.base import Adapter, Call, Unprojectable
from gpm_tf.adapters.lora import with_lora
from gpm_tf.adapters.patches import channels_last, patches, spans
from gpm_tf.adapters.sites import Part, Site


def _grouped(kernel: Any, groups: int, dim: int) -> Part:
    return Part(kernel, (0,), (1,), (dim, groups, math.prod(kernel.shape) // (dim * groups)))


def _grouped_bias(bias: Any, groups: int) -> Part | None:
    return None if bias is None else Part(bias, (), (0,), (groups, bias.shape[0] // groups))


def _depthwise(kernel: Any) -> Part:
    return _grouped(kernel, kernel.shape[-2], math.prod(kernel.shape[:-2]))


def _patches(layer: Any, call: Call, groups: int) -> Iterator[np.ndarray]:
    inputs = channels_last(call.inputs, layer.data_format)
    geometry = layer.kernel_size, layer.strides, layer.dilation_rate, layer.padding
    return patches(inputs, *geometry, groups, sampler=call.sampler)


class ConvAdapter(Adapter):
    def sites(self, layer: Any) -> list[Site]:
        if layer.groups == 1:
            return [with_lora(layer, "kernel", Part, layer.bias)]
        if layer.lora_enabled:
            raise Unprojectable("LoRA on a grouped convolution")
        kernel = _grouped(layer.kernel, layer.groups, math.prod(layer.kernel.shape[:-1]))
        return [Site("kernel", kernel, _grouped_bias(layer.bias, layer.groups))]

    def rows(self, layer: Any, call: Call) -> Iterator[tuple[str, np.ndarray]]:
        return (("kernel", rows) for rows in _patches(layer, call, layer.groups))


class DepthwiseAdapter(Adapter):
    def sites(self, layer: Any) -> list[Site]:
        kernel = _depthwise(layer.kernel)
        return [Site("kernel", kernel, _grouped_bias(layer.bias, kernel.groups))]

    def rows(self, layer: Any, call: Call) -> Iterator[tuple[str, np.ndarray]]:
        return (("kernel", rows) for rows in _patches(layer, call, layer.kernel.shape[-2]))


class SeparableAdapter(Adapter):
    def sites(self, layer: Any) -> list[Site]:
        return [
            Site("depthwise_kernel", _depthwise(layer.depthwise_kernel)),
            Site("pointwise_kernel", layer.pointwise_kernel, layer.bias),
        ]

    def rows(self, layer: Any, call: Call) -> Iterator[tuple[str, np.ndarray]]:
        depthwise, pointwise = self.sites(layer)
        matrix = depthwise.matrix()
        for rows in _patches(layer, call, depthwise.kernel.groups):
            yield depthwise.name, rows
            yield pointwise.name, (rows @ matrix).swapaxes(0, 1).reshape(-1, pointwise.kernel.dim)


class TransposedAdapter(Adapter):
    """A convolution with a mirrored kernel, over the input with zeros between its pixels."""

    def sites(self, layer: Any) -> list[Site]:
        input_axes = (*range(layer.rank), layer.rank + 1)
        return [Site("kernel", Part(layer.kernel, input_axes), layer.bias)]

    def rows(self, layer: Any, call: Call) -> Iterator[tuple[str, np.ndarray]]:
        shape = layer.compute_output_shape(call.inputs.shape)
        outputs = shape[2:] if layer.data_format == "channels_first" else shape[1:-1]
        inputs = channels_last(call.inputs, layer.data_format)
        lengths = spans(inputs.shape[1:-1], layer.strides)
        spread = np.zeros((len(inputs), *lengths, inputs.shape[-1]), inputs.dtype)
        spread[(slice(None), *(slice(None, None, stride) for stride in layer.strides))] = inputs
        padding = []
        extents = spans(layer.kernel_size, layer.dilation_rate)
        for length, extent, output in zip(lengths, extents, outputs, strict=True):
            cropped = max(length + extent - 1 - output, 0) // 2 if layer.padding == "same" else 0
            padding.append((extent - 1 - cropped, output - length + cropped))
        ones = (1,) * layer.rank
        for rows in patches(
            spread,
            layer.kernel_size,
            ones,
            layer.dilation_rate,
            padding,
            flip=True,
            sampler=call.sampler,
        ):
            yield "kernel", rows


ADAPTERS: dict[type, Adapter] = {
    **dict.fromkeys((layers.Conv1D, layers.Conv2D, layers.Conv3D), ConvAdapter()),
    **dict.fromkeys((layers.DepthwiseConv1D, layers.DepthwiseConv2D), DepthwiseAdapter()),
    **dict.fromkeys((layers.SeparableConv1D, layers.SeparableConv2D), SeparableAdapter()),
    **dict.fromkeys(
        (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose),
        TransposedAdapter(),
    ),
}
