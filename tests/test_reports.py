import csv
import io
import json

import pytest

from gpm_tf.reports import comparisons, document, groups, tables
from gpm_tf.results import Results


def made(method="gpm", seed=0, last=90.0, **settings):
    """Two tasks; ACC is (80 + last) / 2, and BWT is -15."""
    settings = {"benchmark.seed": seed, "trainer.epochs": 1, "architecture": "MLP", **settings}
    return Results(
        method,
        "pmnist",
        seed,
        accuracy_matrix=[[95.0], [80.0, last]],
        ranks=[{"dense1": 3}, {"dense1": 5}] if method == "gpm" else [{}, {}],
        footprint={"weights": 100, "added_weights": 50, "bases": 30},
        settings=settings,
        complete=True,
        ceiling=160,
    )


def table(*runs):
    (members,) = groups.by_benchmark(runs).values()
    return list(csv.DictReader(io.StringIO(tables.as_csv(members)))), tables.as_markdown(members)


def test_seeds_are_pooled_and_a_shortened_run_says_so():
    (ewc, gpm), page = table(made(seed=0), made(seed=1, last=94.0), made("ewc"))
    assert (gpm["seeds"], gpm["acc"], gpm["acc_deviation"]) == ("2", "86.0", "1.4142")
    assert (gpm["bwt"], gpm["capacity"], gpm["stored_percent_of_ceiling"]) == (
        "-15.0",
        "150.0",
        "50.0",
    )
    assert (gpm["published_acc"], ewc["published_acc"], ewc["acc_deviation"]) == (
        "91.74",
        "88.27",
        "",
    )
    assert "| gpm | 2 | 86.00 ± 1.41 | 91.74 |" in page and "2 tasks, not 10" in page


def test_other_settings_and_validation_scores_are_never_pooled():
    rows, _ = table(made(**{"method.threshold": 0.9}), made(seed=1, **{"method.threshold": 0.8}))
    assert [row["method"] for row in rows] == ["gpm (threshold=0.8)", "gpm (threshold=0.9)"]
    tuned = made(seed=1)
    tuned.split = "validation"
    assert list(groups.by_benchmark([made(), tuned])) == ["pmnist", "pmnist_validation"]
    with pytest.warns(UserWarning, match="a repeat"):
        assert table(made(), made())[0][0]["seeds"] == "1"


def test_a_users_text_stays_text():
    name = "=SUM(1)|<b>$x^$[a](../b)"
    (row,), page = table(made(name))
    assert row["method"] == f"'{name}"
    assert r"| =SUM(1)\|\<b\>\$x^\$\[a\](../b) |" in page
    assert all("/" not in file for file in document.files([made(name)]))


def test_an_undefined_value_is_left_empty():
    joint = made("multitask")
    joint.accuracy_matrix[0] = [None]
    assert table(joint)[0][0]["bwt"] == ""
    assert "pmnist_matrix_multitask.png" in document.files([joint])


def test_the_curves_follow_the_first_task_and_the_mean_of_those_learned():
    members = groups.by_benchmark([made(), made(seed=1, last=94.0)])["pmnist"]
    assert list(comparisons.first_task(members).axes[0].lines[0].get_ydata()) == [95, 80]
    assert list(comparisons.average(members).axes[0].lines[0].get_ydata()) == [95, 86]


def test_the_threshold_figure_shows_each_threshold_in_order():
    runs = [made(last=last, **{"method.threshold": t}) for t, last in ((0.9, 70.0), (0.5, 90.0))]
    for run in runs:
        run.analyses = {"interference": {"dense1": {"limit": 1.0, "shares": [0.25, 0.75]}}}
    layer, acc, _ = comparisons.thresholds(groups.by_benchmark(runs)["pmnist"]).axes
    assert [line.get_label() for line in layer.lines] == ["0.5", "0.9"]
    assert list(layer.lines[0].get_ydata()) == [0.25, 0.75]
    assert list(acc.lines[0].get_ydata()) == [85, 75]
    assert comparisons.thresholds(groups.by_benchmark([made()])["pmnist"]) is None


def test_unfinished_and_damaged_runs_are_left_out_with_a_warning(tmp_path):
    texts = json.dumps(made().to_json()), json.dumps({**made().to_json(), "complete": False}), "{"
    for number, text in enumerate(texts):
        (tmp_path / str(number)).mkdir()
        (tmp_path / f"{number}/results.json").write_text(text)
    with pytest.warns(UserWarning, match="Left out") as warned:
        assert groups.find([tmp_path, tmp_path / "0"]) == [made()]
    assert len(warned) == 2
    with pytest.raises(ValueError, match="does not exist"):
        groups.find([tmp_path / "none"])
