"""The example programs, with small stand-ins for their pretrained models."""

import json
import re

import pytest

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
