"""Ids that float32 cannot hold are never rehearsed as other ids."""

import keras
import numpy as np
import pytest
from keras import layers as L

from gpm_tf import GPMOptimizer

IDS = 10**9 + np.arange(20)


class Subclassed(keras.Model):
    def __init__(self, stages):
        super().__init__()
        self.stages = stages

    def call(self, x):
        for stage in self.stages:
            x = stage(x)
        return x


def functional(stages):
    return keras.Sequential([keras.Input((), dtype="int64"), *stages])


@pytest.mark.parametrize("make", [Subclassed, functional])
def test_the_old_ids_keep_their_answers(rng, make):
    keras.utils.set_random_seed(0)
    model = make([L.IntegerLookup(vocabulary=IDS), L.Embedding(21, 4), L.Dense(1)])
    model.compile(GPMOptimizer(keras.optimizers.Adam(0.05), rule="anchored"), "mse")
    old, new = rng.choice(IDS[:10], 400), rng.choice(IDS[10:], 400)
    before = model(old).numpy()
    report = model.optimizer.update_memory(model, old, 1.0)
    assert ("integers above 16,777,216" in report.rehearsal) == (make is Subclassed)
    model.fit(new, np.full(400, 2.0), epochs=5, verbose=0)
    assert np.abs(model(old) - before).max() < 0.1 and np.abs(model(new) - 2).max() < 0.5
