"""Adds examples to an incremental head."""

from __future__ import annotations

import itertools
import sys
import warnings
from typing import Any

import keras
import numpy as np

from gpm_tf.backend import backend
from gpm_tf.classes import backbone, drift, features, lift, reading
from gpm_tf.classes.head import NO_CLASSES, IncrementalHead, heads_in
from gpm_tf.classes.solve import scales, solve
from gpm_tf.classes.state import HeadState
from gpm_tf.classes.sums import RunningSums, Sums
from gpm_tf.recording.batches import MAX_UNKNOWN_BATCHES, Batches, Data

# A correction for drift warns if it has fewer examples, or misses more of the features' spread.
FEWEST_DRIFT_EXAMPLES, MOST_UNEXPLAINED = 20, 0.5


def learn_classes(
    model: keras.Layer,
    x: Data,
    y: Any = None,
    *,
    correct_only: bool = False,
    batch_size: int | None = None,
    steps: int | None = None,
    verbose: bool = True,
) -> None:
    """Teaches a model's `IncrementalHead` new classes, or more examples of classes that it knows.

    It reads the data once and keeps none of it. With a frozen backbone, any number of calls in any
    order give the head that one call with all the data would. If the backbone's weights have
    changed since the last call, the head's old sums are first corrected for that, by comparing the
    features of `x` under the old weights and the new. A call that fails leaves the head as it was.

    Args:
        model: A model that ends in an `IncrementalHead`, built or not, or the head itself.
        x: The inputs, as arrays (in a list or dict for several inputs). Or inputs with their
            labels: a list or iterator of `(inputs, labels)` batches, a batched `tf.data.Dataset`
            or a `PyDataset`. Sample weights in a batch are ignored.
        y: For arrays, one label per example. Labels are all numbers or all strings.
        correct_only: True corrects the head for a changed backbone, and adds no examples, so it
            needs no labels. Use it after `fit` on examples that the head has already. By default
            False.
        batch_size: For arrays. By default chosen from the size of an example.
        steps: The most batches to read. By default all, but a stream of unknown length is refused
            once it passes 10,000.
        verbose: Whether a reading that takes over three seconds shows a progress bar, and a
            correction for a changed backbone is reported. By default True. A correction that
            cannot be trusted warns either way.

    Raises:
        TypeError: `model` is not a Keras model, or `x` is not data.
        ValueError: The model does not end in one `IncrementalHead`; the data is empty, endless or
            not finite; the labels are missing, too many, too few or of mixed kinds; or the backbone
            has changed in a way that cannot be corrected.

    Example:

    >>> head = gpm_tf.IncrementalHead()
    >>> model = keras.Sequential([head])
    >>> gpm_tf.learn_classes(model, np.array([[0.0, 1.0], [0.1, 0.9]]), [7, 7])
    >>> gpm_tf.learn_classes(model, np.array([[1.0, 0.0]]), [3])
    >>> head.classes, head.counts
    (array([3, 7]), array([1, 2]))
    """
    head = _head_of(model)
    old = head.state
    if correct_only and old is None:
        raise ValueError(NO_CLASSES)
    batches = Batches(model, reading.with_labels(model, x, y), batch_size, steps)
    pairs = batches.labelled("Learning classes" if verbose else None)
    first = next(pairs, None)
    if first is None:
        raise ValueError("The data is empty. Pass at least one example.")
    features.build(model, head, first[0])
    now = backbone.imprint(model, copy=head.follow_drift)
    moved = backbone.earlier_values(model, old.backbone, now) if old else []
    if correct_only and not moved:
        return

    inputs, width, _ = head.lift_settings
    direct = lift.direct_columns(inputs)
    running, sample = RunningSums(direct + width), drift.Sample(inputs)
    views = [features.Features(model, head, v) for v in ([[], moved] if moved else [[]])]
    known = None if correct_only else head.classes
    for found, tags in reading.chunks(itertools.chain([first], pairs), views, known):
        if not correct_only:
            running.add(_lifted(head, found[0]), tags)
        if moved:
            sample.add(before=found[1], after=found[0])
    if batches.cut_short:
        raise ValueError(
            f"The data's length is unknown, and it goes on past {MAX_UNKNOWN_BATCHES:,} batches. "
            "Say how many to read at most with `steps`. The head is unchanged."
        )

    sums = running.result()
    del running
    if old is not None:
        earlier = _corrected(head, old.sums, sample, verbose) if moved else old.sums
        sums = earlier if correct_only else earlier + sums
        now = now if now.digests else old.backbone  # The head alone was given its features.
    head.state = HeadState(head.lift_settings, sums, solve(sums, direct, head.penalty), now)


def _lifted(head: IncrementalHead, found: np.ndarray) -> np.ndarray:
    return backend.to_numpy(head.lifted(found)).astype(np.float64)


def _corrected(head: IncrementalHead, sums: Sums, sample: drift.Sample, verbose: bool) -> Sums:
    """Carries the sums over to today's backbone, and says so."""
    if np.array_equal(sample.before, sample.after):  # The weights that moved feed other outputs.
        return sums
    scale = scales(sums, lift.direct_columns(head.lift_settings[0]))
    found = drift.correct(sums, _lifted(head, sample.before), _lifted(head, sample.after), scale)
    news = f"The backbone has changed: its features moved by {found.moved:.0%} of their spread"
    count = len(sample.after)
    if found.unexplained > MOST_UNEXPLAINED or count < FEWEST_DRIFT_EXAMPLES:
        warnings.warn(
            f"{news}. A correction from {count:,} examples cannot be trusted to follow that, so "
            "old classes may suffer. Pass all the inputs that `fit` trained on. To move the "
            "features less, lower the learning rate, or protect the backbone with a GPMOptimizer.",
            stacklevel=3,
        )
    elif verbose:
        print(f"{news}. The head's old sums were corrected for that.", file=sys.stderr)
    return found.sums


def _head_of(model: keras.Layer) -> IncrementalHead:
    if not isinstance(model, keras.Layer):
        raise TypeError(
            f"Pass a Keras model first, and then its data. Received: {type(model).__name__}"
        )
    heads = heads_in(model)
    if len(heads) != 1:
        raise ValueError(
            f"Model '{model.name}' must end in one IncrementalHead, but it has {len(heads)}. Make "
            "it as `keras.Sequential([backbone, gpm_tf.IncrementalHead()])`."
        )
    return heads[0]
