"""Adds examples to an incremental head, and takes them back."""

from __future__ import annotations

import dataclasses
import sys
import warnings
from typing import Any

import keras
import numpy as np

from gpm_tf.core.backend import backend
from gpm_tf.core.classes import backbone, drift, edits, exposure, ridge
from gpm_tf.core.classes.features import WeightValues
from gpm_tf.core.classes.head import NO_CLASSES, IncrementalHead, find_heads
from gpm_tf.core.classes.reading import Reading
from gpm_tf.core.classes.solve import solve
from gpm_tf.core.classes.state import HeadState
from gpm_tf.core.classes.sums import RunningSums, Sums
from gpm_tf.core.recording.batches import Data
from gpm_tf.core.subspace.drift import FEWEST_EXAMPLES, Sample

# A correction for drift warns if its errors are over this share of the features' spread. It is
# refused if it would misplace an unseen class by more than the whole spread.
MOST_UNEXPLAINED = 0.5


def learn_classes(
    model: keras.Layer,
    x: Data,
    y: Any = None,
    *,
    correct_only: bool = False,
    force: bool = False,
    batch_size: int | None = None,
    steps: int | None = None,
    verbose: bool = True,
) -> None:
    """Teaches a model's `IncrementalHead` new classes, or more examples of classes that it knows.

    It reads the data once and keeps none of it. With a frozen backbone, any number of calls in any
    order give the head that one call with all the data would. If the backbone's weights have
    changed since the last call, the head's old sums are first corrected for that, by comparing the
    features of `x` under the old weights and the new. A call that fails leaves the head as it was.
    It warns of a class with one distinct example, which can be read back from the head.

    Args:
        model: A model that ends in an `IncrementalHead`, built or not, or the head itself.
        x: The inputs, as arrays (in a list or dict for several inputs). Or inputs with their
            labels: a list or iterator of `(inputs, labels)` batches, a batched `tf.data.Dataset`
            or a `PyDataset`. Sample weights in a batch are ignored. A DataFrame's columns are
            matched by name. A data set that has `class_names` teaches those names.
        y: For arrays, one label per example, or a list of them if the head is `multi_label`.
            Labels are all numbers or all strings.
        correct_only: True corrects the head for a changed backbone, and adds no examples, so it
            needs no labels. Use it after `fit` on examples that the head has already. By default
            False.
        force: True corrects for a changed backbone even where old classes are likely to be lost,
            and only warns. By default False.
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
    >>> gpm_tf.learn_classes(model, np.array([[0.2, 1.0], [0.1, 0.9]]), [7, 7])
    >>> gpm_tf.learn_classes(model, np.array([[1.0, 0.0]]), [3])
    >>> head.classes, head.counts
    (array([3, 7]), array([1, 2]))
    """
    head = _find_only_head(model)
    old = head.state
    if old is not None:
        old.require_sums()
    elif correct_only:
        raise ValueError(NO_CLASSES)
    head.check_not_a_clone()
    progress = "Learning classes" if verbose else None
    reading = Reading(model, head, x, y, batch_size, steps, progress)
    imprint = backbone.take_imprint(model, copy=head.follow_drift)
    earlier_weights = []
    if old is not None:
        earlier_weights = backbone.recall_moved_weights(model, old.backbone, imprint)
        imprint = imprint.fill_in_from(old.backbone)
        if correct_only and not earlier_weights:
            head.state = dataclasses.replace(old, backbone=imprint)
            return

    sums, sample = _sum_examples(head, reading, earlier_weights, correct_only)
    is_corrected = False
    if old is not None:
        old_sums = old.sums
        is_corrected = old.corrected
        # The features are compared, since the weights that moved may feed other outputs only.
        if not np.array_equal(sample.before, sample.after):
            old_sums = _correct_for_drift(head, old_sums, sample, force, verbose)
            is_corrected = True
        sums = old_sums if sums is None else old_sums.plus(sums)
        del old_sums  # Corrected sums are a large copy, and solving needs the RAM.
    if sums is None or not len(sums.classes):
        raise ValueError("No example has a label, and the head has no classes. Pass some that do.")

    lift = head.lift_settings
    solution = solve(sums, lift, head.penalty)
    head.state = HeadState(
        lift, sums, solution, imprint, head.priors, reading.columns, is_corrected
    )
    if warning := exposure.describe_single_classes(sums, lift):
        warnings.warn(warning, stacklevel=2)


def unlearn_examples(
    model: keras.Layer,
    x: Data,
    y: Any = None,
    *,
    batch_size: int | None = None,
    steps: int | None = None,
    verbose: bool = True,
) -> None:
    """Takes back examples that `learn_classes` added, as after a wrong label.

    With a frozen backbone, the head becomes the one that never saw them, to within rounding. A
    class that is left with no example goes. The backbone is not changed, so it keeps whatever
    `fit` has taught it. A call that fails leaves the head as it was.

    The head keeps no examples, so it cannot look these up. It refuses them if no data could have
    the sums that they would leave, or if its sketch of their class shows that they are not in it.
    That catches most mistakes while it has fewer examples than its `width`. From there on, it
    notices wrong examples, or ones taken back twice, from about a thirtieth of their class on,
    unless the features are so few that every example has close neighbours.

    Args:
        model: A model that ends in an `IncrementalHead`, or the head itself.
        x: The same inputs that were learned, in any form that `learn_classes` takes.
        y: For arrays, the labels that they were learned with, or what those were renamed to.
        batch_size: As in `learn_classes`.
        steps: As in `learn_classes`.
        verbose: Whether a reading that takes over three seconds shows a progress bar. By default
            True.

    Raises:
        ValueError: The head cannot have learned these examples; its backbone has changed; or
            `learn_classes` would refuse the data.

    Example:

    >>> head = gpm_tf.IncrementalHead(width=16)
    >>> gpm_tf.learn_classes(head, np.eye(3), ["cat", "dog", "dgo"])
    >>> gpm_tf.unlearn_examples(head, np.eye(3)[2:], ["dgo"])
    >>> head.classes.tolist()
    ['cat', 'dog']
    """
    head = _find_only_head(model)
    old = head.learned().require_sums()
    head.check_current(model)
    progress = "Taking back" if verbose else None
    removed, _ = _sum_examples(head, Reading(model, head, x, y, batch_size, steps, progress))
    assert removed is not None
    if old.corrected:
        warnings.warn(
            "The head's sums were corrected for a backbone that has learned. Examples from before "
            "that cannot be taken back exactly: to be rid of them, learn all classes again.",
            stacklevel=2,
        )
    head.state = old.with_sums(edits.subtract_examples(old, removed), head.penalty)


def _sum_examples(
    head: IncrementalHead,
    reading: Reading,
    earlier_weights: WeightValues = (),
    correct_only: bool = False,
) -> tuple[Sums | None, Sample]:
    """Reads the data, and returns its sums and a sample of how its features have drifted.

    With `correct_only` there are no sums. The sample is empty unless there are earlier weights.
    """
    running = RunningSums(head.lift_settings, head.multi_label)
    sample = Sample(head.lift_settings.features)
    for features, y in reading.read_chunks(earlier_weights, labelled=not correct_only):
        if not correct_only:
            running.add(_lift(head, features[0]), y)
        if earlier_weights:
            sample.add(before=features[1], after=features[0])
    if correct_only:
        return None, sample
    return running.result(), sample


def _lift(head: IncrementalHead, features: np.ndarray) -> np.ndarray:
    return backend.to_numpy(head.lift_features(features)).astype(np.float64)


def _correct_for_drift(
    head: IncrementalHead, sums: Sums, sample: Sample, force: bool, verbose: bool
) -> Sums:
    """Carries the sums over to today's backbone, and says so."""
    before = _lift(head, sample.before)[:, : sums.columns]
    after = _lift(head, sample.after)[:, : sums.columns]
    lift = head.lift_settings
    correction = drift.correct(sums, before, after, ridge.compute_scales(sums, lift), lift.random)
    news = f"The backbone has changed: its features moved by {correction.moved:.0%} of their spread"
    count = len(sample.after)
    advice = (
        "Pass all the inputs that `fit` trained on. To move the features less, lower the learning "
        "rate, or protect the backbone with a GPMOptimizer."
    )
    if correction.misplaced > 1 and not force:
        raise ValueError(
            f"{news}. A correction would miss old classes by about {correction.misplaced:.0%} of "
            f"it, and is likely to lose them. {advice} The head is unchanged, so it fits the "
            "earlier weights. To correct it all the same, pass `force=True`."
        )
    error = max(correction.unexplained, correction.misplaced)
    if error > MOST_UNEXPLAINED or count < FEWEST_EXAMPLES:
        warnings.warn(
            f"{news}. A correction from {count:,} examples cannot be trusted to follow that, so "
            f"old classes may suffer. {advice}",
            stacklevel=3,
        )
    elif verbose:
        print(f"{news}. The head's old sums were corrected for that.", file=sys.stderr)
    return correction.sums


def _find_only_head(model: keras.Layer) -> IncrementalHead:
    if not isinstance(model, keras.Layer):
        raise TypeError(
            f"Pass a Keras model first, and then its data. Received: {type(model).__name__}"
        )
    heads = find_heads(model)
    if len(heads) != 1:
        raise ValueError(
            f"Model '{model.name}' must end in one IncrementalHead, but it has {len(heads)}. Make "
            "it as `keras.Sequential([backbone, gpm_tf.IncrementalHead()])`."
        )
    return heads[0]
