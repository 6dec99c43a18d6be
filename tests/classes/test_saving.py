"""The head in files: `.keras`, weights, checkpoints and the SavedModel."""

import json
import pathlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import gpm_tf
from tests.classes.blobs import accuracy, blobs, classifier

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
    loaded = through(model, tmp_path)
    np.testing.assert_array_equal(loaded(X), model(X))
    for one in model, loaded:
        gpm_tf.learn_classes(one, X[~OLD], NAMES[~OLD])
    np.testing.assert_array_equal(loaded(X), model(X))
    assert accuracy(loaded, loaded.layers[-1], X, NAMES) > 0.95


def test_a_file_of_format_1_still_learns_on():
    """It holds `classifier(width=16)` after the even classes, and must never be written again."""
    model = keras.saving.load_model(pathlib.Path(__file__).with_name("format_1.keras"))
    gpm_tf.learn_classes(model, X[~OLD], NAMES[~OLD])
    whole = keras.Sequential([model.layers[0], gpm_tf.IncrementalHead(16)])
    gpm_tf.learn_classes(whole, X, NAMES)
    np.testing.assert_allclose(model(X), whole(X), atol=1e-4)


def test_a_newer_format_and_another_heads_state_are_refused():
    gpm_tf.learn_classes(head := gpm_tf.IncrementalHead(8), X, Y)
    head.save_own_variables(store := {})
    for other in gpm_tf.IncrementalHead(8, seed=1), gpm_tf.IncrementalHead(9):
        with pytest.raises(ValueError, match="differ"):
            other.load_own_variables(store)
    manifest = json.loads(store["manifest"].tobytes()) | {"version": 2}
    store["manifest"] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    with pytest.raises(ValueError, match="Upgrade gpm_tf"):
        head.load_own_variables(store)


@pytest.mark.parametrize("labels", [NAMES, 10 * Y])
def test_the_export_serves_labels_and_leaves_the_sums_out(labels, tmp_path):
    model, head = classifier(width=256)
    with pytest.raises(ValueError, match="no classes yet"):
        gpm_tf.export(model, tmp_path)
    gpm_tf.learn_classes(model, X, labels)
    gpm_tf.export(model, tmp_path)
    served = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(served.serve(X), model(X), atol=1e-6)
    np.testing.assert_array_equal(served.classes(), tf.constant(head.classes))
    expected = tf.constant(head.classes[np.argmax(model(X), axis=1)])
    np.testing.assert_array_equal(served.labels(X), expected)
    np.testing.assert_array_equal(*served.signatures["labels"](tf.constant(X)).values(), expected)
    size = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert size < head.state.sums.products.nbytes / 2
