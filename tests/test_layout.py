"""Imports run one way."""

import ast

import pytest

from tests.helpers import ROOT

LIBRARY = {"subspace", "adapters", "memory", "optimizer", "api"}
MAY_IMPORT = {
    "subspace": set(),
    "adapters": set(),
    "benchmarks": set(),
    "architectures": set(),
    "results": set(),
    "memory": {"subspace", "adapters"},
    "optimizer": {"memory"},
    "__init__": {"adapters", "memory", "optimizer"},
    "training": {"benchmarks"},
    "methods": LIBRARY | {"training", "architectures", "benchmarks"},
    "runner": {"methods", "benchmarks", "architectures", "training", "results"},
    "reports": {"results"},
}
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
