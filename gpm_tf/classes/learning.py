"""Adds examples to an incremental head."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gpm_tf.adapters.batches import MAX_UNKNOWN_BATCHES, Batches, Data, size_of
from gpm_tf.classes import backbone, features, labels, lift
from gpm_tf.classes.drift import Drift
from gpm_tf.classes.head import NO_CLASSES, IncrementalHead, heads_in
from gpm_tf.classes.solve import solve
from gpm_tf.classes.state import HeadState
from gpm_tf.classes.sums import RunningSums

# Features are lifted and summed about this many at a time.
CHUNK_ROWS = 512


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
        steps: The most batches to read. By default all, and 10,000 if their number is unknown.
        verbose: Whether a reading that takes over three seconds shows a progress bar. By default
            True.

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
    batches = Batches(model, _with_labels(x, y), batch_size, steps)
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
    running, drift = RunningSums(direct + width), Drift(direct + width) if moved else None
    views = [features.Features(model, head, v) for v in ([[], moved] if moved else [[]])]
    known = None if correct_only else head.classes
    for found, chunk_labels in _chunks(itertools.chain([first], pairs), views, known):
        after, *before = (head.lifted(one).numpy().astype(np.float64) for one in found)
        if not correct_only:
            running.add(after, chunk_labels)
        if drift:
            drift.add(before[0], after)
    _warn_of_gaps(batches, drift, inputs)

    sums = running.result()
    del running
    if old is not None:
        earlier = drift.corrected(old.sums) if drift else old.sums
        sums = earlier if correct_only else earlier + sums
        now = now if now.digests else old.backbone  # The head alone was given its features.
    head.state = HeadState(head.lift_settings, sums, solve(sums, direct, head.penalty), now)


def check_current(model: keras.Layer, head: IncrementalHead) -> None:
    """Raises a `ValueError` if the head is empty, or the backbone has moved since it learned."""
    if head.state is None:
        raise ValueError(NO_CLASSES)
    if head.state.backbone.differs_from(backbone.imprint(model, copy=False)):
        raise ValueError(
            "The backbone's weights have changed since its IncrementalHead last learned. Call "
            "`gpm_tf.learn_classes(model, x, correct_only=True)` on the latest inputs first."
        )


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


def _with_labels(x: Data, y: Any) -> Data:
    listed = isinstance(x, list) and all(
        isinstance(item, tuple) and item and not np.isscalar(item[0]) for item in x
    )
    if y is None:
        return iter(x) if listed else x  # A model that is not built cannot tell batches apart.
    streams = tf.data.Dataset | tf.distribute.DistributedDataset | keras.utils.PyDataset | Iterator
    if isinstance(x, streams):
        raise ValueError(
            "`y` goes with arrays only. Leave it out, and let each batch be `(inputs, labels)`."
        )
    return x, labels.as_labels(y)


def _chunks(
    pairs: Iterator[tuple[Any, Any]], views: list[features.Features], known: np.ndarray | None
) -> Iterator[tuple[list[np.ndarray], Any]]:
    """Yields the features under each view, with checked labels unless `known` is `None`."""
    waiting: list[list[np.ndarray]] = []
    tags: list[np.ndarray] = []
    read = 0
    for pair in itertools.chain(pairs, [None]):
        if pair is not None:
            if known is not None:
                tags.append(_checked_labels(*pair, known))
                known = known if len(known) else tags[-1]
            waiting.append([_checked_features(view, pair[0], read) for view in views])
            read += size_of(pair[0])
        rows = sum(len(one[0]) for one in waiting)
        if pair is None or rows >= CHUNK_ROWS:
            joined = [np.concatenate(parts) for parts in zip(*waiting, strict=True)]
            y = np.concatenate(tags) if tags else np.zeros(0)
            for start in range(0, rows, 2 * CHUNK_ROWS):
                part = slice(start, start + 2 * CHUNK_ROWS)
                yield [one[part] for one in joined], y[part]
            waiting, tags = [], []


def _checked_labels(batch: Any, y: Any, known: np.ndarray) -> np.ndarray:
    if y is None:
        raise ValueError(
            "The data has no labels. Pass `y` with arrays, or batches of `(inputs, labels)`."
        )
    y = labels.as_labels(y)
    if len(y) != size_of(batch):
        raise ValueError(f"A batch has {size_of(batch)} inputs and {len(y)} labels.")
    labels.check_same_kind(known, y)
    return y


def _checked_features(view: features.Features, batch: Any, read: int) -> np.ndarray:
    size = size_of(batch)
    found = view(batch)
    if len(found) != size:
        raise ValueError(f"The head must get one vector per example, not {len(found)} for {size}.")
    # A ReLU can turn NaN into zero, so the inputs are checked as well.
    floats = [a for a in keras.tree.flatten(batch) if isinstance(a, tf.Tensor)]
    floats = [a.numpy() for a in floats if a.dtype.is_floating and a.shape[:1] == [size]]
    for what, array in [*(("input", a) for a in floats), ("backbone's output", found)]:
        bad = np.flatnonzero(~np.isfinite(array.reshape(size, -1)).all(axis=1))
        if len(bad):
            raise ValueError(
                f"The {what} holds NaN or infinity for example {read + bad[0]}. Fill in or drop "
                "missing values, and check that training has not diverged. The head is unchanged."
            )
    return found


def _warn_of_gaps(batches: Batches, drift: Drift | None, inputs: int) -> None:
    if batches.cut_short:
        warnings.warn(
            f"The data's length is unknown, and only its first {MAX_UNKNOWN_BATCHES:,} batches "
            "were learned. Pass `steps` to read another number.",
            stacklevel=3,
        )
    if drift and drift.examples < inputs:
        warnings.warn(
            f"The backbone has changed, and {drift.examples} examples are too few to tell how its "
            f"{inputs} features moved, so old classes may suffer. After `fit`, pass all the inputs "
            "that it trained on.",
            stacklevel=3,
        )
