import keras
import numpy as np
import pytest

from gpm_tf import architectures
from tests.methods import small
from tests.methods.test_fixed_size import Images, change_of_one_step

pytestmark = pytest.mark.filterwarnings("ignore::gpm_tf.ProtectionWarning")


@pytest.mark.parametrize("name", ["gpm", "trgp", "covariance"])
def test_the_body_steps_further_by_the_tasks_gain_and_the_head_does_not(name):
    method, images = small.new(name), Images(3)
    network = architectures.LeNet((3, 3, 8, 8))
    list(small.learning(method, 2, network, images, epochs=1, learning_rate=0.01))
    body = small.flat(method.network.body.get_weights()).size
    task = images.load(1)
    plain = change_of_one_step(method.step(task), *small.everything(task.train))
    method.gain, method.gain_step = 3.0, 100.0
    found = change_of_one_step(method.step(task), *small.everything(task.train))
    assert np.abs(plain[:body]).max() > 1e-3 and np.abs(plain[body:]).max() > 1e-3
    np.testing.assert_allclose(found[:body], 3 * plain[:body], atol=1e-5)
    np.testing.assert_allclose(found[body:], plain[body:], atol=1e-5)


@pytest.mark.parametrize(("index", "times"), [(0, 1), (2, 2.5)])
def test_the_first_task_has_no_gain_and_each_after_the_second_adds_a_step(index, times):
    task, changes = small.Blobs(3).load(index), []
    for settings in ({}, {"gain": 2, "gain_step": 0.5}):
        method = small.new("gpm", **settings)
        method.build(architectures.MLP((16, 12)), small.Blobs(3).specs(), 0)
        changes.append(change_of_one_step(method.step(task), *small.everything(task.train))[:320])
    assert np.abs(changes[0]).max() > 1e-3
    np.testing.assert_allclose(changes[1], times * changes[0], atol=1e-6)


def test_an_optimizer_that_would_undo_the_gain_is_refused_before_training():
    with pytest.raises(ValueError, match="Use SGD"):
        next(small.learning(small.new("gpm", gain=2), optimizer=keras.optimizers.Adam))
