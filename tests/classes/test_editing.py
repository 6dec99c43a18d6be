"""Renaming, removing, merging and taking back, against NumPy workings that have the examples."""

import keras
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpm_tf
from tests.classes.blobs import accuracy, blobs, classifier, learned

X, Y = blobs()
NAMES = np.array(["ant", "bee", "cat", "doe", "eel", "fox"])[Y]
STEPS = "learn", "merge", "unlearn", "rename", "remove", "reload"


def reloaded(head):
    head.save_own_variables(store := {})
    (fresh := gpm_tf.IncrementalHead.from_config(head.get_config())).load_own_variables(store)
    return fresh


@settings(max_examples=20)
@given(st.integers(0, 2**16), st.lists(st.sampled_from(STEPS), min_size=3, max_size=7))
def test_any_order_of_changes_leaves_the_sums_of_the_right_examples(seed, steps):
    rng, (x, truth) = np.random.default_rng(seed), blobs(8, 12, draw=seed)
    y, held, head = truth.copy(), np.arange(96) < 40, learned(x[:40], truth[:40], width=16)
    rows, free = np.array(head.lift_features(x), "f8"), ~held
    left = np.zeros((0, rows.shape[1]))  # Of removed classes.
    for step in steps:
        some, label = rng.random(96) < 0.4, rng.choice(head.classes)
        if step in ("learn", "merge") and (new := some & free).any():
            if step == "learn":
                gpm_tf.learn_classes(head, x[new], y[new])
            else:
                head.merge(learned(x[new], y[new], width=16))
            held, free = held | new, free & ~new
        elif step == "unlearn" and (old := some & held).any() and (held & ~some).any():
            gpm_tf.unlearn_examples(head, x[old], y[old])
            held, free = held & ~old, free | old
        elif step == "rename":
            head.rename({label: (name := rng.integers(12))})
            y[y == label] = name
        elif step == "remove" and len(head.classes) > 1:
            head.remove([label])
            gone = held & (y == label)
            held, left = held & ~gone, np.r_[left, rows[gone] - rows[gone].mean(0)]
        elif step == "reload":
            head = reloaded(head)

    sums, classes, every = head.state.sums, np.unique(y[held]), np.r_[rows[held], left]
    members = y[held] == classes[:, None]
    assert head.classes.tolist() == classes.tolist() and sums.examples == len(every)
    assert head.counts.tolist() == members.sum(1).tolist()
    np.testing.assert_allclose(sums.totals, members @ rows[held], atol=1e-4)
    np.testing.assert_allclose(sums.unpack_products(), np.triu(every.T @ every), atol=1e-3)
    if not len(left):
        np.testing.assert_allclose(head(x), learned(x[held], y[held], width=16)(x), atol=1e-3)


def test_labels_can_swap_and_change_their_kind_and_keep_their_calibration_and_priors():
    head = learned(X, Y, width=32, priors=dict(enumerate([1, 2, 3, 4, 5, 6])))
    threshold, before = head.calibrate(head, *blobs(draw=1)), np.array(head(X))
    head.rename({0: 5, 5: 0})
    head.rename(dict(enumerate("fbcdea")))
    head.rename({"a": "a longer name"})
    np.testing.assert_allclose(head(X), before, atol=1e-6)
    assert head.novelty_threshold == threshold
    head.rename({"b": "c"})
    assert head.priors == {"a longer name": 1, "c": 5, "d": 4, "e": 5, "f": 6}
    assert head.novelty_threshold is None


def test_a_removed_class_is_never_the_answer_and_can_come_back():
    model, head = classifier()
    gpm_tf.learn_classes(model, X, NAMES)
    model.predict(X, verbose=0)
    head.remove("cat")
    assert model.predict(X, verbose=0).shape == (120, 5)
    assert accuracy(model, head, X[Y != 2], NAMES[Y != 2]) > 0.95
    gpm_tf.learn_classes(model, X[Y == 2], NAMES[Y == 2])
    assert accuracy(model, head, X, NAMES) > 0.95
    head.remove(head.classes)
    assert head.state is None


def test_taking_back_everything_leaves_an_empty_head():
    gpm_tf.unlearn_examples(head := learned(X, Y, width=16), X, Y)
    assert head.state is None


@pytest.mark.parametrize("dim", [8, 80])
def test_rows_cannot_be_taken_back_twice_from_far_more_examples_than_the_width(dim):
    x, y = blobs(6, 300, dim, 0.4)
    head = learned(np.r_[x, x[:200]], np.r_[y, y[:200]], width=32)
    for _ in range(2):  # These were learned twice. Half precision may round them otherwise.
        gpm_tf.unlearn_examples(head, x[:200].astype("f2"), y[:200])
    with pytest.raises(ValueError, match="taken them back already"):
        gpm_tf.unlearn_examples(head, x[:200], y[:200])
    assert head.counts.sum() == 1600


def back(x, y):
    return lambda head: gpm_tf.unlearn_examples(head, x, y)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda head: head.rename({"ant": "asp", "gnu": "yak"}), "no class 'gnu'"),
        (lambda head: head.rename({"ant": 1}), "are strings.*Pass strings"),
        (lambda head: head.rename(["ant"]), "Pass a dict"),
        (lambda head: head.remove(["ant", "gnu"]), "no class 'gnu'"),
        (back(X[:1], ["gnu"]), "no class 'gnu'"),
        (back(X[:21], ["ant"] * 21), "learned 20 examples of 'ant'"),
        (back(X[Y == 0][:1], ["bee"]), "cannot have learned"),
        (back(blobs(draw=1)[0][:3], np.unique(NAMES)[blobs(draw=1)[1][:3]]), "cannot have learned"),
        (back(X[Y == 0] + 0.5, ["ant"] * 20), "cannot have learned"),
        (lambda head: head.merge(head), "is this one"),
        (lambda head: head.merge(keras.Sequential([head])), "Pass the other IncrementalHead"),
        (lambda head: head.merge(gpm_tf.IncrementalHead(256)), "no classes"),
        (lambda head: head.merge(learned(X, NAMES, width=8)), "`width`: 256 here, and 8"),
        (lambda head: head.merge(learned(X, NAMES, width=256, seed=1)), "`seed`"),
        (lambda head: head.merge(learned(X[:, 1:], NAMES, width=256)), "number of inputs"),
        (lambda head: head.merge(learned(X, Y, width=256)), "are strings"),
        (lambda h: h.merge(learned(X[:1], [["a"]], width=256, multi_label=True)), "multi_label"),
        (lambda head: setattr(head, "priors", {"ant": 1}), "no weight for the class 'bee'"),
        (lambda head: setattr(head, "priors", {"ant": 0}), "positive"),
        (lambda head: head.calibrate(head, X[:10]), "at least 19"),
        (lambda head: head.calibrate(head, X, keep=95), "between 0 and 1"),
        (lambda head: head.calibrate(head, X, ["gnu"] * 120), "no class 'gnu'"),
        (lambda head: head.novelty(X, X), "Pass the model"),
    ],
)
def test_a_change_that_cannot_be_right_is_named_and_not_made(change, message):
    head = learned(X, NAMES, width=256)
    state, before = head.state, head(X)
    with pytest.raises((ValueError, TypeError), match=message):
        change(head)
    assert head.state is state and head.priors == "auto"
    np.testing.assert_array_equal(head(X), before)


def test_sites_merge_only_if_they_share_their_backbone_and_their_columns(tmp_path):
    (here, head), (elsewhere, stranger) = classifier(), classifier()
    here.save(tmp_path / "start.keras")
    there = keras.saving.load_model(tmp_path / "start.keras")
    for model, part in (here, Y < 3), (there, Y >= 3), (elsewhere, Y >= 3):
        gpm_tf.learn_classes(model, X[part], NAMES[part])
    with pytest.raises(ValueError, match="different weights"):
        head.merge(stranger)
    keras.saving.save_model(there.layers[-1], tmp_path / "head.keras")
    head.merge(keras.saving.load_model(tmp_path / "head.keras"))
    assert np.mean(head.classes[here.predict(X, verbose=0).argmax(1)] == NAMES) > 0.95

    table = pd.DataFrame(X, columns=list("abcdefgh"))
    with pytest.raises(ValueError, match="same columns"):
        learned(table, Y, width=8).merge(learned(table.iloc[:, ::-1], Y, width=8))
