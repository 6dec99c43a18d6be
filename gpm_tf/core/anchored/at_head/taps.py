"""Reads what enters a model's head, from forward passes that run anyway."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from gpm_tf.core import outputs
from gpm_tf.core.anchored.running import Inference
from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Tensor

# The input and the output of each watched layer's latest call in this thread, by the layer's id.
_LATEST = threading.local()


def _note_call(layer: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = call(*args, **kwargs)
    vars(_LATEST)[str(id(layer))] = [*args, *kwargs.values()][0], result
    return result


@dataclasses.dataclass(frozen=True)
class Seen:
    """What one forward pass has shown, in float32.

    Attributes:
        head_input: What entered the head.
        features: The same before any dropout that comes just ahead of the head.
        entering: What entered the first stage that trains, if that was seen. Unlike the model's
            inputs, it has the pass's random augmentation.
    """

    head_input: Tensor
    features: Tensor
    entering: list[Tensor] | None


def head_of(chain: Chain) -> keras.Layer | None:
    """Returns the model's `IncrementalHead`, or else the last layer of its first output."""
    for layer in internals.all_layers(chain.model):
        if getattr(layer, "keeps_its_classes", False):
            return layer
    return next(iter(chain.heads()), None)


class Tap:
    """Watches a head. Make it outside any of `internals.hooked`, which would undo that.

    Attributes:
        start: The first stage that trains.
        body: The layers with weights before the head.
    """

    def __init__(self, chain: Chain, head: keras.Layer) -> None:
        self.chain = chain
        self.head = head
        self.start = chain.start(chain.entry()) or 0
        self.body = [layer for layer in chain.layers() if layer is not head]
        layers = internals.all_layers(chain.model)
        dropouts = [layer for layer in layers if isinstance(layer, keras.layers.Dropout)]
        self._dropout = dropouts[-1] if dropouts else None
        self._feeder = chain.feeder(self.start)
        self._inference = Inference(chain.model, lambda values: self.run(values, {})[0])
        for layer in head, self._dropout, self._feeder:
            if layer is not None:
                internals.extend(layer, "call", _note_call)

    def latest(self) -> Seen | None:
        """Returns what this thread's last pass has shown, once, if the head got real numbers."""
        calls = dict(vars(_LATEST))
        vars(_LATEST).clear()
        head_input, _ = calls.get(str(id(self.head)), (None, None))
        if not outputs.is_scored(head_input):
            return None
        undropped, dropped = calls.get(str(id(self._dropout)), (None, None))
        features = head_input
        if dropped is head_input:  # The last dropout comes just ahead of the head.
            features = undropped
        _, fed = calls.get(str(id(self._feeder)), (None, None))
        entering = None if fed is None else tree.flatten(fed)
        return Seen(ops.cast(head_input, "float32"), ops.cast(features, "float32"), entering)

    def entering(self, inputs: Any) -> Any:
        """Returns what enters the first stage that trains, for a batch of the model's inputs."""
        with backend.in_step(), internals.stateless_scope(internals.scope_values()):
            return self.chain.entering(inputs, self.start)

    def compute_features(self, values: Any, weights: dict[int, Tensor]) -> np.ndarray:
        """As `run`, for the features alone, between steps."""
        return backend.to_numpy(self._inference(values, weights))

    def run(
        self, values: Any, weights: dict[int, Tensor], start: int | None = None
    ) -> tuple[Tensor | None, list[Tensor]]:
        """Returns the features and the outputs in inference mode, with other `weights`."""
        if start is None:
            start = self.start
        with (
            internals.stateless_scope(internals.scope_values() | weights),
            internals.keeping_losses(self.chain.model),
        ):
            results = self.chain.outputs(values, start, {})
        seen = self.latest()
        if seen is None:
            return None, results
        return seen.features, results
