"""The arithmetic of rehearsal at the head, against plain NumPy."""

import keras
import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st

from gpm_tf.core.anchored import objective
from gpm_tf.core.anchored.at_head import recent, refitting, rows
from gpm_tf.core.anchored.at_head.classifier import Classifier
from tests.helpers import normal


def test_draws_have_each_class_its_mean_its_spread_and_its_share(rng):
    groups = {1: normal(rng, 2000, 6) + 3, 4: normal(rng, 2000, 6) * np.arange(6, dtype="f4")}
    drawn = rows.draw(groups, np.array([0, 3, 0, 0, 1]), 2.0, rng)
    own = objective.TUNING.own_covariance
    pooled = np.mean([group.var(axis=0) for group in groups.values()], axis=0)
    assert np.mean(drawn.labels[:40] == 1) == pytest.approx(0.75, abs=0.03)
    for label, group in groups.items():
        made = drawn.features[drawn.labels == label]
        expected = 2 * np.sqrt(own * group.var(axis=0) + (1 - own) * pooled)
        np.testing.assert_allclose(made.mean(axis=0), group.mean(axis=0), atol=1e-4)
        np.testing.assert_allclose(made.std(axis=0), expected, rtol=0.3)


def test_rows_follow_an_affine_drift_and_gain_what_it_misses_as_noise(rng):
    matrix = np.eye(5) + 0.3 * normal(rng, 5, 5)
    before, old = normal(rng, 800, 5), normal(rng, 4000, 5) + 2
    after = before @ matrix + 1 + 0.2 * normal(rng, 800, 5)
    stored = rows.Labelled(old, np.zeros(4000, int)).stored("body", ("head", 0))
    errors = rows.Drift(before, after).move(stored, rng).features - (old @ matrix + 1)
    assert np.abs(errors.mean(axis=0)).max() < 0.06
    assert errors.std(axis=0) == pytest.approx(0.2, rel=0.15)


def test_a_refitted_head_is_the_penalised_logistic_regression_on_whitened_rows(rng, monkeypatch):
    monkeypatch.setattr(refitting, "ITERATIONS", 300)
    tuning = objective.TUNING
    labels = np.arange(600) % 3
    x = (normal(rng, 600, 4) + np.eye(4, dtype="f4")[labels]) @ normal(rng, 4, 4) + 5
    weights = np.repeat([1.0, 3.0], 300)
    parts = [(rows.Labelled(x[s], labels[s]), weights[s][0]) for s in np.split(np.arange(600), 2)]
    kernel, bias = (tuning.head_temperature * a for a in refitting.fit_head(parts, 3, rng))
    residuals = x - np.array([x[labels == label].mean(axis=0) for label in range(3)])[labels]
    within = residuals.T @ residuals / 600
    shrunk = within + tuning.shrinkage * np.trace(within) / 4 * np.eye(4)
    errors = scipy.special.softmax(x @ kernel + bias, axis=1) - np.eye(3)[labels]
    errors *= weights[:, None] / weights.sum()
    np.testing.assert_allclose(errors.sum(axis=0), 0, atol=1e-3)
    penalty = tuning.head_decay * shrunk @ kernel
    np.testing.assert_allclose((x - x.mean(axis=0)).T @ errors, -penalty, atol=3e-3)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.integers(-1, 2), min_size=6, max_size=6), min_size=1, max_size=8))
def test_the_ring_has_each_classs_latest_rows(batches):
    layer = keras.layers.Dense(3)
    layer.build((None, 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recent, "MOST_ROWS", 8)
        ring = recent.Recent(Classifier(layer, "logits"))
    labels = np.array(batches, "int32")
    numbers = np.arange(labels.size, dtype="f4").reshape(*labels.shape, 1)
    for own, values in zip(labels, numbers, strict=True):
        batch = map(keras.ops.convert_to_tensor, (values, -values, own, np.full(6, 2, "f4")))
        ring.add(ring.addition(*batch))
    expected = {c: numbers[labels == c][-8:, 0].tolist() for c in range(3) if c in labels}
    assert {c: group[:, 0].tolist() for c, group in ring.by_class().items()} == expected
    assert ring.shares.tolist() == [2 * np.sum(labels == c) for c in range(3)]
