"""Finds and reads gin files, however an editor saved them.

gin itself reads in the locale's encoding, rejects a byte-order mark, looks for an `include` in
the working directory first, and recurses for ever on a cycle. So includes are followed here.

So is one addition: a binding in a benchmark's scope, such as `pmnist/Trainer.epochs = 1`, becomes
a plain binding if that benchmark is the chosen one, and is dropped if not.
"""

from __future__ import annotations

import codecs
import difflib
import importlib.util  # noqa: F401 - gin's dynamic imports use it without importing it.
import io
import pathlib
import re
from collections.abc import Collection

import gin

MAX_BYTES = 2**20
_HERE = pathlib.Path(__file__).parent
# In a wheel the configs are inside this package; in a checkout, beside it.
SHIPPED = (
    _HERE / "gin_configs" if (_HERE / "gin_configs").is_dir() else _HERE.parent / "gin_configs"
)
_INCLUDE = re.compile(r"""\s*include\s+(["'])(.+?)\1\s*(#.*)?""")
_SCOPED = re.compile(r"(\w+)/(?=[\w.]+\s*=)")


def find(name: str, beside: pathlib.Path | None = None) -> pathlib.Path:
    """Looks beside the including file, or else in the working directory, then among ours."""
    path = pathlib.Path(name).expanduser()
    own = pathlib.Path(name.replace("\\", "/").removeprefix("./").removeprefix("gin_configs/"))
    places = [path, SHIPPED / own] if beside is None else [beside / path, SHIPPED / own, path]
    if beside is not None and not beside.is_relative_to(SHIPPED.resolve()):
        places = [beside / path, path, SHIPPED / own]
    for place in places:
        if place.is_file():
            return place.resolve()
    shipped = sorted(
        f"gin_configs/{p.relative_to(SHIPPED).as_posix()}" for p in SHIPPED.rglob("*.gin")
    )
    close = difflib.get_close_matches(f"gin_configs/{own.as_posix()}", shipped, 1, 0.85)
    hint = (
        f"Did you mean {close[0]}?" if close else f"These ship with gpm_tf: {', '.join(shipped)}."
    )
    raise ValueError(f"There is no gin file '{name}'. {hint}")


def read(path: pathlib.Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(
            f"'{path}' is above the limit of 1 MiB for a gin file. Is it the right file?"
        )
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def parse(name: str, benchmarks: Collection[str], within: tuple[pathlib.Path, ...] = ()) -> None:
    """Parses a file, and the files that it includes. `benchmarks` has the names of all."""
    path = find(name, within[-1].parent if within else None)
    if path in within:
        chain = " includes ".join(file.name for file in (*within, path))
        raise ValueError(f"gin files include each other in a circle: {chain}. Remove one include.")
    lines = re.split(r"\r\n?|\n", read(path).replace("\N{NO-BREAK SPACE}", " "))
    start = 0
    for number, line in enumerate(lines):
        if include := _INCLUDE.fullmatch(line):
            _parse_part(path, lines, start, number)
            parse(include[2], benchmarks, (*within, path))
            start = number + 1
        elif (scoped := _SCOPED.match(line)) and scoped[1] in benchmarks:
            _parse_part(path, lines, start, number)
            if scoped[1] == _chosen_benchmark(path):
                lines[number], start = line[scoped.end() :], number
            else:
                start = _end_of_binding(lines, number)
    _parse_part(path, lines, start, len(lines))


def _chosen_benchmark(path: pathlib.Path) -> str | None:
    try:
        reference = gin.query_parameter("Experiment.benchmark")
    except ValueError:
        raise ValueError(
            f"'{path.name}' has settings for each benchmark, so it must come after a benchmark's "
            "file, such as --gin_file=gin_configs/pmnist.gin."
        ) from None
    kind = getattr(getattr(reference, "configurable", None), "wrapped", None)
    return getattr(kind, "name", None)


def _end_of_binding(lines: list[str], start: int) -> int:
    depth = 0
    for number in range(start, len(lines)):
        code = re.sub(r"""(["']).*?\1|#.*""", "", lines[number])
        depth += len(re.findall(r"[\[({]", code)) - len(re.findall(r"[\])}]", code))
        if depth <= 0:
            return number + 1
    return len(lines)


def _parse_part(path: pathlib.Path, lines: list[str], start: int, stop: int) -> None:
    """Earlier lines are blanked, but for imports, so that errors give true line numbers."""
    head = [line if line.startswith(("import ", "from ")) else "" for line in lines[:start]]
    text = io.StringIO("\n".join([*head, *lines[start:stop], ""]))
    text.name = str(path)
    gin.parse_config(text)
