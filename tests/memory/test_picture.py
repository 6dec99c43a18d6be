"""The picture of the memory shows what the memory's numbers say."""

import keras
import numpy as np
import pytest

import gpm_tf
from tests.helpers import low_rank, mlp


def widths(axes):
    return [bar.get_width() for bar in axes.patches]


@pytest.mark.parametrize("count", [8, 200], ids=["fewer rows than inputs", "more"])
def test_the_panels_show_ranks_the_inputs_spectrum_and_drift(rng, count):
    model, x, memory = mlp(use_bias=False), low_rank(rng, count, 12, 5), gpm_tf.ProjectionMemory()
    ranks = list(memory.update(model, x, threshold=0.9).ranks.values())
    model.layers[0].kernel.assign(1.25 * model.layers[0].kernel)
    fullness, spectra, drift = memory.plot().axes

    np.testing.assert_allclose(widths(fullness), 2 * [ranks[0] / 12, ranks[1] / 16])
    energies = np.linalg.svd(x, compute_uv=False)[:5] ** 2
    np.testing.assert_allclose(spectra.lines[0].get_ydata(), energies / energies.sum(), rtol=1e-3)
    assert spectra.lines[0].get_markevery() == [ranks[0] - 1]
    np.testing.assert_allclose(widths(drift), [0.25, 0], atol=1e-5)


@pytest.mark.parametrize("rule", ["gpm", "sgp", "anchored"])
def test_every_kind_of_matrix_is_drawn_under_every_kind_of_rule(rng, rule):
    layers = keras.layers
    parts = layers.Embedding(30, 4), layers.DepthwiseConv1D(5), layers.LayerNormalization()
    model = keras.Sequential([keras.Input((5,), dtype="int32"), *parts, layers.Dense(2)])
    memory = gpm_tf.ProjectionMemory(rule=rule)
    memory.update(model, rng.integers(20, size=(2, 5)), outputs="regression")
    figure = memory.plot()

    fullness, spectra, drift = figure.axes
    assert [label.get_text() for label in fullness.get_yticklabels()] == list(memory.ranks())
    pale, dark = np.split(np.array(widths(fullness)), 2)
    assert (dark == pale).all() if rule == "gpm" else (dark < pale).all()
    sums = [line.get_ydata().sum() for line in spectra.lines]
    np.testing.assert_allclose(sums, [1, 1, 1], atol=1e-4)
    assert len(drift.patches) == 3


def test_without_statistics_two_panels_say_what_they_need_and_a_notebook_can_show_it(rng):
    memory = gpm_tf.ProjectionMemory(keep_statistics=False)
    with pytest.raises(ValueError, match="update_memory"):
        memory.plot()
    memory.update(mlp(), low_rank(rng, 50, 12, 3))
    figure = memory.plot()
    assert all("keep_statistics" in axes.texts[0].get_text() for axes in figure.axes[1:])
    assert figure._repr_png_().startswith(b"\x89PNG")
