"""The memory travels with the model. Where it cannot, the user is told once, with the fix."""

import copy
import gc
import pickle
import warnings

import keras
import numpy as np
import pytest
from keras import layers as L

import gpm_tf
from gpm_tf import AnchoredRule, GPMOptimizer, ProjectionMemory, ProtectionWarning, UpdateMemory
from gpm_tf.core.backend import internals
from gpm_tf.core.memory import storage
from tests.helpers import BACKEND, compiled, mlp, normal, outputs, pull_alone, python, train

pytestmark = pytest.mark.filterwarnings(
    "error::gpm_tf.ProtectionWarning", "ignore:Skipping variable loading"
)

RNG = np.random.default_rng(0)
OLD, NEW, TARGETS = normal(RNG, 3, 12), normal(RNG, 16, 12), normal(RNG, 16, 3)


def network():
    body = keras.Sequential([keras.Input((12,)), L.Dense(16, "tanh"), L.BatchNormalization()])
    return keras.Sequential([keras.Input((12,)), body, L.Dense(3)])


def recorded(make=network, rule="gpm"):
    model = make()
    model.compile(GPMOptimizer("sgd", rule=rule), "mse")
    model.optimizer.update_memory(model, OLD, 1.0)
    return model


def fit(model, **options):
    return model.fit(NEW, TARGETS, **{"epochs": 2, "verbose": 0, **options})


def moves(model, learn=fit):
    """Returns how far the old and the new outputs move."""
    before = outputs(model, OLD), outputs(model, NEW)
    learn(model)
    return [np.abs(outputs(model, x) - y).max() for x, y in zip((OLD, NEW), before, strict=True)]


def assert_protects_and_learns(model, learn=fit):
    old, new = moves(model, learn)
    assert old < 2e-5 and new > 1e-3


def uncompiled(model, folder, name="m.keras", **options):
    model.save(folder / name, **options)
    return keras.saving.load_model(folder / name, compile=False)


def by_weights(model, folder, name="m.weights.h5", **options):
    model.save_weights(folder / name, **options)
    (loaded := network()).load_weights(folder / name)
    return loaded


def in_parts(model, folder):
    """Each part comes with a memory of its own, and the optimizer joins them."""
    head = keras.Sequential([keras.Input((16,)), model.layers[1]])
    parts = [uncompiled(part, folder) for part in (model.layers[0], head)]
    return keras.Sequential([keras.Input((12,)), *parts])


def through_a_plain_compile(model, folder):
    (loaded := uncompiled(model, folder)).compile("adam", "mse")
    return uncompiled(loaded, folder)


ROUTES = {
    "the same model": lambda model, folder: model,
    "compile=False": uncompiled,
    "a folder": lambda model, folder: uncompiled(model, folder, "m", zipped=False),
    "weights": by_weights,
    "shards": lambda model, folder: by_weights(
        model, folder, "m.weights.json", max_shard_size=2e-6
    ),
    "deepcopy": lambda model, folder: copy.deepcopy(model),
    "pickle": lambda model, folder: pickle.loads(pickle.dumps(model)),
    "in parts": in_parts,
    "a plain compile": through_a_plain_compile,
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_fresh_optimizer_finds_the_memory_in_the_model(tmp_path, route):
    model = ROUTES[route](recorded(), tmp_path)
    gc.collect()
    memory = compiled(model, keras.optimizers.Adam(0.02)).memory
    assert memory.tasks == 1 and list(memory.ranks().values()) == [3, 3]
    assert_protects_and_learns(model)


def test_a_custom_loop_finds_it_by_the_variables(tmp_path):
    model = uncompiled(recorded(), tmp_path)
    assert_protects_and_learns(model, lambda model: train(model, GPMOptimizer("adam"), NEW))


@pull_alone
def test_the_rule_comes_with_it_unless_another_is_given(tmp_path):
    model = uncompiled(recorded(rule=AnchoredRule(7)), tmp_path)
    assert compiled(model).memory.rule == AnchoredRule(7)
    model.compile(GPMOptimizer("sgd", rule=AnchoredRule(2)), "mse")
    assert (model.optimizer.memory.rule, model.optimizer.memory.tasks) == (AnchoredRule(2), 1)


def test_a_memory_that_is_given_replaces_it_and_the_old_one_can_return(tmp_path):
    model = recorded()
    old, start = model.optimizer.memory, model.get_weights()
    compiled(model, memory=ProjectionMemory())
    assert compiled(uncompiled(model, tmp_path)).memory.tasks == 0
    assert moves(model)[0] > 1e-3 and np.any(model.layers[0].layers[1].moving_mean)
    model.set_weights(start)
    compiled(model, memory=old)
    assert_protects_and_learns(model)


def test_a_second_memory_does_not_oust_the_models_own(tmp_path):
    model = recorded()
    with pytest.warns(ProtectionWarning, match="another memory, which stays in force"):
        (other := ProjectionMemory()).update(model, NEW[:1], 1.0)
    other.save(tmp_path / "other.gpm")
    ProjectionMemory.load(tmp_path / "other.gpm", model)
    assert list(compiled(uncompiled(model, tmp_path)).memory.ranks().values()) == [3, 3]


def test_weights_without_a_memory_leave_the_models_in_force(tmp_path):
    (model := network()).save_weights(tmp_path / "m.weights.h5")
    compiled(model).update_memory(model, OLD, 1.0)
    model.load_weights(tmp_path / "m.weights.h5")
    assert_protects_and_learns(model)


@pytest.mark.parametrize("loop", ["fit", "custom"])
def test_a_plain_optimizer_on_protected_weights_is_told_of_once(tmp_path, loop):
    model, plain = uncompiled(recorded(), tmp_path), keras.optimizers.SGD(0.1)
    model.compile(plain, "mse")
    model.evaluate(NEW, TARGETS, verbose=0)
    with pytest.warns(ProtectionWarning, match=r"plain SGD.*GPMOptimizer\(optimizer\)") as told:
        for _ in range(2):
            fit(model) if loop == "fit" else train(model, plain, NEW)
    assert [one.category for one in told].count(ProtectionWarning) == 1
    ProjectionMemory().attach(model)
    train(model, keras.optimizers.SGD(0.1), NEW, steps=1)


def test_a_plain_optimizer_that_was_traced_before_the_recording_is_told_of():
    (model := mlp()).compile("sgd", "mse")
    fit(model)
    ProjectionMemory().update(model, OLD)
    with pytest.warns(ProtectionWarning, match="plain SGD"):
        fit(model)


def test_a_copy_by_set_weights_is_told_of_once_the_original_is_gone_and_the_fix_works(tmp_path):
    model = recorded()
    model.optimizer.memory.save(tmp_path / "m.gpm")
    weights, careless, fixed = model.get_weights(), *map(keras.models.clone_model, [model] * 2)
    del model
    gc.collect()
    for one in careless, fixed:
        one.set_weights(weights)
    compiled(careless)
    with pytest.warns(ProtectionWarning, match=r"copies of protected weights.*memory\.attach"):
        fit(careless)
    fit(careless)
    compiled(fixed, memory=ProjectionMemory.load(tmp_path / "m.gpm", fixed))
    assert_protects_and_learns(fixed)


@pytest.mark.parametrize("route", ["compile=False", "shards", "deepcopy"])
def test_a_copy_is_still_told_of_after_it_is_copied_again_and_saved(tmp_path, route):
    model, first = recorded(), network()
    first.set_weights(model.get_weights())
    second = keras.models.clone_model(model if route == "deepcopy" else first)  # Compiled, or not.
    second.set_weights(first.get_weights())
    compiled(loaded := ROUTES[route](second, tmp_path))
    with pytest.warns(ProtectionWarning, match="copies of protected weights"):
        fit(loaded, epochs=1)


def test_a_copy_that_loads_other_weights_is_none_any_more(tmp_path):
    (model := mlp()).save_weights(tmp_path / "m.weights.h5")
    model.set_weights(recorded(mlp).get_weights())
    model.load_weights(tmp_path / "m.weights.h5")
    train(model, compiled(model), NEW, steps=1)


@pytest.mark.parametrize(
    ("name", "shard", "step"),
    [
        ("m.weights.h5", None, "encoding"),
        ("m.weights.h5", None, "gpm_memory/0"),
        ("m.weights.json", 2e-6, "encoding"),
        ("m.weights.json", 2e-6, "gpm_memory/2"),
    ],
)
def test_a_save_that_is_interrupted_in_the_memory_does_not_load(
    tmp_path, monkeypatch, name, shard, step
):
    model, make = recorded(), internals.saving_lib.H5IOStore.make
    model.save_weights(tmp_path / name, max_shard_size=shard)  # Its shards will be left over.
    model.optimizer.update_memory(model, NEW[:1], 1.0)

    def interrupt(*args):
        raise KeyboardInterrupt

    def make_or_interrupt(store, path, *args, **kwargs):
        return interrupt() if path == step else make(store, path, *args, **kwargs)

    monkeypatch.setattr(internals.saving_lib.H5IOStore, "make", make_or_interrupt)
    if step == "encoding":
        monkeypatch.setattr(storage, "encode", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.save_weights(tmp_path / name, max_shard_size=shard)
    with pytest.raises(ValueError, match="was interrupted"):
        network().load_weights(tmp_path / name)
    if not shard:
        with pytest.raises(ValueError, match="was interrupted"):
            ProjectionMemory.load(tmp_path / name, model)


def test_loaded_lora_is_as_keras_leaves_it_until_the_model_has_a_memory(tmp_path):
    (model := mlp(lora_rank=4, use_bias=False)).save_weights(tmp_path / "m.weights.h5")
    model.load_weights(tmp_path / "m.weights.h5")
    assert not any(np.any(layer.get_weights()[1]) for layer in model.layers)
    for _ in range(2):  # The second loading finds a memory in force.
        compiled(model)
        assert moves(model, lambda model: train(model, model.optimizer, NEW))[1] > 1e-3
        model.compile("sgd", "mse")
        model.load_weights(tmp_path / "m.weights.h5")


def test_a_memory_that_is_passed_to_a_copy_protects_it_once_attached():
    model, clone = recorded(), network()
    clone.set_weights(model.get_weights())
    compiled(clone, memory=model.optimizer.memory).memory.attach(clone)
    assert_protects_and_learns(clone)


def test_a_clone_with_fresh_weights_is_no_copy():
    compiled(clone := keras.models.clone_model(recorded()))
    assert moves(clone)[0] > 1e-3


def test_stores_that_cannot_hold_the_memory_say_so(tmp_path):
    model = recorded(mlp)
    with pytest.warns(ProtectionWarning, match=r"\.h5 format cannot hold the memory"):
        model.save(tmp_path / "m.h5")
    with pytest.warns(ProtectionWarning, match="state tree does not hold the memory"):
        model.get_state_tree()


@pytest.mark.parametrize(("name", "callback"), [("best.keras", False), ("best.weights.h5", True)])
def test_a_checkpoint_from_before_its_task_was_recorded_is_told_of(tmp_path, name, callback):
    compiled(model := mlp())
    saver = keras.callbacks.ModelCheckpoint(str(tmp_path / name), save_weights_only=callback)
    fit(model, callbacks=[UpdateMemory(OLD, 1.0), saver] if callback else [saver])
    (loaded := mlp()).load_weights(tmp_path / name)
    compiled(loaded)
    with pytest.warns(ProtectionWarning, match="before its task was recorded"):
        fit(loaded)
    loaded.optimizer.update_memory(loaded, OLD, 1.0)
    assert_protects_and_learns(loaded)


def test_lora_that_is_resumed_learns_on_and_stays_protected(tmp_path):
    class Crash(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                raise InterruptedError

    def make():
        return mlp(lora_rank=4, use_bias=False)

    model = recorded(make)
    with pytest.raises(InterruptedError):
        fit(model, callbacks=[keras.callbacks.BackupAndRestore(str(tmp_path)), Crash()])
    compiled(resumed := make())
    backup = keras.callbacks.BackupAndRestore(str(tmp_path))
    losses = fit(resumed, epochs=20, callbacks=[backup]).history["loss"]
    assert len(losses) == 19 and losses[-1] < 0.97 * losses[0]
    np.testing.assert_allclose(outputs(resumed, OLD), outputs(model, OLD), atol=2e-5)


def test_a_recorded_normalisation_is_not_adapted_again_until_it_is_released():
    (norm := L.Normalization()).adapt(NEW)
    model = recorded(lambda: keras.Sequential([keras.Input((12,)), norm, L.Dense(3)]))
    with pytest.warns(ProtectionWarning, match=r"stays as it is.*release"):
        assert moves(model, lambda model: norm.adapt(3 * NEW + 1))[0] == 0
    model.optimizer.memory.release(norm)
    norm.adapt(3 * NEW + 1)
    np.testing.assert_allclose(norm.get_weights()[0], (3 * NEW + 1).mean(axis=0), atol=1e-5)


def test_a_tuple_of_batches_is_refused_and_not_cut_short():
    with pytest.raises(ValueError, match=r"4 items.*as a list"):
        ProjectionMemory().update(mlp(), tuple(np.split(NEW, 4)))


def test_a_new_process_loads_the_file_in_plain_keras_and_trains_on_with_gpm_tf(tmp_path):
    model = recorded(mlp)
    model.save(tmp_path / "m.keras")
    np.savez(tmp_path / "data.npz", x=OLD, y=outputs(model, OLD))
    script = """
import sys, keras, numpy as np
data, model = np.load("data.npz"), keras.saving.load_model("m.keras", compile=False)
np.testing.assert_allclose(keras.ops.convert_to_numpy(model(data["x"])), data["y"], atol=1e-5)
before = set(sys.modules)
import gpm_tf
assert not {"tensorflow", "jax", "torch", "gin", "tensorflow_datasets"} & set(sys.modules) - before
model = keras.saving.load_model("m.keras", compile=False)
model.compile(gpm_tf.GPMOptimizer("adam"), "mse")
model.fit(np.eye(12), np.ones((12, 3)), epochs=3, verbose=0)
np.testing.assert_allclose(keras.ops.convert_to_numpy(model(data["x"])), data["y"], atol=2e-5)
"""
    python("-c", script, cwd=tmp_path)


@pytest.mark.skipif(BACKEND == "tensorflow", reason="it has all of these")
def test_what_only_tensorflow_can_do_says_so(tmp_path):
    with pytest.raises(RuntimeError, match="KERAS_BACKEND=tensorflow"):
        gpm_tf.export(recorded(), tmp_path / "export")


def test_the_head_gains_classes_under_a_traced_predict_and_is_saved(tmp_path):
    x = np.repeat(np.eye(12, dtype="f4")[:4], 5, axis=0) + 0.05 * normal(RNG, 20, 12)
    y, head = np.repeat(list("abcd"), 5), gpm_tf.IncrementalHead(width=64)
    model = keras.Sequential([keras.Input((12,)), L.Dense(16), head])
    for end in 10, 20:
        gpm_tf.learn_classes(model, x[end - 10 : end], y[end - 10 : end])
        assert list(head.classes[model.predict(x, verbose=0).argmax(-1)][:end]) == list(y[:end])
    model.layers[0].kernel.assign_add(0.01 * normal(RNG, 12, 16))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        gpm_tf.learn_classes(model, x, correct_only=True, verbose=False)
    loaded = uncompiled(model, tmp_path)
    outer = keras.Sequential([keras.Input((12,)), model])
    model.layers[0].bias.assign_add(np.ones(16, "f4"))
    with pytest.raises(ValueError, match="weights have changed"):
        outer.predict(x, verbose=0)
    assert list(loaded.layers[1].classes[outputs(loaded, x).argmax(-1)]) == list(y)


@pytest.mark.parametrize("learn", [fit, lambda model: train(model, model.optimizer, NEW)])
def test_an_attached_memory_replaces_that_of_the_models_optimizer(tmp_path, learn):
    model, empty = recorded(mlp), ProjectionMemory()
    old = model.optimizer.memory
    assert_protects_and_learns(model, learn)
    empty.attach(model)
    assert moves(model, learn)[0] > 1e-3
    assert compiled(uncompiled(model, tmp_path)).memory.tasks == 0
    model.optimizer.update_memory(model, OLD, 1.0, name="afresh")
    assert (old.names, empty.names) == (["1"], ["afresh"])
    assert_protects_and_learns(model, learn)


@pytest.mark.parametrize("built", ["before", "after"])
def test_a_model_around_a_recorded_one_is_watched_without_being_compiled(tmp_path, built):
    def around(inner):
        return keras.Sequential([keras.Input((12,)), inner, L.Dense(3)])

    inner = mlp()
    outer = around(inner) if built == "before" else None
    ProjectionMemory().update(inner, OLD, 1.0)
    outer, clone = outer or around(inner), around(mlp())
    with pytest.warns(ProtectionWarning, match=r"\.h5 format cannot hold the memory"):
        outer.save(tmp_path / "m.h5")
    clone.set_weights(outer.get_weights())
    with pytest.warns(ProtectionWarning, match="copies of protected weights"):
        train(clone, compiled(clone), NEW, steps=1)


def test_tasks_keep_their_names_and_no_name_is_given_twice(tmp_path):
    compiled(model := mlp())
    callback = UpdateMemory(OLD[:1], 1.0, name="2")
    fit(model, callbacks=keras.callbacks.CallbackList([callback], True, model=model))
    assert model.optimizer.update_memory(model, OLD, 1.0).name == "3"
    assert compiled(uncompiled(model, tmp_path)).memory.names == ["2", "3"]
    with pytest.raises(ValueError, match="named '2' already"):
        fit(model, callbacks=[callback])
    with pytest.raises(ValueError, match="must be a string"):
        model.optimizer.update_memory(model, OLD, name=2026)
