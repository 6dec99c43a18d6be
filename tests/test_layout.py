"""Imports run one way, and private names stay in their module."""

import ast
import graphlib
import re

import pytest

from tests.helpers import ROOT

# Each part of the library may import those before it.
LIBRARY = [
    "files", "messages", "backend", "subspace", "adapters", "privacy", "outputs", "anchored",
    "recording", "memory", "inspection", "projection_memory", "saved_model", "merging",
    "optimizer", "classes", "hooks", "__init__",
]  # fmt: skip
MAY_IMPORT = {part: set(LIBRARY[:place]) for place, part in enumerate(LIBRARY)} | {
    "subspace": set(),
    "classes": {"backend", "recording", "subspace"},
    "benchmarks": {"files"},
    "architectures": set(),
    "results": set(),
    "training": {"benchmarks"},
    # "api" is what `gpm_tf/__init__.py` exports: methods see no more of the library than users do.
    "methods": {"api", "backend", "training", "architectures", "benchmarks"},
    "runner": {"methods", "benchmarks", "architectures", "training", "results", "files"},
    "reports": {"results"},
}
# These wrap the private names of Keras and TensorFlow.
WRAPPERS = {
    "core/backend/internals.py",
    "core/backend/tensorflow.py",
    "architectures/statistics.py",
}
PARTS = [
    part
    for folder in ("gpm_tf", "gpm_tf/core")
    for part in (ROOT / folder).iterdir()
    if part.name != "core" and (part.suffix == ".py" or (part / "__init__.py").exists())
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
    names = [name.replace(".core", "").split(".") for name in imports(part)]
    ours = {
        name[1] if name[1:] and name[1] in MAY_IMPORT else "api"
        for name in names
        if name[0] == "gpm_tf"
    }
    assert ours - {part.stem} <= MAY_IMPORT[part.stem]
    assert not {"gin", "absl", "launch", "perf"} & {name[0] for name in names}
    if part.stem == "runner":
        assert {name[2] for name in names if name[:2] == ["gpm_tf", "methods"]} == {"base"}


def test_no_file_imports_itself_through_others():
    """Imports within functions, and those for type checking, count too."""
    paths = (path for folder in ("gpm_tf", "launch") for path in (ROOT / folder).rglob("*.py"))
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in paths
    }
    graph = {
        module: {name if name in files else name.rpartition(".")[0] for name in imports(path)}
        for module, path in files.items()
    }
    assert "gpm_tf.core.memory.live" in graph["gpm_tf.core.hooks"]
    graphlib.TopologicalSorter(graph).prepare()  # It raises a CycleError, which names the files.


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
