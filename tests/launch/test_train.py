"""The launcher as a process."""

import json
import os
import random
import signal
import time

import numpy as np
import pytest

from launch import console
from tests.benchmarks import fakes
from tests.benchmarks.server import serving
from tests.helpers import ROOT, python
from tests.launch.processes import QUICKSTART, exit_code, finish, outcome, started, wait_until


def test_the_quickstart_from_a_wheel_in_another_folder_learns(tmp_path):
    """Its first task. test_devices.py has `launch.check` judge all five."""
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    python(
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--target",
        tmp_path / "site",
        wheel,
        env={"PYTHONPATH": ""},
    )
    done = python(
        *QUICKSTART, "--tasks=1", cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "site")}
    )
    (folder,) = tmp_path.glob("runs/quickstart-gpm-seed0-*")
    results = json.loads((folder / "results.json").read_text())
    assert results["acc"] > 80
    for part in (f"ACC {results['acc']:.2f}%", "using the CPU", "Rank per layer", "Sandal"):
        assert part in done.stdout
    assert all("|" in line for line in done.stderr.splitlines()), done.stderr
    names = {"config.gin", "checkpoints", "tensorboard", "saved_model", "accuracy_matrix.png"}
    assert names <= set(os.listdir(folder))


def test_the_headline_command_downloads_trains_and_exports(tmp_path, monkeypatch):
    command = ["-m", "launch.train", "--gin_file=gin_configs/miniimagenet.gin", "--deterministic"]
    # With one batch size, the batch norms compile once.
    narrow = ["--gin_param=ResNet18.widths=[2, 2, 2, 2]", "--gin_param=Trainer.batch_size=99"]
    with serving(fakes.write_downloads(tmp_path / "served"), monkeypatch):
        finish([*command, *narrow, "--tasks=1", "--epochs=1"], tmp_path)
    log = (tmp_path / "0.log").read_bytes().decode()
    assert "non-commercial" in log and "Task 1/1 100%" in log and "\r" not in log
    (folder,) = tmp_path.glob("runs/miniimagenet-gpm-seed37-*")
    ranks = outcome(folder)[1][-1]
    assert len(ranks) == 20 and min(ranks.values()) > 0
    assert (folder / "saved_model/saved_model.pb").exists()


def test_missing_data_ends_in_one_message(tmp_path):
    command = ["-m", "launch.train", "--gin_file=gin_configs/miniimagenet.gin"]
    (said,) = finish(command, tmp_path, code=1)
    assert said.splitlines()[1].startswith("Error: ")  # The first line names the run.
    assert "train.csv" in said and "Traceback" not in said
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("program", "backend"),
    [("train --gin_file=a", "jax"), ("sweep --gin_file=a", "torch"), ("check", "tensorflow")],
)
def test_without_tensorflow_a_program_ends_in_one_message(tmp_path, program, backend):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nsys.modules.update(dict.fromkeys(['tensorflow', 'gin']))"
    )
    env = {"KERAS_BACKEND": backend, "PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT)))}
    done = python("-m", *f"launch.{program}".split(), cwd=tmp_path, env=env, check=False)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and line.startswith("Error: The launcher needs Keras' TensorFlow")
    assert backend in line and line.endswith("pip install tensorflow")


def test_another_backend_is_refused_where_tensorflow_is_installed(monkeypatch):
    monkeypatch.setattr("keras.config.backend", lambda: "jax")
    with pytest.raises(ValueError, match=r"using jax\. Set KERAS_BACKEND=tensorflow [^.]*\.$"):
        console.import_tensorflow(verbose=True)


def test_a_killed_run_ends_as_an_unbroken_one(tmp_path):
    """GPM_TF_KILLS=20 makes this thorough."""
    kills = int(os.environ.get("GPM_TF_KILLS", "1"))
    settings = [
        "MLP.dropout=0.2",
        "Trainer.schedule=@Plateau()",
        "Plateau.patience=1",
        "SGD.momentum=0.5",
        "Trainer.optimizer=@SGD",
        "Trainer.batch_size=50",
        "Trainer.xla=False",  # The default would change with the number of tasks.
    ]
    command = [*QUICKSTART, *(f"--gin_param={setting}" for setting in settings)]
    moments = random.Random(0)

    def saved():
        return set(tmp_path.glob("broken/checkpoints/task-*"))

    for kill in range(kills + 1):
        before = saved()
        with started([*command, "--tasks=1000", "--output_dir=broken"], tmp_path) as (process,):
            wait_until(lambda before=before: saved() - before, [process])
            time.sleep(moments.uniform(0, 0.5))
            os.kill(process.pid, signal.SIGKILL if kill else signal.SIGTERM)
            assert exit_code(process) == (-signal.SIGKILL if kill else 130)
    command.append(f"--tasks={max(2, *(int(path.name[5:9]) for path in saved()))}")
    assert "Resuming" in finish([*command, "--output_dir=broken"], tmp_path)[0]
    finish([*command, "--output_dir=unbroken"], tmp_path)
    np.testing.assert_equal(outcome(tmp_path / "broken"), outcome(tmp_path / "unbroken"))


@pytest.mark.parametrize("config", ["{}", "not json"])
def test_a_wrong_tf_config_is_explained(monkeypatch, config):
    from gpm_tf.runner import choose_strategy

    monkeypatch.setenv("TF_CONFIG", config)
    with pytest.raises(ValueError, match="TF_CONFIG does not describe"):
        choose_strategy()
    assert choose_strategy("one_device")[0] is None
