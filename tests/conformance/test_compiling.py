"""JAX compiles each operation for each shape, so a recording keeps to a few shapes."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from gpm_tf import AnchoredRule, ProjectionMemory
from gpm_tf.core.adapters import batch_padding
from tests.helpers import BACKEND, mlp, normal

pytestmark = [
    pytest.mark.skipif(BACKEND != "jax", reason="only JAX compiles each operation"),
    pytest.mark.filterwarnings("ignore::gpm_tf.ProtectionWarning"),
    pytest.mark.filterwarnings("ignore:Layer .* does not support masking"),
]


@pytest.fixture
def compilations():
    """Lists the name of each function that JAX hands to its compiler, or finds in its cache."""
    import jax.monitoring

    names = []

    def note(event, seconds, fun_name="", **details):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield names
    jax.monitoring.unregister_event_duration_listener(note)


def masked_lstm():
    body = [layers.Embedding(9, 4, mask_zero=True), layers.LSTM(5), layers.Dense(3)]
    return keras.Sequential([keras.Input((4,), dtype="int32"), *body])


def convolutional():
    body = [layers.Conv1D(4, 2, activation="tanh"), layers.Flatten(), layers.Dense(3, "softmax")]
    return keras.Sequential([keras.Input((5, 2)), *body])


def stored_arrays(model, x, rule, path):
    memory = ProjectionMemory(rule=rule)
    memory.update(model, x, batch_size=50, outputs="regression", verbose=False)
    memory.save(path)
    with np.load(path) as file:
        arrays = {name: file[name] for name in file.files if file[name].dtype.kind == "f"}
    for name, vectors in arrays.items():
        # The eigenvectors of equal eigenvalues are arbitrary, unlike the matrix.
        if name.endswith(".vectors"):
            values = arrays[name.replace(".vectors", ".values")]
            arrays[name] = vectors * values[:, None] @ vectors.mT
    return arrays


@pytest.mark.parametrize("rule", ["gpm", "anchored"])
@pytest.mark.parametrize("make", [masked_lstm, convolutional])
def test_padded_batches_give_the_same_memory(make, rule, rng, tmp_path, monkeypatch):
    model = make()
    twin = keras.models.clone_model(model)
    twin.set_weights(model.get_weights())
    x = rng.integers(9, size=(67, 4)) if make is masked_lstm else normal(rng, 67, 5, 2)
    assert batch_padding.BatchPadding(model).pad(ops.array(x[:50])).shape[0] == 56
    padded = stored_arrays(model, x, rule, tmp_path / "padded.npz")
    monkeypatch.setattr(batch_padding.BatchPadding, "pad", lambda self, batch, previous=None: batch)
    plain = stored_arrays(twin, x, rule, tmp_path / "plain.npz")
    assert plain and plain.keys() == padded.keys()
    for name, array in plain.items():
        np.testing.assert_allclose(padded[name], array, rtol=2e-3, atol=1e-5, err_msg=name)


def test_a_short_batch_takes_the_previous_size_only_if_its_examples_are_as_long():
    padding = batch_padding.BatchPadding(
        keras.Sequential([keras.Input((None, 2)), layers.Dense(1)])
    )
    previous = ops.zeros((64, 3, 2))
    assert padding.pad(ops.zeros((4, 3, 2)), previous).shape == (64, 3, 2)
    assert padding.pad(ops.zeros((4, 48, 2)), previous).shape == (4, 48, 2)


def test_a_task_of_another_size_compiles_no_layer_again(rng, compilations):
    model = mlp(7, 11)
    memory = ProjectionMemory(rule="anchored")
    memory.update(model, normal(rng, 301, 7), outputs="regression")
    assert "jit(matmul)" in compilations
    compilations.clear()
    memory.update(model, normal(rng, 307, 7), outputs="regression")
    assert not {"jit(matmul)", "jit(dot_general)", "jit(tanh)"} & set(compilations)


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x - ops.mean(x, axis=0),
        lambda x: ops.reshape(x, [-1, 2]),
        lambda x: layers.Lambda(lambda values: values - ops.mean(values, axis=0))(x),
    ],
)
def test_a_model_that_may_mix_its_examples_gets_its_batches_as_they_are(mix, rng):
    inputs = keras.Input((4,))
    model = keras.Model(inputs, layers.Dense(2)(mix(inputs)))
    batch = ops.array(normal(rng, 17, 4))
    assert batch_padding.BatchPadding(model).pad(batch) is batch


@pytest.mark.parametrize("rule", ["gpm", AnchoredRule(rehearse=False)])
def test_more_batches_compile_a_recurrent_layer_no_more_often(rule, rng, compilations):
    model = masked_lstm()
    x = rng.integers(9, size=(320, 4))
    counts = []
    for batches in 2, 5:
        compilations.clear()
        memory = ProjectionMemory(rule=rule)
        memory.update(model, x[: 64 * batches], batch_size=64, outputs="regression")
        counts.append(sum(name in ("jit(scan)", "jit(_run)") for name in compilations))
    assert 0 < counts[0] == counts[1]
