"""Runs a model on data, and sees what each layer's matrices are multiplied with."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import inspect
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from gpm_tf.core.adapters.base import Adapter, Call, adapter_for
from gpm_tf.core.adapters.layers import takes_training
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Context

SUFFIX = "padding_mask"


class NamedMasks:
    """Tells which mask, if any, belongs to a tensor within the model.

    A mask fits a tensor that has a token or a vector at each of its positions, flattened or not.
    An encoder's and a decoder's may both fit. Then the tensor belongs to the one whose padded
    inputs change it, which one more pass for each mask finds out.
    """

    def __init__(self) -> None:
        self._masks: dict[str, np.ndarray] = {}
        self._owners: dict[Hashable, str] = {}
        self._tried: set[str] = set()
        self._sums: dict[Hashable, int] | None = None

    def take(self, batch: Any, run: Callable[[Any], Any]) -> None:
        """Turns to a batch. `run` runs the model, whose layers must call `fitting`."""
        names = [n for n in batch if str(n).endswith(SUFFIX)] if isinstance(batch, Mapping) else []
        masks = self._masks = {name: backend.to_numpy(batch[name]).astype(bool) for name in names}
        if len({mask.size for mask in masks.values()}) == len(masks):
            return
        untried = [name for name in names if name not in self._tried and not masks[name].all()]
        before = self._checksums(batch, run) if untried else {}
        for name in untried:
            after = self._checksums(_repadded(batch, name, masks[name]), run)
            self._owners |= {place: name for place in before if after.get(place) != before[place]}
            self._tried.add(name)

    def _checksums(self, batch: Any, run: Callable[[Any], Any]) -> dict[Hashable, int]:
        sums = self._sums = {}
        for index, output in enumerate(tree.flatten(run(batch))):
            self.fitting(output, index)
        self._sums = None
        return sums

    def fitting(self, tensor: Any, place: Hashable) -> np.ndarray | None:
        """Returns False for the padded positions of the tensor at `place` in a pass."""
        if not self._masks or not ops.is_tensor(tensor):
            return None
        if self._sums is not None:
            self._sums[place] = zlib.crc32(backend.to_numpy(tensor).tobytes())
        shape = tuple(tensor.shape if "int" in str(tensor.dtype) else tensor.shape[:-1])
        fits = {
            name: form
            for name, mask in self._masks.items()
            for form in (mask.ravel(), mask)
            if shape[: form.ndim] == form.shape
        }
        mask = (
            fits.get(self._owners.get(place, ""))
            if len(fits) > 1
            else next(iter(fits.values()), None)
        )
        return None if mask is None or mask.all() else mask


def _repadded(batch: Mapping[str, Any], name: str, mask: np.ndarray) -> dict[str, Any]:
    """Changes what lies under one mask's padding. Whole numbers become others that are there."""
    changed = dict(batch)
    for key, value in batch.items():
        alike = ops.is_tensor(value) and tuple(value.shape[: mask.ndim]) == mask.shape
        if alike and key.startswith(name.removesuffix(SUFFIX)) and not key.endswith("mask"):
            array = backend.to_numpy(value).copy()
            array[~mask] = np.where(array == array.max(), array.min(), array.max())[~mask]
            changed[key] = ops.cast(array, value.dtype)
    return changed


# Pairs of a weight and the tensor to use for it.
Values = Sequence[tuple[keras.Variable, Any]]
# The values that passes have assigned to variables, by the variables' ids.
States = dict[int, Any]
_SQUASHING = keras.activations.softmax, keras.activations.sigmoid


class _Reads(keras.StatelessScope):
    """Reports every read of a weight, and keeps the pass from changing any."""

    def __init__(
        self, on_read: Callable[[keras.Variable], None], values: Values, states: States
    ) -> None:
        super().__init__(values)
        self.state_mapping.update(states)
        self._on_read = on_read

    def get_current_value(self, variable: keras.Variable) -> Any:
        self._on_read(variable)
        return super().get_current_value(variable)


class Capture:
    """Eager inference passes with a hook on every layer. They change no weight.

    Within `with capture.hooks():`, each batch takes `run` and then `calls`. A stateful layer goes
    on from one batch to the next, as in `predict`, while its variables stay as they are.

    Args:
        model: What to run.
        wanted: Ids of the layers whose calls are of interest.

    Attributes:
        called: Ids of the layers that ran.
        outsiders: Ids of the weights that were read outside a call of a layer that owns them.
    """

    def __init__(self, model: keras.Layer, wanted: set[int]) -> None:
        self.called: set[int] = set()
        self.outsiders: set[int] = set()
        self._model, self._wanted = model, wanted
        self._calls: list[tuple[keras.Layer, Call]] = []
        self._owned: list[set[int]] = [set()]  # The weights of each layer that is running.
        self._lent_masks: dict[int, Any] = {}
        self._step_mask: Any = None
        self._named = NamedMasks()
        self._counts: collections.Counter[int] = collections.Counter()
        self._states: States = {}  # At the start of the present batch.
        self._next_states: States = {}
        self._muted = 0
        self._noise: np.random.Generator | None = None
        self._saw_padding = False
        self._padding_matters: bool | None = None

    def run(self, batch: Any, values: Values = ()) -> Any:
        """Returns the model's outputs, with `values` in place of some weights."""
        self._states = self._next_states
        self._named.take(batch, self.quietly)
        self._calls = []
        with _Reads(self._read, values, self._states):
            outputs, assigned = self._forward(batch), internals.scope_values()
        given = {id(weight) for weight, _ in values}
        self._next_states = {k: backend.concrete(v) for k, v in assigned.items() if k not in given}
        return outputs

    def calls(self, batch: Any, outputs: Any) -> list[tuple[keras.Layer, Call]]:
        """Returns the calls that the last `run` made, in their order.

        The first batch with padding runs again, with noise there. If the outputs change, something
        downstream drops the mask, and the padding must be protected like any other input.
        """
        calls, self._calls = self._calls, []
        if self._saw_padding and self._padding_matters is None:
            self._noise = np.random.default_rng(0)
            noisy, self._noise = self.quietly(batch), None
            pairs = enumerate(zip(tree.flatten(outputs), tree.flatten(noisy), strict=True))
            self._padding_matters = not all(
                _agree(a, b, self.mask_of_output(a, n)) for n, (a, b) in pairs if a is not None
            )
        if self._padding_matters:
            return [(layer, dataclasses.replace(call, mask=None)) for layer, call in calls]
        return calls

    def mask_of_output(self, output: Any, index: int) -> np.ndarray | None:
        """Returns False for the padded positions of the last `run`'s output number `index`."""
        if (mask := internals.noted(output, "mask")) is None:
            return self._named.fitting(output, index)
        return backend.to_numpy(mask).astype(bool)

    def quietly(self, batch: Any) -> Any:
        """Returns the model's outputs, and notes no call."""
        with self.muted(), internals.stateless_scope(dict(self._states)):
            return self._forward(batch)

    def _forward(self, batch: Any) -> Any:
        self._counts.clear()
        self._lent_masks.clear()
        with backend.eagerly():
            if takes_training(self._model) or isinstance(self._model, keras.Model):
                return self._model(batch, training=False)
            return self._model(batch)

    def _read(self, variable: keras.Variable) -> None:
        if not self._muted and id(variable) not in self._owned[-1]:
            self.outsiders.add(id(variable))

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """A context in which the hooks note no call."""
        self._muted += 1
        try:
            yield
        finally:
            self._muted -= 1

    @contextlib.contextmanager
    def hooks(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in internals.all_layers(self._model):
                adapter = adapter_for(layer)
                if adapter is not None or internals.own_weights(layer):
                    stack.enter_context(self._hook(layer, adapter or _PLAIN))
                if any(vars(layer).get("activation") is one for one in _SQUASHING):
                    stack.enter_context(_noting_logits(layer))
                # cuDNN runs a bidirectional layer past the hooks, and allows one backward pass.
                if hasattr(layer, "use_cudnn"):
                    stack.enter_context(internals.shadowed(layer, "use_cudnn", False))
            yield

    def _hook(self, layer: keras.Layer, adapter: Adapter) -> Context:
        name = "quantized_call" if getattr(layer, "quantization_mode", None) else adapter.method
        original = getattr(layer, name)
        signature = inspect.signature(getattr(type(layer), adapter.method))
        owned = {id(weight) for weight in internals.own_weights(layer).values()}

        def hooked(*args: Any, **kwargs: Any) -> Any:
            if not backend.is_eager(args, kwargs):  # Nothing is seen, so its weights count as tied.
                return original(*args, **kwargs)
            bound = signature.bind(layer, *args, **kwargs)
            bound.apply_defaults()
            arguments = dict(list(bound.arguments.items())[1:])
            self._owned.append(owned if adapter.covers(layer, arguments) else set())
            try:
                return self._watch(layer, adapter, arguments, lambda: original(*args, **kwargs))
            finally:
                self._owned.pop()

        return internals.hooked(layer, name, hooked)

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
            call = Call({n: _concrete(value) for n, value in arguments.items()}, mask)
            if id(layer) in self._wanted and adapter.covers(layer, arguments):
                self._calls.append((layer, call))
            steps = adapter.steps(layer, call)
        if steps is not None:
            outer = self._step_mask
            for self._step_mask in steps:
                pass
            self._step_mask = outer
        muted = self.muted() if steps is not None else contextlib.nullcontext()
        # Keras needs XLA for some convolutions, and JAX is slow to run a loop without. So a layer
        # may compile itself, unless that would skip hooks within it.
        with muted, backend.eagerly(steps is None and bool(internals.children(layer))):
            outputs = run()
        for child, _ in lent:
            self._lent_masks.pop(id(child), None)
        return outputs if self._noise is None else _with_noise(outputs, mask, self._noise)

    def _mask(
        self, layer: keras.Layer, adapter: Adapter, arguments: dict[str, Any]
    ) -> np.ndarray | None:
        options = (adapter.mask(layer, arguments), self._lent_masks.get(id(layer)))
        mask = next((option for option in options if option is not None), None)
        if mask is None and adapter.method == "call" and adapter is not _PLAIN:
            if self._step_mask is not None:
                return self._step_mask
            self._counts[id(layer)] += 1
            place = id(layer), self._counts[id(layer)]
            mask = self._named.fitting(next(iter(arguments.values()), None), place)
        if mask is None:
            return None
        mask = backend.to_numpy(mask).astype(bool)
        self._saw_padding |= not mask.all()
        return None if mask.all() else mask


class _Plain(Adapter):
    def mask(self, layer: Any, arguments: dict[str, Any]) -> Any:
        return None


_PLAIN = _Plain()


def _concrete(value: Any) -> Any:
    """Reads a variable now, since a layer's state has this value only within the pass."""
    if isinstance(value, list | tuple | dict):
        return tree.map_structure(_concrete, value)
    return backend.concrete(value.value if isinstance(value, keras.Variable) else value)


def _noting_logits(layer: Any) -> Context:
    """Keras notes the logits on a softmax or sigmoid, but not on those that JAX differentiates."""
    original = layer.activation

    @functools.wraps(original)
    def activation(logits: Any) -> Any:
        outputs = original(logits)
        internals.note(outputs, "logits", logits)
        return outputs

    return internals.shadowed(layer, "activation", activation)


def _with_noise(outputs: Any, mask: np.ndarray | None, noise: np.random.Generator) -> Any:
    if mask is None or not keras.ops.is_tensor(outputs):
        return outputs
    shape = tuple(outputs.shape)
    if shape[: mask.ndim] != mask.shape:
        return outputs
    change = noise.normal(size=shape)
    change[mask] = 0
    noisy = outputs + keras.ops.cast(change, outputs.dtype)
    internals.note(noisy, "mask", internals.noted(outputs, "mask"))
    return noisy


def _agree(clean: Any, noisy: Any, mask: np.ndarray | None) -> bool:
    a, b = backend.to_numpy(clean), backend.to_numpy(noisy)
    if mask is not None:
        call = Call({}, mask)
        a, b = call.unpadded(a), call.unpadded(b)
    if a.dtype.kind != "f":
        return np.array_equal(a, b)
    return bool(np.abs(a - b).max(initial=0) <= 1e-6 * np.abs(a).max(initial=0))
