"""One protected step of any Keras optimizer.

Projecting the gradient is enough for plain SGD alone: momentum, Adam's scaling, weight decay and
clipping all turn it back into the memory. Projecting only the change of the weights need not go
downhill. So both are projected. Each side takes the square root of a soft projector, which would
otherwise act twice. Anchored weights are pulled back after the step.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
from keras import ops

from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.optimizer.plan import Plan, Values
from gpm_tf.core.optimizer.pull import Pull

PlanFor = Callable[[Sequence[Any]], Plan]
# A step that pulls calls this once. It returns three things:
# - the scale of the user's loss;
# - the share of protection that rehearsal leaves to the pull, or `None` if the loss had none;
# - what SGD's gradients are divided by, or `None` likewise.
Balance = Callable[[], tuple[Tensor, Tensor | None, float | None]]
# A gradient, or `None` for none, and its variable.
_Pairs = list[tuple[Any, Any]]

# Rehearsal adds to the loss's curvature, which can make SGD diverge. So beside it a gradient, with
# its momentum, moves the weights by at most this share of their norm. It was chosen on digits whose
# pixels were scaled and shifted for the second task.
LONGEST_STEP = 0.1
# Batch norm on frozen statistics no longer keeps SGD stable, so a model that has any takes this
# share instead. It was chosen on the same digits.
LONGEST_STEP_PAST_NORMS = 0.02


def list_optimizers(optimizer: Any) -> list[Any]:
    """Returns the optimizers within a MultiOptimizer, or any other optimizer itself."""
    return list(getattr(optimizer, "optimizers", None) or [optimizer])


def _is_stock_sgd(optimizer: Any) -> bool:
    """Whether it is Keras' own SGD. Under PyTorch, that is a subclass of Keras' own too."""
    kind = type(optimizer)
    return issubclass(kind, keras.optimizers.SGD) and kind.__module__.startswith("keras.")


def sgd_members(optimizer: Any) -> list[Any]:
    """Returns those of `members` whose steps grow with the gradient: SGD, and its subclasses."""
    return [
        member for member in list_optimizers(optimizer) if isinstance(member, keras.optimizers.SGD)
    ]


def scales_the_gradient(optimizer: Any, variables: Sequence[Any]) -> bool:
    """Whether a step is the gradient times one number, so that it stays projected."""
    extras = (
        "momentum",
        "weight_decay",
        "clipnorm",
        "clipvalue",
        "gradient_accumulation_steps",
        "use_ema",
    )
    return (
        _is_stock_sgd(optimizer)
        and all(getattr(optimizer, name) in (None, 0) for name in extras)
        and all(getattr(variable, "constraint", None) is None for variable in variables)
    )


def protected_apply(
    optimizer: Any, grads: list[Any], variables: list[Any], plan_for: PlanFor, balance: Balance
) -> None:
    """Runs `optimizer.apply`, such that no weight changes within the memory."""
    pairs = list(zip(grads, variables, strict=True))
    moving = _select_moving(pairs)
    plan = plan_for(moving)
    averages = _find_averages(optimizer)
    if not (plan.frozen or plan.projected or plan.pull or averages):
        optimizer.apply(grads, variables)
        return

    gradients = {backend.key(variable): gradient for gradient, variable in pairs}
    projects_once = plan.gradients_suffice and scales_the_gradient(optimizer, moving)
    gradients.update(plan.project(gradients, twice=not projects_once))
    # Frozen weights are left out of the step, unless Keras would refuse what remains.
    drops_frozen = list_optimizers(optimizer) == [optimizer] and len(plan.frozen) < len(moving)
    pairs = _pair_up(gradients, variables, plan.frozen, drops_frozen)
    scale, pull_share, divisor = balance() if plan.pull else (1.0, None, None)
    if plan.holds_statistics or divisor:
        longest = LONGEST_STEP_PAST_NORMS if plan.holds_statistics else LONGEST_STEP
        for sgd in sgd_members(optimizer):
            pairs = _restrain(sgd, pairs, divisor or 1.0, longest)

    def step() -> None:
        if plan.pull:
            _apply_and_pull(optimizer, pairs, averages, plan.pull, gradients, scale, pull_share)
        else:
            _apply(optimizer, pairs)

    if projects_once:
        step()
    elif averages:
        _guard_with_averages(step, _select_moving(pairs), averages, plan_for)
    else:
        plan.guard(step, _select_moving(pairs))


def _select_moving(pairs: _Pairs) -> list[Any]:
    return [variable for gradient, variable in pairs if gradient is not None]


def _pair_up(
    gradients: Values, variables: list[Any], frozen: set[int], drops_frozen: bool
) -> _Pairs:
    """Pairs each variable with its gradient. A frozen one is left out, or else gets zeros."""
    pairs = []
    for variable in variables:
        key = backend.key(variable)
        if key not in frozen:
            pairs.append((gradients[key], variable))
        elif not drops_frozen:
            pairs.append((ops.zeros_like(backend.read(variable)), variable))
    return pairs


def _apply(optimizer: Any, pairs: _Pairs) -> None:
    optimizer.apply([gradient for gradient, _ in pairs], [variable for _, variable in pairs])


def _apply_and_pull(
    optimizer: Any,
    pairs: _Pairs,
    averages: list[_MovingAverage],
    pull: Pull,
    gradients: Values,
    scale: Tensor,
    pull_share: Tensor | None,
) -> None:
    """Runs the optimizer and then the pull, which measures its gain against `gradients`."""
    averages = [average for average in averages if average.key in pull.variables]
    shares = [average.compute_next_share() for average in averages]
    unpulled: list[Tensor] = []

    def apply() -> None:
        _apply(optimizer, pairs)
        unpulled.extend(backend.snapshot(average.weight) for average in averages)

    pull.run_step(apply, gradients, scale * (optimizer.loss_scale_factor or 1.0), pull_share)
    # The averages took in the weights before the pull, so they get their share of it.
    for average, share, before in zip(averages, shares, unpulled, strict=True):
        average.variable.assign_add(share * (backend.read(average.weight) - before))


def _guard_with_averages(
    step: Callable[[], None], moving: list[Any], averages: list[_MovingAverage], plan_for: PlanFor
) -> None:
    """Guards a step, and makes the moving averages agree with their weights within the memory."""
    weights = [average.weight for average in averages]
    # An average may overwrite any weight, with or without a gradient.
    watched = list({backend.key(variable): variable for variable in moving + weights}.values())
    plan_for(watched).guard(step, watched)
    origins = {average.key: backend.read(average.weight) for average in averages}
    targets = {average.key: average.variable for average in averages}
    plan_for(weights).enforce(targets, origins)


def _compute_norm(tensors: Iterable[Tensor]) -> Tensor:
    return ops.sqrt(sum(ops.sum(ops.square(ops.cast(tensor, "float32"))) for tensor in tensors))


def _restrain(optimizer: Any, pairs: _Pairs, divisor: float, longest: float) -> _Pairs:
    """Divides SGD's gradients, and keeps their step within the `longest` share of the weights."""
    trained = set(map(backend.key, internals.built_variables(optimizer)))
    weights = []
    gradients = {}
    for index, (gradient, variable) in enumerate(pairs):
        if backend.key(variable) in trained:
            weights.append(variable)
            if gradient is not None:
                gradients[index] = backend.read(gradient)
    if not gradients:
        return pairs
    weight_norm = ops.maximum(_compute_norm(map(backend.read, weights)), 1.0)
    rate = ops.cast(optimizer.learning_rate, "float32") / max(1 - optimizer.momentum, 0.01)
    # The norm is that of the sum over replicas, so that all of them shorten the step alike.
    gradient_norm = _compute_norm(map(backend.over_replicas, gradients.values()))
    length = rate * gradient_norm / (optimizer.loss_scale_factor or 1)
    factor = 1 / ops.maximum(length / (longest * weight_norm), divisor)
    restrained = list(pairs)
    for index, gradient in gradients.items():
        restrained[index] = gradient * ops.cast(factor, gradient.dtype), pairs[index][1]
    return restrained


@dataclasses.dataclass(frozen=True)
class _MovingAverage:
    """A weight, the variable that holds its moving average, and the optimizer that keeps it."""

    weight: Any
    variable: Any
    optimizer: Any

    @property
    def key(self) -> int:
        return backend.key(self.weight)

    def compute_next_share(self) -> Tensor:
        """Returns the weight's share in the next average. Keras starts with all of it."""
        started = ops.cast(backend.read(self.optimizer.iterations) > 0, self.weight.dtype)
        return 1 - started * self.optimizer.ema_momentum


def _find_averages(optimizer: Any) -> list[_MovingAverage]:
    averages = []
    for member in list_optimizers(optimizer):
        if not (member.use_ema and member.built):
            continue
        weights = internals.built_variables(member)
        for weight, variable in zip(weights, internals.moving_averages(member), strict=True):
            if variable is not None:
                averages.append(_MovingAverage(weight, variable, member))
    return averages


def find_averages_of(optimizer: Any, weight: Any) -> list[Any]:
    """Returns the moving average that an optimizer keeps of a weight, if it keeps one."""
    key = backend.key(weight)
    return [average.variable for average in _find_averages(optimizer) if average.key == key]
