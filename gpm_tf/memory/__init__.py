"""The memory of a model: its state, its growth, the slots that hold it, and its stored form."""

from gpm_tf.memory import carrying

__all__ = ["carrying"]
