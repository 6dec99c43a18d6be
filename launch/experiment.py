"""Turns gin files and bindings into the parts of a run."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import importlib
import inspect
import json
import pathlib
import pkgutil
import re
import tokenize
from collections.abc import Sequence
from typing import Any

import gin
import keras

from gpm_tf import architectures, benchmarks, methods, training
from gpm_tf.runner.settings import settings_of
from launch import gin_files

_KINDS = {
    architectures: architectures.Architecture,
    benchmarks: benchmarks.Benchmark,
    methods: methods.Method,
    training: training.Schedule,
}

# Settings that release 0.1.0 lacked, with the values that the shipped configs give them. At those
# they do not count for a folder's name, so a command finds the run that it began in that release.
_LATER_SETTINGS: list[tuple[str, Any]] = [
    ("benchmark.bit_depth", 16),
    ("benchmark.class_incremental", False),
    ("benchmark.csv_options", None),
    ("benchmark.ignore_columns", []),
    ("benchmark.label_column", "label"),
    ("benchmark.min_category_rows", 5),
    ("benchmark.standardise", None),
    ("method.rehearse", False),
    ("benchmark.text_columns", []),
    ("method.frozen_norm_gain", 1),
    ("method.frozen_norm_gain", 4),
    ("trainer.table_steps", 1),
    ("trainer.table_steps", 100),
]


@dataclasses.dataclass
class Experiment:
    """What a gin file must choose. The first three are references, such as `@methods.GPM`.

    Attributes:
        seed: Decides the tasks, the weights and the order of examples.
        tasks: How many tasks to run; `None` for the benchmark's own number.
        data_dir: Where to look for data before it is downloaded.
        split: What to score: `test`, or `validation` while tuning.
        table_architecture: Takes the place of a network for images if the data is a table.
    """

    benchmark: Any = None
    architecture: Any = None
    method: Any = None
    seed: int | None = None
    tasks: int | None = None
    data_dir: str | None = None
    split: str = "test"
    table_architecture: Any = None


@dataclasses.dataclass(frozen=True)
class Parts:
    benchmark: benchmarks.Benchmark
    architecture: architectures.Architecture
    method: methods.Method
    trainer: training.Trainer
    split: str

    def default_folder(self) -> pathlib.Path:
        """Names a folder after the settings, so that only the same command resumes a run."""
        named = {
            k: v for k, v in settings_of(**vars(self)).items() if (k, v) not in _LATER_SETTINGS
        }
        settings = json.dumps([named, str(self.benchmark.data_dir)])
        digest = hashlib.sha256(settings.encode()).hexdigest()[:6]
        name = f"{self.benchmark.name}-{self.method.name}-seed{self.benchmark.seed}-{digest}"
        return pathlib.Path("runs", name)


@functools.cache
def _register() -> dict[type, str]:
    """Offers gin every benchmark, architecture, method, schedule and Keras optimizer, by name."""
    found: dict[type, str] = {Experiment: "launch", training.Trainer: "training"}
    for package, base in _KINDS.items():
        for info in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            for kind in vars(importlib.import_module(info.name)).values():
                if (
                    inspect.isclass(kind)
                    and issubclass(kind, base)
                    and not inspect.isabstract(kind)
                ):
                    found[kind] = package.__name__.removeprefix("gpm_tf.")
    for kind in vars(keras.optimizers).values():
        if inspect.isclass(kind) and issubclass(kind, keras.optimizers.Optimizer):
            found[kind] = "keras.optimizers"
    found = {kind: module for kind, module in found.items() if not kind.__name__.startswith("_")}
    for kind, module in found.items():
        gin.register(module=module)(kind)
    return {kind: f"{module}.{kind.__name__}" for kind, module in found.items()}


def configure(files: Sequence[str], bindings: Sequence[str], flags: dict[str, Any]) -> None:
    """Parses `files`, then `bindings`, then sets each parameter in `flags` that is not `None`."""
    names = {
        getattr(kind, "name", "") for kind in _register() if issubclass(kind, benchmarks.Benchmark)
    }
    gin.clear_config()
    try:
        for name in files:
            gin_files.parse(name, names)
        for binding in bindings:
            gin.parse_config(binding)
    except (SyntaxError, tokenize.TokenError) as error:
        where = getattr(error, "filename", None) or "--gin_param"
        line = (
            f", line {error.lineno}: {(error.text or '').strip()}"
            if isinstance(error, SyntaxError)
            else ""
        )
        raise ValueError(
            f"gin cannot read {where}{line}\nWrite a binding like Trainer.epochs=3, with text in "
            "quotes and a class as @methods.GPM."
        ) from error
    except (ValueError, KeyError, NameError, AttributeError, ImportError) as error:
        raise ValueError(_with_hint(str(error))) from error
    for parameter, value in flags.items():
        if value is not None:
            gin.bind_parameter(parameter, value)


def _with_hint(message: str) -> str:
    if match := re.search(r"Configurable '(.+?)' doesn't have a parameter", message):
        kind = gin.get_configurable(match[1])
        names = list(inspect.signature(kind.__init__ if inspect.isclass(kind) else kind).parameters)
        names = [name for name in names if name not in ("self", "args", "kwargs")]
        return f"{message}\nIts parameters are: {', '.join(names)}."
    return message


def build() -> Parts:
    """Builds the configured parts. It reads data only to choose between two architectures."""
    try:
        experiment = gin.get_configurable(Experiment)()
        given = {name: getattr(experiment, name) for name in ("data_dir", "seed", "tasks")}
        arguments = {name: value for name, value in given.items() if value is not None}
        benchmark = _part(experiment, "benchmark", benchmarks.Benchmark, arguments)
        return Parts(
            benchmark,
            _architecture(experiment, benchmark),
            _part(experiment, "method", methods.Method, {}),
            gin.get_configurable(training.Trainer)(),
            experiment.split,
        )
    except (TypeError, ValueError) as error:  # gin appends its call stack to the message.
        raise ValueError(str(error).split("\n  In call to configurable")[0]) from error


def _architecture(
    experiment: Experiment, benchmark: benchmarks.Benchmark
) -> architectures.Architecture:
    chosen = _part(experiment, "architecture", architectures.Architecture, {})
    in_doubt = experiment.table_architecture and getattr(chosen, "smallest_image", None)
    if in_doubt and benchmark.data_dir and len(benchmark.specs()[0].input_shape) == 1:
        return _part(experiment, "table_architecture", architectures.Architecture, {})
    return chosen


def _part(experiment: Experiment, name: str, kind: type, arguments: dict[str, Any]) -> Any:
    value = getattr(experiment, name)
    if value is None:
        raise ValueError(
            f"No {name} is chosen. Pass a benchmark's file first, such as "
            f"--gin_file=gin_configs/quickstart.gin, or bind Experiment.{name}."
        )
    if callable(value):
        value = value(**{**_inherited(name), **arguments})
    elif arguments:
        raise ValueError(f"Bind Experiment.{name} without parentheses, so that flags can reach it.")
    if not isinstance(value, kind):
        raise ValueError(f"Experiment.{name} must refer to a {kind.__name__}. Received: {value!r}")
    return value


def _inherited(part: str) -> dict[str, Any]:
    """Returns the bindings of a part's parent classes that it takes and has none of its own for."""
    chosen = getattr(gin.query_parameter(f"Experiment.{part}"), "configurable", None)
    if chosen is None or not inspect.isclass(chosen.wrapped):
        return {}
    found: dict[str, Any] = {}
    for parent in reversed(chosen.wrapped.__mro__[1:]):
        if parent in _register():
            found.update(gin.get_bindings(_register()[parent]))
    parameters = inspect.signature(chosen.wrapped.__init__).parameters
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    own = gin.get_bindings(chosen.selector)
    return {k: v for k, v in found.items() if k not in own and (takes_any or k in parameters)}
