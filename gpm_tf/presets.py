"""Tells when KerasHub is writing a preset: a folder that is made to be uploaded."""

from __future__ import annotations

import inspect
import traceback


def is_being_written() -> bool:
    """Whether the weights that Keras is saving go into a preset, and so may hold no example.

    Only the call stack tells. A task may have been built around layers that had learned already,
    so that this package has never met the object whose method is running.
    """
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_code.co_name == "save_to_preset" for frame, _ in frames)
