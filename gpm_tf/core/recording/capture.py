"""Runs a model on data, and sees what each layer's matrices are multiplied with."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from gpm_tf.core.adapters.base import Adapter, Call, adapter_for
from gpm_tf.core.adapters.layers import takes_training
from gpm_tf.core.anchored.loops import compile_loop
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Context
from gpm_tf.core.recording.masks import match_mask, read_masks

# Pairs of a weight and the tensor to use for it.
Values = Sequence[tuple[keras.Variable, Any]]
# The values that passes have assigned to variables, by the variables' ids.
States = dict[int, Any]
# The activations whose logits are noted on their outputs.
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
        self._model = model
        self._wanted = wanted
        self._calls: list[tuple[keras.Layer, Call]] = []
        self._owned: list[set[int]] = [set()]  # The weights of each layer that is running.
        self._lent_masks: dict[int, Any] = {}  # What running layers give their children, by id.
        self._step_mask: Any = None  # That of the time step which a recurrent layer is running.
        self._named_masks: list[np.ndarray] = []  # Those among the batch's inputs.
        self._states: States = {}  # At the start of the present batch.
        self._next_states: States = {}
        self._muted = 0
        self._noise: np.random.Generator | None = None
        self._saw_padding = False
        self._padding_matters: bool | None = None

    def run(self, batch: Any, values: Values = ()) -> Any:
        """Returns the model's outputs, with `values` in place of some weights."""
        self._states = self._next_states
        self._named_masks = read_masks(batch)
        self._calls = []
        with _Reads(self._note_read, values, self._states):
            outputs = self._forward(batch)
            assigned = internals.scope_values()
        given = {id(weight) for weight, _ in values}
        self._next_states = {
            key: backend.concrete(value) for key, value in assigned.items() if key not in given
        }
        return outputs

    def calls(self, batch: Any, outputs: Any) -> list[tuple[keras.Layer, Call]]:
        """Returns the calls that the last `run` made, in their order.

        The first batch with padding runs again, with noise there. If the outputs change, something
        downstream drops the mask, and the padding must be protected like any other input.
        """
        calls = self._calls
        self._calls = []
        if self._saw_padding and self._padding_matters is None:
            self._padding_matters = not self._ignores_padding(batch, outputs)
        if self._padding_matters:
            return [(layer, dataclasses.replace(call, mask=None)) for layer, call in calls]
        return calls

    def _ignores_padding(self, batch: Any, outputs: Any) -> bool:
        """Whether the outputs stay the same when layers get noise at the padded positions."""
        self._noise = np.random.default_rng(0)
        noisy_outputs = self.run_quietly(batch)
        self._noise = None
        pairs = zip(tree.flatten(outputs), tree.flatten(noisy_outputs), strict=True)
        return all(
            _are_close(clean, noisy, self.mask_of_output(clean))
            for clean, noisy in pairs
            if clean is not None
        )

    def mask_of_output(self, output: Any) -> np.ndarray | None:
        """Returns False for the padded positions of one of the last `run`'s outputs."""
        mask = internals.noted(output, "mask")
        if mask is None:
            return match_mask(self._named_masks, output)
        return backend.to_numpy(mask).astype(bool)

    def run_quietly(self, batch: Any) -> Any:
        """Returns the model's outputs, and notes no call."""
        with self.muted(), internals.stateless_scope(dict(self._states)):
            return self._forward(batch)

    def _forward(self, batch: Any) -> Any:
        self._lent_masks.clear()
        with backend.eagerly(), backend.differentiable(self._model):
            if takes_training(self._model) or isinstance(self._model, keras.Model):
                return self._model(batch, training=False)
            return self._model(batch)

    def _note_read(self, variable: keras.Variable) -> None:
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
                if any(vars(layer).get("activation") is function for function in _SQUASHING):
                    stack.enter_context(_noting_logits(layer))
                # cuDNN runs a bidirectional layer past the hooks, and allows one backward pass.
                if hasattr(layer, "use_cudnn"):
                    stack.enter_context(internals.shadowed(layer, "use_cudnn", False))
            yield

    def _hook(self, layer: keras.Layer, adapter: Adapter) -> Context:
        name = adapter.method
        if getattr(layer, "quantization_mode", None):
            name = "quantized_call"
        original = getattr(layer, name)
        run = original
        if name == "inner_loop":
            run = compile_loop(original)
        signature = inspect.signature(getattr(type(layer), adapter.method))
        owned = {id(weight) for weight in internals.own_weights(layer).values()}

        def hooked(*args: Any, **kwargs: Any) -> Any:
            if not backend.is_eager(args, kwargs):  # Nothing is seen, so its weights count as tied.
                return original(*args, **kwargs)
            bound = signature.bind(layer, *args, **kwargs)
            bound.apply_defaults()
            arguments = dict(list(bound.arguments.items())[1:])
            covered = owned if adapter.covers(layer, arguments) else set()
            self._owned.append(covered)
            try:
                return self._watch(layer, adapter, arguments, lambda: run(*args, **kwargs))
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
        """Notes one call of a layer, and returns what `run` gives for it."""
        self.called.add(id(layer))
        mask = self._find_mask(layer, adapter, arguments)
        lent = adapter.child_masks(layer, arguments)
        self._lent_masks.update((id(child), child_mask) for child, child_mask in lent)
        steps = None
        if not self._muted:
            call = Call({name: _make_concrete(value) for name, value in arguments.items()}, mask)
            if id(layer) in self._wanted and adapter.covers(layer, arguments):
                self._calls.append((layer, call))
            steps = adapter.steps(layer, call)
        muting: Context = contextlib.nullcontext()
        if steps is not None:
            self._run_steps(steps)
            muting = self.muted()  # The steps have already shown the calls within this layer.
        # Keras needs XLA for some convolutions, and JAX is slow to run a loop without. So a layer
        # may compile itself, unless that would skip hooks within it.
        with muting, backend.eagerly(steps is None and bool(internals.children(layer))):
            outputs = run()
        for child, _ in lent:
            self._lent_masks.pop(id(child), None)
        if self._noise is None:
            return outputs
        return _add_noise(outputs, mask, self._noise)

    def _run_steps(self, steps: Iterator[Any]) -> None:
        """Runs a recurrent layer step by step. `steps` yields a step's mask before it runs it."""
        outer_mask = self._step_mask
        # These steps only show inputs, so no gradient need be prepared for them.
        values = {key: backend.concrete(value) for key, value in internals.scope_values().items()}
        with _Reads(self._note_read, (), values):
            for mask in steps:
                self._step_mask = mask
        self._step_mask = outer_mask

    def _find_mask(
        self, layer: keras.Layer, adapter: Adapter, arguments: dict[str, Any]
    ) -> np.ndarray | None:
        """Returns False for a call's padded positions, if it has any.

        The mask is the layer's own, or else its parent's, the time step's, or one that the batch
        names, in this order.
        """
        mask = adapter.mask(layer, arguments)
        if mask is None:
            mask = self._lent_masks.get(id(layer))
        if mask is None and adapter.method == "call" and adapter is not _PLAIN:
            if self._step_mask is not None:
                return self._step_mask
            mask = match_mask(self._named_masks, next(iter(arguments.values()), None))
        if mask is None:
            return None
        mask = backend.to_numpy(mask).astype(bool)
        if mask.all():
            return None
        self._saw_padding = True
        return mask


class _Plain(Adapter):
    """Stands in for the adapter of a layer that has weights, but no matrix that we know."""

    def mask(self, layer: Any, arguments: dict[str, Any]) -> Any:
        return None


_PLAIN = _Plain()


def _make_concrete(value: Any) -> Any:
    """Reads a variable now, since a layer's state has this value only within the pass."""
    if isinstance(value, list | tuple | dict):
        return tree.map_structure(_make_concrete, value)
    if isinstance(value, keras.Variable):
        value = value.value
    return backend.concrete(value)


def _noting_logits(layer: Any) -> Context:
    """Keras notes the logits on a softmax or sigmoid, but not on those that JAX differentiates."""
    original = layer.activation

    @functools.wraps(original)
    def activation(logits: Any) -> Any:
        outputs = original(logits)
        internals.note(outputs, "logits", logits)
        return outputs

    return internals.shadowed(layer, "activation", activation)


def _add_noise(outputs: Any, mask: np.ndarray | None, noise: np.random.Generator) -> Any:
    """Adds noise to a layer's outputs at the padded positions, if the mask fits them."""
    if mask is None or not ops.is_tensor(outputs):
        return outputs
    shape = tuple(outputs.shape)
    if shape[: mask.ndim] != mask.shape:
        return outputs
    change = noise.normal(size=shape)
    change[mask] = 0
    noisy = outputs + ops.cast(change, outputs.dtype)
    internals.note(noisy, "mask", internals.noted(outputs, "mask"))
    return noisy


def _are_close(clean: Any, noisy: Any, mask: np.ndarray | None) -> bool:
    """Whether two outputs are equal outside their padding, up to rounding."""
    clean = backend.to_numpy(clean)
    noisy = backend.to_numpy(noisy)
    if mask is not None:
        call = Call({}, mask)
        clean = call.unpadded(clean)
        noisy = call.unpadded(noisy)
    if clean.dtype.kind != "f":
        return np.array_equal(clean, noisy)
    return bool(np.abs(clean - noisy).max(initial=0) <= 1e-6 * np.abs(clean).max(initial=0))
