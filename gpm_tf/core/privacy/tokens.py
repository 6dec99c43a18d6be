"""Keeps rare words and ids apart from the examples that have them.

Whatever is summed over sentences can link the words of one: its rare words share a gradient, and
their vectors meet in every later layer. So a recording never runs the model on a rare token where
it stood. It puts another token there, at random. All that the memory then knows of a rare token is
that it was seen.
"""

from __future__ import annotations

import numpy as np
import scipy.sparse

from gpm_tf.core.privacy.bags import Holdings
from gpm_tf.core.privacy.limits import MIN_HOLDERS, are_rare


class Vocabulary:
    """What a recording has seen of the ids of one table. The id 0 is padding, and stays as it is.

    Attributes:
        uses: How often each id has come.
        common: True for those that enough examples have.
        has_sequences: Whether examples have several of its tokens, and not one id each.
    """

    def __init__(self, size: int) -> None:
        self.uses = np.zeros(size)
        self.common = np.arange(size) == 0
        self.has_sequences = False

    def has(self, ids: np.ndarray) -> np.ndarray:
        return (ids >= 0) & (ids < len(self.uses))

    def make_holdings(self, examples: np.ndarray, ids: np.ndarray, count: int) -> Holdings:
        """Returns what `count` examples hold, given the example of each of `ids`."""
        return _make_holdings(examples, ids, (count, len(self.uses)))

    def count_holders(self, holdings: Holdings) -> None:
        """Takes in some distinct examples. A token that is common among them stays common."""
        self.has_sequences |= holdings.nnz > holdings.shape[0]
        self.common |= ~_are_rare(holdings, self.has_sequences)

    def disguise(self, ids: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Returns `ids` with any of the seen tokens in the place of each rare one."""
        seen = 1 + np.flatnonzero(self.uses[1:])
        if not len(seen):
            return ids
        is_rare = self.has(ids) & ~self.common[np.where(self.has(ids), ids, 0)]
        return np.where(is_rare, rng.choice(seen, ids.shape), ids)

    def even_out(self, energies: np.ndarray) -> np.ndarray:
        """Gives the rows of all rare tokens the same energy: that of their mean number of uses."""
        is_rare = (self.uses > 0) & ~self.common
        if not is_rare.any():
            return energies
        energy_of_a_use = energies[..., 1:].sum() / self.uses[1:].sum()
        return np.where(is_rare, energy_of_a_use * self.uses[is_rare].mean(), energies)


def coarsen(energies: np.ndarray) -> np.ndarray:
    """Rounds to powers of two, so that no count is exact, and no few rows share a number."""
    with np.errstate(divide="ignore"):
        return np.exp2(np.round(np.log2(energies)))


def _make_holdings(examples: np.ndarray, tokens: np.ndarray, shape: tuple[int, int]) -> Holdings:
    counts = scipy.sparse.coo_array((np.ones(len(tokens), np.float32), (examples, tokens)), shape)
    return counts.tocsr().sign()


def _are_rare(holdings: Holdings, in_sequences: bool) -> np.ndarray:
    """Marks rare tokens. A text's words count as sparse columns, and a single id does not."""
    holders = holdings.sum(axis=0)
    if in_sequences:
        return are_rare(holders, holdings.shape[0])
    return holders < MIN_HOLDERS


def mark_rare_entries(ids: np.ndarray, in_sequences: bool) -> np.ndarray:
    """Marks the entries of `[n, d]` whose value too few of the rows have."""
    values, tokens = np.unique(ids, return_inverse=True)
    examples = np.repeat(np.arange(len(ids)), ids.shape[1])
    holdings = _make_holdings(examples, tokens.ravel(), (len(ids), len(values)))
    return _are_rare(holdings, in_sequences)[tokens.reshape(ids.shape)]
