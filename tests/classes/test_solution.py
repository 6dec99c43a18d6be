"""The head's maths, against NumPy workings that have the examples."""

from importlib.resources import files

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpm_tf
from gpm_tf.core.classes import copies, ridge
from gpm_tf.core.classes.drift import correct
from gpm_tf.core.classes.lift import Lift
from gpm_tf.core.classes.sums import RunningSums
from gpm_tf.core.subspace import drift
from tests.classes.blobs import accuracy, blobs, learned


def sums_of(rows, y):
    running = RunningSums(Lift(300, rows.shape[1], 0), False)
    running.add(np.asarray(rows, "f8"), y)
    return running.result()


def test_equal_classes_give_ordinary_ridge_regression_on_the_lifted_features():
    x, y = blobs(dim=300, spread=0.2)
    views = [view / np.linalg.norm(view, axis=1, keepdims=True) for view in (x, np.arcsinh(x))]
    matrix = np.random.RandomState(5).standard_normal((40, 300))
    rows = np.maximum([views[i % 2] @ matrix[i] for i in range(40)], 0).T
    rows -= rows.mean(0)
    inverse = np.linalg.inv(rows.T @ rows + 0.3 * len(y) * rows.var(0).mean() * np.eye(40))
    hat = rows @ inverse @ rows.T
    scores = hat @ np.eye(6)[y]
    profiles = np.array([scores[y == label].mean(0) for label in range(6)])
    expected = scores @ profiles.T / np.linalg.norm(profiles, axis=1)

    scale = np.full(40, rows.var(0).mean() ** -0.5)
    logits = np.log(learned(x, y, width=40, penalty=0.3, seed=5)(x))
    logits, expected = (one - one.mean(1, keepdims=True) for one in (logits, expected))
    np.testing.assert_allclose(logits / logits.std(), expected / expected.std(), atol=1e-4)
    assert ridge.fit(sums_of(rows, y), scale, 0.3).freedom == pytest.approx(np.trace(hat))


@pytest.mark.parametrize("spread", [0.15, 0.6])
def test_the_penalty_is_about_the_best_on_unseen_examples(spread):
    (x, y), (x_new, y_new) = (blobs(4, n, 60, spread, draw=n) for n in (25, 500))
    sums, lift = sums_of(x, y), Lift(300, 60, 0)

    def error(penalty):
        fit = ridge.fit(sums, ridge.compute_scales(sums, lift), penalty)
        return np.mean(((x_new - fit.centre) @ fit.weights + 1 / 4 - np.eye(4)[y_new]) ** 2)

    errors = [error(penalty) for penalty in ridge.PENALTIES]
    assert (
        error(ridge.choose_penalty(sums, lift, 100))
        < 1.05 * min(errors)
        < min(errors[0], errors[-1])
    )


@given(st.integers(0, 2**16), st.integers(1, 10), st.booleans())
def test_any_grouping_in_any_order_equals_one_call(seed, calls, by_class):
    rng = np.random.default_rng(seed)
    x, y = blobs(10, rng.integers(1, 8, size=10), draw=seed)
    order = np.argsort(-y) if by_class else rng.permutation(len(y))
    head, whole = gpm_tf.IncrementalHead(24), learned(x, y, width=24)
    for part in np.array_split(order, calls):
        gpm_tf.learn_classes(head, x[part], y[part])
    assert head.counts.tolist() == np.bincount(y).tolist()
    np.testing.assert_allclose(head(x), whole(x), atol=1e-4)


@pytest.mark.parametrize(("classes", "each", "spread"), [(2, 200, 0.2), (20, 40, 0.7), (7, 10, 1)])
def test_confidence_matches_accuracy_on_unseen_examples(classes, each, spread):
    head = learned(*blobs(classes, each, 16, spread), width=128)
    x, y = blobs(classes, 3000 // classes, 16, spread, draw=1)
    p = np.array(head(x))
    sure, right = p.max(1) > np.median(p.max(1)), p.argmax(1) == y
    np.testing.assert_allclose(p.sum(1), 1, atol=1e-5)
    for half in sure, ~sure:
        assert p.max(1)[half].mean() == pytest.approx(right[half].mean(), abs=0.1)


def test_a_class_of_three_examples_holds_its_own_among_classes_of_hundreds():
    head = learned(*blobs(6, [3, 300, 300, 300, 300, 3], 64, 0.8), width=256)
    x, y = blobs(6, 100, 64, 0.8, draw=1)
    for group in (0, 5), (1, 2, 3, 4):
        assert accuracy(head, head, x[np.isin(y, group)], y[np.isin(y, group)]) > 0.9


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: x * 1e-6,
        lambda x: x * 1e6,
        lambda x: x + 1e4,
        lambda x: x * np.logspace(-4, 4, 8),
        lambda x: np.c_[x, np.zeros(len(x)), np.full(len(x), 7.0)],
        lambda x: np.round(10 * x).astype(int),
        lambda x: np.tile(x, 40) + 30,
    ],
)
def test_the_inputs_units_do_not_matter(transform):
    (x, y), (x_new, y_new) = blobs(each=60), blobs(each=60, draw=1)
    head = learned(transform(x), y, width=128)
    assert accuracy(head, head, transform(x_new), y_new) > 0.93


def test_classes_need_not_be_linearly_separable(rng):
    x = rng.normal(size=(800, 2))
    y = np.where(np.hypot(*x.T) < 0.7, 2, x.prod(1) > 0)
    head = learned(x[:600], y[:600], width=128)
    assert accuracy(head, head, x[600:], y[600:]) > 0.9


def test_examples_that_cannot_be_told_apart_get_even_odds():
    head = learned(np.ones((4, 3)), [0, 0, 1, 1], width=16)
    np.testing.assert_allclose(head(np.ones((1, 3))), [[0.5, 0.5]], atol=1e-3)


@pytest.mark.parametrize(("unit", "origin"), [(0.02, [52.2, 21.0]), (30, 0), (1000, 0)])
def test_places_are_told_apart_as_if_they_were_centred_and_scaled(unit, origin, rng):
    x = rng.uniform(-1, 1, (1200, 2))
    y, town = np.where(np.hypot(*x.T) < 0.5, 2, x.prod(1) > 0), unit * x + origin
    far, near = (
        accuracy(head := learned(one[:700], y[:700], width=384), head, one[700:], y[700:])
        for one in (town, x)
    )
    assert far > near - 0.03 > 0.9


@pytest.mark.parametrize(("times", "noise"), [(2, 0), (30, 0), (10, 0.05), (10, 0.2)])
def test_copies_of_the_examples_are_counted_and_cost_no_accuracy(times, noise, rng):
    (x, y), new = blobs(20, 13, 80, 0.4), blobs(20, 150, 80, 0.4, draw=1)
    many = np.tile(x, (times, 1)) + noise * rng.normal(size=(times * 260, 80))
    once, often = learned(x, y, width=192), learned(many, np.tile(y, times), width=192)
    found = [ridge.count_distinct_examples(one.state.sums, one.state.lift) for one in (once, often)]
    assert found[0] == 260 and 150 < found[1] < 300
    assert accuracy(often, often, *new) > accuracy(once, once, *new) - 0.01


def test_rows_that_coincide_by_chance_in_a_table_of_few_categories_are_all_learned(rng):
    cells = rng.integers(4, size=(3000, 3))
    x, y = np.eye(4)[cells].reshape(-1, 12), rng.integers(3, size=(4, 4, 4))[tuple(cells.T)]
    assert accuracy(head := learned(x, y, width=128), head, x, y) == 1


def test_examples_that_are_merely_alike_are_not_taken_for_copies():
    data = np.load(files("gpm_tf.benchmarks") / "sample/fashion_mnist_sample.npz")
    head = learned(data["x_train"].reshape(6000, -1) / 255, data["y_train"], width=128)
    assert ridge.count_distinct_examples(head.state.sums, head.state.lift) == 6000


def test_the_sketch_sums_a_gaussian_kernel_over_all_pairs(rng):
    rows = 0.1 * rng.normal(size=(400, 5, 16))  # 400 classes of 5.
    sketches = copies.sketch(rows.reshape(-1, 16))[:, : copies.WAVES]
    sketches = sketches.reshape(400, 5, len(copies.SCALES), -1).sum(1)
    apart = np.mean((rows[:, None] - rows[:, :, None]) ** 2, axis=-1)
    expected = np.exp(-apart[..., None] * copies.SCALES**2 / 2).sum((1, 2)).mean(0)
    np.testing.assert_allclose((sketches**2).sum(2).mean(0) / copies.DRAWS, expected, rtol=0.06)


@pytest.mark.parametrize("spread", [0, 0.15, 0.4])
def test_unequal_classes_that_overlap_do_no_worse_than_naming_the_commonest(spread):
    counts = np.array([3, 10, 30, 100, 400])
    head = learned(*blobs(5, counts, 16, spread), width=128)
    x, y = blobs(5, 6 * counts, 16, spread, draw=1)
    assert accuracy(head, head, x, y) >= np.mean(y == 4) + (0.02 if spread > 0.3 else -0.002)
    head.priors = "equal"
    assert accuracy(head, head, x, y) < np.mean(y == 4)


def test_priors_follow_bayes_rule():
    head, x = learned(*blobs(3, spread=0.4), width=32, priors="equal"), blobs(3, draw=1)[0]
    expected = np.array(head(x)) * [1, 2, 7]
    head.priors = {0: 0.1, 1: 0.2, 2: 0.7, 3: 0.5}
    np.testing.assert_allclose(head(x), expected / expected.sum(1, keepdims=True), atol=1e-5)


def test_one_example_a_class_gives_a_confidence_of_the_order_of_the_accuracy():
    head, (x, y) = learned(*blobs(40, 1, 300, 0.3), width=512), blobs(40, 20, 300, 0.3, draw=1)
    assert np.max(head(x), 1).mean() == pytest.approx(accuracy(head, head, x, y), abs=0.2)


def test_calibration_matches_the_accuracy_and_keeps_its_share_and_the_answers():
    head = learned(*blobs(8, 4, 32, 0.7), width=128)
    (x, y), held_out = blobs(8, 200, 32, 0.7, draw=1), blobs(8, 100, 32, 0.7, draw=2)
    before = np.array(head(x))
    for _ in range(2):  # A second time must not compound.
        threshold = head.calibrate(head, *held_out, keep=0.8)
    after, right = np.array(head(x)), np.mean(before.argmax(1) == y)
    assert abs(after.max(1).mean() - right) < 0.02 < abs(before.max(1).mean() - right)
    assert (after.argmax(1) == before.argmax(1)).all()
    assert np.mean(head.novelty(head, x) <= threshold) == pytest.approx(0.8, abs=0.04)


def test_novelty_finds_classes_that_were_held_back_and_inputs_far_from_all():
    (x, y), (x_new, y_new) = blobs(12, 40, 16, 1.5), blobs(12, 40, 16, 1.5, draw=1)
    head = learned(x[y < 6], y[y < 6], width=128)
    known = head.novelty(head, x_new[y_new < 6])
    for strange in x_new[y_new >= 6], 10 * x_new:  # The probabilities are surest of the second.
        assert np.mean(head.novelty(head, strange) > np.quantile(known, 0.95)) > 0.9


def test_asinh_is_right_at_every_size():
    x = np.r_[0, np.logspace(-30, 30, 400), -np.linspace(0.01, 3, 400)].astype("f4")[:, None]
    pick = np.float32([[[0], [0]], [[1], [0]]]), np.float32([[[0], [0]], [[-1], [0]]])
    found = np.subtract(*(Lift(1, 2, 0).apply(x, one)[:, 2:3] for one in pick))
    np.testing.assert_allclose(found, np.arcsinh(x) / np.hypot(np.arcsinh(x), 1), rtol=1e-5)


def test_the_correction_equals_its_formula_written_out(rng, monkeypatch):
    monkeypatch.setattr(drift, "PENALTIES", np.array([0.3]))
    old, y = rng.normal(size=(50, 6)), np.arange(50) % 3
    before, scale = rng.normal(size=(9, 6)), rng.uniform(0.5, 2, 6)
    change = 0.3 * rng.normal(size=(9, 6))

    def shift(rows):
        penalty = np.diag(0.3 * 6 / scale**2)
        return np.linalg.solve(
            before[rows].T @ before[rows] + penalty, before[rows].T @ change[rows]
        )

    missed = np.array([change[i] - before[i] @ shift(np.arange(9) != i) for i in range(9)])
    moved = old + old @ shift(slice(None))
    found = correct(sums_of(old, y), before, before + change, scale)
    noise = 50 / 9 * missed.T @ missed
    expected = moved.T @ moved + (noise + np.diag(noise.diagonal())) / 2
    np.testing.assert_allclose(found.sums.unpack_products(), np.triu(expected), atol=1e-9)
    np.testing.assert_allclose(found.sums.totals, np.eye(3)[y].T @ moved, atol=1e-9)
    assert found.unexplained == pytest.approx(np.sqrt(np.mean((missed * scale) ** 2)))
    side = np.linalg.svd(before + change - np.mean(before + change, axis=0))[0][:, 0] > 0
    means = [np.mean(change[h] - before[h] @ shift(~h), axis=0) for h in (side, ~side)]
    assert found.misplaced == pytest.approx(np.sqrt(np.mean((means * scale) ** 2)))


def test_the_drift_sample_is_bounded_paired_and_from_the_whole_stream():
    sample, rows = drift.Sample(1), np.arange(20_000, dtype="f4")[:, None]
    for chunk in np.split(rows, 20):
        sample.add(chunk, -chunk)
    assert len(np.unique(sample.before)) == drift.MAX_EXAMPLES
    assert (sample.before == -sample.after).all() and 9_500 < sample.before.mean() < 10_500
