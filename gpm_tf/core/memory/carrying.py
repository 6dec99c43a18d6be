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
from gpm_tf.core.memory.state import Identity, Layers, Snapshot
from gpm_tf.core.messages import warn

Method = Callable[..., Any]
# The arrays that `get_weights` has made of protected weights, with their variable, by their id.
_HANDED_OUT: dict[int, weakref.ref[keras.Variable]] = {}


def layers_of_store(store: Any) -> dict[str, keras.Layer]:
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
    task_count = len(live.tasks) if live else 0
    with stores.writing(store, task_count):
        yield
        layers = layers_of_store(store)
        copied_paths = [path for path, layer in layers.items() if id(layer) in copies]
        stores.put_list(store, stores.COPIES, copied_paths)
        if live is not None:
            stores.put_list(store, stores.TRAINABLE, freezing.flags_of(root))
            stores.put(store, _encode(live, root, layers))


def _encode(live: LiveMemory, root: keras.Layer, layers: dict[str, keras.Layer]) -> bytes:
    """Returns the memory of the layers that Keras has saved, with the settings of their LoRA."""
    paths = {id(layer): path for path, layer in layers.items()}
    setups = {}
    for path, layer in layers.items():
        if setup := lora.describe_setup(layer):
            setups[path] = setup
    snapshot = dataclasses.replace(live.snapshot([root], paths), lora=setups)
    if internals.is_writing_preset():
        snapshot = snapshot.published()
    return storage.encode(snapshot)


def before_loading(root: keras.Layer, store: Any) -> None:
    """Freezes what was frozen in a model with a memory, so that its optimizer's state fits too."""
    if flags := stores.get_list(store, stores.TRAINABLE):
        freezing.restore(root, flags)


def after_loading(root: keras.Layer, store: Any, from_config: bool) -> None:
    """Puts the memory in `store` on a model whose weights Keras has just read from there.

    A model that Keras made `from_config` first gets back the LoRA that its config does not hold.
    """
    layers = layers_of_store(store)
    for slot in Slot.among(layers.values()):
        if slot.live:  # Without a memory, a layer stays as Keras has loaded it.
            slot.revive_lora()
    model_paths = tuple(path for path, layer in layers.items() if isinstance(layer, keras.Model))
    stored = stores.get(store, model_paths)
    if stored is not None:
        model_path, blob = stored
        snapshot = storage.decode(blob, "The saved memory")
        if from_config:
            for path, setup in snapshot.lora.items():
                lora.apply_setup(layers[path], setup)
                mark_folded([layers[path]])  # Saving has merged the factors that it had.
        live = _restore(layers.get(model_path, root), snapshot, layers)
        if from_config and not stores.get_list(store, stores.TRAINABLE):  # Before format 7.
            freezing.restore(root, freezing.guess_flags(root, live.layers))
    copied_paths = stores.get_list(store, stores.COPIES)
    for slot in Slot.among(layers.values()):
        slot.clear_copied()
    mark_copied(layer for path, layer in layers.items() if path in copied_paths)


def _restore(model: keras.Layer, snapshot: Snapshot, layers: dict[str, keras.Layer]) -> LiveMemory:
    """Puts a stored memory in force on the `layers` that were loaded. Others keep theirs."""
    placed = _place(model, snapshot, layers)
    live = binding.unite_memories(model) or LiveMemory(provisional=True)
    loaded_ids = set(map(id, layers.values()))
    kept = {key: bound for key, bound in live.layers.items() if key not in loaded_ids}
    live.restore(snapshot, placed | kept, [model])
    live.bind(internals.all_layers(model))
    return live


def _place(model: keras.Layer, snapshot: Snapshot, layers: dict[str, keras.Layer]) -> Layers:
    """Puts each stored layer's memory on the layer that Keras has loaded from the same path."""
    targets = []
    for identity in snapshot.identities:
        if identity.path is None:  # The format's earlier versions have no paths.
            return matching.match_and_place(snapshot, [model], skip_missing=False, check=False)
        layer = layers.get(identity.path)
        if layer is not None and not identity.fits(Identity.of(layer)):
            layer = None
        targets.append(layer)
    return matching.place(snapshot, targets)


def note_set_weights(model: keras.Layer, arrays: Any) -> None:
    """Notes the layers that `set_weights` has given copies of another layer's protected weights."""
    if not _HANDED_OUT:
        return
    copies = {
        id(weight)
        for array, weight in zip(arrays, model.weights, strict=True)
        if id(array) in _HANDED_OUT and _HANDED_OUT[id(array)]() is not weight
    }
    if copies:
        layers = internals.all_layers(model)
        mark_copied(layer for layer in layers if copies & _own_weight_ids(layer))


def _own_weight_ids(layer: keras.Layer) -> set[int]:
    return set(map(id, internals.own_weights(layer).values()))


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
    """Notes the arrays that hold protected weights, so that `set_weights` can tell a copy."""
    arrays = get_weights(*args, **kwargs)
    protected: set[int] = set()
    for slot in Slot.within(model):
        if slot.protects or slot.copied:
            protected |= _own_weight_ids(slot.layer)
    if protected:
        for array, weight in zip(arrays, model.weights, strict=False):
            if id(weight) in protected and array.ndim:
                _HANDED_OUT[id(array)] = weakref.ref(weight)
                weakref.finalize(array, _HANDED_OUT.pop, id(array), None)
    return arrays


def _has_tasks(layer: keras.Layer) -> bool:
    """Whether a memory with recorded tasks is in force on a layer."""
    slot = Slot.of(layer)
    return bool(slot and slot.live and slot.live.tasks)


def _adapt(layer: keras.Layer, adapt: Method, *args: Any, **kwargs: Any) -> Any:
    """Declines to adapt a layer on whose state the recorded tasks rely."""
    slot = Slot.of(layer)
    if slot and slot.protects:
        warn(
            f"The recorded tasks rely on what '{layer.name}' was adapted to, so it stays as it is. "
            "To adapt it again, which changes their outputs, call `memory.release(layer)` first."
        )
        return None
    if _has_tasks(layer) and isinstance(layer, vocabularies.LOOKUPS):
        warn(
            f"The recorded tasks rely on the order of the vocabulary of '{layer.name}', so it "
            f"stays as it is. {vocabularies.HOW_TO_GROW}"
        )
        return None
    if _has_tasks(layer) and not layer.weights:
        warn(
            f"Adapting '{layer.name}' changes the inputs of the layers after it, and no memory "
            "protects the recorded tasks from that. Adapt it once, before the first task."
        )
    return adapt(*args, **kwargs)


def _set_vocabulary(layer: Any, set_vocabulary: Method, *args: Any, **kwargs: Any) -> None:
    """Refuses a vocabulary that does not begin with the one that the recorded tasks know."""
    known = layer.get_vocabulary() if _has_tasks(layer) else []
    known_weights = {}
    if known and layer.output_mode == "tf_idf":
        known_weights["idf_weights"] = layer.idf_weights.numpy()
    set_vocabulary(*args, **kwargs)
    if known and layer.get_vocabulary()[: len(known)] != known:
        set_vocabulary(known, **known_weights)
        raise ValueError(
            f"That would give the known tokens of '{layer.name}' other numbers, and so the weights "
            f"of others. Its vocabulary stays as it is. {vocabularies.HOW_TO_GROW}"
        )
