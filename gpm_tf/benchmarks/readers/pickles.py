"""Reads pickled arrays and plain containers, and nothing else: a data file never runs code."""

from __future__ import annotations

import collections
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from gpm_tf.benchmarks.base import DataError


class _Dtype:
    """Stands in for a dtype. NumPy's own trusts its pickled state, which can forge pointers."""

    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "buifSU":
            raise pickle.UnpicklingError(f"it holds an array of dtype {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Stands in for an array until the whole file is read."""

    def __init__(self, *_: object) -> None:
        self.value = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, column_major, data = state[-4:]
        self.value = _values(data, dtype).reshape(shape, order="F" if column_major else "C")


def _values(data: Any, dtype: _Dtype) -> np.ndarray:
    # Python 2 wrote bytes as `str`.
    return np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, dtype.dtype)


def _from_buffer(data: Any, dtype: _Dtype, shape: Any, order: Any, axes: Any = None) -> _Array:
    array = _Array()
    if axes is None:
        array.value = _values(data, dtype).reshape(shape, order=order)
    else:
        array.value = _values(data, dtype).reshape(shape).transpose(axes)
    return array


_STAND_INS: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): _Array,
    ("numpy", "dtype"): _Dtype,
    ("numpy._core.multiarray", "_reconstruct"): _Array,
    ("numpy._core.multiarray", "scalar"): lambda dtype, data: _values(data, dtype).item(),
    ("numpy._core.numeric", "_frombuffer"): _from_buffer,
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("collections", "defaultdict"): lambda *_: {},
    ("builtins", "list"): list,
    ("builtins", "range"): range,
    ("builtins", "bytes"): lambda: b"",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        current = module.replace("numpy.core.", "numpy._core.").replace("__builtin__", "builtins")
        if (current, name) not in _STAND_INS:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        # A new function each time, so that the file cannot set attributes on the stand-ins.
        return lambda *arguments: _STAND_INS[current, name](*arguments)


def _resolve(value: Any) -> Any:
    if isinstance(value, _Array):
        return value.value
    if isinstance(value, dict):
        return {
            key.decode("latin1") if isinstance(key, bytes) else key: _resolve(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_resolve(item) for item in value]
    return value


def read_pickle(path: Path, *keys: str) -> list[Any]:
    """Returns the values of `keys` in a pickled dict."""
    try:
        with path.open("rb") as file:
            content = _resolve(_Unpickler(file, encoding="latin1").load())
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise DataError(
            f"Cannot read {path}: {str(error) or type(error).__name__}. Only complete pickles of "
            "arrays, numbers, strings, lists and dicts are read. Download it again, or use "
            "another form of the data set."
        ) from error
    if not isinstance(content, dict) or not all(key in content for key in keys):
        held = list(content)[:8] if isinstance(content, dict) else f"a {type(content).__name__}"
        raise DataError(
            f"{path} should hold a dict with {' and '.join(keys)}, but holds {held}. Check that it "
            "is the right file."
        )
    return [content[key] for key in keys]
