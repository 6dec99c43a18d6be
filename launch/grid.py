"""Lists the runs of a sweep, and checks each before any starts."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import json
import pathlib
import re
from collections.abc import Sequence
from typing import Any

from gpm_tf.results import Results
from gpm_tf.runner import folder
from gpm_tf.runner.settings import settings_of
from launch import experiment


@dataclasses.dataclass(frozen=True)
class Job:
    """One run: its folder, the launcher's flags that are its own, and whether it is done."""

    path: pathlib.Path
    flags: list[str]
    finished: bool


def choices(vary: str) -> list[str]:
    """Turns `NAME=[a, b]` into the bindings `NAME=a` and `NAME=b`."""
    match = re.fullmatch(r"\s*([\w./]+)\s*=\s*\[(.*)\]\s*", vary, re.S)
    values, depth = [""], 0
    for token in re.findall(r"""".*?"|'.*?'|.""", match[2] if match else "", re.S):
        depth += (token in "[({") - (token in "])}")
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    values = [value.strip() for value in values if value.strip()]
    if match is None or not values:
        raise ValueError(
            f'--vary takes a name and a list, such as "GPM.threshold=[0.9, 0.97]". Received: {vary}'
        )
    return [f"{match[1]}={value}" for value in values]


def jobs(
    root: pathlib.Path,
    files: Sequence[str],
    bindings: Sequence[str],
    flags: dict[str, Any],
    methods: Sequence[str],
    seeds: Sequence[int],
    vary: Sequence[str],
) -> list[Job]:
    """Returns a job for each method, setting and seed, but for those that repeat another."""
    found: dict[str, Job] = {}
    settings = itertools.product(*map(choices, vary))
    for setting, method, seed in itertools.product(settings, methods or [""], seeds):
        own_files, own_bindings = [*files, *_method_file(method)], [*bindings, *setting]
        experiment.configure(own_files, own_bindings, {**flags, "Experiment.seed": seed})
        parts = experiment.build()
        described, specs = settings_of(**vars(parts)), parts.benchmark.specs()
        if seed == seeds[0]:
            parts.method.build(parts.architecture, specs, seed)
        name = pathlib.Path(method).stem if method else parts.method.name
        path = root / parts.benchmark.name / name / _slug(setting) / f"seed{seed}"
        own = [f"--gin_file={file}" for file in own_files]
        own += [f"--gin_param={binding}" for binding in own_bindings]
        own += [f"--seed={seed}", f"--output_dir={path}"]
        job = Job(path, own, _finished(path, described, len(specs)))
        found.setdefault(json.dumps(described), job)
    if len({job.path for job in found.values()}) < len(found):
        raise ValueError("Two files in --methods have the same name. Rename one.")
    return list(found.values())


def _method_file(method: str) -> list[str]:
    if not method:
        return []
    return [method if method.endswith(".gin") else f"gin_configs/methods/{method}.gin"]


def _slug(setting: Sequence[str]) -> str:
    text = ",".join(setting)
    safe = re.sub(r"[^\w.=,+-]", "_", text, flags=re.A)[:80]
    return safe if safe == text else f"{safe}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"


def _finished(path: pathlib.Path, settings: dict[str, Any], tasks: int) -> bool:
    try:
        results = Results.load(path / "results.json")
    except (FileNotFoundError, ValueError):  # The run's checkpoints bring back a damaged file.
        return False
    folder.check_settings(path, results.settings, settings)
    return results.complete and len(results.accuracy_matrix) == tasks
