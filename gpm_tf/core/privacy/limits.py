"""How many examples must share a thing before the memory may keep it."""

from __future__ import annotations

import numpy as np

# A token, a column or a class is kept only if at least this many distinct examples have it.
MIN_HOLDERS = 5
# No mean is kept of a group of fewer distinct examples than this.
MIN_EXAMPLES = 40
# Two words that each occur in five documents may meet in just one, which their rows then give away.
# So in sparse data a column is rare below this share of the rows, up to `MIN_EXAMPLES`. Data counts
# as sparse if such columns have this share of all uses. Dense data is exempt, because this stricter
# limit cost 0.65 points on rotated digits.
RARE_SHARE = 0.02


def are_rare(holders: np.ndarray, examples: np.ndarray | float) -> np.ndarray:
    """Marks the columns or tokens that too few of so many examples have."""
    seldom = holders < np.clip(RARE_SHARE * examples, MIN_HOLDERS, MIN_EXAMPLES)
    is_sparse = holders[seldom].sum() > RARE_SHARE * holders.sum()
    if is_sparse:
        return seldom
    return holders < MIN_HOLDERS
