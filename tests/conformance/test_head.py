"""The incremental head's changes and guards, which every backend has."""

import keras
import numpy as np
import pytest

import gpm_tf
from tests.classes.blobs import blobs, classifier

X, Y = blobs()


def test_a_corrected_head_equals_the_one_that_learned_the_right_labels():
    model, head = classifier()
    there, right = (keras.Sequential([model.layers[0], gpm_tf.IncrementalHead(64)]) for _ in "ab")
    gpm_tf.learn_classes(right, X, Y)
    gpm_tf.learn_classes(there, X[60:], Y[60:])
    gpm_tf.learn_classes(model, X[:60], Y[:60] + 10)
    model.predict(X, batch_size=120, verbose=0)
    head.merge(there.layers[-1])
    head.rename({label + 10: label for label in range(6)})
    gpm_tf.learn_classes(model, X[:60], (Y[:60] + 1) % 6)
    gpm_tf.unlearn_examples(model, X[:60], (Y[:60] + 1) % 6)
    found, expected = (one.predict(X, batch_size=120, verbose=0) for one in (model, right))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    threshold = head.calibrate(model, *blobs(draw=1))
    assert np.mean(head.novelty(model, 3 * X[:, ::-1]) > threshold) > 0.9


def test_a_head_of_several_labels_gives_no_answer_after_its_backbone_has_trained(tmp_path):
    model, head = classifier(multi_label=True)
    y = [[label, 6] if label < 3 else [label] for label in Y]
    gpm_tf.learn_classes(model, X, y)
    model.compile("sgd", "binary_crossentropy")
    model.fit(X, y, validation_data=(X, y), batch_size=120, verbose=0)
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    with pytest.raises(ValueError, match="weights have changed"):
        model.predict(X)
    with pytest.warns(UserWarning, match="may be wrong"):
        model(X)
    gpm_tf.learn_classes(model, X, correct_only=True, verbose=False)
    assert np.mean((model.predict(X, batch_size=120, verbose=0) > 0.5) == head.indices(y)) > 0.95
