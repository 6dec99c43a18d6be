"""What holds for every method. A new one is found and tested without a change here."""

import contextlib
import importlib
import inspect
import pkgutil
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from gpm_tf import architectures, benchmarks, methods, runner
from gpm_tf.results import Results
from gpm_tf.runner import checkpoints
from launch import gin_files
from tests.methods import small
from tests.runner.tiny import Blobs

pytestmark = pytest.mark.filterwarnings("ignore::gpm_tf.ProtectionWarning")


def test_each_method_is_exported_and_has_a_gin_file():
    modules = [m.name for m in pkgutil.iter_modules(methods.__path__, "gpm_tf.methods.")]
    found = {
        kind.name
        for module in modules
        for kind in vars(importlib.import_module(module)).values()
        if inspect.isclass(kind) and issubclass(kind, methods.Method)
        if not inspect.isabstract(kind)
    }
    files = {path.stem for path in gin_files.SHIPPED.glob("methods/*.gin")}
    assert found == set(small.ALL_KINDS) == files


@pytest.fixture(scope="module", params=sorted(small.KINDS))
def unbroken(request, tmp_path_factory):
    method, folder = small.new(request.param), tmp_path_factory.mktemp("run")
    return method, small.run(method, folder), folder


def without_export(method):
    method.export = lambda path: None
    return method


def test_it_learns_and_counts_what_it_stores(unbroken):
    method, results, folder = unbroken
    assert small.just_learned(results) > 50 and Results.load(folder) == results
    assert results.footprint["weights"] >= 20 * 16 + 16 * 12
    assert results.ceiling == 20**2 + 16**2
    extra = sum(results.footprint.values()) - results.footprint["weights"]
    assert (extra > 0) == (method.name not in ("finetune", "multitask"))


def test_its_export_serves_every_task(unbroken):
    method, _, folder = unbroken
    served = tf.saved_model.load(str(folder / "saved_model"))
    for index in range(3):
        x, _ = small.everything(Blobs().test_set(index))
        found = getattr(served, f"serve_task_{index}")(x)
        np.testing.assert_allclose(found, small.logits(method, index), atol=1e-5)


def test_it_resumes_within_a_task(unbroken, tmp_path):
    method, results, _ = unbroken
    last_fit = {"den": 2, "rcl": 1}.get(method.name, 0)

    def write(path, state, original=checkpoints.write):
        original(path, state)
        if path.name == f"task-0003-fit-{last_fit:03}-epoch-0001.npz":
            raise KeyboardInterrupt

    with mock.patch.object(checkpoints, "write", write), pytest.raises(KeyboardInterrupt):
        small.run(small.new(method.name), tmp_path)
    resumed = without_export(small.new(method.name))
    again = small.run(resumed, tmp_path)
    assert (again.accuracy_matrix, again.footprint) == (results.accuracy_matrix, results.footprint)
    reopened = without_export(small.new(method.name))
    small.run(reopened, tmp_path)
    for index in range(3):
        np.testing.assert_array_equal(small.logits(resumed, index), small.logits(method, index))
        np.testing.assert_array_equal(small.logits(reopened, index), small.logits(method, index))


def test_two_replicas_match_one_device(unbroken, tmp_path, mirrored):
    method, results, _ = unbroken
    spread = without_export(small.new(method.name))
    assert small.run(spread, tmp_path, strategy=mirrored).footprint == results.footprint
    for index in range(3):
        np.testing.assert_allclose(
            small.logits(spread, index), small.logits(method, index), atol=2e-3
        )


class Rivals(Blobs):
    """In the second task the first task's features are loud noise, which training suppresses."""

    def examples(self, index, count):
        random, y = np.random.RandomState([index, count]), np.arange(count) % 3
        x = 0.1 * random.normal(size=(count, 20))
        x[np.arange(count), 3 * index + y] += 2
        x[:, :3] += 4 * index * np.eye(3)[random.randint(3, size=count)]
        return benchmarks.ArrayExamples(x, y)


@pytest.mark.parametrize("name", sorted(set(small.KINDS) - {"multitask"}))
def test_it_keeps_a_task_that_finetuning_forgets(name):
    settings = {"strength": 1e6} if name == "ewc" else {}  # An easy task has a tiny Fisher.
    method, rivals = small.new(name, **settings), Rivals(2)
    x, y = small.everything(rivals.test_set(0))
    before, after = (
        np.mean(np.argmax(method.model_for(0)(x), axis=1) == y)
        for _ in small.learning(method, benchmark=rivals, epochs=8)
    )
    assert before > 0.6 and (before - after < 0.1) == (name != "finetune"), (before, after)


@pytest.mark.parametrize("name", sorted(small.KINDS))
def test_a_shared_head_is_served_or_refused_before_training(name, tmp_path):
    method = without_export(small.new(name))
    parts = Blobs(2, shared=True), architectures.MLP((16, 12)), method, small.trainer(xla=True)
    refused = name in ("hat", "pgn", "den", "rcl", "apd")
    with pytest.raises(ValueError, match="share a head") if refused else contextlib.nullcontext():
        results = runner.run(*parts, tmp_path / "run", progress=False)
        assert results.task_identity_given == (name in ("stl", "trgp"))
        assert small.just_learned(results) > 50
    assert (tmp_path / "run").exists() != refused


@pytest.mark.parametrize(
    ("name", "architecture", "message"),
    [
        ("ogd", architectures.LeNet(), "MLP alone"),
        ("pgn", architectures.AlexNet(), "LeNet or"),
        ("den", architectures.ResNet18(), "LeNet or"),
        ("hat", architectures.Backbone(lambda shape: None), "cannot widen or gate"),
    ],
)
def test_a_network_that_does_not_fit_is_refused(name, architecture, message):
    specs = [type(spec)(spec.index, "", spec.head, 3, (32, 32, 3)) for spec in Blobs().specs()]
    with pytest.raises(ValueError, match=message):
        small.new(name).build(architecture, specs, 0)


@pytest.mark.parametrize("name", sorted(small.KINDS))
def test_a_wrong_setting_is_named(name):
    parameters = inspect.signature(small.KINDS[name]).parameters
    for argument in set(parameters) - {"options", "keep_statistics", "interference"}:
        with pytest.raises(ValueError, match=argument):
            method = small.new(name, **{argument: -1})
            method.build(architectures.MLP((16, 12)), Blobs().specs(), 0)
