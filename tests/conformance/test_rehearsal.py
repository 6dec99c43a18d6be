"""The anchored rule rehearses, on inputs that it picks by itself, at the scale of any loss."""

import copy
import warnings
from typing import ClassVar

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import gpm_tf
from gpm_tf import AnchoredRule, GPMOptimizer, ProtectionWarning
from gpm_tf.core.anchored import objective, writing
from gpm_tf.core.anchored.scale import LossScale
from gpm_tf.core.backend import backend
from gpm_tf.core.optimizer import anchored_matrix
from gpm_tf.core.outputs import describe
from tests.helpers import BACKEND, normal, outputs, train

pytestmark = pytest.mark.filterwarnings(
    "error::gpm_tf.ProtectionWarning",
    "ignore:Skipping variable loading",
    "ignore:Gradients do not",
)
LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def anchored(model, loss="mse", inner=None, **options):
    inner = inner or keras.optimizers.Adam(0.03)
    model.compile(GPMOptimizer(inner, rule="anchored"), loss, **options)
    return model.optimizer


def term_after(model, change, x):
    """Returns the term as it is once `change` has been added to the first weight that trains."""
    optimizer, weight = model.optimizer, model.trainable_variables[0]
    assert float(ops.convert_to_numpy(optimizer.rehearsal_loss(model, x))) < 1e-5
    weight.assign(ops.convert_to_numpy(weight) + change)
    return float(ops.convert_to_numpy(optimizer.rehearsal_loss(model, x)))


def test_fit_learns_new_classes_in_a_wider_softmax_from_where_the_frozen_layers_end(rng):
    y = np.arange(400) % 4
    x, old = normal(rng, 400, 4) + 5 * np.eye(4, dtype="f4")[y], y < 2
    inner = keras.Sequential([L.Dense(6, trainable=False), L.Dense(16, "relu", name="hidden")])
    model = keras.Sequential([keras.Input((4,)), inner, L.Dense(2, name="head")])
    anchored(model, LOGITS)
    model.fit(x[old], y[old], batch_size=50, epochs=5, verbose=0)
    report = model.optimizer.update_memory(model, x[old])
    assert "drawn" in report.rehearsal and "hidden' on" in str(report)
    model = copy.deepcopy(gpm_tf.widen(model, "head", 4))
    anchored(model, LOGITS, loss_weights=1000.0, jit_compile=BACKEND != "torch")
    model.fit(x[~old], y[~old], batch_size=50, epochs=15, verbose=0)
    assert np.mean(outputs(model, x).argmax(axis=1) == y) > 0.95
    own = float(LOGITS(y[~old], outputs(model, x[~old])))
    assert model.train_on_batch(x[~old], y[~old]) == pytest.approx(1000 * own, rel=1e-3)


def test_the_term_is_the_squared_change_on_inputs_like_the_old_ones(rng):
    model, change = keras.Sequential([keras.Input((3,)), L.Dense(2)]), normal(rng, 3, 2)
    x = normal(rng, 2000, 3) * [3, 1, 0.1] + 2
    anchored(model).update_memory(model, x)
    assert term_after(model, change, x) == pytest.approx(np.mean((x @ change) ** 2), rel=0.05)


class OwnSGD(keras.optimizers.SGD):
    pass


def two_sgds(rate):
    if not hasattr(keras.optimizers, "MultiOptimizer"):
        pytest.skip("not in this version of Keras")
    kernels, biases = keras.optimizers.SGD(rate), keras.optimizers.SGD(rate)
    return keras.optimizers.MultiOptimizer(lambda one: kernels if one.name == "kernel" else biases)


@pytest.mark.parametrize("sgd", [keras.optimizers.SGD, OwnSGD, two_sgds])
def test_a_high_strength_is_stable_under_sgd(rng, sgd):
    model = keras.Sequential([keras.Input((2,)), L.Dense(8, "tanh"), L.Dense(1)])
    model.compile(GPMOptimizer(sgd(0.1), rule=AnchoredRule(100)), "mse")
    model.optimizer.update_memory(model, x := normal(rng, 200, 2))
    before = outputs(model, x)
    model.fit(x, -before, batch_size=50, epochs=20, verbose=0)
    assert 0.005 < np.linalg.norm(outputs(model, x) - before) / np.linalg.norm(before) < 0.04


@keras.saving.register_keras_serializable("rehearsal_tests")
class Counting(L.Identity):
    """Notes the size of each batch that it is traced with, or under PyTorch called with."""

    sizes: ClassVar[list] = []

    def call(self, x):
        Counting.sizes.append(x.shape[0])
        return x


def test_later_tasks_reuse_the_step_and_each_counts_as_much_as_the_new_one(rng, monkeypatch):
    """The tasks have the same inputs, so the best is the mean of the label and the old answers."""
    x, traces, answers = normal(rng, 256, 2), [], []
    model = keras.Sequential([keras.Input((2,)), Counting(), L.Dense(1)])
    anchored(model, inner=keras.optimizers.Adam(0.05), jit_compile=BACKEND != "torch")
    for label in 0, 2, 4, 6:
        monkeypatch.setattr(Counting, "sizes", [])
        model.fit(x, np.full((256, 1), label), batch_size=64, epochs=25, verbose=0)
        traces.append(Counting.sizes.count(64))
        answers.append(np.mean([*answers, label]))
        assert outputs(model, x).mean() == pytest.approx(answers[-1], abs=0.1)
        model.optimizer.update_memory(model, x)
    assert traces[1] > 0 and traces[2:] == [100 if BACKEND == "torch" else 0] * 2


@pytest.mark.parametrize("rule", ["gpm", "sgp"])
def test_a_narrow_basis_grows_within_the_same_step_which_projects_as_a_new_one_would(rng, rule):
    model, traces = keras.Sequential([keras.Input((12,)), Counting(), L.Dense(3)]), []
    optimizer = GPMOptimizer(keras.optimizers.SGD(0.1, weight_decay=1e-9), rule=rule)
    model.compile(optimizer, "mse", jit_compile=BACKEND != "torch")
    for _ in range(4):
        twin, x, y = copy.deepcopy(model), normal(rng, 64, 12), normal(rng, 64, 3)
        twin.fit(x, y, shuffle=False, verbose=0)
        Counting.sizes.clear()
        model.fit(x, y, shuffle=False, verbose=0)
        traces.append(Counting.sizes.count(32))
        np.testing.assert_allclose(model.layers[1].kernel, twin.layers[1].kernel, atol=1e-6)
        optimizer.update_memory(model, normal(rng, 2, 12), 1.0)
    assert traces[1] > 0 and traces[2:] == [2 if BACKEND == "torch" else 0] * 2


def test_a_recurrent_model_is_checked_alike_whether_or_not_it_can_be_compiled(rng):
    class Eager(L.Identity):
        def call(self, x):
            return x * len(backend.to_numpy(x)) / len(x)

    x, found = normal(rng, 64, 3, 2), []
    for first in L.Identity, Eager:
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((3, 2)), L.SimpleRNN(4), first(), L.Dense(1)])
        (memory := gpm_tf.ProjectionMemory(rule="anchored")).update(model, x, outputs="regression")
        model.layers[-1].bias.assign([0.5])
        found.append(memory.check(model)["1"])
    assert found == pytest.approx([0.5, 0.5], abs=1e-5)


def own_loss(y, logits):
    return 1000 * keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True)


@pytest.mark.parametrize(
    ("kind", "loss", "weight", "scale"),
    [
        ("logits", LOGITS, None, 1),
        ("logits", own_loss, None, 1000),
        ("logits", LOGITS, 0.01, 0.01),
        ("probabilities", keras.losses.CategoricalCrossentropy(label_smoothing=0.2), None, 1),
        ("sigmoid", keras.losses.BinaryCrossentropy(reduction="sum"), None, 8),
        ("regression", "mse", None, 1),
        ("regression", lambda y, found: 3 * ops.sum((y - found) ** 2, axis=1), None, 9),
    ],
)
def test_the_scale_of_a_loss_is_measured(rng, kind, loss, weight, scale):
    y = np.arange(8) % 3 if kind == "logits" else np.eye(3, dtype="f4")[np.arange(8) % 3]
    found = rng.uniform(0.1, 0.9, (8, 3)).astype("f4")
    scales = measured(loss, kind, y, found, weight and ops.full((8,), weight))
    assert float(scales.overall) == pytest.approx(scale, rel=0.01)


def measured(loss, kind, y, found, weights=None):
    model = keras.Sequential([keras.Input((2,)), L.Dense(found.shape[1])])
    model.compile("sgd", loss)
    batch = ops.convert_to_tensor(y), ops.convert_to_tensor(found), weights
    described = describe(model, batch[1], kind)
    return LossScale(model.weights[0]).measure(model, described, batch)


def test_each_column_has_the_curvature_of_the_loss_where_the_model_is(rng):
    """A Gaussian likelihood's second derivative is 1 / s² for its mean, at a deviation s."""

    def likelihood(y, found):
        mean, deviation = found[:, :1], found[:, 1:]
        return ops.log(deviation) + ops.square((y - mean) / deviation) / 2

    found = np.c_[normal(rng, 4000), rng.uniform(0.099, 0.101, 4000)].astype("f4")
    scales = measured(likelihood, "regression", found[:, :1] + 0.1 * normal(rng, 4000, 1), found)
    columns = ops.convert_to_numpy(scales.overall * scales.columns[0])
    assert columns[0] == pytest.approx(100, rel=0.05)


def test_an_absolute_error_is_as_curved_as_its_labels_are_dense(rng):
    """Its mean second derivative is twice the density of the errors at 0."""
    found = normal(rng, 20_000, 1) / 10
    scales = measured("mae", "regression", found + normal(rng, 20_000, 1) / 2, found)
    assert float(scales.overall) == pytest.approx(2 / np.sqrt(2 * np.pi), rel=0.2)


def test_a_loop_that_does_not_rehearse_is_told_once_also_after_a_fit(rng):
    model = keras.Sequential([keras.Input((3,)), L.Dense(2)])
    anchored(model).update_memory(model, x := normal(rng, 50, 3))
    model.train_on_batch(x, x[:, :2])
    with pytest.warns(ProtectionWarning, match="rehearsal_loss") as told:
        train(model, model.optimizer, x, steps=2)
    assert len([one for one in told if one.category is ProtectionWarning]) == 1


@pytest.mark.parametrize("apart", [True, False], ids=["another model", "no loss"])
def test_a_head_that_the_new_task_does_not_train_keeps_its_answers(rng, apart):
    """Too few examples are recorded for moments, so only the new inputs can hold it."""
    features = L.Dense(8, "tanh")(inputs := keras.Input((3,)))
    first, second = L.Dense(2)(features), L.Dense(2)(features)
    old, x = keras.Model(inputs, first), normal(rng, 200, 3)
    with pytest.warns(ProtectionWarning, match="under 40 distinct examples"):
        report = anchored(old).update_memory(old, 0.01 * x[:2])
    assert "No inputs" in report.rehearsal
    new = keras.Model(inputs, second if apart else [first, second])
    anchored(new, "mse" if apart else [None, "mse"])
    before, y = outputs(old, x), x[:, :2]
    new.fit(x, y if apart else [y, y], batch_size=50, epochs=15, verbose=0)
    assert np.abs(outputs(old, x) - before).mean() < 0.35 * np.abs(before).mean()
    assert np.abs(outputs(keras.Model(inputs, second), x) - y).mean() < 0.3


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.table, self.out = L.Embedding(50, 2), L.Dense(1)

    def call(self, inputs):
        return self.out(ops.concatenate([self.table(inputs["shop"]), inputs["sizes"]], axis=1))


def test_several_inputs_are_drawn_and_only_the_categories_that_came(rng):
    x = {"shop": rng.choice([7, 30], 100).astype("i4"), "sizes": normal(rng, 100, 2)}
    (model := Subclassed())(x)
    anchored(model).update_memory(model, x)
    unseen = np.ones((50, 2), "f4") * ~np.isin(np.arange(50), [7, 30])[:, None]
    assert term_after(model, unseen, x) == 0 < term_after(model, 1 - unseen, x)


class OwnLoss(keras.Sequential):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return ops.mean((y - y_pred) ** 2)


def test_a_model_with_a_loss_of_its_own_rehearses_too(rng):
    model, x = OwnLoss([keras.Input((2,)), L.Dense(1)]), normal(rng, 200, 2)
    anchored(model, None, keras.optimizers.SGD(0.1)).update_memory(model, x, outputs="regression")
    before = outputs(model, x)
    model.fit(x, -before, batch_size=50, epochs=10, verbose=0)
    assert np.abs(outputs(model, x)).mean() < 0.15 * np.abs(before).mean()  # Halfway.


def test_kept_inputs_are_stored_only_when_asked_for(rng):
    model, x = keras.Sequential([keras.Input((3,)), L.Dense(2)]), normal(rng, 60, 3)
    memory = anchored(model).memory
    for keep in None, 10:
        memory.update(model, x, keep=keep)
        assert sum(row.tobytes() in memory.to_bytes() for row in x) == (keep or 0)
    assert "10 kept inputs" in copy.deepcopy(model).optimizer.memory.summary()
    with pytest.raises(ValueError, match='rule="anchored"'):
        gpm_tf.ProjectionMemory().update(model, x, keep=10)
    with pytest.raises(ValueError, match="Only a language model"):
        memory.update(model, None)


def test_a_language_model_writes_its_own_text():
    """The model counts upwards."""
    model = keras.Sequential([keras.Input((4,), dtype="int32"), L.Embedding(6, 6), L.Dense(6)])
    model.set_weights([np.eye(6), 50 * np.roll(np.eye(6), 1, axis=1), np.zeros(6)])
    assert "own samples" in anchored(model, LOGITS).update_memory(model).rehearsal
    (texts,) = model.optimizer.memory.live.tasks[0].stand_ins
    assert (np.diff(texts.arrays[0]) % 6 == 1).all()
    assert term_after(model, np.roll(2 * np.eye(6), 1, axis=0), np.zeros((8, 4), "i4")) > 10


@pytest.mark.parametrize(("batch", "rehearsed"), [((2, 64), 32), ((2, 400), 64), ((1, 8), 16)])
def test_a_costly_language_model_rehearses_a_quarter_of_the_tokens(monkeypatch, batch, rehearsed):
    monkeypatch.setattr(objective, "TUNING", objective.Tuning(costly=0))
    shapes = []

    class Spy(L.Identity):
        def call(self, x):
            shapes.append(tuple(x.shape[:2]))
            return x

    layers = L.Embedding(6, 6), Spy(), L.Dense(6)
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *layers])
    monkeypatch.setattr(writing, "_write_with_graph", lambda *_: np.ones((8, 64), "i4"))
    anchored(model, LOGITS).update_memory(model)
    model.optimizer.rehearsal_loss(model, np.ones(batch, "i4"))
    assert shapes[-2:] == [(1, rehearsed)] * 2


def test_lora_factors_are_pulled_together_as_they_are_alone(monkeypatch, rng):
    x, found = normal(rng, 2, 16, 3, 4), []
    for entries, sizes in (2**23, {1, 2}), (1, {1}):
        monkeypatch.setattr(anchored_matrix, "STACK_ENTRIES", entries)
        keras.utils.set_random_seed(0)
        layers = [L.EinsumDense("abc,cde->abde", (3, 2, 2), bias_axes="de") for _ in range(2)]
        hidden = [one for layer in layers for one in (layer, L.Reshape((3, 4)))]
        model = keras.Sequential([keras.Input((3, 4)), *hidden, L.Dense(4)])
        for layer in [*layers, model.layers[-1]]:
            layer.enable_lora(2)
        optimizer = GPMOptimizer(keras.optimizers.Adam(0.1), rule=gpm_tf.AnchoredRule(3, 1, False))
        model.compile(optimizer, "mse", run_eagerly=True)
        optimizer.update_memory(model, x[0])
        model.fit(x[1], x[0], batch_size=4, shuffle=False, verbose=0)
        pull = optimizer.guard.plan(model.trainable_variables).pull
        assert set(map(len, pull._stacks)) == sizes
        found.append(keras.ops.convert_to_numpy(model(x[1])))
    np.testing.assert_allclose(*found, atol=1e-4)


def test_gpm_counts_its_default_threshold_about_the_mean(rng):
    x, ranks = normal(rng, 500, 10) * np.repeat([1, 0], [4, 6]) + 30, []
    for threshold in None, 0.97:
        model = keras.Sequential([keras.Input((10,)), L.Dense(2, use_bias=False)])
        ranks += gpm_tf.ProjectionMemory().update(model, x, threshold).ranks.values()
    assert ranks == [5, 1]


def test_gpm_says_when_it_blocks_a_task(rng):
    first, other = normal(rng, 2, 64, 3) @ np.eye(6, dtype="f4").reshape(2, 3, 6)
    model = keras.Sequential([keras.Input((6,)), L.Dense(2)])
    model.compile(GPMOptimizer("sgd"), "mse", run_eagerly=True)
    model.optimizer.update_memory(model, first)
    model.fit(other, other[:, 4:], verbose=0)
    with pytest.warns(ProtectionWarning, match='blocks most.*rule="anchored"'):
        model.fit(first, other[:, 4:], verbose=0)


def test_frozen_statistics_do_not_let_sgd_diverge(rng):
    hidden = [one for _ in range(2) for one in (L.Dense(16), L.BatchNormalization(momentum=0.5))]
    model, x = keras.Sequential([keras.Input((8,)), *hidden, L.Dense(1)]), normal(rng, 64, 8)
    model.compile(GPMOptimizer(keras.optimizers.SGD(0.05, momentum=0.9)), "mse")
    for _ in range(8):
        model(0.1 * x, training=True)
    with warnings.catch_warnings(action="ignore"):
        model.optimizer.update_memory(model, 0.1 * x[:2], 1.0)
    losses = model.fit(3 * x + 1, x[:, :1], batch_size=16, epochs=10, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
