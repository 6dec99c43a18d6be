"""Records a pretrained backbone without any data: its weights become the anchor."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpm_tf.core import outputs
from gpm_tf.core.anchored import objective
from gpm_tf.core.anchored.tasks import Task, Tasks
from gpm_tf.core.backend import internals
from gpm_tf.core.recording.survey import Survey, Target
from gpm_tf.core.subspace import Moment, Statistics

# A weight's root mean square counts as at least this, as a bias may be all zeros.
LEAST_SIZE = 0.01


def make_task() -> Task:
    """Returns the task that stands for pretraining. It has nothing to rehearse."""
    return Task("", holds_features=True, has_data=False, pull_share=objective.TUNING.head_pull)


def is_backbone(survey: Survey, earlier: Tasks) -> bool:
    """Whether the model may be a backbone. One with a loss, or with classes, has a task."""
    kinds = {output.kind for output in outputs.describe_graph(survey.model)}
    has_task = internals.loss_function(survey.model) is not None or kinds - {None, "embedding"}
    is_first = not any(task.has_data for task in earlier)
    return survey.rehearses and is_first and not has_task and not survey.request.keep


def yield_statistics(survey: Survey) -> Iterator[tuple[Target, Statistics]]:
    """Yields for each matrix a curvature that is the same in all directions.

    The pull then penalises the squared distance from the pretrained weights, as a share of their
    energy (L2-SP; Li, Grandvalet and Davoine, 2018).
    """
    for target in survey.targets:
        if not target.site.quantized:
            weights = target.site.matrix()
            groups, inputs, width = weights.shape
            energy = max(float(np.square(weights).sum()), weights.size * LEAST_SIZE**2)
            curvature = objective.TUNING.backbone_curvature * inputs / energy
            input_factor = Moment("counts", np.ones((groups, inputs)))
            errors = Moment("counts", np.full((groups, width), curvature))
            yield target, Statistics(input_factor, 1, 1, weights, errors, errors.energy())
