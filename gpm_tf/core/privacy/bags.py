"""Finds near copies among texts, each seen as a bag of words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import scipy.sparse

from gpm_tf.core.privacy.limits import MIN_HOLDERS

# Which tokens each example has: `[examples, tokens]`, of 0 and 1.
Holdings: TypeAlias = scipy.sparse.csr_array
# Texts are compared within blocks of at least this many.
BLOCK_TEXTS = 1024


def mark_near_copies(tables: Sequence[Holdings]) -> np.ndarray:
    """Marks all but the first example of each clump of at least `MIN_HOLDERS` near copies.

    A token that a share p of the n examples have carries -log p of information: its inverse
    document frequency. Two examples are near copies if they share most of the information of each,
    and more than the 2 log n that chance could give to some pair.
    """
    holdings = scipy.sparse.hstack(tables, format="csr")
    count = holdings.shape[0]
    surprise = np.log(count / np.maximum(holdings.sum(axis=0), 1)).astype(np.float32)
    information = holdings @ surprise
    needed = np.maximum(information / 2, 2 * np.log(count))
    candidates = np.flatnonzero(information > needed)
    candidates = candidates[np.argsort(_min_hash(holdings[candidates], surprise), kind="stable")]
    marks = np.zeros(count, bool)
    for block in np.array_split(candidates, max(1, len(candidates) // BLOCK_TEXTS)):
        block = np.sort(block)
        shared = (holdings[block].multiply(surprise).tocsr() @ holdings[block].T).toarray()
        near = shared > np.maximum.outer(needed[block], needed[block])
        marks[block] = (near.sum(axis=1) >= MIN_HOLDERS) & np.tril(near, -1).any(axis=1)
    return marks


def _min_hash(holdings: Holdings, weights: np.ndarray) -> np.ndarray:
    """Returns a key that near copies tend to share, so that sorting brings them together."""
    draws = np.random.default_rng(0).exponential(size=len(weights))
    return holdings.multiply(weights / draws).tocsr().max(axis=1).toarray().ravel()
