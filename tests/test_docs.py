"""The manual builds, and all its code runs: docstrings, ```python blocks and the notebook.

A block that needs a download is fenced ```py, and is only compiled.
"""

import doctest
import inspect
import io
import pathlib
import re

import keras
import nbformat
import numpy as np
import pytest
import tensorflow as tf
from matplotlib import pyplot
from sphinx.application import Sphinx
from sphinx.util.docutils import docutils_namespace, patch_docutils

import gpm_tf
from tests.helpers import ROOT, python
from tests.methods import small

PAGES = ["README.md", "BUILD.md", *sorted(f"docs/{p.name}" for p in ROOT.glob("docs/*.md"))]

# The manual shows ordinary use, which must raise no warning.
pytestmark = pytest.mark.filterwarnings(
    "error::gpm_tf.ProtectionWarning",
    "error:Skipping variable",
)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPM_TF_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("GPM_TF_OFFLINE", "1")


def blocks(page, language="python"):
    """Returns each block behind as many empty lines as make a traceback's numbers the page's."""
    text = (ROOT / page).read_text("utf-8")
    found = re.finditer(rf"^```{language}\n(.*?)^```", text, re.S | re.M)
    return ["\n" * text.count("\n", 0, match.start(1)) + match[1] for match in found]


def run(sources, path):
    names = {"__name__": "manual"}
    for source in sources:
        exec(compile(source, path, "exec"), names)
    return names


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_the_site_builds_without_a_warning_and_fetches_nothing(tmp_path):
    site, problems = tmp_path / "site", io.StringIO()
    with patch_docutils(ROOT / "docs"), docutils_namespace():
        Sphinx(ROOT, ROOT / "docs", site, tmp_path / "trees", "html", None, None, problems).build()
    assert not problems.getvalue(), problems.getvalue()

    pages = {path.stem: path.read_text("utf-8") for path in site.rglob("*.html")}
    assert {"index", *(pathlib.Path(page).stem for page in PAGES)} <= pages.keys()
    assert [name for name in gpm_tf.__all__ if f'id="gpm_tf.{name}"' not in pages["api"]] == []
    assert "<mfrac>" in pages["how-it-works"]
    assert not re.search(
        r"\$|\\[a-z]+", "".join(re.findall("<math.*?</math>", pages["how-it-works"]))
    )
    styles = [path.read_text("utf-8") for path in site.rglob("*.css")]
    fetch = r"(\ssrc=|<link[^>]+href=|url\(|@import )[\"']?(https?:)?//.*"
    assert not [
        match[0] for text in [*pages.values(), *styles] if (match := re.search(fetch, text))
    ]


@pytest.mark.parametrize("name", gpm_tf.__all__)
def test_a_public_name_documents_its_arguments_and_has_an_example_that_runs(name):
    thing = getattr(gpm_tf, name)
    text = inspect.cleandoc(thing.__doc__)
    section = re.search(r"^Args:\n(.*?)(\n\n|\Z)", text, re.S | re.M)
    documented = re.findall(r"^    \**(\w+):", section[1], re.M) if section else []
    is_warning = inspect.isclass(thing) and issubclass(thing, Warning)
    assert documented == ([] if is_warning else list(inspect.signature(thing).parameters))
    assert "\nExample:\n" in text

    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for test in doctest.DocTestFinder().find(
        thing, globs={"gpm_tf": gpm_tf, "keras": keras, "np": np, "tf": tf, "__name__": "manual"}
    ):
        runner.run(test)
    assert runner.tries and not runner.failures


def the_readme_keeps_one_task_and_learns_another(names):
    assert names["model"].evaluate(names["x_a"], names["y_a"], verbose=0) < 0.05
    assert names["model"].evaluate(names["x_b"], names["y_b"], verbose=0) < 0.05
    assert pathlib.Path("saved_model/saved_model.pb").exists()


def the_new_method_holds_the_weights_back(names):
    moves = []
    for strength in (0, 3):
        method = names["Leash"](strength)
        first, second = (
            small.flat(method.network.body.get_weights()) for _ in small.learning(method)
        )
        moves.append(np.linalg.norm(second - first))
    assert moves[1] < 0.5 * moves[0]


def the_old_domain_is_kept_and_the_new_one_learned(names):
    (old, new), (plain_old, plain_new) = (
        [names["accuracy"](names[model], *names[test]) for test in ("old_test", "new_test")]
        for model in ("model", "plain")
    )
    assert old > plain_old + 0.1 and new > plain_new - 0.1


def the_old_text_is_kept_and_the_new_one_learned(names):
    (rise, change), (plain_rise, plain_change) = (
        np.subtract(names[way], names["untouched"]) for way in ("anchored", "plain")
    )
    assert rise < 0.75 * plain_rise and change < 0.5 * plain_change < 0
    np.testing.assert_allclose(names["losses"](), names["anchored"], atol=1e-4)
    assert names["model"].optimizer.memory.tasks == 2


def the_forecaster_still_knows_the_winter(names):
    assert names["model"].evaluate(names["winter_x"], names["winter_y"], verbose=0) < 0.2


WITHOUT_THE_LIBRARY = """
import sys, keras
sys.modules["gpm_tf"] = None
keras.saving.load_model("m.keras", compile=False)
keras.saving.load_model("serving.keras")
print("serves")
try:
    keras.saving.load_model("m.keras")
except (TypeError, ValueError):
    print("raises")
"""


def the_memory_is_read_from_the_file(names):
    assert names["served"].gpm_bases()["out/kernel"].shape == (9, 4)  # Three columns, and the bias.
    assert not gpm_tf.ProjectionMemory.load("serving.keras", names["serving"]).tasks
    assert python("-c", WITHOUT_THE_LIBRARY, cwd=".").stdout.split() == ["serves", "raises"]


def the_release_passes_its_gate_and_the_sites_are_merged(names):
    assert 0 < names["check"]["2026-01"] < 0.2 and names["memory"].names == ["2026-01"]
    check = names["merged"].optimizer.memory.check(names["merged"])
    assert list(check) == ["north", "south"] and max(check.values()) < 0.2


OUTCOMES = {
    "docs/production.md": the_release_passes_its_gate_and_the_sites_are_merged,
    "README.md": the_readme_keeps_one_task_and_learns_another,
    "docs/methods.md": the_new_method_holds_the_weights_back,
    "docs/new-domain.md": the_old_domain_is_kept_and_the_new_one_learned,
    "docs/language-model.md": the_old_text_is_kept_and_the_new_one_learned,
    "docs/forecast.md": the_forecaster_still_knows_the_winter,
    "docs/saving.md": the_memory_is_read_from_the_file,
}


@pytest.mark.parametrize("page", sorted({*OUTCOMES, *filter(blocks, PAGES)}))
def test_a_pages_code_runs_in_order(page):
    names = run(blocks(page), ROOT / page)
    if page in OUTCOMES:
        OUTCOMES[page](names)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "py")])
def test_code_that_needs_a_download_compiles(page):
    for source in blocks(page, "py"):
        compile(source, ROOT / page, "exec")


@pytest.mark.filterwarnings("ignore:.*non-interactive")
def test_the_notebook():
    notebook = nbformat.read(ROOT / "docs/tour.ipynb", as_version=4)
    nbformat.validate(notebook)
    pyplot.switch_backend("agg")
    names = run([cell.source for cell in notebook.cells if cell.cell_type == "code"], "tour.ipynb")
    figures = len(pyplot.get_fignums())
    pyplot.close("all")
    acc = {name: accuracies[-1].mean() for name, (_, accuracies) in names["runs"].items()}
    assert min(acc["gpm"], acc["anchored"]) > acc["No protection"] + 10
    assert figures == 3 and names["loaded"].optimizer.memory.tasks == 3
