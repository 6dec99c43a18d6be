"""The soft rules, against their formulas in NumPy."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from gpm_tf.core.optimizer.projection import Projector
from gpm_tf.core.subspace import Moment, Rule, ScaledRule, Subspace, rules
from gpm_tf.methods.covariance import CovarianceRule
from tests.helpers import normal, paper_rule

seeds = st.integers(0, 2**31)


def tasks_of(seed, count, rows, dim=8):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(rows, dim)) * rng.uniform(0.1, 3, dim) for _ in range(count)]


def grow(rule, tasks, threshold):
    subspace = Subspace.empty(1, tasks[0].shape[1], False)
    for rows in tasks:
        moment = Moment("rows", rows[None])
        subspace = rule.grown(
            subspace, moment.expanded() if len(rows) > 8 else moment, threshold, None
        )
    return subspace


def matrix_of(projector):
    return projector.columns(tf.eye(projector.subspace.dim)[None])[0].numpy()


@given(seeds, st.integers(1, 4), st.integers(1, 20), st.sampled_from([0.01, 1.0]))
def test_the_covariance_rule_is_the_inverse_of_the_summed_moments(seed, count, rows, alpha):
    tasks = tasks_of(seed, count, rows)
    summed = sum(8 * x.T @ x / np.sum(x**2) for x in tasks)
    subspace = grow(CovarianceRule(alpha), tasks, 1.0)
    assert subspace.is_orthonormal()
    expected = np.linalg.inv(np.eye(8) + summed / alpha)
    np.testing.assert_allclose(matrix_of(Projector(subspace, tf.constant)), expected, atol=1e-4)


@given(seeds, st.integers(1, 4), st.integers(2, 20), st.sampled_from([1.0, 10.0]))
def test_the_scaled_rule_follows_its_paper(seed, count, rows, alpha):
    tasks, basis, importance = tasks_of(seed, count, rows), np.zeros((8, 0)), np.zeros(0)
    for x in tasks:
        old, basis = basis, paper_rule(basis, x, 0.8)
        residual = np.linalg.svd(x - x @ old @ old.T, compute_uv=False)
        added = basis.shape[1] - old.shape[1]
        lengths = np.concatenate([np.linalg.norm(x @ old, axis=0), residual[:added]])
        gained = (alpha + 1) * lengths / (alpha * lengths + lengths.max())
        importance = np.minimum(1, np.pad(importance, (0, added)) + gained)
    found = matrix_of(Projector(grow(ScaledRule(alpha), tasks, 0.8), tf.constant))
    np.testing.assert_allclose(found, np.eye(8) - basis * importance @ basis.T, atol=1e-4)


@pytest.mark.parametrize(
    ("dim", "rank", "route"), [(9, 9, "dense"), (200, 30, "basis"), (200, 170, "dense")]
)
def test_every_soft_route_and_its_root(rng, dim, rank, route):
    basis = np.linalg.qr(normal(rng, dim, dim)).Q[:, :rank]
    importance = rng.uniform(size=rank)
    ours = Projector(Subspace(basis[None], importance[None]), tf.constant)
    expected, root = np.eye(dim) - basis * importance @ basis.T, matrix_of(ours.root)
    assert ours.route == route
    np.testing.assert_allclose(matrix_of(ours), expected, atol=1e-5)
    np.testing.assert_allclose(root @ root, expected, atol=1e-5)


def test_a_lookup_table_has_an_importance_per_row():
    counts = Moment("counts", np.array([[3.0, 0, 1, 0]]))
    table = CovarianceRule(1.0).grown(Subspace.empty(1, 4, True), counts, 1.0, None)
    np.testing.assert_allclose(table.importance, [[0.75, 0, 0.5, 0]])
    sparse = tf.IndexedSlices(tf.ones((2, 1)), tf.constant([2, 1]), tf.constant([4, 1]))
    assert Projector(table, tf.constant).table(sparse).values.numpy().tolist() == [[0.5], [1]]


def test_with_a_fixed_bias_the_kernel_is_held_by_its_own_block_of_the_moment():
    (x,) = tasks_of(0, 1, 20)
    part = grow(CovarianceRule(0.5), [x], 1.0).restrict(slice(0, -1))
    expected = np.linalg.inv(np.eye(7) + 16 * x[:, :7].T @ x[:, :7] / np.sum(x**2))
    np.testing.assert_allclose(matrix_of(Projector(part, tf.constant)), expected, atol=1e-4)


def test_a_change_of_rule_never_weakens_a_direction():
    first, second = tasks_of(0, 2, 3)
    moment = Moment("rows", second[None])
    hard, soft = grow(Rule(), [first], 1.0), grow(CovarianceRule(), [first], 1.0)
    assert Rule().grown(soft, moment, 1.0, None).importance is None
    for rule in (ScaledRule(), CovarianceRule()):
        free = matrix_of(Projector(rule.grown(hard, moment, 1.0, None), tf.constant))
        np.testing.assert_allclose(first @ free, 0, atol=1e-4)


@pytest.mark.parametrize("rule", [ScaledRule(), CovarianceRule()])
def test_inputs_of_zero_give_finite_importances(rule):
    subspace = grow(rule, [np.zeros((3, 8)), np.ones((3, 8)), np.zeros((3, 8))], 1.0)
    assert subspace.ranks.tolist() == [1] and 0 < subspace.importance[0, 0] <= 1


@pytest.mark.parametrize("alpha", [0, -1, float("nan"), "1", [1, None], {0: 1}])
def test_a_wrong_alpha_is_refused(alpha):
    with pytest.raises(ValueError, match="alpha"):
        CovarianceRule(alpha)


def test_an_unknown_rule_lists_the_known_ones():
    with pytest.raises(ValueError, match="sgp"):
        rules.get("soft")
