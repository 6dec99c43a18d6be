"""Works out the RAM that an update will take, before it starts."""

from __future__ import annotations

import math

import psutil

from gpm_tf.core.recording.batches import Batches, size_of
from gpm_tf.core.recording.sums import too_large
from gpm_tf.core.recording.survey import Target
from gpm_tf.core.subspace import TooLargeError, accumulators, moments

# Of the RAM that is free, the sums of one pass may take this share, and the memory that share.
SUMS_SHARE, MEMORY_SHARE = 0.3, 0.6


def free_bytes() -> int:
    return int(psutil.virtual_memory().available)


def passes(targets: list[Target], statistics: bool, batches: Batches) -> list[list[Target]]:
    """Shares the targets out over as few passes as the RAM allows, or refuses.

    A refusal counts one row for each example, which is the fewest that a matrix can get. The passes
    leave room for any number.

    Args:
        targets: What to record.
        statistics: Whether the memory keeps what `drift` needs.
        batches: The data.
    """
    free = free_bytes()
    rows = batches.examples or math.inf
    if batches.count and not batches.examples:
        rows = batches.count * sum(map(size_of, batches.leading(1)))
    for target in filter(_is_exact, targets):
        try:
            moments.check_size(target.site.kernel.groups, batches.examples, target.site.kernel.dim)
        except TooLargeError as error:
            raise too_large(target, error) from None
    kept = sum(kept_bytes(target, rows, statistics) for target in targets)
    if kept > MEMORY_SHARE * free:
        raise ValueError(
            f"This memory would take about {kept / 1e9:.2g} GB, and {free / 1e9:.2g} GB of RAM "
            'are free. Record less with `include="trainable"` or `exclude`, lower `max_rank`, or '
            "use ProjectionMemory(keep_statistics=False). The memory is unchanged."
        )
    found: list[list[Target]] = [[]]
    used = 0.0
    for target in targets:
        size = min(sum_bytes(target), moments.MAX_BYTES)
        if found[-1] and used + size > SUMS_SHARE * free:
            found.append([])
            used = 0.0
        found[-1].append(target)
        used += size
    if len(found) > 1 and not batches.repeatable:
        raise ValueError(
            f"With {free / 1e9:.2g} GB of RAM free, the data must be read {len(found)} times, and "
            "an iterator can be read only once. Pass arrays, a list of batches or a "
            "tf.data.Dataset. The memory is unchanged."
        )
    return found


def _is_exact(target: Target) -> bool:
    return not target.site.lookup and (target.site.quantized or not target.rule.needs_errors)


def sum_bytes(target: Target) -> float:
    """Returns the size of a matrix's running sums."""
    groups, dim, out = target.site.kernel.groups, target.site.dim, target.site.kernel.out
    if _is_exact(target):
        return 8 * groups * dim * dim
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
