"""The launcher as a process."""

import json
import os
import random
import signal
import time

import numpy as np
import pytest

from tests.benchmarks import fakes
from tests.benchmarks.server import serving
from tests.helpers import ROOT, python
from tests.launch.processes import QUICKSTART, finish, outcome, started, wait_until


def test_the_quickstart_from_a_wheel_in_another_folder_keeps_its_tasks(tmp_path):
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
    done = python(*QUICKSTART, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "site")})
    (folder,) = tmp_path.glob("runs/quickstart-gpm-seed0-*")
    results = json.loads((folder / "results.json").read_text())
    assert results["acc"] > 80 and results["bwt"] > -3  # Fine-tuning has 76 and -9.
    for part in (f"ACC {results['acc']:.2f}%", "using the CPU", "Rank per layer", "Sandal"):
        assert part in done.stdout
    assert all("|" in line for line in done.stderr.splitlines()), done.stderr
    names = {"config.gin", "checkpoints", "tensorboard", "saved_model", "accuracy_matrix.png"}
    assert names <= set(os.listdir(folder))


def test_the_headline_command_downloads_trains_and_exports(tmp_path, monkeypatch):
    command = ["-m", "launch.train", "--gin_file=gin_configs/miniimagenet.gin", "--deterministic"]
    with serving(fakes.write_downloads(tmp_path / "served"), monkeypatch):
        finish([*command, "--tasks=1", "--epochs=1"], tmp_path)
    log = (tmp_path / "0.log").read_bytes().decode()
    assert "non-commercial" in log and "Task 1/1 100%" in log and "\r" not in log
    assert len(list(tmp_path.glob("runs/miniimagenet-gpm-*/saved_model/saved_model.pb"))) == 1


def test_missing_data_ends_in_one_message(tmp_path):
    done = python(
        "-m", "launch.train", "--gin_file=gin_configs/miniimagenet.gin", cwd=tmp_path, check=False
    )
    assert done.returncode == 1 and done.stderr.startswith("Error: ")
    assert "train.csv" in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "runs").exists()


def test_a_killed_run_ends_as_an_unbroken_one(tmp_path):
    """GPM_TF_KILLS=20 makes this thorough."""
    kills = int(os.environ.get("GPM_TF_KILLS", "2"))
    settings = [
        "MLP.dropout=0.2",
        "Trainer.schedule=@Plateau()",
        "Plateau.patience=1",
        "SGD.momentum=0.5",
        "Trainer.optimizer=@SGD",
        "Trainer.batch_size=50",
        "Trainer.xla=True",  # The default would change with the number of tasks.
    ]
    command = [*QUICKSTART, *(f"--gin_param={setting}" for setting in settings)]
    moments = random.Random(0)
    for kill in range(kills + 1):
        with started([*command, "--tasks=1000", "--output_dir=broken"], tmp_path) as (process,):
            wait_until(lambda: "left" in (tmp_path / "0.log").read_text(), [process])
            time.sleep(moments.uniform(0, 3))
            process.send_signal(signal.SIGKILL if kill else signal.SIGTERM)
            assert process.wait(60) == (-signal.SIGKILL if kill else 130)
    reached = [int(path.name[5:9]) for path in tmp_path.glob("broken/checkpoints/task-*")]
    command.append(f"--tasks={max(reached, default=0) + 1}")
    assert ("Resuming" in finish([*command, "--output_dir=broken"], tmp_path)[0]) == bool(reached)
    finish([*command, "--output_dir=unbroken"], tmp_path)
    np.testing.assert_equal(outcome(tmp_path / "broken"), outcome(tmp_path / "unbroken"))


@pytest.mark.parametrize("config", ["{}", "not json"])
def test_a_wrong_tf_config_is_explained(monkeypatch, config):
    from gpm_tf.runner import choose_strategy

    monkeypatch.setenv("TF_CONFIG", config)
    with pytest.raises(ValueError, match="TF_CONFIG does not describe"):
        choose_strategy()
    assert choose_strategy("one_device")[0] is None
