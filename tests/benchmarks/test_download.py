"""Downloads, from a loopback server."""

import dataclasses
import hashlib
import pickle
import re
import socket
import time
from unittest import mock

import pytest

from gpm_tf.benchmarks import DataError, FiveDatasets, MiniImageNet
from gpm_tf.benchmarks.readers import download, miniimagenet
from tests.benchmarks import fakes
from tests.benchmarks.reading import task_rows
from tests.benchmarks.server import serving

pytestmark = pytest.mark.filterwarnings("ignore:.*(600 images in each class|the usual copy)")
TRAIN, VALIDATION, TEST = (f"mini-imagenet-cache-{p}.pkl" for p in ("train", "validation", "test"))


@pytest.fixture
def files(tmp_path):
    return fakes.write_downloads(tmp_path / "served", per_class=2)


@pytest.fixture
def server(files, monkeypatch):
    monkeypatch.setattr("pooch.core.time", mock.Mock())  # It would sleep between tries.
    with serving(files, monkeypatch) as running:
        yield running


def notmnist(data_dir=None):
    return FiveDatasets(data_dir, datasets=["notmnist"])


@pytest.mark.parametrize(
    ("new", "terms"),
    [
        (MiniImageNet, r"(?s)^Downloading miniimagenet \(1\.8 GB\).*non-commercial"),
        (notmnist, "fonts"),
    ],
)
def test_missing_data_arrives_once(new, terms, server, files, cache, data, capsys, monkeypatch):
    expected = task_rows(new(files), 0)
    assert not server.asked
    assert task_rows(new(data), 0) == expected
    said = capsys.readouterr().err
    assert re.search(terms, said) and "\r" not in said
    assert not list(cache.glob("downloads/*/*"))
    monkeypatch.setenv("GPM_TF_OFFLINE", "1")
    assert task_rows(new(), 0) == expected


def test_a_cut_connection_keeps_the_whole_files_for_the_next_try(server, files, cache):
    server.faults[VALIDATION] = ["cut"] * 3
    with pytest.raises(DataError, match=r"(?s)validation\.pkl failed 3 times.*try again"):
        MiniImageNet().prepare()
    assert [path.name for path in cache.glob("downloads/*/*")] == [TRAIN]
    server.asked.clear()
    assert task_rows(MiniImageNet(), 19) == task_rows(MiniImageNet(files), 19)
    assert set(server.asked) == {VALIDATION, TEST}


def test_a_stall_a_cut_and_a_busy_server_are_tried_again(server, files, monkeypatch, capsys):
    monkeypatch.setattr(download, "SILENCE_SECONDS", 0.5)
    server.faults = {TRAIN: ["stall"], TEST: ["busy", "cut"]}
    assert task_rows(MiniImageNet(), 19) == task_rows(MiniImageNet(files), 19)
    assert capsys.readouterr().err.count("trying again") >= 3


def test_a_file_that_differs_from_its_listing_is_judged_by_its_content(server, files, monkeypatch):
    contents = {name: (files / name).read_bytes() for name in (TRAIN, VALIDATION, TEST)}
    listed = {name: (len(x), hashlib.md5(x).hexdigest()) for name, x in contents.items()}
    listed[TEST] = listed[TEST][0], "0" * 32
    source = dataclasses.replace(miniimagenet.DOWNLOAD, listed=listed)
    monkeypatch.setattr(miniimagenet, "DOWNLOAD", source)
    server.faults[TRAIN] = ["unannounced cut"]
    with pytest.raises(DataError, match=f"bytes, where {listed[TRAIN][0]:,} are listed"):
        MiniImageNet().prepare()
    with pytest.warns(UserWarning) as caught:
        MiniImageNet().prepare()
    said = "\n".join(str(warning.message) for warning in caught)
    assert re.findall(r"(\w+)\.pkl may not be the usual copy\. Its MD5", said) == ["test"]
    assert "600 images in each class" in said


class _Printing:
    def __reduce__(self):
        return print, ("the file's code ran",)


@pytest.mark.parametrize(
    ("new", "name", "wrong"),
    [
        (MiniImageNet, TEST, lambda files: b"<html>Please log in</html>"),
        (MiniImageNet, TRAIN, lambda files: (files / TEST).read_bytes()),
        (MiniImageNet, TRAIN, lambda files: pickle.dumps(_Printing())),
        (notmnist, "notmnist.zip", lambda files: b"<html>Please log in</html>"),
    ],
)
def test_a_wrong_file_is_refused_and_fetched_again(new, name, wrong, server, files, capsys):
    right = (files / name).read_bytes()
    (files / name).write_bytes(wrong(files))
    with pytest.raises(DataError, match=f"{name} sent another file"):
        new().prepare()
    assert "code ran" not in capsys.readouterr().out
    (files / name).write_bytes(right)
    assert task_rows(new(), 0) == task_rows(new(files), 0)


def test_offline_asks_no_server(server, monkeypatch):
    monkeypatch.setenv("GPM_TF_OFFLINE", "1")
    for new in (MiniImageNet, notmnist):
        with pytest.raises(DataError, match=r"(?s)--data_dir.*GPM_TF_OFFLINE is set"):
            new().prepare()
    assert not server.asked


def test_a_silent_server_ends_the_run_within_seconds(server, monkeypatch):
    monkeypatch.setattr(download, "PROBE_SECONDS", 0.1)
    monkeypatch.setattr(download, "SILENCE_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setenv("GPM_TF_MIRROR", url)
        start = time.monotonic()
        with pytest.raises(DataError, match=r"(?s)--data_dir.*timed out"):
            MiniImageNet().prepare()
        assert "did not answer" in download.obstacle(url)
    assert time.monotonic() - start < 4
