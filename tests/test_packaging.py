"""What pip sees of the package, and what must hold on other systems."""

import re
import sys
import types

import psutil
import pytest
from hatchling.metadata.core import ProjectMetadata
from hatchling.plugin.manager import PluginManager
from packaging.requirements import Requirement
from packaging.version import Version

import gpm_tf
from perf import timing
from tests.helpers import ROOT

PROJECT = ProjectMetadata(str(ROOT), PluginManager())


def test_pip_sees_the_version_of_the_package_and_upgrades_the_first_release():
    assert PROJECT.version == gpm_tf.__version__
    assert Version(PROJECT.version) > Version("0.1.0")


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_an_extra_brings_each_other_backend_with_a_minimum(backend):
    (needed,) = map(Requirement, PROJECT.core.optional_dependencies[backend])
    assert needed.name == backend and [one.operator for one in needed.specifier] == [">="]


def test_no_program_starts_by_importing_what_windows_lacks():
    unix = re.compile(r"^(import|from) (resource|fcntl|pwd|grp|termios)\b|/proc/", re.MULTILINE)
    folders = "gpm_tf", "launch", "examples", "perf"
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    assert [path.name for path in paths if unix.search(path.read_text("utf-8"))] == []


@pytest.mark.parametrize(("platform", "peak"), [("linux", 2e6), ("darwin", 2e9), ("win32", None)])
def test_peak_ram_is_in_gigabytes_on_every_system(monkeypatch, platform, peak):
    fake = types.SimpleNamespace
    resource = peak and fake(RUSAGE_SELF=0, getrusage=lambda who: fake(ru_maxrss=peak))
    monkeypatch.setitem(sys.modules, "resource", resource)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: fake(peak_wset=2e9))
    monkeypatch.setattr(timing, "sys", fake(platform=platform))
    assert timing.peak_gigabytes() == 2
