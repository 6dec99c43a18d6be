"""A head whose examples have any number of labels."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import gpm_tf
from gpm_tf.core.classes import ridge
from tests.classes.blobs import learned

TAGS = np.array(["blue", "new", "sale", "wool"])


def tagged(count=400, draw=0):
    """Each tag adds its own vector. Returns inputs, lists of tags, and the same as 0 and 1."""
    rng = np.random.default_rng(draw)
    rows = rng.random((count, 4)) < [0.5, 0.3, 0.1, 0.3]
    x = rows @ (1.5 * np.random.default_rng(9).normal(size=(4, 16))) + rng.normal(size=(count, 16))
    return x.astype("f4"), [TAGS[row].tolist() for row in rows], rows


X, Y, ROWS = tagged()


def taught(x=X, y=Y):
    return learned(x, y, width=64, multi_label=True)


def test_each_label_gets_ordinary_ridge_regression():
    head = taught()
    rows = np.array(head.lift_features(X), "f8")
    rows -= rows.mean(0)
    expected = np.linalg.solve(rows.T @ rows + 0.3 * 400 * np.eye(rows.shape[1]), rows.T @ ROWS)
    found = ridge.fit(head.state.sums, np.ones(rows.shape[1]), 0.3)
    np.testing.assert_allclose(found.weights, expected, atol=1e-5)


def test_labels_that_come_later_are_found_and_any_order_gives_one_head():
    later, (x, y, rows) = ROWS[:, 2:].any(1), tagged(draw=1)
    parts = [(X[part], [Y[i] for i in np.flatnonzero(part)]) for part in (~later, later)]
    head, merged = taught(*parts[0]), taught(*parts[1])
    assert head.classes.tolist() == ["blue", "new"]
    merged.merge(head)
    gpm_tf.learn_classes(head, tf.data.Dataset.from_tensors((x[:9], tf.ragged.constant(y[:9]))))
    gpm_tf.learn_classes(head, *parts[1])
    gpm_tf.unlearn_examples(head, x[:9], y[:9])
    for one in head, merged:
        np.testing.assert_allclose(one(x), taught()(x), atol=1e-4)
    found = np.array(head(x)) > 0.5
    assert (2 * (found & rows).sum(0) / (found.sum(0) + rows.sum(0))).min() > 0.9


def test_removing_and_joining_labels_equals_learning_the_right_ones():
    typed = [[tag.upper() if i % 3 else tag for tag in tags] + ["all"] for i, tags in enumerate(Y)]
    head = taught(X, typed)
    with pytest.raises(ValueError, match="have both 'all' and 'new'"):
        head.rename({"all": "new"})
    head.rename({tag.upper(): tag for tag in TAGS})
    head.remove(["all"])
    np.testing.assert_allclose(head(X), taught()(X), atol=1e-4)


def test_it_is_saved_evaluated_and_exported(tmp_path):
    model = keras.Sequential([keras.Input((16,)), head := taught()])
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    model.compile(loss="binary_crossentropy", metrics=["binary_accuracy"])
    np.testing.assert_array_equal(head.indices(Y), ROWS)
    assert model.evaluate(X, Y, batch_size=400, verbose=0)[1] > 0.97
    gpm_tf.export(model, tmp_path / "export")
    served = tf.saved_model.load(str(tmp_path / "export"))
    np.testing.assert_array_equal(served.labels(X), np.array(head(X)) >= 0.5)


@pytest.mark.parametrize(
    ("y", "several", "message"),
    [
        (["blue"] * 400, True, "list of labels for each example"),
        (ROWS, True, "rows of 0 and 1"),
        (ROWS.astype(int).tolist(), True, "rows of 0 and 1"),
        ([[]] * 400, True, "No example has a label"),
        (Y, False, "multi_label=True"),
    ],
)
def test_labels_in_the_wrong_form_are_named(y, several, message):
    with pytest.raises(ValueError, match=message):
        learned(X, y, width=8, multi_label=several)
