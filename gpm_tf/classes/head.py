"""The layer that holds a growing set of classes."""

from __future__ import annotations

import base64
import contextlib
import io
import math
import numbers
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from gpm_tf.backend import backend, internals
from gpm_tf.backend.base import Tensor
from gpm_tf.classes import backbone, labels, lift
from gpm_tf.classes.state import HeadState, decode, encode

NO_CLASSES = "The IncrementalHead has no classes yet. Call `gpm_tf.learn_classes(model, x, y)`."


@keras.saving.register_keras_serializable(package="gpm_tf")
class IncrementalHead(keras.layers.Layer):
    """A classifier's last layer, to which `learn_classes` adds classes at any time.

    It takes one vector of features per example, and gives a probability for each of `classes`.
    It lifts the features to `width` fixed random ones, keeps sums of those, and solves a ridge
    regression in closed form. All classes count as equally likely, however many examples each had.

    The sums take about 4 width² bytes: 4 MB at a width of 1,024, and 151 MB at 6,144. They are not
    Keras weights, so no optimizer changes them. `model.save`, `model.save_weights` and
    `tf.train.Checkpoint` keep them, and `get_weights` does not.

    Args:
        width: The number of random features. By default 16 for each input feature, but at least
            1,024 and at most 6,144. More are more accurate, and slower.
        penalty: The ridge penalty, as a multiple of a random feature's mean variance. By default
            it is chosen anew in each `learn_classes`, by generalised cross-validation.
        follow_drift: Whether to keep a copy of the backbone's weights, with which `learn_classes`
            corrects the sums after the backbone has learned. By default True. False saves that
            space, and a backbone that has changed is then refused.
        seed: For the random features. By default 0.
        **kwargs: Those of any Keras layer, such as `name`.

    Raises:
        ValueError: An argument is out of range, or the input is not one vector per example.

    Example:

    >>> head = gpm_tf.IncrementalHead()
    >>> model = keras.Sequential([keras.layers.Flatten(), head])
    >>> x = np.eye(4).reshape(4, 2, 2)
    >>> gpm_tf.learn_classes(model, x[:2], ["cat", "dog"])
    >>> gpm_tf.learn_classes(model, x[2:], ["bee", "ant"])
    >>> head.classes[model.predict(x, verbose=0).argmax(-1)].tolist()
    ['cat', 'dog', 'bee', 'ant']
    >>> head.classes.tolist()
    ['ant', 'bee', 'cat', 'dog']

    Reference:
        McDonnell et al., "RanPAC: Random Projections and Pre-trained Models for Continual
        Learning", NeurIPS 2023.
    """

    def __init__(
        self,
        width: int | None = None,
        penalty: float | None = None,
        follow_drift: bool = True,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        if width is not None and (not isinstance(width, numbers.Integral) or width < 1):
            raise ValueError(f"`width` must be a positive integer or None. Received: {width!r}")
        if penalty is not None and not (
            isinstance(penalty, int | float | np.floating) and 1e-8 <= penalty < math.inf
        ):
            raise ValueError(f"`penalty` must be None, or at least 1e-8. Received: {penalty!r}")
        if not isinstance(seed, numbers.Integral) or not 0 <= seed < 2**32:
            raise ValueError(f"`seed` must be an integer in [0, 2**32). Received: {seed!r}")
        super().__init__(**{**kwargs, "dtype": "float32"})  # Also under mixed precision.
        self.width: int | None = None if width is None else int(width)
        self.penalty: float | None = None if penalty is None else float(penalty)
        self.follow_drift: bool = bool(follow_drift)
        self.seed: int = int(seed)
        self._holder: _Holder = _Holder()

    @property
    def classes(self) -> np.ndarray:
        """The labels learned so far, sorted, which is the order of the outputs."""
        return np.zeros(0, np.int64) if self.state is None else self.state.sums.classes.copy()

    @property
    def counts(self) -> np.ndarray:
        """The number of examples that each of `classes` was learned from."""
        return np.zeros(0, np.int64) if self.state is None else self.state.sums.counts.copy()

    def indices(self, y: Any) -> np.ndarray:
        """Returns each label's place in `classes`, which is what `fit` and `evaluate` take.

        Raises:
            ValueError: A label is not among `classes`.

        Example:

        >>> head = gpm_tf.IncrementalHead(width=16)
        >>> gpm_tf.learn_classes(head, np.eye(2), ["dog", "cat"])
        >>> head.indices(["dog", "dog", "cat"]).tolist()
        [1, 1, 0]
        """
        y, classes = labels.as_labels(y), self.classes
        labels.check_same_kind(classes, y)
        if len(unknown := y[~np.isin(y, classes)]):
            raise ValueError(
                f"The head has no class {unknown[0].item()!r}. Add it with `learn_classes` first."
            )
        return np.searchsorted(classes, y)

    def check_current(self, model: keras.Layer) -> None:
        """Checks that the head fits the backbone as it is now, which `predict` does not.

        Args:
            model: The model that ends in this head.

        Raises:
            ValueError: The head has no classes, or the backbone's weights have changed since the
                last `learn_classes`.

        Example:

        >>> model = keras.Sequential([keras.layers.Dense(4), head := gpm_tf.IncrementalHead(16)])
        >>> gpm_tf.learn_classes(model, np.eye(2), ["dog", "cat"])
        >>> head.check_current(model)
        """
        if self.state is None:
            raise ValueError(NO_CLASSES)
        if self.state.backbone.differs_from(backbone.imprint(model, copy=False)):
            raise ValueError(
                "The backbone's weights have changed since its IncrementalHead last learned. Call "
                "`gpm_tf.learn_classes(model, x, correct_only=True)` on the latest inputs first."
            )

    @property
    def state(self) -> HeadState | None:
        """All that the head has learned, as a value that can be assigned back. `None` at first."""
        return self._holder.state

    @state.setter
    def state(self, state: HeadState | None) -> None:
        if state is not None:
            self._holder.build(self._lift_for(state.lift[0]))
        self._holder.install(state)

    @property
    def lift_settings(self) -> tuple[int, int, int]:
        """The number of inputs, the number of random features and their seed, once it is built."""
        return self._holder.lift

    def build(self, input_shape: Any) -> None:
        flat = isinstance(input_shape, tuple | list) and len(input_shape) == 2
        if not flat or not isinstance(input_shape[1], numbers.Integral) or not input_shape[1]:
            raise ValueError(
                "An IncrementalHead takes one vector of a fixed size per example, but its input "
                f"has shape {input_shape}. End the backbone with a pooling or Flatten layer."
            )
        features = int(input_shape[1])
        self._holder.build(self._lift_for(features))
        self.input_spec = keras.InputSpec(shape=(None, features))

    def _lift_for(self, features: int) -> tuple[int, int, int]:
        return features, self.width or lift.default_width(features), self.seed

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, None]:
        return input_shape[0], None

    def lifted(self, features: Any) -> Tensor:
        """Returns the wide features that the head is linear in."""
        features = keras.ops.cast(features, "float32")
        return lift.lift(features, self._holder.matrices.read(), self.lift_settings[1])

    def call(self, features: Any) -> Tensor:
        holder, features = self._holder, keras.ops.convert_to_tensor(features, sparse=False)
        kernel = holder.kernel.read(NO_CLASSES if holder.calls is None else None)
        centred = self.lifted(features) - holder.centre.read()
        logits = backend.matmul(centred, kernel, exact=False) + holder.bias.read()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You are using a softmax")  # Of a first, only class.
            probabilities = keras.activations.softmax(logits)  # Losses find the logits on it.
        if holder.calls is not None:
            holder.calls.append((features, probabilities))
        return probabilities

    @contextlib.contextmanager
    def watched(self) -> Iterator[list[tuple[Tensor, Tensor]]]:
        """Gives a list, to which each call within the block adds its input and its output."""
        calls: list[tuple[Tensor, Tensor]] = []
        self._holder.calls = calls
        try:
            yield calls
        finally:
            self._holder.calls = None

    def save_own_variables(self, store: Any) -> None:
        for name, array in ({} if self.state is None else encode(self.state)).items():
            store[name] = array

    def load_own_variables(self, store: Any) -> None:
        self.state = decode(store)

    def get_config(self) -> dict[str, Any]:
        names = "width", "penalty", "follow_drift", "seed"
        return super().get_config() | {name: getattr(self, name) for name in names}


def heads_in(model: keras.Layer) -> list[IncrementalHead]:
    """Returns the incremental heads in a model, which may be one itself."""
    return [layer for layer in internals.all_layers(model) if isinstance(layer, IncrementalHead)]


class _Holder(backend.Checkpointed):
    """A head's state, and the variables that its forward pass reads.

    The kernel has no fixed shape, so a function that was traced earlier sees new classes.
    """

    def __init__(self) -> None:
        self.state: HeadState | None = None
        self.lift = (0, 0, 0)
        self.calls: list[tuple[Tensor, Tensor]] | None = None

    def build(self, settings: tuple[int, int, int]) -> None:
        if self.lift[0]:
            self._check(settings)
            return
        features, width, _ = self.lift = settings
        columns = lift.direct_columns(features) + width
        self.matrices = backend.Growing(lift.random_matrices(*settings), fixed=True)
        self.centre = backend.Growing(np.zeros(columns, np.float32), fixed=True)
        self.kernel = backend.Growing(np.zeros((columns, 0), np.float32))
        self.bias = backend.Growing(np.zeros(0, np.float32))

    def install(self, state: HeadState | None) -> None:
        if state is not None:
            self.build(state.lift)
            self.centre.assign(state.solution.centre.astype(np.float32))
            self.kernel.assign(state.solution.kernel.astype(np.float32))
            self.bias.assign(state.solution.bias.astype(np.float32))
        elif self.lift[0]:
            self.kernel.assign(np.zeros((self.kernel.read().shape[0], 0), np.float32))
            self.bias.assign(np.zeros(0, np.float32))
        self.state = state

    def _check(self, settings: tuple[int, int, int]) -> None:
        if settings != self.lift:
            raise ValueError(
                f"Two heads differ in their (input features, width, seed): {self.lift} and "
                f"{settings}. Give this one the backbone and the arguments of the saved one."
            )

    def serialize(self) -> str:
        """Called by `tf.train.Checkpoint`."""
        arrays: dict[str, Any] = {} if self.state is None else encode(self.state)
        np.savez(buffer := io.BytesIO(), **arrays)
        return base64.b64encode(buffer.getbuffer()).decode()

    def deserialize(self, string_value: str) -> None:
        """Called by `tf.train.Checkpoint`."""
        self.install(decode(np.load(io.BytesIO(base64.b64decode(string_value)))))
