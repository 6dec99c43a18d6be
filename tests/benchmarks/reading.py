"""Reads whole sets of examples, for comparisons."""

import numpy as np


def everything(examples):
    return examples.take(np.arange(len(examples)))


def rows(*sets):
    """Returns the (input, label) pairs of some sets, in an order that only content decides."""
    pairs = (pair for examples in sets for pair in zip(*everything(examples), strict=True))
    return sorted((x.tobytes(), int(y)) for x, y in pairs)


def task_rows(benchmark, index):
    task = benchmark.load(index)
    return rows(task.train), rows(task.validation), rows(benchmark.test_set(index))
