import pytest

from launch import grid
from tests.launch.processes import finish

QUICK = "gin_configs/quickstart.gin"


@pytest.mark.parametrize(
    ("vary", "values"),
    [
        ("A.b=[1, 2,]", ["1", "2"]),
        (" A.b = [[0.9, 1], (2, 3)]", ["[0.9, 1]", "(2, 3)"]),
        ("A.b=[@Plateau(), 'x,]']", ["@Plateau()", "'x,]'"]),
    ],
)
def test_values_are_split_at_the_outer_commas(vary, values):
    assert grid.choices(vary) == [f"A.b={value}" for value in values]


def test_a_setting_that_a_method_lacks_does_not_repeat_its_runs(tmp_path):
    jobs = grid.jobs(
        tmp_path, [QUICK], [], {}, ["gpm", "ewc"], [0, 1], ["GPM.threshold=[0.8, 0.9]"]
    )
    assert [job.path.relative_to(tmp_path / "quickstart").parts[0] for job in jobs].count(
        "ewc"
    ) == 2
    assert len({job.path for job in jobs}) == 6


@pytest.mark.parametrize(
    ("methods", "vary", "message"),
    [
        (["gpm", "ewcc"], [], "Did you mean gin_configs/methods/ewc.gin"),
        (["gpm", "hat"], [], "share a head"),
        (["gpm"], ["GPM.threshold=[0.9, 97]"], r"\(0, 1\]"),
        (["gpm"], ["GPM.threshold=0.9"], "takes a name and a list"),
    ],
)
def test_a_mistake_in_any_run_is_found_before_the_first(tmp_path, methods, vary, message):
    with pytest.raises(ValueError, match=message):
        grid.jobs(tmp_path, [QUICK], [], {}, methods, [0], vary)


def test_a_sweep_outlives_a_failure_skips_what_is_finished_and_is_reported(tmp_path):
    sweep = ["-m", "launch.sweep", f"--gin_file={QUICK}", "--tasks=2", "--epochs=1"]
    sweep += ["--gin_param=Trainer.xla=False"]
    (first,) = finish([*sweep, "--vary=Trainer.learning_rate=[1e30, 0.01]"], tmp_path, code=1)
    assert "diverged" in first and "1 of 2 runs failed" in first
    (again,) = finish([*sweep, "--vary=Trainer.learning_rate=[0.01]"], tmp_path)
    assert "1 runs, of which 1 are finished" in again and "Training" not in again
    with pytest.raises(RuntimeError, match=r"trainer\.epochs: 1 there, 5 here"):
        grid.jobs(
            tmp_path / "runs/sweep", [QUICK], [], {}, [], [0], ["Trainer.learning_rate=[0.01]"]
        )
    assert "| gpm | 1 |" in finish(["-m", "launch.report", "runs"], tmp_path)[0]
    written = {path.name for path in (tmp_path / "report").iterdir()}
    assert {"report.md", "quickstart.csv", "quickstart_ranks_gpm.png"} <= written
