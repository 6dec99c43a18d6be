import keras
import numpy as np
import pytest

from examples import attention_new_head, pretrained_resnet, regression_loop
from gpm_tf.benchmarks import SplitCIFAR100
from tests.benchmarks import fakes
from tests.helpers import ROOT, python

pytestmark = pytest.mark.filterwarnings("ignore::gpm_tf.ProtectionWarning")


def test_regression_keeps_the_first_season_and_learns_the_second(caplog):
    errors = regression_loop.main()
    assert max(errors["Adam with GPM"]) < 0.01 and errors["Adam"][0] > 0.03
    assert "AutoGraph" not in caplog.text


def test_attention_gains_a_head_in_a_new_process(tmp_path):
    attention_new_head.add_customer(tmp_path / "model.keras")
    python(ROOT / "examples/attention_new_head.py", tmp_path / "model.keras")
    accuracies = attention_new_head.add_customer(tmp_path / "model.keras")
    assert len(accuracies) == 3 and min(accuracies) > 0.95
    assert keras.saving.load_model(tmp_path / "model.keras").optimizer.memory.tasks == 3


def test_the_pretrained_comparison_with_a_small_stand_in_for_its_backbone(tmp_path, monkeypatch):
    def body():
        images = keras.Input((32, 32, 3))
        return keras.Model(images, keras.layers.Flatten()(keras.layers.Conv2D(8, 8, 8)(images)))

    monkeypatch.setenv("GPM_TF_CACHE", str(tmp_path / "cache"))
    matrices = pretrained_resnet.main(
        SplitCIFAR100(fakes.write_cifar100(tmp_path / "data"), tasks=2), body
    )
    assert matrices["heads only"][1][0] == matrices["heads only"][0][0]
    assert all(np.mean(matrix[-1]) > 50 for matrix in matrices.values())
