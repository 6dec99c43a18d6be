"""The anchored rule's maths, against dense NumPy on the Kronecker product itself."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from gpm_tf import AnchoredRule
from gpm_tf.core import outputs
from gpm_tf.core.optimizer.spring import Spring
from gpm_tf.core.subspace import Moment, RoughAccumulator, accumulators, curvature
from gpm_tf.core.subspace.curvature import Curvature, Factor

seeds = st.integers(0, 2**32 - 1)
ONE = np.ones(1)


def gram(rng, dim):
    rows = rng.normal(size=(3 * dim, dim)) * np.geomspace(1, 0.1, dim)
    return rows.T @ rows


def truncated(matrix, rank):
    """Keeps the leading eigenvalues, and gives all others their mean."""
    values, vectors = np.linalg.eigh(matrix)
    if rank < len(values):
        values[:-rank] = values[:-rank].mean()
    return vectors * values @ vectors.T


def dense(factor):
    return factor.times(np.eye(factor.dim)[None])[0]


def spring_and_hessian(rng, dim, out, rank):
    a, g = gram(rng, dim), gram(rng, out)
    sides = (Factor.of(Moment("gram", side[None]), ONE, rank) for side in (a, g))
    ours = Spring(Curvature(*sides, np.zeros((1, dim, out)), 1), tf.constant)
    a, g = truncated(a, rank), truncated(g, rank)
    g = (1 - curvature.BLEND) * g + curvature.BLEND * np.trace(g) / out * np.eye(out)
    return ours, np.kron(a / np.trace(a), g)


@given(seeds, st.integers(1, 7), st.integers(1, 7), st.integers(1, 7), st.floats(-3, 3))
def test_a_pull_is_the_exact_proximal_step(seed, dim, out, rank, power):
    rng, gain = np.random.default_rng(seed), 10.0**power
    ours, hessian = spring_and_hessian(rng, dim, out, rank)
    distance = rng.normal(size=(1, dim, out))
    expected = np.linalg.solve(np.eye(dim * out) + gain * hessian, distance.ravel())
    found = distance - ours.pull(tf.constant(distance), tf.constant(gain, tf.float64))
    np.testing.assert_allclose(np.ravel(found), expected, atol=2e-4)


@settings(max_examples=8)
@given(seeds, st.integers(1, 4))
def test_a_pull_on_either_lora_factor_is_the_proximal_step_for_their_product(seed, rank):
    rng, gain = np.random.default_rng(seed), tf.constant(0.2, tf.float64)
    ours, hessian = spring_and_hessian(rng, 4, 3, rank)
    distance, left, right = (rng.normal(size=(1, *shape)) for shape in [(4, 3), (4, 2), (2, 3)])

    def expected(jacobian):
        stiffness = 0.2 * jacobian.T @ hessian
        identity = np.eye(len(stiffness))
        return np.linalg.solve(identity + stiffness @ jacobian, stiffness @ distance.ravel())

    distance_, left_, right_ = map(tf.constant, (distance, left, right))
    found = ours.pull_left(distance_, right_, gain)
    np.testing.assert_allclose(np.ravel(found), expected(np.kron(np.eye(4), right[0].T)), atol=1e-3)
    found = ours.pull_right(distance_, left_, gain, tf.identity, tf.identity)
    np.testing.assert_allclose(np.ravel(found), expected(np.kron(left[0], np.eye(3))), atol=1e-3)


@settings(max_examples=4)
@given(seeds)
def test_joined_springs_pull_as_each_does_alone(seed):
    rng = np.random.default_rng(seed)
    springs = [spring_and_hessian(rng, 5, 4, 3)[0] for _ in range(3)]
    distance, left, right = (rng.normal(size=(3, *shape)) for shape in [(5, 4), (5, 2), (2, 4)])
    distance[1] = 0
    gains = rng.random((3, 1, 1)) * np.reshape([1e-6, 1, 1e4], (3, 1, 1))
    given = [tf.constant(one) for one in (distance, left, right, gains)]

    def pulls(one, distance, left, right, gain):
        from_right = one.pull_right(distance, left, gain, tf.identity, tf.identity)
        return one.pull_left(distance, right, gain), from_right

    together = pulls(springs[0].join(springs[1:]), *given)
    for n, one in enumerate(springs):
        for both, alone in zip(together, pulls(one, *(x[n : n + 1] for x in given)), strict=True):
            np.testing.assert_allclose(both[n], alone[0], rtol=1e-6, atol=1e-14)


@given(seeds, st.integers(2, 9), st.integers(1, 9))
def test_tasks_merge_at_a_constant_size_and_lose_no_energy(seed, dim, rank):
    rng, factor, expected = np.random.default_rng(seed), None, np.zeros((dim, dim))
    for scale in 1.0, 0.01, 30.0:
        task = gram(rng, dim)
        factor = Factor.of(Moment("gram", task[None]), scale * ONE, rank, factor)
        expected = truncated(expected + scale * task, rank)
        assert factor.vectors.shape == (1, dim, min(dim, rank))
    np.testing.assert_allclose(dense(factor), expected, atol=1e-4 * np.trace(expected))


def test_a_wide_matrix_keeps_its_leading_directions_without_its_whole_moment(rng, monkeypatch):
    monkeypatch.setattr(accumulators, "GRAM_MAX_DIM", 8)
    monkeypatch.setattr(accumulators, "BLOCK_ROWS", 64)
    monkeypatch.setattr(curvature, "EXACT_MAX_DIM", 8)
    rows = rng.normal(size=(1, 500, 80)) * np.r_[9, 7, 5, 4, np.full(76, 0.3)]
    total = RoughAccumulator(1, 80, False, 4)
    total.add(rows)
    assert total.moment().values.shape == (1, 8, 80)
    expected = truncated(rows[0].T @ rows[0], 4)
    found = dense(Factor.of(total.moment(), ONE, 4))
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)


def covariance_of_errors(row, kind):
    values = tf.constant(np.tile(np.float32(row), (60_000, 1)))
    drawn = outputs.draw_output_gradients(values, kind, 1.0, None, np.random.default_rng(0))
    assert np.abs(drawn.mean(axis=0)).max() < 0.01
    return drawn.T @ drawn / len(drawn)


def test_random_errors_have_the_curvature_of_the_loss_as_their_covariance():
    logits = np.array([0.3, 0.0, -1.0, 0.1])
    p = np.exp(logits) / np.exp(logits).sum()
    found = covariance_of_errors(logits, "logits")
    np.testing.assert_allclose(found, np.diag(p) - np.outer(p, p), atol=0.005)
    np.testing.assert_allclose(covariance_of_errors([5, -2], "regression"), np.eye(2), atol=0.01)


@pytest.mark.parametrize("kind", ["logits", "sigmoid_logits"])
def test_a_sure_prediction_takes_the_curvature_of_the_bounding_parabola(kind):
    found = covariance_of_errors([12.0, 0.0] if kind == "logits" else [12.0], kind)
    assert found[0, 0] == pytest.approx(np.tanh(6) / 24, rel=0.01)


@pytest.mark.parametrize(
    "settings", [{"strength": bad} for bad in (0, -1, np.nan, "1", True)] + [{"interval": 0}]
)
def test_wrong_settings_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        AnchoredRule(**settings)
