"""Scaled Gradient Projection (Saha and Roy, AAAI 2023)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpm_tf import ScaledRule
from gpm_tf.methods.gpm import GPM


class SGP(GPM):
    """GPM in which an update may go part of the way along the less important directions.

    Args:
        alpha: See `gpm_tf.ScaledRule`.
        options: Those of `GPM`.
    """

    name = "sgp"

    def __init__(self, alpha: float | Sequence[float] = 10, **options: Any) -> None:
        super().__init__(**options)
        self.alpha, self.rule = alpha, ScaledRule(alpha)
