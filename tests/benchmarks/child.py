"""Runs a program in a new process that has `gpm_tf.benchmarks` without the rest of the package."""

import subprocess
import sys

import gpm_tf

# The package's own `__init__` imports TensorFlow, which takes seconds.
_START = f"""
import sys, types
sys.modules["gpm_tf"] = types.ModuleType("gpm_tf")
sys.modules["gpm_tf"].__path__ = {list(gpm_tf.__path__)!r}
"""


def run(program):
    return subprocess.run(
        [sys.executable, "-c", _START + program], stdout=subprocess.PIPE, text=True
    )
