"""Changes to the sums that a user may ask for, each refused if it would leave them wrong."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from scipy.linalg import lapack

from gpm_tf.core.classes import copies, labels, solve
from gpm_tf.core.classes.lift import Lift
from gpm_tf.core.classes.state import HeadState
from gpm_tf.core.classes.sums import Sums

_SEE = "`head.classes` lists those that it has. The head is unchanged."
# What rounding may leave behind, as a share of one example's squared distance from the mean.
ROUNDING = 2e-3


def new_names(sums: Sums, names: Mapping[Any, Any]) -> np.ndarray:
    """Returns each class's label after all of `names` are changed at once."""
    if not isinstance(names, Mapping):
        raise TypeError(f"Pass a dict from each old label to its new one. Received: {names!r}")
    rows = labels.places(sums.classes, labels.as_labels(list(names)), _SEE)
    kept = np.delete(np.arange(len(sums.classes)), rows)
    both = labels.aligned(sums.classes[kept], labels.as_labels(list(names.values())))
    found = np.concatenate(both)[np.argsort(np.concatenate([kept, rows]))]
    if sums.together is not None:
        for a, b in np.argwhere(np.triu((found[:, None] == found) * sums.together, 1)):
            raise ValueError(
                f"{sums.together[a, b]} examples have both {sums.classes[a].item()!r} and "
                f"{sums.classes[b].item()!r}, and would count twice in the joined class. Take them "
                "back with `unlearn_examples`, and learn them with one label, before joining."
            )
    return found


def without(sums: Sums, classes: Any) -> Sums:
    """Returns the sums without one class, or several."""
    several = isinstance(classes, Iterable) and not isinstance(classes, str | bytes)
    gone = labels.as_labels(list(classes) if several else [classes])
    kept = np.ones(len(sums.classes), bool)
    kept[labels.places(sums.classes, gone, _SEE)] = False
    return sums if kept.all() else sums.only(kept)


def taken_back(state: HeadState, some: Sums) -> Sums:
    """Returns the state's sums without some of their examples."""
    sums, lift = state.sums, state.lift
    rows = labels.places(sums.classes, some.classes, _SEE)
    for at in np.flatnonzero(some.counts > sums.counts[rows]):
        raise ValueError(
            f"The head learned {sums.counts[rows[at]]} examples of {some.classes[at].item()!r}, "
            f"so it cannot take back {some.counts[at]}. The head is unchanged."
        )
    left, scale = sums.plus(some, -1), solve.scales(sums, lift)[lift.random]
    emptied = left.counts == 0
    rest = np.mean((left.totals[emptied, lift.random] * scale) ** 2, axis=1)
    left = left.only(~emptied)
    # A correction for drift leaves the sketches as the earlier backbone made them.
    missing = not state.corrected and copies.lacks(
        sums.sketches[rows], some.sketches, ROUNDING / scale[0] ** 2
    )
    if missing or (rest > ROUNDING).any() or not _possible(left, lift, scale[0]):
        raise ValueError(
            "The head cannot have learned these examples with these labels, or has taken them back "
            "already. Pass the very inputs and labels that `learn_classes` got, with no random "
            "augmentation. The head is unchanged."
        )
    return left


def _possible(sums: Sums, lift: Lift, scale: float) -> bool:
    """Whether some examples could have these sums, whose variance is nowhere negative."""
    if sums.examples < sums.counts.max(initial=0):
        return False
    if not len(sums.classes):
        return True
    within = sums.within(np.arange(lift.columns)[lift.random])
    within[np.diag_indices_from(within)] += ROUNDING * lift.width / scale**2 / sums.examples
    return not lapack.dpotrf(within, overwrite_a=True, clean=False)[1]


def merged(ours: HeadState | None, theirs: HeadState, keep: bool) -> HeadState:
    """Returns a state with the sums of both, still to be solved. `keep` copies the backbone."""
    if ours is not None:
        _check_same_features(ours, theirs)
        theirs = dataclasses.replace(
            ours,
            sums=ours.sums.plus(theirs.sums),
            backbone=ours.backbone.or_else(theirs.backbone),
            columns=ours.columns or theirs.columns,
            corrected=ours.corrected or theirs.corrected,
        )
    kept = dataclasses.replace(theirs.backbone, values=theirs.backbone.values if keep else {})
    return dataclasses.replace(theirs, backbone=kept)


def _check_same_features(ours: HeadState, theirs: HeadState) -> None:
    if ours.backbone.differs_from(theirs.backbone) or ours.backbone.conflict(theirs.backbone):
        what = "weights" if ours.backbone.differs_from(theirs.backbone) else "vocabularies"
        raise ValueError(
            f"The heads learned on backbones with different {what}, so their sums do not add up. "
            "Let each site start from one saved model, and keep its backbone frozen."
        )
    if ours.columns and theirs.columns and ours.columns != theirs.columns:
        raise ValueError(
            f"One head learned from the columns {list(ours.columns)}, and the other from "
            f"{list(theirs.columns)}. Give both sites the same columns, in the same order."
        )
