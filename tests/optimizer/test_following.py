"""A projector takes in a new basis without a new trace only where a step would stay right."""

import keras
import numpy as np
import pytest

from gpm_tf.core.backend import backend
from gpm_tf.core.optimizer.projection import Projector
from gpm_tf.core.subspace import Subspace


def axes(dim, rank):
    return Subspace(np.eye(dim, rank, dtype="f4")[None])


def projector(dim, rank):
    return Projector(axes(dim, rank), keras.Variable)


def free(one, dim):
    return int(backend.to_numpy(one.columns(np.ones((1, dim, 1), "f4"))).sum())


@pytest.mark.parametrize(
    ("dim", "before", "after", "pinned", "follows"),
    [
        (8, 2, 5, False, True),
        (8, 2, 5, True, False),
        (8, 0, 2, False, False),
        (8, 2, 8, False, False),
        (200, 2, 5, False, False),
    ],
    ids=["narrow", "pinned", "from nothing", "to everything", "wide"],
)
def test_it_follows_or_stays_as_it_was(dim, before, after, pinned, follows):
    one = projector(dim, before)
    one.pinned = pinned
    assert one.follow(axes(dim, after)) == follows
    assert free(one, dim) == dim - (after if follows else before)
