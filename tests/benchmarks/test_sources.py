"""Where a public data set is looked for, and what is said when it is not there."""

import dataclasses
import functools
import http.server
import pathlib
import shutil
import socket
import sys
import threading
import time

import numpy as np
import pytest

from gpm_tf.benchmarks import DataError, PermutedMNIST, SplitCIFAR100
from gpm_tf.benchmarks.readers import catalog, download, public, tfds
from gpm_tf.benchmarks.sample.make_sample import read_idx
from tests.benchmarks import fakes

FASHION = pathlib.Path("/usr/share/datasets/fashion-mnist")
needs_fashion = pytest.mark.skipif(
    not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist"
)
X, Y = fakes.images("any", 10, 1, 28, 1)


def save(path, x=X, y=Y):
    np.savez(path, x_train=x, y_train=y, x_test=x, y_test=y)


def test_the_npz_comes_before_the_folder(data):
    for split in ("Train", "TEST"):
        fakes.save_classes(data / "MNIST" / split, 255 - X, Y, range(10))
    for data_dir in (data, data / "MNIST"):
        np.testing.assert_array_equal(
            public.read(catalog.MNIST, data_dir).splits["test"].x, 255 - X
        )
    save(data / "mnist.npz")
    np.testing.assert_array_equal(public.read(catalog.MNIST, data).splits["test"].x, X)


@pytest.mark.parametrize("names", [["Aquarium fish", "worm"], ["1", "099"]])
def test_cifar_folders_get_the_official_labels(data, names):
    for split in ("train", "test"):
        fakes.save_classes(data / "CIFAR-100" / split, *fakes.images("c", 2, 1, 32, 3), names)
    assert public.read(catalog.CIFAR100, data).splits["train"].y.tolist() == [1, 99]
    with pytest.raises(DataError, match="no train examples of the classes apple, baby"):
        SplitCIFAR100(data).prepare()


@pytest.mark.parametrize(
    "x",
    [X / 255, X.astype(float), X.astype(">i4"), X.reshape(10, 784), X.transpose(0, 3, 1, 2)],
    ids=["0 to 1", "0 to 255", "big-endian", "flat", "channels first"],
)
@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray])
def test_pixels_may_be_stored_in_any_usual_way(data, x, layout):
    save(data / "mnist.npz", layout(x))
    np.testing.assert_array_equal(public.read(catalog.MNIST, data).splits["train"].x, X)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X / 128 - 1, Y, "without normalisation"),
        (X * np.nan, Y, "pixels run from nan"),
        (X[:, :20], Y, r"have shape \(28, 28, 1\)"),
        (X, Y + 1, "integers 0 to 9"),
        (X, Y[:5], "10 inputs but 5 labels"),
    ],
)
def test_a_wrong_npz_is_refused(data, x, y, message):
    save(data / "mnist.npz", x, y)
    with pytest.raises(DataError, match=message):
        PermutedMNIST(data).prepare()


def test_a_damaged_svhn_file_is_named(data):
    path = fakes.write_svhn(data) / "test_32x32.mat"
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(DataError, match=r"test_32x32\.mat.*Download it again"):
        public.read(catalog.SVHN, data)


def test_missing_data_lists_the_layouts(data):
    with pytest.raises(DataError, match="does not exist"):
        SplitCIFAR100(data / "typo").prepare()
    (data / "cifar-100-binary.tar.gz").write_bytes(b"cut short")
    with pytest.raises(DataError) as caught:
        SplitCIFAR100(data).prepare()
    for part in ("cifar100.npz", "cifar100/train/CLASS", "cs.toronto.edu", "tar.gz is damaged"):
        assert part in str(caught.value)


@pytest.fixture
def local_mnist(monkeypatch):
    """Allows downloads, of an MNIST whose address is a port of the test's own."""
    monkeypatch.delenv("GPM_TF_OFFLINE")
    monkeypatch.setenv("no_proxy", "*")
    return lambda port: dataclasses.replace(catalog.MNIST, url=f"http://127.0.0.1:{port}/")


def test_a_silent_server_fails_fast(local_mnist, monkeypatch):
    monkeypatch.setattr(download, "PROBE_SECONDS", 0.2)
    monkeypatch.setattr(tfds, "_batches", None)
    with socket.create_server(("127.0.0.1", 0)) as server:
        start = time.monotonic()
        with pytest.raises(DataError, match=r"(?s)mnist\.npz.*did not answer"):
            tfds.read(local_mnist(server.getsockname()[1]), None)
    assert time.monotonic() - start < 4


def test_tfds_is_asked_only_if_the_server_has_the_files(local_mnist, monkeypatch, data):
    monkeypatch.setattr(tfds, "_batches", lambda *_: [("train", X, Y)])
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=data)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        source = local_mnist(server.server_port)
        try:
            with pytest.raises(DataError, match="404"):
                tfds.read(source, None)
            (data / "train-images-idx3-ubyte.gz").touch()
            assert len(tfds.read(source, None).splits["train"].y) == 10
        finally:
            server.shutdown()


def test_offline_holds_where_tfds_has_only_an_older_version(tmp_path, monkeypatch):
    monkeypatch.setattr(tfds, "_batches", lambda *_: pytest.fail("TFDS would download"))
    older = tmp_path / "tensorflow_datasets" / "mnist" / "1.0.0"
    older.mkdir(parents=True)
    (older / "dataset_info.json").write_text("{}")
    with pytest.raises(DataError, match="GPM_TF_OFFLINE is set"):
        PermutedMNIST().prepare()


@needs_fashion
def test_fashion_files_do_not_pass_for_mnist():
    with pytest.raises(DataError, match="belongs to another data set"):
        PermutedMNIST(FASHION).prepare()


@needs_fashion
def test_tfds_prepares_from_the_original_files(cache, monkeypatch):
    import tensorflow_datasets

    download = tensorflow_datasets.download
    few = functools.partial(download.DownloadConfig, max_examples_per_split=50)
    monkeypatch.setattr(download, "DownloadConfig", few)

    def refuse(*_, **__):
        raise AssertionError("the network was used")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)

    def read(data_dir):
        test = public.read(catalog.FASHION_MNIST, data_dir).splits["test"]
        return sorted(zip(map(bytes, test.x), test.y, strict=True))

    x = read_idx(FASHION / "t10k-images-idx3-ubyte.gz")[:50]
    y = read_idx(FASHION / "t10k-labels-idx1-ubyte.gz")[:50]
    expected = sorted(zip(map(bytes, x), y, strict=True))
    assert read(FASHION) == expected
    shutil.rmtree(cache)
    assert read(None) == expected  # From TFDS's own folder.
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    assert read(None) == expected  # From the cache, without TFDS.
