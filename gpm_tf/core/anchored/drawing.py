"""From a sample of real examples to made-up ones, which are drawn from its moments."""

from __future__ import annotations

import dataclasses

import numpy as np

from gpm_tf.core.adapters.layers import is_small, takes_any_batch
from gpm_tf.core.anchored import features, gaussians, objective, refining
from gpm_tf.core.anchored.encoding import Encoding
from gpm_tf.core.anchored.entering import Entrance, NoStandIns
from gpm_tf.core.anchored.stand_ins import Arrays, Place, interleave
from gpm_tf.core.anchored.strata import Sample
from gpm_tf.core.backend.base import Workers
from gpm_tf.core.privacy.limits import MIN_EXAMPLES

# A task holds out stand-ins of this many numbers, and no more than half as many as it has examples.
HELD_OUT_NUMBERS = 2**20
# It holds out at least this many stand-ins, and exactly so many if they are refined.
FEWEST_HELD_OUT = 64
# It holds out at most this many.
MOST_HELD_OUT = 1024


@dataclasses.dataclass(frozen=True)
class Draws:
    """A task's made-up inputs, of which the first `held_out` are for the check. See `Task`."""

    origin: str
    arrays: Arrays
    held_out: int
    pull_share: float
    mismatch: float = 0.0


def draw(
    entrance: Entrance,
    place: Place,
    encoding: Encoding,
    sample: Sample,
    workers: Workers,
    rng: np.random.Generator,
) -> Draws:
    """Draws from Gaussians. If the model can tell those draws from real inputs, it refines some."""
    model = entrance.chain.model
    strata = sample.strata(encoding.rows)
    if not strata:
        raise NoStandIns(
            f"moments of under {MIN_EXAMPLES} distinct examples would give them away. Record more, "
            "or store the examples themselves with `keep=N`"
        )
    mixture = gaussians.fit(encoding.rows, encoding.gaps, encoding.columns, strata, rng)
    members, shares = zip(*strata, strict=True)
    real = encoding.rows[np.concatenate(members)[interleave(map(len, members), shares)]]

    mismatch = 0.0
    if takes_any_batch(model):
        activations = features.Features(entrance.chain, entrance.start, place)
        wanted = activations.of(encoding.decode(real[: features.MEASURED]))

        def measure(arrays: Arrays) -> float:
            figure = features.mismatch(wanted, activations.of(arrays))
            return float(workers.from_chief(np.array([figure]))[0])

        mismatch = measure(encoding.decode(mixture.draw(features.MEASURED, rng)))
        is_poor = mismatch > objective.TUNING.poor
        if is_poor and encoding.is_smooth and refining.can_improve(mixture):
            arrays = refining.refine(activations, place, real[: refining.EXAMPLES], rng)
            remaining = measure(tuple(array[:FEWEST_HELD_OUT] for array in arrays))
            if remaining < mismatch:
                matrices = sum(weight.ndim > 1 for weight in model.trainable_weights)
                pull_share = objective.pull_beside_refined(remaining, matrices)
                return Draws("refined", arrays, FEWEST_HELD_OUT, pull_share, remaining)

    room = min(HELD_OUT_NUMBERS // place.width, len(real) // 2)
    held_out = int(np.clip(room, FEWEST_HELD_OUT, MOST_HELD_OUT))
    count = held_out + row_count(place, len(real), is_small(model))
    pull_share = objective.pull_beside_draws(mixture.missed, len(encoding.rows))
    return Draws("drawn", encoding.decode(mixture.draw(count, rng)), held_out, pull_share, mismatch)


def row_count(place: Place, examples: int, is_cheap: bool) -> int:
    """Returns how many stand-ins a task is rehearsed on. Each must be answered by the model."""
    tuning = objective.TUNING
    wanted = max(features.MEASURED, examples)
    if is_cheap:
        wanted = max(tuning.fewest_rows, tuning.rows_per_example * examples)
    return max(1, min(wanted, tuning.most_rows, tuning.most_numbers // place.width))
