"""Importing gpm_tf changes nothing for code that does not use it, and outlasts changes of Keras."""

import types

import numpy as np
import pytest

from gpm_tf import ProjectionMemory, ProtectionWarning
from gpm_tf.core import hooks
from tests.helpers import ROOT, mlp, python


def test_ordinary_programs_are_the_same_with_the_import_and_its_ten_wraps_pass_on_a_keyword(
    tmp_path,
):
    script = ROOT / "tests" / "bystander.py"
    without, imported = (python(script, *more, cwd=tmp_path).stdout for more in ([], ["import"]))
    assert imported == without and "loss" in without


@pytest.mark.parametrize("owner", [{}, {"save": lambda other: 1}], ids=["gone", "other arguments"])
def test_a_function_that_has_moved_is_left_alone_and_the_first_recording_says_so(owner):
    keras_module = types.SimpleNamespace(**owner)
    hooks.wrap(keras_module, "save", "Save it yourself.")(lambda run, saveable: 2)
    assert vars(keras_module) == owner
    with pytest.warns(ProtectionWarning, match="`save` has moved.*Save it yourself"):
        ProjectionMemory().update(mlp(), np.eye(12)[:2], 1.0)
