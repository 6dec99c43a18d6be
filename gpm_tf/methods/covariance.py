"""Soft projection by the inverse of the old inputs' covariance."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpm_tf import CovarianceRule
from gpm_tf.methods.gpm import GPM


class Covariance(GPM):
    """GPM with `gpm_tf.CovarianceRule`.

    Args:
        alpha: See that rule.
        options: Those of `GPM`.
    """

    name = "covariance"

    def __init__(self, alpha: float | Sequence[float] = 0.1, **options: Any) -> None:
        super().__init__(**{"threshold": 1.0, **options})
        self.alpha, self.rule = alpha, CovarianceRule(alpha)
