"""A tagger's new labels may give old classes as background. This notices that, and mends it."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
from keras import ops, tree

from gpm_tf.core import outputs
from gpm_tf.core.anchored.rehearsal import Rehearsal
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.messages import listed

# Old classes count as unlabelled if the recorded model finds them in this share of the background.
UNLABELLED = 0.02


def may_have_one(rehearsal: Rehearsal) -> bool:
    """Whether some held output may give a class to each token or pixel."""
    values = getattr(rehearsal.model, "outputs", None)
    classifiers = [i for i, answer in rehearsal.answers.items() if answer.kind in outputs.SOFTMAX]
    return any(not values or len(values[index].shape) > 2 for index in classifiers)


def warning(rehearsal: Rehearsal, x: Any, y: Any) -> str:
    """Says so if a batch's labels leave old classes unlabelled."""
    then = rehearsal.teacher_outputs(x)
    ignored = _ignored(rehearsal.model)
    for index, label in _by_position(rehearsal, y, then).items():
        if message := _unlabelled(label, then[index], rehearsal.answers[index].width, ignored):
            return message
    return ""


def _by_position(rehearsal: Rehearsal, y: Any, values: list[Tensor]) -> dict[int, Tensor]:
    """Returns the labels of each held output that gives a class to each token or pixel."""
    labels, found = outputs.labels_of(y, outputs.of_graph(rehearsal.model), len(values)), {}
    for index, answer in rehearsal.answers.items():
        label, shape = labels[index], tuple(values[index].shape)
        if answer.kind in outputs.SOFTMAX and len(shape) > 2 and label is not None:
            sizes = zip(label.shape[1:], shape[1:-1], strict=False)
            if len(label.shape) >= len(shape) - 1 and all(None in p or p[0] == p[1] for p in sizes):
                found[index] = label
    return found


def _is_one_hot(label: Tensor, value: Tensor) -> bool:
    return len(label.shape) == len(value.shape) and label.shape[-1] != 1


def _ignored(model: keras.Layer) -> list[int]:
    """Returns the labels that the compiled losses skip, such as that of padding."""
    losses = tree.flatten(internals.compiled_losses(model)[0])
    configs = (loss.get_config() for loss in losses if isinstance(loss, keras.Loss))
    return [config["ignore_class"] for config in configs if config.get("ignore_class") is not None]


def _unlabelled(label: Tensor, then: Tensor, width: int | None, ignored: list[int]) -> str:
    """Notices old classes that the recorded model finds, and that the labels never have."""
    found = backend.to_numpy(ops.argmax(then[..., :width], axis=-1)).ravel()
    given = backend.to_numpy(label)
    given = (given.argmax(axis=-1) if _is_one_hot(label, then) else given).ravel().astype(int)
    counted = ~np.isin(given, ignored)
    if given.shape != found.shape or not counted.any():
        return ""
    given = given[counted]
    found = found[counted]
    classes, counts = np.unique(given, return_counts=True)
    old = classes[(classes >= 0) & (classes < (width or then.shape[-1]))]
    background = classes[counts.argmax()]
    hidden = found[(given == background) & ~np.isin(found, classes)]
    if background not in old or len(hidden) < UNLABELLED * counts.max():
        return ""
    return (
        f"The new labels contradict the memory: they give class {background} where the recorded "
        f"model finds class {listed(list(map(str, np.unique(hidden))))}, which they never have. If "
        f"they only leave old classes unlabelled, keep those by training with "
        f"AnchoredRule(background={background})."
    )


def with_old_classes(rehearsal: Rehearsal, background: int, x: Any, y: Any) -> Any:
    """Returns the labels with the teacher's classes in place of `background`."""
    then, filled = rehearsal.teacher_outputs(x), {}
    for index, label in _by_position(rehearsal, y, then).items():
        found = ops.argmax(then[index][..., : rehearsal.answers[index].width], axis=-1)
        if _is_one_hot(label, then[index]):
            unlabelled = (ops.argmax(label, axis=-1) == background)[..., None]
            unlabelled = unlabelled & (ops.max(label, axis=-1, keepdims=True) > 0)
            found = ops.one_hot(found, then[index].shape[-1])
        else:
            unlabelled, found = label == background, ops.reshape(found, ops.shape(label))
        filled[id(label)] = ops.where(unlabelled, ops.cast(found, label.dtype), label)
    return tree.map_structure(lambda label: filled.get(id(label), label), y)
