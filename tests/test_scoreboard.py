"""The scoreboard: its jobs' data, its ways, its search and its file, and the rule's accuracy."""

import dataclasses
import functools
import re

import keras
import numpy as np
import pandas as pd
import pytest

import gpm_tf
from gpm_tf.core.anchored import objective
from perf import scoreboard, tables, ways
from perf.jobs import JOBS, Data, Job, Settings, photographs, texts
from perf.jobs.base import joined
from perf.scores import Scores
from tests.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::gpm_tf.ProtectionWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Has the shipped sample of clothes in the place of MNIST, and made-up readings."""
    folder = tmp_path_factory.mktemp("data")
    with np.load(ROOT / "gpm_tf/benchmarks/sample/fashion_mnist_sample.npz") as sample:
        np.savez(folder / "mnist.npz", **sample)
    rng, hours = np.random.default_rng(0), np.arange(7200)[:, None]
    periods = hours // 1200
    waves = np.sin(hours / (2 + periods) + np.arange(7) * (1 + periods)) + periods / 2 % 1
    readings = pd.DataFrame(waves + 0.05 * rng.normal(size=waves.shape))
    readings.rename_axis("date").to_csv(folder / "ETTh1.csv")
    return folder


def small(name, rate, epochs, **changes):
    """A falling rate keeps the scores of different seeds within about a point of their mean."""
    changes |= {"settings": Settings(rate, epochs), "decays": True, "steps_per_call": 1}
    return dataclasses.replace(JOBS[name], **changes)


# Small forms of four jobs, each with the rule's mean score over three seeds.
PINNED = {
    "turns": (small("turns", 2e-3, 4, batch_size=128), 70.2),
    "pairs": (small("pairs", 2e-3, 4, batch_size=128), 66.6),
    "rare": (small("rare", 3e-3, 8, batch_size=128), 74.8),
    "forecaster": (small("forecaster", 3e-3, 10), 0.0684),
}


def score(job, folder, way=ways.RULE):
    return next(iter(ways.run(job, job.read(folder), way, job.settings, 0)["test"].values()))


def holds(name, folder):
    """An accuracy may fall by 2.5 points, and an error rise by 10%."""
    job, pinned = PINNED[name]
    measured = score(job, folder)
    return measured > pinned - 2.5 if job.is_classifier else measured < 1.1 * pinned


@pytest.mark.parametrize("name", PINNED)
def test_the_rule_keeps_its_accuracy(folder, name):
    assert holds(name, folder)


def test_a_tenth_of_rehearsals_weight_breaks_those_bounds(folder, monkeypatch):
    def weaker(*args, original=objective.weights):
        weights = original(*args)
        rehearsal = {name: weight / 10 for name, weight in weights.rehearsal.items()}
        return dataclasses.replace(weights, rehearsal=rehearsal)

    monkeypatch.setattr(objective, "weights", weaker)
    assert not holds("pairs", folder)


@pytest.mark.parametrize("name", ["rare", "forecaster"])
def test_a_frozen_backbone_and_replay_keep_more_than_fine_tuning(folder, monkeypatch, name):
    monkeypatch.setattr(gpm_tf, "IncrementalHead", functools.partial(gpm_tf.IncrementalHead, 256))
    job = small(name, 3e-3, 4, batch_size=64)
    plain, *others = (score(job, folder, way) for way in ("fine-tuning", "frozen", "replay"))
    assert min(others) > plain + 20 if job.is_classifier else max(others) < plain


def test_joint_training_learns_every_period(folder):
    assert score(small("forecaster", 3e-3, 2), folder, "joint") < 0.2


def test_the_language_job_with_a_small_stand_in_for_its_model(rng):
    """Each text counts through six tokens of its own, and the model knows the old one."""

    def text(first, count):
        rows = first + (rng.integers(6, size=(count, 1)) + np.arange(9)) % 6
        return rows[:, :-1], rows[:, 1:]

    class StandIn(texts.LanguageModel):
        inputs = Job.inputs
        record = Job.record

        def network(self, data):
            layers = keras.layers.Embedding(12, 4), keras.layers.Dense(12)
            model = keras.Sequential([keras.Input((8,), dtype="int32"), *layers])
            model.compile(keras.optimizers.Adam(0.1), self.loss())
            model.fit(*data.train[0], batch_size=32, verbose=0)
            return model

    job = StandIn(**vars(JOBS["distilgpt2"]))
    data = Data(*([text(0, count), text(6, count)] for count in (128, 8, 8)))
    old, new = {}, {}
    for way in "frozen", "fine-tuning", "replay", ways.RULE:
        scored = ways.run(job, data, way, Settings(0.1, 1), 0)["test"]
        old[way] = scored["loss on general text"]
        new[way] = 2 * scored["mean loss"] - old[way]
    assert old["replay"] < old["fine-tuning"]
    assert new[ways.RULE] < new["frozen"] / 4 and old[ways.RULE] < old["fine-tuning"] / 2


def test_replay_weighs_each_old_task_as_the_new_one():
    pairs = [(np.arange(100)[:, None], np.full(100, label)) for label in range(3)]
    (x, y), weights = ways.with_replay(pairs[2], pairs[:2], 0.5)
    np.testing.assert_allclose(np.bincount(y, weights), [50, 50, 50])
    assert set(x[y < 2, 0]) == set(range(5))


def test_the_photographs_are_read_into_tasks_and_splits_that_share_no_image(
    tmp_path, rng, monkeypatch
):
    monkeypatch.setattr(photographs, "OF_A_DOMAIN", (3, 2, 5))
    monkeypatch.setattr(photographs, "HELD_OUT_OF_A_CLASS", 2)
    domains = [f"pacs/{domain}" for domain in photographs.DOMAINS]
    for part in *domains, "cifar100/train", "cifar100/test":
        for label in range(2):
            (folder := tmp_path / part / str(label)).mkdir(parents=True)
            for number in range(5):
                image = rng.integers(50, size=(8, 8, 3)) + 200 * label
                keras.utils.save_img(folder / f"{number}.png", image, scale=False)
    for job, count in (
        (dataclasses.replace(JOBS["domains"], parts=None), 40),
        (dataclasses.replace(JOBS["scratch"], classes=2, tasks=2, images=3), 20),
    ):
        data = job.read(tmp_path)
        x, y = joined([*data.train, *data.validation, *data.test])
        assert len(np.unique(x, axis=0)) == len(x) == count
        assert np.array_equal(y, x.mean(axis=(1, 2, 3)) > 0)
    assert ways.run(job, data, "joint", job.settings, 0)["test"]["accuracy, %"] == 100


def test_the_recommender_gains_the_ids_of_each_period(tmp_path, rng):
    times = np.arange(1200)
    ids = {"userId": times // 40 + rng.integers(3, size=1200), "movieId": 7 * (times // 100)}
    ratings = {"rating": 3.0 + times % 2, "timestamp": times}
    pd.DataFrame(ids | ratings).to_csv(tmp_path / "ratings.csv")
    job = JOBS["recommender"]
    learner = ways.Learner(job, job.read(tmp_path), "fine-tuning", Settings(0.01, 1))
    sizes = [learner.model.get_layer("films").input_dim for _ in learner.releases()]
    assert sizes == [3, 5, 7, 9, 11]


def test_a_rival_is_tuned_on_validation_data_and_a_killed_search_goes_on(tmp_path):
    job, scores, made = JOBS["turns"], Scores(tmp_path / "scores.jsonl", 0), []

    def make(settings):
        if len(made) == 2 and not scores.path.read_text().endswith("{"):
            with scores.path.open("a") as file:
                file.write("\n{")  # The kill cuts a line short.
            raise KeyboardInterrupt
        made.append(settings)
        merit = -abs(np.log(settings.rate / 3e-4)) - abs(settings.epochs - 5)
        return {"validation": {"accuracy": merit}, "test": {"accuracy": -merit}}

    with pytest.raises(KeyboardInterrupt):
        scores.chosen(job, "joint", make)
    assert not scores.has(job, "joint")
    best = scores.chosen(job, "joint", make)
    assert (best["rate"], best["epochs"]) == (0.00033, 5) and len(made) == len(set(made)) == 5
    assert scores.chosen(job, "joint") == best
    assert Scores(scores.path, 1).chosen(job, "joint", make)["rate"] == 0.00033 and len(made) == 6


def test_only_the_rule_runs_again_and_only_once_the_library_has_changed(
    folder, tmp_path, monkeypatch, capsys
):
    made = []

    def run(job, data, way, settings, seed):
        made.append(way)
        scored = {"accuracy, %": 50.0 + 10 * (way == ways.RULE)}
        return {"validation": scored, "test": scored, "seconds": 2.0, "memory": 3e6}

    monkeypatch.setattr(ways, "run", run)
    monkeypatch.setattr(scoreboard, "in_a_new_process", lambda step: step())
    arguments = [
        str(folder),
        "--jobs",
        "pairs",
        "--seeds=1",
        f"--scores={tmp_path / 'scores.jsonl'}",
    ]
    scoreboard.main(arguments)
    assert set(made) == {ways.RULE, *ways.RIVALS}
    assert "| 60.0 | 50.0 | 50.0 | 50.0 | 50.0 | 1.0 |" in capsys.readouterr().out
    made.clear()
    scoreboard.main(arguments)
    assert not made
    monkeypatch.setattr(scoreboard, "library_digest", lambda: "another")
    scoreboard.main(arguments)
    assert made == [ways.RULE]
    with pytest.raises(SystemExit, match=r"lacks gtsrb\. docs/results\.md"):
        scoreboard.main([*arguments, "--jobs", "signs"])


@pytest.mark.parametrize("page", ["README.md", "docs/results.md"])
def test_the_tables_in_the_docs_are_the_scoreboards(page):
    text, seeds = (ROOT / page).read_text("utf-8"), [Scores(scoreboard.SCORES, n) for n in range(3)]
    marked = re.findall(r"<!-- scoreboard: (\w+) -->\n\n(.*?)\n\n", text, re.S)
    assert marked
    for name, table in marked:
        assert table == tables.TABLES[name](list(JOBS.values()), seeds)
