"""What a head has learned, as a plain value."""

from __future__ import annotations

import dataclasses

from gpm_tf.core.classes.backbone import Imprint
from gpm_tf.core.classes.lift import Lift
from gpm_tf.core.classes.priors import Priors
from gpm_tf.core.classes.solve import Solution, solve
from gpm_tf.core.classes.sums import Sums


@dataclasses.dataclass(frozen=True, eq=False)
class HeadState:
    """The sums, their solution, and the backbone that they were taken under.

    Attributes:
        columns: The names of the inputs, if they came in a DataFrame.
        corrected: Whether some of the sums are estimates, carried over from an earlier backbone.
    """

    lift: Lift
    sums: Sums
    solution: Solution
    backbone: Imprint
    priors: Priors
    columns: tuple[str, ...] | None = None
    corrected: bool = False

    def without_sums(self) -> HeadState:
        """Returns only what predicting takes, for a preset: no sums, and no earlier weights."""
        backbone = dataclasses.replace(self.backbone, values={})
        return dataclasses.replace(self, sums=self.sums.keep_counts_only(), backbone=backbone)

    def require_sums(self) -> HeadState:
        """Returns this state, or refuses if it was saved `without_sums`."""
        if not self.sums.columns:
            raise ValueError(
                "This IncrementalHead came from a preset, which leaves out the sums over its "
                "examples. It predicts, but needs those to learn on, to be corrected or merged, "
                "and for `novelty`. Load the .keras or .weights.h5 file of the model that learned."
            )
        return self

    def with_sums(self, sums: Sums, penalty: float | None) -> HeadState | None:
        """Returns the state solved anew from other sums, or `None` if these have no class."""
        if not len(sums.classes):
            return None
        return dataclasses.replace(self, sums=sums, solution=solve(sums, self.lift, penalty))
