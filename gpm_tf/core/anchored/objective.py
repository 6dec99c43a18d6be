"""What the anchored rule minimises, and every constant that decides its accuracy.

    the new task's loss
    + scale * sum over the old tasks of  weight * divergence(its stand-ins' scores now, and then)
    + scale * sum over the tasks that are rehearsed at the head of
          weight * (hold * the features' change on the new inputs + cross-entropy on its rows)
    + scale * sum over the layers of  pull * share * tr(Dᵀ A D G) / 2

The second term is knowledge distillation, which `Rehearsal` adds to the loss, and `at_head` has the
third. The last is a K-FAC estimate of the harm that the distance D from the anchor does.
`optimizer/pull.py` applies it as a proximal step. `scale` is that of the user's loss, from
`scale.py`. `weights` gives all the rest.

For an ablation, set `objective.TUNING = dataclasses.replace(objective.TUNING, ...)`.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Collection, Sequence

import numpy as np
from keras import ops

from gpm_tf.core import outputs
from gpm_tf.core.anchored.tasks import Tasks, ages
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.privacy.limits import MIN_EXAMPLES
from gpm_tf.core.subspace import AnchoredRule

# The score of a class or a label that a task did not have.
ABSENT = -1e4


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Each was chosen on the validation data that it names."""

    # A classifier that is sure shows no change until it errs, so its scores are divided by this.
    # Digits and clothes. Scores for each token of a text need none.
    temperature: float = 2.0
    # A network could keep its answers to a few refined stand-ins and still lose the features that
    # real inputs need. So on those its last features are held too, with this weight. CIFAR-100.
    feature_weight: float = 4.0
    # A task has this many stand-ins for each example, and a costly model's has one. Turned digits.
    rows_per_example: int = 4
    # It has at least this many, unless the model is costly. Bike rentals.
    fewest_rows: int = 2**13
    # It has at most this many.
    most_rows: int = 2**14
    # They have at most this many numbers.
    most_numbers: int = 2**23
    # Stand-ins are drawn from a Gaussian for each so many examples. Larger groups cost accuracy on
    # ETTh1, and smaller ones hide examples less.
    group_examples: int = 128
    # A task has about this many groups at most.
    most_groups: int = 32
    # A group has at most this many directions.
    group_rank: int = 32
    # A class is rare below this share of the examples that a typical one has. It was not tuned.
    rare_below: float = 0.2
    # A model is costly if an example takes it more multiply-adds than this.
    costly: int = 2**20
    # A step rehearses as many rows as its batch has, but a costly model this share of them. That
    # keeps a step near 1.5 plain ones.
    costly_share: float = 0.25
    # Refined stand-ins get a larger share. CIFAR-100.
    refined_share: float = 0.5
    # This many tasks pull as hard as the sum of their curvatures. Fewer pull harder than their sum,
    # and more pull less. 10 and 50 tasks of permuted MNIST.
    even_tasks: int = 4
    # A task that is rehearsed well leaves this share to the pull. ETTh1, digits and SmolLM2.
    least_pull: float = 0.001
    # A network can tell refined stand-ins from real inputs, so only the pull holds what it makes of
    # the real ones. A curvature counts once for each matrix that trains, and beside such stand-ins
    # at least this many times. CIFAR-100, for networks with 4 and with 11 matrices.
    refined_pull: float = 4.0

    # These are for stand-ins that gradient descent makes. CIFAR-100, with few trials.
    # Draws with a higher `features.mismatch` are poor, and get refined. They had up to 0.04 on
    # digits and tables, and 0.12 or more on photographs.
    poor: float = 0.07
    # Refined stand-ins vary less than real inputs, and still served a ResNet18 well at 0.3.
    poor_if_refined: float = 0.5
    # Gaussians that leave less than this share of the variance to independent noise, as for a
    # table, cover the inputs better than a few hundred refined ones would.
    least_missed: float = 0.1
    # A task has this many refined stand-ins.
    refined_rows: int = 256
    # Each takes this many steps of Adam.
    refining_steps: int = 10
    # A step moves a number by about this share of the real inputs' deviation.
    refining_rate: float = 0.15
    # Against the features, the inputs have this little say in which directions are kept.
    input_weight: float = 0.01
    # For an image that is made without data, a step moves a pixel by this share of its range.
    # ResNet18.
    inverting_rate: float = 0.045
    # Batch norm's statistics have this weight in such an image, against its class. ResNet18.
    statistics_weight: float = 0.1

    # The rest are for tasks that are rehearsed at the head. CIFAR-100, GTSRB and PACS.
    # A classifier is rehearsed there if its draws have a higher `features.mismatch` than this.
    # Pretrained networks had 0.3 to 2.5, and a small one on clothes 0.06.
    very_poor: float = 0.15
    # Only a layer that acts at many positions sees texture. Without one, this bound holds. Dense
    # networks had up to 0.16 on digits, and still did far better with draws than without.
    very_poor_if_dense: float = 1.0
    # A stack of such layers can learn to tell draws from real inputs. In a small network, 0.035 to
    # 0.25 after the first task became 2.4 after the second. So at first, this bound holds for all
    # but the first of them.
    very_poor_at_first: float = 0.02
    # Rows of features can describe a task if this share of its examples are in classes with some.
    covered: float = 0.8
    # The features' change on the new inputs has this weight, for each old task.
    hold: float = 2.0
    # A backbone that is held from the start has a pull of its own, and needs only this.
    backbone_hold: float = 0.15
    # Such a task leaves this share to the pull, which holds what the new inputs do not show.
    head_pull: float = 0.25
    # The pull on a pretrained backbone, for a change as large as its weights.
    backbone_curvature: float = 60.0
    # Fewer examples than this say less against the hold and the pull, which grow in proportion.
    enough_examples: int = 1024
    # A task has this many rows of features for each of its classes.
    rows_per_class: int = 160
    # A class has at least this many, however rare it is.
    fewest_of_a_class: int = 32
    # Their Gaussians have at most this many directions.
    feature_rank: int = 128
    # The rows deviate this many times as far as the real ones. A network fits its training examples
    # more tightly than it does unseen ones.
    spread: float = 1.4
    # This share of a class's covariance is its own, and the rest is that of all classes.
    own_covariance: float = 0.8
    # Before a head is fitted, the covariance gains this share of its mean eigenvalue.
    shrinkage: float = 1.2
    # The penalty on that head's squared weights, for whitened features.
    head_decay: float = 0.015
    # Fixed classes cannot give way to one that is fitted beside them. So its logit is raised by
    # this share of their usual lead over it, on their own rows. ResNet18 on ImageNet and PACS.
    head_start: float = 0.5
    # The spread and the penalty leave that head unsure, so its scores are divided by this.
    head_temperature: float = 0.65


TUNING = Tuning()


@dataclasses.dataclass(frozen=True)
class Weights:
    """How much each part of the anchored rule counts, against the new task's loss.

    Attributes:
        rehearsal: The weight of each task's divergence, by its name.
        pull: The weight of each layer's curvature, in a step that does not rehearse. A layer that
            no record names counts as one task's.
        pull_share: What that is multiplied by in a step that does.
    """

    rehearsal: dict[str, float]
    pull: dict[str, float]
    pull_share: float


def fading(tasks: Tasks, rule: AnchoredRule) -> dict[str, float]:
    """Returns the share of each task's weight that the half-life has left, by its name."""
    return {name: 0.5 ** (age / (rule.half_life or np.inf)) for name, age in ages(tasks).items()}


def weights(
    tasks: Tasks, rule: AnchoredRule, rehearsed: Collection[str] = (), sgd: bool = False
) -> Weights:
    """Returns every weight of the anchored rule.

    In rehearsal each old task counts `strength` times as much as the new one. The pull grows only
    as the root of the number of tasks: a plain sum is too weak for the first few, whose weights
    still have far to move, and after dozens it leaves no room to learn. The curvatures are summed
    over the tasks, so the pull is as strong as the task that needs it most. With a half-life, a
    task fades by the number of later ones, which includes the task that is being learned.

    Args:
        tasks: The records.
        rule: Gives the strength and the half-life.
        rehearsed: The names of the tasks whose stand-ins reach all layers that train.
        sgd: Whether the optimizer is SGD, whose steps grow with the gradient. Rehearsal then
            weighs at most as much as the new task, and the pull does the rest.
    """
    parts = _parts(tasks)
    fades = fading(tasks, rule)
    anchored = [task for task in tasks if task.anchored]
    # The share of its weight that rehearsal may have.
    allowed = 1.0
    if sgd:
        total = sum(parts[task.name] * fades[task.name] for task in anchored)
        allowed = 1 / max(1.0, min(1.0, rule.strength) * total)
    rehearsal = {name: rule.strength * allowed * parts[name] * fades[name] for name in parts}

    names_by_layer = collections.defaultdict[str, list[str]](list)
    for task in anchored:
        for layer in task.anchored:
            names_by_layer[layer].append(task.name)
    single = rule.strength * TUNING.even_tasks**0.5
    pull = collections.defaultdict[str, float](lambda: single)
    for layer, names in names_by_layer.items():
        count = sum(parts[name] for name in names)
        fade = sum(fades[name] for name in names) / len(names)
        pull[layer] = single * count**0.5 / len(names) * fade

    newest = max((fades[task.name] for task in anchored), default=1.0) or 1.0
    needed = []
    for task in anchored:
        share = task.pull_share if task.name in rehearsed else 1.0
        needed.append(share * fades[task.name] / newest)
    return Weights(rehearsal, pull, max(1 - allowed, max(needed, default=1.0)))


def _parts(tasks: Tasks) -> dict[str, float]:
    """Updates with no learning between them share one task's weight. Returns each one's part."""
    runs = list(itertools.accumulate(not task.continues for task in tasks))
    return {task.name: 1 / runs.count(run) for task, run in zip(tasks, runs, strict=True)}


def pull_beside_draws(missed: float, examples: float) -> float:
    """Returns the share of the pull that a task needs beside stand-ins drawn from Gaussians.

    It makes up for the share of the variance that their directions have `missed`, and for moments
    of few examples. It falls smoothly from 1, at the fewest examples that have moments at all.
    """
    return max(TUNING.least_pull, missed**3, min(1.0, MIN_EXAMPLES / examples) ** 4)


def pull_beside_refined(mismatch: float, matrices: int) -> float:
    """Likewise for refined stand-ins, in a network where so many matrices train."""
    return min(1.0, max(mismatch, TUNING.refined_pull / max(1, matrices)))


def unknown_score(kind: str) -> float:
    """Returns the score for a column that an output has gained since a task.

    A classifier had no such class or label. Of another output nothing is known.
    """
    return np.nan if kind in outputs.CONTINUOUS else ABSENT


def _as_columns(scores: Tensor) -> Tensor:
    if len(scores.shape) == 1:
        scores = scores[:, None]
    return ops.cast(scores, "float32")


def divergences(now: Tensor, then: Tensor, kind: str, weights: Tensor = 1.0) -> Tensor:
    """Returns each example's KL divergence between two scores, or a regression's squared error.

    An embedding's change is relative to its length. `weights` may have a value for each column.
    """
    now = _as_columns(now)
    then = _as_columns(then)
    if kind in outputs.SOFTMAX:
        then = ops.log_softmax(then)
        errors = ops.sum(ops.exp(then) * (then - ops.log_softmax(now)), axis=-1, keepdims=True)
    elif kind in outputs.CONTINUOUS:
        then = ops.where(ops.isnan(then), ops.stop_gradient(now), then)
        errors = ops.square(now - then)
    else:
        errors = ops.softplus(now) - ops.softplus(then) - ops.sigmoid(then) * (now - then)
    if kind == "embedding":
        errors = errors / (2 * ops.maximum(ops.mean(ops.square(then), -1, keepdims=True), 1e-12))
    return ops.mean(weights * errors, axis=tuple(range(1, len(errors.shape))))


def distillation(now: Tensor, then: Tensor, kind: str, weights: Tensor = 1.0) -> Tensor:
    """Returns the `divergences` of the model's scores from earlier ones, at the temperature."""
    then = ops.stop_gradient(then)
    if kind in outputs.CONTINUOUS or len(now.shape) > 2:
        return divergences(now, then, kind, weights)
    temperature = TUNING.temperature
    return temperature**2 * divergences(now / temperature, then / temperature, kind, weights)


def feature_distillation(now: Tensor, then: Tensor) -> Tensor:
    """Returns half the squared change of a batch's features, as a share of their energy."""
    then = ops.stop_gradient(ops.cast(then, "float32"))
    change = ops.mean(ops.square(ops.cast(now, "float32") - then))
    return TUNING.feature_weight * change / (2 * ops.mean(ops.square(then)) + 1e-12)


def loss_change(now: Sequence[Tensor], then: Sequence[Tensor]) -> Tensor:
    """Returns how far the terms from `add_loss` have moved.

    They are held, and not minimised: the loss that once balanced them needs the old labels.
    """
    changes = map(ops.subtract, now, map(ops.stop_gradient, then))
    return sum(ops.abs(ops.sum(ops.cast(change, "float32"))) for change in changes)


def feature_change(now: Tensor, then: Tensor) -> Tensor:
    """Returns the squared change of a batch's features as a share of their variance.

    A batch of one has no variance, so a hundredth of the features' energy is the least that counts.
    """
    variance = ops.maximum(ops.mean(ops.var(then, axis=0)), ops.mean(ops.square(then)) / 100)
    return ops.mean(ops.square(now - then)) / (variance + 1e-12)


def scarcity(examples: float) -> float:
    """Returns what the hold and the pull are multiplied by, for a task of so many examples."""
    return max(1.0, TUNING.enough_examples / max(1, examples))
