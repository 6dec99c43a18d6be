"""The moments of a task's inputs: what they describe, what they hide, and how large they get."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpm_tf.anchored import moments, pools
from gpm_tf.anchored.pools import Layout, Leaf, Pool
from gpm_tf.privacy.limits import MIN_EXAMPLES
from tests.helpers import ROOT


def fitted(rows, dtype="float32"):
    layout = Layout((Leaf(rows.shape[1:], dtype),), 0)
    return moments.fitted(layout, moments.usable(rows.astype("f4")), np.random.default_rng(0))


def drawn(pool, count=4000, step=0):
    return pools.draw([(pool, 1.0)], count, np.random.default_rng(step))


def moments_of(pool):
    """The mean and each column's variance, over the whole mixture."""
    weights = pool.shares / pool.shares.sum()
    mean = weights @ pool.means
    within = np.square(pool.directions).sum(axis=1) + np.square(pool.margins[:, 0])
    return mean, weights @ (within + np.square(pool.means - mean))


def test_draws_have_the_mean_and_the_covariance_of_the_inputs_in_any_units(rng):
    units = np.array([1e-3, 1, 1, 1, 1, 1e4])
    rows = rng.normal(size=(3000, 6)) @ rng.normal(size=(6, 6)) + 5 * rng.integers(
        2, size=(3000, 1)
    )
    pool = fitted(rows * units)
    found = drawn(pool) / units
    np.testing.assert_allclose(found.mean(axis=0), rows.mean(axis=0), atol=0.1)
    assert np.linalg.norm(np.cov(found.T) - np.cov(rows.T)) < 0.06 * np.linalg.norm(np.cov(rows.T))
    assert (
        np.array_equal(drawn(pool, 8), drawn(pool, 8))
        and (drawn(pool, 8) != drawn(pool, 8, 1)).any()
    )


@given(st.integers(0, 2**16), st.integers(1, 5))
def test_merging_keeps_the_mean_and_the_variances_within_the_budget(seed, room):
    rng = np.random.default_rng(seed)
    means, directions = rng.normal(size=(6, 5)), rng.normal(size=(6, 2, 5))
    arrays = rng.random(6) + 0.1, means, directions, rng.random((6, 3, 5)), np.zeros((6, 0, 16))
    pool = Pool("drawn", Layout((Leaf((5,), "float32"),), 0), *(a.astype("f4") for a in arrays))
    small = moments.reduced(pool, room, rng)
    assert sum(array.size for array in small.arrays.values()) == 31 * room
    np.testing.assert_allclose(small.shares.sum(), pool.shares.sum(), rtol=1e-5)
    np.testing.assert_allclose(moments_of(small), moments_of(pool), rtol=1e-3, atol=1e-4)


def test_kept_rows_are_thinned_by_their_shares(rng):
    rows = np.repeat([[0.0], [1.0]], [90, 30], axis=0)
    kept = moments.reduced(Pool("kept", None, np.repeat([1 / 90, 1 / 30], [90, 30]), rows), 20, rng)
    assert len(kept.shares) == 20 and kept.shares @ kept.means == pytest.approx(1)


def test_draws_are_no_nearer_to_recorded_images_than_to_held_out_ones():
    images = np.load(ROOT / "gpm_tf/benchmarks/sample/fashion_mnist_sample.npz")["x_train"]
    recorded, held_out = images[:4000].reshape(2, 2000, -1) / 255
    pool = fitted(recorded)
    assert pool.shares.min() * 2000 > MIN_EXAMPLES - 0.5
    draws = drawn(pool, 3000)
    squares = np.square(draws).sum(axis=1, keepdims=True)
    near, far = (
        np.sqrt((squares + np.square(one).sum(axis=1) - 2 * draws @ one.T).min(axis=1))
        for one in (recorded, held_out)
    )
    assert near.mean() > 0.98 * far.mean() and np.quantile(near, 0.02) > 0.95 * np.quantile(
        far, 0.02
    )


def test_an_example_that_stands_out_leaves_no_trace(rng):
    rows = rng.normal(size=(300, 50))
    rows[0] = secret = 30 * rng.normal(size=50)
    pool, along = fitted(rows), secret / np.linalg.norm(secret)
    assert np.abs(pool.directions @ along).max() < 1.5 and np.abs(pool.means @ along).max() < 1
    assert np.abs(pool.margins).max() < 4


def test_only_common_categories_are_drawn_and_as_often_as_they_came(rng):
    rows = np.c_[rng.choice([3, 70, 900], 2000, p=[0.6, 0.3, 0.1]), rng.integers(2, size=2000)]
    rows[:3, 0] = 555
    values, counts = np.unique(drawn(fitted(rows, "int32"))[:, 0], return_counts=True)
    assert values.tolist() == [3, 70, 900]
    np.testing.assert_allclose(counts / 4000, [0.6, 0.3, 0.1], atol=0.04)


def test_padding_stays_at_the_end_of_a_sequence(rng):
    rows = rng.integers(1, 9, (500, 10)) * (np.arange(10) < rng.integers(2, 10, (500, 1)))
    pool = fitted(rows, "int32")
    zeros = drawn(pool) == 0
    assert (zeros[:, 1:] >= zeros[:, :-1]).all() and abs(zeros.mean() - np.mean(rows == 0)) < 0.05
    assert dataclasses.astuple(pool.layout.leaves[0]) == ((10,), "int32", True, True, False, ())


def test_one_hot_and_binary_columns_beside_numbers_are_drawn_as_such(rng):
    kind, number = rng.choice(4, 4000, p=[0.5, 0.3, 0.15, 0.05]), rng.normal(size=4000)
    rows = np.column_stack(
        [number + 2 * (kind == 1), number > 0.5, np.eye(4)[kind], np.eye(2)[kind % 2]]
    )
    pool = fitted(rows)
    made = drawn(pool)
    assert pool.layout.leaves[0].choices == ((1, 2), (2, 6), (6, 8))
    assert np.isin(made[:, 1:], (0, 1)).all() and (made[:, 2:].sum(axis=1) == 2).all()
    np.testing.assert_allclose(made.mean(axis=0), rows.mean(axis=0), atol=0.05)
    np.testing.assert_allclose(np.corrcoef(made.T), np.corrcoef(rows.T), atol=0.1)


def test_no_limit_is_a_rare_id_and_no_rare_column_is_kept(rng):
    rows = np.c_[rng.integers(1, 9, (120, 3)), np.zeros(120)]
    rows[:3, 1:] = 12, 13, 1
    pool = moments.fitted(Layout((Leaf((4,), "int32"),), 0), rows.astype("f4"), rng)
    assert not np.isin([12, 13], pool.margins).any() and pool.margins[:, 2, 1:3].min() > 7
    assert not pool.means[:, 3].any() and not pool.margins[:, :, 3].any()
