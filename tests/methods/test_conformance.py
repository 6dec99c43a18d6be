"""What holds for every method. A new one is found and tested without a change here.

A check leaves out those methods that run no code of their own for it.
"""

import contextlib
import functools
import importlib
import inspect
import pkgutil
import shutil
from unittest import mock

import keras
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


def all_but(*names):
    assert set(names) < set(small.KINDS)
    return sorted(set(small.KINDS) - set(names))


def exports_its_own_way(name):
    kind = small.KINDS[name]
    ways = {(one.export, getattr(one, "for_serving", None)) for one in (methods.Finetune, kind)}
    return name == "finetune" or (
        len(ways) > 1 and name not in ("anchored", "sgp", "covariance", "rcl", "pgn")
    )


def without_export(method):
    method.export = lambda path: None
    return method


class Rivals(Blobs):
    """In the second task the first task's features are loud noise, which training suppresses."""

    def examples(self, index, count):
        random, y = np.random.RandomState([index, count]), np.arange(count) % 3
        x = 0.1 * random.normal(size=(count, 20))
        x[np.arange(count), 3 * index + y] += 2
        x[:, :3] += 4 * (index == 1) * np.eye(3)[random.randint(3, size=count)]
        return benchmarks.ArrayExamples(x, y)


def rivals(name):
    return Rivals(3 if name in ("apd", "trgp") else 2)  # These relate several old tasks.


def run(name, folder, export=False, strategy=None):
    settings = {"strength": 1e6} if name == "ewc" else {}  # An easy task has a tiny Fisher.
    method = small.new(name, **settings)
    method = method if export else without_export(method)
    return method, small.run(method, folder, rivals(name), strategy, epochs=8)


def logits(method):
    tasks = rivals(method.name)
    return np.array([small.logits(method, index, tasks) for index in range(tasks.tasks)])


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Gives a method's one run, with its checkpoints as a kill in the last task leaves them."""

    @functools.cache
    def once(name):
        folder, last_fit = tmp_path_factory.mktemp(name), {"den": 2, "rcl": 1}.get(name, 0)

        def write(path, state, original=checkpoints.write):
            original(path, state)
            if path.stem == f"task-{rivals(name).tasks:04}-fit-{last_fit:03}-epoch-0006":
                shutil.copytree(path.parent, folder / "killed")

        with mock.patch.object(checkpoints, "write", write):
            return *run(name, folder / "whole", exports_its_own_way(name)), folder

    return once


@pytest.mark.parametrize("name", all_but())
def test_it_learns_and_counts_what_it_stores(unbroken, name):
    _, results, folder = unbroken(name)
    assert small.just_learned(results) > 50 and Results.load(folder / "whole") == results
    assert results.footprint["weights"] >= 20 * 16 + 16 * 12
    assert results.ceiling == 20**2 + 16**2
    extra = sum(results.footprint.values()) - results.footprint["weights"]
    assert (extra > 0) == (name not in ("finetune", "multitask"))


@pytest.mark.parametrize("name", all_but("multitask"))
def test_it_keeps_a_task_that_finetuning_forgets(unbroken, name):
    (before,), (after, _) = unbroken(name)[1].accuracy_matrix[:2]
    assert before > 60 and (before - after < 10) == (name != "finetune"), (before, after)


def test_multitask_learns_all_tasks_at_the_end_and_has_no_bwt(unbroken):
    results = unbroken("multitask")[1]
    assert results.accuracy_matrix[0] == [None] and results.bwt is None
    assert min(results.accuracy_matrix[1]) > 80


def test_capacity_counts_pgns_columns_and_stls_networks(unbroken):
    base = 20 * 16 + 16 * 12 + 2 * 12 * 3
    column = 20 * 3 + (16 + 3) * 2 + 2 * 3
    assert unbroken("pgn")[1].capacity == pytest.approx(100 * (base + column) / base)
    assert unbroken("stl")[1].capacity == 200


@pytest.mark.parametrize("name", list(filter(exports_its_own_way, all_but())))
def test_its_export_serves_every_task(unbroken, name):
    method, _, folder = unbroken(name)
    served = tf.saved_model.load(str(folder / "whole/saved_model"))
    for index, expected in enumerate(logits(method)):
        x, _ = small.everything(rivals(name).test_set(index))
        np.testing.assert_allclose(getattr(served, f"serve_task_{index}")(x), expected, atol=1e-5)


# tests/runner has GPM's resuming, and GPM on two replicas and under XLA.
@pytest.mark.parametrize("name", all_but("finetune", "gpm", "pgn"))
def test_it_resumes_within_a_task(unbroken, name, tmp_path):
    method, results, folder = unbroken(name)
    shutil.copytree(folder / "killed", tmp_path / "checkpoints")
    (resumed, again), (reopened, _) = run(name, tmp_path), run(name, tmp_path)
    assert (again.accuracy_matrix, again.footprint) == (results.accuracy_matrix, results.footprint)
    np.testing.assert_array_equal(logits(resumed), logits(method))
    np.testing.assert_array_equal(logits(reopened), logits(method))


@pytest.mark.parametrize(
    "name", all_but("finetune", "gpm", "sgp", "stl", "pgn", "rcl", "er_res", "multitask")
)
def test_two_replicas_match_one_device(unbroken, name, tmp_path, mirrored):
    """They end the last task, and record it."""
    method, results, folder = unbroken(name)
    shutil.copytree(folder / "killed", tmp_path / "checkpoints")
    spread, again = run(name, tmp_path, strategy=mirrored)
    assert again.footprint == results.footprint
    np.testing.assert_allclose(logits(spread), logits(method), atol=2e-3)
    # A memory's bytes differ with the signs of its bases. tests/runner compares those.
    states = [keras.tree.flatten({**one.get_state(), "memory": None}) for one in (spread, method)]
    for ours, theirs in zip(*states, strict=True):
        if isinstance(ours, np.ndarray):
            np.testing.assert_allclose(ours, theirs, atol=2e-3)


@pytest.mark.parametrize("name", all_but("finetune", "gpm", "sgp"))
def test_a_shared_head_is_served_or_refused_before_training(name, tmp_path):
    method = without_export(small.new(name))
    xla = name not in ("stl", "gem", "multitask")  # Their steps are plain, in Python, or ER's.
    trainer = small.trainer(xla=xla, batch_size=13)  # One shape, so one compilation.
    parts = Blobs(2, shared=True), architectures.MLP((16, 12)), method, trainer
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
