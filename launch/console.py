"""What a program shows: no wall of TensorFlow logs, and one message for a user's mistake."""

from __future__ import annotations

import contextlib
import errno
import importlib.util
import io
import logging
import os
import signal
import sys
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

from absl import logging as absl_logging

RESUME = "Finished epochs are saved: run the same command again to resume."


def import_tensorflow(verbose: bool) -> None:
    """As `import_keras`, for a program that needs TensorFlow. Refuses any other backend."""
    absent = importlib.util.find_spec("tensorflow") is None
    install = "Install TensorFlow too, with: pip install tensorflow" if absent else ""
    try:
        import_keras(verbose)
        from gpm_tf.core.backend import require_tensorflow
    except ModuleNotFoundError as error:
        if (name := str(error.name).partition(".")[0]) not in ("tensorflow", "jax", "torch"):
            raise
        raise ValueError(
            f"The launcher needs Keras' TensorFlow backend, but Keras looked for {name}, which "
            f"is missing. Set KERAS_BACKEND=tensorflow before Python starts. {install}".rstrip()
        ) from error
    try:
        require_tensorflow("The launcher", install)
    except RuntimeError as error:
        raise ValueError(str(error)) from None


def import_keras(verbose: bool) -> None:
    """Imports Keras. TensorFlow's libraries write to stderr before any log level applies."""
    if verbose:
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    with without_native_logs():
        import keras

        if keras.config.backend() == "tensorflow":
            import tensorflow as tf

            tf.config.list_physical_devices()
            tf.get_logger().setLevel(logging.ERROR)
    absl_logging.set_verbosity(absl_logging.ERROR)
    warnings.showwarning = _show_warning
    warnings.filterwarnings("ignore", category=DeprecationWarning)
    warnings.filterwarnings("ignore", category=FutureWarning)


@contextlib.contextmanager
def without_native_logs() -> Iterator[None]:
    """Drops what C++ code writes to stderr, unless the block fails."""
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except ImportError:
            held.seek(0)
            os.write(original, held.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    import tqdm

    tqdm.tqdm.write(f"Warning: {message}", file=sys.stderr)


@contextlib.contextmanager
def plain_errors(verbose: bool) -> Iterator[None]:
    """Ends the process with one message for anything that its user can put right."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A machine is being taken away.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A class's name may not fit its encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except KeyboardInterrupt:
        print(f"\nInterrupted. {RESUME}", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        message = _explain(error)
        if verbose or message is None:
            raise
        sys.exit(f"Error: {message}")


def _explain(error: Exception) -> str | None:
    kind, text = type(error).__name__, str(error)
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or (
        "No space left on device" in text
    ):
        return f"The disk is full. Free some space. {RESUME}"
    if isinstance(error, MemoryError) or kind == "ResourceExhaustedError":
        return "Out of memory or disk space. Lower Trainer.batch_size, or free some."
    if kind in ("UnavailableError", "AbortedError", "CancelledError", "DeadlineExceededError") or (
        "Collective ops is aborted" in text
    ):
        return f"Another worker stopped or cannot be reached. {RESUME} Restart every worker."
    if isinstance(error, ValueError | OSError) or kind in ("RunError", "DivergedError"):
        return text
    return None
