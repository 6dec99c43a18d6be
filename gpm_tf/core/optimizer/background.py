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
from gpm_tf.core.messages import join_names

# Old classes count as unlabelled if the teacher, which is the model as it was recorded, finds them
# in this share of the background.
UNLABELLED = 0.02


def may_have_background(rehearsal: Rehearsal) -> bool:
    """Whether some held output may give a class to each token or pixel."""
    graph_outputs = getattr(rehearsal.model, "outputs", None)
    return any(
        not graph_outputs or len(graph_outputs[index].shape) > 2
        for index, answer in rehearsal.answers.items()
        if answer.kind in outputs.SOFTMAX
    )


def describe_unlabelled(rehearsal: Rehearsal, x: Any, y: Any) -> str:
    """Returns a warning if a batch's labels leave old classes unlabelled, or an empty string."""
    teacher_scores = rehearsal.teacher_outputs(x)
    ignored = _find_ignored_labels(rehearsal.model)
    for index, labels in _find_position_labels(rehearsal, y, teacher_scores).items():
        width = rehearsal.answers[index].width
        message = _describe_unlabelled(labels, teacher_scores[index], width, ignored)
        if message:
            return message
    return ""


def _find_position_labels(rehearsal: Rehearsal, y: Any, scores: list[Tensor]) -> dict[int, Tensor]:
    """Returns the labels of each held output that gives a class to each token or pixel."""
    labels = outputs.match_labels(y, outputs.describe_graph(rehearsal.model), len(scores))
    return {
        index: labels[index]
        for index, answer in rehearsal.answers.items()
        if answer.kind in outputs.SOFTMAX and _covers_positions(labels[index], scores[index])
    }


def _covers_positions(labels: Tensor | None, scores: Tensor) -> bool:
    """Whether the scores have axes between the batch and the classes, and the labels match them."""
    positions = tuple(scores.shape)[1:-1]
    if not positions or labels is None or len(labels.shape) <= len(positions):
        return False
    return all(
        None in (labelled, scored) or labelled == scored
        for labelled, scored in zip(labels.shape[1:], positions, strict=False)
    )


def _is_one_hot(labels: Tensor, scores: Tensor) -> bool:
    return len(labels.shape) == len(scores.shape) and labels.shape[-1] != 1


def _find_ignored_labels(model: keras.Layer) -> list[int]:
    """Returns the labels that the compiled losses skip, such as that of padding."""
    losses = tree.flatten(internals.compiled_losses(model)[0])
    configs = (loss.get_config() for loss in losses if isinstance(loss, keras.Loss))
    return [config["ignore_class"] for config in configs if config.get("ignore_class") is not None]


def _describe_unlabelled(
    labels: Tensor, scores: Tensor, width: int | None, ignored: list[int]
) -> str:
    """Warns of old classes that the teacher's `scores` find, and that the labels never have."""
    predicted = backend.to_numpy(ops.argmax(scores[..., :width], axis=-1)).ravel()
    given = backend.to_numpy(labels)
    if _is_one_hot(labels, scores):
        given = given.argmax(axis=-1)
    given = given.ravel().astype(int)
    counted = ~np.isin(given, ignored)
    if given.shape != predicted.shape or not counted.any():
        return ""
    given = given[counted]
    predicted = predicted[counted]
    classes, counts = np.unique(given, return_counts=True)
    old = classes[(classes >= 0) & (classes < (width or scores.shape[-1]))]
    background = classes[counts.argmax()]  # The commonest label is taken for the background.
    hidden = predicted[(given == background) & ~np.isin(predicted, classes)]
    if background not in old or len(hidden) < UNLABELLED * counts.max():
        return ""
    return (
        f"The new labels contradict the memory: they give class {background} where the recorded "
        f"model finds class {join_names(list(map(str, np.unique(hidden))))}, "
        f"which they never have. If "
        f"they only leave old classes unlabelled, keep those by training with "
        f"AnchoredRule(background={background})."
    )


def fill_in_old_classes(rehearsal: Rehearsal, background: int, x: Any, y: Any) -> Any:
    """Returns the labels with the teacher's classes in place of `background`."""
    teacher_scores = rehearsal.teacher_outputs(x)
    filled = {}
    for index, labels in _find_position_labels(rehearsal, y, teacher_scores).items():
        scores = teacher_scores[index]
        predicted = ops.argmax(scores[..., : rehearsal.answers[index].width], axis=-1)
        if _is_one_hot(labels, scores):
            is_background = (ops.argmax(labels, axis=-1) == background)[..., None]
            # A position whose label is all zeros has no class, and stays so.
            is_background = is_background & (ops.max(labels, axis=-1, keepdims=True) > 0)
            predicted = ops.one_hot(predicted, scores.shape[-1])
        else:
            is_background = labels == background
            predicted = ops.reshape(predicted, ops.shape(labels))
        filled[id(labels)] = ops.where(is_background, ops.cast(predicted, labels.dtype), labels)
    return tree.map_structure(lambda labels: filled.get(id(labels), labels), y)
