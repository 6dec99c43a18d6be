import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gpm_tf import ProjectionMemory, architectures, methods
from tests.methods import small
from tests.runner import tiny


def test_the_folder_has_results_curves_and_every_head(tmp_path):
    results, method = tiny.run(tmp_path, export=True)
    saved = json.loads((tmp_path / "results.json").read_text())
    assert saved["accuracy_matrix"][1] == [*results.accuracy_matrix[1], None]
    assert saved["acc"] == pytest.approx(np.mean(saved["accuracy_matrix"][2])) and saved["acc"] > 90
    assert (saved["format_version"], saved["method"], saved["task_identity_given"]) == (
        1,
        "gpm",
        True,
    )
    assert len(saved["train_seconds"]) == len(saved["memory_seconds"]) == 3
    tags = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tags()["tensors"]
    assert {"loss/train", "accuracy/task_03"} <= set(tags) and any("rank/" in tag for tag in tags)

    served, (x, _) = (
        tf.saved_model.load(str(tmp_path / "saved_model")),
        tiny.Blobs().test_set(0).take(np.arange(60)),
    )
    for index in range(3):
        expected = method.model_for(index)(x)
        np.testing.assert_allclose(served.serve(x)[f"task_{index}"], expected, atol=1e-5)
        np.testing.assert_allclose(
            getattr(served, f"serve_task_{index}")(x[:1]), expected[:1], atol=1e-5
        )
    shapes = [
        s for _, s in tf.train.list_variables(str(tmp_path / "saved_model/variables/variables"))
    ]
    assert shapes.count([20, 16]) == 1
    assert (
        ProjectionMemory.load(tmp_path / "saved_model", method.network.body).ranks()
        == method.memory.ranks()
    )


@pytest.mark.parametrize("shared", [False, True])
def test_batch_norm_learns_on_the_first_task_only_also_after_resuming(tmp_path, shared):
    norms = []
    for tasks in (1, 2):
        results, method = tiny.run(tmp_path, tasks, shared=shared)
        norms.append(method.network.norms[0].get_weights())
    np.testing.assert_array_equal(norms[0][:2], norms[1][:2])
    # With one head nothing says which task an example is from, so the statistics stay too.
    assert np.array_equal(norms[0][2:], norms[1][2:]) == shared != results.task_identity_given
    if shared:  # test_resume.py has the same for a head per task.
        _, unbroken = tiny.run(tmp_path / "unbroken", 2, shared=True)
        np.testing.assert_equal(tiny.weights(method), tiny.weights(unbroken))


def test_fixed_batch_norm_trains_the_network_that_is_tested(tmp_path):
    def body(shape):
        layers = keras.layers
        ahead = [layers.Dense(16), layers.Dropout(0.8), layers.BatchNormalization()]
        return keras.Sequential([keras.Input(shape), keras.Sequential(ahead), layers.Dropout(0.01)])

    _, method = tiny.run(tmp_path, 2, shared=True, architecture=architectures.Backbone(body))
    x, _ = tiny.Blobs().test_set(1).take(np.arange(60))
    trained, tested = (method.network.body(x, training=mode) for mode in (True, False))
    assert np.std(trained) == pytest.approx(np.std(tested), rel=0.05)
    assert not np.allclose(trained, tested)  # Dropout after the last norm stays on.


@pytest.mark.parametrize(("shared", "expected"), [(True, 3), (False, 1)])
def test_the_frozen_norm_gain_acts_only_under_a_shared_head(shared, expected):
    changes = []
    for gain in (1, 3):
        method, blobs = methods.GPM(0.5, frozen_norm_gain=gain), tiny.Blobs(2, shared=shared)
        options = {"epochs": 1, "batch_size": 99, "learning_rate": 0.01}
        tasks = small.learning(method, 2, architectures.Backbone(tiny.body), blobs, **options)
        first, second = (method.network.body.weights[0].numpy() for _ in tasks)
        changes.append(np.linalg.norm(second - first))
    assert changes[1] / changes[0] == pytest.approx(expected, rel=1e-3)


def test_the_papers_test_batch_statistics_depend_on_the_batch(tmp_path):
    _, method = tiny.run(tmp_path, 1, methods.Finetune(statistics="test_batch"))
    x, _ = tiny.Blobs().test_set(0).take(np.arange(60))
    assert not np.allclose(method.model_for(0)(x)[:2], method.model_for(0)(x[:2]), atol=1e-2)


def test_validation_scores_never_touch_the_test_set(tmp_path, monkeypatch):
    monkeypatch.delattr(tiny.Blobs, "test_set")
    monkeypatch.setattr(tiny.Blobs, "__abstractmethods__", frozenset())
    results, _ = tiny.run(tmp_path, 1, options={"split": "validation"})
    assert results.split == "validation" and results.acc > 80


def test_mixed_precision_learns_and_exports_float32(tmp_path):
    results, _ = tiny.run(tmp_path, 2, export=True, mixed_precision=True)
    assert results.acc > 85 and keras.config.dtype_policy().name == "float32"
    served = tf.saved_model.load(str(tmp_path / "saved_model"))
    assert served.serve_task_1(np.zeros((1, 20), "f4")).dtype == tf.float32


def test_xla_and_two_replicas_match_the_plain_loop(tmp_path, mirrored):
    def weights(name, **options):
        network = architectures.MLP(widths=(40, 40))
        run = tiny.run(
            tmp_path / name,
            tasks=2,
            shared=True,
            architecture=network,
            optimizer=keras.optimizers.SGD,
            **options,
        )
        return tiny.weights(run[1])

    plain = weights("plain", xla=False)
    for other in (weights("xla", xla=True), weights("mirrored", options={"strategy": mirrored})):
        for a, b in zip(plain, other, strict=True):
            np.testing.assert_allclose(a, b, atol=1e-4)


def test_batch_norm_trains_and_resumes_on_two_replicas(tmp_path, mirrored):
    tiny.run(tmp_path, 1, options={"strategy": mirrored})
    results, _ = tiny.run(tmp_path, 2, export=True, options={"strategy": mirrored})
    assert results.acc > 85 and results.bwt > -10


def test_a_rising_threshold_is_capped():
    gpm = methods.GPM([0.97, 1.0], threshold_step=0.003)
    assert gpm.threshold_for(2) == pytest.approx([0.976, 1.0])
    assert gpm.threshold_for(50) == [0.999, 1.0]
