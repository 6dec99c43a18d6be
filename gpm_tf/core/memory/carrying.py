"""Carries the memory wherever Keras saves, loads or copies a model, or says that it cannot.

`hooks.py` calls these functions. None does anything to a model that has no memory.
"""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras

from gpm_tf.core.adapters import lora, vocabularies
from gpm_tf.core.backend import internals
from gpm_tf.core.memory import binding, freezing, matching, storage, stores
from gpm_tf.core.memory.live import LiveMemory, memories_in
from gpm_tf.core.memory.slots import Slot, mark_copied, mark_folded
from gpm_tf.core.memory.state import Identity
from gpm_tf.core.messages import warn

Method = Callable[..., Any]
# The arrays that `get_weights` has made of protected weights, with their variable, by their id.
_HANDED_OUT: dict[int, weakref.ref[keras.Variable]] = {}


def passed(store: Any) -> dict[str, keras.Layer]:
    """Returns the layers that Keras has saved to a store or loaded from it, by their path."""
    return vars(store).setdefault("_gpm_layers", {})


@contextlib.contextmanager
def saving(root: keras.Layer, store: Any) -> Iterator[None]:
    """The context in which Keras writes a model's weights to `store`. It adds the memory."""
    slots = Slot.within(root)
    live = next(iter(memories_in(slots)), None)
    copies = {id(slot.layer) for slot in slots if slot.copied}
    if live is None and not copies:
        yield
        return
    with stores.writing(store, len(live.tasks) if live else 0):
        yield
        layers = passed(store)
        stores.put_list(
            store, stores.COPIES, [path for path in layers if id(layers[path]) in copies]
        )
        if live is not None:
            stores.put_list(store, stores.TRAINABLE, freezing.flags_of(root))
            snapshot = live.snapshot([root], {id(layer): path for path, layer in layers.items()})
            setups = {path: found for path, one in layers.items() if (found := lora.setup_of(one))}
            snapshot = dataclasses.replace(snapshot, lora=setups)
            public = internals.is_writing_preset()
            stores.put(store, storage.encode(snapshot.published() if public else snapshot))


def before_loading(root: keras.Layer, store: Any) -> None:
    """Freezes what was frozen in a model with a memory, so that its optimizer's state fits too."""
    if flags := stores.get_list(store, stores.TRAINABLE):
        freezing.restore(root, flags)


def loaded(root: keras.Layer, store: Any, from_config: bool) -> None:
    """Puts the memory in `store` on a model whose weights Keras has just read from there.

    A model that Keras made `from_config` first gets back the LoRA that its config does not hold.
    """
    layers = passed(store)
    for slot in filter(None, map(Slot.of, layers.values())):
        if slot.live:  # Without a memory, a layer stays as Keras has loaded it.
            slot.revive_lora()
    found = stores.get(store, tuple(p for p, one in layers.items() if isinstance(one, keras.Model)))
    if found is not None:
        live = _restore(layers.get(found[0], root), found[1], layers, from_config)
        if from_config and not stores.get_list(store, stores.TRAINABLE):  # Before format 7.
            freezing.restore(root, freezing.flags_from_memory(root, live.layers))
    copies = stores.get_list(store, stores.COPIES)
    for slot in filter(None, map(Slot.of, layers.values())):
        slot.clear_copied()
    mark_copied([layer for path, layer in layers.items() if path in copies])


def _restore(
    model: keras.Layer, blob: bytes, layers: dict[str, keras.Layer], from_config: bool
) -> LiveMemory:
    snapshot = storage.decode(blob, "The saved memory")
    for path, setup in snapshot.lora.items() if from_config else ():
        lora.set_up(layers[path], setup)
        mark_folded([layers[path]])  # Saving has merged the factors that it had.
    if all(one.path is not None for one in snapshot.identities):
        pairs = [(one, layers.get(one.path or "")) for one in snapshot.identities]
        found = [b if b is not None and a.fits(Identity.of(b)) else None for a, b in pairs]
        placed = matching.place(snapshot, found)
    else:  # The format's earlier versions have no paths.
        placed = matching.matched(snapshot, [model], skip_missing=False, check=False)
    live = binding.unite_memories(model) or LiveMemory(provisional=True)
    read = set(map(id, layers.values()))
    kept = {key: bound for key, bound in live.layers.items() if key not in read}
    live.restore(snapshot, placed | kept, [model])
    live.bind(internals.all_layers(model))
    return live


def weights_were_set(model: keras.Layer, arrays: Any) -> None:
    """Notes the layers that `set_weights` has given copies of another layer's protected weights."""
    pairs = zip(arrays, model.weights, strict=True) if _HANDED_OUT else ()
    copies = {id(w) for a, w in pairs if id(a) in _HANDED_OUT and _HANDED_OUT[id(a)]() is not w}
    layers = internals.all_layers(model) if copies else []
    mark_copied([x for x in layers if copies & set(map(id, internals.own_weights(x).values()))])


def extend(layer: keras.Layer) -> None:
    """Adds to the methods of a layer that has a slot, or of a model around such a layer."""
    internals.extend(layer, "get_weights", _get_weights)
    internals.extend(layer, "adapt", _adapt)
    if layer in vocabularies.lookups(layer):
        internals.extend(layer, "set_vocabulary", _set_vocabulary)
    if isinstance(layer, keras.Model):
        internals.extend(layer, "get_state_tree", _get_state_tree)
        internals.extend(layer, "get_config", _get_config)


def _is_protected(model: keras.Layer) -> bool:
    return any(slot.protects for slot in Slot.within(model))


def _get_config(model: keras.Model, get_config: Method, *args: Any, **kwargs: Any) -> Any:
    if internals.is_writing_h5() and _is_protected(model):
        warn("Keras' old .h5 format cannot hold the memory. Save the model as a .keras file.")
    return get_config(*args, **kwargs)


def _get_state_tree(model: keras.Model, get_state_tree: Method, *args: Any, **kwargs: Any) -> Any:
    if _is_protected(model):
        warn(
            "A state tree does not hold the memory. Save it too, with `optimizer.memory.save`, "
            "or use `model.save_weights`, which holds both."
        )
    return get_state_tree(*args, **kwargs)


def _get_weights(model: keras.Layer, get_weights: Method, *args: Any, **kwargs: Any) -> Any:
    arrays = get_weights(*args, **kwargs)
    slots = [slot for slot in Slot.within(model) if slot.protects or slot.copied]
    own = {id(weight) for slot in slots for weight in internals.own_weights(slot.layer).values()}
    for array, weight in zip(arrays, model.weights, strict=False) if own else ():
        if id(weight) in own and array.ndim:
            _HANDED_OUT[id(array)] = weakref.ref(weight)
            weakref.finalize(array, _HANDED_OUT.pop, id(array), None)
    return arrays


def _adapt(layer: keras.Layer, adapt: Method, *args: Any, **kwargs: Any) -> Any:
    slot = Slot.of(layer)
    if slot and slot.protects:
        warn(
            f"The recorded tasks rely on what '{layer.name}' was adapted to, so it stays as it is. "
            "To adapt it again, which changes their outputs, call `memory.release(layer)` first."
        )
        return None
    if slot and slot.live and slot.live.tasks and isinstance(layer, vocabularies.LOOKUPS):
        warn(
            f"The recorded tasks rely on the order of the vocabulary of '{layer.name}', so it "
            f"stays as it is. {vocabularies.HOW_TO_GROW}"
        )
        return None
    if slot and slot.live and not layer.weights and slot.live.tasks:
        warn(
            f"Adapting '{layer.name}' changes the inputs of the layers after it, and no memory "
            "protects the recorded tasks from that. Adapt it once, before the first task."
        )
    return adapt(*args, **kwargs)


def _set_vocabulary(layer: Any, set_vocabulary: Method, *args: Any, **kwargs: Any) -> None:
    slot = Slot.of(layer)
    before = layer.get_vocabulary() if slot and slot.live and slot.live.tasks else []
    weighted = before and layer.output_mode == "tf_idf"
    weights = {"idf_weights": layer.idf_weights.numpy()} if weighted else {}
    set_vocabulary(*args, **kwargs)
    if before and layer.get_vocabulary()[: len(before)] != before:
        set_vocabulary(before, **weights)
        raise ValueError(
            f"That would give the known tokens of '{layer.name}' other numbers, and so the weights "
            f"of others. Its vocabulary stays as it is. {vocabularies.HOW_TO_GROW}"
        )
