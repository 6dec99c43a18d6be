import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from gpm_tf.core.backend import backend
from gpm_tf.core.optimizer.projection import Projector
from gpm_tf.core.subspace import Accumulator, History, Moment, Subspace, TooLargeError
from gpm_tf.core.subspace.spectra import spectrum
from tests.helpers import low_rank, normal, paper_rule, projector

seeds = st.integers(0, 2**16)


def moment_of(rows, batch=7, bias=False):
    accumulator = Accumulator(1, rows.shape[1], bias)
    for start in range(0, len(rows), batch):
        accumulator.add(rows[start : start + batch])
    return accumulator.moment()


def empty(dim):
    return Subspace.empty(1, dim, False)


def decaying(rng, count, dim):
    rotation = np.linalg.qr(rng.normal(size=(dim, dim))).Q
    return (rng.normal(size=(count, dim)) * 0.7 ** np.arange(dim)) @ rotation


@given(seeds, st.integers(2, 20), st.integers(1, 60), st.floats(0.3, 0.999))
def test_growth_equals_the_papers_rule(seed, dim, count, threshold):
    rng = np.random.default_rng(seed)
    subspace, expected = empty(dim), np.zeros((dim, 0))
    for _ in range(3):
        rows = decaying(rng, count, dim)
        subspace = subspace.grown(moment_of(rows), threshold)
        expected = paper_rule(expected, rows, threshold)
        assert subspace.ranks[0] == expected.shape[1]
        assert subspace.share(moment_of(rows)) >= threshold - 1e-6
        np.testing.assert_allclose(projector(subspace.basis[0]), projector(expected), atol=1e-4)


@given(seeds, st.integers(1, 40), st.integers(1, 50), st.booleans())
def test_the_moment_does_not_depend_on_batching(seed, count, batch, bias):
    rows = np.random.default_rng(seed).normal(size=(count, 9))
    whole = np.hstack([rows, np.ones((count, 1))]) if bias else rows
    moment = moment_of(rows, batch, bias)
    np.testing.assert_allclose(moment.expanded().values[0], whole.T @ whole, atol=1e-10)


@pytest.mark.parametrize("count", [30, 400])
def test_the_eigensolver_finds_the_subspace_of_the_svd(rng, count):
    rows = rng.normal(size=(count, 200)) * 0.97 ** np.arange(200)
    _, lengths, directions = np.linalg.svd(rows, full_matrices=False)
    energies, vectors = spectrum(moment_of(rows))
    np.testing.assert_allclose(lengths**2, energies[0], atol=1e-9)
    np.testing.assert_allclose(
        projector(directions[:25].T), projector(vectors[0, :, :25]), atol=1e-9
    )


def test_a_dominant_direction_is_kept():
    assert empty(2).grown(moment_of(np.diag([10.0, 1.0])), 0.97).ranks[0] == 1


@pytest.mark.parametrize("count", [5, 500])
@pytest.mark.parametrize("dim", [6, 300])
@pytest.mark.parametrize("rank", [0, 1, 4])
def test_degenerate_inputs_give_their_numerical_rank(rng, count, dim, rank):
    rows = low_rank(rng, count, dim, rank) if rank else np.zeros((count, dim), "f4")
    moment = moment_of(np.vstack([rows, rows]), batch=64)
    subspace = empty(dim).grown(moment, 1.0)
    assert subspace.ranks[0] == rank and subspace.is_orthonormal()
    assert subspace.grown(moment, 1.0).ranks[0] == rank


def test_a_hundred_tasks_leave_the_basis_orthonormal_and_old_columns_alone(rng):
    subspace = empty(150)
    for _ in range(100):
        old = subspace.basis
        subspace = subspace.grown(moment_of(low_rank(rng, 8, 150, 2)), 0.999)
        np.testing.assert_array_equal(subspace.basis[:, :, : old.shape[2]], old)
    basis = subspace.basis[0].astype("f8")
    assert basis.shape[1] > 140
    np.testing.assert_allclose(basis.T @ basis, np.eye(basis.shape[1]), atol=1e-6)


def test_groups_grow_apart(rng):
    rows = np.stack([low_rank(rng, 20, 6, rank) for rank in (1, 4, 2)]).astype("f8")
    subspace = Subspace.empty(3, 6, False).grown(Moment("gram", rows.mT @ rows), 1.0)
    assert subspace.ranks.tolist() == [1, 4, 2] and subspace.is_orthonormal()


def test_a_lookup_table_protects_its_most_frequent_rows():
    counts = Moment("counts", np.array([[1.0, 0, 60, 30, 9]]))
    table = Subspace.empty(1, 5, True)
    assert table.grown(counts, 0.9).basis.tolist() == [[0, 0, 1, 1, 0]]
    assert table.grown(counts, 1.0).basis.tolist() == [[1, 0, 1, 1, 1]]


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize(
    ("dim", "rank", "route"),
    [
        (9, 0, "nothing"),
        (9, 9, "full"),
        (9, 4, "dense"),
        (200, 30, "basis"),
        (200, 170, "complement"),
    ],
)
def test_every_route_is_the_same_projection(rng, monkeypatch, dim, rank, route, tf32):
    monkeypatch.setattr(backend, "rounds", lambda: tf32)
    basis = np.linalg.qr(rng.normal(size=(dim, dim))).Q[:, :rank].astype("f4")
    ours, matrix = Projector(Subspace(basis[None]), tf.constant), normal(rng, 1, dim, 5)
    expected = matrix[0] - projector(basis) @ matrix[0]
    assert ours.route == route
    np.testing.assert_allclose(ours.columns(tf.constant(matrix))[0], expected, atol=1e-5)
    np.testing.assert_allclose(ours.rows(tf.constant(matrix.mT))[0], expected.T, atol=1e-5)


@pytest.mark.parametrize(("capability", "count"), [((8, 6), 6), ((7, 5), 1)])
def test_products_are_made_of_pieces_on_gpus_that_round_to_tf32(monkeypatch, capability, count):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["a GPU"])
    details = {"compute_capability": capability}
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda gpu: details)
    ours = Projector(Subspace(np.eye(9, 4, dtype="f4")[None]), tf.constant)
    for method, shape in (ours.columns, (1, 9, 2)), (ours.rows, (1, 2, 9)):
        graph = tf.function(method).get_concrete_function(tf.zeros(shape)).graph
        products = [op for op in graph.get_operations() if "MatMul" in op.type]
        assert [op.outputs[0].dtype for op in products] == [tf.float32] * count


@given(seeds, st.integers(1, 4), st.integers(2, 30))
def test_history_gives_the_exact_drift_over_all_tasks(seed, tasks, count):
    rng = np.random.default_rng(seed)
    history, seen, weights = None, [], rng.normal(size=(1, 8, 3))
    for _ in range(tasks):
        rows = rng.normal(size=(count, 8))
        history = History.of(moment_of(rows), weights, history)
        seen.append((rows, rows @ weights[0]))
        weights = weights + 0.3 * rng.normal(size=weights.shape)
    change = sum(np.sum((rows @ weights[0] - then) ** 2) for rows, then in seen)
    size = sum(np.sum(then**2) for _, then in seen)
    assert history.drift(weights) == pytest.approx((change / size) ** 0.5)


def test_history_holds_no_example(rng):
    rows = rng.normal(size=(5, 40))
    kept = History.of(moment_of(rows), np.zeros((1, 40, 1))).moment.values[0]
    cosines = kept @ rows.T / np.outer(np.linalg.norm(kept, axis=1), np.linalg.norm(rows, axis=1))
    assert np.abs(cosines).max() < 0.99


def test_statistics_past_the_limit_are_refused_before_they_are_held():
    with pytest.raises(TooLargeError, match="2 GiB"):
        Accumulator(1, 100_000).add(np.broadcast_to(0.0, (5000, 100_000)))


@pytest.mark.parametrize("decay", [0.9, 0.985, 1.0])
@pytest.mark.parametrize("form", ["gram", "rows"])
def test_a_wide_matrix_reaches_the_threshold_with_its_leading_directions(decay, form, rng):
    rotation, energies = np.linalg.qr(rng.normal(size=(1100, 1024))).Q, decay ** np.arange(1024)
    rows = np.linalg.qr(rng.normal(size=(1024, 1024))).Q @ (rotation * energies**0.5).T
    moment = Moment(form, (rows if form == "rows" else rows.T @ rows)[None])
    old = Subspace(rotation[None, :, :3].astype("float32"))
    ours, covered = old.grown(moment, 0.9), np.cumsum(energies) / energies.sum()
    fewest = np.searchsorted(covered, 0.9) + 1
    assert ours.is_orthonormal() and ours.share(moment) >= 0.9 - 1e-6
    assert fewest <= ours.ranks[0] <= 1.02 * fewest + 1


@pytest.mark.parametrize("scale", [1.0, 1e25])
def test_sums_of_float32_rows_keep_the_variance_beside_a_large_offset(rng, scale):
    rows = ((normal(rng, 600, 8) + 1e4) * scale).astype("f4")
    total = Accumulator(1, 8, bias=True)
    for block in np.split(rows, 3):
        total.add(block, 2.0)
    wide = np.c_[rows.astype("f8"), np.ones(600)]
    found = total.moment().values[0]
    np.testing.assert_allclose(
        found[:8, :8], 2 * (wide.T @ wide)[:8, :8], rtol=0, atol=0.05 * scale**2
    )
    np.testing.assert_allclose(found[8], 2 * wide.sum(axis=0), rtol=1e-12)
