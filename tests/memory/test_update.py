"""`update_memory`: its maths, the models and data that it takes, and what it refuses."""

import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

import gpm_tf
from gpm_tf import GPMOptimizer, ProjectionMemory, ProtectionWarning
from gpm_tf.core.recording import record
from tests.helpers import (
    compiled,
    leak,
    low_rank,
    matrix,
    mlp,
    normal,
    paper_rule,
    projector,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore:The memory is saturated")


def afresh():
    return GPMOptimizer("sgd", ProjectionMemory())


def with_ones(rows):
    return np.hstack([rows, np.ones((len(rows), 1))])


def patches_by_loop(images, size, stride):
    starts = range(0, images.shape[1] - size + 1, stride)
    return np.array(
        [x[i : i + size, j : j + size].ravel() for x in images for i in starts for j in starts]
    )


def test_bases_follow_the_paper_over_three_tasks_and_training_stays_outside(rng):
    conv, dense = L.Conv2D(3, 3, strides=2, activation="relu"), L.Dense(4, use_bias=False)
    model = keras.Sequential([keras.Input((7, 7, 4)), conv, L.Flatten(), dense])
    optimizer = compiled(model)
    expected = {conv: np.zeros((37, 0)), dense: np.zeros((27, 0))}
    for task in range(3):
        x = normal(rng, 40, 7, 7, 4) * rng.uniform(size=4).astype("f4") ** 2
        before = {layer: matrix(layer) for layer in expected}
        model.fit(x, normal(rng, 40, 4), batch_size=8, epochs=2, verbose=0)
        for layer in expected if task else ():
            assert leak(optimizer.memory.basis(layer.kernel), matrix(layer) - before[layer]) < 1e-4
        report = optimizer.update_memory(model, x, threshold=[0.6, 0.7], batch_size=16)
        expected[conv] = paper_rule(expected[conv], with_ones(patches_by_loop(x, 3, 2)), 0.6)
        expected[dense] = paper_rule(expected[dense], np.reshape(conv(x), (40, -1)), 0.7)
        assert list(report.ranks.values()) == [basis.shape[1] for basis in expected.values()]
        for layer, basis in expected.items():
            ours = projector(optimizer.memory.basis(layer.kernel))
            np.testing.assert_allclose(ours, projector(basis), atol=1e-4)
    assert [variable.trainable for variable in optimizer.memory.variables] == [False, False]


class Subclassed(keras.Model):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    @tf.function
    def inner(self, x):
        return self.second(x)

    def call(self, x):
        return self.inner(self.first(x))


def test_every_way_to_write_a_model_gives_the_same_projector(rng):
    first, second = mlp().layers
    x, inputs = low_rank(rng, 30, 12, 3), keras.Input((12,))
    models = [
        keras.Sequential([keras.Input((12,)), first, second]),
        keras.Model(inputs, second(first(inputs))),
        keras.Model(inputs, keras.Sequential([keras.Sequential([first]), second])(inputs)),
        Subclassed(first, second),
    ]
    expected = projector(paper_rule(np.zeros((17, 0)), with_ones(np.array(first(x))), 0.95))
    for model in models:
        model.predict(x, verbose=0)  # A cached trace must not hide a layer.
        optimizer = afresh()
        optimizer.update_memory(model, x, 0.95)
        np.testing.assert_allclose(
            projector(optimizer.memory.basis(second.kernel)), expected, atol=1e-4
        )
    assert "call" not in vars(first)


def test_a_layer_called_twice_records_both_inputs(rng):
    layer, a, b = (
        L.Dense(2, use_bias=False),
        keras.Input((9,), name="a"),
        keras.Input((9,), name="b"),
    )
    x = {"a": low_rank(rng, 20, 9, 2), "b": low_rank(rng, 20, 9, 3)}
    for model, data in [
        (keras.Model({"a": a, "b": b}, layer(a) + layer(b)), x),
        (keras.Model([a, b], layer(a) + layer(b)), list(x.values())),
        (keras.Model([a, b], layer(a) + layer(b)), tuple(x.values())),
        (keras.Model([a, b], layer(a) + layer(b)), (list(x.values()), np.zeros(20))),
    ]:
        assert list(afresh().update_memory(model, data, 1.0).ranks.values()) == [5]


class Batches(keras.utils.PyDataset):
    def __init__(self, x):
        super().__init__()
        self.x = x

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.x[index::3], np.zeros(10)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.astype("f8"),
        lambda x: x.tolist(),
        tf.constant,
        lambda x: (x, np.zeros(30)),
        lambda x: tf.data.Dataset.from_tensor_slices(x).batch(7),
        lambda x: tf.data.Dataset.from_tensor_slices((x, np.zeros(30), np.ones(30))).batch(7),
        Batches,
        lambda x: (x[i : i + 10] for i in (0, 10, 20, 30)),
    ],
)
def test_every_form_of_data_gives_the_same_memory(rng, form):
    model, x, optimizer = mlp(), normal(rng, 30, 12), afresh()
    assert optimizer.update_memory(model, form(x), 0.8).examples == 30
    expected = projector(paper_rule(np.zeros((13, 0)), with_ones(x), 0.8))
    ours = projector(optimizer.memory.basis(model.layers[0].kernel))
    np.testing.assert_allclose(ours, expected, atol=1e-4)


def test_ram_does_not_grow_with_the_data(rng):
    model = keras.Sequential(
        [keras.Input((24, 24, 8)), L.Conv2D(4, 3), L.GlobalAveragePooling2D(), L.Dense(2)]
    )
    batch, peaks = normal(rng, 16, 24, 24, 8), []
    for count in (3, 3, 30):
        tracemalloc.start()
        afresh().update_memory(model, (batch for _ in range(count)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.1 * peaks[1]


def test_patches_are_sampled_only_past_50_000_rows_seeded_and_without_bias(rng):
    model = keras.Sequential([keras.Input((40, 40, 3)), L.Conv2D(2, 1)])
    x = normal(rng, 400, 40, 40, 3) * np.float32([1, 0.5, 0.1])
    x[:32] *= np.float32([0.1, 1, 20])  # Taken in full, these must not outweigh the rest.

    def span(data, threshold=0.8, **options):
        optimizer = afresh()
        optimizer.update_memory(model, data, threshold, batch_size=8, **options)
        return projector(optimizer.memory.basis(model.weights[0]))

    np.testing.assert_array_equal(span(x[:31]), span(x[:31], patches_per_image=None))
    np.testing.assert_array_equal(span(x), span(x, seed=0))
    assert not np.array_equal(span(x), span(x, seed=1))
    np.testing.assert_allclose(span(x), span(x, patches_per_image=None), atol=0.1)


def test_options_per_layer(rng):
    model, x = mlp(use_bias=False), normal(rng, 40, 12)
    first, second = model.layers

    def ranks(*args, **options):
        return list(afresh().update_memory(model, x, *args, **options).ranks.values())

    assert ranks({first: 0.01, second.name: 1.0}) == [1, 16]
    assert ranks(1.0, first_examples=[3, 9], batch_size=4) == [3, 9]
    assert ranks([1.0], exclude=first.name) == [16]
    with pytest.warns(ProtectionWarning, match="max_rank"):
        assert ranks(1.0, max_rank=[5, 0.5]) == [5, 8]


def poisoned(x):
    x = x.copy()
    x[-1, 0] = np.nan
    return x


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x: {"data": poisoned(x), "batch_size": 4}, "layer 'dense.*NaN"),
        (lambda x: {"data": np.full_like(x, np.inf)}, "layer 'dense.*infinity"),
        (lambda x: {"data": x[:0]}, "empty"),
        (lambda x: {"data": []}, "empty"),
        (lambda x: {"data": tf.data.Dataset.from_tensors(x).take(0)}, "empty"),
        (lambda x: {"data": tf.data.Dataset.from_tensors(x).repeat()}, "never ends"),
        (lambda x: {"data": x[:, :5]}, "shape"),
        (lambda x: {"data": "x.npy"}, "must be an array"),
        (lambda x: {"threshold": 0}, r"\(0, 1\]"),
        (lambda x: {"threshold": 97}, r"\(0, 1\]"),
        (lambda x: {"threshold": float("nan")}, r"\(0, 1\]"),
        (lambda x: {"threshold": "0.9"}, r"\(0, 1\]"),
        (lambda x: {"threshold": [0.9]}, "2 layers"),
        (lambda x: {"exclude": ["nothing"]}, "not in the model"),
        (lambda x: {"max_rank": 0}, "max_rank"),
        (lambda x: {"batch_size": 0}, "batch_size"),
        (lambda x: {"model": mlp()}, "not made for"),
        (lambda x: {"model": x}, "Keras model"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(rng, arguments, message):
    model, x = mlp(), normal(rng, 30, 12)
    optimizer = compiled(model)
    optimizer.update_memory(model, x[:2], 1.0)
    before = optimizer.memory.serialize()
    with pytest.raises((ValueError, TypeError), match=message):
        optimizer.update_memory(**{"model": model, "data": x, **arguments(x)})
    assert optimizer.memory.serialize() == before
    assert "call" not in vars(model.layers[0]) and not tf.config.functions_run_eagerly()


def test_a_failure_in_a_late_layer_leaves_early_layers_alone(rng):
    model = mlp()
    optimizer = compiled(model)
    model.layers[1].bias.assign([np.nan] * 3)
    with pytest.raises(ValueError, match="diverged"):
        optimizer.update_memory(model, normal(rng, 5, 12))
    assert optimizer.memory.ranks() == {} and optimizer.memory.tasks == 0


class Gain(keras.Layer):
    def build(self, shape):
        self.w = self.add_weight(shape=(shape[-1], 3))

    def call(self, x):
        return x @ self.w


class Standardised(L.Dense):
    def call(self, x):
        return x @ (self.kernel / keras.ops.norm(self.kernel)) + self.bias


class Tied(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder = L.Dense(4)

    def call(self, x):
        return self.encoder(x) @ keras.ops.transpose(self.encoder.kernel)


@pytest.mark.parametrize(
    ("make", "reason"),
    [(Gain, "no adapter for Gain"), (lambda: Standardised(3), "no adapter"), (Tied, "tied")],
)
@pytest.mark.parametrize("policy", ["freeze", "free", "error"])
def test_weights_that_cannot_be_projected(rng, make, reason, policy):
    model, x = keras.Sequential([keras.Input((12,)), make(), L.Dense(2)]), normal(rng, 2, 12)
    optimizer = GPMOptimizer("adamw", ProjectionMemory(unprojectable=policy))
    if policy == "error":
        with pytest.raises(ValueError, match=reason):
            optimizer.update_memory(model, x, 1.0)
        return
    if policy == "freeze":
        with pytest.warns(ProtectionWarning, match=reason):
            optimizer.update_memory(model, x, 1.0)
    else:
        optimizer.update_memory(model, x, 1.0)
    before = model(x)
    train(model, optimizer, normal(rng, 8, 12))
    assert np.allclose(model(x), before, atol=1e-5) == (policy == "freeze")
    line = optimizer.memory.summary().splitlines()[1]
    assert reason in line and ("frozen" if policy == "freeze" else "free") in line


def test_users_can_register_an_adapter(rng):
    class Own(Gain):
        pass

    class OwnAdapter(gpm_tf.Adapter):
        def sites(self, layer):
            return [gpm_tf.Site("w", layer.w)]

        def rows(self, layer, call):
            yield "w", call.inputs

    gpm_tf.register_adapter(Own, OwnAdapter())
    model, x, new = (
        keras.Sequential([keras.Input((12,)), Own()]),
        normal(rng, 2, 12),
        normal(rng, 8, 12),
    )
    optimizer = GPMOptimizer(keras.optimizers.Adam(0.05))
    optimizer.update_memory(model, x, 1.0)
    before = model(x), model(new)
    train(model, optimizer, new)
    np.testing.assert_allclose(model(x), before[0], atol=1e-5)
    assert not np.allclose(model(new), before[1], atol=1e-2)


class Counting(L.Layer):
    """Notes the size of each batch that it is run on."""

    def __init__(self):
        super().__init__()
        self.note = (sizes := []).append
        self.sizes = lambda: sizes

    def call(self, x):
        self.note(x.shape[0] or 0)
        return x


def counted(layer, x, *arguments, **options):
    """Returns the sizes of the batches that a recording runs, and the layer's basis."""
    model = keras.Sequential([keras.Input(x.shape[1:]), counter := Counting(), layer])
    report = (memory := ProjectionMemory()).update(model, x, *arguments, **options)
    assert report.examples == len(x)
    return [size for size in counter.sizes() if size], memory.basis(layer.weights[0]).numpy()


def test_plentiful_data_is_sampled_from_its_start_to_its_end(rng, monkeypatch):
    monkeypatch.setattr(record, "ENOUGH_EXAMPLES", 1000)
    x = np.zeros((8000, 6), "f4")  # Sorted: only the last eighth uses the third and fourth input.
    x[:7000, :2], x[7000:, 2:4] = normal(rng, 7000, 2), normal(rng, 1000, 2)
    sizes, basis = counted(L.Dense(2, use_bias=False), x)
    assert 900 < sum(sizes) < 1100
    np.testing.assert_allclose(basis @ basis.T, np.diag([1, 1, 1, 1, 0, 0]), atol=1e-5)
    x[1000:] = x[0]  # Copies do not crowd the other examples out.
    assert sum(counted(L.Dense(2), x)[0]) == 1000


def test_every_example_is_recorded_for_ids_or_on_request(rng, monkeypatch):
    monkeypatch.setattr(record, "ENOUGH_EXAMPLES", 100)
    for options in {"threshold": 0.9}, {"steps": 99}:
        assert sum(counted(L.Dense(2), normal(rng, 2000, 3), **options)[0]) == 2000
    ids = np.indices((20, 20, 10), "f4").reshape(3, -1).T
    # The layers before a lookup see each example twice: for its ids, and when it is recorded.
    assert sum(counted(L.Embedding(20, 2), ids)[0]) == 2 * len(ids)
