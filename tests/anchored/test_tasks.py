"""The task records: the weights that they give, and how they keep to their budget."""

import dataclasses
from unittest import mock

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpm_tf import AnchoredRule, ProjectionMemory
from gpm_tf.core.anchored import objective, tasks
from gpm_tf.core.anchored.stand_ins import Leaf, Place, StandIns
from gpm_tf.core.anchored.tasks import Task
from tests.helpers import normal


@given(st.lists(st.integers(1, 3), min_size=1, max_size=9), st.floats(0.01, 100), st.booleans())
def test_the_weights_do_not_depend_on_how_many_updates_recorded_a_task(updates, strength, sgd):
    records = tuple(
        Task(f"{task}.{part}", ("body",), part > 0, pull_share=0.01)
        for task, count in enumerate(updates)
        for part in range(count)
    )
    names, count = [task.name for task in records], len(updates)
    found = objective.weights(records, AnchoredRule(strength), names, sgd)
    allowed = min(1, 1 / (min(1, strength) * count)) if sgd else 1
    for task in range(count):
        whole = sum(w for name, w in found.rehearsal.items() if name.startswith(f"{task}."))
        assert whole == pytest.approx(strength * allowed)
    assert found.pull["body"] * len(records) == pytest.approx(2 * strength * count**0.5)
    assert found.pull_share == pytest.approx(max(0.01, 1 - allowed))
    assert objective.weights(records, AnchoredRule(strength), names[1:], sgd).pull_share == 1


@pytest.mark.filterwarnings("ignore:No inputs of this task")
def test_the_pull_has_no_cliff_where_a_task_is_too_small_for_moments(rng):
    shares, x = [], normal(rng, 400, 3)
    for count in 39, 40, 44, 60, 100, 400:
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        memory = ProjectionMemory(rule="anchored")
        for data in x[-200:], x[:count]:
            report = memory.update(model, data, outputs="regression")
        assert "Rank" not in str(report) and "`strength`" in str(report)
        shares.append(objective.weights(memory.live.tasks, memory.rule, memory.names).pull_share)
    assert shares[0] == shares[1] == 1 and shares[2] > 0.5 and shares[-1] < 0.002
    assert shares == sorted(shares, reverse=True)


@given(st.lists(st.integers(1, 500), min_size=1, max_size=9), st.integers(200, 9000))
def test_past_the_budget_the_largest_sets_are_thinned_with_their_scores(counts, budget):
    place, records = Place("", (Leaf((), "float32"),), "0"), ()
    with mock.patch.object(tasks, "BUDGET", budget):
        for count in counts:
            x = np.arange(count, dtype="f4")
            rows = StandIns("drawn", place, (x,), scores={("head", 0): -x})
            records += (Task("", stand_ins=(rows,)),)
        sets = tasks.stand_ins_of(tasks.within_budget(records))
    lengths = list(map(len, sets))
    assert min(budget - 16 * len(counts), 8 * sum(counts)) <= 8 * sum(lengths) <= budget
    for rows, count in zip(sets, counts, strict=True):
        assert len(rows) >= min(count, max(lengths) - 1) and rows.share == 1
        assert np.array_equal(rows.arrays[0], -rows.scores["head", 0])


def test_the_records_of_a_models_parts_join_by_name():
    whole = Task("a", ("body", "head"), answers=(tasks.Answer("head", 0, "logits", 1.0, 2),))
    parts = [(whole.on_layers({name: name}),) for name in whole.anchored]
    assert not parts[0][0].answers
    (found,) = tasks.join(*parts)
    assert dataclasses.asdict(found) == dataclasses.asdict(whole)


@pytest.mark.parametrize(
    ("mismatch", "matrices", "share"), [(0.02, 3, 1), (0.02, 16, 0.25), (0.4, 16, 0.4), (3, 16, 1)]
)
def test_refined_stand_ins_leave_more_to_the_pull_in_a_shallow_network(mismatch, matrices, share):
    assert objective.pull_beside_refined(mismatch, matrices) == share


@pytest.mark.parametrize("lora", [False, True])
def test_a_language_model_keeps_the_whole_pull_unless_only_lora_trains(lora):
    table, head = keras.layers.Embedding(5, 4), keras.layers.Dense(5)
    model = keras.Sequential([keras.Input((4,), dtype="int32"), table, head])
    for layer in (table, head) if lora else (head,):
        layer.enable_lora(2)
    (memory := ProjectionMemory(rule="anchored")).update(model, outputs="logits")
    assert memory.live.tasks[0].pull_share == (objective.TUNING.least_pull if lora else 1)
