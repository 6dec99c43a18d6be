import numpy as np
import pytest

from gpm_tf import architectures
from gpm_tf.core.subspace import Moment, Subspace
from gpm_tf.methods.trgp import _SharingRule
from gpm_tf.training.step import cross_entropy
from tests.methods import small
from tests.methods.test_fixed_size import Images

pytestmark = pytest.mark.filterwarnings("ignore::gpm_tf.ProtectionWarning")


def test_a_tasks_basis_is_the_strongest_of_old_and_new_directions():
    old, rule = Subspace(np.eye(5, 2, dtype="f4")[None]), _SharingRule()
    grown = rule.grown(old, Moment("gram", np.diag([1.0, 40, 4, 50, 5])[None]), 0.93, None)
    assert rule.found[0].tolist() == [1, 2, 3]
    np.testing.assert_allclose(np.abs(grown.basis[0]), np.eye(5)[:, [0, 1, 3, 4]], atol=1e-6)


def test_it_learns_within_a_full_memory_and_old_outputs_stay():
    method = small.new("trgp", threshold=1.0)
    tasks = small.learning(method)
    next(tasks)
    before, kernel = small.logits(method, 0), method.kernels[0].numpy()
    next(tasks)
    assert method.chosen == [[[], []], [[0], [0]]]
    np.testing.assert_allclose(small.logits(method, 0), before, atol=1e-5)
    basis, scale = method.memory.basis(method.kernels[0]).numpy(), method.scales[1][0][0].numpy()
    assert np.abs(scale - np.eye(20)).max() > 0.01
    expected = kernel + basis @ (scale - np.eye(20)) @ basis.T @ kernel
    np.testing.assert_allclose(method.substitutes(1)[0][1], expected, atol=1e-5)


def test_training_and_testing_scale_the_same_way():
    method, images = small.new("trgp", threshold=0.9), Images(2)
    options = {"epochs": 1, "learning_rate": 0.05}
    *_, task = small.learning(method, 2, architectures.LeNet((3, 3, 8, 8)), images, **options)
    x, y = small.everything(task.train)
    assert all(method.chosen[1])
    tested = cross_entropy(y, method.model_for(1)(x))
    assert float(method.step(task).loss(x, y)) == pytest.approx(float(tested), rel=1e-5)


def test_no_task_is_chosen_below_the_trust_threshold():
    method = small.new("trgp", trust=0.999)
    list(small.learning(method))
    assert method.chosen[1] == [[], []] and method.footprint()["added_weights"] == 0
