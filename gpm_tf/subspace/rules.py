"""Growth rules: an old subspace and a new task's inputs give the new subspace."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from gpm_tf.subspace.moments import Moment
from gpm_tf.subspace.span import Subspace


@dataclasses.dataclass(frozen=True)
class Rule:
    """The paper's rule: every direction in the memory is protected in full.

    Attributes:
        name: Stands for the rule in arguments and files.
        threshold: The share of the inputs' energy that an update records by default.
        soft: Whether directions have importances.
    """

    name: ClassVar[str] = "gpm"
    threshold: ClassVar[float] = 0.97
    soft: ClassVar[bool] = False

    def grown(
        self, old: Subspace, moment: Moment, threshold: float, cap: int | None, tasks: int = 1
    ) -> Subspace:
        """Returns the new subspace. `moment` may pool several `tasks`."""
        return Subspace(old.basis).grown(moment, threshold, cap)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, **dataclasses.asdict(self)}


@dataclasses.dataclass(frozen=True)
class SoftRule(Rule):
    """Grows the basis as the paper does, and gives each direction an importance in [0, 1]."""

    soft: ClassVar[bool] = True
    alpha: Any = 1.0

    def __post_init__(self) -> None:
        alpha: Any = self.alpha
        if isinstance(alpha, Mapping):
            if not all(isinstance(key, str) for key in alpha):
                raise ValueError("Key `alpha` by the names of layers, so that it can be saved.")
            alpha = {key: check_alpha(value) for key, value in alpha.items()}
        elif isinstance(alpha, list | tuple | np.ndarray):
            alpha = [check_alpha(value) for value in alpha]
        else:
            alpha = check_alpha(alpha)
        object.__setattr__(self, "alpha", alpha)


@dataclasses.dataclass(frozen=True)
class ScaledRule(SoftRule):
    """Scaled Gradient Projection (Saha and Roy, AAAI 2023).

    A direction in which the task's inputs have the length s gains the importance
    (alpha + 1) s / (alpha s + max s), up to 1 in all.

    Args:
        alpha: Higher protects more, and infinity would be hard GPM. One number, a list with one
            per projected layer, or a dict by layer name.
    """

    name: ClassVar[str] = "sgp"
    alpha: Any = 10.0

    def grown(
        self, old: Subspace, moment: Moment, threshold: float, cap: int | None, tasks: int = 1
    ) -> Subspace:
        span = super().grown(old, moment, threshold, cap)
        before = old.importances(span.basis.shape[-1])
        if span.lookup:
            energies = moment.values * span.basis
        else:
            basis = span.basis.astype(np.float64)
            energies = (basis * moment.times(basis)).sum(axis=1)
        lengths = np.sqrt(np.maximum(energies, 0))
        scale = self.alpha * lengths + lengths.max(axis=1, keepdims=True, initial=0)
        gained = (self.alpha + 1) * lengths / np.where(scale > 0, scale, 1)
        return Subspace(span.basis, np.minimum(1, before + tasks * gained))


@dataclasses.dataclass(frozen=True)
class CovarianceRule(SoftRule):
    """Multiplies each gradient by (I + C / alpha)⁻¹, so that no layer ever stops learning.

    C sums the second moments of the tasks' inputs, each scaled to a mean eigenvalue of 1. So the
    basis is C's eigenvectors, and an eigenvalue c has the importance c / (c + alpha).

    Args:
        alpha: Lower protects more. One number, a list with one per projected layer, or a dict by
            layer name.
    """

    name: ClassVar[str] = "covariance"
    threshold: ClassVar[float] = 1.0
    alpha: Any = 0.1

    def grown(
        self, old: Subspace, moment: Moment, threshold: float, cap: int | None, tasks: int = 1
    ) -> Subspace:
        span = super().grown(old, moment, threshold, cap)
        energy = moment.energy()
        scale = tasks * old.dim / self.alpha / np.where(energy > 0, energy, 1)
        odds = old.odds(span.basis.shape[-1])
        if span.lookup:
            odds += scale * moment.values * span.basis
            return Subspace(span.basis, odds / (1 + odds))
        basis = span.polished()
        inside = scale[:, None, None] * (basis.mT @ moment.times(basis))
        inside += odds[:, :, None] * np.eye(odds.shape[1])
        return span.along(inside)


def check_alpha(value: Any) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not 0 < float(value) < math.inf
    ):
        raise ValueError(f"`alpha` must be a number above 0 for every layer. Received: {value!r}")
    return float(value)


RULES = {kind.name: kind for kind in (Rule, ScaledRule, CovarianceRule)}


def get(rule: Any) -> Rule:
    """Takes a rule, its name, or its config."""
    if isinstance(rule, Rule):
        return rule
    config = dict(rule) if isinstance(rule, Mapping) else {"name": rule}
    name = config.pop("name", None)
    if not isinstance(name, str) or name not in RULES:
        raise ValueError(
            f"`rule` must be one of {list(RULES)}, or a rule such as "
            f"gpm_tf.CovarianceRule(alpha=0.1). Received: {rule!r}"
        )
    return RULES[name](**config)
