"""Gradient Projection Memory for Keras 3 and TensorFlow."""
