"""What a run does on a GPU, as far as a CPU can show it."""

import json
import sys
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from gpm_tf import architectures, benchmarks, runner, training
from gpm_tf.training import cluster, loop
from launch import check, experiment, probes
from tests.benchmarks import fakes
from tests.launch import networks
from tests.methods import small
from tests.runner import tiny


@pytest.fixture
def gpu(monkeypatch):
    """Makes the code take the paths that it takes on a GPU."""
    for module in (cluster, sys.modules["gpm_tf.runner.run"]):
        monkeypatch.setattr(module, "on_gpu", lambda: True)
    monkeypatch.setattr(training.scoring, "MIN_COMPILED_BATCHES", 0)


@pytest.mark.parametrize("name", ["apd", "hat", "trgp", "den"])
def test_compiled_scoring_gives_the_eager_scores(name, request):
    method = small.new(name)
    *_, task = small.learning(method, epochs=1)
    models = [method.model_for(index) for index in range(2)]

    def scores():
        return np.array([training.score(model, task.train, 13) for model in models])

    eager = scores()
    request.getfixturevalue("gpu")
    assert training.scoring.compiled(models[0]) is not models[0]
    np.testing.assert_allclose(scores(), eager, rtol=1e-5)


def test_validation_is_traced_once_and_follows_the_weights(gpu):
    method, task = small.new("finetune"), tiny.Blobs().load(0)
    method.build(architectures.MLP((16, 12)), tiny.Blobs().specs(), 0)
    step = method.step(task)
    with mock.patch.object(step.model, "call", wraps=step.model.call) as call:
        before = step.validate(task.train, 13).loss
        step.model.set_weights([0 * weight for weight in step.model.get_weights()])
        assert step.validate(task.train, 13).loss == pytest.approx(np.log(3)) != before
    assert call.call_count == 1


def test_a_gpu_compiles_the_papers_networks_with_xla(gpu, tmp_path):
    assert [architectures.AlexNet().gains_from_xla(on_gpu) for on_gpu in (False, True)] == [0, 1]
    assert not architectures.Backbone(tiny.body).gains_from_xla(on_gpu=True)
    x, y = fakes.images("any", 2, 20, 20, 1)
    tasks, method = benchmarks.TaskSequence([(x / 255, y)] * 2), small.new("gpm")
    method.export = lambda path: None
    parts = tasks, networks.OneBlock(), method
    with mock.patch.object(training.trainer, "Loop", wraps=loop.Loop) as made:
        results = runner.run(*parts, training.Trainer(6, 14, 0.1), tmp_path, progress=False)
    assert [call.args[4] for call in made.call_args_list] == [True, True]
    assert results.accuracy_matrix[1][0] > 80


def test_losses_are_read_seldom_but_soon_after_a_nan():
    events = []

    class Loss:
        def __float__(self):
            events.append("read")
            return np.nan

    steps = loop.Loop(training.Step(None), None, training.Cluster(), (20,), xla=False)
    steps._call = lambda *_: events.append("step") or Loss()
    assert np.isnan(steps.epoch(tiny.Blobs().load(0).train, np.arange(65), 1, lambda share: None))
    assert events == ["step"] * loop.CALLS_PER_READ + ["read"] * loop.CALLS_PER_READ


def test_no_integer_reaches_an_op_that_a_gpu_has_only_for_floats():
    layer = architectures.dropout.ReluDropout(0.5, pool=True, seed=0)

    @tf.function
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
        return tape.gradient(y, x)

    graph = gradient.get_concrete_function(tf.ones((1, 4, 4, 1))).graph
    guards = [op for op in graph.get_operations() if op.type == "PreventGradient"]
    assert {op.get_attr("T") for op in guards} == {tf.float32}


def test_a_gpu_that_tensorflow_cannot_use_is_pointed_out(monkeypatch, recwarn):
    monkeypatch.setattr("shutil.which", lambda program: f"/usr/bin/{program}")
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: [])
    runner.choose_strategy()
    assert not recwarn  # CUDA_VISIBLE_DEVICES hides it on purpose.
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    with pytest.warns(UserWarning, match="install the `gpu` extra"):
        assert runner.choose_strategy() == (None, "the CPU")


@pytest.mark.parametrize("role", ["evaluator", "ps"])
def test_a_process_that_does_not_train_is_refused(monkeypatch, role):
    places = {"worker": ["127.0.0.1:1"], role: ["127.0.0.1:2"]}
    config = {"cluster": places, "task": {"type": role, "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    monkeypatch.delattr(tf.distribute, "MultiWorkerMirroredStrategy")
    with pytest.raises(ValueError, match=f"role '{role}'"):
        runner.choose_strategy()


def test_the_check_passes_here(capsys, monkeypatch):
    def configure(files, bindings, flags, original=experiment.configure):
        lenet = ["Experiment.architecture=@LeNet", "LeNet.widths=[2, 2, 4, 4]"]
        lenet += ["GPM.examples=10", "GPM.threshold=0.99"]
        original(files, lenet if "miniimagenet" in files[0] else bindings, flags)

    monkeypatch.setattr(experiment, "configure", configure)  # A ResNet18 is slow to trace.
    monkeypatch.setattr(probes, "LEAK_CASES", probes.LEAK_CASES[::4])
    assert check.run_checks(timed_steps=1)
    said = capsys.readouterr().out
    assert said.count("ok ") == len(probes.LEAK_CASES) + 1 and "ms with projection" in said


def test_the_check_fails_where_products_are_rounded_to_ten_bits(monkeypatch, capsys):
    def matmul(a, b, *rest, original=tf.matmul, **options):
        a, b = (tf.convert_to_tensor(x) for x in (a, b))
        return original(
            *(tf.cast(tf.cast(x, tf.float16), x.dtype) for x in (a, b)), *rest, **options
        )

    monkeypatch.setattr(tf, "matmul", matmul)
    monkeypatch.setattr(probes, "LEAK_CASES", probes.LEAK_CASES[:1])
    monkeypatch.setattr(probes, "quickstart", lambda: (83.0, -1.0))
    assert not check.run_checks(timed_steps=0)
    assert "FAILED Dense, SGD: leak" in capsys.readouterr().out
