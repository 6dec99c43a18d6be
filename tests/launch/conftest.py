import gin
import pytest


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("GPM_TF_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tensorflow_datasets"))
    monkeypatch.setenv("GPM_TF_OFFLINE", "1")
    monkeypatch.delenv("TF_CONFIG", raising=False)
    yield
    gin.clear_config()
