"""Cuts a convolution's input into the rows that its kernel multiplies."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

# Entries per yielded array, so that the patches of a large batch never exist all at once.
CHUNK_ENTRIES = 2**21

Padding = list[tuple[int, int]]


@dataclasses.dataclass
class Sampler:
    """Asks for `count` random patches of each image, in place of all.

    Attributes:
        weight: How many patches each of those last drawn stands for.
    """

    count: int
    rng: np.random.Generator
    weight: float = 1.0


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
