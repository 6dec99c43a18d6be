"""What differs between Keras' backends, behind one interface; and Keras' private names."""

import importlib

import keras

from gpm_tf.core.backend.base import Backend

NAMES = ("tensorflow", "jax", "torch")

if keras.config.backend() not in NAMES:
    raise ImportError(
        f"gpm_tf cannot train on Keras' {keras.config.backend()} backend. Set KERAS_BACKEND to one "
        f"of {NAMES} before Python starts."
    )

backend: Backend = importlib.import_module(f"gpm_tf.core.backend.{keras.config.backend()}").BACKEND


def require_tensorflow(what: str, otherwise: str = "") -> None:
    """Refuses a job that only TensorFlow can do, on another backend."""
    if keras.config.backend() != "tensorflow":
        raise RuntimeError(
            f"{what} needs Keras' TensorFlow backend, but Keras is using {keras.config.backend()}. "
            f"Set KERAS_BACKEND=tensorflow before Python starts. {otherwise}".rstrip()
        )
