"""Each task is rehearsed towards its own answers, or the user is told why it is not."""

import keras
import numpy as np
import pytest
from keras import layers as L

from gpm_tf import GPMOptimizer
from tests.helpers import normal, outputs

pytestmark = pytest.mark.filterwarnings(
    "error::gpm_tf.ProtectionWarning", "ignore:Skipping variable loading", "ignore:Layer 'lstm"
)


def anchored(model, loss="mse", rate=0.02):
    model.compile(GPMOptimizer(keras.optimizers.Adam(rate), rule="anchored"), loss)
    return model.optimizer.memory


def fit(model, x, y, epochs=10, **options):
    return model.fit(x, y, batch_size=64, epochs=epochs, verbose=0, **options).history


def term(model, x):
    return float(keras.ops.convert_to_numpy(model.optimizer.rehearsal_loss(model, x)))


def test_stand_ins_meet_random_layers_in_inference_mode(rng):
    image, size = keras.Input((4, 4, 1)), keras.Input((2,))
    joined = L.Concatenate()([L.Flatten()(L.RandomFlip()(image)), size])
    model = keras.Model([image, size], L.Dense(1)(joined))
    x = [normal(rng, 100, 4, 4, 1), normal(rng, 100, 2)]
    (memory := anchored(model)).update(model, x)
    assert memory.check(model)["1"] < 1e-6 and term(model, x) < 1e-10


@pytest.mark.parametrize("by_tokens", [True, False], ids=["mask_zero", "Masking"])
def test_stand_ins_keep_their_mask_behind_frozen_layers(rng, by_tokens):
    """A change of the bias counts once for each step that is not masked."""

    class MaskedSum(L.Layer):
        def call(self, x, mask=None):
            weights = 1.0 if mask is None else keras.ops.cast(mask, x.dtype)[..., None]
            return keras.ops.sum(x * weights, axis=1)

        def compute_mask(self, x, mask=None):
            return None

    is_real = np.arange(12) < rng.integers(2, 6, (300, 1))
    if by_tokens:
        x = (rng.integers(1, 9, is_real.shape) * is_real).astype("i4")
        first = L.Embedding(9, 3, mask_zero=True, trainable=False)
    else:
        x, first = (1 + rng.random((300, 12, 3), "f4")) * is_real[..., None], L.Masking()
    layers = first, (dense := L.Dense(1)), MaskedSum()
    model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype), *layers])
    (memory := anchored(model)).update(model, x)
    before = outputs(model, x)
    dense.bias.assign([1.0])
    truth = np.sqrt(np.mean(np.square(outputs(model, x) - before)))
    assert memory.check(model)["1"] == pytest.approx(truth, rel=0.15)
