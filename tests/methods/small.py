"""Every method, found by itself, with settings for a run of a second or two."""

import inspect

import keras
import numpy as np

from gpm_tf import architectures, methods, runner, training
from tests.runner.tiny import Blobs, eagerly

ALL_KINDS = {
    kind.name: kind
    for kind in vars(methods).values()
    if inspect.isclass(kind) and not inspect.isabstract(kind)
}
# Those that run task-incremental benchmarks. The others are tested in tests/classes.
KINDS = {name: kind for name, kind in ALL_KINDS.items() if not kind.only_adds_classes}
SETTINGS = {
    "agem": {"examples_per_task": 9, "reference_batch_size": 6},
    "apd": {"cluster_every": 3, "drift": 1},
    "den": {"units": 2},
    "er_res": {"memory_size": 20, "replay_batch_size": 3},
    "ewc": {"strength": 10},
    "gem": {"examples_per_task": 9},
    "gpm": {"threshold": 0.5},
    "sgp": {"threshold": 0.9, "alpha": 1},
    "trgp": {"threshold": 0.5, "trust": 0.1},
    "covariance": {"alpha": 1, "output_weight": 1},
    "hat": {"sparsity": 0.01},  # Among 28 units, the usual penalty closes all.
    "ogd": {"gradients_per_task": 12},
    "pgn": {"column": [3, 2]},
    "rcl": {"trials": 2, "max_units": 3},
}


def new(name, **settings):
    return KINDS[name](**{**SETTINGS.get(name, {}), **settings})


def trainer(**options):
    defaults = {"epochs": 2, "batch_size": 16, "learning_rate": 0.3, "xla": False}
    return training.Trainer(**{**defaults, **options})


def run(method, folder, benchmark=None, strategy=None, **options):
    if method.name == "hat":  # Its gates start half closed.
        options = {"epochs": 8, **options}
    parts = benchmark or Blobs(), architectures.MLP((16, 12)), method, trainer(**options)
    return runner.run(*parts, folder, progress=False, strategy=strategy)


def learning(method, tasks=2, architecture=None, benchmark=None, **options):
    """Yields each task after learning it, without the runner."""
    benchmark = benchmark or Blobs(tasks + 1)
    method.build(architecture or architectures.MLP((16, 12)), benchmark.specs(), 0)
    for index in range(tasks):
        task = benchmark.load(index)
        bound = trainer(**options).for_task(training.Cluster(), 0, training.Journal(), False)
        with eagerly(bound.epochs <= 2):
            method.learn(task, benchmark.load, bound)
            method.consolidate(task, bound)
        yield task


def everything(examples):
    return examples.take(np.arange(len(examples)))


def logits(method, index, benchmark=None):
    x, _ = everything((benchmark or Blobs(index + 1)).test_set(index))
    return np.asarray(method.model_for(index)(x, training=False))


def just_learned(results):
    """The mean accuracy on tasks just after learning them. Chance is 33."""
    return np.nanmean(np.array([row[-1] for row in results.accuracy_matrix], float))


def flat(arrays):
    return np.concatenate([np.ravel(x) for x in keras.tree.flatten(arrays)]).astype(np.float64)
