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
    if not models or not all(isinstance(one, keras.Model) and one.built for one in models.values()):
        raise ValueError(
            f"`model` must be a built Keras model, or a dict of them. Received: {model!r}"
        )
    first = next(iter(models.values()))
    memory = memory or memory_of(first)
    if include_memory and memory is None and not _heads(first):
        raise ValueError(
            f"Model '{first.name}' has no memory. Pass "
            "`memory=optimizer.memory`, or `include_memory=False` to export it without one."
        )
    path = files.local_path("path", path).resolve()
    if path.is_file() or (any(path.glob("*")) and not (path / "saved_model.pb").exists()):
        raise FileExistsError(f"'{path}' exists and is not a SavedModel. Choose another folder.")

    archive = _archive(models, input_signature or _signature(first, memory))
    with files.atomic_folder(path) as folder:
        if include_memory and memory is not None:
            snapshot = memory.live.snapshot(list(models.values()))
            _write_with_memory(
                archive, snapshot if include_inputs else snapshot.published(), folder
            )
        else:
            archive.write_out(str(folder), verbose=False)


def _signature(model: keras.Model, memory: ProjectionMemory | None) -> list[Any]:
    if getattr(model, "inputs", None):
        return internals.input_signature(model)
    # Of a subclassed model Keras knows shapes alone, and with the batch size that built it.
    seen = memory.live.input_specs.get(id(model)) if memory else None
    specs = internals.input_signature(model) if seen is None else [seen]
    return keras.tree.map_structure(lambda x: tf.TensorSpec([None, *x.shape[1:]], x.dtype), specs)


def _archive(models: dict[str, keras.Model], signature: list[Any]) -> Any:
    def endpoint(names: list[str] | str) -> Callable[..., Any]:
        def serve(*args: Any) -> Any:
            if isinstance(names, str):
                return models[names](*args, training=False)
            return {name: models[name](*args, training=False) for name in names}

        return serve

    archive = keras.export.ExportArchive()
    for model in models.values():
        archive.track(model)
    archive.add_endpoint("serve", endpoint("" if "" in models else list(models)), signature)
    for name in filter(None, models):
        archive.add_endpoint(
            "serve_" + re.sub(r"\W", "_", name, flags=re.A), endpoint(name), signature
        )
    for name, model in models.items():
        heads = _heads(model)
        if len(heads) == 1:
            suffix = "_" + re.sub(r"\W", "_", name, flags=re.A) if name else ""
            _add_labels(archive, model, heads[0], signature, suffix)
    return archive


def _heads(model: keras.Model) -> list[_LabelledHead]:
    return [layer for layer in internals.all_layers(model) if isinstance(layer, _LabelledHead)]


def _add_labels(
    archive: Any, model: keras.Model, head: _LabelledHead, signature: list[Any], suffix: str
) -> None:
    functions, constants = head.endpoints(model)
    for name, function in functions.items():
        archive.add_endpoint(name + suffix, function, signature)
    for name, value in constants.items():
        archive.add_endpoint(name + suffix, _constant(value), [])


def _constant(value: Any) -> Callable[[], Any]:
    return lambda: tf.constant(value)


def _add_arrays(archive: Any, endpoint: str, collection: str, arrays: dict[str, Any]) -> None:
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


def _write_with_memory(archive: Any, snapshot: Snapshot, folder: pathlib.Path) -> None:
    bases, importances = {}, {}
    for path, matrix in named_matrices(snapshot.memories).items():
        basis, importance = matrix.directions.basis, matrix.directions.importance
        bases[path] = basis[0] if len(basis) == 1 else basis
        if importance is not None:
            importances[path] = importance[0] if len(basis) == 1 else importance
    _add_arrays(archive, "gpm_bases", "gpm_variables", bases)
    if importances:
        _add_arrays(archive, "gpm_importances", "gpm_importance_variables", importances)
    archive.write_out(str(folder), verbose=False)

    # The manifest points at the variables, so that the bases are stored once and can be read
    # back without running the graph.
    reader = tf.train.load_checkpoint(str(folder / "variables" / "variables"))
    shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    external = {}
    for name, basis in bases.items():
        alike = (k for k in shapes if tuple(shapes[k]) == basis.shape and dtypes[k] == basis.dtype)
        external[name] = next(k for k in alike if np.array_equal(reader.get_tensor(k), basis))
    stores.write(folder / stores.EXPORT_FILE, storage.encode(snapshot, external))
