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
from gpm_tf.core.memory import migration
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
# answers: see `migration`. It added the energy that a history's moment has lost, a pool's missing
# values, stand-ins in floats of one byte, and the `unconcealed` flag, which is set for every older
# memory.
# Version 7 has each task's stand-ins and their scores, in place of pools of Gaussians. It added the
# task's time, fingerprint, signature and rows of features, and the list of the arrays' names. It
# conceals rare tokens, so `unconcealed` is also set for an older memory of an embedding.
FORMAT_VERSION = 7


class _Writer:
    """Collects arrays by name. One that it has already becomes an alias."""

    def __init__(self) -> None:
        self.arrays: dict[str, Any] = {}
        self.aliases: dict[str, str] = {}
        self._names: dict[int, str] = {}

    def put(self, prefix: str, **arrays: np.ndarray | None) -> None:
        for field, array in arrays.items():
            if array is not None:
                name = f"{prefix}.{field}"
                first = self._names.setdefault(id(array), name)
                if first == name:
                    self.arrays[name] = array.view(np.uint8) if array.dtype == FLOAT8 else array
                else:
                    self.aliases[name] = first


def _site(matrix: MatrixMemory, prefix: str, variable: str | None, out: _Writer) -> dict[str, Any]:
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


def _rows_entry(rows: StandIns, prefix: str, out: _Writer) -> dict[str, Any]:
    out.put(prefix, **{str(number): array for number, array in enumerate(rows.stored)})
    entry = {"arrays": prefix, "origin": rows.origin, "share": rows.share}
    keys = None if rows.scores is None else list(rows.scores)
    return entry | dataclasses.asdict(rows.place) | {"scores": keys}


def _task_entry(task: Task, prefix: str, out: _Writer) -> dict[str, Any]:
    sets = [_rows_entry(rows, f"{prefix}.{n}", out) for n, rows in enumerate(task.stand_ins)]
    held_out = task.held_out and _rows_entry(task.held_out, f"{prefix}.held_out", out)
    answers = list(map(vars, task.answers))
    features = task.features and _rows_entry(task.features, f"{prefix}.features", out)
    rows = {"stand_ins": sets, "held_out": held_out, "features": features}
    return vars(task) | rows | {"answers": answers}


def encode(snapshot: Snapshot, external: dict[str, str] | None = None) -> bytes:
    """Serialises a snapshot. `external` maps a site to the checkpoint key that has its basis."""
    out, layers, external = _Writer(), [], external or {}
    pairs = zip(snapshot.identities, snapshot.memories, strict=True)
    for index, (identity, memory) in enumerate(pairs):
        sites = {
            name: _site(matrix, f"{index}.{number}", external.get(f"{memory.name}/{name}"), out)
            for number, (name, matrix) in enumerate(memory.matrices.items())
        }
        entry = {"name": memory.name, "frozen": memory.frozen, "free": memory.free, "sites": sites}
        layers.append(entry | {"identity": dataclasses.asdict(identity)})
    manifest = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "settings": snapshot.settings,
        "anchoring": dataclasses.asdict(snapshot.anchoring),
        "tasks": [_task_entry(task, f"task.{n}", out) for n, task in enumerate(snapshot.tasks)],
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
                return _snapshot(manifest, arrays, variables)
    except _DAMAGE as error:
        raise damaged(source, error) from error
    raise ValueError(
        f"{source} has format version {version}, newer than the version {FORMAT_VERSION} that "
        "this release reads. Upgrade gpm_tf."
    )


# `zipfile` raises a RuntimeError for an entry whose flags say that it is encrypted.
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


def _check_entries(archive: zipfile.ZipFile) -> None:
    """A zip has each name twice and no checksum of it. Opening an entry compares the two."""
    for entry in archive.infolist():
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it is compressed")
        archive.open(entry).close()


class _Reader:
    """Reads each array once, so that matrices that shared it share it again."""

    def __init__(self, arrays: Any, aliases: dict[str, str], variables: Any) -> None:
        self._arrays, self._aliases, self._variables = arrays, aliases, variables
        self._read: dict[str, np.ndarray] = {}

    def get(self, name: str) -> np.ndarray | None:
        return self[name] if name in self._aliases or name in self._arrays else None

    def __getitem__(self, name: str) -> np.ndarray:
        name = self._aliases.get(name, name)
        if name not in self._read:
            array = self._arrays[name]  # NumPy's files have no type for floats of one byte.
            self._read[name] = array.view(FLOAT8) if array.dtype == np.uint8 else array
        return self._read[name]

    def variable(self, key: str, shape: list[int]) -> np.ndarray:
        if self._variables is None:
            raise ValueError("its bases are in a SavedModel; pass the SavedModel's folder")
        if key not in self._read:
            self._read[key] = self._variables(key).reshape(shape)
        return self._read[key]


def _snapshot(manifest: Any, stored: Any, variables: Any) -> Snapshot:
    arrays = _Reader(stored, dict(manifest.get("aliases", {})), variables)
    identities, memories = [], []
    for layer in manifest["layers"]:
        # Versions 1 and 2 had bases for LoRA's factors. It is their product that is protected.
        sites = {n: site for n, site in layer["sites"].items() if n not in ("lora_a", "lora_b")}
        matrices = {name: _matrix(site, arrays) for name, site in sites.items()}
        identities.append(Identity(**{k: v for k, v in layer["identity"].items() if k != "sample"}))
        weights = dict(layer["frozen"]), dict(layer["free"])
        memories.append(LayerMemory(layer["name"], matrices, *weights))
    version = manifest["format_version"]
    if version < 6:
        anchoring, tasks, memories = migration.with_records(manifest, arrays, memories)
    else:
        anchoring = AnchoredRule(**manifest["anchoring"])
        tasks = tuple(_task(entry, arrays, version) for entry in manifest["tasks"])
    unconcealed = bool(manifest.get("unconcealed", tasks))
    if version < 7:
        tasks = migration.with_times(tasks)
        unconcealed |= any("embeddings" in memory.matrices for memory in memories)
    flags = bool(manifest.get("unrecorded")), unconcealed
    layers = int(manifest["layer_count"]), identities, memories
    lora = dict(manifest.get("lora", {}))
    return Snapshot(dict(manifest["settings"]), anchoring, tasks, *layers, *flags, lora)


def _task(entry: Any, arrays: _Reader, version: int) -> Task:
    if not 0 < entry["pull_share"] <= 1:
        raise ValueError("a task's share of the pull is not in (0, 1]")
    task = Task(
        name=str(entry["name"]),
        anchored=tuple(entry["anchored"]),
        continues=bool(entry["continues"]),
        answers=tuple(map(_answer, entry["answers"])),
        pull_share=entry["pull_share"],
        traces=dict(entry["traces"]),
        mismatch=float(entry["mismatch"]),
        checksum=int(entry["checksum"]),
        vocabularies=tuple((int(size), int(checksum)) for size, checksum in entry["vocabularies"]),
    )
    if version < 7:
        return migration.with_stand_ins(task, entry, arrays)
    return dataclasses.replace(
        task,
        stand_ins=tuple(_stand_ins(rows, arrays) for rows in entry["stand_ins"]),
        held_out=entry["held_out"] and _stand_ins(entry["held_out"], arrays),
        signature=tuple(map(float, entry["signature"])),
        time=int(entry["time"]),
        fingerprint=str(entry["fingerprint"]),
        awaits_repair=bool(entry["awaits_repair"]),
        holds_features=bool(entry["holds_features"]),
        features=entry["features"] and _stand_ins(entry["features"], arrays),
        has_data=bool(entry["has_data"]),
    )


def _answer(entry: Any) -> Answer:
    fields = (entry[name] for name in ("head", "position", "kind", "weight", "width", "trained"))
    classes = tuple(entry.get("classes", ()))
    return dataclasses.replace(Answer(*fields), classes=classes, rare=tuple(entry.get("rare", ())))


def _stand_ins(entry: Any, arrays: _Reader) -> StandIns:
    leaves = tuple(Leaf(tuple(leaf["shape"]), leaf["dtype"]) for leaf in entry["leaves"])
    place = Place(entry["entry"], leaves, entry["structure"], entry["at_inputs"])
    keys = list(map(tuple, entry["scores"] or ()))
    stored = [arrays[f"{entry['arrays']}.{number}"] for number in range(len(leaves) + len(keys))]
    inputs = tuple(stored[: len(leaves)])
    if [array.shape[1:] for array in inputs] != place.shapes or len(set(map(len, stored))) != 1:
        raise ValueError("its inputs to rehearse do not fit together")
    scores = (
        None if entry["scores"] is None else dict(zip(keys, stored[len(leaves) :], strict=True))
    )
    return StandIns(entry["origin"], place, inputs, float(entry["share"]), scores)


def _curvature(site: Any, arrays: _Reader) -> Curvature:
    prefix = site["arrays"]
    anchor, sides = arrays[f"{prefix}.curvature.anchor"], []
    for name in f"{prefix}.inputs", f"{prefix}.outputs":
        vectors = arrays.get(f"{name}.vectors")
        sides.append(Factor(vectors, arrays[f"{name}.values"], arrays[f"{name}.rest"]))
    curvature = Curvature(sides[0], sides[1], anchor, site["curvature"][0])
    fits = anchor.shape[1:] == (sides[0].dim, sides[1].dim)
    if not fits or not all(np.isfinite(array).all() for array in curvature.arrays):
        raise ValueError("a curvature does not fit its anchor")
    return curvature


def _matrix(site: Any, arrays: _Reader) -> MatrixMemory:
    prefix = site["arrays"]
    if "variable" in site:
        basis = arrays.variable(site["variable"], site["shape"])
    else:
        basis = arrays[f"{prefix}.basis"]
    importance = arrays[f"{prefix}.importance"] if site.get("soft") else None
    subspace = Subspace(basis, importance)
    if basis.ndim not in (2, 3) or basis.dtype.kind != "f" or not subspace.is_orthonormal():
        raise ValueError("a basis is not orthonormal")
    if importance is not None and not (
        importance.shape == (len(basis), basis.shape[-1])
        and ((importance >= 0) & (importance <= 1)).all()
    ):
        raise ValueError("its importances do not fit their basis")
    history = None
    if "form" in site:
        moment = Moment(site["form"], arrays[f"{prefix}.moment"], np.array(site.get("lost", 0.0)))
        sums = (
            arrays[f"{prefix}.anchor"],
            arrays[f"{prefix}.cross"],
            site["offset"],
            site["response"],
        )
        history = History(moment, *sums, bool(site.get("sketched")))
    curvature = _curvature(site, arrays) if "curvature" in site else None
    return MatrixMemory(subspace, history, curvature, site.get("outputs"))


def damaged(source: str, error: BaseException) -> ValueError:
    return ValueError(
        f"{source} is damaged, or is not a gpm_tf memory ({error}). Restore it from a copy."
    )
