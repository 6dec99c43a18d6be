import re
import warnings

import keras
import numpy as np
import pandas as pd
import pytest

from examples import (
    attention_new_head,
    bike_rentals,
    digits,
    forecast,
    language_model,
    photographs,
    recommender,
    regression_loop,
    rivals,
    sites,
)
from gpm_tf import GPMOptimizer
from tests.helpers import ROOT
from tests.launch.processes import finish

# An example that mixes up the memories of the ways that it compares would be warned.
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


def test_the_photographs_are_read_into_tasks_that_share_no_image(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(photographs, "OF_DOMAIN", (3, 2, 5))
    monkeypatch.setattr(photographs, "OF_CLASS", 2)
    monkeypatch.setitem(photographs.SPLITS, "scratch", (2, 2, 3))
    for part in *photographs.DOMAINS, "train", "test":
        for label in range(2):
            (folder := tmp_path / part / str(label)).mkdir(parents=True)
            for number in range(5):
                image = rng.integers(50, size=(8, 8, 3)) + 200 * label
                keras.utils.save_img(folder / f"{number}.png", image, scale=False)
    for tasks, (x, y) in (
        photographs.new_domains(tmp_path, validation=True),
        photographs.new_classes(tmp_path, "scratch", validation=True),
    ):
        train, labels = rivals.joined(tasks)
        assert len(np.unique([*train, *x], axis=0)) == len(train) + len(x) in (28, 10)
        assert np.array_equal([*labels, *y], np.mean([*train, *x], axis=(1, 2, 3)) > 0)
    options = ["scratch", str(tmp_path), "--seeds=0", "--ways", "joint"]
    assert photographs.main(options)["joint"]["accuracy"] == 100


def test_replay_weighs_each_old_task_as_the_new_one():
    tasks = [(np.zeros((100, 1)), np.full(100, label)) for label in range(3)]
    _, y, weights = rivals.with_replay(tasks[2], tasks[:2], 0.05, 0.5)
    np.testing.assert_allclose(np.bincount(y, weights), [50, 50, 50])


def test_the_language_comparison_with_a_small_stand_in_for_its_model(rng, tmp_path, monkeypatch):
    """Each text counts through six tokens of its own, and the model knows the old one."""

    def text(first):
        rows = first + (rng.integers(6, size=(136, 1)) + np.arange(9)) % 6
        return language_model.Text(rows[:128], rows[128:])

    tokens = keras.Input((8,), dtype="int32")
    model = keras.Model(tokens, keras.layers.Dense(12)(keras.layers.Embedding(12, 4)(tokens)))
    new, old = text(6), text(0)
    monkeypatch.setattr(language_model, "examples", lambda rows: (rows[:, :-1], rows[:, 1:]))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.1), loss)
    model.fit(*language_model.examples(old.train), verbose=0)
    curves = language_model.compare(
        model, new, old, ["plain", "replay 5%", "anchored"], [1.0], 30, 0.1
    )
    assert model.optimizer.memory.tasks == 1 and curves["replay 5%"][0][1] < curves["plain"][0][1]
    (start,), (plain,), (ours,) = (curves[name] for name in ("untouched", "plain", "anchored"))
    assert ours[0] < start[0] / 2 and ours[1] < plain[1] / 2
    language_model.plot(curves, tmp_path / "curves.png")
    assert keras.utils.load_img(tmp_path / "curves.png").size == (720, 480)


def test_the_digits_and_the_forecast_on_small_files(tmp_path, rng):
    data = dict(np.load(ROOT / "gpm_tf/benchmarks/sample/fashion_mnist_sample.npz"))
    np.savez(
        tmp_path / "digits.npz",
        **data | {"x_train": data["x_train"][:2000]} | {"y_train": data["y_train"][:2000]},
    )
    options = ["--seeds=0", "--epochs=2", "--ways", "replay 5%", "averaged"]
    found = digits.main(["pairs", f"--mnist={tmp_path / 'digits.npz'}", *options])
    assert found["replay 5%"]["accuracy"] > found["averaged"]["accuracy"] + 10

    waves = np.sin(np.arange(3600)[:, None] / 4 + np.arange(7)) + 0.01 * rng.normal(size=(3600, 7))
    pd.DataFrame(waves).rename_axis("date").to_csv(tmp_path / "readings.csv")
    found = forecast.main([str(tmp_path / "readings.csv"), *options[:2], "--ways", "joint"])
    assert found["joint"]["next"] < 0.2


def test_the_service_forgets_its_bad_month(tmp_path, rng):
    hours = np.arange(4 * 96)
    table = {"yr": 0, "mnth": 1 + hours // 96, "hr": hours % 24, "weathersit": 1, "workingday": 1}
    table |= dict(zip(("temp", "hum", "windspeed"), rng.random((3, len(hours))), strict=True))
    pd.DataFrame(table | {"cnt": 100 + hours % 24}).to_csv(tmp_path / "hour.csv")
    months = bike_rentals.read(tmp_path / "hour.csv")
    with warnings.catch_warnings(action="ignore"):  # Such short months are not learned whole.
        errors = bike_rentals.service(months, tmp_path, limit=1000, bad=1)
    memory = keras.saving.load_model(tmp_path / "release.keras").optimizer.memory
    assert memory.names == ["month 0", "month 2"] and errors[-1] < 20


def test_the_recommender_gains_the_ids_of_each_period(rng):
    tasks = [
        (rng.integers(10, size=(64, 2)) + 10 - 10 * n, np.full((64, 1), n, "f4")) for n in (0, 1)
    ]
    model = recommender.learn(tasks, "fine-tuning")
    assert model.get_layer("films").get_vocabulary()[1:11] == list(range(10, 20))
    assert model.get_layer("users").vocabulary_size() == 21


def test_the_sites_are_compared_with_their_average(rng):
    x = rng.normal(size=(2, 128, 2)).astype("f4") + np.array([[[-3, 0]], [[3, 0]]], "f4")
    tasks = [(x[n], np.full(128, n)) for n in (0, 1)]

    def build():
        return keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, "softmax")])

    settings, ways = rivals.Settings(epochs=20, rate=0.1), ["averaged", "RegMean"]
    found = sites.compare(build, digits.LOSS, tasks, rivals.joined(tasks), settings, ways)
    assert list(found) == ways and found["RegMean"] > 95
