"""Recording takes only the RAM that it needs, and knows beforehand when that is too much."""

import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

from gpm_tf import ProjectionMemory, ProtectionWarning
from gpm_tf.core.recording import budget
from tests.helpers import compiled, mlp, normal, projector, train


def peak(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_wide_layer_and_its_lora_never_need_a_square_matrix(rng):
    model = keras.Sequential([keras.Input((25_088,)), L.Dense(4)])
    old, memory = normal(rng, 60, 25_088), ProjectionMemory()
    assert peak(lambda: memory.update(model, old, 1.0)) < 32 * old.size
    model.layers[0].enable_lora(20)
    before = model(old)
    optimizer = compiled(model, keras.optimizers.Adam(1e-3), memory)
    assert peak(lambda: train(model, optimizer, normal(rng, 4, 25_088), 2)) < 32 * old.size
    assert np.any(model.layers[0].lora_kernel_b)
    np.testing.assert_allclose(model(old), before, atol=1e-4)


def test_a_large_embeddings_basis_is_sparse():
    model = keras.Sequential([keras.Input((1,), dtype="int32"), L.Embedding(50_000, 2)])
    memory = ProjectionMemory()
    memory.update(model, np.arange(0, 50_000, 5)[:, None], 1.0)
    basis = memory.basis(model.weights[0])
    assert isinstance(basis, tf.SparseTensor) and basis.shape == (50_000, 10_000)
    np.testing.assert_array_equal(basis.indices[:, 0], np.arange(0, 50_000, 5))


def test_only_trainable_layers_are_recorded_and_thawing_another_warns(rng):
    model, memory = mlp(), ProjectionMemory()
    model.layers[0].trainable = False
    memory.update(model, normal(rng, 3, 12), include="trainable")
    assert list(memory.ranks()) == [f"{model.layers[1].name}/kernel"]
    model.layers[0].trainable = True
    with pytest.warns(ProtectionWarning, match="did not record them"):
        train(model, compiled(model, memory=memory), normal(rng, 4, 12), steps=1)


@pytest.mark.parametrize("rule", ["gpm", "anchored"])
def test_matrices_with_one_input_share_one_statistic_also_in_a_file(rng, tmp_path, rule):
    def sizes(readers):
        inputs = keras.Input((200,))
        model = keras.Model(inputs, L.add([L.Dense(1)(inputs) for _ in range(readers)]))
        memory = ProjectionMemory(rule=rule)
        memory.update(model, normal(rng, 150, 200), 1.0, outputs="regression")
        memory.save(tmp_path / "m")
        assert ProjectionMemory.load(tmp_path / "m", model).nbytes == memory.nbytes
        return np.array([memory.nbytes, (tmp_path / "m").stat().st_size])

    assert np.all(sizes(3) < 1.1 * sizes(1))


def test_short_ram_takes_several_passes_to_the_same_memory_or_is_refused_at_once(rng, monkeypatch):
    model = keras.Sequential([keras.Input((64,)), *(L.Dense(64, "tanh") for _ in range(4))])
    x, reads = normal(rng, 200, 64), []

    class Data(keras.utils.PyDataset):
        num_batches = 2

        def __getitem__(self, index):
            reads.append(index)
            return x[index::2]

    def bases(data):
        memory = ProjectionMemory(keep_statistics=False)
        memory.update(model, data, 0.9)
        found = [projector(memory.basis(layer.kernel)) for layer in model.layers]
        memory.release(model)
        return found

    expected = bases(x)
    monkeypatch.setattr(budget, "free_bytes", lambda: 250_000)
    np.testing.assert_allclose(bases(Data()), expected, atol=1e-4)
    assert reads.count(1) == 2
    with pytest.raises(ValueError, match="can be read only once"):
        bases(iter([x]))
    monkeypatch.setattr(budget, "free_bytes", lambda: 10_000)
    with pytest.raises(ValueError, match=r'GB of RAM are free.*include="trainable"'):
        bases(Data())
    assert reads.count(1) == 2
