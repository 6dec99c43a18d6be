"""Works out the RAM that an update will take, before it starts."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable

import psutil

from gpm_tf.recording.sums import too_large
from gpm_tf.recording.survey import Target
from gpm_tf.subspace import TooLargeError, accumulators, moments

# Of the RAM that is free, the sums of one pass may take this share, and the memory that share.
SUMS_SHARE, MEMORY_SHARE = 0.3, 0.6


def free_bytes() -> int:
    return int(psutil.virtual_memory().available)


def passes(
    targets: list[Target],
    statistics: bool,
    repeatable: bool,
    count_rows: Callable[[], dict[Target, float] | None],
) -> list[list[Target]]:
    """Shares the targets out over as few passes as the RAM allows, or refuses.

    Args:
        targets: What to record.
        statistics: Whether the memory keeps what `drift` needs.
        repeatable: Whether the data can be read more than once.
        count_rows: Estimates each target's rows, or gives `None` for data of unknown length. It
            runs the model, so it is called only if the worst case would not fit.
    """
    free, rows = free_bytes(), collections.defaultdict[Target, float](lambda: math.inf)

    def kept() -> float:
        return sum(kept_bytes(target, rows[target], statistics) for target in targets)

    sums = [sum_bytes(target, math.inf) for target in targets]
    small = sum(sums) <= SUMS_SHARE * free and max(sums, default=0) <= moments.MAX_BYTES
    if small and kept() <= MEMORY_SHARE * free:
        return [targets]
    counted = count_rows()
    rows.update(counted or {})
    for target in (target for target in counted or () if _is_exact(target)):
        try:
            moments.check_size(target.site.kernel.groups, int(rows[target]), target.site.kernel.dim)
        except TooLargeError as error:
            raise too_large(target, error) from None
    if kept() > MEMORY_SHARE * free:
        raise ValueError(
            f"This memory would take about {kept() / 1e9:.2g} GB, and {free / 1e9:.2g} GB of RAM "
            'are free. Record less with `include="trainable"` or `exclude`, lower `max_rank`, or '
            "use ProjectionMemory(keep_statistics=False). The memory is unchanged."
        )
    found: list[list[Target]] = [[]]
    used = 0.0
    for target in targets:
        size = min(sum_bytes(target, rows[target]), moments.MAX_BYTES)
        if found[-1] and used + size > SUMS_SHARE * free:
            found.append([])
            used = 0.0
        found[-1].append(target)
        used += size
    if len(found) > 1 and not repeatable:
        raise ValueError(
            f"With {free / 1e9:.2g} GB of RAM free, the data must be read {len(found)} times, and "
            "an iterator can be read only once. Pass arrays, a list of batches or a "
            "tf.data.Dataset. The memory is unchanged."
        )
    return found


def _is_exact(target: Target) -> bool:
    return not target.site.lookup and (target.site.quantized or not target.rule.needs_errors)


def sum_bytes(target: Target, rows: float) -> float:
    """Returns the size of a matrix's running sums."""
    groups, dim, out = target.site.kernel.groups, target.site.dim, target.site.kernel.out
    if _is_exact(target):
        return 8 * groups * dim * min(rows, dim)
    if not target.rule.needs_errors:
        return 8 * dim
    rank, sides = target.cap or 0, [dim] * (not target.site.lookup) + [out] * (dim > 1)
    held = sum(n * (n if accumulators.sums_in_full(n, rank) else 4 * rank) for n in sides)
    return 4 * groups * (held + accumulators.BLOCK_ROWS * sum(sides) + dim * out)


def kept_bytes(target: Target, rows: float, statistics: bool) -> float:
    """Returns the size of a matrix's memory, with the copy that steps read.

    A basis is taken to reach half of the rank that it could have.
    """
    groups, dim, out = target.site.kernel.groups, target.site.dim, target.site.kernel.out
    cap = target.cap or dim
    if _is_exact(target):
        basis = 8 * dim * min(cap, min(rows, dim) / 2)
        return groups * (basis + statistics * dim * (4 * min(rows, dim) + 8 * min(out, 256)))
    if not target.rule.needs_errors:
        return 8 * dim * (1 + statistics * min(out, 256))
    vectors = dim * min(cap, dim) * (not target.site.lookup) + out * min(cap, out) * (dim > 1)
    return 8 * groups * (dim * out + vectors)
