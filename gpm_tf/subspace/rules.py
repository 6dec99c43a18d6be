"""Growth rules: an old subspace and a new task's inputs give the new subspace."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from gpm_tf.subspace.matrix_memory import MatrixMemory, Statistics
from gpm_tf.subspace.moments import Moment
from gpm_tf.subspace.span import Subspace

# Every kind of rule by its name. A subclass of `Rule` that sets a `name` adds itself.
RULES: dict[str, type[Rule]] = {}


@dataclasses.dataclass(frozen=True)
class Rule:
    """The paper's rule, `"gpm"`: every direction in the memory is protected in full.

    An update adds the fewest directions that cover `threshold` of a layer's input energy, and no
    later step changes the layer's response along them. The rule takes no arguments.

    It is also the base class of the other rules. A rule of your own is a frozen dataclass that
    sets `name` and overrides `grown`.

    Attributes:
        name: Stands for the rule in arguments and files.
        threshold: The share of the inputs' energy that an update records by default.
        soft: Whether weights may move a little along the recorded directions.
        needs_errors: Whether a recording must also measure what the model's outputs feel.

    Example:

    >>> gpm_tf.ProjectionMemory().rule == gpm_tf.Rule()
    True
    """

    name: ClassVar[str] = "gpm"
    threshold: ClassVar[float] = 0.97
    soft: ClassVar[bool] = False
    needs_errors: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            RULES[cls.name] = cls

    def updated(
        self,
        old: MatrixMemory,
        seen: Statistics,
        threshold: float,
        cap: int | None,
        twin: MatrixMemory | None = None,
    ) -> MatrixMemory:
        """Returns a matrix's memory after one more task.

        Args:
            old: Its memory so far.
            seen: What the task's data showed.
            threshold: The share of the inputs' energy to record.
            cap: The most directions to keep.
            twin: The new memory of a matrix that has always had the same inputs, to share with.
        """
        subspace = twin.subspace if twin else self.grown(old.subspace, seen.inputs, threshold, cap)
        return dataclasses.replace(old, subspace=subspace)

    def grown(
        self, old: Subspace, moment: Moment, threshold: float, cap: int | None, tasks: int = 1
    ) -> Subspace:
        """Returns the subspace `old` grown by the inputs in `moment`, which may pool `tasks`."""
        return Subspace(old.basis).grown(moment, threshold, cap)

    def adopted(self, memory: MatrixMemory) -> MatrixMemory:
        """Returns a matrix's memory with those settings of this rule that need no new data."""
        return memory

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, **dataclasses.asdict(self)}


RULES[Rule.name] = Rule


@dataclasses.dataclass(frozen=True)
class ScaledRule(Rule):
    """Scaled Gradient Projection (Saha and Roy, AAAI 2023).

    It keeps the paper's basis, but takes away only a share of each step along a direction: the
    direction's importance. One along which a task's inputs have the length s gains the importance
    (alpha + 1) s / (alpha s + max s), up to 1 over all tasks. Its name is `"sgp"`.

    Args:
        alpha: Higher protects more, and infinity would be hard GPM. One number, a list with one
            per projected layer, or a dict by layer name. By default 10.

    Raises:
        ValueError: `alpha` is not above 0.

    Example:

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, use_bias=False)])
    >>> memory = gpm_tf.ProjectionMemory(rule=gpm_tf.ScaledRule(alpha=1))
    >>> report = memory.update(model, np.diag([3.0, 1.0]))  # A strong and a weak direction.
    >>> memory.importance(model.layers[0].kernel).numpy().round(2)
    array([1. , 0.5], dtype=float32)
    """

    name: ClassVar[str] = "sgp"
    soft: ClassVar[bool] = True
    alpha: Any = 10.0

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

    def grown(
        self, old: Subspace, moment: Moment, threshold: float, cap: int | None, tasks: int = 1
    ) -> Subspace:
        span = super().grown(old, moment, threshold, cap)
        before = old.importances(span.basis.shape[-1])
        energies = moment.values * span.basis if span.lookup else moment.along(span.basis)
        lengths = np.sqrt(np.maximum(energies, 0))
        scale = self.alpha * lengths + lengths.max(axis=1, keepdims=True, initial=0)
        gained = (self.alpha + 1) * lengths / np.where(scale > 0, scale, 1)
        return Subspace(span.basis, np.minimum(1, before + tasks * gained))


def check_alpha(value: Any) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not 0 < float(value) < math.inf
    ):
        raise ValueError(f"`alpha` must be a number above 0 for every layer. Received: {value!r}")
    return float(value)


RuleLike = Rule | str | Mapping[str, Any]


def get(rule: RuleLike) -> Rule:
    """Takes a rule, its name, or its config."""
    if isinstance(rule, Rule):
        return rule
    config = dict(rule) if isinstance(rule, Mapping) else {"name": rule}
    name = config.pop("name", None)
    if name == "covariance" and isinstance(rule, Mapping):  # Stored by 0.1.0. Its importances stay.
        return ScaledRule()
    if not isinstance(name, str) or name not in RULES:
        raise ValueError(
            f"`rule` must be one of {list(RULES)}, or a rule such as "
            f"gpm_tf.AnchoredRule(strength=1.0). Received: {rule!r}"
        )
    return RULES[name](**config)
