"""Starts the launcher, alone or as workers on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import keras
import numpy as np

from gpm_tf.runner.checkpoints import Checkpoints
from tests.helpers import ROOT

QUICKSTART = ["-m", "launch.train", "--gin_file=gin_configs/quickstart.gin"]


@contextlib.contextmanager
def started(arguments, logs, workers=1):
    """Yields the running processes, and ends any that are left."""
    settings = [{}]
    if workers > 1:
        with contextlib.ExitStack() as stack:
            sockets = [
                stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(workers)
            ]
            cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in sockets]}
        tasks = [{"type": "worker", "index": index} for index in range(workers)]
        settings = [{"TF_CONFIG": json.dumps({"cluster": cluster, "task": task})} for task in tasks]
    processes = []
    try:
        for index, setting in enumerate(settings):
            with (logs / f"{index}.log").open("w") as log:
                env = {**os.environ, "PYTHONPATH": str(ROOT), "no_proxy": "127.0.0.1", **setting}
                command = [sys.executable, *map(str, arguments)]
                processes.append(
                    subprocess.Popen(command, env=env, cwd=logs, stdout=log, stderr=log)
                )
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def finish(arguments, logs, workers=1):
    """Runs to the end, and returns each process's output."""
    with started(arguments, logs, workers) as processes:
        codes = [process.wait(400) for process in processes]
    outputs = [(logs / f"{index}.log").read_text() for index in range(workers)]
    assert codes == [0] * workers, "\n".join(outputs)
    return outputs


def wait_until(condition, processes):
    deadline = time.monotonic() + 300
    while not condition():
        assert all(process.poll() is None for process in processes) and time.monotonic() < deadline
        time.sleep(0.01)


def outcome(folder):
    """Returns a finished run's accuracy matrix, ranks and weights."""
    state = Checkpoints(folder / "checkpoints").last_task()
    weights = np.concatenate([np.ravel(x) for x in keras.tree.flatten(state["method"]["network"])])
    return state["results"]["accuracy_matrix"], state["results"]["ranks"], weights
