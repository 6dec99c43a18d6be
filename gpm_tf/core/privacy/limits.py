"""How many examples must share a thing before the memory may keep it."""

from __future__ import annotations

import numpy as np

# What fewer distinct examples than this have is not kept.
MIN_HOLDERS = 5
# No mean is kept of a group of fewer distinct examples than this.
MIN_EXAMPLES = 40
# Two words that five documents have each may share just one, which their rows then give away. So
# in sparse data a column is rare below this share of the rows, up to `MIN_EXAMPLES`. Data is sparse
# if such columns have this share of all uses. Treating turned digits so cost 0.65 points.
RARE_SHARE = 0.02


def are_rare(holders: np.ndarray, examples: np.ndarray | float) -> np.ndarray:
    """Marks the columns or tokens that too few of so many examples have."""
    seldom = holders < np.clip(RARE_SHARE * examples, MIN_HOLDERS, MIN_EXAMPLES)
    is_sparse = holders[seldom].sum() > RARE_SHARE * holders.sum()
    return seldom if is_sparse else holders < MIN_HOLDERS
