"""After a full memory update, outputs on the old inputs do not move, for every layer of Keras."""

# ruff: noqa: E501

import inspect

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

from gpm_tf import AnchoredRule, GPMOptimizer, ScaledRule
from gpm_tf.core.anchored import objective
from tests.helpers import BACKEND, normal, outputs, skip_without_channels_first, train

pytestmark = pytest.mark.filterwarnings("ignore::gpm_tf.ProtectionWarning")

FIRST = "channels_first"


def twice(layer):
    return lambda x: layer(x, x)


def lora(layer, trained):
    def apply(x):
        layer.build(x.shape)
        layer.enable_lora(8)
        if trained:
            up = next(w for w in layer.weights if w.name.endswith("_b"))
            up.assign(np.random.default_rng(1).normal(size=up.shape) / 4)
        return layer(x)

    return apply


def there_and_back(layer):
    return lambda x: layer(layer(x), reverse=True)


TOKENS = "tokens"
# name: (a function of the input, the input's shape, whether there is room to learn)
CASES = {
    "Dense": (lambda: L.Dense(5, activation="relu"), (12,), True),
    "Dense/sequence": (lambda: L.Dense(5, use_bias=False), (3, 12), True),
    "Dense/lora": (lambda: lora(L.Dense(5), True), (12,), True),
    "Dense/fresh lora": (lambda: lora(L.Dense(5), False), (12,), True),
    "Dense/constraint": (lambda: L.Dense(5, kernel_constraint="non_neg"), (12,), False),
    "EinsumDense": (lambda: L.EinsumDense("abc,cde->abde", (3, 2, 4), bias_axes="de"), (3, 12), True),
    "EinsumDense/ellipsis": (lambda: L.EinsumDense("...x,yx->...y", 4, bias_axes="y"), (3, 12), True),
    "EinsumDense/groups": (lambda: L.EinsumDense("abc,bcd->abd", (3, 4), bias_axes="bd"), (3, 9), True),
    "EinsumDense/odd bias": (lambda: L.EinsumDense("abc,cd->abd", (3, 4), bias_axes="bd"), (3, 12), True),
    "EinsumDense/lora": (lambda: lora(L.EinsumDense("abc,cde->abde", (2, 2, 9)), False), (2, 12), True),
    "MultiHeadAttention": (lambda: twice(L.MultiHeadAttention(2, 8)), (3, 12), True),
    "GroupedQueryAttention": (lambda: twice(L.GroupQueryAttention(8, 4, 2)), (3, 12), True),
    "Attention": (lambda: lambda x: L.Attention(use_scale=True)([x, x]), (3, 12), False),
    "AdditiveAttention": (lambda: lambda x: L.AdditiveAttention()([x, x]), (3, 12), False),
    "Conv1D": (lambda: L.Conv1D(4, 3, padding="causal", dilation_rate=2), (6, 8), True),
    "Conv1D/first": (lambda: L.Conv1D(4, 3, strides=2, data_format=FIRST), (8, 7), True),
    "Conv2D": (lambda: L.Conv2D(4, (2, 3), strides=2, padding="same"), (5, 4, 6), True),
    "Conv2D/groups": (lambda: L.Conv2D(4, 3, groups=2), (4, 4, 6), True),
    "Conv2D/first": (lambda: L.Conv2D(4, 2, dilation_rate=2, data_format=FIRST), (6, 4, 4), True),
    "Conv2D/lora": (lambda: lora(L.Conv2D(4, 3), True), (4, 3, 6), True),
    "Conv3D": (lambda: L.Conv3D(3, 2, strides=(1, 2, 1), padding="same"), (2, 3, 2, 4), True),
    "Conv1DTranspose": (lambda: L.Conv1DTranspose(3, 3, strides=2), (3, 12), True),
    "Conv2DTranspose": (lambda: L.Conv2DTranspose(3, 3, strides=2, padding="same"), (2, 2, 12), True),
    "Conv2DTranspose/even": (lambda: L.Conv2DTranspose(3, (4, 2), strides=(2, 3), padding="same"), (2, 2, 12), True),
    "Conv3DTranspose": (lambda: L.Conv3DTranspose(2, 2), (2, 1, 2, 12), True),
    "DepthwiseConv1D": (lambda: L.DepthwiseConv1D(7, depth_multiplier=2), (8, 3), True),
    "DepthwiseConv2D": (lambda: L.DepthwiseConv2D(3, strides=2), (5, 3, 4), True),
    "SeparableConv1D": (lambda: L.SeparableConv1D(3, 7, depth_multiplier=2), (8, 4), True),
    "SeparableConv2D": (lambda: L.SeparableConv2D(3, 3), (4, 3, 8), True),
    "Embedding": (lambda: L.Embedding(30, 4), TOKENS, True),
    "Embedding/lora": (lambda: lora(L.Embedding(30, 4), True), TOKENS, True),
    "ReversibleEmbedding": (lambda: there_and_back(L.ReversibleEmbedding(30, 4)), TOKENS, False),
    "ReversibleEmbedding/untied": (lambda: there_and_back(L.ReversibleEmbedding(30, 12, tie_weights=False)), TOKENS, True),
    "SimpleRNN": (lambda: L.SimpleRNN(10, return_sequences=True), (3, 12), True),
    "LSTM": (lambda: L.LSTM(10, go_backwards=True), (3, 12), True),
    "GRU": (lambda: L.GRU(10), (3, 12), True),
    "GRU/reset before": (lambda: L.GRU(10, reset_after=False), (3, 12), True),
    "SimpleRNNCell": (lambda: L.RNN(L.SimpleRNNCell(10), unroll=True), (3, 12), True),
    "LSTMCell": (lambda: lambda x: L.LSTMCell(12)(x, [x, x])[0], (12,), True),
    "GRUCell": (lambda: L.RNN(L.GRUCell(10, use_bias=False)), (3, 12), True),
    "RNN": (lambda: L.RNN(L.LSTMCell(10), return_state=True), (3, 12), True),
    "StackedRNNCells": (lambda: L.RNN([L.LSTMCell(10), L.GRUCell(10)]), (3, 12), True),
    "Bidirectional": (lambda: L.Bidirectional(L.GRU(10)), (3, 12), True),
    "TimeDistributed": (lambda: L.TimeDistributed(L.Dense(4)), (3, 12), True),
    "Pipeline": (lambda: L.Pipeline([L.Dense(8), L.Dense(4)]), (12,), True),
    "ConvLSTM1D": (lambda: L.ConvLSTM1D(4, 3), (2, 4, 6), True),
    "ConvLSTM2D": (lambda: L.ConvLSTM2D(4, 2, strides=2), (2, 2, 4, 6), True),
    "ConvLSTM3D": (lambda: L.ConvLSTM3D(2, 2), (2, 2, 2, 3, 3), True),
    "BatchNormalization": (lambda: L.BatchNormalization(momentum=0.5), (12,), False),
    "GroupNormalization": (lambda: L.GroupNormalization(3), (12,), False),
    "LayerNormalization": (lambda: L.LayerNormalization(), (12,), False),
    "RMSNormalization": (lambda: L.RMSNormalization(), (12,), False),
    "SpectralNormalization": (lambda: L.SpectralNormalization(L.Dense(4)), (12,), False),
    "Normalization": (lambda: lambda x: L.Dense(3)(L.Normalization()(x)), (12,), True),
    "PReLU": (lambda: L.PReLU(), (12,), False),
    "STFTSpectrogram": (lambda: L.STFTSpectrogram("real", 8, 4, 8), (16, 1), False),
    "TernaryDense": (lambda: L.TernaryDense(4), (12,), False),
}  # fmt: skip

# These wrap weights from outside Keras, or nothing of their own; they count as unknown layers.
WRAPPERS = {"FlaxLayer", "JaxLayer", "TorchModuleWrapper", "TFSMLayer", "Wrapper", "Layer"}


def build(name):
    make, shape, _ = CASES[name]
    if not hasattr(L, name.split("/")[0]) and name != "GroupedQueryAttention":
        pytest.skip("not in this version of Keras")
    if name.endswith("/first"):
        skip_without_channels_first()
    rng = np.random.default_rng(0)
    if shape == TOKENS:
        inputs = keras.Input((3,), dtype="int32")
        old, new = rng.integers(0, 4, (2, 3)), rng.integers(0, 30, (16, 3))
    else:
        inputs, old, new = keras.Input(shape), normal(rng, 2, *shape), normal(rng, 16, *shape)
    model = keras.Model(inputs, make()(inputs))
    for weight in model.trainable_weights:
        if weight.name == "bias":
            weight.assign(normal(rng, *weight.shape) / 4)
    return model, old, new


# Layers of one family differ only in their rows, which are NumPy's under any rule and backend.
FAMILIES = [
    "Dense", "Dense/lora", "Dense/constraint", "EinsumDense/groups", "EinsumDense/odd bias",
    "EinsumDense/lora", "MultiHeadAttention", "Conv2D/groups", "Conv2D/lora", "Conv1DTranspose",
    "SeparableConv1D", "Embedding", "Embedding/lora", "ReversibleEmbedding", "LSTM",
    "GRU/reset before", "TimeDistributed", "ConvLSTM1D", "BatchNormalization", "PReLU",
]  # fmt: skip
FEW = ["Dense/lora", "MultiHeadAttention", "DepthwiseConv1D", "Embedding", "GRU/reset before"]


@pytest.mark.parametrize("name", FAMILIES if BACKEND == "jax" else CASES)  # JAX compiles slowly.
def test_old_outputs_stay_and_new_ones_learn(name):
    model, old, new = build(name)
    optimizer = GPMOptimizer(keras.optimizers.AdamW(0.02, weight_decay=0.5))
    optimizer.update_memory(model, old, threshold=1.0)
    old_before, new_before = outputs(model, old), outputs(model, new)
    train(model, optimizer, new, steps=3)
    np.testing.assert_allclose(outputs(model, old), old_before, atol=2e-5)
    moved = np.abs(outputs(model, new) - new_before).max()
    assert moved > 1e-3 if CASES[name][2] else moved == 0


@pytest.mark.parametrize(
    ("rule", "name", "share"),
    [(AnchoredRule(1e7), name, 0.05) for name in FAMILIES if name != "Dense/constraint"]
    + [(ScaledRule(1e8), name, 0.02) for name in FEW],
    ids=lambda value: getattr(value, "name", None),
)
def test_a_firm_rule_that_is_not_hard_keeps_the_promise_too(rule, name, share):
    model, old, new = build(name)
    optimizer = GPMOptimizer(keras.optimizers.AdamW(0.02, weight_decay=0.5), rule=rule)
    optimizer.update_memory(model, old, 1.0, outputs="regression")
    before = outputs(model, old), outputs(model, new)
    train(model, optimizer, new, steps=2)
    kept, moved = (
        np.abs(outputs(model, x) - y).max() for x, y in zip((old, new), before, strict=True)
    )
    assert (moved > 1e-3 and kept < share * moved) if CASES[name][2] else kept < 1e-3


# A language model rehearses its own texts.
DRAWN = [name for name in FAMILIES if name != "ReversibleEmbedding"]


@pytest.mark.parametrize("name", FEW if BACKEND == "jax" else DRAWN)
def test_rehearsal_tells_how_far_the_old_outputs_have_moved(name, rng, monkeypatch):
    monkeypatch.setattr(objective, "TUNING", objective.Tuning(most_rows=256))
    model, _, new = build(name)
    x = rng.integers(0, 4, (256, 3)) if new.dtype.kind == "i" else normal(rng, 256, *new.shape[1:])
    model.compile(optimizer := GPMOptimizer("adam", rule="anchored"), "mse")
    assert "drawn" in optimizer.update_memory(model, x, batch_size=256).rehearsal
    before = outputs(model, x)
    assert float(ops.stop_gradient(optimizer.rehearsal_loss(model, x))) < 1e-9
    for weight in model.trainable_weights:
        weight.assign_add(normal(rng, *weight.shape) / 20)
    term = float(ops.stop_gradient(optimizer.rehearsal_loss(model, x)))
    assert term == pytest.approx(np.mean((outputs(model, x) - before) ** 2), rel=0.3)


@pytest.mark.parametrize("name", ["Dense", "BatchNormalization", "SpectralNormalization"])
def test_without_a_memory_old_outputs_do_move(name):
    model, old, new = build(name)
    before = outputs(model, old)
    train(model, GPMOptimizer(keras.optimizers.AdamW(0.02)), new, steps=3)
    assert np.abs(outputs(model, old) - before).max() > 1e-2


def has_weights(kind):
    """Whether the class, or a Keras parent other than Layer, creates weights or sublayers."""
    own = [
        parent for parent in kind.__mro__ if issubclass(parent, L.Layer) and parent is not L.Layer
    ]
    source = "".join(map(inspect.getsource, own))
    signs = (
        "add_weight(",
        "EinsumDense(",
        "self.cell",
        "self.layer",
        "forward_layer",
        "_pipeline_layers",
    )
    return any(sign in source for sign in signs)


def test_no_layer_with_weights_is_left_out():
    kinds = {
        kind for kind in vars(L).values() if inspect.isclass(kind) and issubclass(kind, L.Layer)
    }
    weighted = {kind.__name__ for kind in kinds if has_weights(kind)}
    assert len(weighted) > 30
    assert weighted - {name.split("/")[0] for name in CASES} - WRAPPERS == set()
