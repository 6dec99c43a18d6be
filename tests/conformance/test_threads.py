"""A model goes on serving other threads while it is recorded."""

import concurrent.futures
import threading

import keras
import numpy as np
import pytest
from keras import layers as L

from gpm_tf import GPMOptimizer
from tests.helpers import BACKEND, normal, outputs


@pytest.mark.parametrize("rule", ["gpm", "anchored"])
@pytest.mark.parametrize("way", ["predict", "call"])
def test_what_other_threads_ask_is_answered_and_not_recorded(rng, rule, way):
    layers = L.Dense(8, "tanh", use_bias=False), L.Dense(3, "softmax")
    model = keras.Sequential([keras.Input((6,)), *layers])
    model.compile(GPMOptimizer("sgd", rule=rule), "sparse_categorical_crossentropy")
    x, theirs = normal(rng, 2, 256, 6) * np.repeat(np.eye(2, dtype="f4"), 3, axis=1)[:, None]
    expected, answers = outputs(model, theirs), []
    asked, done = threading.Event(), threading.Event()

    def serve():
        while not done.is_set():
            asked.set()
            answers.append(
                model.predict(theirs, 256, verbose=0)
                if way == "predict"
                else outputs(model, theirs)
            )

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        serving = pool.submit(serve)
        asked.wait()
        try:
            report = model.optimizer.update_memory(model, x, 1.0, batch_size=16)
        finally:
            done.set()
        serving.result()
    basis = keras.ops.convert_to_numpy(model.optimizer.memory.basis(layers[0].kernel))
    assert report.examples == 256 and np.abs(basis[3:]).max() < 1e-5
    np.testing.assert_allclose(answers, [expected] * len(answers), atol=1e-6)
    if BACKEND == "tensorflow":
        import tensorflow as tf

        assert not tf.config.functions_run_eagerly()


@pytest.mark.skipif(BACKEND != "tensorflow", reason="only its eager mode is the whole process's")
def test_two_threads_record_their_own_models(rng):
    import tensorflow as tf

    def record(x):
        model = keras.Sequential([keras.Input((6,)), L.Dense(4, use_bias=False, name="out")])
        return GPMOptimizer("sgd").update_memory(model, x, 1.0, batch_size=4).ranks

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        ranks = list(pool.map(record, normal(rng, 4, 128, 2) @ normal(rng, 2, 6)))
    assert ranks == [{"out/kernel": 2}] * 4 and not tf.config.functions_run_eagerly()
