import concurrent.futures
import threading
import time

import numpy as np
import pytest

from gpm_tf.benchmarks import DataError
from gpm_tf.benchmarks.readers import cache as caching
from tests.benchmarks import child

X = np.arange(12, dtype=np.uint8).reshape(4, 3)


class Conversion:
    def __init__(self, midway=lambda: None):
        self.calls, self.midway = 0, midway

    def __call__(self, writer):
        self.calls += 1
        writer.add("train", X[:2], [0, 1])
        self.midway()
        writer.add("train", X[2:], [1, 0])
        return ["a", "b"]


def read(convert, stamp="first"):
    dataset = caching.cached("name", "source", stamp, convert)
    np.testing.assert_array_equal(dataset.splits["train"].x, X)
    assert dataset.splits["train"].y.tolist() == [0, 1, 1, 0]
    return dataset


def test_converts_once_per_state_and_format(cache, monkeypatch):
    convert = Conversion()
    read(convert)
    assert isinstance(read(convert).splits["train"].x.base, np.memmap)
    assert convert.calls == 1
    read(convert, "second")
    assert (convert.calls, len(list(cache.rglob("train.x")))) == (2, 1)
    monkeypatch.setattr(caching, "FORMAT", caching.FORMAT + 1)
    read(convert, "second")
    assert convert.calls == 3


@pytest.mark.parametrize("name", ["train.x", "train.y", "meta.json"])
def test_a_damaged_entry_is_rebuilt(cache, name):
    read(Conversion())
    (path,) = cache.rglob(name)
    path.write_bytes(path.read_bytes()[:5])
    read(Conversion())


def test_an_interrupted_conversion_leaves_nothing(cache):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        read(Conversion(interrupt))
    assert not list(cache.rglob("train.x"))
    read(Conversion())


def test_a_killed_conversion_does_not_block_the_next(cache):
    program = """
import os, numpy
from gpm_tf.benchmarks.readers.cache import cached
cached("name", "source", "first", lambda w: (w.add("train", numpy.ones((1, 3)), [0]), os._exit(9)))
"""
    assert child.run(program).returncode == 9
    assert list(cache.rglob("partial"))
    read(Conversion())
    assert not list(cache.rglob("partial"))


def test_a_second_reader_waits_for_the_first():
    started = threading.Event()
    convert = Conversion(lambda: (started.set(), time.sleep(0.2)))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        first = pool.submit(read, convert)
        started.wait(10)
        read(convert)
        first.result()
    assert convert.calls == 1


def test_an_unwritable_cache_names_the_variable(cache):
    cache.touch()
    with pytest.raises(DataError, match="GPM_TF_CACHE"):
        read(Conversion())
