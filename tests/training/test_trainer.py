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
