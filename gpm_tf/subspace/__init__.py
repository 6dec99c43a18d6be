"""Linear algebra on arrays: second moments, the growth rule, and projection."""

from gpm_tf.subspace.history import History
from gpm_tf.subspace.moments import Accumulator, Moment, TooLargeError
from gpm_tf.subspace.projector import Projector
from gpm_tf.subspace.span import Subspace

__all__ = ["Accumulator", "History", "Moment", "Projector", "Subspace", "TooLargeError"]
