"""The running sums of one pass over the data: of each matrix's inputs, and of its gradients."""

from __future__ import annotations

import collections
import copy
import dataclasses
import zlib
from collections.abc import Hashable, Iterator

import keras
import numpy as np

from gpm_tf.core.adapters.base import Adapter, Call, Sampler, adapter_for
from gpm_tf.core.privacy.concealing import power_sums
from gpm_tf.core.privacy.screening import Screen
from gpm_tf.core.recording.survey import Request, Target
from gpm_tf.core.subspace import Accumulator, Moment, RoughAccumulator, TooLargeError

# A layer takes at least this many rows in full before its patches are sampled.
UNSAMPLED_ROWS = 50_000
# From this width on, the default threshold's sums are worth multiplying in float32.
FLOAT32_MIN_DIM = 1024
# A gradient's rows are summed, with random signs, into between this many and this many.
GRADIENT_ROWS = 64, 512

Calls = list[tuple[keras.Layer, Call]]


def too_large(target: Target, error: TooLargeError) -> ValueError:
    return ValueError(
        f"Layer '{target.path}' is too wide: {error}. Pass fewer examples, pool its inputs, "
        'exclude it, or use rule="anchored". The memory is unchanged.'
    )


def rows_of(layer: keras.Layer, call: Call) -> Iterator[tuple[str, np.ndarray]]:
    return iter((adapter_for(layer) or Adapter()).rows(layer, call))


@dataclasses.dataclass(frozen=True)
class Summed:
    """A finished `InputSum`.

    Attributes:
        moment: XᵀX.
        rows: The number of X's rows.
        total: Their sum.
        powers: See `InputSum`.
        left_out: The number of rows that are not in X, because they stood alone.
    """

    moment: Moment
    rows: float
    total: np.ndarray
    powers: np.ndarray | None
    left_out: int


class InputSum:
    """The sum of x xᵀ over one matrix's inputs, and what it takes to conceal the examples in it.

    Attributes:
        rows: How many rows it has been given.
        powers: The `power_sums` of the rows in the sum, or `None` if it conceals nothing.
    """

    def __init__(self, target: Target, conceals: bool) -> None:
        site = target.site
        shape = site.kernel.groups, site.kernel.dim, site.bias is not None
        if target.rule.needs_errors and target.cap and not (site.lookup or site.quantized):
            self.accumulator: Accumulator = RoughAccumulator(*shape, target.cap)
        else:
            exact = not conceals or site.kernel.dim < FLOAT32_MIN_DIM
            self.accumulator = Accumulator(*shape, site.lookup, exact)
        self.rows, self.screen, self._dim = 0.0, Screen(), site.kernel.dim
        self.powers = np.zeros((5, *shape[:2])) if conceals and not site.lookup else None

    def add(self, rows: np.ndarray, weight: float, examples: int) -> None:
        """Adds the rows of a batch of `examples`. Those that are whole examples are screened."""
        rows = np.asarray(rows)
        whole = rows.shape[-1:] == (self._dim,) and 0 < rows.size <= examples * self._dim
        if self.powers is not None and self.powers.shape[1] == weight == 1 and whole:
            self.rows += rows.size // self._dim
            blocks = self.screen.add(rows.reshape(-1, self._dim))
            for block in blocks:
                self._sum(block, 1.0)
        else:
            before = self.accumulator.count
            self._sum(rows, weight)
            self.rows += self.accumulator.count - before

    def finished(self) -> Accumulator:
        """Returns the accumulator, with the rows that were still waiting to be screened."""
        for block in self.screen.finish():
            self._sum(block, 1.0)
        return self.accumulator

    def _sum(self, rows: np.ndarray, weight: float) -> None:
        self.accumulator.add(rows, weight)
        if self.powers is not None:
            rows = rows.astype(np.promote_types(rows.dtype, np.float32), copy=False)
            self.powers += power_sums(rows[None] if rows.ndim == 2 else rows)


class InputSums:
    """Sums x xᵀ for each target. Matrices share one sum for as long as their inputs are equal.

    Args:
        targets: The matrices; loose ones are ignored.
        request: Gives the sampling of patches.
        share: False keeps a sum for each matrix, as workers that see different data must.
        conceals: See `Survey`.
    """

    def __init__(
        self, targets: list[Target], request: Request, share: bool, conceals: bool
    ) -> None:
        self._patches, self._rng = request.patches_per_image, np.random.default_rng(request.seed)
        self._by_layer: dict[int, dict[str, Target]] = collections.defaultdict(dict)
        alike: dict[Hashable, list[Target]] = collections.defaultdict(list)
        for target in (target for target in targets if not target.loose):
            site, layer = target.site, target.layer
            self._by_layer[id(layer)][site.name] = target
            reading = (adapter_for(layer) or Adapter()).reading(layer) if share else None
            shape = site.kernel.groups, site.kernel.dim, site.dim, site.quantized
            alike[
                (reading, shape, target.cap, target.first_examples) if reading else target
            ].append(target)
        self._groups = list(alike.values())
        self._sums = {target: InputSum(target, conceals) for target, *_ in self._groups}

    @property
    def layers(self) -> set[int]:
        return set(self._by_layer)

    def add(self, calls: Calls, start: int, size: int) -> dict[Target, float]:
        """Adds `size` examples, from number `start` on. Returns each target's new rows."""
        self._part_groups(calls)
        before = {target: total.rows for target, total in self._sums.items()}
        for layer, call in calls:
            targets = {n: t for n, t in self._by_layer[id(layer)].items() if t in self._sums}
            if targets:
                self._add_call(targets, call, start, size)
        return {
            target: self._sums[group[0]].rows - before[group[0]]
            for group in self._groups
            for target in group
        }

    def take(self) -> Iterator[tuple[list[Target], Summed]]:
        """Yields each group of targets with its sum, only once."""
        for group in self._groups:
            total = self._sums.pop(group[0])
            try:
                done = total.finished()
                summed = Summed(
                    done.moment(), done.count, done.total, total.powers, total.screen.left_out
                )
            except FloatingPointError:
                raise _not_finite(group[0]) from None
            except TooLargeError as error:
                raise too_large(group[0], error) from None
            del total, done
            yield group, summed

    def _part_groups(self, calls: Calls) -> None:
        """Gives a copy of the sum so far to those whose inputs differ in this batch."""
        sharing = {id(target.layer) for group in self._groups if group[1:] for target in group}
        seen: dict[int, list[Hashable]] = collections.defaultdict(list)
        for layer, call in calls:
            if id(layer) in sharing:
                arrays = [call.inputs] if call.mask is None else [call.inputs, call.mask]
                seen[id(layer)] += [
                    (a.shape, zlib.crc32(np.ascontiguousarray(a).data)) for a in arrays
                ]
        groups: list[list[Target]] = []
        for group in self._groups:
            parts: dict[Hashable, list[Target]] = collections.defaultdict(list)
            for target in group:
                parts[tuple(seen[id(target.layer)])].append(target)
            for part in list(parts.values())[1:]:
                self._sums[part[0]] = copy.deepcopy(self._sums[group[0]])
            groups.extend(parts.values())
        self._groups = groups

    def _add_call(self, targets: dict[str, Target], call: Call, start: int, size: int) -> None:
        target = next(iter(targets.values()))
        if target.first_examples is not None:
            if start >= target.first_examples:
                return
            call = _first(call, target.first_examples - start)
        sampler = self._sampler(list(targets.values()))
        try:
            for name, rows in rows_of(target.layer, dataclasses.replace(call, sampler=sampler)):
                if name in targets:
                    self._sums[targets[name]].add(rows, sampler.weight if sampler else 1.0, size)
        except FloatingPointError:
            raise _not_finite(target) from None
        except TooLargeError as error:
            raise too_large(target, error) from None

    def _sampler(self, targets: list[Target]) -> Sampler | None:
        """Hard protection at a threshold of 1 samples nothing: one patch could add a direction."""
        exact = targets[0].threshold == 1 and not targets[0].rule.soft
        seen = min(self._sums[target].rows for target in targets)
        if self._patches is None or seen < UNSAMPLED_ROWS or exact:
            return None
        return Sampler(self._patches, self._rng)


def _not_finite(target: Target) -> ValueError:
    return ValueError(
        f"The inputs of layer '{target.path.rpartition('/')[0]}' hold NaN or infinity. Check the "
        "data, and whether training diverged. The memory is unchanged."
    )


def _first(call: Call, count: int) -> Call:
    def cut(value: object) -> object:
        return value[:count] if len(getattr(value, "shape", ())) else value  # type: ignore[index]

    arguments = {n: keras.tree.map_structure(cut, one) for n, one in call.arguments.items()}
    return Call(arguments, None if call.mask is None else call.mask[:count])


class GradientSum:
    """Sums ∇ᵀ∇ over one matrix's gradients ∇, and the energy in each of their rows.

    A vector has too few gradients for more than the diagonal of ∇ᵀ∇.

    Attributes:
        reached: Whether any gradient has arrived.
        rows: The diagonal of ∇ ∇ᵀ, `[groups, d]`.
    """

    def __init__(self, target: Target, rng: np.random.Generator) -> None:
        groups, dim, out = target.site.kernel.groups, target.site.dim, target.site.kernel.out
        self.reached, self.rows = False, np.zeros((groups, dim))
        self._target, self._rng = target, rng
        self._diagonal = np.zeros((groups, out)) if target.loose and dim == 1 else None
        self._sum = RoughAccumulator(groups, out, False, target.cap or out)

    def add(self, gradient: np.ndarray, weight: float, rank: float) -> None:
        """Adds `weight` times a gradient `[groups, d, out]`, which is of about this `rank`."""
        energies = np.einsum("gdo,gdo->gd", gradient, gradient)
        if not np.isfinite(energies).all():
            raise ValueError(
                f"The gradient of '{self._target.path}' holds NaN or infinity. Check the data, and "
                "whether training diverged. The memory is unchanged."
            )
        self.reached = True
        self.rows += weight * energies
        if self._diagonal is not None:
            self._diagonal += weight * np.square(gradient[:, 0])
            return
        self._sum.add(_shortened(gradient, int(np.clip(rank, *GRADIENT_ROWS)), self._rng), weight)

    def moment(self) -> Moment:
        return self._sum.moment() if self._diagonal is None else Moment("counts", self._diagonal)


def _shortened(rows: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Sums many rows into `count`. With independent signs, XᵀX stays the same on average."""
    groups, length, dim = rows.shape
    if length < 2 * count:
        return rows
    whole = length // count * count
    signs = (2 * rng.integers(2, size=length) - 1).astype(rows.dtype)
    stacked = rows[:, :whole].reshape(groups, -1, count, dim)
    summed = np.einsum("bw,gbwo->gwo", signs[:whole].reshape(-1, count), stacked)
    summed[:, : length - whole] += signs[whole:, None] * rows[:, whole:]
    return summed
