"""Works out the RAM that an update will take, before it starts."""

from __future__ import annotations

import math

import psutil

from gpm_tf.core.recording.batches import Batches, size_of
from gpm_tf.core.recording.sums import explaining_size
from gpm_tf.core.recording.survey import Target, factor_widths
from gpm_tf.core.subspace import accumulators, moments

# The running sums of one pass may take this share of the free RAM.
SUMS_SHARE = 0.3
# The finished memory may take this share of the free RAM.
MEMORY_SHARE = 0.6


def free_bytes() -> int:
    return int(psutil.virtual_memory().available)


def plan_passes(targets: list[Target], statistics: bool, batches: Batches) -> list[list[Target]]:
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
        with explaining_size(target):
            moments.check_size(target.site.kernel.groups, batches.examples, target.site.kernel.dim)
    kept = sum(_estimate_kept_bytes(target, rows, statistics) for target in targets)
    if kept > MEMORY_SHARE * free:
        raise ValueError(
            f"This memory would take about {kept / 1e9:.2g} GB, and {free / 1e9:.2g} GB of RAM "
            'are free. Record less with `include="trainable"` or `exclude`, lower `max_rank`, or '
            "use ProjectionMemory(keep_statistics=False). The memory is unchanged."
        )
    passes: list[list[Target]] = [[]]
    used = 0.0
    for target in targets:
        size = min(_estimate_sum_bytes(target), moments.MAX_BYTES)
        if passes[-1] and used + size > SUMS_SHARE * free:
            passes.append([])
            used = 0.0
        passes[-1].append(target)
        used += size
    if len(passes) > 1 and not batches.repeatable:
        raise ValueError(
            f"With {free / 1e9:.2g} GB of RAM free, the data must be read {len(passes)} times, and "
            "an iterator can be read only once. Pass arrays, a list of batches or a "
            "tf.data.Dataset. The memory is unchanged."
        )
    return passes


def _is_exact(target: Target) -> bool:
    """Whether a matrix's whole input moment is summed, and neither a sketch nor counts."""
    return not target.site.lookup and (target.site.quantized or not target.rule.needs_errors)


def _estimate_sum_bytes(target: Target) -> float:
    """Returns the size of a matrix's running sums."""
    site = target.site
    if _is_exact(target):
        return 8 * site.kernel.groups * site.dim**2
    if not target.rule.needs_errors:
        return 8 * site.dim
    rank = target.cap or 0
    numbers = site.dim * site.kernel.out  # One gradient.
    for width in factor_widths(site):
        rows = width if accumulators.sums_in_full(width, rank) else 4 * rank
        numbers += width * (rows + accumulators.BLOCK_ROWS)
    return 4 * site.kernel.groups * numbers


def _estimate_kept_bytes(target: Target, rows: float, statistics: bool) -> float:
    """Returns the size of a matrix's memory, with the copy that steps read.

    A basis is taken to reach half of the rank that it could have.
    """
    kernel = target.site.kernel
    dim = target.site.dim
    cap = target.cap or dim
    if _is_exact(target):
        size = 8 * dim * min(cap, min(rows, dim) / 2)
        if statistics:
            size += dim * (4 * min(rows, dim) + 8 * min(kernel.out, 256))
        return kernel.groups * size
    if target.rule.needs_errors:
        eigenvectors = sum(width * min(cap, width) for width in factor_widths(target.site))
        return 8 * kernel.groups * (dim * kernel.out + eigenvectors)
    # Under projection, a table has only a count for each of its rows.
    if statistics:
        return 8 * dim * (1 + min(kernel.out, 256))
    return 8 * dim
