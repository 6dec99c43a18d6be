import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache and TFDS folder for each test, and no downloads."""
    monkeypatch.setenv("GPM_TF_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tensorflow_datasets"))
    monkeypatch.setenv("GPM_TF_OFFLINE", "1")
    return tmp_path / "cache"


@pytest.fixture
def data(tmp_path):
    """An empty `data_dir`."""
    (tmp_path / "data").mkdir()
    return tmp_path / "data"
