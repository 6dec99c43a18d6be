import keras
import numpy as np
import pytest
from keras import layers as L

from gpm_tf import GPMOptimizer, ProjectionMemory
from gpm_tf.core.recording.masks import match_mask
from tests.helpers import normal, outputs, projector, train

pytestmark = pytest.mark.filterwarnings(
    "ignore::gpm_tf.ProtectionWarning", "ignore:Layer .* does not support masking"
)

TOKENS = np.array([[3, 4, 5], [6, 7, 3]])
PADDED = np.pad(TOKENS, [(0, 0), (0, 4)])


def attention(x):
    return L.GlobalAveragePooling1D()(L.MultiHeadAttention(2, 8)(x, x))


def model_with(top, length=None):
    inputs = keras.Input((length,), dtype="int32")
    hidden = L.Dense(16, bias_initializer="ones")(L.Embedding(20, 16, mask_zero=True)(inputs))
    return keras.Model(inputs, top(hidden))


@pytest.mark.parametrize(
    "top",
    [
        attention,
        lambda x: L.LSTM(12)(x),
        lambda x: L.Bidirectional(L.GRU(12, return_sequences=True))(x),
        lambda x: L.GlobalAveragePooling1D()(L.TimeDistributed(L.Dense(3))(x), mask=x._keras_mask),
    ],
)
def test_padding_adds_nothing_to_the_memory(top):
    model = model_with(top)
    plain, padded = (GPMOptimizer("sgd", ProjectionMemory()) for _ in range(2))
    plain.update_memory(model, TOKENS, 0.99)
    padded.update_memory(model, PADDED, 0.99)
    assert padded.memory.ranks() == plain.memory.ranks()
    for weight in model.weights:
        a, b = (projector(optimizer.memory.basis(weight)) for optimizer in (plain, padded))
        np.testing.assert_allclose(a, b, atol=1e-3)


@pytest.mark.parametrize(
    "top", [lambda x: L.Dense(2)(L.Flatten()(x)), lambda x: keras.ops.sum(x, 1)]
)
def test_padding_is_protected_where_the_model_drops_its_mask(rng, top):
    model, optimizer = model_with(top, 7), GPMOptimizer(keras.optimizers.Adam(0.05))
    optimizer.update_memory(model, PADDED, 1.0)
    before = outputs(model, PADDED)
    train(model, optimizer, rng.integers(0, 20, (16, 7)))
    np.testing.assert_allclose(outputs(model, PADDED), before, atol=1e-4)


def test_recording_leaves_a_stateful_layers_state_alone(rng):
    layer = L.LSTM(3, stateful=True)
    model = keras.Sequential([keras.Input((4, 2), batch_size=2), layer])
    GPMOptimizer("sgd").update_memory(model, normal(rng, 6, 4, 2))
    assert not np.any([np.array(state) for state in layer.states])


def test_where_two_masks_fit_only_what_both_mark_is_padding():
    source, target = np.array([[[1, 0, 0], [1, 1, 0]], [[1, 1, 0], [1, 0, 0]]], bool)
    masks = [source, target, np.ones((2, 5), bool)]
    expected = [[True, True, False]] * 2
    assert match_mask(masks, keras.ops.ones((2, 3, 4))).tolist() == expected
    assert match_mask(masks, keras.ops.ones((6, 4))).tolist() == np.ravel(expected).tolist()
    assert match_mask(masks, keras.ops.ones((2, 5, 4))) is None
