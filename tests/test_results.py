import json

import pytest

from gpm_tf.reports import figures, text
from gpm_tf.results import Results, average_accuracy, backward_transfer, forgetting


@pytest.mark.parametrize(
    ("matrix", "expected"),
    [
        ([[90]], (90, None, None)),
        ([[90], [80, 70]], (75, -10, 10)),
        ([[60], [90, 80], [70, 84, 50]], (68, 7, 8)),
    ],
)
def test_metrics_match_worked_matrices(matrix, expected):
    assert (average_accuracy(matrix), backward_transfer(matrix), forgetting(matrix)) == expected


def test_a_rising_error_counts_as_forgetting():
    errors = [[1.0], [3.0, 1.0]]
    assert (backward_transfer(errors, False), forgetting(errors, False)) == (-2, 2)


def test_an_undefined_value_is_not_shown_as_zero():
    results = Results("gpm", "$own_$", 0, accuracy_matrix=[[90.0]], ranks=[{"dense": 4}])
    assert results.to_json()["bwt"] is None
    assert "BWT undefined" in text.describe(results) and "dense 4" in text.describe(results)
    figure = figures.accuracy_matrix(results)
    figure.draw_without_rendering()  # Fails if the name is taken for a formula.
    assert figure.axes[0].get_title() == "gpm on $own_$: ACC 90.00"


def test_results_survive_a_round_trip_and_newer_ones_are_refused(tmp_path):
    results = Results("gpm", "pmnist", 1, accuracy_matrix=[[90.0], [80.0, 70.0]])
    (tmp_path / "results.json").write_text(json.dumps(results.to_json()), encoding="utf-8-sig")
    assert Results.load(tmp_path) == results
    with pytest.raises(ValueError, match="Upgrade"):
        Results.from_json({**results.to_json(), "format_version": 2})
