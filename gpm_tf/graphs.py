"""Recognises a dense layer's gradient in a traced graph. That may only ever change speed."""

from __future__ import annotations

import tensorflow as tf


def outer_factors(gradient: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor] | None:
    """Returns X and Δ if the graph computes `gradient` as exactly Xᵀ Δ.

    That is a dense layer's gradient, and P Xᵀ Δ equals (X P)ᵀ Δ. Anything added to the gradient
    (a regulariser, a second use of the weight, clipping) ends the graph in another operation, so
    the shortcut never applies where it would be wrong. TensorFlow prunes the unused product.
    """
    if not tf.is_symbolic_tensor(gradient):
        return None
    op = gradient.op
    while op.type == "Identity":
        op = op.inputs[0].op
    if op.type != "MatMul" or not op.get_attr("transpose_a") or op.get_attr("transpose_b"):
        return None
    inputs, errors = op.inputs
    return tf.ensure_shape(inputs, [None, gradient.shape[0]]), errors
