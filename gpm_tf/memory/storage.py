"""The memory's one stored form: a zip of NumPy arrays with a JSON manifest, and no pickle.

A memory file is exactly this. `.keras` and `.weights.h5` files hold it as a byte array,
checkpoints as a string, and an export as a file whose bases are the SavedModel's variables.
"""

from __future__ import annotations

import dataclasses
import io
import json
import os
import pathlib
import uuid
import zipfile
from typing import Any

import h5py
import numpy as np
import tensorflow as tf

from gpm_tf.memory.binding import Identity
from gpm_tf.memory.records import Record, SiteState
from gpm_tf.subspace import History, Moment, Subspace

FORMAT = "gpm_tf.memory"
# Version 2 added the rule and the importances. A file without them is hard GPM.
FORMAT_VERSION = 2
STORE_KEY = "gpm_memory"
EXPORT_FILE = "assets.extra/gpm_memory.npz"


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A memory apart from any live model."""

    settings: dict[str, Any]
    tasks: int
    layer_count: int
    identities: list[Identity]
    records: list[Record]


def encode(snapshot: Snapshot, external: dict[str, str] | None = None) -> bytes:
    """Serialises a snapshot. `external` maps a site to the checkpoint key that has its basis."""
    arrays: dict[str, Any] = {}
    layers = []
    for index, (identity, record) in enumerate(
        zip(snapshot.identities, snapshot.records, strict=True)
    ):
        sites = {}
        for number, (name, state) in enumerate(record.states.items()):
            prefix = f"{index}.{number}"
            site: dict[str, Any] = {"arrays": prefix}
            if external and f"{record.name}/{name}" in external:
                site["variable"] = external[f"{record.name}/{name}"]
                site["shape"] = state.subspace.basis.shape
            else:
                arrays[f"{prefix}.basis"] = state.subspace.basis
            if state.subspace.importance is not None:
                arrays[f"{prefix}.importance"] = state.subspace.importance
                site["soft"] = True
            if history := state.history:
                arrays[f"{prefix}.moment"] = history.moment.values
                arrays[f"{prefix}.anchor"] = history.anchor
                arrays[f"{prefix}.cross"] = history.cross
                site.update(
                    form=history.moment.form, offset=history.offset, response=history.response
                )
            sites[name] = site
        layers.append(
            {
                "identity": dataclasses.asdict(identity),
                "name": record.name,
                "frozen": record.frozen,
                "free": record.free,
                "sites": sites,
            }
        )
    manifest = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "settings": snapshot.settings,
        "tasks": snapshot.tasks,
        "layer_count": snapshot.layer_count,
        "layers": layers,
    }
    buffer = io.BytesIO()
    np.savez(buffer, manifest=np.frombuffer(json.dumps(manifest).encode(), np.uint8), **arrays)
    return buffer.getvalue()


def decode(blob: bytes, source: str, variables: Any = None) -> Snapshot:
    """Undoes `encode`. `variables` reads the checkpoint that has the external bases."""
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(blob), allow_pickle=False) as arrays:
            items = zipfile.ZipFile(io.BytesIO(blob)).infolist()
            if any(item.compress_type != zipfile.ZIP_STORED for item in items):
                raise ValueError("it is compressed")
            manifest = json.loads(arrays["manifest"].tobytes())
            if manifest["format"] != FORMAT:
                raise ValueError(f"its format is {manifest['format']!r}")
            version = manifest["format_version"]
            if version <= FORMAT_VERSION:
                return _snapshot(manifest, arrays, variables)
    except (*_DAMAGE, tf.errors.OpError) as error:
        raise ValueError(
            f"{source} is damaged, or is not a gpm_tf memory ({error}). Restore it from a copy."
        ) from error
    raise ValueError(
        f"{source} has format version {version}, newer than the version {FORMAT_VERSION} that "
        "this release reads. Upgrade gpm_tf."
    )


_DAMAGE = (zipfile.BadZipFile, KeyError, TypeError, ValueError, OSError, EOFError, MemoryError)


def _snapshot(manifest: Any, arrays: Any, variables: Any) -> Snapshot:
    identities, records = [], []
    for layer in manifest["layers"]:
        states = {name: _state(site, arrays, variables) for name, site in layer["sites"].items()}
        identities.append(Identity(**layer["identity"]))
        records.append(Record(layer["name"], states, dict(layer["frozen"]), dict(layer["free"])))
    counts = int(manifest["tasks"]), int(manifest["layer_count"])
    return Snapshot(dict(manifest["settings"]), *counts, identities, records)


def _state(site: Any, arrays: Any, variables: Any) -> SiteState:
    prefix = site["arrays"]
    if "variable" not in site:
        basis = arrays[f"{prefix}.basis"]
    elif variables is None:
        raise ValueError("its bases are in a SavedModel; pass the SavedModel's folder")
    else:
        basis = variables.get_tensor(site["variable"]).reshape(site["shape"])
    importance = arrays[f"{prefix}.importance"] if site.get("soft") else None
    subspace = Subspace(basis, importance)
    if basis.ndim not in (2, 3) or basis.dtype.kind != "f" or not subspace.is_orthonormal():
        raise ValueError("a basis is not orthonormal")
    if importance is not None and not (
        importance.shape == (len(basis), basis.shape[-1])
        and ((importance >= 0) & (importance <= 1)).all()
    ):
        raise ValueError("its importances do not fit their basis")
    if "form" not in site:
        return SiteState(subspace)
    moment = Moment(site["form"], arrays[f"{prefix}.moment"])
    anchor, cross = arrays[f"{prefix}.anchor"], arrays[f"{prefix}.cross"]
    return SiteState(subspace, History(moment, anchor, cross, site["offset"], site["response"]))


def write(path: str | os.PathLike[str], blob: bytes) -> None:
    """Writes a whole file or, on any failure, leaves what was there."""
    path = pathlib.Path(path).expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"'{path}' is a folder. Give the memory a file name.")
    if path.name.endswith((".keras", ".h5")):
        raise ValueError(
            f"'{path}' names a model file. Use `model.save`, or a name like memory.gpm."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(blob)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> Snapshot:
    """Reads a memory file, or the memory within a `.keras` file, a weights file or an export."""
    path = pathlib.Path(path).expanduser()
    source = f"'{path}'"
    if not path.exists():
        raise FileNotFoundError(
            f"{source} does not exist. Pass the path that the memory was saved to."
        )
    if path.is_dir():
        if (path / "model.weights.h5").exists():
            return decode(_from_hdf5(path / "model.weights.h5", source), source)
        if not (path / EXPORT_FILE).exists():
            raise ValueError(
                f"{source} holds no memory. Write it with `gpm_tf.export` and include_memory=True."
            )
        variables = tf.train.load_checkpoint(str(path / "variables" / "variables"))
        return decode((path / EXPORT_FILE).read_bytes(), source, variables)
    if (h5py.is_hdf5(path) and not zipfile.is_zipfile(path)) or path.suffix == ".h5":
        return decode(_from_hdf5(path, source), source)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if "model.weights.h5" in archive.namelist():
                with archive.open("model.weights.h5") as weights:
                    return decode(_from_hdf5(weights, source), source)
    return decode(path.read_bytes(), source)


def _from_hdf5(file: Any, source: str) -> bytes:
    try:
        with h5py.File(file, "r") as store:
            key = store.visit(lambda name: name if name.endswith(f"/{STORE_KEY}") else None)
            if key is not None:
                return np.asarray(store[key]).tobytes()
    except (OSError, zipfile.BadZipFile) as error:
        raise ValueError(f"{source} is damaged ({error}). Restore it from a copy.") from error
    raise ValueError(f"{source} holds no memory: its model was not compiled with a GPMOptimizer.")
