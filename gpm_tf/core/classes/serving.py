"""What a head adds to an export, and the checks that neither that nor its sums give an example."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from gpm_tf.core.backend import backend
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.classes import copies
from gpm_tf.core.classes.lift import Lift
from gpm_tf.core.classes.novelty import Novelty
from gpm_tf.core.classes.sums import Sums


def single_examples(sums: Sums, lift: Lift, lifted: Callable[[np.ndarray], np.ndarray]) -> str:
    """Returns a warning if there are such examples, or else an empty string.

    Args:
        sums: The head's.
        lift: Its settings.
        lifted: Applies them to rows of features.
    """
    found = [single_classes(sums, lift)]
    if _tells_apart(sums, lift) and (columns := _single_columns(sums, lift, lifted)):
        found.append(
            f"Only one distinct example has the features {_listed(columns)} of the head's input, "
            "so its features and class can be read from the head's sums. These are in a saved "
            "model or checkpoint, and in no export or preset. Keep such files as private as the "
            "data. In a table, joining rare categories into one avoids this."
        )
    return " ".join(filter(None, found))


def single_classes(sums: Sums, lift: Lift) -> str:
    """Returns a warning if a class has one distinct example, or else an empty string."""
    single = sums.counts == 1
    if _tells_apart(sums, lift):
        single |= copies.all_alike(sums.sketches, sums.counts)
    if not single.any():
        return ""
    return (
        f"The classes {_listed(sums.classes[single].tolist())} have one distinct example each, "
        "whose features can be read from the head, even in an export or preset. Add examples "
        "before you share it."
    )


def _tells_apart(sums: Sums, lift: Lift) -> bool:
    """Whether the random features differ between examples, which they do not in tiny units."""
    return bool(sums.moments()[2][lift.random].mean() * copies.SCALES[-1] ** 2 > 1)


def _single_columns(
    sums: Sums, lift: Lift, lifted: Callable[[np.ndarray], np.ndarray]
) -> list[int]:
    """Returns the inputs in which one distinct example differs from a value that all others share.

    Weighted by that difference, the mean of the lifted features is that example's. So this reads
    such a mean for each input, as an attacker would, and checks whether it is one example's lift.
    """
    (sizes, means), inputs = sums.groups(), np.arange(lift.direct)
    total, count, squares = sizes @ means, sizes.sum(), sums.squares()[inputs]
    own, found = means[:, inputs], set()
    # The shared value is 0, or in a standardised column the mean of a class without the example.
    for shared in np.zeros(lift.direct), own.min(axis=0), own.max(axis=0):
        weight = total[inputs] - shared * count
        spread = squares - shared * (total[inputs] + weight)
        users = weight**2 / np.where(spread > 0, spread, np.inf)
        whole = (np.abs(users - np.rint(users)) < 1e-3) & (users > 0.5) & (users < count - 0.5)
        if len(at := inputs[whole]):
            rows = (sums.rows(at) - shared[at, None] * total) / weight[at, None]
            gaps = np.abs(lifted(rows[:, inputs])[:, : sums.columns] - rows)
            # The waves magnify rounding, and tell apart examples that the random features do not.
            near = gaps[:, lift.random].max(axis=1) < 1e-4
            found |= set(at[near & (gaps[:, lift.random.stop :] < 0.1).all(axis=1)].tolist())
    return sorted(found)


def _listed(items: Sequence[object]) -> str:
    return f"{items[:5]}" + (f" and {len(items) - 5} more" if len(items) > 5 else "")


def endpoints(
    model: keras.Layer, head: keras.Layer
) -> tuple[dict[str, Callable[..., Any]], dict[str, Any]]:
    """Returns functions of the model's inputs, and constants, by their names."""
    import tensorflow as tf

    head.check_current(model)
    state = head.learned()

    def run(*args: Any) -> tuple[Tensor, Tensor]:
        # A `tf.function` of the model's own would hide the head's input in another graph.
        with head.watched() as calls, backend.eagerly():
            model(*args, training=False)
        return calls[-1]

    def labels(*args: Any) -> Tensor:
        if head.multi_label:
            return run(*args)[1] >= 0.5
        # Keras' own argmax has a bitwise operation, which TensorFlow Lite lacks.
        return tf.gather(tf.constant(head.classes), tf.argmax(run(*args)[1], axis=-1))

    if not state.sums.columns:  # The head came from a preset.
        return {"labels": labels}, {"classes": head.classes}
    score = Novelty(state)
    constants: dict[str, Any] = {"classes": head.classes}

    def novelty(*args: Any) -> Tensor:
        return score(head.lifted(run(*args)[0]))

    if exposed := single_classes(state.sums, state.lift):
        warnings.warn(exposed, stacklevel=5)
    if state.solution.older_novelty:
        warnings.warn(
            "The export has no `novelty_threshold`. An earlier release set it, for a score that "
            "would give examples away. Call `head.calibrate` again, and then export.",
            stacklevel=5,
        )
    elif state.solution.threshold is not None:
        constants["novelty_threshold"] = state.solution.threshold
    return {"labels": labels, "novelty": novelty}, constants
