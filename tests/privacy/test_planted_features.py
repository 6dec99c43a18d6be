"""A task that is rehearsed at the head gives none of its examples' features away."""

import keras
import numpy as np

import gpm_tf
from tests.helpers import outputs, spikes


def test_rows_are_no_nearer_to_recorded_examples_and_do_not_point_to_a_strange_one(rng):
    layers = keras.layers.Conv1D(64, 1, activation="relu"), keras.layers.GlobalAveragePooling1D()
    body = keras.Sequential([keras.Input((64, 4)), *layers])
    model = keras.Sequential([body, keras.layers.Dense(2, "softmax")])
    model.compile(gpm_tf.GPMOptimizer("adam", rule="anchored"), "sparse_categorical_crossentropy")
    model.optimizer.update_memory(body)
    (x, y), (held_out, _), (unseen, _) = (spikes(rng, 200, [0, 1]) for _ in range(3))
    model.fit(x, y, epochs=10, verbose=0)
    strange = np.zeros((1, 64, 4), "f4") + np.float32([0, 0, 9, -9])
    planted = [np.concatenate([inputs, strange]) for inputs in (x, held_out)]
    model.optimizer.update_memory(model, planted[0], validation=planted[1])
    task = model.optimizer.memory.live.tasks[-1]
    usual = outputs(body, unseen)
    direction = outputs(body, strange)[0] - usual.mean(axis=0)
    for stored, inputs in (task.features, x), (task.held_out, held_out):
        (made,) = stored.values(slice(None))
        recorded, other = (
            np.linalg.norm(made[:, None] - real, axis=2).min(axis=1).mean()
            for real in (outputs(body, inputs), usual)
        )
        assert recorded > 0.85 * other
        assert np.std(made @ direction) < 2 * np.std(usual @ direction)
    for public in model.optimizer.memory.live.snapshot().published().tasks:
        assert public.features is None and public.held_out is None
