"""A few numbers that tell whether a model still treats its inputs as it did.

Stand-ins enter behind a model's preprocessing, and so cannot show a change there. A made-up batch
can. Only some random sums of what the model makes of it are kept.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import tree

from gpm_tf.core.adapters import hub, vocabularies
from gpm_tf.core.adapters.layers import made_up_batch
from gpm_tf.core.anchored import answers
from gpm_tf.core.anchored.at_head.taps import Tap
from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.anchored.tasks import Task
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Tensor

# The sums that are kept of each result.
SUMS = 8
# Devices round differently, by up to about 1e-3.
TOLERANCE = 0.01

Signature = tuple[float, ...]


def describe_preprocessing(chain: Chain, start: int) -> Signature:
    """Describes the stages before `start`. It is empty if the model's inputs are not known."""
    return _compute_signature(chain, lambda batch: [chain.entering(batch, start)])


def sign(task: Task, chain: Chain, start: int) -> Task:
    """Returns a record that knows the stages before `start` as they are now."""
    checksum = answers.checksum(chain.layers(0, start))
    return dataclasses.replace(
        task, checksum=checksum, signature=describe_preprocessing(chain, start)
    )


def of_features(tap: Tap, weights: dict[int, Tensor], width: int) -> Signature:
    """Describes the preprocessing, and the first `width` features under these `weights`."""

    def results(batch: Any) -> list[Any]:
        weightless = tap.chain.entering(batch, tap.chain.start(tap.body[0]) or 0)
        features = tap.compute_features(tap.entering(batch), weights)
        return [weightless, features[:, :width]]

    return _compute_signature(tap.chain, results)


def _compute_signature(chain: Chain, results: Callable[[Any], list[Any]]) -> Signature:
    """Returns the sums of the `results` for a made-up batch, or none if they do not repeat."""
    # The user's layers may raise anything on made-up inputs.
    with contextlib.suppress(Exception), backend.in_step(), internals.stateless_scope({}):
        batch = _make_batch(chain)
        first = _sum_each(results(batch))
        again = _sum_each(results(batch))
        if _agree(first, again, chain):  # Otherwise the model is random.
            return tuple(map(float, first))
    return ()


def _sum_each(results: list[Any]) -> Signature:
    return tuple(np.concatenate([_sums(tensors) for tensors in results]))


def _make_batch(chain: Chain) -> Any:
    if hub.has_preprocessor(chain.model):
        return hub.preprocess(chain.model, hub.made_up_samples(chain.model))
    nesting = internals.graph_ends(chain.model)[0]
    return tree.pack_sequence_as(nesting, made_up_batch(chain.model))


def _sums(tensors: Any) -> np.ndarray:
    """Returns random sums of all numbers, as shares of their length, and its logarithm."""
    arrays = [backend.to_numpy(tensor).ravel() for tensor in tree.flatten(tensors)]
    numbers = [array for array in arrays if array.dtype.kind in "biuf"]
    values = np.nan_to_num(np.concatenate([*numbers, [1e-6]], dtype=np.float64), posinf=0, neginf=0)
    length = np.linalg.norm(values)
    # Stored signatures rely on these signs, and NumPy never changes `RandomState`'s stream.
    signs = 2.0 * np.random.RandomState(0).randint(2, size=(SUMS, len(values)), dtype="int8") - 1
    return np.append(signs @ values / length, np.log(length))


def _agree(expected: Signature, actual: Signature, chain: Chain) -> bool:
    tolerance = max(TOLERANCE, 3 * answers.tolerance(chain))
    return len(expected) == len(actual) and np.allclose(expected, actual, rtol=0, atol=tolerance)


def differs(task: Task, signature: Signature, chain: Chain) -> bool:
    """Whether a model has another signature, or other vocabularies, than a task knows.

    A vocabulary that has grown may know a word of the made-up batch, so it is judged by its order.
    """
    if vocabularies.find_reordered(chain.model, task.vocabularies):
        return True
    has_grown = vocabularies.fingerprint(chain.model) != task.vocabularies
    if not task.signature or not signature or (has_grown and task.vocabularies):
        return False
    return not _agree(task.signature, signature, chain)
