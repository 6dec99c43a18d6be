"""The rules: each turns a matrix's old memory and a task's statistics into its new memory."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from gpm_tf.core.subspace.curvature import Curvature, Factor
from gpm_tf.core.subspace.matrix_memory import MatrixMemory, Statistics
from gpm_tf.core.subspace.moments import Moment, as_divisor
from gpm_tf.core.subspace.span import Subspace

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
        needs_errors: Whether a recording must also measure each weight's effect on the outputs.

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
        if twin:
            return dataclasses.replace(old, subspace=twin.subspace)
        subspace = self.grown(old.subspace, seen.inputs, threshold, cap)
        return dataclasses.replace(old, subspace=subspace)

    def grown(
        self, old: Subspace, moment: Moment, threshold: float, cap: int | None, tasks: int = 1
    ) -> Subspace:
        """Returns the subspace `old` grown by the inputs in `moment`, which may pool `tasks`."""
        return Subspace(old.basis).grown(moment, threshold, cap)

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
        gained = (self.alpha + 1) * lengths / as_divisor(scale)
        return Subspace(span.basis, np.minimum(1, before + tasks * gained))


def _is_positive(value: Any) -> bool:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_number and 0 < float(value) < math.inf


def _is_none_or_integer(value: Any, least: int) -> bool:
    return value is None or (type(value) is int and value >= least)


def check_alpha(value: Any) -> float:
    if not _is_positive(value):
        raise ValueError(f"`alpha` must be a number above 0 for every layer. Received: {value!r}")
    return float(value)


RuleLike = Rule | str | Mapping[str, Any]


def get(rule: RuleLike) -> Rule:
    """Takes a rule, its name, or its config."""
    if isinstance(rule, Rule):
        return rule
    name: Any = rule
    config = {}
    if isinstance(rule, Mapping):
        config = dict(rule)
        name = config.pop("name", None)
        if name == "covariance":  # Version 0.1.0 stored this rule. Its importances stay in force.
            return ScaledRule()
    if not isinstance(name, str) or name not in RULES:
        raise ValueError(
            f"`rule` must be one of {list(RULES)}, or a rule such as "
            f"gpm_tf.AnchoredRule(strength=1.0). Received: {rule!r}"
        )
    return RULES[name](**config)


@dataclasses.dataclass(frozen=True)
class AnchoredRule(Rule):
    """Holds the old tasks' outputs: by rehearsing them, and by a pull on the weights.

    An update draws stand-ins for the task's inputs from their moments. It keeps those with the
    model's answers, and the weights as an anchor. Each later step takes some stand-ins, and adds to
    its loss how far the answers to them have moved. After the step, a pull takes the weights back
    where a quadratic model says that the old outputs would change (after Ritter, Botev and Barber,
    2018). The loss that `fit` reports stays your own. No labels are needed.
    `threshold` has no effect, except that 1 records every example as it is, where the default
    conceals them.

    Args:
        strength: Higher keeps more of the old tasks, and learns less of the new one. A new
            strength acts at once, also on tasks that were recorded with another.
        interval: The steps from one pull to the next. By default 1 for a small model, or 8 if
            rehearsal does most of the work, and 16 for a large model.
        rehearse: False leaves the pull alone, which is faster and less accurate, and keeps no
            stand-ins. By default True.
        half_life: Lets the past fade: a task counts half by the time that this many later ones
            are being learned. By default nothing fades.
        background: For a tagger or a segmenter, the class that a new task gives to all that it does
            not label. Where the recorded model finds an old class there, `fit` learns that one.

    Raises:
        ValueError: An argument is of the wrong type, or out of its range.

    Example:

    >>> model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(2)])
    >>> rule = gpm_tf.AnchoredRule(strength=1000)
    >>> model.compile(gpm_tf.GPMOptimizer(keras.optimizers.SGD(0.1), rule=rule), loss="mse")
    >>> old, new = np.eye(8)[:3], np.ones((3, 8))
    >>> report = model.optimizer.update_memory(model, old, keep=3)
    >>> before = model(old)
    >>> history = model.fit(new, np.ones((3, 2)), epochs=20, verbose=0)
    >>> np.allclose(model(old), before, atol=0.01)
    True
    """

    name: ClassVar[str] = "anchored"
    soft: ClassVar[bool] = True
    needs_errors: ClassVar[bool] = True
    strength: float = 1.0
    interval: int | None = None
    rehearse: bool = True
    half_life: float | None = None
    background: int | None = None

    def __post_init__(self) -> None:
        self._check_positive("strength")
        if self.half_life is not None:
            self._check_positive("half_life")
        if not _is_none_or_integer(self.background, least=0):
            raise ValueError(
                f"`background` must be a class's number. Received: {self.background!r}"
            )
        if not _is_none_or_integer(self.interval, least=1):
            raise ValueError(f"`interval` must be a positive integer. Received: {self.interval!r}")
        if not isinstance(self.rehearse, bool):
            raise ValueError(f"`rehearse` must be True or False. Received: {self.rehearse!r}")

    def _check_positive(self, name: str) -> None:
        """Refuses a field that is not a number above 0, and stores it as a float."""
        value = getattr(self, name)
        if not _is_positive(value):
            raise ValueError(f"`{name}` must be a number above 0, such as 1. Received: {value!r}")
        object.__setattr__(self, name, float(value))

    def updated(
        self,
        old: MatrixMemory,
        seen: Statistics,
        threshold: float,
        cap: int | None,
        twin: MatrixMemory | None = None,
    ) -> MatrixMemory:
        if seen.errors is None or seen.mass is None or seen.weights is None:
            # With no gradient to measure a curvature by, the paper's rule protects the matrix.
            return Rule().updated(old, seen, threshold, cap)
        old_inputs = old_outputs = None
        if old.curvature:
            old_inputs = old.curvature.inputs
            old_outputs = old.curvature.outputs
        energy = seen.inputs.energy()
        rank = cap or max(seen.weights.shape[1:])
        if twin and twin.curvature:
            inputs = twin.curvature.inputs
        else:  # On the input side, each task counts by the size of its gradients.
            inputs = Factor.of(seen.inputs, seen.mass / as_divisor(energy), rank, old_inputs)
        # Each matrix is weighed alone, but changes to n matrices can add up to n times the sum of
        # their separate harms (by the Cauchy-Schwarz inequality), so each counts n times.
        outputs = Factor.of(seen.errors, np.full_like(energy, seen.matrices), rank, old_outputs)
        curvature = Curvature(inputs, outputs, seen.weights, seen.rows / seen.examples)
        return dataclasses.replace(old, curvature=curvature)
