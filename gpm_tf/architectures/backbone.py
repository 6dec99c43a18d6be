"""The user's own Keras model as an architecture."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence

import keras

from gpm_tf.architectures.base import Architecture, Tap
from gpm_tf.architectures.builder import Builder


class Backbone(Architecture):
    """Takes the features from any Keras model with one input and one output.

    Args:
        factory: A function from the input shape to a new model. Or a model: each body is then a
            copy with the same weights, and the model itself is never trained.
        pooling: How an output with spatial or time axes becomes flat: "average" or "max" over
            those axes, or "flatten".
        prefers_xla: Whether to compile the training step with XLA.
    """

    def __init__(
        self,
        factory: Callable[[tuple[int, ...]], keras.Model] | keras.Model,
        pooling: str = "average",
        prefers_xla: bool = False,
    ) -> None:
        if not callable(factory):
            raise TypeError(
                "`factory` must be a Keras model, or a function from the input shape to one. "
                f"Received: {factory!r}."
            )
        if pooling not in ("average", "max", "flatten"):
            raise ValueError(
                f'`pooling` must be "average", "max" or "flatten". Received: {pooling=}.'
            )
        self.factory = factory
        self.pooling = pooling
        self.prefers_xla = prefers_xla
        self.widths = ()

    def body(
        self,
        input_shape: Sequence[int],
        *,
        seed: int,
        widths: Sequence[int] | None = None,
        tap: Tap | None = None,
    ) -> keras.Model:
        if widths or tap is not None:
            raise ValueError(
                "A Backbone has no known blocks, so a method cannot widen or gate it. Use MLP, "
                "LeNet, AlexNet or ResNet18, or subclass Architecture."
            )
        inputs = keras.Input(tuple(input_shape), name="inputs")
        with _default_seeds(seed):
            model = self._new_model(tuple(input_shape))
            features = model(inputs)
        if isinstance(self.factory, keras.Model) and self.factory.built:
            model.set_weights(self.factory.get_weights())
        if not isinstance(features, keras.KerasTensor):
            raise ValueError(
                f"The backbone must have one output, but {model.name!r} returns {features}. "
                "Choose one with `keras.Model(model.input, output)`."
            )
        if len(features.shape) != 2:
            features = self._flattener(len(features.shape) - 2)(features)
        return keras.Model(inputs, features, name="backbone")

    def head(self, features: int, classes: int, *, name: str, seed: int) -> keras.layers.Dense:
        return Builder(seed, stream=1).head(features, classes, name)

    def _new_model(self, input_shape: tuple[int, ...]) -> keras.Model:
        if isinstance(self.factory, keras.Model):
            try:
                return keras.models.clone_model(self.factory)
            except (TypeError, ValueError, NotImplementedError) as error:
                raise ValueError(
                    f"Keras cannot copy the model {self.factory.name!r} from its config. Give "
                    "Backbone a function that takes the input shape and builds the model."
                ) from error
        model = self.factory(input_shape)
        if not isinstance(model, keras.Layer):
            raise TypeError(f"`factory` must return a Keras model, but it returned {model!r}.")
        return model

    def _flattener(self, axes: int) -> keras.Layer:
        if self.pooling == "flatten" or axes not in (1, 2, 3):
            return keras.layers.Flatten(name="backbone_features")
        pool = getattr(keras.layers, f"Global{self.pooling.title()}Pooling{axes}D")
        return pool(name="backbone_features")


@contextlib.contextmanager
def _default_seeds(seed: int) -> Iterator[None]:
    """Fixes the seeds of unseeded initialisers and layers, which Keras draws from `random`."""
    state = random.getstate()
    random.seed(int(seed))
    try:
        yield
    finally:
        random.setstate(state)
