"""A `Dense` head that gives each example one class."""

from __future__ import annotations

import dataclasses
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from gpm_tf.core import outputs
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Tensor


def learns_as_keras_does(model: keras.Layer) -> bool:
    """Whether a step is Keras' own: one forward pass, and then the compiled loss."""
    methods = "train_step", "compute_loss"
    is_stock = all(
        getattr(type(model), name, None) is getattr(keras.Model, name) for name in methods
    )
    return is_stock and internals.loss_function(model) is not None


@dataclasses.dataclass(frozen=True)
class Classifier:
    """A softmax, or one sigmoid, which counts as a softmax over two classes.

    Attributes:
        kind: That of the model's output.
    """

    layer: keras.layers.Dense
    kind: str

    @classmethod
    def of(cls, layer: keras.Layer, kind: str | None) -> Classifier | None:
        """Returns `None` unless the layer is such a head, whose weights can simply be assigned."""
        if type(layer).call is not keras.layers.Dense.call or not kind:
            return None
        weights = internals.own_weights(layer)
        is_constrained = any(weight.constraint for weight in weights.values())
        if set(weights) != {"kernel", "bias"} or is_constrained:
            return None
        if kind in outputs.CONTINUOUS or (kind in outputs.SOFTMAX) != (layer.units > 1):
            return None
        return cls(layer, kind)

    @property
    def classes(self) -> int:
        return max(2, self.layer.units)

    @property
    def width(self) -> int:
        """The number of features."""
        return self.layer.kernel.shape[0]

    def scores(self, features: Tensor) -> Tensor:
        kernel = ops.cast(backend.read(self.layer.kernel), "float32")
        return ops.matmul(features, kernel) + ops.cast(backend.read(self.layer.bias), "float32")

    def by_class(self, scores: Tensor) -> Tensor:
        """Returns a logit for each class."""
        if self.layer.units > 1:
            return scores
        return ops.pad(scores, [(0, 0), (1, 0)])

    def by_unit(self, values: Any) -> Any:
        """Undoes `by_class`, along the last axis of logits or of weights."""
        if self.layer.units > 1:
            return values
        return values[..., 1:] - values[..., :1]

    def weights(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns a kernel and a bias with a column for each class."""
        head = np.vstack([backend.to_numpy(self.layer.kernel), backend.to_numpy(self.layer.bias)])
        head = np.pad(head.astype(np.float32), [(0, 0), (self.classes - self.layer.units, 0)])
        return head[:-1], head[-1]

    def logits(self, features: np.ndarray) -> np.ndarray:
        """Returns the logit of each class, outside a step."""
        kernel, bias = self.weights()
        return features @ kernel + bias

    def decisions(self, scores: Any) -> np.ndarray:
        return backend.to_numpy(self.by_class(scores)).argmax(axis=1)

    def labels(self, y: Any) -> Tensor:
        """Returns each example's class, from labels in any form that Keras' losses take."""
        y = ops.convert_to_tensor(tree.flatten(y)[0], sparse=False)
        if len(y.shape) > 1 and y.shape[-1] == self.layer.units > 1:
            return ops.cast(ops.argmax(y, axis=-1), "int32")
        y = ops.reshape(y, [-1])
        if self.layer.units == 1:
            y = ops.cast(y, "float32") > 0.5
        return ops.cast(y, "int32")
