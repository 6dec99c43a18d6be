"""Stand-ins that are drawn from a task's moments: what they describe, and what they hide."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpm_tf.core.anchored import gaussians, stand_ins
from gpm_tf.core.anchored.encoding import Encoding
from gpm_tf.core.anchored.reservoir import Reservoir
from gpm_tf.core.anchored.stand_ins import Leaf, Place
from gpm_tf.core.privacy.ids import Ids
from gpm_tf.core.privacy.limits import MIN_EXAMPLES
from gpm_tf.core.privacy.screening import find_unexposed
from tests.helpers import ROOT


def fitted(rows, dtype="float32", known=()):
    place, rng = Place("", (Leaf(rows.shape[1:], dtype),), "0"), np.random.default_rng(0)
    conceal = functools.partial(Ids(list(known)).conceal, rng=rng)
    encoding = Encoding(place, (rows.astype(place.leaves[0].storage),), conceal, bool(known))
    strata = [(find_unexposed(encoding.rows), 1.0)]
    return encoding, gaussians.fit(encoding.rows, encoding.gaps, encoding.columns, strata, rng)


def drawn(rows, dtype="float32", count=4000, known=()):
    encoding, mixture = fitted(rows, dtype, known)
    return encoding.decode(mixture.draw(count, np.random.default_rng(0)))[0]


def test_draws_have_the_mean_and_the_covariance_of_the_inputs_in_any_units(rng):
    units = np.array([1e-3, 1, 1, 1, 1, 1e4])
    rows = rng.normal(size=(3000, 6)) @ rng.normal(size=(6, 6))
    rows += 5 * rng.integers(2, size=(3000, 1))
    made = stand_ins.shorten(drawn(rows * units)).astype("f8") / units
    np.testing.assert_allclose(made.mean(axis=0), rows.mean(axis=0), atol=0.1)
    assert np.linalg.norm(np.cov(made.T) - np.cov(rows.T)) < 0.06 * np.linalg.norm(np.cov(rows.T))


@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=9), st.integers(0, 2**16))
def test_any_first_part_of_interleaved_rows_has_each_groups_share(weights, seed):
    counts = stand_ins.apportion(weights, 1000, np.random.default_rng(seed))
    shares = np.array(weights) / sum(weights)
    assert counts.sum() == 1000 and np.abs(counts - 1000 * shares).max() <= 1
    groups = np.repeat(np.arange(len(counts)), counts)[stand_ins.interleave(counts, counts)]
    assert np.abs(np.bincount(groups[:100], minlength=len(counts)) - 100 * shares).max() < 3


def test_a_sample_is_uniform_within_each_class_and_has_all_of_a_rare_one(rng):
    place, numbers = Place("", (Leaf((), "int32"),), "0"), np.arange(60_000)
    reservoir = Reservoir(0, rng)
    for batch in np.split(numbers, 100):
        reservoir.add((batch,), np.where(batch % 1000 == 0, 2, batch % 2), place)
    classes, (sample,) = reservoir.sample(place)
    assert np.bincount(classes).tolist() == [8162, 8162, 60] and len(set(sample)) == len(sample)
    np.testing.assert_allclose(np.histogram(sample, 4)[0] / len(sample), 0.25, atol=0.02)


def test_draws_are_no_nearer_to_recorded_images_than_to_held_out_ones():
    images = np.load(ROOT / "gpm_tf/benchmarks/sample/fashion_mnist_sample.npz")["x_train"]
    recorded, held_out = images[:4000].reshape(2, 2000, -1) / 255
    assert min(fitted(recorded)[1].shares) * 2000 > MIN_EXAMPLES - 0.5
    draws = drawn(recorded, count=3000)
    squares = np.square(draws).sum(axis=1, keepdims=True)
    near, far = (
        np.sqrt((squares + np.square(one).sum(axis=1) - 2 * draws @ one.T).min(axis=1))
        for one in (recorded, held_out)
    )
    assert near.mean() > 0.98 * far.mean()
    assert np.quantile(near, 0.02) > 0.95 * np.quantile(far, 0.02)


def test_an_example_that_stands_out_leaves_no_trace(rng):
    rows = rng.normal(size=(300, 50))
    rows[0] = secret = 30 * rng.normal(size=50)
    along = secret / np.linalg.norm(secret)
    for group in fitted(rows)[1].gaussians:
        assert np.abs(group.directions @ along).max() < 1.5 and abs(group.mean @ along) < 1
        assert np.abs(group.margins).max() < 4


@pytest.mark.parametrize("first", [0, 400_000_000, 2**60])
def test_only_common_categories_are_drawn_and_as_often_as_they_came(rng, first):
    ids = first + rng.choice([3, 70, 900], 2000, p=[0.6, 0.3, 0.1])
    ids[:3] = first + 555
    rows = np.c_[ids, rng.integers(2, size=2000)]
    values, counts = np.unique(drawn(rows, "int64")[:, 0], return_counts=True)
    assert (values - first).tolist() == [3, 70, 900]
    np.testing.assert_allclose(counts / 4000, [0.6, 0.3, 0.1], atol=0.04)


def test_rare_ids_are_drawn_only_if_the_model_shows_them_anyway(rng):
    ids = rng.choice(500_000, 1000, replace=False).repeat(2)[:, None]
    assert np.isin(drawn(ids, "int32"), ids).mean() < 0.02
    made = drawn(ids, "int32", known=[np.unique(ids)])
    assert np.isin(made, ids).all() and len(np.unique(made)) > 600


def test_rare_whole_numbers_that_are_no_ids_keep_their_correlations(rng):
    age = rng.integers(20, 70, 2000)
    rows = np.c_[age, 1000 * age + rng.integers(20_000, size=2000)]
    assert np.corrcoef(drawn(rows, "int32").T)[0, 1] == pytest.approx(0.93, abs=0.03)


@pytest.mark.parametrize(("vector", "padding"), [((), 0), ((1,), 0), ((3,), 0), ((2,), -1)])
def test_padding_stays_at_the_end_of_a_sequence(rng, vector, padding):
    """The series are never negative, so many of their draws are clipped to 0."""
    rows = rng.exponential(size=(500, 10, *vector)) if vector else rng.integers(1, 9, (500, 10))
    is_padding = np.arange(10) >= rng.integers(2, 11, (500, 1))
    rows[is_padding] = padding
    made = drawn(rows, "float32" if vector else "int32")
    padded = (made == padding).reshape(4000, 10, -1).all(axis=2)
    assert (padded[:, 1:] >= padded[:, :-1]).all() and not padded[:, :2].any()
    assert abs(padded.mean() - is_padding.mean()) < 0.05
    assert made[~padded].mean() == pytest.approx(rows[~is_padding].mean(), rel=0.1)


def test_one_hot_and_binary_columns_beside_numbers_are_drawn_as_such(rng):
    kind, number = rng.choice(4, 4000, p=[0.5, 0.3, 0.15, 0.05]), rng.normal(size=4000)
    rows = np.column_stack(
        [number + 2 * (kind == 1), number > 0.5, np.eye(4)[kind], np.eye(2)[kind % 2]]
    )
    made = drawn(rows)
    assert fitted(rows)[0].columns.choices == [slice(2, 6), slice(6, 8)]
    assert np.isin(made[:, 1:], (0, 1)).all() and (made[:, 2:].sum(axis=1) == 2).all()
    np.testing.assert_allclose(made.mean(axis=0), rows.mean(axis=0), atol=0.05)
    np.testing.assert_allclose(np.corrcoef(made.T), np.corrcoef(rows.T), atol=0.1)


def test_no_rare_id_and_no_rare_column_is_drawn(rng):
    rows = np.c_[rng.integers(1, 9, (120, 3)), np.zeros(120)]
    rows[:3, 1:] = 12, 13, 1
    made = drawn(rows, "int32")
    assert made[:, 1:3].max(axis=0).tolist() == [8, 8] and not made[:, 3].any()
