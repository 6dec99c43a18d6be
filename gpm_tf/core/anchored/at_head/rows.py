"""Rows of made-up features with their classes: draws them, and moves them with the backbone."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np
import scipy.stats

from gpm_tf.core.anchored import gaussians, objective
from gpm_tf.core.anchored.stand_ins import Leaf, OutputKey, Place, StandIns, interleave
from gpm_tf.core.privacy.limits import MIN_EXAMPLES, MIN_HOLDERS
from gpm_tf.core.subspace import drift


@dataclasses.dataclass(frozen=True, eq=False)
class Labelled:
    """Features `[n, d]`, and the class of each row."""

    features: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, rows: StandIns, width: int) -> Labelled:
        """Reads stored rows. Features that the model has gained since are 0."""
        (features,) = rows.values(slice(None))
        (labels,) = (rows.scores or {}).values()
        return cls(np.pad(features, [(0, 0), (0, width - features.shape[1])]), labels)

    def stored(self, maker: str, head: OutputKey) -> StandIns:
        """Returns the rows as a task keeps them. `maker` is the last layer before the head."""
        place = Place(maker, (Leaf(self.features.shape[1:], "float32"),), "0")
        fits = np.abs(self.features).max() < np.finfo(np.float16).max
        dtype = np.float16 if fits else np.float32
        features = self.features.astype(dtype)
        return StandIns("features", place, (features,), scores={head: self.labels})


def draw(
    groups: dict[int, np.ndarray], shares: np.ndarray, spread: float, rng: np.random.Generator
) -> Labelled:
    """Draws from a Gaussian for each class, in an order in which any first part is a fair sample.

    A class's covariance is partly its own, and partly that of all classes about their means.

    Args:
        groups: The real features of each class.
        shares: How common each class is, by its number.
        spread: Multiplies the deviations.
        rng: For the draws.
    """
    tuning = objective.TUNING
    means = {label: group.mean(axis=0) for label, group in groups.items()}
    residuals = {label: group - means[label] for label, group in groups.items()}
    pooled = np.concatenate(list(residuals.values()))
    pooled *= (len(pooled) / max(1, len(pooled) - len(groups))) ** 0.5
    present = shares[list(groups)] / shares[list(groups)].sum()
    # The perplexity is the number of classes, if a few stray examples do not count as one.
    wanted = tuning.rows_per_class * np.exp(scipy.stats.entropy(present))
    total = min(wanted, tuning.most_numbers // pooled.shape[1])
    counts = np.maximum(tuning.fewest_of_a_class, np.round(total * present).astype(int))
    common = np.split(_draw_noise(pooled, counts.sum(), rng), np.cumsum(counts)[:-1])
    parts = []
    for label, noise in zip(groups, common, strict=True):
        if len(groups[label]) >= MIN_EXAMPLES:
            specific = _draw_noise(residuals[label], len(noise), rng)
            share = tuning.own_covariance
            noise = share**0.5 * specific + (1 - share) ** 0.5 * noise
        parts.append(means[label] + spread * (noise - noise.mean(axis=0)))
    order = interleave(counts, counts)
    labels = np.repeat(list(groups), counts).astype(np.int32)
    return Labelled(np.concatenate(parts, dtype=np.float32)[order], labels[order])


def _draw_noise(residuals: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Returns Gaussian draws with the covariance of some rows, in which none can be made out."""
    width = residuals.shape[1]
    if len(residuals) < MIN_HOLDERS:
        return np.zeros((count, width), np.float32)
    unit = np.ones(width, np.float32)
    rank = objective.TUNING.feature_rank
    _, directions, (rest, *_) = gaussians.estimate_moments(residuals, unit, rng, rank)
    along = gaussians.draw_along(directions, count, rng)
    return along + rest * rng.standard_normal((count, width), np.float32)


class Drift:
    """How features have moved, as some inputs show: by an affine map, and by noise beside it.

    Args:
        before: Those inputs' features under the anchor.
        after: Their features now.
    """

    def __init__(self, before: np.ndarray, after: np.ndarray) -> None:
        self._before = before.astype(np.float64)
        self._after = after.astype(np.float64)
        self._fit = functools.cache(self._fit_from)
        self._errors = functools.cache(self._errors_from)

    def _fit_from(self, width: int) -> tuple[np.ndarray, drift.Map]:
        """Returns the centre and the map, for rows that have only so many features."""
        before = np.where(np.arange(self._before.shape[1]) < width, self._before, 0)
        centre = before.mean(axis=0)
        deviation = np.sqrt(before.var(axis=0).mean()) or 1.0
        scale = np.full(len(centre), 1 / deviation)
        return centre, drift.fit(before - centre, self._after - self._after.mean(axis=0), scale)

    def _errors_from(self, width: int, is_held_out: bool) -> np.ndarray:
        """Returns the map's errors on inputs that it was not fitted to.

        Held-out rows take its larger errors on whole unseen classes, which a check must allow for.
        """
        _, moved = self._fit(width)
        if not is_held_out:
            return (moved.left_out @ moved.change).astype(np.float32)
        errors = np.concatenate(moved.errors_across(self._after))
        signs = np.resize([1, -1], len(errors))  # So that a shift of a whole half counts too.
        return (errors * signs[:, None]).astype(np.float32)

    def move(self, rows: StandIns, rng: np.random.Generator, is_held_out: bool = False) -> Labelled:
        """Returns stored rows as today's backbone would give them."""
        width = rows.place.width
        old = Labelled.of(rows, self._after.shape[1])
        if np.array_equal(self._before, self._after) and width == old.features.shape[1]:
            return old
        centre, moved = self._fit(width)
        features = moved(old.features - centre) + self._after.mean(axis=0)
        features += _draw_noise(self._errors(width, is_held_out), len(features), rng)
        return Labelled(features.astype(np.float32), old.labels)

    def follow(self, rows: StandIns, rng: np.random.Generator, is_held_out: bool) -> StandIns:
        """As `move`, for rows that are stored again."""
        (head,) = rows.scores or {}
        return self.move(rows, rng, is_held_out).stored(rows.place.entry, head)
