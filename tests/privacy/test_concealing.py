"""The parts that conceal examples, against plain NumPy. Ordinary data passes them unchanged."""

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

import gpm_tf
from gpm_tf.core.privacy import concealing
from gpm_tf.core.privacy.copies import Distinct, keep_marked
from gpm_tf.core.privacy.screening import Screen
from gpm_tf.core.subspace import Moment
from tests.helpers import low_rank, normal


def concealed(x, form):
    moment = Moment("rows", x[None]) if form == "rows" else Moment("gram", (x.T @ x)[None])
    return concealing.conceal(moment, x.sum(axis=0)[None], len(x), concealing.sum_powers(x[None]))


@hypothesis.given(st.integers(1, 8), st.floats(1e-3, 1e3), st.floats(-30, 30), st.integers(1, 199))
def test_a_column_is_rare_below_five_holders_at_any_scale(holders, scale, offset, split):
    x = (scale * ((np.arange(200) < holders) + offset)).astype("f4")[None, :, None]
    sums = concealing.sum_powers(x[:, :split]) + concealing.sum_powers(x[:, split:])
    assert concealing.mark_rare_columns(sums).item() == (holders < 5)


def test_only_sparse_data_needs_more_than_five_holders(rng):
    words = (np.arange(1000)[:, None] // 10 == np.arange(100)).astype("f4")  # Ten rows each.
    for x, rare in (words, 100), (np.c_[words[:, :3], normal(rng, 1000, 20)], 0):
        assert concealing.mark_rare_columns(concealing.sum_powers(x[None])).sum() == rare


@pytest.mark.parametrize("form", ["rows", "gram"])
def test_a_rare_column_keeps_its_two_values_and_neither_its_rows_nor_their_number(rng, form):
    x = low_rank(rng, 100, 120, 5).astype("f8") + 1
    x[:, 3], x[:, 9] = np.arange(100) == 4, 7 - 2.0 * (np.arange(100) < 3)
    recorded = concealed(x, form).expanded().values[0]
    x[:, 3], x[:, 9] = np.arange(100) > 97, 7 - 2.0 * (np.arange(100) < 2)  # Two rows each.
    covariance, rare = np.cov(x.T, bias=True), np.isin(np.arange(120), (3, 9))
    covariance *= np.outer(~rare, ~rare) | np.eye(120, dtype=bool)
    expected = 100 * (covariance + np.outer(x.mean(axis=0), x.mean(axis=0)))
    np.testing.assert_allclose(recorded, expected, atol=1e-5)


@pytest.mark.parametrize("form", ["rows", "gram"])
def test_few_rows_lose_their_weakest_directions_and_no_energy(rng, form):
    x = rng.choice([-1.0, 1.0], (60, 90))
    found, lengths = concealed(x, form), np.linalg.svd(x, compute_uv=False)
    np.testing.assert_allclose(np.linalg.svd(found.values[0], compute_uv=False), lengths[:54])
    np.testing.assert_allclose(found.energy(), np.square(x).sum())


@pytest.mark.parametrize(("dim", "rank"), [(1, 1), (8, 8), (40, 3), (40, 40), (700, 20)])
def test_ordinary_rows_all_pass_and_their_moment_is_exact(rng, dim, rank):
    x, screen = low_rank(rng, 600, dim, rank), Screen()
    blocks = [block for part in np.split(x, 6) for block in screen.add(part)] + screen.finish()
    assert len(np.vstack(blocks)) >= (600 if rank > 1 else 590) and not screen.left_out
    np.testing.assert_array_equal(concealed(x, "rows").values[0], x)


def test_a_category_that_is_rare_in_each_block_but_not_in_all_is_recorded(rng):
    x, screen = np.c_[normal(rng, 24 * 512, 5), np.arange(24 * 512) % 512 == 0], Screen()
    passed = np.vstack(screen.add(x) + screen.finish())
    assert passed[:, -1].sum() >= 12 and len(passed) + screen.left_out == len(x)


@hypothesis.given(st.lists(st.integers(0, 12), min_size=1, max_size=40), st.integers(1, 6))
def test_each_example_comes_once_in_order_and_in_whole_batches(values, size):
    x = np.array(values, "int32")
    batches = [{"a": one, "b": one.astype(str)} for one in np.split(x, range(size, len(x), size))]
    found = list(keep_marked(distinct := Distinct(batches)))
    assert [v for one in found for v in np.array(one["a"])] == list(dict.fromkeys(values))
    assert distinct.examples == len(values)
    assert all(len(one["b"]) == size for one in found[:-2])


@pytest.mark.parametrize("form", [tf.sparse.from_dense, lambda x: tf.ragged.boolean_mask(x, x > 0)])
def test_copies_are_dropped_from_sparse_and_ragged_batches_of_any_width(form):
    batches = np.array([[1, 2, 0], [3, 0, 0], [1, 2, 0]]), np.array([[3, 0], [4, 5]])
    kept = keep_marked(Distinct({"x": form(x), "y": x[:, 0]} for x in batches))
    first, second = kept
    assert type(first["x"]) is type(form(batches[0]))
    assert first["x"].values.numpy().tolist() == [1, 2, 3] and list(first["y"]) == [1, 3]
    assert second["x"].values.numpy().tolist() == [4, 5]


def test_a_fixed_batch_size_is_filled_up_with_other_examples_than_the_copies():
    x = np.array([[1, 2, 3, 4], [9, 9, 9, 9], [9, 9, 9, 1]])
    batches = keep_marked(Distinct(x), whole=True)
    assert [list(np.array(batch)) for batch in batches] == [[1, 2, 3, 4], [9, 1, 2, 3]]


def test_the_report_counts_what_is_left_out(rng):
    x = normal(rng, 300, 30)
    x[5] *= 20
    model = keras.Sequential([keras.Input((30,)), keras.layers.Dense(2)])
    report = gpm_tf.ProjectionMemory(rule="anchored").update(
        model, np.r_[x, x], outputs="regression"
    )
    assert (report.examples, report.left_out) == (600, 1) and "left out" in str(report)


def test_an_update_warns_if_concealing_leaves_much_unprotected(rng, monkeypatch):
    monkeypatch.setattr(concealing, "MAX_AXES", 10)
    model = keras.Sequential([keras.Input((100,)), keras.layers.Dense(2)])
    with pytest.warns(gpm_tf.ProtectionWarning, match="too few or too sparse"):
        gpm_tf.ProjectionMemory().update(model, normal(rng, 3, 100))


def test_drift_counts_the_directions_that_the_statistics_lack(rng, tmp_path):
    x, dense = normal(rng, 100, 300), keras.layers.Dense(50, use_bias=False, name="out")
    model, memory = keras.Sequential([keras.Input((300,)), dense]), gpm_tf.ProjectionMemory()
    memory.update(model, x)
    before, change, basis = dense.kernel.numpy(), normal(rng, 300, 50), memory.basis(dense.kernel)
    change = 0.01 * (change - basis.numpy() @ (basis.numpy().T @ change))
    dense.kernel.assign(before + change)
    memory.save(tmp_path / "m.gpm")
    drift = gpm_tf.ProjectionMemory.load(tmp_path / "m.gpm", model).drift()["out/kernel"]
    assert drift == pytest.approx(np.linalg.norm(x @ change) / np.linalg.norm(x @ before), rel=0.15)
