"""The inputs that a model makes for itself: a language model's texts, or a classifier's images."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpm_tf.core.anchored import inverting, writing
from gpm_tf.core.anchored.recorder import OwnInputs
from gpm_tf.core.messages import warn
from gpm_tf.core.recording.survey import Survey


def make(survey: Survey, has_data: bool) -> OwnInputs | None:
    """Returns `None` if the model can make none, or if it has data and needs none."""
    model = survey.model
    request = survey.request
    if has_data and not survey.rehearses:
        return None
    texts = writing.write_texts(model, request.seed)
    if texts is None and not has_data:
        texts = _make_up_pairs(survey)
    if texts is not None:
        return OwnInputs("written", [texts], texts)
    if has_data or request.keep or not survey.rehearses:
        return None
    kind = inverting.kind_of_classifier(model, request.outputs)
    if kind is None:
        return None
    batches = inverting.invert(model, kind, request.seed, request.verbose)
    return OwnInputs("refined", batches, np.concatenate(batches))


def _make_up_pairs(survey: Survey) -> Any:
    """Returns an encoder-decoder's own sources and answers, or `None` for any other model."""
    pairs = writing.write_pairs(survey.model, survey.request.seed)
    if pairs is not None:
        warn(
            "This model answers a source text, and without data it had to make the sources up. "
            "If its real ones differ, as a translator's do, pass some of them as the data."
        )
    return pairs
