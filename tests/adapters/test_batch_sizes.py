import keras
import pytest

from gpm_tf.core.adapters.batch_sizes import choose_batch_size


@pytest.mark.parametrize(
    ("shape", "dtype", "small", "large"),
    [
        ((8,), "float32", 1024, 512),
        ((28, 28), "float32", 256, 256),
        ((64, 64, 3), "uint8", 32, 32),
        ((224, 224, 3), "float32", 4, 4),
        ((64,), "int32", 32, 8),
        ((5000,), "int32", 1, 1),
    ],
)
def test_a_batch_is_as_large_as_its_examples_and_its_model_allow(shape, dtype, small, large):
    for units, expected in (2, small), (2000, large):
        model = keras.Sequential([keras.Input((1000,)), keras.layers.Dense(units)])
        assert choose_batch_size(model, [(shape, dtype)]) == expected
