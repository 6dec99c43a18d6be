"""The memory's one stored form: a zip of NumPy arrays with a JSON manifest, and no pickle.

A memory file is exactly this. Keras' files hold it as byte arrays, checkpoints as a string, and an
export as a file whose bases are the SavedModel's variables.
"""

from __future__ import annotations

import dataclasses
import io
import json
import zipfile
from typing import Any

import numpy as np

from gpm_tf.core.anchored.stand_ins import FLOAT8, Leaf, Place, StandIns
from gpm_tf.core.anchored.tasks import Answer, Task
from gpm_tf.core.memory import counted_tasks, migration
from gpm_tf.core.memory.state import Identity, LayerMemory, Snapshot
from gpm_tf.core.subspace import (
    AnchoredRule,
    Curvature,
    Factor,
    History,
    MatrixMemory,
    Moment,
    Subspace,
)

FORMAT = "gpm_tf.memory"
# Version 2 added the rule and the importances. A file without them is hard GPM.
# Version 3 added curvatures, widened matrices, sketched histories, arrays that several matrices
# share, and the `unrecorded` flag. A file without them has none of these.
# Version 4 added each curvature's number of tasks. One of version 3 pulls as it did.
# Version 5 dropped the sampled weights of each layer, and added Keras' path to it, its pools and
# answers, and each curvature's number of recordings. An older memory has nothing to rehearse.
# Version 6 has a record for each task, in place of those counts and of the layers' pools and
# answers: see `counted_tasks`. It added the energy that a history's moment has lost, a pool's
# missing values, stand-ins in floats of one byte, and the `unconcealed` flag, which is set for
# every older memory.
# Version 7 has each task's stand-ins and their scores, in place of pools of Gaussians. It added the
# task's time, fingerprint, signature and rows of features, and the list of the arrays' names. It
# conceals rare tokens, so `unconcealed` is also set for an older memory of an embedding.
FORMAT_VERSION = 7

# What reading a damaged file may raise. `zipfile` raises a RuntimeError for an entry whose flags
# say that it is encrypted.
_DAMAGE = (
    zipfile.BadZipFile,
    KeyError,
    TypeError,
    ValueError,
    OSError,
    EOFError,
    MemoryError,
    RuntimeError,
)


class _Writer:
    """Collects arrays by name. One that it has already becomes an alias."""

    def __init__(self) -> None:
        self.arrays: dict[str, Any] = {}
        self.aliases: dict[str, str] = {}
        self._names: dict[int, str] = {}

    def put(self, prefix: str, **arrays: np.ndarray | None) -> None:
        for field, array in arrays.items():
            if array is None:
                continue
            name = f"{prefix}.{field}"
            first_name = self._names.setdefault(id(array), name)
            if first_name != name:
                self.aliases[name] = first_name
            elif array.dtype == FLOAT8:  # NumPy's files have no type for floats of one byte.
                self.arrays[name] = array.view(np.uint8)
            else:
                self.arrays[name] = array


def _write_matrix(
    matrix: MatrixMemory, prefix: str, variable: str | None, out: _Writer
) -> dict[str, Any]:
    """Adds a matrix's arrays, and returns its entry in the manifest.

    `variable` is the key of an export's variable that holds the matrix's directions, if one does.
    """
    site: dict[str, Any] = {"arrays": prefix, "outputs": matrix.outputs}
    if variable and matrix.directions is matrix.subspace:
        site.update(variable=variable, shape=matrix.subspace.basis.shape)
    else:
        out.put(prefix, basis=matrix.subspace.basis)
    out.put(prefix, importance=matrix.subspace.importance)
    site["soft"] = matrix.subspace.importance is not None
    if history := matrix.history:
        out.put(prefix, moment=history.moment.values, anchor=history.anchor, cross=history.cross)
        site.update(form=history.moment.form, offset=history.offset, response=history.response)
        site.update(sketched=history.sketched, lost=np.ravel(history.moment.lost).tolist())
    if curvature := matrix.curvature:
        out.put(f"{prefix}.curvature", anchor=curvature.anchor)
        for name, side in ("inputs", curvature.inputs), ("outputs", curvature.outputs):
            out.put(f"{prefix}.{name}", vectors=side.vectors, values=side.values, rest=side.rest)
        site["curvature"] = [float(curvature.uses)]
    return site


def _write_stand_ins(rows: StandIns | None, prefix: str, out: _Writer) -> dict[str, Any] | None:
    if rows is None:
        return None
    out.put(prefix, **{str(number): array for number, array in enumerate(rows.stored)})
    entry = {"arrays": prefix, "origin": rows.origin, "share": rows.share}
    keys = None if rows.scores is None else list(rows.scores)
    return entry | dataclasses.asdict(rows.place) | {"scores": keys}


def _write_task(task: Task, prefix: str, out: _Writer) -> dict[str, Any]:
    return vars(task) | {
        "stand_ins": [
            _write_stand_ins(rows, f"{prefix}.{number}", out)
            for number, rows in enumerate(task.stand_ins)
        ],
        "held_out": _write_stand_ins(task.held_out, f"{prefix}.held_out", out),
        "features": _write_stand_ins(task.features, f"{prefix}.features", out),
        "answers": list(map(vars, task.answers)),
    }


def encode(snapshot: Snapshot, external: dict[str, str] | None = None) -> bytes:
    """Serialises a snapshot. `external` maps a site to the checkpoint key that has its basis."""
    external = external or {}
    out = _Writer()
    layers = []
    pairs = zip(snapshot.identities, snapshot.memories, strict=True)
    for index, (identity, memory) in enumerate(pairs):
        sites = {}
        for number, (name, matrix) in enumerate(memory.matrices.items()):
            variable = external.get(f"{memory.name}/{name}")
            sites[name] = _write_matrix(matrix, f"{index}.{number}", variable, out)
        entry = {"name": memory.name, "frozen": memory.frozen, "free": memory.free, "sites": sites}
        layers.append(entry | {"identity": dataclasses.asdict(identity)})
    manifest = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "settings": snapshot.settings,
        "anchoring": dataclasses.asdict(snapshot.anchoring),
        "tasks": [
            _write_task(task, f"task.{number}", out) for number, task in enumerate(snapshot.tasks)
        ],
        "layer_count": snapshot.layer_count,
        "unrecorded": snapshot.unrecorded,
        "lora": snapshot.lora,
        "unconcealed": snapshot.unconcealed,
        "aliases": out.aliases,
        "layers": layers,
        "arrays": list(out.arrays),
    }
    buffer = io.BytesIO()
    np.savez(buffer, manifest=np.frombuffer(json.dumps(manifest).encode(), np.uint8), **out.arrays)
    return buffer.getvalue()


def decode(blob: bytes, source: str, variables: Any = None) -> Snapshot:
    """Undoes `encode`. `variables` gives each external basis, by its key."""
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(blob), allow_pickle=False) as arrays:
            _check_entries(zipfile.ZipFile(io.BytesIO(blob)))
            manifest = json.loads(arrays["manifest"].tobytes())
            if manifest["format"] != FORMAT:
                raise ValueError(f"its format is {manifest['format']!r}")
            version = manifest["format_version"]
            if version <= FORMAT_VERSION:
                if lost := set(manifest.get("arrays", ())) - set(arrays.files):
                    raise ValueError(f"it lacks the array {min(lost)}")
                return _read_snapshot(manifest, arrays, variables)
    except _DAMAGE as error:
        raise damaged(source, error) from error
    raise ValueError(
        f"{source} has format version {version}, newer than the version {FORMAT_VERSION} that "
        "this release reads. Upgrade gpm_tf."
    )


def _check_entries(archive: zipfile.ZipFile) -> None:
    """Refuses compressed entries and damaged names.

    A zip has no checksum of its names, but holds each twice. Opening an entry compares the two.
    """
    for entry in archive.infolist():
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it is compressed")
        archive.open(entry).close()


class _Reader:
    """Reads each array once, so that matrices that shared it share it again."""

    def __init__(self, arrays: Any, aliases: dict[str, str], variables: Any) -> None:
        self._arrays = arrays
        self._aliases = aliases
        self._variables = variables
        self._read: dict[str, np.ndarray] = {}

    def get(self, name: str) -> np.ndarray | None:
        if name in self._aliases or name in self._arrays:
            return self[name]
        return None

    def __getitem__(self, name: str) -> np.ndarray:
        name = self._aliases.get(name, name)
        if name not in self._read:
            array = self._arrays[name]
            if array.dtype == np.uint8:
                array = array.view(FLOAT8)
            self._read[name] = array
        return self._read[name]

    def variable(self, key: str, shape: list[int]) -> np.ndarray:
        """Reads a basis that an export holds among its variables."""
        if self._variables is None:
            raise ValueError("its bases are in a SavedModel; pass the SavedModel's folder")
        if key not in self._read:
            self._read[key] = self._variables(key).reshape(shape)
        return self._read[key]


def _read_snapshot(manifest: Any, stored: Any, variables: Any) -> Snapshot:
    arrays = _Reader(stored, dict(manifest.get("aliases", {})), variables)
    memories = [_read_layer(layer, arrays) for layer in manifest["layers"]]
    identities = [_read_identity(layer["identity"]) for layer in manifest["layers"]]
    version = manifest["format_version"]
    if version < 6:
        anchoring, tasks, memories = counted_tasks.make_records(manifest, arrays, memories)
    else:
        anchoring = AnchoredRule(**manifest["anchoring"])
        tasks = tuple(_read_task(entry, arrays, version) for entry in manifest["tasks"])
    unconcealed = bool(manifest.get("unconcealed", tasks))
    if version < 7:
        tasks = migration.stamp_in_order(tasks)
        unconcealed |= any("embeddings" in memory.matrices for memory in memories)
    return Snapshot(
        settings=dict(manifest["settings"]),
        anchoring=anchoring,
        tasks=tasks,
        layer_count=int(manifest["layer_count"]),
        identities=identities,
        memories=memories,
        unrecorded=bool(manifest.get("unrecorded")),
        unconcealed=unconcealed,
        lora=dict(manifest.get("lora", {})),
    )


def _read_layer(entry: Any, arrays: _Reader) -> LayerMemory:
    matrices = {
        name: _read_matrix(site, arrays)
        for name, site in entry["sites"].items()
        # Versions 1 and 2 had bases for LoRA's factors. It is their product that is protected.
        if name not in ("lora_a", "lora_b")
    }
    return LayerMemory(entry["name"], matrices, dict(entry["frozen"]), dict(entry["free"]))


def _read_identity(entry: Any) -> Identity:
    # Up to version 4, an identity also had a sample of the layer's weights.
    return Identity(**{field: value for field, value in entry.items() if field != "sample"})


def _read_task(entry: Any, arrays: _Reader, version: int) -> Task:
    if not 0 < entry["pull_share"] <= 1:
        raise ValueError("a task's share of the pull is not in (0, 1]")
    task = Task(
        name=str(entry["name"]),
        anchored=tuple(entry["anchored"]),
        continues=bool(entry["continues"]),
        answers=tuple(map(_read_answer, entry["answers"])),
        pull_share=entry["pull_share"],
        traces=dict(entry["traces"]),
        mismatch=float(entry["mismatch"]),
        checksum=int(entry["checksum"]),
        vocabularies=tuple((int(size), int(checksum)) for size, checksum in entry["vocabularies"]),
    )
    if version < 7:
        return migration.convert_pools(task, entry, arrays)
    return dataclasses.replace(
        task,
        stand_ins=tuple(_read_stand_ins(rows, arrays) for rows in entry["stand_ins"]),
        held_out=_read_optional_rows(entry["held_out"], arrays),
        signature=tuple(map(float, entry["signature"])),
        time=int(entry["time"]),
        fingerprint=str(entry["fingerprint"]),
        awaits_repair=bool(entry["awaits_repair"]),
        holds_features=bool(entry["holds_features"]),
        features=_read_optional_rows(entry["features"], arrays),
        has_data=bool(entry["has_data"]),
    )


def _read_answer(entry: Any) -> Answer:
    return Answer(
        head=entry["head"],
        position=entry["position"],
        kind=entry["kind"],
        weight=entry["weight"],
        width=entry["width"],
        trained=entry["trained"],
        classes=tuple(entry.get("classes", ())),
        rare=tuple(entry.get("rare", ())),
    )


def _read_optional_rows(entry: Any, arrays: _Reader) -> StandIns | None:
    return _read_stand_ins(entry, arrays) if entry else None


def _read_stand_ins(entry: Any, arrays: _Reader) -> StandIns:
    """The arrays are numbered: first one for each input, and then one for each output's scores."""
    leaves = tuple(Leaf(tuple(leaf["shape"]), leaf["dtype"]) for leaf in entry["leaves"])
    place = Place(entry["entry"], leaves, entry["structure"], entry["at_inputs"])
    keys = list(map(tuple, entry["scores"] or ()))
    stored = [arrays[f"{entry['arrays']}.{number}"] for number in range(len(leaves) + len(keys))]
    inputs = tuple(stored[: len(leaves)])
    if [array.shape[1:] for array in inputs] != place.shapes or len(set(map(len, stored))) != 1:
        raise ValueError("its inputs to rehearse do not fit together")
    scores = None
    if entry["scores"] is not None:
        scores = dict(zip(keys, stored[len(leaves) :], strict=True))
    return StandIns(entry["origin"], place, inputs, float(entry["share"]), scores)


def _read_factor(prefix: str, arrays: _Reader) -> Factor:
    vectors = arrays.get(f"{prefix}.vectors")  # A diagonal factor has none.
    return Factor(vectors, arrays[f"{prefix}.values"], arrays[f"{prefix}.rest"])


def _read_curvature(site: Any, arrays: _Reader) -> Curvature:
    prefix = site["arrays"]
    anchor = arrays[f"{prefix}.curvature.anchor"]
    inputs = _read_factor(f"{prefix}.inputs", arrays)
    outputs = _read_factor(f"{prefix}.outputs", arrays)
    curvature = Curvature(inputs, outputs, anchor, site["curvature"][0])
    fits = anchor.shape[1:] == (inputs.dim, outputs.dim)
    if not fits or not all(np.isfinite(array).all() for array in curvature.arrays):
        raise ValueError("a curvature does not fit its anchor")
    return curvature


def _read_subspace(site: Any, arrays: _Reader) -> Subspace:
    prefix = site["arrays"]
    if "variable" in site:
        basis = arrays.variable(site["variable"], site["shape"])
    else:
        basis = arrays[f"{prefix}.basis"]
    if basis.ndim not in (2, 3) or basis.dtype.kind != "f" or not Subspace(basis).is_orthonormal():
        raise ValueError("a basis is not orthonormal")
    if not site.get("soft"):
        return Subspace(basis)
    importance = arrays[f"{prefix}.importance"]
    fits = importance.shape == (len(basis), basis.shape[-1])
    if not fits or not ((importance >= 0) & (importance <= 1)).all():
        raise ValueError("its importances do not fit their basis")
    return Subspace(basis, importance)


def _read_history(site: Any, arrays: _Reader) -> History:
    prefix = site["arrays"]
    return History(
        moment=Moment(site["form"], arrays[f"{prefix}.moment"], np.array(site.get("lost", 0.0))),
        anchor=arrays[f"{prefix}.anchor"],
        cross=arrays[f"{prefix}.cross"],
        offset=site["offset"],
        response=site["response"],
        sketched=bool(site.get("sketched")),
    )


def _read_matrix(site: Any, arrays: _Reader) -> MatrixMemory:
    subspace = _read_subspace(site, arrays)
    history = _read_history(site, arrays) if "form" in site else None
    curvature = _read_curvature(site, arrays) if "curvature" in site else None
    return MatrixMemory(subspace, history, curvature, site.get("outputs"))


def damaged(source: str, error: BaseException) -> ValueError:
    return ValueError(
        f"{source} is damaged, or is not a gpm_tf memory ({error}). Restore it from a copy."
    )
