"""Starts the launcher, alone or as workers on loopback.

Each process is forked from one that has imported TensorFlow and run nothing, which saves most of
its time. `tests.helpers.python` starts a new interpreter.
"""

import contextlib
import gc
import json
import multiprocessing
import os
import runpy
import socket
import sys
import time

import keras
import numpy as np

from gpm_tf.runner.checkpoints import Checkpoints
from tests.helpers import ROOT

QUICKSTART = ["-m", "launch.train", "--gin_file=gin_configs/quickstart.gin"]
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tensorflow", "keras", "gin", "matplotlib.figure", "pytest"])


def _python(arguments, env, log):
    gc.freeze()
    os.environ.clear()
    os.environ.update(env)
    os.chdir(log.parent)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")
    finally:
        if "TF_CONFIG" in env:  # An interpreter takes as long to end, while it answers the others.
            time.sleep(1)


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
            env = {**os.environ, "PYTHONPATH": str(ROOT), "no_proxy": "127.0.0.1", **setting}
            (log := logs / f"{index}.log").write_text("")
            process = _FORKS.Process(target=_python, args=(list(map(str, arguments)), env, log))
            process.start()
            processes.append(process)
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()


def exit_code(process):
    process.join(400)
    assert process.exitcode is not None
    return process.exitcode


def finish(arguments, logs, workers=1, code=0):
    """Runs to the end, and returns each process's output."""
    with started(arguments, logs, workers) as processes:
        codes = list(map(exit_code, processes))
    outputs = [(logs / f"{index}.log").read_text() for index in range(workers)]
    assert codes == [code] * workers, "\n".join(outputs)
    return outputs


def wait_until(condition, processes):
    deadline = time.monotonic() + 300
    while not condition():
        assert all(process.is_alive() for process in processes) and time.monotonic() < deadline
        time.sleep(0.02)


def outcome(folder):
    """Returns a finished run's accuracy matrix, ranks and weights."""
    state = Checkpoints(folder / "checkpoints").last_task()
    weights = np.concatenate([np.ravel(x) for x in keras.tree.flatten(state["method"]["network"])])
    return state["results"]["accuracy_matrix"], state["results"]["ranks"], weights
