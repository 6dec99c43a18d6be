"""Downloads, from a loopback server."""

import pickle
import socket
import time

import pytest

from gpm_tf.benchmarks import DataError, FiveDatasets, MiniImageNet
from gpm_tf.benchmarks.readers import download
from tests.benchmarks import fakes
from tests.benchmarks.reading import task_rows
from tests.benchmarks.server import serving

pytestmark = pytest.mark.filterwarnings("ignore:.*600 images in each class")
TRAIN, VALIDATION, TEST = (f"mini-imagenet-cache-{p}.pkl" for p in ("train", "validation", "test"))


@pytest.fixture
def files(tmp_path):
    return fakes.write_downloads(tmp_path / "served", per_class=2)


@pytest.fixture
def server(files, monkeypatch):
    with serving(files, monkeypatch) as running:
        yield running


def notmnist(data_dir=None):
    return FiveDatasets(data_dir, datasets=["notmnist"])


@pytest.mark.parametrize(("new", "terms"), [(MiniImageNet, "non-commercial"), (notmnist, "fonts")])
def test_missing_data_arrives_once(new, terms, server, files, cache, data, capsys, monkeypatch):
    expected = task_rows(new(files), 0)
    assert not server.asked
    assert task_rows(new(data), 0) == expected
    said = capsys.readouterr().err
    assert terms in said and "\r" not in said
    assert not list(cache.glob("downloads/*/*"))
    monkeypatch.setenv("GPM_TF_OFFLINE", "1")
    assert task_rows(new(), 0) == expected


def test_a_cut_connection_keeps_the_whole_files_for_the_next_try(server, files, cache):
    server.cut.add(VALIDATION)
    with pytest.raises(DataError, match=r"(?s)validation\.pkl broke off.*try again"):
        MiniImageNet().prepare()
    assert [path.name for path in cache.glob("downloads/*/*")] == [TRAIN]
    server.cut.clear()
    server.asked.clear()
    assert task_rows(MiniImageNet(), 19) == task_rows(MiniImageNet(files), 19)
    assert set(server.asked) == {VALIDATION, TEST}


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


def test_a_copy_with_other_class_sizes_warns(server):
    with pytest.warns(UserWarning, match="600 images in each class"):
        MiniImageNet().prepare()


def test_offline_asks_no_server(server, monkeypatch):
    monkeypatch.setenv("GPM_TF_OFFLINE", "1")
    for new in (MiniImageNet, notmnist):
        with pytest.raises(DataError, match=r"(?s)--data_dir.*GPM_TF_OFFLINE is set"):
            new().prepare()
    assert not server.asked


def test_a_silent_server_ends_the_run_within_seconds(server, monkeypatch):
    monkeypatch.setattr(download, "PROBE_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("GPM_TF_MIRROR", f"http://127.0.0.1:{silent.getsockname()[1]}")
        start = time.monotonic()
        with pytest.raises(DataError, match=r"(?s)--data_dir.*did not answer"):
            MiniImageNet().prepare()
    assert time.monotonic() - start < 4
