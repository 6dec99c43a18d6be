"""Merging models that have learned apart."""

from gpm_tf.core.merging.weights import merge

__all__ = ["merge"]
