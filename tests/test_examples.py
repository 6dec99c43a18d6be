import re
import warnings

import keras
import numpy as np
import pandas as pd
import pytest

from examples import attention_new_head, bike_rentals, regression_loop
from gpm_tf import GPMOptimizer
from tests.helpers import ROOT
from tests.launch.processes import finish

pytestmark = [
    pytest.mark.filterwarnings("ignore:The memory is saturated"),
    pytest.mark.filterwarnings("error::gpm_tf.ProtectionWarning"),
]


def test_regression_keeps_the_first_season_and_learns_the_second(caplog):
    errors = regression_loop.main()
    assert max(errors["Adam with GPM"]) < 0.01 and errors["Adam"][0] > 0.03
    assert "AutoGraph" not in caplog.text


def test_attention_gains_a_head_in_a_new_process(tmp_path):
    attention_new_head.add_customer(tmp_path / "model.keras")
    (said,) = finish([ROOT / "examples/attention_new_head.py", tmp_path / "model.keras"], tmp_path)
    accuracies = list(map(float, re.findall(r"([\d.]+)% correct", said)))
    assert len(accuracies) == 2 and min(accuracies) > 95 and "ProtectionWarning" not in said
    model = keras.saving.load_model(tmp_path / "model.keras")
    model.compile(GPMOptimizer("adam"))
    assert model.optimizer.memory.tasks == 2


def test_the_service_forgets_its_bad_month(tmp_path, rng):
    hours = np.arange(4 * 288)  # An hour that under five rows have would be concealed.
    table = {"yr": 0, "mnth": 1 + hours // 288, "hr": hours % 24, "weathersit": 1, "workingday": 1}
    table |= dict(zip(("temp", "hum", "windspeed"), rng.random((3, len(hours))), strict=True))
    pd.DataFrame(table | {"cnt": 100 + hours % 24}).to_csv(tmp_path / "hour.csv")
    months = bike_rentals.read(tmp_path / "hour.csv")
    with warnings.catch_warnings(action="ignore"):  # Such short months are not learned whole.
        errors = bike_rentals.service(months, tmp_path, limit=1000, bad=1)
    memory = keras.saving.load_model(tmp_path / "month-2.keras").optimizer.memory
    assert memory.names == ["month 0", "month 2"] and errors[-1] < 20
