"""The running sums of one pass over the data: of each matrix's inputs, and of its gradients."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import zlib
from collections.abc import Hashable, Iterator

import keras
import numpy as np

from gpm_tf.core.adapters.base import Adapter, Call, Sampler, adapter_for
from gpm_tf.core.adapters.batch_padding import first_examples
from gpm_tf.core.privacy.concealing import sum_powers
from gpm_tf.core.privacy.screening import Screen
from gpm_tf.core.recording.survey import Request, Target
from gpm_tf.core.subspace import Accumulator, Moment, RoughAccumulator, TooLargeError

# A layer takes at least this many rows in full before its patches are sampled.
UNSAMPLED_ROWS = 50_000
# The fewest and the most rows of the sketch into which a gradient's rows are summed.
GRADIENT_ROWS = 64, 512

Calls = list[tuple[keras.Layer, Call]]


def too_large(target: Target, error: TooLargeError) -> ValueError:
    return ValueError(
        f"Layer '{target.path}' is too wide: {error}. Pass fewer examples, pool its inputs, "
        'exclude it, or use rule="anchored". The memory is unchanged.'
    )


@contextlib.contextmanager
def explaining_size(target: Target) -> Iterator[None]:
    """Turns a moment that is too large into an error that names the layer and the fix."""
    try:
        yield
    except TooLargeError as error:
        raise too_large(target, error) from None


@contextlib.contextmanager
def _explaining_failure(target: Target) -> Iterator[None]:
    """Does as `explaining_size`, and the same for inputs that are not finite."""
    try:
        with explaining_size(target):
            yield
    except FloatingPointError:
        raise ValueError(
            f"The inputs of layer '{target.path.rpartition('/')[0]}' hold NaN or infinity. Check "
            "the data, and whether training diverged. The memory is unchanged."
        ) from None


def rows_of(layer: keras.Layer, call: Call) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the name of each matrix of a layer, with the rows that a call multiplies it with."""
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
        powers: The `sum_powers` of the rows in the sum, or `None` if it conceals nothing.
    """

    def __init__(self, target: Target, conceals: bool) -> None:
        site = target.site
        shape = site.kernel.groups, site.kernel.dim, site.bias is not None
        if target.rule.needs_errors and target.cap and not (site.lookup or site.quantized):
            self.accumulator: Accumulator = RoughAccumulator(*shape, target.cap)
        else:
            self.accumulator = Accumulator(*shape, site.lookup)
        self.rows = 0.0
        self.screen = Screen()
        self.powers: np.ndarray | None = None
        if conceals and not site.lookup:
            self.powers = np.zeros((5, *shape[:2]))
        self._dim = site.kernel.dim

    def add(self, rows: np.ndarray, weight: float, examples: int) -> None:
        """Adds the rows of a batch of `examples`. Those that are whole examples are screened."""
        rows = np.asarray(rows)
        are_examples = rows.shape[-1:] == (self._dim,) and 0 < rows.size <= examples * self._dim
        if self.powers is not None and self.powers.shape[1] == weight == 1 and are_examples:
            self.rows += rows.size // self._dim
            for block in self.screen.add(rows.reshape(-1, self._dim)):
                self._sum(block, 1.0)
        else:
            before = self.accumulator.count
            self._sum(rows, weight)
            self.rows += self.accumulator.count - before

    def finish(self) -> Summed:
        """Returns the sum, with the rows that were still waiting to be screened."""
        for block in self.screen.finish():
            self._sum(block, 1.0)
        summed = self.accumulator
        return Summed(
            summed.moment(), summed.count, summed.total, self.powers, self.screen.left_out
        )

    def _sum(self, rows: np.ndarray, weight: float) -> None:
        self.accumulator.add(rows, weight)
        if self.powers is not None:
            rows = rows.astype(np.promote_types(rows.dtype, np.float32), copy=False)
            if rows.ndim == 2:  # There is only one group.
                rows = rows[None]
            self.powers += sum_powers(rows)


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
        self._patches = request.patches_per_image
        self._rng = np.random.default_rng(request.seed)
        self._by_layer: dict[int, dict[str, Target]] = collections.defaultdict(dict)
        alike: dict[Hashable, list[Target]] = collections.defaultdict(list)
        for target in targets:
            if not target.loose:
                self._by_layer[id(target.layer)][target.site.name] = target
                key = _sharing_key(target) if share else target
                alike[key].append(target)
        self._groups = list(alike.values())
        # Only the first target of each group has a sum, which stands for the whole group.
        self._sums = {target: InputSum(target, conceals) for target, *_ in self._groups}

    @property
    def layers(self) -> set[int]:
        return set(self._by_layer)

    def add(self, calls: Calls, start: int, size: int) -> dict[Target, float]:
        """Adds `size` examples, from number `start` on. Returns each target's new rows."""
        self._split_groups(calls)
        before = {target: input_sum.rows for target, input_sum in self._sums.items()}
        for layer, call in calls:
            targets = {
                name: target
                for name, target in self._by_layer[id(layer)].items()
                if target in self._sums
            }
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
            with _explaining_failure(group[0]):
                summed = self._sums.pop(group[0]).finish()
            yield group, summed

    def _split_groups(self, calls: Calls) -> None:
        """Splits each group whose inputs differ in this batch. Each part copies the sum so far."""
        sharing = {id(target.layer) for group in self._groups if len(group) > 1 for target in group}
        checksums: dict[int, list[Hashable]] = collections.defaultdict(list)
        for layer, call in calls:
            if id(layer) in sharing:
                checksums[id(layer)].append(_checksum(call.inputs))
                if call.mask is not None:
                    checksums[id(layer)].append(_checksum(call.mask))
        groups: list[list[Target]] = []
        for group in self._groups:
            parts: dict[Hashable, list[Target]] = collections.defaultdict(list)
            for target in group:
                parts[tuple(checksums[id(target.layer)])].append(target)
            for part in list(parts.values())[1:]:
                self._sums[part[0]] = copy.deepcopy(self._sums[group[0]])
            groups.extend(parts.values())
        self._groups = groups

    def _add_call(self, targets: dict[str, Target], call: Call, start: int, size: int) -> None:
        target = next(iter(targets.values()))
        if target.first_examples is not None:
            if start >= target.first_examples:
                return
            call = keep_first(call, target.first_examples - start)
        sampler = self._choose_sampler(list(targets.values()))
        with _explaining_failure(target):
            for name, rows in rows_of(target.layer, dataclasses.replace(call, sampler=sampler)):
                if name in targets:
                    # The sampler knows its weight only once it has drawn these rows.
                    weight = sampler.weight if sampler else 1.0
                    self._sums[targets[name]].add(rows, weight, size)

    def _choose_sampler(self, targets: list[Target]) -> Sampler | None:
        """Returns what samples a layer's patches, or `None` if all of them are to be summed.

        Hard protection at a threshold of 1 samples nothing, as one patch could add a direction.
        """
        is_exact = targets[0].threshold == 1 and not targets[0].rule.soft
        rows = min(self._sums[target].rows for target in targets)
        if self._patches is None or rows < UNSAMPLED_ROWS or is_exact:
            return None
        return Sampler(self._patches, self._rng)


def _sharing_key(target: Target) -> Hashable:
    """Returns a key that is equal for matrices which would make the same sum of the same inputs."""
    reading = (adapter_for(target.layer) or Adapter()).reading(target.layer)
    if not reading:
        return target
    site = target.site
    shape = site.kernel.groups, site.kernel.dim, site.dim, site.quantized
    return reading, shape, target.cap, target.first_examples


def _checksum(array: np.ndarray) -> Hashable:
    return array.shape, zlib.crc32(np.ascontiguousarray(array).data)


def keep_first(call: Call, count: int) -> Call:
    """Cuts a call's arguments and its mask down to their first `count` examples."""
    arguments = {name: first_examples(value, count) for name, value in call.arguments.items()}
    return Call(arguments, first_examples(call.mask, count))


class GradientSum:
    """Sums ∇ᵀ∇ over one matrix's gradients ∇, and the energy in each of their rows.

    A vector has too few gradients for more than the diagonal of ∇ᵀ∇.

    Attributes:
        reached: Whether any gradient has arrived.
        row_energies: The diagonal of ∇ ∇ᵀ, `[groups, d]`.
    """

    def __init__(self, target: Target, rng: np.random.Generator) -> None:
        groups = target.site.kernel.groups
        out = target.site.kernel.out
        self.reached = False
        self.row_energies = np.zeros((groups, target.site.dim))
        self._target = target
        self._rng = rng
        self._diagonal: np.ndarray | None = None
        if target.loose and target.site.dim == 1:
            self._diagonal = np.zeros((groups, out))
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
        self.row_energies += weight * energies
        if self._diagonal is not None:
            self._diagonal += weight * np.square(gradient[:, 0])
            return
        count = int(np.clip(rank, *GRADIENT_ROWS))
        self._sum.add(_sketch_rows(gradient, count, self._rng), weight)

    def moment(self) -> Moment:
        if self._diagonal is None:
            return self._sum.moment()
        return Moment("counts", self._diagonal)


def _sketch_rows(rows: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Sums many rows into `count`. With random signs, as in a count sketch, XᵀX is unbiased."""
    groups, length, dim = rows.shape
    if length < 2 * count:
        return rows
    whole = length // count * count
    signs = (2 * rng.integers(2, size=length) - 1).astype(rows.dtype)
    stacked = rows[:, :whole].reshape(groups, -1, count, dim)
    summed = np.einsum("bw,gbwo->gwo", signs[:whole].reshape(-1, count), stacked)
    summed[:, : length - whole] += signs[whole:, None] * rows[:, whole:]
    return summed
