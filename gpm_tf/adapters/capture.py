"""Runs a model on data, and sees what each layer's matrices are multiplied with."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from gpm_tf.adapters import internals
from gpm_tf.adapters.base import Adapter, Call, adapter_for, to_numpy

# Takes a layer, its call, and the index of the batch's first example.
Sink = Callable[[keras.Layer, Call, int], None]


class _Reads(keras.StatelessScope):
    """Reports every read of a weight, and keeps the pass from changing any."""

    def __init__(self, on_read: Callable[[keras.Variable], None]) -> None:
        super().__init__()
        self._on_read = on_read

    def get_current_value(self, variable: keras.Variable) -> Any:
        self._on_read(variable)
        return super().get_current_value(variable)


class Capture:
    """Eager inference passes with a hook on every layer.

    Attributes:
        examples: Examples seen.
        called: Ids of the layers that ran.
        borrowed: Ids of the weights that were read outside a call of a layer that owns them.
    """

    def __init__(self, model: keras.Layer, sink: Sink) -> None:
        self.examples = 0
        self.called: set[int] = set()
        self.borrowed: set[int] = set()
        self._model, self._sink = model, sink
        self._owned: list[set[int]] = [set()]  # The weights of each layer that is running.
        self._lent_masks: dict[int, Any] = {}
        self._step_mask: Any = None
        self._muted = 0
        self._noise: np.random.Generator | None = None
        self._saw_mask = self._saw_padding = False
        self._padding_matters: bool | None = None

    def run(self, batches: Iterable[Any]) -> None:
        with self._hooks(), _Reads(self._read):
            for batch in batches:
                with _eager(True):
                    if self._padding_matters is None and (self._saw_mask or not self.examples):
                        self._probe_padding(batch)
                    self._forward(batch)
                self.examples += int(tree.flatten(batch)[0].shape[0])

    def _forward(self, batch: Any) -> Any:
        takes_training = "training" in inspect.signature(type(self._model).call).parameters
        if takes_training or isinstance(self._model, keras.Model):
            return self._model(batch, training=False)
        return self._model(batch)

    def _probe_padding(self, batch: Any) -> None:
        """Finds out whether the outputs ignore padded positions, by putting noise there.

        If something downstream drops the mask, the outputs rely on the padding, and it must be
        protected like any other input.
        """
        if not self._saw_mask and not any(map(_may_mask, internals.all_layers(self._model))):
            return
        with self._mute():
            clean = self._forward(batch)
            if not self._saw_padding:
                return
            self._noise = np.random.default_rng(0)
            noisy = self._forward(batch)
            self._noise = None
        pairs = zip(tree.flatten(clean), tree.flatten(noisy), strict=True)
        self._padding_matters = not all(_agree(a, b) for a, b in pairs if a is not None)

    def _read(self, variable: keras.Variable) -> None:
        if not self._muted and id(variable) not in self._owned[-1]:
            self.borrowed.add(id(variable))

    @contextlib.contextmanager
    def _mute(self) -> Iterator[None]:
        self._muted += 1
        try:
            yield
        finally:
            self._muted -= 1

    @contextlib.contextmanager
    def _hooks(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in internals.all_layers(self._model):
                adapter = adapter_for(layer)
                if adapter is not None or internals.own_weights(layer):
                    stack.enter_context(self._hook(layer, adapter or _PLAIN))
            yield

    @contextlib.contextmanager
    def _hook(self, layer: keras.Layer, adapter: Adapter) -> Iterator[None]:
        name = adapter.method
        original, earlier = getattr(layer, name), vars(layer).get(name)
        signature = inspect.signature(getattr(type(layer), name))
        owned = {id(weight) for weight in internals.own_weights(layer).values()}

        def hooked(*args: Any, **kwargs: Any) -> Any:
            if not tf.executing_eagerly():  # Nothing can be seen, so its weights count as borrowed.
                return original(*args, **kwargs)
            bound = signature.bind(layer, *args, **kwargs)
            bound.apply_defaults()
            arguments = dict(list(bound.arguments.items())[1:])
            self._owned.append(owned)
            try:
                return self._watch(layer, adapter, arguments, lambda: original(*args, **kwargs))
            finally:
                self._owned.pop()

        vars(layer)[name] = hooked
        try:
            yield
        finally:
            del vars(layer)[name]
            if earlier is not None:
                vars(layer)[name] = earlier

    def _watch(
        self,
        layer: keras.Layer,
        adapter: Adapter,
        arguments: dict[str, Any],
        run: Callable[[], Any],
    ) -> Any:
        self.called.add(id(layer))
        mask = self._mask(layer, adapter, arguments)
        lent = adapter.child_masks(layer, arguments)
        self._lent_masks.update((id(child), child_mask) for child, child_mask in lent)
        steps = None
        if not self._muted:
            # A recurrent loop always needs its mask: it decides which states are carried over.
            ignore = self._padding_matters and adapter.method == "call"
            call = Call(arguments, None if ignore else mask)
            self._sink(layer, call, self.examples)
            steps = adapter.steps(layer, call)
        if steps is not None:
            outer = self._step_mask
            for self._step_mask in steps:
                pass
            self._step_mask = outer
        muted = self._mute() if steps is not None else contextlib.nullcontext()
        # Keras needs XLA for some convolutions, and a leaf has no hooks within to skip.
        with muted, _eager(bool(internals.children(layer))):
            outputs = run()
        for child, _ in lent:
            self._lent_masks.pop(id(child), None)
        return outputs if self._noise is None else _with_noise(outputs, mask, self._noise)

    def _mask(
        self, layer: keras.Layer, adapter: Adapter, arguments: dict[str, Any]
    ) -> np.ndarray | None:
        options = (adapter.mask(layer, arguments), self._lent_masks.get(id(layer)))
        mask = next((option for option in options if option is not None), None)
        if mask is None:
            return self._step_mask if adapter.method == "call" else None
        mask = to_numpy(mask).astype(bool)
        self._saw_mask = True
        self._saw_padding |= not mask.all()
        return None if mask.all() else mask


class _Plain(Adapter):
    def mask(self, layer: Any, arguments: dict[str, Any]) -> Any:
        return None


_PLAIN = _Plain()


@contextlib.contextmanager
def _eager(on: bool) -> Iterator[None]:
    """A traced function inside the model would skip the hooks."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(on)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


def _may_mask(layer: keras.Layer) -> bool:
    """Whether the layer could start a mask. This spares most image models the probe."""
    if isinstance(layer, keras.Model):
        return not isinstance(layer, keras.Function | keras.Sequential)
    own_rule = type(layer).compute_mask is not keras.Layer.compute_mask
    return own_rule and not isinstance(layer, keras.layers.Add)


def _with_noise(outputs: Any, mask: np.ndarray | None, noise: np.random.Generator) -> Any:
    if mask is None or not isinstance(outputs, tf.Tensor):
        return outputs
    shape = tuple(outputs.shape)
    if shape[: mask.ndim] != mask.shape:
        return outputs
    change = noise.normal(size=shape)
    change[mask] = 0
    noisy = outputs + tf.cast(change, outputs.dtype)
    internals.copy_mask(outputs, noisy)
    return noisy


def _agree(clean: Any, noisy: Any) -> bool:
    a, b = to_numpy(clean), to_numpy(noisy)
    mask = internals.mask_of(clean)
    if mask is not None:
        call = Call({}, to_numpy(mask).astype(bool))
        a, b = call.unpadded(a), call.unpadded(b)
    if a.dtype.kind != "f":
        return np.array_equal(a, b)
    return bool(np.abs(a - b).max(initial=0) <= 1e-6 * np.abs(a).max(initial=0))
