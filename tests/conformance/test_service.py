"""Keeping a model in service: checking it, forgetting a task, fading, and merging."""

import copy
import warnings

import keras
import numpy as np
import pytest
from keras import layers as L

import gpm_tf
from gpm_tf import AnchoredRule, GPMOptimizer, ProjectionMemory, ProtectionWarning
from tests.helpers import BACKEND, normal, outputs

pytestmark = pytest.mark.filterwarnings("error::gpm_tf.ProtectionWarning")
LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def network(out=1):
    return keras.Sequential([keras.Input((2,)), L.Dense(8, "tanh"), L.Dense(out, name="head")])


def anchored(model, loss="mse", **settings):
    model.compile(GPMOptimizer(keras.optimizers.Adam(0.05), rule=AnchoredRule(**settings)), loss)
    return model.optimizer.memory


def fit(model, x, y, epochs=15, **options):
    return model.fit(x, y, batch_size=64, epochs=epochs, verbose=0, **options).history


def shaken(model, rng, size=0.2):
    """A copy without the memory, with other weights."""
    other = keras.models.clone_model(model)
    other.set_weights([w + size * normal(rng, *w.shape) for w in model.get_weights()])
    return other


def by_class(then, now, classes=(False, True)):
    return np.mean([np.mean(now[then == c] != c) for c in np.intersect1d(classes, then)])


@pytest.mark.filterwarnings("ignore:The model gives class")
@pytest.mark.parametrize(
    ("kind", "true_change"),
    [
        ("regression", lambda a, b, _: np.sqrt(np.mean((a - b) ** 2))),
        ("logits", lambda a, b, classes: by_class(a.argmax(1), b.argmax(1), classes)),
        ("sigmoid_logits", lambda a, b, _: np.mean([*map(by_class, a.T > 0, b.T > 0)])),
    ],
)
def test_the_check_tells_each_tasks_change_since_its_own_update(rng, kind, true_change, tmp_path):
    model, memory, recorded = network(3), ProjectionMemory(rule="anchored"), {}
    for name, scale in ("may", [1, 1]), ("june", [3, 0.3]):
        x = (normal(rng, 1024, 2) * scale).astype("f4")
        memory.update(model, x, outputs=kind, name=name, batch_size=512)
        recorded[name] = x, outputs(model, x)
        assert memory.check(model)[name] == 0
        for weight in model.weights:
            weight.assign(np.array(weight) + 0.2 * normal(rng, *weight.shape))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert anchored(loaded).check(loaded) == memory.check(model)
    for one in model, shaken(model, rng):
        check = memory.check(one)
        assert list(check) == ["may", "june"] and not check.doubts and "june" in str(check)
        for name, (x, then) in recorded.items():
            judged = list(check.by_class[name])  # A stray answer is no class of the task.
            assert kind != "logits" or np.isin(then.argmax(1), judged).mean() > 0.9
            truth = true_change(then, outputs(one, x), judged)
            assert check[name] == pytest.approx(truth, rel=0.25, abs=0.01)  # Ten rows of 1,024.


def test_the_check_takes_a_quantized_or_wider_model_and_says_what_it_cannot_see(rng):
    model, x = network(2), normal(rng, 64, 2)
    model.layers[0].trainable = False
    (memory := anchored(model)).update(model, x)
    quantized = copy.deepcopy(model)
    quantized.layers[1].quantize("int8")
    assert 0 < memory.check(quantized)["1"] < 0.02 and not memory.check(quantized).doubts
    assert "layers before 'head' have changed" in memory.check(shaken(model, rng)).doubts["1"]
    with pytest.raises(ValueError, match="takes other inputs"):
        memory.check(keras.Sequential([keras.Input((2,)), L.Dense(5), L.Dense(2)]))
    assert memory.check(gpm_tf.widen(model, "head", 3))["1"] == pytest.approx(0, abs=1e-6)


def test_a_task_without_stand_ins_is_not_checked_and_fails_a_gate(rng):
    model = network()
    memory = anchored(model)
    with pytest.warns(gpm_tf.ProtectionWarning, match="No inputs of this task"):
        memory.update(model, normal(rng, 10, 2))
    with pytest.raises(ValueError, match="40 examples"):
        memory.check(model)
    memory.update(model, normal(rng, 64, 2))
    check = memory.check(model)
    assert not check["1"] < 1 and check["2"] == 0 and list(check.doubts) == ["1"]
    assert [axes.get_title() for axes in memory.plot().axes][-1] == "Check"


def test_each_task_is_checked_on_its_own_head(rng):
    body, x = keras.Sequential([keras.Input((2,)), L.Dense(4, "tanh")]), normal(rng, 64, 2)
    first, second = (keras.Sequential([body, L.Dense(1)]) for _ in range(2))
    memory = ProjectionMemory(rule="anchored")
    for model in first, second:
        memory.update(model, x, outputs="regression")
    first.layers[-1].bias.assign([0.5])
    assert dict(memory.check(second)) == {"1": pytest.approx(0.5), "2": 0}


def test_fit_logs_forgetting_for_other_callbacks(rng):
    model, x = network(), normal(rng, 128, 2)
    memory, seen = anchored(model, strength=0.001), []
    assert "forgetting" not in fit(model, x, x[:, :1], 1, callbacks=[gpm_tf.UpdateMemory(x)])
    reader = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: seen.append(dict(logs)))
    stop = keras.callbacks.EarlyStopping("forgetting", mode="min", restore_best_weights=True)
    history = fit(model, x + 1, x[:, 1:] + 9, callbacks=[reader, stop])
    assert history["forgetting"] == [logs["forgetting"] for logs in seen] and len(seen) == 2
    assert memory.check(model)["1"] == pytest.approx(history["forgetting"][0]) and seen[0]["loss"]


def test_a_forgotten_task_is_free_and_the_others_stay_protected(rng):
    model, good, bad = network(), normal(rng, 256, 2) - 4, normal(rng, 256, 2) * [1, 41] + [4, 0]
    memory = anchored(model)
    fit(model, good, np.ones(256), callbacks=[gpm_tf.UpdateMemory(good, name="good")])
    size, (matrix,) = (
        memory.nbytes,
        memory.live.layers[id(model.layers[0])].memory.matrices.values(),
    )
    memory.update(model, bad, name="bad")
    with pytest.raises(ValueError, match=r"no task 'bda'. It has: good, bad"):
        memory.forget("bda")
    memory.forget("bad")
    (after,) = memory.live.layers[id(model.layers[0])].memory.matrices.values()
    assert memory.names == ["good"] and memory.nbytes == size
    assert after.trace == pytest.approx(matrix.trace, rel=0.01)
    model.optimizer.learning_rate = 0.02
    fit(model, new := normal(rng, 256, 2) + 4, np.full(256, -2.0), 25)
    assert np.abs(outputs(model, new) + 2).mean() < 0.1 and memory.check(model)["good"] < 0.1
    memory.forget("good")
    fit(model, good, np.full(256, -2.0))
    assert memory.tasks == 0 and np.abs(outputs(model, good) + 2).mean() < 0.1


def test_under_projection_each_refuses_and_names_the_anchored_rule(rng):
    model, memory = network(), ProjectionMemory()
    for _ in range(2):
        memory.update(model, np.ones((8, 2)), threshold=0.9)
    for call in lambda: memory.check(model), lambda: memory.forget("1"):
        with pytest.raises(ValueError, match='rule="anchored"'):
            call()
    with pytest.raises(ValueError, match=r'model 1: .* rule="anchored"'):
        gpm_tf.merge([model, model])
    assert memory.names == ["1", "2"]


def test_old_answers_outweigh_new_ones_and_a_half_life_follows_the_change(rng):
    model, x, far = network(), normal(rng, 256, 2), normal(rng, 256, 2) + 8
    memory = anchored(model)
    fit(model, far, np.ones(256), 5, callbacks=[gpm_tf.UpdateMemory(far, name="far")])
    for week in "abc":
        fit(model, x, x[:, :1] / 2, callbacks=[gpm_tf.UpdateMemory(x, name=week)])
    fit(model, x, x[:, :1] / 2 + 1)
    assert np.mean(outputs(model, x) - x[:, :1] / 2) == pytest.approx(1 / 4, abs=0.06)
    memory.rule = AnchoredRule(half_life=1)
    loaded = copy.deepcopy(model)
    assert loaded.optimizer.memory.rule.half_life == 1
    fit(loaded, x, x[:, :1] / 2 + 1)  # The old weeks weigh 1/2 + 1/4 + 1/8.
    assert np.mean(outputs(loaded, x) - x[:, :1] / 2) == pytest.approx(8 / 15, abs=0.06)


@pytest.mark.parametrize("value", [0, -1, "6", True, float("nan")])
def test_a_wrong_half_life_is_refused(value):
    with pytest.raises(ValueError, match="`half_life` must be"):
        AnchoredRule(half_life=value)


def site(rng, start, centre, label, **options):
    model = copy.deepcopy(start) if isinstance(start, keras.Model) else start()
    x = normal(rng, 128, 2) / 2 + np.array(centre, "f4")
    anchored(model, **options)
    y = label(x) if callable(label) else label
    fit(model, x, y, callbacks=[gpm_tf.UpdateMemory(x)])
    return model, x


def test_a_merged_model_does_what_each_did_and_learns_on(rng):
    def start():
        layers = L.Dense(16), L.BatchNormalization(momentum=0.5), L.ReLU(), L.Dense(1, name="head")
        return keras.Sequential([keras.Input((2,)), *layers])

    a, x_a = site(rng, start, [-2, 0], lambda x: x[:, 1:])
    b, x_b = site(rng, start, [2, 0], lambda x: -x[:, 1:])
    before = [(model.get_weights(), model.optimizer.memory.to_bytes()) for model in (a, b)]
    merged = gpm_tf.merge([a, b], steps=600, verbose=False)
    for model, x, (weights, blob) in zip((a, b), (x_a, x_b), before, strict=True):
        assert np.abs(outputs(merged, x) - outputs(model, x)).mean() < 0.1
        assert all(map(np.array_equal, weights, model.get_weights()))
        assert len(blob) == len(model.optimizer.memory.to_bytes())
        assert model.optimizer.memory.check(model)["1"] == 0
    merged, x = copy.deepcopy(merged), normal(rng, 128, 2) / 2 + np.array([0, 5], "f4")
    fit(merged, x, np.full(128, 3.0), 80)
    check = merged.optimizer.memory.check(merged)
    assert list(check) == ["1 (model 1)", "1 (model 2)"] and max(check.values()) < 0.25
    assert np.abs(outputs(merged, x) - 3).mean() < 0.25


def test_the_start_is_the_least_squares_fit_and_folds_lora(rng):
    models, inputs = [], [normal(rng, 512, 3) * [3, 1, 0.3], normal(rng, 512, 3) * [0.3, 1, 3]]
    for x in inputs:
        model = keras.Sequential([keras.Input((3,)), L.Dense(2, use_bias=False, lora_rank=2)])
        model.layers[0].lora_kernel_b.assign(normal(rng, 2, 2))
        memory = ProjectionMemory(rule="anchored")
        memory.update(model, x, 1.0, outputs="regression", batch_size=512)
        models.append(model)
    merged = gpm_tf.merge(models, steps=0)
    kernels = [outputs(model, np.eye(3, dtype="f4")) for model in models]
    moments = [x.T @ x / np.sum(x**2) + 0.01 / 3 * np.eye(3) * 1 for x in inputs]
    mean = np.mean(kernels, axis=0)
    plain = [x.T @ x / np.sum(x**2) for x in inputs]
    wanted = mean + np.linalg.solve(sum(moments), sum(map(np.matmul, plain, kernels - mean)))
    np.testing.assert_allclose(outputs(merged, np.eye(3, dtype="f4")), wanted, atol=1e-4)
    assert not np.any(np.array(merged.layers[0].lora_kernel_b))


def test_heads_with_different_names_stay_separate(rng):
    def start(name, units):
        return lambda: keras.Sequential(
            [keras.Input((2,)), L.Dense(16, "tanh"), L.Dense(units, name=name), L.Softmax()]
        )

    loss = "sparse_categorical_crossentropy"
    a, x_a = site(rng, start("left", 2), [0, 0], lambda x: x[:, 0] > 0, loss=loss)
    b, x_b = site(rng, start("right", 3), [0, 0], lambda x: 2 * (x[:, 1] > 0), loss=loss)
    merged = copy.deepcopy(gpm_tf.merge([a, b], steps=200, verbose=False))
    for name, model, x in ("left", a, x_a), ("right", b, x_b):
        found = keras.ops.convert_to_numpy(merged(x)[name])
        assert np.mean(found.argmax(1) == outputs(model, x).argmax(1)) > 0.95
    assert max(anchored(merged, loss).check(merged).values()) < 0.05


@pytest.mark.skipif(BACKEND != "tensorflow", reason="no backend touches this")
def test_a_head_that_a_site_never_trained_is_not_taught_by_it(rng):
    x = keras.Input((2,))
    hidden = L.Dense(16, "tanh")(x)
    start = keras.Model(x, {name: L.Dense(1, name=name)(hidden) for name in "ab"})
    sites = []
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of idle gradients.
        for name, sign in ("a", 1), ("b", -1):
            label = lambda x, name=name, sign=sign: {name: sign * x[:, :1]}  # noqa: E731
            sites.append(site(rng, start, [0, 0], label, loss={name: "mse"}))
    found = gpm_tf.merge([model for model, _ in sites], steps=200, verbose=False)(x := sites[0][1])
    assert np.abs(found["a"] - x[:, :1]).mean() < 0.1 > np.abs(found["b"] + x[:, :1]).mean()


def test_models_that_do_not_fit_are_refused_with_the_reason(rng):
    def recorded(model, frozen=False):
        model.layers[0].trainable = not frozen
        anchored(model).update(model, normal(rng, 64, 2))
        return model

    one = recorded(network())
    for models, reason in (
        ([one], "two or more"),
        ([one, "model.keras"], "model 2: it is no built Keras model"),
        ([one, network()], "model 2: each task needs stand-ins"),
        ([one, recorded(network(2))], r"model 2: it has 'head' \(Dense with bias \(2,\)"),
        ([recorded(network(), True), recorded(network(), True)], "frozen first layers"),
    ):
        with pytest.raises(ValueError, match=reason):
            gpm_tf.merge(models)
    (other := recorded(network())).layers[1].bias.assign([1.0])
    with pytest.warns(ProtectionWarning, match="model 2 have changed since its last update"):
        gpm_tf.merge([one, other], steps=0)
    other.layers[1].activation = keras.activations.sigmoid
    other.optimizer.update_memory(other, normal(rng, 64, 2))
    with pytest.raises(ValueError, match="'head' has another activation"):
        gpm_tf.merge([one, other])


@pytest.mark.skipif(BACKEND != "tensorflow", reason="its step is TensorFlow's")
def test_a_trainer_around_the_recorded_model_logs_that_models_forgetting(rng):
    import tensorflow as tf

    class Trainer(keras.Model):
        """It cannot be called."""

        def train_step(self, x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self.inner(x)) + self.optimizer.rehearsal_loss(self.inner, x)
            self.optimizer.apply(tape.gradient(loss, self.inner.weights), self.inner.weights)
            return {"own": loss}

    trainer, x = Trainer(), normal(rng, 64, 2)
    trainer.inner = network()
    (memory := anchored(trainer.inner)).update(trainer.inner, x)
    trainer.compile(GPMOptimizer("adam"))
    (forgetting,) = trainer.fit(x, verbose=0).history["forgetting"]
    assert 0 < forgetting == memory.check(trainer.inner)["1"]
