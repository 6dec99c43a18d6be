"""Convolutions of any rank: plain, grouped, depthwise, separable and transposed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from keras import layers

from gpm_tf.core.adapters.base import Adapter, Call, Sampler, Unprojectable
from gpm_tf.core.adapters.lora import make_site
from gpm_tf.core.adapters.sites import Part, Site
from gpm_tf.core.subspace.moments import CHUNK_ENTRIES

# The numbers of zeros before and after each spatial axis.
Padding = list[tuple[int, int]]


def to_channels_last(inputs: np.ndarray, data_format: str) -> np.ndarray:
    if data_format == "channels_first":
        return np.moveaxis(inputs, 1, -1)
    return inputs


def _compute_extents(size: Sequence[int], dilation: Sequence[int]) -> list[int]:
    """Returns how many pixels a dilated kernel spans along each axis."""
    return [(length - 1) * rate + 1 for length, rate in zip(size, dilation, strict=True)]


def _compute_padding(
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


def extract_patches(
    inputs: np.ndarray,
    size: Sequence[int],
    strides: Sequence[int],
    dilation: Sequence[int],
    padding: str | Padding,
    groups: int = 1,
    flip: bool = False,
    sampler: Sampler | None = None,
) -> Iterator[np.ndarray]:
    """Yields the patches that a convolution multiplies by its kernel (im2col).

    They come as rows `[groups, n, prod(size) * channels / groups]`, in the output's order.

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
    extents = _compute_extents(size, dilation)
    if isinstance(padding, str):
        padding = _compute_padding(padding, inputs.shape[1:-1], extents, strides)
    output_shape = [
        (length + sum(zeros) - extent) // stride + 1
        for length, zeros, extent, stride in zip(
            inputs.shape[1:-1], padding, extents, strides, strict=True
        )
    ]
    if sampler is None or sampler.count >= math.prod(output_shape):
        yield from _extract_all_patches(inputs, size, strides, dilation, padding, groups, flip)
        return
    sampler.weight = math.prod(output_shape) / sampler.count
    corners = [
        stride * sampler.rng.integers(length, size=(len(inputs), sampler.count, 1)) - before
        for length, stride, (before, _) in zip(output_shape, strides, padding, strict=True)
    ]
    offsets = np.indices(size).reshape(len(size), -1) * np.array(dilation)[:, None]
    if flip:
        offsets = offsets[:, ::-1]
    coordinates = [corner + offset for corner, offset in zip(corners, offsets, strict=True)]
    yield _gather_patches(inputs, coordinates, groups)


def _extract_all_patches(
    inputs: np.ndarray,
    size: Sequence[int],
    strides: Sequence[int],
    dilation: Sequence[int],
    padding: Padding,
    groups: int,
    flip: bool,
) -> Iterator[np.ndarray]:
    """Yields every patch, for a few images at a time. See `extract_patches`."""
    extents = _compute_extents(size, dilation)
    group_channels = inputs.shape[-1] // groups
    dim = math.prod(size) * group_channels
    entries_per_image = math.prod(inputs.shape[1:]) * math.prod(size) // math.prod(strides)
    chunk_size = max(1, CHUNK_ENTRIES // max(1, entries_per_image))

    # The windows' axes are [groups, images, *space, channels, *kernel].
    channel_axis = 2 + len(size)
    space_axes = tuple(range(2, channel_axis))
    kernel_axes = range(channel_axis + 1, channel_axis + 1 + len(size))
    direction = -1 if flip else 1
    selection: tuple[Any, ...] = (
        ...,
        *[slice(None, None, stride) for stride in strides],
        slice(None),
        *[slice(None, None, direction * rate) for rate in dilation],
    )
    for start in range(0, len(inputs), chunk_size):
        chunk = inputs[start : start + chunk_size]
        chunk = np.moveaxis(chunk.reshape(*chunk.shape[:-1], groups, group_channels), -2, 0)
        chunk = np.pad(chunk, [(0, 0), (0, 0), *padding, (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(chunk, extents, space_axes)[selection]
        if group_channels == 1:
            # Copying along the rows of the image is faster than copying one channel at a time.
            columns = windows.transpose(0, *kernel_axes, channel_axis, 1, *space_axes)
            yield np.ascontiguousarray(columns).reshape(groups, dim, -1).mT
        else:
            rows = windows.transpose(0, 1, *space_axes, *kernel_axes, channel_axis)
            yield np.ascontiguousarray(rows).reshape(groups, -1, dim)


def _gather_patches(inputs: np.ndarray, coordinates: list[np.ndarray], groups: int) -> np.ndarray:
    """Returns the patches at `coordinates` as rows, with zeros for pixels outside the image.

    Each spatial axis has an array of coordinates, `[images, patches, pixels of the kernel]`.
    """
    clipped = [
        np.clip(coordinate, 0, length - 1)
        for coordinate, length in zip(coordinates, inputs.shape[1:-1], strict=True)
    ]
    pixels = inputs[(np.arange(len(inputs))[:, None, None], *clipped)]
    pixels[np.not_equal(coordinates, clipped).any(axis=0)] = 0
    kernel_pixels = pixels.shape[2]
    group_channels = inputs.shape[-1] // groups
    rows = pixels.reshape(-1, kernel_pixels, groups, group_channels).transpose(2, 0, 1, 3)
    return np.ascontiguousarray(rows).reshape(groups, -1, kernel_pixels * group_channels)


def _group_kernel(kernel: Any, groups: int, dim: int) -> Part:
    """Sees a kernel as a matrix with `dim` inputs for each group of channels."""
    outputs = math.prod(kernel.shape) // (dim * groups)
    return Part(kernel, input_axes=[0], group_axes=[1], shape=(dim, groups, outputs))


def _group_bias(bias: Any, groups: int) -> Part | None:
    if bias is None:
        return None
    return Part(bias, input_axes=(), group_axes=[0], shape=(groups, bias.shape[0] // groups))


def _group_by_channel(kernel: Any) -> Part:
    """Sees a depthwise kernel as a matrix for each input channel."""
    return _group_kernel(kernel, kernel.shape[-2], math.prod(kernel.shape[:-2]))


def _extract_layer_patches(layer: Any, call: Call, groups: int) -> Iterator[np.ndarray]:
    inputs = to_channels_last(call.inputs, layer.data_format)
    geometry = layer.kernel_size, layer.strides, layer.dilation_rate, layer.padding
    return extract_patches(inputs, *geometry, groups, sampler=call.sampler)


class ConvAdapter(Adapter):
    def sites(self, layer: Any) -> list[Site]:
        if layer.groups == 1:
            return [make_site(layer, "kernel", Part, layer.bias)]
        if layer.lora_enabled:
            raise Unprojectable("LoRA on a grouped convolution")
        kernel = _group_kernel(layer.kernel, layer.groups, math.prod(layer.kernel.shape[:-1]))
        return [Site("kernel", kernel, _group_bias(layer.bias, layer.groups))]

    def rows(self, layer: Any, call: Call) -> Iterator[tuple[str, np.ndarray]]:
        return (("kernel", rows) for rows in _extract_layer_patches(layer, call, layer.groups))


class DepthwiseAdapter(Adapter):
    def sites(self, layer: Any) -> list[Site]:
        kernel = _group_by_channel(layer.kernel)
        return [Site("kernel", kernel, _group_bias(layer.bias, kernel.groups))]

    def rows(self, layer: Any, call: Call) -> Iterator[tuple[str, np.ndarray]]:
        return (
            ("kernel", rows) for rows in _extract_layer_patches(layer, call, layer.kernel.shape[-2])
        )


class SeparableAdapter(Adapter):
    def sites(self, layer: Any) -> list[Site]:
        return [
            Site("depthwise_kernel", _group_by_channel(layer.depthwise_kernel)),
            Site("pointwise_kernel", layer.pointwise_kernel, layer.bias),
        ]

    def rows(self, layer: Any, call: Call) -> Iterator[tuple[str, np.ndarray]]:
        depthwise, pointwise = self.sites(layer)
        matrix = depthwise.matrix()
        for rows in _extract_layer_patches(layer, call, depthwise.kernel.groups):
            yield depthwise.name, rows
            yield pointwise.name, (rows @ matrix).swapaxes(0, 1).reshape(-1, pointwise.kernel.dim)


class TransposedAdapter(Adapter):
    """A convolution with a mirrored kernel, over the input with zeros between its pixels."""

    def sites(self, layer: Any) -> list[Site]:
        input_axes = (*range(layer.rank), layer.rank + 1)
        return [Site("kernel", Part(layer.kernel, input_axes), layer.bias)]

    def rows(self, layer: Any, call: Call) -> Iterator[tuple[str, np.ndarray]]:
        shape = layer.compute_output_shape(call.inputs.shape)
        output_lengths = shape[2:] if layer.data_format == "channels_first" else shape[1:-1]
        inputs = to_channels_last(call.inputs, layer.data_format)
        lengths = _compute_extents(inputs.shape[1:-1], layer.strides)
        upsampled = np.zeros((len(inputs), *lengths, inputs.shape[-1]), inputs.dtype)
        upsampled[(slice(None), *(slice(None, None, stride) for stride in layer.strides))] = inputs

        padding = []
        extents = _compute_extents(layer.kernel_size, layer.dilation_rate)
        for length, extent, output_length in zip(lengths, extents, output_lengths, strict=True):
            cropped = 0
            if layer.padding == "same":
                cropped = max(length + extent - 1 - output_length, 0) // 2
            padding.append((extent - 1 - cropped, output_length - length + cropped))

        geometry = layer.kernel_size, (1,) * layer.rank, layer.dilation_rate, padding
        for rows in extract_patches(upsampled, *geometry, flip=True, sampler=call.sampler):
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
