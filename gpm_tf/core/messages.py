"""How the library tells its user that protection falls short."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm


class ProtectionWarning(UserWarning):
    """Protection is weaker than asked for, or leaves a layer no room to learn.

    Its message names the cause and the fix. In a job that nobody watches, make it an error.

    Example:

    >>> import warnings
    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, use_bias=False)])
    >>> with warnings.catch_warnings():  # Within this block, each such warning is an error.
    ...     warnings.simplefilter("error", gpm_tf.ProtectionWarning)
    ...     gpm_tf.ProjectionMemory().update(model, np.eye(2))  # Both directions are in use.
    Traceback (most recent call last):
    gpm_tf.core.messages.ProtectionWarning: The memory is saturated, ...
    """


def warn(message: str) -> None:
    warnings.warn(message, ProtectionWarning, stacklevel=3)


def join_names(names: list[str], limit: int = 8) -> str:
    """Joins names for a message, shortening a long list."""
    text = ", ".join(names[:limit])
    if len(names) > limit:
        text += f" and {len(names) - limit} more"
    return text


def name_variables(variables: Iterable[Any]) -> str:
    """Names a few variables for a message."""
    return join_names([getattr(variable, "path", variable.name) for variable in variables], 3)


def progress(
    batches: Iterable[Any], title: str | None, is_shown: bool, count: int | None = None
) -> tqdm[Any]:
    """Shows a bar once the loop has taken three seconds. A log file gets few lines of it."""
    is_terminal = sys.stderr and sys.stderr.isatty()
    interval = 0.1 if is_terminal else 10
    return tqdm(
        batches,
        title,
        count,
        unit="batch",
        delay=3,
        mininterval=interval,
        leave=False,
        disable=not is_shown,
    )
