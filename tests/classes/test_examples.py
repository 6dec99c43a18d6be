"""The example programs, with small stand-ins for their pretrained models."""

import json
import re

import keras
import pytest

from examples import learning_backbone
from gpm_tf.benchmarks import CIFAR100Incremental
from tests.benchmarks import fakes
from tests.classes import stand_in
from tests.helpers import python


@pytest.fixture
def intents(tmp_path, rng):
    """An intent's sentences have its word twice, and one other."""

    def rows(each):
        return [[f"{i} {i} {rng.integers(50, 100)}", f"intent {i}"] for i in list(range(30)) * each]

    splits = {"train": rows(8), "test": rows(3), "oos_test": [["60 70 80", "oos"]]}
    (tmp_path / "data.json").write_text(json.dumps(splits))
    return tmp_path / "data.json", f"--folder={tmp_path}", "--steps=2"


def test_a_new_process_adds_intents_to_the_saved_model(intents):
    stand_in.main(*intents, "--step=1")
    shown = python("-m", "tests.classes.stand_in", *intents, "--step=2").stdout
    assert "30 intents" in shown and float(re.search(r"them: (.*)%", shown)[1]) > 90


def test_the_comparison_finds_that_one_call_equals_the_steps(intents, capsys, monkeypatch):
    encoder = stand_in.encoder()
    monkeypatch.setattr(stand_in, "encoder", lambda: encoder)
    stand_in.main(*intents, "--compare", "--repair")
    shown = capsys.readouterr().out
    assert "0 of 90 predictions differ" in shown and "Mended: 0 answers differ" in shown
    assert min(map(float, re.findall(r"final (.*?)%", shown))) > 90


@pytest.mark.filterwarnings("ignore::gpm_tf.ProtectionWarning")
def test_the_backbone_learns_under_protection_and_keeps_the_old_classes(tmp_path, monkeypatch, rng):
    monkeypatch.setenv("GPM_TF_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(learning_backbone, "WIDTH", 128)
    stem = keras.Sequential([keras.layers.AveragePooling2D(8), keras.layers.Flatten()])
    benchmark = CIFAR100Incremental(fakes.write_cifar100(tmp_path / "data"), tasks=2)
    tasks, held_out = learning_backbone.load(benchmark, stem, 80, "test")
    tasks = [(x + rng.normal(0, x.std(), x.shape), y) for x, y in tasks]  # Or the loss is 0.
    backbone = keras.Model(inputs := keras.Input((48,)), keras.layers.Dense(32)(inputs))
    before = backbone.get_weights()[0]
    ways = ["nearest mean", "frozen", "adapted", "fine-tuning", "joint", "learning"]
    found = learning_backbone.compare(backbone, tasks, held_out, ways, epochs=1)
    assert min(found[way] for way in ways if way != "fine-tuning") > 80
    assert (backbone.get_weights()[0] != before).any()
