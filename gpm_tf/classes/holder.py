"""A head's state, and the arrays that its forward pass reads."""

from __future__ import annotations

import base64
import io
import weakref
from typing import Any

import keras
import numpy as np

from gpm_tf.backend import backend
from gpm_tf.backend.base import Tensor
from gpm_tf.classes import priors
from gpm_tf.classes.lift import Lift
from gpm_tf.classes.state import HeadState, decode, encode


class Holder(backend.Checkpointed):  # type: ignore[name-defined]
    """Keeps all this out of Keras' sight, so that none of it is taken for a weight or a layer.

    The kernel has no fixed shape, so a function that was traced earlier sees new classes.

    Attributes:
        priors: The state's, or those for the first state.
        clone: Whether the head was made from the config of one that had classes, and has none.
        model: The model that the head last learned in, or was loaded with.
        calls: While the head is watched, the input and the output of each call.
        vouched: Whether the backbone needs no look: it has just had one, or is being trained.
        saved_within: The model that is being saved, if any.
        given: The arrays that `indices` has returned, by their id.
        gave_any: Whether `indices` has been called at all.
    """

    def __init__(self, chosen: priors.Priors) -> None:
        self.state: HeadState | None = None
        self.lift, self.priors, self.clone, self.vouched = Lift(0, 0, 0), chosen, False, False
        self.model: weakref.ref[keras.Layer] | None = None
        self.calls: list[tuple[Tensor, Tensor]] | None = None
        self.saved_within: keras.Layer | None = None
        self.given: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
        self.gave_any = False

    def build(self, lift: Lift) -> None:
        if self.lift.features:
            check_alike(self.lift, lift)
            return
        self.lift = lift
        self.matrices = backend.Growing(lift.matrices(), fixed=True)
        self.centre = backend.Growing(np.zeros(lift.columns, np.float32), fixed=True)
        self.kernel = backend.Growing(np.zeros((lift.columns, 0), np.float32))
        self.bias = backend.Growing(np.zeros(0, np.float32))

    def install(self, state: HeadState | None) -> None:
        """Makes `state` the head's. Whatever can fail comes before the first change."""
        if state is not None:
            found, missing = state.solution, (0, state.lift.columns - len(state.solution.centre))
            kernel, bias = priors.applied(state.priors, state.sums, found)
            kernel = np.pad(kernel, [missing, (0, 0)]).astype(np.float32)
            self.build(state.lift)
            self.centre.assign(np.pad(found.centre, missing).astype(np.float32))
            self.kernel.assign(kernel / np.float32(found.temperature))
            self.bias.assign((bias / found.temperature).astype(np.float32))
            self.priors = state.priors
        elif self.lift.features:
            self.kernel.assign(np.zeros((self.lift.columns, 0), np.float32))
            self.bias.assign(np.zeros(0, np.float32))
        self.state, self.clone = state, False

    def serialize(self) -> str:
        """Called by `tf.train.Checkpoint`."""
        arrays: dict[str, Any] = {} if self.state is None else encode(self.state)
        np.savez(buffer := io.BytesIO(), **arrays)
        return base64.b64encode(buffer.getbuffer()).decode()

    def deserialize(self, string_value: str) -> None:
        """Called by `tf.train.Checkpoint`."""
        self.install(decode(np.load(io.BytesIO(base64.b64decode(string_value)))))


def check_alike(ours: Lift, theirs: Lift) -> None:
    """Refuses sums that were taken over other random features."""
    for name, a, b in zip(("number of inputs", "`width`", "`seed`"), ours, theirs, strict=True):
        if a != b:
            raise ValueError(
                f"The two heads differ in their {name}: {a} here, and {b} in the other. Make both "
                "with the same arguments, on the same backbone."
            )
