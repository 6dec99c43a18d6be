"""Rows times matrix equals the layer's output, for every kind of matrix."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers as L

from gpm_tf import Call
from gpm_tf.core.adapters.base import adapter_for
from gpm_tf.core.adapters.convolution import Sampler, extract_patches
from tests.helpers import normal, skip_without_channels_first


def response(layer, x):
    """Returns rows @ matrix of the layer's last site, as [n, groups * out]."""
    adapter = adapter_for(layer)
    site = adapter.sites(layer)[-1]
    pieces = [r for n, r in adapter.rows(layer, Call({"inputs": x})) if n == site.name]
    rows = np.concatenate([r if r.ndim == 3 else r[None] for r in pieces], axis=1)
    if site.bias is not None:
        rows = np.concatenate([rows, np.ones((*rows.shape[:2], 1))], axis=2)
    return (rows @ site.matrix()).swapaxes(0, 1).reshape(rows.shape[1], -1)


def check(layer, x):
    layer.build(x.shape)
    if layer.bias is not None:
        layer.bias.assign(np.random.default_rng(0).normal(size=layer.bias.shape))
    expected = np.array(layer(x))
    if getattr(layer, "data_format", None) == "channels_first":
        expected = np.moveaxis(expected, 1, -1)
    np.testing.assert_allclose(response(layer, x).reshape(expected.shape), expected, atol=2e-5)


@given(st.data())
def test_convolutions_of_any_geometry(data):
    rank = data.draw(st.integers(1, 3))

    def per_axis(low, high):
        return tuple(data.draw(st.integers(low, high)) for _ in range(rank))

    spacing = data.draw(st.sampled_from(["strides", "dilation_rate"]))
    layer = (L.Conv1D, L.Conv2D, L.Conv3D)[rank - 1](
        4,
        per_axis(1, 3),
        padding=data.draw(st.sampled_from(["valid", "same", "causal"][: 3 if rank == 1 else 2])),
        groups=data.draw(st.sampled_from([1, 1, 2])),
        use_bias=data.draw(st.booleans()),
        **{spacing: per_axis(1, 3)},
    )
    check(layer, normal(np.random.default_rng(0), 2, *per_axis(7, 9), 4))


@given(st.integers(1, 4), st.integers(1, 3), st.sampled_from(["valid", "same"]), st.integers(2, 5))
def test_transposed_convolutions_of_any_geometry(size, stride, padding, length):
    layer = L.Conv2DTranspose(3, (size, 2), strides=(stride, 2), padding=padding)
    check(layer, normal(np.random.default_rng(0), 2, length, 3, 4))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: L.Dense(3), (4, 2, 5)),
        (lambda: L.Conv2D(5, 3, 2, "same", data_format="channels_first"), (2, 4, 6, 5)),
        (lambda: L.Conv2D(3, 3, padding="same"), (9, 180, 180, 2)),  # Several chunks.
        (lambda: L.Conv2D(3, 3), (2, 5, 5, 1)),
        (lambda: L.Conv1DTranspose(2, 3, strides=2, padding="same", output_padding=1), (2, 5, 3)),
        (lambda: L.DepthwiseConv1D(3, strides=2, depth_multiplier=2), (2, 8, 3)),
        (lambda: L.DepthwiseConv2D(3, dilation_rate=2, padding="same"), (2, 6, 5, 3)),
        (lambda: L.SeparableConv1D(4, 3, padding="same", depth_multiplier=2), (2, 6, 3)),
        (lambda: L.SeparableConv2D(4, 3, strides=2, depth_multiplier=3), (2, 6, 7, 3)),
        (lambda: L.EinsumDense("abc,cde->abde", (4, 2, 3), bias_axes="de"), (2, 4, 5)),
        (lambda: L.EinsumDense("abcd,cde->abe", (4, 6), bias_axes="e"), (2, 4, 3, 5)),
        (lambda: L.EinsumDense("abcd,dce->abe", (4, 6), bias_axes="e"), (2, 4, 3, 5)),
        (lambda: L.EinsumDense("abc,bcd->abd", (4, 6), bias_axes="bd"), (2, 4, 3)),
        (lambda: L.EinsumDense("...x,yx->...y", 3, bias_axes="y"), (2, 4, 5)),
    ],
)  # fmt: skip
def test_other_layers(rng, layer, shape):
    if getattr(layer(), "data_format", None) == "channels_first":
        skip_without_channels_first()
    check(layer(), normal(rng, *shape))


def test_parts_convert_both_ways(rng):
    for layer, shape in [
        (L.Conv2D(4, 2, groups=2), (1, 3, 3, 4)),
        (L.Conv2DTranspose(4, 2), (1, 3, 3, 5)),
        (L.GRUCell(3), (1, 4)),
        (L.GRUCell(3, reset_after=False), (1, 4)),
    ]:
        layer.build(shape)
        parts = [part for site in adapter_for(layer).sites(layer) for part in site.parts]
        for weight in layer.weights:
            value = normal(rng, *weight.shape)
            own = [
                part.from_matrix(part.to_matrix(value)) for part in parts if part.variable is weight
            ]
            np.testing.assert_array_equal(keras.ops.sum(own, axis=0), value)


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_sampled_patches_are_real_ones_from_every_position(rng, groups, flip):
    arguments = normal(rng, 2, 7, 6, 4), (3, 2), (2, 1), (1, 2), "same", groups, flip
    sampler = Sampler(20, rng)
    drawn = np.concatenate([next(extract_patches(*arguments, sampler)) for _ in range(30)], axis=1)
    (every,) = extract_patches(*arguments)
    assert sampler.weight == 24 / 20
    np.testing.assert_array_equal(np.unique(drawn, axis=1), np.unique(every, axis=1))
