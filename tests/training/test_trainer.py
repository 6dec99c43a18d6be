import keras
import numpy as np
import pytest

from gpm_tf import training
from gpm_tf.training import Cluster, Journal, LinearDecay, Plateau, Step, Trainer
from gpm_tf.training.loop import Loop
from tests.runner.tiny import Blobs


def test_the_plateau_divides_after_its_patience_and_then_stops():
    plateau, losses = Plateau(patience=2, divisor=10, minimum=0.05), [3, 2, 2.5, 1, 1, 1, 4, 4]
    rates = [plateau.rate(1.0, 0, losses[:n]) for n in range(9)]
    assert rates == pytest.approx([1, 1, 1, 1, 1, 1, 0.1, 0.1, 0.01])
    assert [plateau.finished(1.0, losses[:n]) for n in (7, 8)] == [False, True]


def test_linear_decay_holds_and_then_falls():
    assert [LinearDecay(0.5).rate(2.0, p, []) for p in (0, 0.5, 0.75, 1)] == [2, 2, 1, 0]


class Losses(Journal):
    def __init__(self):
        self.losses = []

    def epoch(self, loss, validation, rate):
        self.losses.append(validation.loss)


def test_a_task_ends_with_its_best_epochs_weights():
    class Worsening(Plateau):
        def rate(self, initial, progress, losses):
            return -initial if len(losses) >= 2 else initial

        def finished(self, initial, losses):
            return False

    task, journal = Blobs().load(0), Losses()
    step = Step(keras.Sequential([keras.Input((20,)), keras.layers.Dense(3)]))
    Trainer(4, 16, 0.1, schedule=Worsening()).for_task(Cluster(), 0, journal, False).fit(step, task)
    assert journal.losses[1] < journal.losses[3]
    assert training.score(step.predict, task.validation, 64).loss == pytest.approx(
        journal.losses[1]
    )


@pytest.mark.parametrize("count", [1, 9, 10, 1003, 54000])
@pytest.mark.parametrize("xla", [False, True])
def test_an_epoch_takes_every_example_once_in_order(count, xla):
    calls = list(Loop(Step(None), None, Cluster(), (784,), xla)._calls(np.arange(count), 10))
    np.testing.assert_array_equal(
        np.concatenate([call.ravel() for call in calls]), np.arange(count)
    )
    assert all(call.shape[1] == 10 for call in calls[:-1])


def test_score_matches_a_worked_example():
    logits = np.log([[0.5, 0.25, 0.25]])
    score = training.score(lambda x: logits.repeat(len(x), 0), Blobs().test_set(0), 7)
    assert score == pytest.approx(((np.log(2) + 2 * np.log(4)) / 3, 100 / 3))


@pytest.mark.parametrize(
    ("xla", "tasks", "compiles"), [(None, 25, True), (None, 26, False), (True, 99, True)]
)
def test_a_long_run_goes_without_xla_whose_programs_would_pile_up(xla, tasks, compiles):
    assert Trainer(xla=xla).for_task(Cluster(), 0, Journal(), True, tasks).xla == compiles


@pytest.mark.parametrize(("xla", "many"), [(False, False), (False, True), (True, True)])
def test_each_step_knows_its_place_in_the_fit(xla, many):
    seen = keras.Variable(np.zeros(3), dtype="float32")

    class Counting(Step):
        def gradients(self, batch):
            seen.assign_add(
                keras.ops.cast([batch.step, batch.epoch_steps, batch.epochs], "float32")
            )
            return super().gradients(batch)

    step = Counting(keras.Sequential([keras.Input((20,)), keras.layers.Dense(3)]))
    Trainer(2, 2, xla=xla).for_task(Cluster(), 0, Journal(), many).fit(step, Blobs().load(0))
    assert seen.numpy().tolist() == [sum(range(66)), 66 * 33, 66 * 2]


def test_exponential_decay_keeps_the_best_of_its_last_epochs():
    schedule, losses = training.ExponentialDecay(0.5, last=2), [1, 5, 4, 6]
    assert [schedule.is_best(losses[:n], 4) for n in (1, 2, 3, 4)] == [False, False, True, False]
    assert schedule.rate(8.0, 0.5, losses[:2]) == 2


def test_a_best_epochs_state_holds_its_weights_once():
    journal, states = Journal(), []
    journal.save = lambda fit, state: states.append(state)
    step = Step(keras.Sequential([keras.Input((20,)), keras.layers.Dense(3)]))
    trainer = Trainer(2, 16, 0.1, schedule=Plateau()).for_task(Cluster(), 0, journal, False)
    trainer.fit(step, Blobs().load(0))
    assert list(map(id, states[0]["best"])) == list(map(id, states[0]["variables"][:2]))
