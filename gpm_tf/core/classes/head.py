"""The layer that holds a growing set of classes."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.classes import backbone, edits, labels, lift, novelty, serving, storage
from gpm_tf.core.classes.holder import Holder, check_alike
from gpm_tf.core.classes.priors import decode_priors, encode_priors, parse_priors, rename_priors
from gpm_tf.core.classes.state import HeadState
from gpm_tf.core.recording.batches import Data

NO_CLASSES = "The IncrementalHead has no classes yet. Call `gpm_tf.learn_classes(model, x, y)`."


@keras.saving.register_keras_serializable(package="gpm_tf")
class IncrementalHead(keras.layers.Layer):
    """A classifier's last layer, to which `learn_classes` adds classes at any time.

    It takes one vector of features per example, and gives a probability for each of `classes`.
    It lifts the features to `width` fixed random ones, keeps sums of those, and solves a ridge
    regression in closed form.

    The sums take 4 width² bytes of RAM, and in the file of a wide head 1.5 width²: 57 MB at a width
    of 6,144. They are not Keras weights, so no optimizer changes them. `model.save`,
    `model.save_weights` and `tf.train.Checkpoint` keep them, and `get_weights`, exports and
    KerasHub's presets do not. Each method that changes the head does so wholly, or raises and
    leaves it as it was.

    Args:
        width: The number of random features. By default 16 for each input feature, but at least
            1,024 and at most 6,144. More are more accurate, and slower.
        penalty: The ridge penalty, as a multiple of a random feature's mean variance. By default
            it is chosen anew in each `learn_classes`, by generalised cross-validation.
        follow_drift: Whether to keep a copy of the backbone's weights, with which `learn_classes`
            corrects the sums after the backbone has learned. By default True. False saves that
            space, and a backbone that has changed is then refused.
        seed: For the random features. By default 0.
        multi_label: Whether an example has a list of labels, which may be empty. Each output is
            then the probability of one label. By default False.
        priors: How likely each class is before an input is seen. "counts" takes its share of the
            examples, and "equal" takes all alike. A dict gives each label's frequency. The default,
            "auto", follows the counts where classes overlap, and less so the better they separate.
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

    # Tells the anchored rule that this is the head, and that its classes need no rehearsal.
    keeps_its_classes = True

    def __init__(
        self,
        width: int | None = None,
        penalty: float | None = None,
        follow_drift: bool = True,
        seed: int = 0,
        multi_label: bool = False,
        priors: str | Mapping[Any, float] = "auto",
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
        self.multi_label: bool = bool(multi_label)
        self._holder: Holder = Holder(parse_priors(priors, self.multi_label))

    @property
    def classes(self) -> np.ndarray:
        """The labels learned so far, sorted, which is the order of the outputs."""
        if self.state is None:
            return np.zeros(0, np.int64)
        return self.state.sums.classes.copy()

    @property
    def counts(self) -> np.ndarray:
        """The number of examples that each of `classes` was learned from."""
        if self.state is None:
            return np.zeros(0, np.int64)
        return self.state.sums.counts.copy()

    @property
    def priors(self) -> str | dict[Any, float]:
        """The argument of that name. It can be assigned at any time, and is saved."""
        return decode_priors(self._holder.priors)

    @priors.setter
    def priors(self, priors: str | Mapping[Any, float]) -> None:
        chosen = parse_priors(priors, self.multi_label)
        if self.state is not None:
            self.state = dataclasses.replace(self.state, priors=chosen)
        self._holder.priors = chosen

    @property
    def novelty_threshold(self) -> float | None:
        """What `calibrate` returned, or `None` if it has not run since the sums last changed."""
        if self.state is None:
            return None
        return self.state.solution.threshold

    def indices(self, y: Any) -> np.ndarray:
        """Returns each label's place in `classes`, which is what Keras' losses take.

        It is for a loop of your own: `fit` and `evaluate` take the labels themselves.
        A `multi_label` head returns a row of 0 and 1 for each example.

        Raises:
            ValueError: A label is not among `classes`.

        Example:

        >>> head = gpm_tf.IncrementalHead(width=16)
        >>> gpm_tf.learn_classes(head, np.eye(2), ["dog", "cat"])
        >>> head.indices(["dog", "dog", "cat"]).tolist()
        [1, 1, 0]
        """
        indices = labels.encode_for_loss(self.classes, y, self.multi_label)
        self._holder.given_indices[id(indices)] = indices
        self._holder.gave_any_indices = True
        return indices

    def rename(self, names: Mapping[Any, Any]) -> None:
        """Gives classes new labels. Those that end up with the same label become one class.

        The head is then the one that learned its examples under the new labels.

        Args:
            names: From old labels to new ones. All change at once, so two can swap. Numbers can
                become strings if every class is renamed.

        Raises:
            ValueError: An old label is not among `classes`, or numbers and strings would mix. Or
                the head is `multi_label`, and some example has both of two labels to be joined.

        Example:

        >>> head = gpm_tf.IncrementalHead(width=16)
        >>> gpm_tf.learn_classes(head, np.eye(3), ["coat", "caot", "hat"])
        >>> head.rename({"caot": "coat"})
        >>> head.classes.tolist(), head.counts.tolist()
        (['coat', 'hat'], [2, 1])
        """
        old = self.learned()
        new_labels = edits.rename_labels(old.sums, names)
        priors = rename_priors(old.priors, old.sums.classes, new_labels, self.multi_label)
        state = dataclasses.replace(old, priors=priors)
        sums = old.sums.rename_classes(new_labels)
        if len(sums.classes) < len(new_labels):  # Some classes were joined.
            self.state = state.require_sums().with_sums(sums, self.penalty)
        else:
            solution = old.solution.reorder_classes(np.argsort(new_labels))
            self.state = dataclasses.replace(state, sums=sums, solution=solution)

    def remove(self, classes: Any) -> None:
        """Drops classes, without their examples at hand.

        A class's label, count and mean go. What stays is the number of its examples, and their
        spread about that mean, pooled with every other class's. In a `multi_label` head, its
        examples stay whole, with their other labels. `unlearn_examples` leaves nothing.

        Args:
            classes: A list of labels, or one.

        Raises:
            ValueError: A label is not among `classes`.

        Example:

        >>> head = gpm_tf.IncrementalHead(width=16)
        >>> gpm_tf.learn_classes(head, np.eye(3), ["coat", "fez", "hat"])
        >>> head.remove(["fez"])
        >>> head.classes.tolist()
        ['coat', 'hat']
        """
        old = self.learned().require_sums()
        sums = edits.remove_classes(old.sums, classes)
        if sums is not old.sums:
            self.state = old.with_sums(sums, self.penalty)

    def merge(self, other: IncrementalHead) -> None:
        """Adds all that another head has learned, as if this one had seen its examples.

        Classes with the same label become one. This head keeps its `penalty` and its `priors`.

        Args:
            other: A head with the same `width`, `seed` and `multi_label`, which learned on the
                same backbone. It is not changed.

        Raises:
            TypeError: `other` is not an `IncrementalHead`.
            ValueError: The heads differ in one of those, in their columns or in their kind of
                label; or `other` has no classes, or is this head.

        Example:

        >>> here, there = gpm_tf.IncrementalHead(width=16), gpm_tf.IncrementalHead(width=16)
        >>> gpm_tf.learn_classes(here, np.eye(4)[:2], ["ash", "elm"])
        >>> gpm_tf.learn_classes(there, np.eye(4)[2:], ["elm", "oak"])
        >>> here.merge(there)
        >>> here.classes.tolist(), here.counts.tolist()
        (['ash', 'elm', 'oak'], [1, 2, 1])
        """
        if not isinstance(other, IncrementalHead):
            raise TypeError(
                "Pass the other IncrementalHead, such as `model.layers[-1]`. Received: "
                f"{type(other).__name__}"
            )
        if other is self or other.state is None:
            problem = "is this one" if other is self else "has no classes"
            raise ValueError(f"The other head {problem}. Pass one that has learned elsewhere.")
        self._check_fits(other.state)
        if self.state is not None:
            self.state.require_sums()
        merged = edits.merge_states(self.state, other.state.require_sums(), self.follow_drift)
        merged = dataclasses.replace(merged, priors=self.priors)
        self.state = merged.with_sums(merged.sums, self.penalty)

    def novelty(self, model: keras.Layer, x: Data, *, batch_size: int | None = None) -> np.ndarray:
        """Scores each input for being of none of `classes`. Higher is more novel.

        The probabilities cannot say so, since they sum to 1. This score grows with the distance
        from the class that fits best, and falls with the regression's score for that class. Its
        scale is the head's own, so get a threshold from `calibrate`.

        Args:
            model: The model that ends in this head, or the head itself if `x` holds features.
            x: Inputs in any form that `learn_classes` takes.
            batch_size: As in `learn_classes`.

        Raises:
            ValueError: As `check_current`; or the data is empty or not finite.

        Example:

        >>> head = gpm_tf.IncrementalHead(width=64)
        >>> gpm_tf.learn_classes(head, [[0, 1.0], [0, 1.2], [1, 0], [1.2, 0]], [0, 0, 1, 1])
        >>> known, strange = head.novelty(head, np.array([[0, 1.1], [-3, -3]]))
        >>> bool(known < strange)
        True
        """
        return novelty.score_novelty(model, self, x, batch_size)

    def calibrate(
        self,
        model: keras.Layer,
        x: Data,
        y: Any = None,
        *,
        keep: float = 0.95,
        batch_size: int | None = None,
    ) -> float:
        """Sets `novelty_threshold` on held-out examples, and with labels the probabilities too.

        It adds no examples, and changes no answer. The result is saved and exported with the
        head, and holds until the sums next change.

        Args:
            model: The model that ends in this head, or the head itself if `x` holds features.
            x: Examples of known classes that the head has not learned, in any form that
                `learn_classes` takes. A few hundred are enough.
            y: For arrays, their labels. With these, the logits are scaled to the least log loss.
            keep: The share of such examples whose `novelty` is to be at most the threshold. By
                default 0.95.
            batch_size: As in `learn_classes`.

        Returns:
            The threshold.

        Raises:
            ValueError: As `novelty`; or a label is unknown, or there are too few examples.

        Example:

        >>> x, y = np.random.default_rng(0).normal(size=(200, 2)), np.arange(200) % 2
        >>> x += 4 * y[:, None]
        >>> gpm_tf.learn_classes(head := gpm_tf.IncrementalHead(width=64), x[:100], y[:100])
        >>> threshold = head.calibrate(head, x[100:], y[100:])
        >>> (head.novelty(head, np.array([[4.0, 4], [9, -9]])) > threshold).tolist()
        [False, True]
        """
        temperature, threshold = novelty.calibrate(model, self, x, y, keep, batch_size)
        old = self.learned()
        solution = dataclasses.replace(
            old.solution, temperature=temperature, threshold=threshold, older_novelty=False
        )
        self.state = dataclasses.replace(old, solution=solution)
        return threshold

    def check_current(self, model: keras.Layer) -> None:
        """Checks that the head fits the backbone as it is now, as `predict` and `export` do.

        Args:
            model: The model that ends in this head.

        Raises:
            ValueError: The head has no classes, or the backbone's weights or vocabulary have
                changed since the last `learn_classes`.

        Example:

        >>> model = keras.Sequential([keras.layers.Dense(4), head := gpm_tf.IncrementalHead(16)])
        >>> gpm_tf.learn_classes(model, np.eye(2), ["dog", "cat"])
        >>> head.check_current(model)
        """
        then = self.learned().backbone
        now = backbone.take_imprint(model, copy=False)
        if conflict := then.find_conflict(now):
            raise ValueError(conflict)
        if then.differs_from(now):
            raise ValueError(backbone.NEW_WEIGHTS)

    @property
    def state(self) -> HeadState | None:
        """All that the head has learned, as a value that can be assigned back. `None` at first."""
        return self._holder.state

    @state.setter
    def state(self, state: HeadState | None) -> None:
        if state is not None:
            self._check_fits(state)
        self._holder.install(state)

    def _check_fits(self, state: HeadState) -> None:
        ours = self._holder.lift
        if not ours.features:  # The head is not built yet.
            ours = self._make_lift(state.lift.features)
        check_alike(ours, state.lift)
        if self.multi_label != state.sums.multi_label:
            raise ValueError("The two heads differ in `multi_label`. Make both with the same.")

    # The rest is for Keras and for this package, and has no docstrings to keep it out of the API.

    def learned(self) -> HeadState:
        if self.state is None:
            self.check_not_a_clone()
            raise ValueError(NO_CLASSES)
        return self.state

    def check_not_a_clone(self) -> None:
        if self._holder.is_clone:
            raise ValueError(
                "This IncrementalHead was made from one that had classes, but `clone_model`, "
                "`set_weights` and .h5 files do not carry them. Take them over with "
                "`head.merge(original_head)`, or start afresh with a new head."
            )

    @property
    def lift_settings(self) -> lift.Lift:
        return self._holder.lift

    def gave_indices(self, y: Any) -> bool:
        # Whether `y` is an array that `indices` returned, or a view of one.
        given = self._holder.given_indices
        return id(y) in given or id(getattr(y, "base", None)) in given

    @property
    def gave_any_indices(self) -> bool:
        return self._holder.gave_any_indices

    @property
    def is_checked(self) -> bool:
        return self._holder.is_checked

    def skip_checks(self) -> contextlib.AbstractContextManager[None]:
        return internals.shadowed(self._holder, "is_checked", True)

    def saving_within(self, model: keras.Layer) -> contextlib.AbstractContextManager[None]:
        return internals.shadowed(self._holder, "saved_within", model)

    @contextlib.contextmanager
    def watch_calls(self) -> Iterator[list[tuple[Tensor, Tensor]]]:
        calls: list[tuple[Tensor, Tensor]] = []
        with internals.shadowed(self._holder, "calls", calls):
            yield calls

    def endpoints(self, model: keras.Layer) -> tuple[dict[str, Callable[..., Any]], dict[str, Any]]:
        return serving.make_endpoints(model, self)

    def build(self, input_shape: Any) -> None:
        is_flat = isinstance(input_shape, tuple | list) and len(input_shape) == 2
        if not is_flat or not isinstance(input_shape[1], numbers.Integral) or not input_shape[1]:
            raise ValueError(
                "An IncrementalHead takes one vector of a fixed size per example, but its input "
                f"has shape {input_shape}. End the backbone with a pooling or Flatten layer."
            )
        features = int(input_shape[1])
        self._holder.build(self._make_lift(features))
        self.input_spec = keras.InputSpec(shape=(None, features))

    def _make_lift(self, features: int) -> lift.Lift:
        return lift.Lift(features, self.width or lift.choose_width(features), self.seed)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, None]:
        return input_shape[0], None

    def lift_features(self, features: Any) -> Tensor:
        features = keras.ops.cast(features, "float32")
        return self.lift_settings.apply(features, self._holder.matrices.read())

    def compute_logits(self, lifted: Tensor) -> Tensor:
        holder = self._holder
        # A head with no classes may run only while it is watched, as in its first `learn_classes`.
        error_if_empty = NO_CLASSES if holder.calls is None else None
        kernel = holder.kernel.read(error_if_empty)
        centred = lifted - holder.centre.read()
        return backend.matmul(centred, kernel, exact=False) + holder.bias.read()

    def call(self, features: Any) -> Tensor:
        features = keras.ops.convert_to_tensor(features, sparse=False)
        activation = keras.activations.sigmoid if self.multi_label else keras.activations.softmax
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You are using a softmax")  # Of a first, only class.
            # Keras' activations attach the logits to their output, where its losses find them.
            probabilities = activation(self.compute_logits(self.lift_features(features)))
        if self._holder.calls is not None:
            self._holder.calls.append((features, probabilities))
        return probabilities

    def save_own_variables(self, store: Any) -> None:
        state = self.state
        if state is None:
            return
        model = self._holder.saved_within
        if internals.is_writing_preset():
            state = state.without_sums()
        elif model is not None:
            state = dataclasses.replace(state, backbone=state.backbone.without_copies_in(model))
        for name, array in storage.encode(state).items():
            store[name] = array

    def load_own_variables(self, store: Any) -> None:
        state = storage.decode(store)
        if (
            state is not None or not self._holder.is_clone
        ):  # An empty store leaves a clone marked so.
            self.state = state

    def get_config(self) -> dict[str, Any]:
        had_classes = self.state is not None or self._holder.is_clone
        if self.state and internals.is_writing_h5():
            raise ValueError(
                "Keras' old .h5 format cannot hold an IncrementalHead's classes. Save the model as "
                "a .keras or .weights.h5 file."
            )
        names = "width", "penalty", "follow_drift", "seed", "multi_label"
        config = super().get_config() | {name: getattr(self, name) for name in names}
        return config | {"priors": encode_priors(self.priors), "had_classes": had_classes}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> IncrementalHead:
        config = config | {"priors": decode_priors(config.get("priors", "auto"))}
        had_classes = config.pop("had_classes", False)
        head = cls(**config)
        head._holder.is_clone = had_classes
        return head


def find_heads(model: keras.Layer) -> list[IncrementalHead]:
    """Returns the incremental heads in a model, which may be one itself."""
    return [layer for layer in internals.all_layers(model) if isinstance(layer, IncrementalHead)]
