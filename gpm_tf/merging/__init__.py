"""Merging models that have learned apart."""

from gpm_tf.merging.weights import merge

__all__ = ["merge"]
