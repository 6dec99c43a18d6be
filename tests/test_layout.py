"""Imports run one way, and private names stay in their module."""

import ast
import re

import pytest

from tests.helpers import ROOT

MAY_IMPORT = {
    "files": set(),
    "messages": set(),
    "presets": set(),
    "backend": set(),
    "subspace": {"backend"},
    "adapters": {"backend"},
    "benchmarks": {"files"},
    "architectures": set(),
    "results": set(),
    "privacy": {"backend", "subspace"},
    "rehearsal": {"backend", "adapters", "privacy"},
    "recording": {"privacy", "rehearsal", "backend", "subspace", "adapters", "messages"},
    "memory": {
        "rehearsal",
        "backend",
        "subspace",
        "adapters",
        "recording",
        "messages",
        "files",
        "presets",
        "privacy",
    },
    "inspection": {"backend", "subspace", "adapters", "memory", "messages"},
    "projection_memory": {"backend", "subspace", "recording", "memory", "inspection", "messages"},
    "saved_model": {"backend", "memory", "projection_memory", "files"},
    "optimizer": {
        "rehearsal",
        "backend",
        "subspace",
        "adapters",
        "recording",
        "memory",
        "projection_memory",
        "messages",
    },
    "classes": {"backend", "recording", "presets"},
    "__init__": {
        "adapters",
        "subspace",
        "memory",
        "projection_memory",
        "saved_model",
        "optimizer",
        "classes",
        "messages",
    },
    "training": {"benchmarks"},
    # "api" is what `gpm_tf/__init__.py` exports: methods see no more of the library than users do.
    "methods": {"api", "backend", "training", "architectures", "benchmarks"},
    "runner": {"methods", "benchmarks", "architectures", "training", "results", "files"},
    "reports": {"results"},
}
# These wrap the private names of Keras and TensorFlow.
WRAPPERS = {"backend/internals.py", "backend/tensorflow.py", "architectures/statistics.py"}
PARTS = [
    p for p in (ROOT / "gpm_tf").iterdir() if p.suffix == ".py" or (p / "__init__.py").exists()
]


def imports(part):
    for path in [part] if part.is_file() else part.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", PARTS, ids=lambda part: part.stem)
def test_a_part_imports_only_what_lies_below_it(part):
    names = [name.split(".") for name in imports(part)]
    ours = {
        name[1] if name[1:] and name[1] in MAY_IMPORT else "api"
        for name in names
        if name[0] == "gpm_tf"
    }
    assert ours - {part.stem} <= MAY_IMPORT[part.stem]
    assert not {"gin", "absl", "launch", "perf"} & {name[0] for name in names}
    if part.stem == "runner":
        assert {name[2] for name in names if name[:2] == ["gpm_tf", "methods"]} == {"base"}


def foreign_private_names(source):
    """Returns the `_names` that the source imports, or reads without defining them."""
    nodes, defined, used = list(ast.walk(ast.parse(source))), set(), set()
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            defined.add(node.name)
        elif isinstance(node, ast.Attribute):
            own = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
            (defined if own else used).add(node.attr)
    imported = {a.name for node in nodes if isinstance(node, ast.ImportFrom) for a in node.names}
    return {name for name in imported | (used - defined) if re.fullmatch(r"_[^_].*", name)}


def test_no_module_reads_the_private_names_of_another():
    assert foreign_private_names("from a import _b\nmemory._state") == {"_b", "_state"}
    found = {
        path.relative_to(ROOT / folder).as_posix(): foreign_private_names(path.read_text("utf-8"))
        for folder in ("gpm_tf", "launch", "examples", "perf")
        for path in (ROOT / folder).rglob("*.py")
    }
    assert {name for name, private in found.items() if private} == WRAPPERS
