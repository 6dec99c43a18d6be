"""Changes to the sums that a user may ask for, each refused if it would leave them wrong."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from scipy.linalg import lapack

from gpm_tf.core.classes import copies, labels, ridge
from gpm_tf.core.classes.lift import Lift
from gpm_tf.core.classes.state import HeadState
from gpm_tf.core.classes.sums import Sums

_ADVICE = "`head.classes` lists those that it has. The head is unchanged."
# What rounding may leave behind, as a share of one example's squared distance from the mean.
ROUNDING = 2e-3


def rename_labels(sums: Sums, names: Mapping[Any, Any]) -> np.ndarray:
    """Returns each class's label after all of `names` are changed at once."""
    if not isinstance(names, Mapping):
        raise TypeError(f"Pass a dict from each old label to its new one. Received: {names!r}")
    renamed = labels.find_indices(sums.classes, labels.as_labels(list(names)), _ADVICE)
    kept = np.delete(np.arange(len(sums.classes)), renamed)
    aligned = labels.align(sums.classes[kept], labels.as_labels(list(names.values())))
    new_labels = np.concatenate(aligned)[np.argsort(np.concatenate([kept, renamed]))]
    if sums.together is not None:
        clashes = np.argwhere(np.triu((new_labels[:, None] == new_labels) * sums.together, 1))
        if len(clashes):
            first, second = clashes[0]
            raise ValueError(
                f"{sums.together[first, second]} examples have both "
                f"{sums.classes[first].item()!r} and {sums.classes[second].item()!r}, and would "
                "count twice in the joined class. Take them back with `unlearn_examples`, and "
                "learn them with one label, before joining."
            )
    return new_labels


def remove_classes(sums: Sums, classes: Any) -> Sums:
    """Returns the sums without one class, or several."""
    if isinstance(classes, str | bytes) or not isinstance(classes, Iterable):
        classes = [classes]
    is_kept = np.ones(len(sums.classes), bool)
    is_kept[labels.find_indices(sums.classes, labels.as_labels(list(classes)), _ADVICE)] = False
    if is_kept.all():
        return sums
    return sums.keep_classes(is_kept)


def subtract_examples(state: HeadState, removed: Sums) -> Sums:
    """Returns the state's sums without some of their examples."""
    sums = state.sums
    lift = state.lift
    indices = labels.find_indices(sums.classes, removed.classes, _ADVICE)
    is_overdrawn = removed.counts > sums.counts[indices]
    if is_overdrawn.any():
        first = is_overdrawn.argmax()
        raise ValueError(
            f"The head learned {sums.counts[indices[first]]} examples of "
            f"{removed.classes[first].item()!r}, so it cannot take back {removed.counts[first]}. "
            "The head is unchanged."
        )
    remaining = sums.plus(removed, -1)
    scale = ridge.compute_scales(sums, lift)[lift.random]
    # A class that has lost all its examples must be left with a total of zero.
    is_emptied = remaining.counts == 0
    residues = np.mean((remaining.totals[is_emptied, lift.random] * scale) ** 2, axis=1)
    remaining = remaining.keep_classes(~is_emptied)
    # A correction for drift leaves the sketches as the earlier backbone made them.
    are_missing = not state.corrected and copies.lacks_examples(
        sums.sketches[indices], removed.sketches, ROUNDING / scale[0] ** 2
    )
    if are_missing or (residues > ROUNDING).any() or not _are_possible(remaining, lift, scale[0]):
        raise ValueError(
            "The head cannot have learned these examples with these labels, or has taken them back "
            "already. Pass the very inputs and labels that `learn_classes` got, with no random "
            "augmentation. The head is unchanged."
        )
    return remaining


def _are_possible(sums: Sums, lift: Lift, scale: float) -> bool:
    """Whether some examples could have these sums: the covariance is positive semidefinite."""
    if sums.examples < sums.counts.max(initial=0):
        return False
    if not len(sums.classes):
        return True
    covariance = sums.compute_covariance(np.arange(lift.columns)[lift.random])
    covariance[np.diag_indices_from(covariance)] += ROUNDING * lift.width / scale**2 / sums.examples
    _, cholesky_failed = lapack.dpotrf(covariance, overwrite_a=True, clean=False)
    return not cholesky_failed


def merge_states(ours: HeadState | None, theirs: HeadState, keep_copies: bool) -> HeadState:
    """Returns a state with the sums of both, still to be solved.

    `keep_copies` is whether it keeps the copies of the backbone's weights.
    """
    merged = theirs
    if ours is not None:
        _check_same_features(ours, theirs)
        merged = dataclasses.replace(
            ours,
            sums=ours.sums.plus(theirs.sums),
            backbone=ours.backbone.fill_in_from(theirs.backbone),
            columns=ours.columns or theirs.columns,
            corrected=ours.corrected or theirs.corrected,
        )
    if keep_copies:
        return merged
    return dataclasses.replace(merged, backbone=dataclasses.replace(merged.backbone, values={}))


def _check_same_features(ours: HeadState, theirs: HeadState) -> None:
    weights_differ = ours.backbone.differs_from(theirs.backbone)
    if weights_differ or ours.backbone.find_conflict(theirs.backbone):
        difference = "weights" if weights_differ else "vocabularies"
        raise ValueError(
            f"The heads learned on backbones with different {difference}, so their sums do not add "
            "up. Let each site start from one saved model, and keep its backbone frozen."
        )
    if ours.columns and theirs.columns and ours.columns != theirs.columns:
        raise ValueError(
            f"One head learned from the columns {list(ours.columns)}, and the other from "
            f"{list(theirs.columns)}. Give both sites the same columns, in the same order."
        )
