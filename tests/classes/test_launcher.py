"""Class-incremental benchmarks, their methods and their two metrics."""

import json
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from gpm_tf import architectures, benchmarks, methods, runner
from gpm_tf.reports import groups, tables, text
from gpm_tf.results import Results
from gpm_tf.runner import checkpoints
from launch import experiment
from tests.benchmarks import fakes
from tests.classes.blobs import blobs
from tests.methods import small

pytestmark = pytest.mark.filterwarnings("ignore::gpm_tf.ProtectionWarning")
X, Y = blobs(6, 40, 20)
NAMES = np.array(list("fedcba"))


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GPM_TF_CACHE", str(tmp_path / "cache"))


def sequence(tasks=([0, 1], [2, 3], [4, 5]), **options):
    data = [(X[np.isin(Y, own)], NAMES[Y][np.isin(Y, own)]) for own in tasks]
    return benchmarks.TaskSequence(data, class_incremental=True, standardise=False, **options)


def run(method, folder, benchmark=None, export=False, strategy=None):
    if not export:
        method.export = lambda path: None
    parts = architectures.MLP((16, 12)), method, small.trainer(learning_rate=0.1, epochs=3)
    return runner.run(benchmark or sequence(), *parts, folder, progress=False, strategy=strategy)


def test_the_two_metrics_count_every_example_alike():
    matrix = [[90.0], [50.0, 70.0]]
    results = Results("m", "b", 0, accuracy_matrix=matrix, scored_examples=[10, 30], ranks=[{}])
    assert results.final_accuracy is results.average_incremental_accuracy is None
    results.class_incremental = True
    stored = results.to_json()
    assert (stored["final_accuracy"], stored["average_incremental_accuracy"]) == (65, 77.5)
    assert "classes 65.00%   Average incremental accuracy 77.50%" in text.describe(results)
    assert "| 65.00 | 77.50 |" in tables.as_markdown([groups.Group([results], "m")])


@pytest.mark.parametrize(
    ("name", "write", "added"),
    [
        ("split_mnist", fakes.write_mnist, ["2", "3"]),
        ("cifar100_incremental", fakes.write_cifar100, ["bowl", "boy", "bridge", "bus"]),
    ],
)
def test_a_shipped_benchmark_adds_classes_task_by_task(name, write, added, tmp_path):
    flags = {"Experiment.data_dir": str(write(tmp_path / "data")), "Experiment.tasks": 2}
    bindings = ["ClosedForm.width=64", "LeNet.widths=[4, 4, 8, 8]", "Trainer.epochs=1"]
    experiment.configure([f"gin_configs/{name}.gin"], bindings, flags)
    parts = experiment.build()
    parts.method.export = lambda path: None
    results = runner.run(**vars(parts), output_dir=tmp_path / "run", progress=False)
    size = len(results.class_names[0])
    assert results.class_names[1][:4] == added and not results.task_identity_given
    assert set(small.everything(parts.benchmark.test_set(1))[1]) == set(range(size, 2 * size))
    assert parts.method.head.classes.tolist() == list(range(2 * size))
    assert results.final_accuracy > 150 / size


def test_own_tasks_may_bring_one_class_or_known_ones_and_may_come_later(tmp_path):
    tasks = [1, 0], [2], [0, 2], [1, 3]
    run(methods.ClosedForm(32, feature_layer="inputs"), tmp_path, sequence(tasks[:2]))
    method = methods.ClosedForm(32, feature_layer="inputs")
    results = run(method, tmp_path, sequence(tasks), export=True)
    assert results.class_names == [["e", "f"], ["d"], [], ["c"]] and results.final_accuracy > 95
    about = json.loads((tmp_path / "saved_model/assets.extra/tasks.json").read_text())
    served = tf.saved_model.load(str(tmp_path / "saved_model"))
    found = np.concatenate(about["class_names"])[served.labels(X[Y < 4])]
    assert np.mean(found == NAMES[Y[Y < 4]]) > 0.95


@pytest.mark.parametrize(
    ("method", "least", "most"),
    [
        (methods.Finetune, 30, 70),
        (lambda: methods.ERRes(60, 16), 75, 100),
        (methods.Multitask, 90, 100),
        (lambda: methods.NearestMean(feature_layer="inputs"), 90, 100),
    ],
)
def test_the_rivals_are_tested_on_all_classes_at_once(method, least, most, tmp_path):
    results = run(first := method(), tmp_path)
    assert least <= results.final_accuracy <= most
    run(reopened := method(), tmp_path)
    logits = [np.asarray(one.model_for(0)(X)) for one in (first, reopened)]
    assert logits[0].shape[1] == 6 and (logits[0] == logits[1]).all()


def test_a_learning_body_resumes_within_a_task(tmp_path):
    def write(path, state, original=checkpoints.write):
        original(path, state)
        if path.name == "task-0002-fit-000-epoch-0001.npz":
            raise KeyboardInterrupt

    whole, broken, resumed = (methods.ClosedForm(32, learning_tasks=2) for _ in range(3))
    results = run(whole, tmp_path / "whole", sequence(seed=1))
    assert results.final_accuracy > 90 and results.epochs == [3, 3, 0]
    with mock.patch.object(checkpoints, "write", write), pytest.raises(KeyboardInterrupt):
        run(broken, tmp_path / "broken", sequence(seed=1))
    run(resumed, tmp_path / "broken", sequence(seed=1))
    np.testing.assert_allclose(resumed.model(X), whole.model(X), atol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: (methods.STL(), sequence()), "needs the task's identity"),
        (lambda: (methods.HAT(), sequence()), "needs the task's identity"),
        (lambda: (methods.ClosedForm(), small.Blobs()), "tasks add classes"),
        (lambda: (methods.ClosedForm(rule="ewc"), sequence()), "`rule`"),
        (lambda: (methods.NearestMean(feature_layer="x"), sequence()), "'inputs', 'dense1'"),
        (lambda: benchmarks.OwnData(shared_head=True, class_incremental=True), "only one"),
    ],
)
def test_a_pairing_that_cannot_work_is_refused_before_training(make, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        method, benchmark = make()
        run(method, tmp_path / "run", benchmark)
    assert not (tmp_path / "run").exists()
