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
from gpm_tf.core.optimizer.plan import Plan

PlanFor = Callable[[Sequence[Any]], Plan]
# Is called once in a step that pulls. It returns the scale of the user's loss, and if
# the step's loss has rehearsed, the share that is left to the pull, and what SGD's gradients are
# divided by.
Balance = Callable[[], tuple[Tensor, Tensor | None, float | None]]
# Rehearsal adds to the loss's curvature, and batch norm on frozen statistics no longer keeps SGD
# stable. So there a gradient, with its momentum, moves the weights by at most these shares. They
# were chosen on digits whose pixels were scaled and shifted for the second task.
LONGEST_STEP, LONGEST_STEP_PAST_NORMS = 0.1, 0.02


def members(optimizer: Any) -> list[Any]:
    """Returns the optimizers within a MultiOptimizer, or any other optimizer itself."""
    return list(getattr(optimizer, "optimizers", None) or [optimizer])


def is_stock_sgd(optimizer: Any) -> bool:
    """Whether it is Keras' own SGD. Under PyTorch, that is a subclass of Keras' own too."""
    kind = type(optimizer)
    return issubclass(kind, keras.optimizers.SGD) and kind.__module__.startswith("keras.")


def sgd_members(optimizer: Any) -> list[Any]:
    """Returns those of `members` whose steps grow with the gradient: SGD, and its subclasses."""
    return [one for one in members(optimizer) if isinstance(one, keras.optimizers.SGD)]


def scales_the_gradient(optimizer: Any, variables: Sequence[Any]) -> bool:
    """Whether a step is the gradient times one number, so that it stays projected."""
    extras = ("momentum", "weight_decay", "clipnorm", "clipvalue", "gradient_accumulation_steps")
    return (
        is_stock_sgd(optimizer)
        and all(getattr(optimizer, name) in (None, 0) for name in (*extras, "use_ema"))
        and all(getattr(variable, "constraint", None) is None for variable in variables)
    )


def protected_apply(
    optimizer: Any, grads: list[Any], variables: list[Any], plan_for: PlanFor, balance: Balance
) -> None:
    """Runs `optimizer.apply`, such that no weight changes within the memory."""
    moving = [v for grad, v in zip(grads, variables, strict=True) if grad is not None]
    plan = plan_for(moving)
    averaged = _averaged(optimizer)
    if not (plan.frozen or plan.projected or plan.pull or averaged):
        optimizer.apply(grads, variables)
        return

    keys = [backend.key(variable) for variable in variables]
    by_key = dict(zip(keys, grads, strict=True))
    once = plan.gradients_suffice and scales_the_gradient(optimizer, moving)
    by_key.update(plan.project(by_key, twice=not once))
    # Frozen weights are left out of the step, unless Keras would refuse what remains.
    drop = members(optimizer) == [optimizer] and len(plan.frozen) < len(moving)
    pairs = [
        (ops.zeros_like(backend.read(variable)) if key in plan.frozen else by_key[key], variable)
        for key, variable in zip(keys, variables, strict=True)
        if not (drop and key in plan.frozen)
    ]
    scale, pull_share, divisor = balance() if plan.pull else (1.0, None, None)
    for sgd in sgd_members(optimizer) if plan.holds_statistics or divisor else ():
        longest = LONGEST_STEP_PAST_NORMS if plan.holds_statistics else LONGEST_STEP
        pairs = _restrained(sgd, pairs, divisor or 1.0, longest)
    stepped = [variable for grad, variable in pairs if grad is not None]

    pulled = [one for one in averaged if plan.pull and one.key in plan.pull.variables]
    unpulled: list[Tensor] = []

    def apply() -> None:
        optimizer.apply([grad for grad, _ in pairs], [variable for _, variable in pairs])
        unpulled.extend(backend.snapshot(one.weight) for one in pulled)

    def step() -> None:
        if not plan.pull:
            apply()
            return
        shares = [one.next_share() for one in pulled]
        plan.pull.around(apply, by_key, scale * (optimizer.loss_scale_factor or 1.0), pull_share)
        # The averages took in the weights before the pull, so they get their share of it.
        for one, share, before in zip(pulled, shares, unpulled, strict=True):
            one.average.assign_add(share * (backend.read(one.weight) - before))

    if once:
        step()
        return
    # An average may overwrite any weight, with or without a gradient.
    watched = {backend.key(v): v for v in [*stepped, *(one.weight for one in averaged)]}
    (plan_for(list(watched.values())) if averaged else plan).guard(step, list(watched.values()))
    if averaged:
        weights = {one.key: backend.read(one.weight) for one in averaged}
        averages = {one.key: one.average for one in averaged}
        plan_for([one.weight for one in averaged]).enforce(averages, weights)


def _norm(tensors: Iterable[Tensor]) -> Tensor:
    return ops.sqrt(sum(ops.sum(ops.square(ops.cast(tensor, "float32"))) for tensor in tensors))


def _restrained(optimizer: Any, pairs: list[Any], divisor: float, longest: float) -> list[Any]:
    """Divides SGD's gradients, and keeps their step within the `longest` share of the weights."""
    own = set(map(backend.key, internals.built_variables(optimizer)))
    places = [n for n, (_, variable) in enumerate(pairs) if backend.key(variable) in own]
    grads = {n: backend.read(pairs[n][0]) for n in places if pairs[n][0] is not None}
    if not grads:
        return pairs
    size = ops.maximum(_norm(backend.read(pairs[n][1]) for n in places), 1.0)
    rate = ops.cast(optimizer.learning_rate, "float32") / max(1 - optimizer.momentum, 0.01)
    whole = map(backend.over_replicas, grads.values())  # All replicas must shorten it alike.
    length = rate * _norm(whole) / (optimizer.loss_scale_factor or 1)
    factor = 1 / ops.maximum(length / (longest * size), divisor)
    scaled = {n: grad * ops.cast(factor, grad.dtype) for n, grad in grads.items()}
    return [(scaled.get(n, grad), variable) for n, (grad, variable) in enumerate(pairs)]


@dataclasses.dataclass(frozen=True)
class _Averaged:
    """A weight, its moving average, and the optimizer that keeps it."""

    weight: Any
    average: Any
    optimizer: Any

    @property
    def key(self) -> int:
        return backend.key(self.weight)

    def next_share(self) -> Tensor:
        """Returns the weight's share in the next average. Keras starts with all of it."""
        started = ops.cast(backend.read(self.optimizer.iterations) > 0, self.weight.dtype)
        return 1 - started * self.optimizer.ema_momentum


def _averaged(optimizer: Any) -> list[_Averaged]:
    return [
        _Averaged(weight, average, member)
        for member in members(optimizer)
        if member.use_ema and member.built
        for weight, average in zip(
            internals.built_variables(member), internals.moving_averages(member), strict=True
        )
        if average is not None
    ]


def averages_of(optimizer: Any, weight: Any) -> list[Any]:
    """Returns the moving average that an optimizer keeps of a weight, if it keeps one."""
    return [one.average for one in _averaged(optimizer) if one.key == backend.key(weight)]
