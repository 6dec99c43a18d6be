"""Makes Keras carry the memory wherever it saves and loads a model, or say that it cannot."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import keras

from gpm_tf import presets
from gpm_tf.adapters import lora
from gpm_tf.backend import internals
from gpm_tf.backend.internals import around, saving_lib
from gpm_tf.memory import placing, storage, stores
from gpm_tf.memory.binding import Binding
from gpm_tf.memory.matching import Identity
from gpm_tf.memory.slots import Slot, bindings_of
from gpm_tf.messages import warn

Original = Callable[..., Any]
_STATE = "saveable", "weights_store", "assets_store", "inner_path"
# The models that `load_model` has made from a config, and is about to load.
_MADE: weakref.WeakSet[keras.Layer] = weakref.WeakSet()
# The arrays that `get_weights` has made of protected weights, with their variable, by their id.
_HANDED_OUT: dict[int, weakref.ref[keras.Variable]] = {}


def _passed(store: Any) -> dict[str, keras.Layer]:
    """Returns the layers that Keras has saved to a store or loaded from it, by their path."""
    return vars(store).setdefault("_gpm_layers", {})


@around(saving_lib, "_save_state", *_STATE, "visited_saveables")
def _save(
    original: Original,
    saveable: Any,
    weights_store: Any,
    assets_store: Any,
    inner_path: str,
    visited_saveables: set[int],
) -> None:
    wanted = weights_store is not None and isinstance(saveable, keras.Layer)
    if wanted and id(saveable) not in visited_saveables:
        _passed(weights_store)[inner_path] = saveable
    slots = Slot.within(saveable) if wanted and not inner_path else []
    binding = next(iter(bindings_of(slots)), None)
    copies = {id(slot.layer) for slot in slots if slot.copied}
    if binding is None and not copies:
        return original(saveable, weights_store, assets_store, inner_path, visited_saveables)
    with stores.writing(weights_store, binding.tasks if binding else 0):
        original(saveable, weights_store, assets_store, inner_path, visited_saveables)
        layers = _passed(weights_store)
        stores.put_copies(weights_store, [path for path in layers if id(layers[path]) in copies])
        if binding is not None:
            stores.put(weights_store, _encoded(binding, saveable, layers))


def _encoded(binding: Binding, root: keras.Layer, layers: dict[str, keras.Layer]) -> bytes:
    snapshot = binding.snapshot([root], {id(layer): path for path, layer in layers.items()})
    setups = {path: found for path, one in layers.items() if (found := lora.setup_of(one))}
    snapshot = dataclasses.replace(snapshot, lora=setups)
    return storage.encode(snapshot.published() if presets.is_being_written() else snapshot)


@around(saving_lib, "_model_from_config")
def _make(original: Original, *args: Any, **kwargs: Any) -> Any:
    if isinstance(model := original(*args, **kwargs), keras.Layer):
        _MADE.add(model)
    return model


@around(saving_lib, "_load_state", *_STATE)
def _load(
    original: Original,
    saveable: Any,
    weights_store: Any,
    assets_store: Any,
    inner_path: str,
    **options: Any,
) -> None:
    skipped = id(saveable) in (options.get("visited_saveables") or ())
    original(saveable, weights_store, assets_store, inner_path, **options)
    failed = options.get("failed_saveables") or ()
    if weights_store is None or skipped or not isinstance(saveable, keras.Layer):
        return
    if id(saveable) not in failed:
        _passed(weights_store)[inner_path] = saveable
        # Without a memory the layer stays as Keras has loaded it, until one is put in force.
        if (slot := Slot.peek(saveable)) and slot.binding:
            slot.revive()
    if not inner_path and (not failed or options.get("skip_mismatch")):
        _load_memory(saveable, weights_store)
        copies = stores.get_copies(weights_store)
        for path, layer in _passed(weights_store).items():
            _mark(layer, copied=path in copies)


def _mark(layer: keras.Layer, copied: bool) -> None:
    """Notes whether the weights that a layer was just given are copies of protected ones."""
    slot = Slot.of(layer) if copied else Slot.peek(layer)
    if slot and (copied or slot.copied):
        slot.copied, Slot.changes = copied and not slot.protects, Slot.changes + 1


def _load_memory(root: keras.Layer, store: Any) -> None:
    layers, made = _passed(store), root in _MADE
    _MADE.discard(root)
    found = stores.get(store, tuple(p for p, one in layers.items() if isinstance(one, keras.Model)))
    if found is None:
        return
    model, snapshot = layers.get(found[0], root), storage.decode(found[1], "The saved memory")
    for path, setup in snapshot.lora.items() if made else ():
        lora.set_up(layers[path], setup)
        Slot.of(layers[path]).folded = True  # Saving has merged the factors that it had.
    if all(one.path is not None for one in snapshot.identities):
        pairs = [(one, layers.get(one.path or "")) for one in snapshot.identities]
        live = [b if b is not None and a.fits(Identity.of(b)) else None for a, b in pairs]
        placed = placing.place(snapshot, live)
    else:  # The format's earlier versions have no paths.
        placed = placing.matched(snapshot, [model], skip_missing=False, check=False)
    binding = next(iter(bindings_of(Slot.within(model))), None) or Binding(provisional=True)
    loaded = set(map(id, layers.values()))
    for other in bindings_of(Slot.within(model))[1:]:
        binding.absorb(other)
    kept = {key: one for key, one in binding.layers.items() if key not in loaded}
    binding.restore(snapshot, placed | kept, [model])
    binding.take(internals.all_layers(model))


def _protected(model: keras.Layer) -> list[Slot]:
    return [slot for slot in Slot.within(model) if slot.protects]


@around(internals.legacy_h5_format, "save_model_to_hdf5", "model")
def _save_h5(original: Original, model: keras.Layer, *args: Any, **kwargs: Any) -> Any:
    if _protected(model):
        warn("Keras' old .h5 format cannot hold the memory. Save the model as a .keras file.")
    return original(model, *args, **kwargs)


@around(keras.Model, "get_state_tree")
def _state_tree(original: Original, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    if _protected(model):
        warn(
            "A state tree does not hold the memory. Save it too, with `optimizer.memory.save`, "
            "or use `model.save_weights`, which holds both."
        )
    return original(model, *args, **kwargs)


@around(keras.Layer, "get_weights")
def _get_weights(original: Original, model: keras.Layer) -> Any:
    arrays = original(model)
    slots = [slot for slot in Slot.within(model) if slot.protects or slot.copied]
    own = {id(weight) for slot in slots for weight in internals.own_weights(slot.layer).values()}
    for array, weight in zip(arrays, model.weights, strict=True) if own else ():
        if id(weight) in own and array.ndim:
            _HANDED_OUT[id(array)] = weakref.ref(weight)
            weakref.finalize(array, _HANDED_OUT.pop, id(array), None)
    return arrays


@around(keras.Layer, "set_weights", "self", "weights")
def _set_weights(original: Original, model: keras.Layer, weights: Any) -> None:
    original(model, weights)
    pairs = zip(weights, model.weights, strict=True) if _HANDED_OUT else ()
    copies = {id(w) for a, w in pairs if id(a) in _HANDED_OUT and _HANDED_OUT[id(a)]() is not w}
    for layer in internals.all_layers(model) if copies else ():
        if copies.intersection(map(id, internals.own_weights(layer).values())):
            _mark(layer, copied=True)


def _adapt(original: Original, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
    slot = Slot.peek(layer)
    if slot and slot.protects:
        warn(
            f"The recorded tasks rely on what '{layer.name}' was adapted to, so it stays as it is. "
            "To adapt it again, which changes their outputs, call `memory.release(layer)` first."
        )
        return None
    if slot and slot.binding and not layer.weights and slot.binding.tasks:
        warn(
            f"Adapting '{layer.name}' changes the inputs of the layers after it, and no memory "
            "protects the recorded tasks from that. Adapt it once, before the first task."
        )
    return original(layer, *args, **kwargs)


for _kind in {kind for one in vars(keras.layers).values() for kind in getattr(one, "__mro__", ())}:
    if "adapt" in vars(_kind):
        around(_kind, "adapt")(_adapt)
