"""Several replicas and several processes, on loopback."""

import json

import numpy as np
import tensorflow as tf

from examples import several_workers
from gpm_tf import ProjectionMemory
from tests.benchmarks import fakes
from tests.helpers import ROOT
from tests.launch import networks
from tests.launch.processes import QUICKSTART, exit_code, finish, outcome, started, wait_until


def test_replicas_and_workers_match_one_device_also_after_a_worker_is_killed(tmp_path):
    # 149 divides neither the training set nor between two replicas.
    budget = ["--tasks=2", "--epochs=3", "--gin_param=Trainer.batch_size=149"]
    short = [*QUICKSTART, networks.gin_file(tmp_path, networks.SmoothMLP), *budget]
    finish([*short, "--output_dir=one", "--gin_param=Trainer.xla=False"], tmp_path)
    (said,) = finish([*short, "--output_dir=replicas", "--cpu_replicas=2"], tmp_path)
    assert "MirroredStrategy on 2 CPUs" in said
    chief, other = finish([*short, "--output_dir=workers"], tmp_path, workers=2)
    assert "as worker 1" in other and "ACC" in chief and "ACC" not in other
    _, ranks, weights = outcome(tmp_path / "one")
    for name in ("replicas", "workers"):
        assert outcome(tmp_path / name)[1] == ranks
        np.testing.assert_allclose(outcome(tmp_path / name)[2], weights, atol=1e-5)

    with started([*short, "--output_dir=broken"], tmp_path, workers=2) as processes:
        wait_until(lambda: any(tmp_path.glob("broken/checkpoints/task-0002*")), processes)
        processes[1].kill()
        assert exit_code(processes[0]) != 0
    assert "Restart every worker" in (tmp_path / "0.log").read_text()
    assert "Resuming" in finish([*short, "--output_dir=broken"], tmp_path, workers=2)[0]
    np.testing.assert_equal(outcome(tmp_path / "broken"), outcome(tmp_path / "workers"))


def test_batch_norm_trains_on_two_workers_and_only_the_chief_writes(tmp_path):
    data = fakes.write_cifar100(tmp_path / "data", train=20)
    command = ["-m", "launch.train", "--gin_file=gin_configs/cifar100_short.gin"]
    command += [networks.gin_file(tmp_path, networks.OneBlock), f"--data_dir={data}"]
    command += ["--gin_param=Trainer.batch_size=19", "--gin_param=GPM.examples=24"]
    finish([*command, "--tasks=2", "--epochs=3", "--output_dir=run"], tmp_path, workers=2)
    assert json.loads((tmp_path / "run/results.json").read_text())["acc"] > 40
    assert len(list(tmp_path.glob("run/tensorboard/*"))) == 1


def test_the_librarys_loop_on_two_workers_matches_one_device(tmp_path):
    finish([ROOT / "examples/several_workers.py", tmp_path / "two"], tmp_path, workers=2)
    model = several_workers.main(tf.distribute.get_strategy(), tmp_path / "one")
    one, expected = ProjectionMemory.load(tmp_path / "one/memory.gpm", model), model.get_weights()
    model.load_weights(tmp_path / "two/model.weights.h5")
    two = ProjectionMemory.load(tmp_path / "two/memory.gpm", model)
    assert list(two.ranks().values()) == list(one.ranks().values())
    for ours, theirs in zip(model.get_weights(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
