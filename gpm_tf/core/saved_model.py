"""Exports a SavedModel that serves predictions and carries the memory."""

from __future__ import annotations

import os
import pathlib
import re
from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import keras
import numpy as np

from gpm_tf.core import files
from gpm_tf.core.backend import internals, require_tensorflow
from gpm_tf.core.memory import storage, stores
from gpm_tf.core.memory.state import Snapshot, named_matrices
from gpm_tf.core.projection_memory import ProjectionMemory, memory_of

if keras.config.backend() == "tensorflow":
    import tensorflow as tf


@runtime_checkable
class _LabelledHead(Protocol):
    """What an export needs of a layer that knows its classes, as an `IncrementalHead` does."""

    def endpoints(self, model: keras.Layer) -> tuple[dict[str, Callable[..., Any]], dict[str, Any]]:
        """Returns functions of the model's inputs, and constants, by their names."""

    def learned(self) -> Any: ...


def export(
    model: keras.Model | Mapping[str, keras.Model],
    path: str | os.PathLike[str],
    *,
    memory: ProjectionMemory | None = None,
    include_memory: bool = True,
    include_inputs: bool = False,
    input_signature: list[Any] | None = None,
) -> None:
    """Writes a SavedModel, which `tf.saved_model.load` reads without gpm_tf.

    `serve(inputs)` gives predictions, and `gpm_bases()` a dict of bases by matrix name. Under a
    soft or anchored rule, `gpm_importances()` gives the importance of each of their columns.
    `ProjectionMemory.load(path, model)` puts the memory back on the Keras model. A basis is
    `[d, k]`, or `[groups, d, k]` for a grouped kernel. An embedding's has 1 for each protected row.

    A model that ends in an `IncrementalHead` needs no memory. Its export also has `labels(inputs)`,
    which gives each example's most probable class; `classes()`, the label of each score;
    `novelty(inputs)`; and after `calibrate`, `novelty_threshold()`. In a dict of models, each of
    these ends in `_NAME`.

    Args:
        model: A model, or a dict of models that take the same inputs, such as one per head.
            Then `serve` returns a dict, and `serve_NAME` one model's predictions.
        path: A folder. An earlier export there is replaced once the new one is complete.
        memory: By default the one that the model carries.
        include_memory: By default True. False leaves the memory out, for serving.
        include_inputs: Whether the memory brings all that it knows of the old inputs: the
            statistics of `drift`, the moments that the anchored rule rehearses on, and any inputs
            that were kept. By default they stay out.
        input_signature: A list of `tf.TensorSpec`. By default the model's own.

    Raises:
        ValueError: The model is not built or has no memory, or `path` is an address such as
            `gs://bucket/model`. Or its `IncrementalHead` is empty, or has not been corrected
            since the backbone changed.
        RuntimeError: Keras' backend is not TensorFlow.
        FileExistsError: `path` holds something other than a SavedModel.

    Example:

    >>> model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(2, name="out")])
    >>> model.compile(gpm_tf.GPMOptimizer("sgd"), "mse")
    >>> report = model.optimizer.update_memory(model, np.eye(8)[:3], threshold=1.0)
    >>> gpm_tf.export(model, "saved_model")
    >>> served = tf.saved_model.load("saved_model")
    >>> served.gpm_bases()["out/kernel"].shape
    TensorShape([9, 3])
    """
    require_tensorflow(
        "A SavedModel", "A .keras file from any backend loads there, with its memory."
    )
    models = dict(model) if isinstance(model, Mapping) else {"": model}
    if not models or not all(map(_is_built_model, models.values())):
        raise ValueError(
            f"`model` must be a built Keras model, or a dict of them. Received: {model!r}"
        )
    first_model = next(iter(models.values()))
    memory = memory or memory_of(first_model)
    if include_memory and memory is None and not _find_heads(first_model):
        raise ValueError(
            f"Model '{first_model.name}' has no memory. Pass "
            "`memory=optimizer.memory`, or `include_memory=False` to export it without one."
        )
    path = files.local_path("path", path).resolve()
    if path.is_file() or (any(path.glob("*")) and not (path / "saved_model.pb").exists()):
        raise FileExistsError(f"'{path}' exists and is not a SavedModel. Choose another folder.")

    archive = _build_archive(models, input_signature or _infer_signature(first_model, memory))
    with files.atomic_folder(path) as folder:
        if include_memory and memory is not None:
            snapshot = memory.live.snapshot(list(models.values()))
            if not include_inputs:
                snapshot = snapshot.published()
            _write_with_memory(archive, snapshot, folder)
        else:
            archive.write_out(str(folder), verbose=False)


def _is_built_model(model: Any) -> bool:
    return isinstance(model, keras.Model) and model.built


def _infer_signature(model: keras.Model, memory: ProjectionMemory | None) -> list[Any]:
    if getattr(model, "inputs", None):
        return internals.input_signature(model)
    # Keras knows only the shapes that built a subclassed model, with that batch's size. The memory
    # may have seen the dtypes too.
    if memory and memory.live.input_specs.get(id(model)) is not None:
        specs = [memory.live.input_specs[id(model)]]
    else:
        specs = internals.input_signature(model)
    return keras.tree.map_structure(
        lambda spec: tf.TensorSpec([None, *spec.shape[1:]], spec.dtype), specs
    )


def _build_archive(models: dict[str, keras.Model], signature: list[Any]) -> Any:
    """Returns an archive with the endpoints of `models`. A lone model has the name ""."""

    def make_endpoint(name: str) -> Callable[..., Any]:
        def serve(*args: Any) -> Any:
            if name in models:
                return models[name](*args, training=False)
            return {key: model(*args, training=False) for key, model in models.items()}

        return serve

    archive = keras.export.ExportArchive()
    for model in models.values():
        archive.track(model)
    archive.add_endpoint("serve", make_endpoint(""), signature)
    for name in filter(None, models):
        archive.add_endpoint("serve" + _make_suffix(name), make_endpoint(name), signature)
    for name, model in models.items():
        heads = _find_heads(model)
        if len(heads) == 1:
            _add_head_endpoints(archive, model, heads[0], signature, _make_suffix(name))
    return archive


def _make_suffix(name: str) -> str:
    """Returns the ending of a named model's endpoints, which must be identifiers."""
    if not name:
        return ""
    return "_" + re.sub(r"\W", "_", name, flags=re.ASCII)


def _find_heads(model: keras.Model) -> list[_LabelledHead]:
    return [layer for layer in internals.all_layers(model) if isinstance(layer, _LabelledHead)]


def _add_head_endpoints(
    archive: Any, model: keras.Model, head: _LabelledHead, signature: list[Any], suffix: str
) -> None:
    functions, constants = head.endpoints(model)
    for name, function in functions.items():
        archive.add_endpoint(name + suffix, function, signature)
    for name, value in constants.items():
        archive.add_endpoint(name + suffix, _make_constant_endpoint(value), [])


def _make_constant_endpoint(value: Any) -> Callable[[], Any]:
    return lambda: tf.constant(value)


def _add_arrays(archive: Any, endpoint: str, collection: str, arrays: dict[str, Any]) -> None:
    """Stores `arrays` as variables, and adds an endpoint that returns them by name."""
    shared: dict[tuple[Any, ...], tf.Variable] = {}  # Matrices may share an array.
    variables = {}
    for name, array in arrays.items():
        key = array.ctypes.data, array.shape, array.strides
        if key not in shared:
            shared[key] = tf.Variable(array, trainable=False)
        variables[name] = shared[key]
    archive.add_variable_collection(collection, list(shared.values()))
    read = tf.function(lambda: {name: tf.identity(value) for name, value in variables.items()})
    read.get_concrete_function()
    archive.add_endpoint(endpoint, read)


def _drop_single_group(array: np.ndarray) -> np.ndarray:
    """Removes the leading axis of groups, unless the kernel has several."""
    return array[0] if len(array) == 1 else array


def _write_with_memory(archive: Any, snapshot: Snapshot, folder: pathlib.Path) -> None:
    bases = {}
    importances = {}
    for name, matrix in named_matrices(snapshot.memories).items():
        bases[name] = _drop_single_group(matrix.directions.basis)
        if matrix.directions.importance is not None:
            importances[name] = _drop_single_group(matrix.directions.importance)
    _add_arrays(archive, "gpm_bases", "gpm_variables", bases)
    if importances:
        _add_arrays(archive, "gpm_importances", "gpm_importance_variables", importances)
    archive.write_out(str(folder), verbose=False)

    # The manifest points at the variables, so that the bases are stored once and can be read
    # back without running the graph.
    checkpoint_keys = _find_checkpoint_keys(folder, bases)
    stores.write(folder / stores.EXPORT_FILE, storage.encode(snapshot, checkpoint_keys))


def _find_checkpoint_keys(folder: pathlib.Path, bases: dict[str, np.ndarray]) -> dict[str, str]:
    """Returns the key under which the SavedModel's checkpoint holds each basis."""
    reader = tf.train.load_checkpoint(str(folder / "variables" / "variables"))
    shapes = reader.get_variable_to_shape_map()
    dtypes = reader.get_variable_to_dtype_map()
    keys = {}
    for name, basis in bases.items():
        alike = (
            key
            for key in shapes
            if tuple(shapes[key]) == basis.shape and dtypes[key] == basis.dtype
        )
        keys[name] = next(key for key in alike if np.array_equal(reader.get_tensor(key), basis))
    return keys
