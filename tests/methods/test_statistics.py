"""An old task's batch-norm statistics follow the weights, without that task's data."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from gpm_tf import architectures, benchmarks, methods
from tests.methods import small
from tests.runner.tiny import Blobs

pytestmark = pytest.mark.filterwarnings("ignore::gpm_tf.ProtectionWarning")


class Normed(architectures.MLP):
    def connect(self, x, widths, make, tap):
        x = keras.layers.BatchNormalization(epsilon=1e-5)(make.dense(widths[0], "dense")(x))
        return tap(0, keras.layers.ReLU()(x))


class Alike(Blobs):
    """The tasks' inputs share a large mean, as images do, and differ in their classes."""

    def examples(self, index, count):
        x, y = small.everything(super().examples(index, count))
        return benchmarks.ArrayExamples(x + 4, y)


class Doubling(methods.Finetune):
    """A method of the user's own, which overrides `train` as docs/methods.md says."""

    def train(self, task, trainer):
        super().train(task, trainer)
        self.network.body.weights[0].assign(2 * self.network.body.weights[0])


def new(name):
    # Penalties and thresholds are low, so that the weights move under the first task.
    settings = {"apd": {"drift": 0, "l1": 0.02}, "gpm": {"max_rank": 1}, "trgp": {"max_rank": 1}}
    return Doubling() if name == "own" else small.new(name, **settings.get(name, {}))


def first_tasks_kernel(method):
    substitutes = method.substitutes(0) if method.needs_identity else []
    kernel = method.network.body.weights[0]
    return np.array(next((value for weight, value in substitutes if weight is kernel), kernel))


def stored(method):
    return method.get_state()["network"]["statistics"]["task_0"]


# GEM stands for A-GEM too. The others that store statistics inherit `train`.
@pytest.mark.parametrize("name", ["gpm", "trgp", "apd", "ewc", "gem", "er_res", "own"])
def test_the_first_tasks_statistics_follow_the_weights(name, tmp_path):
    method, network, alike = new(name), Normed((16,)), Alike(2)
    tasks = small.learning(method, 2, network, alike)
    x, _ = small.everything(next(tasks).train)
    stale = stored(method)
    method.model_for(0)(x)  # A model that exists already has to follow too.
    next(tasks)
    hidden = x @ first_tasks_kernel(method)

    def error(mean, variance):
        """How far the normalised values are from those with statistics measured again."""
        again = (hidden - hidden.mean(0)) / hidden.std(0)
        return np.sqrt(np.mean(((hidden - mean) / np.sqrt(variance) - again) ** 2))

    mean, variance = stored(method)
    if method.shields_inputs:  # The new task is unlike the old, and tells nothing of its drift.
        np.testing.assert_array_equal([mean, variance], stale)
    else:
        assert error(*stale) > 0.05 and error(mean, variance) < 0.5 * error(*stale)

    scale, offset = method.network.norms[0].get_weights()[:2]
    features = np.maximum((hidden - mean) / np.sqrt(variance + 1e-5) * scale + offset, 0)
    expected = features @ method.network.model(0).get_weights()[-1]
    restored = new(name)
    restored.build(network, alike.specs(), 0)
    restored.set_state(method.get_state())
    found = [method.model_for(0)(x), restored.model_for(0)(x)]
    if name in ("gpm", "apd"):  # TRGP is served as APD is.
        method.export(tmp_path / "export")
        served = tf.saved_model.load(str(tmp_path / "export"))
        found.append(served.serve_task_0(x))
    for logits in found:
        np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_under_gpm_the_statistics_of_a_task_like_the_new_one_follow_the_weights():
    class Repeated(Alike):
        def examples(self, index, count):
            x, y = small.everything(super().examples(0, count))
            return benchmarks.ArrayExamples(x, (y + index) % (y.max() + 1))

    method = new("gpm")
    tasks = small.learning(method, 2, Normed((16,)), Repeated(2))
    x, _ = small.everything(next(tasks).train)
    stale = stored(method)[1]
    next(tasks)
    truth = (x @ first_tasks_kernel(method)).var(0)
    assert np.abs(stored(method)[1] - truth).max() < 0.3 * np.abs(stale - truth).max()
