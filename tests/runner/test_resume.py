import errno
import pathlib
import shutil
from unittest import mock

import filelock
import numpy as np
import pytest

from gpm_tf import architectures, benchmarks, methods, runner, training
from gpm_tf.results import Results
from gpm_tf.runner import checkpoints, folder
from tests.helpers import ROOT
from tests.runner import tiny


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    path = tmp_path_factory.mktemp("unbroken")
    results, method = tiny.run(path)
    return results, tiny.weights(method), path


def check(path, unbroken):
    results, method = tiny.run(path)
    assert results.accuracy_matrix == unbroken[0].accuracy_matrix
    assert (results.ranks, results.epochs) == (unbroken[0].ranks, unbroken[0].epochs)
    assert method.memory.tasks == 3 and Results.load(path).complete
    np.testing.assert_equal(tiny.weights(method), unbroken[1])


@pytest.fixture
def two_tasks_done(tmp_path, unbroken):
    (tmp_path / "checkpoints").mkdir()
    shutil.copy(unbroken[2] / "checkpoints/task-0002.npz", tmp_path / "checkpoints")


def fail_writing(patch, name, error):
    write = checkpoints.write

    def failing(path, state):
        if path.name == name:
            with folder.atomic(path) as file:
                file.write(b"half of a checkpoint")
                raise error
        write(path, state)

    patch.setattr(checkpoints, "write", failing)


def count_epochs(monkeypatch):
    epoch, seen = training.loop.Loop.epoch, []
    monkeypatch.setattr(training.loop.Loop, "epoch", lambda *a: seen.append(1) or epoch(*a))
    return seen


@pytest.mark.parametrize(
    ("name", "error", "epochs_left"),
    [
        ("task-0002-fit-000-epoch-0004.npz", KeyboardInterrupt(), 5),
        ("task-0002.npz", OSError(errno.ENOSPC, "No space left on device"), 4),
    ],
)
def test_an_interrupted_run_goes_on_from_its_last_epoch(
    tmp_path, monkeypatch, unbroken, name, error, epochs_left
):
    with monkeypatch.context() as patch, pytest.raises(type(error)):
        fail_writing(patch, name, error)
        tiny.run(tmp_path)
    assert not Results.load(tmp_path).complete and not list(tmp_path.glob("checkpoints/.*"))
    seen = count_epochs(monkeypatch)
    check(tmp_path, unbroken)
    assert len(seen) == epochs_left


def test_a_finished_run_goes_on_with_more_tasks_and_then_has_nothing_to_do(
    tmp_path, monkeypatch, unbroken
):
    tiny.run(tmp_path, tasks=1)
    seen = count_epochs(monkeypatch)
    check(tmp_path, unbroken)
    check(tmp_path, unbroken)
    assert len(seen) == 8
    with pytest.raises(runner.RunError, match="reached task 3"):
        tiny.run(tmp_path, tasks=2)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[: len(b) // 2], lambda b: b.replace(b'"state"', b'"stale"', 1)],
    ids=["cut", "changed"],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, unbroken, damage):
    shutil.copytree(unbroken[2], tmp_path, dirs_exist_ok=True)
    newest = tmp_path / "checkpoints" / "task-0003.npz"
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(UserWarning, match="task-0003.npz' is damaged"):
        check(tmp_path, unbroken)


def test_other_settings_are_refused_with_the_difference(unbroken):
    with pytest.raises(runner.RunError) as error:
        tiny.run(unbroken[2], learning_rate=0.1, method=methods.GPM(0.6, examples=40))
    assert "method.threshold: 0.5 there, 0.6 here" in str(error.value)
    assert "trainer.learning_rate: 0.05 there, 0.1 here" in str(error.value)


def test_other_data_is_refused(unbroken, monkeypatch):
    monkeypatch.setattr(tiny.Blobs, "fingerprint", lambda self, index: "changed")
    with pytest.raises(runner.RunError, match="data of task 1"):
        tiny.run(unbroken[2])


def test_a_newer_checkpoint_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT_VERSION", 99)
        checkpoints.Checkpoints(tmp_path / "checkpoints").save_task(1, {})
    with pytest.raises(runner.RunError, match="version 99"):
        tiny.run(tmp_path)


def test_two_runs_cannot_share_a_folder(tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(runner.RunError, match="Another run"):
        tiny.run(tmp_path)


@pytest.mark.usefixtures("two_tasks_done")
def test_a_diverged_run_names_its_place_and_keeps_its_checkpoint(tmp_path, monkeypatch, unbroken):
    def rate(self, initial, progress, losses, original=training.Plateau.rate):
        return np.inf if len(losses) == 2 else original(self, initial, progress, losses)

    with (
        monkeypatch.context() as patch,
        pytest.raises(training.DivergedError, match="task 3, epoch 3"),
    ):
        patch.setattr(training.Plateau, "rate", rate)
        tiny.run(tmp_path)
    seen = count_epochs(monkeypatch)
    check(tmp_path, unbroken)
    assert len(seen) == 2


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_that_an_earlier_release_stored_resumes(tmp_path, monkeypatch, version):
    shutil.copytree(ROOT / f"tests/stored/v{version}/run", tmp_path, dirs_exist_ok=True)
    stored, seen = Results.load(tmp_path), count_epochs(monkeypatch)
    results, _ = tiny.run(tmp_path)
    assert results.accuracy_matrix[0] == stored.accuracy_matrix[0] and len(seen) == 6
    assert results.acc > 90


def test_checkpoints_are_pruned_to_what_a_fallback_needs(tmp_path):
    store = checkpoints.Checkpoints(tmp_path)

    def left():
        return sorted(path.stem.replace("0", "") for path in tmp_path.iterdir())

    for task in (1, 2, 3):
        for fit in (1, 2):
            for epoch in (1, 2, 3):
                store.save_epoch(task, fit, epoch, {})
        running = [name for name in left() if name.startswith(f"task-{task}")]
        assert running == [f"task-{task}-fit-{f}-epoch-{e}" for f, e in ((1, 3), (2, 2), (2, 3))]
        store.save_task(task, {})
    assert left() == ["task-2", "task-3", "task-3-fit-1-epoch-3", "task-3-fit-2-epoch-3"]


def test_results_without_checkpoints_are_not_overwritten(tmp_path):
    (tmp_path / "results.json").write_text('{"acc": 60.4}')
    with pytest.raises(runner.RunError, match="no checkpoint to go on from"):
        tiny.run(tmp_path, 1)
    assert (tmp_path / "results.json").read_text() == '{"acc": 60.4}'


@pytest.mark.parametrize("kind", [str, pathlib.Path])
def test_an_address_is_refused_as_a_folder(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"`output_dir`.*is an address"):
        tiny.run(kind("ram://bucket/run"), 1)
    assert not list(tmp_path.iterdir())


def test_a_run_from_before_tables_were_standardised_goes_on_without(tmp_path, rng):
    x, y = 200 * rng.normal(size=(60, 4)), np.arange(60) % 2

    def run(tasks):
        method = methods.Finetune()
        method.export = lambda path: None
        parts = architectures.MLP((4,)), method, training.Trainer(1, learning_rate=1e-5, xla=False)
        runner.run(tasks, *parts, tmp_path, progress=False)
        return method.network.specs

    old = benchmarks.TaskSequence([(x, y)], standardise=False)
    del old.standardise  # The setting did not exist, and so was not recorded.
    with mock.patch.object(benchmarks.TaskSequence, "standardise", False, create=True):
        run(old)
    assert [spec.scaling for spec in run(benchmarks.TaskSequence([(x, y)] * 2))] == [None, None]
