"""Holds a head's state, and the arrays on the device that its forward pass reads."""

from __future__ import annotations

import base64
import io
import weakref
from typing import Any

import keras
import numpy as np

from gpm_tf.core.backend import backend
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.classes import storage
from gpm_tf.core.classes.lift import Lift
from gpm_tf.core.classes.priors import Priors, apply_priors
from gpm_tf.core.classes.state import HeadState


class Holder(backend.Checkpointed):  # type: ignore[name-defined]
    """Keeps these out of Keras' sight, so that none is taken for a weight or a layer.

    The kernel has no fixed shape, so a function that was traced earlier sees new classes.

    Attributes:
        priors: The state's, or those for the first state.
        is_clone: Whether the head was made from the config of one that had classes, and has none.
        calls: While the head is watched, the input and the output of each call.
        is_checked: Whether the backbone needs no check: it has just had one, or is being trained.
        saved_within: The model that is being saved, if any.
        given_indices: The arrays that `indices` has returned, by their id.
        gave_any_indices: Whether `indices` has been called at all.
    """

    def __init__(self, priors: Priors) -> None:
        self.state: HeadState | None = None
        self.lift = Lift(0, 0, 0)  # It has no features until the head is built.
        self.priors = priors
        self.is_clone = False
        self.is_checked = False
        self.calls: list[tuple[Tensor, Tensor]] | None = None
        self.saved_within: keras.Layer | None = None
        self.given_indices: weakref.WeakValueDictionary[int, np.ndarray] = (
            weakref.WeakValueDictionary()
        )
        self.gave_any_indices = False

    def build(self, lift: Lift) -> None:
        if self.lift.features:
            check_alike(self.lift, lift)
            return
        self.lift = lift
        self.matrices = backend.Growing(lift.draw_matrices(), fixed=True)
        self.centre = backend.Growing(np.zeros(lift.columns, np.float32), fixed=True)
        self.kernel = backend.Growing(np.zeros((lift.columns, 0), np.float32))
        self.bias = backend.Growing(np.zeros(0, np.float32))

    def install(self, state: HeadState | None) -> None:
        """Makes `state` the head's. Whatever can fail comes before the first change."""
        if state is not None:
            solution = state.solution
            kernel, bias = apply_priors(state.priors, state.sums, solution)
            # A head of format 1 has no waves, so those columns get zeros.
            missing = 0, state.lift.columns - len(solution.centre)
            kernel = np.pad(kernel, [missing, (0, 0)]).astype(np.float32)
            self.build(state.lift)
            self.centre.assign(np.pad(solution.centre, missing).astype(np.float32))
            self.kernel.assign(kernel / np.float32(solution.temperature))
            self.bias.assign((bias / solution.temperature).astype(np.float32))
            self.priors = state.priors
        elif self.lift.features:
            self.kernel.assign(np.zeros((self.lift.columns, 0), np.float32))
            self.bias.assign(np.zeros(0, np.float32))
        self.state = state
        self.is_clone = False

    def serialize(self) -> str:
        """Called by `tf.train.Checkpoint`."""
        arrays: dict[str, Any] = {}
        if self.state is not None:
            arrays = storage.encode(self.state)
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        return base64.b64encode(buffer.getbuffer()).decode()

    def deserialize(self, string_value: str) -> None:
        """Called by `tf.train.Checkpoint`."""
        self.install(storage.decode(np.load(io.BytesIO(base64.b64decode(string_value)))))


def check_alike(ours: Lift, theirs: Lift) -> None:
    """Refuses sums that were taken over other random features."""
    names = "number of inputs", "`width`", "`seed`"
    for name, here, there in zip(names, ours, theirs, strict=True):
        if here != there:
            raise ValueError(
                f"The two heads differ in their {name}: {here} here, and {there} in the other. "
                "Make both with the same arguments, on the same backbone."
            )
