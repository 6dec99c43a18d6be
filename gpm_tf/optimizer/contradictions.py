"""New labels that contradict what the memory holds: notices them, and mends a tagger's."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
from keras import ops, tree

from gpm_tf import outputs
from gpm_tf.anchored import objective
from gpm_tf.anchored.rehearsal import Rehearsal
from gpm_tf.backend import backend, internals
from gpm_tf.backend.base import Tensor
from gpm_tf.memory.live import LiveMemory
from gpm_tf.messages import listed

# A `fit` was held back if going on so many times as far, in the direction that its answers took,
# would halve its loss, and gain this share of the loss that a constant answer has.
FURTHER, LEAST_GAIN = (1, 3, 9, 27), 0.1
# An old task is the cause if its stand-ins' answers went this share of the way that the new inputs'
# did. The model then cannot tell the two apart. Together such tasks must have this weight.
DRAGGED, HEAVY = 0.3, 0.5
# Rehearsal's gradient starts at 0, so a `fit`'s first steps drag the stand-ins along whatever the
# labels are. This bound on them was not tuned.
FIRST_STEPS = 16
# Old classes count as unlabelled if the recorded model finds them in this share of the background.
UNLABELLED = 0.02


def contradiction(rehearsal: Rehearsal, live: LiveMemory, x: Any, y: Any, steps: int) -> str:
    """Returns a warning if a batch contradicts old tasks, after a `fit` of so many `steps`."""
    model, rule, held = rehearsal.model, live.anchoring, rehearsal.answers
    if rule.background is not None:
        return ""  # The user has told the rule how to settle it.
    then = rehearsal.teacher_outputs(x)
    for index, label in _by_position(rehearsal, y, then).items():
        if message := _unlabelled(label, then[index], held[index].width, _ignored(model)):
            return message
    if (rule.half_life or np.inf) <= len(live.tasks):
        return ""  # Likewise: the old tasks are meant to give way.
    if steps < FIRST_STEPS:
        return ""
    with backend.in_step(), internals.stateless_scope({}), internals.keeping_losses(model):
        nested, loss = model(x, training=False), internals.copy_of_loss(model)
        now = tree.flatten(nested)
        for index, answer in held.items():
            new, old = (outputs.scores(one[index], answer.kind) for one in (now, then))
            tried = [
                new,
                ops.mean(new, axis=0) + 0 * new,
                *(new + k * (new - old) for k in FURTHER),
            ]
            values = (outputs.from_scores(one, answer.kind) for one in tried)
            flat = ([*now[:index], one, *now[index + 1 :]] for one in values)
            own, constant, *further = (
                float(ops.mean(loss(y, tree.pack_sequence_as(nested, one), None))) for one in flat
            )
            if not own - min(further) > max(abs(own) / 2, LEAST_GAIN * abs(constant)):
                continue
            least = DRAGGED * float(ops.mean(objective.distillation(new, old, answer.kind)))
            names = [task.name for task in live.tasks if rehearsal.moved(task, index) > least]
            if sum(map(objective.weights(live.tasks, rule).rehearsal.__getitem__, names)) >= HEAVY:
                return (
                    "The new labels contradict what the memory holds for inputs like those of "
                    f"{listed(list(map(repr, names)))}, so `fit` cannot learn them. If the old "
                    "answers are out of date, call `memory.forget(name)`, or let them fade with "
                    "AnchoredRule(half_life=1). If both hold, give the model an input that tells "
                    "them apart."
                )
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
