"""A classifier whose inputs are not Gaussian is rehearsed at its head."""

import copy

import keras
import numpy as np
import pytest
from keras import layers as L

import gpm_tf
from gpm_tf import AnchoredRule, GPMOptimizer, ProtectionWarning
from gpm_tf.core.anchored.at_head import choosing
from tests.helpers import normal, outputs, spikes

pytestmark = pytest.mark.filterwarnings("error::gpm_tf.ProtectionWarning")
SPARSE = "sparse_categorical_crossentropy"


def backbone():
    layers = L.Conv1D(24, 1, activation="relu"), L.GlobalAveragePooling1D()
    return keras.Sequential([keras.Input((64, 4)), *layers])


def classifier(*tail, loss=SPARSE, rule="anchored", **adam):
    tail = tail or [L.Dense(4, "softmax", name="head")]
    model = keras.Sequential([keras.Input((64, 4)), backbone(), *tail])
    model.compile(GPMOptimizer(keras.optimizers.Adam(0.03, **adam), rule=rule), loss)
    return model


def fit(model, task, epochs=6, **options):
    return model.fit(*task, batch_size=32, epochs=epochs, verbose=0, **options).history


def learn(model, task, **options):
    fit(model, task)
    return model.optimizer.update_memory(model, task[0], batch_size=32, **options)


def accuracy(model, task):
    return np.mean(outputs(model, task[0]).argmax(1) == task[1])


@pytest.fixture
def tasks(rng):
    return spikes(rng, 128, [0, 1]), spikes(rng, 128, [2, 3])


def test_old_classes_are_kept_through_a_file_and_no_input_is_made_up(tasks):
    old, new = tasks
    model = classifier(L.Dropout(0.1), L.Dense(4, "softmax"))
    assert "rows of features" in learn(model, old).rehearsal
    learn(model := copy.deepcopy(model), new)
    assert accuracy(model, old) > 0.9 and accuracy(model, new) > 0.9
    memory = model.optimizer.memory.live
    assert not any(task.stand_ins for task in memory.tasks)
    assert not any(task.features for task in memory.snapshot().published().tasks)


def test_validation_sees_the_head_that_is_served_and_the_loss_is_the_users(tasks):
    old, new = tasks
    model = classifier(use_ema=True, ema_momentum=0.0)
    learn(model, old)
    history = fit(model, new, epochs=2, validation_data=old)
    assert history["val_loss"][-1] == pytest.approx(model.evaluate(*old, verbose=0), rel=1e-4)
    assert accuracy(model, old) > 0.9 and accuracy(model, new) > 0.9
    expected = model.evaluate(new[0][:32], new[1][:32], verbose=0)
    (loss,) = fit(model, (new[0][:32], new[1][:32]), epochs=1)["loss"]
    assert loss == pytest.approx(expected, rel=1e-4)


def test_a_backbone_is_held_from_the_first_task_on(tasks):
    moves = []
    for holds in False, True:
        keras.utils.set_random_seed(0)
        model = classifier()
        before = outputs(model.layers[0], tasks[1][0])
        if holds:
            assert model.optimizer.update_memory(model.layers[0]).name == "backbone"
        fit(model, tasks[0])
        moves.append(np.linalg.norm(outputs(model.layers[0], tasks[1][0]) - before))
    assert moves[1] < moves[0] / 3
    model.optimizer.update_memory(model, tasks[0][0], batch_size=32)
    assert model.optimizer.memory.names == ["backbone", "1"]
    with pytest.raises(ValueError, match="Pass the inputs"):
        model.optimizer.update_memory(model)


def test_other_settings_a_class_of_five_is_protected_and_one_of_four_is_named(rng, tasks):
    model = classifier()
    few = spikes(rng, 10, [0, 1])
    fit(model, few, epochs=30)
    with pytest.warns(ProtectionWarning, match=f"class {few[1][0]} to under 5 distinct"):
        other = copy.deepcopy(model)
        other.optimizer.update_memory(other, np.concatenate([few[0][1:]] * 2))
    model.optimizer.update_memory(model, few[0])
    fit(model, tasks[1])
    assert accuracy(model, tasks[0]) > 0.85 and accuracy(model, tasks[1]) > 0.85


def test_other_settings_a_subclass_with_one_sigmoid_keeps_its_first_domain(rng):
    class Network(keras.Model):
        def __init__(self):
            super().__init__()
            self.body = backbone()
            self.head = L.Dense(1, "sigmoid")

        def call(self, x):
            return self.head(self.body(x))

    model = Network()
    model.compile(GPMOptimizer(keras.optimizers.Adam(0.03), rule="anchored"), "binary_crossentropy")
    domains = [(x, y % 2) for x, y in (spikes(rng, 128, [0, 1]), spikes(rng, 128, [2, 3]))]
    for domain in domains:
        assert "rows of features" in learn(model, domain).rehearsal
    for x, y in domains:
        assert np.mean((outputs(model, x)[:, 0] > 0.5) == y) > 0.9


def test_other_settings_a_head_is_widened_and_a_task_is_forgotten(tasks):
    old, new = ((x, np.eye(classes)[y]) for (x, y), classes in zip(tasks, (2, 4), strict=True))
    model = classifier(L.Dense(2, "softmax", name="head"), loss="categorical_crossentropy")
    learn(model, old, name="old")
    learn(model := gpm_tf.widen(model, "head", 4), new)
    assert min(accuracy(model, task) for task in tasks) > 0.9
    model.optimizer.memory.forget("old")
    fit(model, new, epochs=1)
    assert accuracy(model, tasks[0]) == 0 and accuracy(model, tasks[1]) > 0.9


@pytest.mark.parametrize(("half_life", "follows_the_new"), [(None, False), (0.25, True)])
def test_other_settings_labels_that_have_changed_win_once_the_old_fade(
    tasks, half_life, follows_the_new
):
    x, y = tasks[0]
    model = classifier(rule=AnchoredRule(strength=3, half_life=half_life))
    learn(model, (x, y))
    fit(model, (x, 1 - y))
    assert accuracy(model, (x, 1 - y if follows_the_new else y)) > 0.9


def test_other_settings_sites_with_other_classes_are_merged(tasks):
    start = classifier()
    start.optimizer.update_memory(start.layers[0])
    sites = [copy.deepcopy(start) for _ in tasks]
    for site, task in zip(sites, tasks, strict=True):
        learn(site, task)
    merged = gpm_tf.merge(sites, verbose=False)
    assert min(accuracy(merged, task) for task in tasks) > 0.9
    assert merged.optimizer.memory.names == ["backbone", "1 (model 1)", "1 (model 2)"]


def test_other_settings_earlier_stand_ins_become_rows_once_they_stop_serving(
    rng, tasks, monkeypatch
):
    """The first task's inputs are Gaussian, and the second's are not."""
    model, y = classifier(), np.arange(128) % 2
    tasks = (normal(rng, 128, 64, 4) / 4 + np.eye(4, dtype="f4")[y][:, None], y), tasks[1]
    assert "rows of features" not in learn(model, tasks[0], keep=4).rehearsal
    monkeypatch.setattr(choosing, "needs_head_rehearsal", lambda *args, **kwargs: True)
    learn(model, tasks[1])
    first = model.optimizer.memory.live.tasks[0]
    assert first.features and [rows.origin for rows in first.stand_ins] == ["kept"]
    fit(model, tasks[1])
    assert min(accuracy(model, task) for task in tasks) > 0.85


def test_other_settings_gaussian_inputs_keep_their_stand_ins(rng):
    model, x = classifier(), normal(rng, 256, 64, 4).cumsum(axis=1)
    report = model.optimizer.update_memory(model, x, batch_size=32)
    assert "inputs drawn from moments" in report.rehearsal


def test_other_settings_a_custom_loop_holds_the_features_and_rehearses_the_head(tasks):
    model = classifier()
    learn(model, tasks[0])

    def term():
        return float(keras.ops.convert_to_numpy(model.optimizer.rehearsal_loss(model, tasks[1][0])))

    for layer in model.layers[0].layers[0], model.layers[-1]:
        before = term()
        layer.kernel.assign(np.array(layer.kernel)[..., ::-1].copy())
        assert term() > before + 1
        layer.kernel.assign(np.array(layer.kernel)[..., ::-1].copy())


def test_other_settings_a_backbone_under_an_incremental_head_is_held(tasks):
    model = classifier(gpm_tf.IncrementalHead(64))
    model.optimizer.update_memory(model.layers[0])
    before = outputs(model.layers[0], tasks[0][0])
    for task in tasks:
        gpm_tf.learn_classes(model, *task, verbose=False)
        fit(model, task, epochs=2)
        gpm_tf.learn_classes(model, task[0], correct_only=True, verbose=False)
        assert "holds what enters" in model.optimizer.update_memory(model, task[0]).rehearsal
    change = outputs(model.layers[0], tasks[0][0]) - before
    assert 0 < np.mean(change**2) < 0.1 * before.var(axis=0).mean()
    assert min(accuracy(model, task) for task in tasks) > 0.9
