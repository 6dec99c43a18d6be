"""Convolutions of any rank: plain, grouped, depthwise, separable and transposed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from keras import layers

from gpm_tf.core.adapters.base import Adapter, Call, Sampler, Unprojectable
from gpm_tf.core.adapters.lora import with_lora
from gpm_tf.core.adapters.sites import Part, Site

# Entries per yielded array, so that the patches of a large batch never exist all at once.
CHUNK_ENTRIES = 2**21

Padding = list[tuple[int, int]]


def channels_last(inputs: np.ndarray, data_format: str) -> np.ndarray:
    return np.moveaxis(inputs, 1, -1) if data_format == "channels_first" else inputs


def spans(size: Sequence[int], dilation: Sequence[int]) -> list[int]:
    """Returns the extent of a dilated kernel."""
    return [(k - 1) * rate + 1 for k, rate in zip(size, dilation, strict=True)]


def padding_of(
    mode: str, lengths: Sequence[int], extents: Sequence[int], strides: Sequence[int]
) -> Padding:
    """Returns the zeros that Keras puts before and after each spatial axis."""
    if mode == "valid":
        return [(0, 0)] * len(lengths)
    if mode == "causal":
        return [(extent - 1, 0) for extent in extents]
    totals = [
        max((math.ceil(length / stride) - 1) * stride + extent - length, 0)
        for length, extent, stride in zip(lengths, extents, strides, strict=True)
    ]
    return [(total // 2, total - total // 2) for total in totals]


def patches(
    inputs: np.ndarray,
    size: Sequence[int],
    strides: Sequence[int],
    dilation: Sequence[int],
    padding: str | Padding,
    groups: int = 1,
    flip: bool = False,
    sampler: Sampler | None = None,
) -> Iterator[np.ndarray]:
    """Yields rows `[groups, n, prod(size) * channels / groups]`, in the output's order.

    Args:
        inputs: `[batch, *space, channels]`.
        size: The kernel's spatial size.
        strides: Per spatial axis.
        dilation: Per spatial axis.
        padding: A Keras padding mode, or the zeros to add.
        groups: Equal runs of channels that have their own kernels.
        flip: Whether the kernel is mirrored, as in a transposed convolution.
        sampler: Takes a sample of the patches, if the images have more than it asks for.
    """
    rank, extents = len(size), spans(size, dilation)
    if isinstance(padding, str):
        padding = padding_of(padding, inputs.shape[1:-1], extents, strides)
    width = inputs.shape[-1] // groups
    dim = math.prod(size) * width
    lengths = [n + sum(pad) for n, pad in zip(inputs.shape[1:-1], padding, strict=True)]
    positions = [(n - e) // s + 1 for n, e, s in zip(lengths, extents, strides, strict=True)]
    if sampler is not None and sampler.count < math.prod(positions):
        sampler.weight = math.prod(positions) / sampler.count
        starts = [
            stride * sampler.rng.integers(n, size=(len(inputs), sampler.count, 1)) - before
            for n, stride, (before, _) in zip(positions, strides, padding, strict=True)
        ]
        offsets = np.indices(size).reshape(rank, -1) * np.array(dilation)[:, None]
        offsets = offsets[:, ::-1] if flip else offsets
        rows = _gather(inputs, [start + o for start, o in zip(starts, offsets, strict=True)])
        rows = rows.reshape(-1, math.prod(size), groups, width).transpose(2, 0, 1, 3)
        yield np.ascontiguousarray(rows).reshape(groups, -1, dim)
        return
    per_example = math.prod(inputs.shape[1:]) * math.prod(size) // math.prod(strides)
    step = max(1, CHUNK_ENTRIES // max(1, per_example))
    space, taps = range(2, 2 + rank), range(3 + rank, 3 + 2 * rank)
    pick = (
        *[slice(None)] * 2,
        *[slice(None, None, stride) for stride in strides],
        slice(None),
        *[slice(None, None, -rate if flip else rate) for rate in dilation],
    )
    for start in range(0, len(inputs), step):
        chunk = inputs[start : start + step]
        chunk = np.moveaxis(chunk.reshape(*chunk.shape[:-1], groups, width), -2, 0)
        chunk = np.pad(chunk, [(0, 0), (0, 0), *padding, (0, 0)])  # [groups, n, *space, width]
        windows = np.lib.stride_tricks.sliding_window_view(chunk, extents, tuple(space))[pick]
        if width == 1:  # Copy along image rows: runs of one channel would be one value long.
            columns = windows.transpose(0, *taps, 2 + rank, 1, *space)
            yield np.ascontiguousarray(columns).reshape(groups, dim, -1).mT
        else:
            rows = windows.transpose(0, 1, *space, *taps, 2 + rank)
            yield np.ascontiguousarray(rows).reshape(groups, -1, dim)


def _gather(inputs: np.ndarray, places: list[np.ndarray]) -> np.ndarray:
    """Takes pixels at `[batch, patch, tap]` places on each axis, with zeros outside the image."""
    inside = [np.clip(p, 0, n - 1) for p, n in zip(places, inputs.shape[1:-1], strict=True)]
    pixels = inputs[(np.arange(len(inputs))[:, None, None], *inside)]
    pixels[np.not_equal(places, inside).any(axis=0)] = 0
    return pixels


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
