"""The head in files: `.keras`, weights, checkpoints and the SavedModel."""

import json
import pathlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import gpm_tf
from gpm_tf.core.classes import storage
from tests.classes.blobs import accuracy, blobs, classifier, learned

X, Y = blobs()
NAMES = np.array(["ant", "bee", "cat", "doe", "éel", "蛙"])[Y]
OLD = Y % 2 == 0


def through_keras(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def through_weights(model, folder):
    model.save_weights(folder / "model.weights.h5")
    (fresh := classifier()[0]).load_weights(folder / "model.weights.h5")
    return fresh


def through_checkpoint(model, folder):
    path = tf.train.Checkpoint(model=model).write(str(folder / "checkpoint"))
    tf.train.Checkpoint(model=(fresh := classifier()[0])).read(path).assert_consumed()
    return fresh


@pytest.mark.parametrize("through", [through_keras, through_weights, through_checkpoint])
def test_a_loaded_head_predicts_the_same_and_learns_on(through, tmp_path):
    model = classifier()[0]
    assert not len(through(model, tmp_path).layers[-1].classes)
    gpm_tf.learn_classes(model, X[OLD], NAMES[OLD])
    model.layers[-1].priors = "counts"
    threshold = model.layers[-1].calibrate(model, X[OLD], NAMES[OLD])
    loaded = through(model, tmp_path)
    np.testing.assert_array_equal(loaded(X), model(X))
    assert loaded.layers[-1].priors == "counts"
    assert loaded.layers[-1].novelty_threshold == threshold
    for one in model, loaded:
        gpm_tf.learn_classes(one, X[~OLD], NAMES[~OLD])
    np.testing.assert_array_equal(loaded(X), model(X))
    assert accuracy(loaded, loaded.layers[-1], X, NAMES) > 0.95


@pytest.mark.parametrize("version", range(1, storage.FORMAT_VERSION + 1))
def test_a_file_of_each_format_still_answers_and_learns_on(version, tmp_path):
    """Each holds `classifier(width=16)` after the even classes, and must never be written again.

    Format 2 has its products in the short form of a wide head.
    """
    model = keras.saving.load_model(pathlib.Path(__file__).with_name(f"format_{version}.keras"))
    head, there = model.layers[-1], keras.Sequential([model.layers[0], gpm_tf.IncrementalHead(16)])
    assert accuracy(model, head, X[OLD], NAMES[OLD]) > 0.95
    assert np.median(head.novelty(model, X[~OLD])) > head.novelty(model, X[OLD]).max()
    gpm_tf.unlearn_examples(model, X[OLD][:30], NAMES[OLD][:30])
    gpm_tf.learn_classes(model, X[OLD][:30], NAMES[OLD][:30])
    gpm_tf.learn_classes(model, X[Y == 1], NAMES[Y == 1])
    gpm_tf.learn_classes(there, X[~OLD & (Y > 1)], NAMES[~OLD & (Y > 1)])
    head.merge(there.layers[-1])
    model = through_keras(model, tmp_path)
    whole = keras.Sequential([model.layers[0], gpm_tf.IncrementalHead(16)])
    gpm_tf.learn_classes(whole, X, NAMES)
    np.testing.assert_allclose(model(X), whole(X), atol=1e-4)


def test_a_threshold_of_format_2_keeps_its_score_and_is_not_exported(tmp_path):
    """The file holds `learned(X, Y, width=16)`, calibrated on `blobs(draw=1)`."""
    held_out = blobs(draw=1)[0]
    model = keras.Sequential([keras.Input((8,)), head := gpm_tf.IncrementalHead(16)])
    head.load_own_variables(np.load(pathlib.Path(__file__).with_name("format_2_calibrated.npz")))
    head = (model := through_keras(model, tmp_path)).layers[-1]
    assert np.sort(head.novelty(model, held_out))[114] == pytest.approx(
        head.novelty_threshold, 1e-4
    )
    with pytest.warns(UserWarning, match="no `novelty_threshold`"):
        assert "novelty_threshold" not in head.endpoints(model)[1]
    threshold = head.calibrate(model, held_out)
    assert np.sort(head.novelty(model, held_out))[114] == threshold
    assert head.endpoints(model)[1]["novelty_threshold"] == threshold


@pytest.mark.parametrize("offset", [0, 1e4])
def test_a_wide_heads_products_take_three_bytes_and_learn_on_alike(offset, monkeypatch):
    monkeypatch.setattr(storage, "EXACT_COLUMNS", 0)
    x = np.tile(X, 10) + offset
    head, loaded = learned(x[OLD], Y[OLD], width=64), gpm_tf.IncrementalHead(64)
    head.save_own_variables(store := {})
    loaded.load_own_variables(store)
    assert "products" not in store and store["correlations"].nbytes == 3 * 144 * 145 // 2
    for one in head, loaded:
        gpm_tf.learn_classes(one, x[~OLD], Y[~OLD])
        gpm_tf.unlearn_examples(one, x[:9], Y[:9])
    np.testing.assert_allclose(loaded(x), head(x), atol=1e-4)


def test_a_file_holds_the_backbone_once_and_the_head_can_still_follow_it(tmp_path):
    layers = [keras.Input((8,)), keras.layers.Dense(4000), keras.layers.Dense(64)]
    gpm_tf.learn_classes(model := keras.Sequential([*layers, gpm_tf.IncrementalHead(8)]), X, Y)
    loaded = through_keras(model, tmp_path)
    assert (tmp_path / "model.keras").stat().st_size < 1.3 * 4 * model.count_params()
    for one in model, loaded:
        one.layers[1].bias.assign(np.full(64, 0.1))
        gpm_tf.learn_classes(one, X, correct_only=True, verbose=False)
    np.testing.assert_allclose(loaded(X), model(X), atol=1e-6)


def test_a_newer_format_and_another_heads_state_are_refused():
    gpm_tf.learn_classes(head := gpm_tf.IncrementalHead(8), X, Y)
    head.save_own_variables(store := {})
    for other in gpm_tf.IncrementalHead(8, seed=1), gpm_tf.IncrementalHead(9):
        with pytest.raises(ValueError, match="differ"):
            other.load_own_variables(store)
    manifest = json.loads(store["manifest"].tobytes()) | {"version": storage.FORMAT_VERSION + 1}
    store["manifest"] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    with pytest.raises(ValueError, match="Upgrade gpm_tf"):
        head.load_own_variables(store)


@pytest.mark.parametrize("labels", [NAMES, 10 * Y])
def test_the_export_serves_labels_and_leaves_the_sums_out(labels, tmp_path):
    model, head = classifier(width=256)
    with pytest.raises(ValueError, match="no classes yet"):
        gpm_tf.export(model, tmp_path)
    gpm_tf.learn_classes(model, X, labels)
    threshold = head.calibrate(model, blobs(draw=1)[0])
    gpm_tf.export(model, tmp_path)
    served = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(served.serve(X), model(X), atol=1e-6)
    np.testing.assert_array_equal(served.classes(), tf.constant(head.classes))
    expected = tf.constant(head.classes[np.argmax(model(X), axis=1)])
    np.testing.assert_array_equal(served.labels(X), expected)
    np.testing.assert_array_equal(*served.signatures["labels"](tf.constant(X)).values(), expected)
    size = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert size < head.state.sums.products.nbytes

    np.testing.assert_allclose(served.novelty(X), head.novelty(model, X), atol=1e-4)
    assert served.novelty_threshold() == threshold

    def run(name):
        """The converter takes one endpoint at a time, and by default built-in operations only."""
        converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path), signature_keys=[name])
        lite = tf.lite.Interpreter(model_content=converter.convert())
        (key,) = (runner := lite.get_signature_runner(name)).get_input_details()
        return next(iter(runner(**{key: X}).values()))

    np.testing.assert_array_equal(run("labels"), expected)
    np.testing.assert_allclose(run("novelty"), head.novelty(model, X), atol=1e-3)
