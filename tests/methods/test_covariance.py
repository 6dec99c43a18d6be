import keras
import numpy as np
import pytest

from gpm_tf import architectures
from tests.methods import small
from tests.methods.test_fixed_size import Images, change_of_one_step, gradient

pytestmark = pytest.mark.filterwarnings("ignore::gpm_tf.ProtectionWarning")


def test_the_errors_moment_is_that_of_labels_drawn_from_the_predictions():
    class Many(small.Blobs):
        def examples(self, index, count):
            return super().examples(index, 3000)

    method = small.new("covariance", examples=3000)
    (task,) = small.learning(method, 1, benchmark=Many(2), epochs=1, learning_rate=0.005)
    first, second, head = method.network.model(0).get_weights()
    hidden = np.maximum(np.maximum(small.everything(task.train)[0] @ first, 0) @ second, 0)
    odds = np.exp(hidden @ head)
    chances = odds / odds.sum(axis=1, keepdims=True)
    errors = [(chances - label) @ head.T * (hidden > 0) for label in np.eye(3)]
    expected = sum((e.T * p) @ e for e, p in zip(errors, chances.T, strict=True))
    expected *= 12 / np.trace(expected)
    assert np.linalg.norm(method.errors[1] - expected) < 0.1 * np.linalg.norm(expected)


def test_a_step_is_shrunk_on_both_sides_in_convolutions_and_dense_layers():
    method, images = small.new("covariance", output_weight=5), Images(2)
    network = architectures.LeNet((3, 3, 8, 8))
    list(small.learning(method, 1, network, images, epochs=1, learning_rate=0.01))
    step, (x, y) = method.step(images.load(1)), small.everything(images.load(1).train)
    expected = []
    for kernel, errors in zip(method.kernels, method.errors, strict=True):
        basis = np.array(method.memory.basis(kernel))
        left = np.eye(len(basis)) - basis * np.array(method.memory.importance(kernel)) @ basis.T
        right = np.linalg.inv(np.eye(len(errors)) + 5 * errors)
        raw = gradient(lambda: step.loss(x, y), [kernel]).reshape(len(basis), -1)
        expected.append(left @ raw @ right * len(right) / np.trace(right))
    found = change_of_one_step(step, x, y)[: small.flat(expected).size]
    assert np.abs(found).max() > 0.01
    np.testing.assert_allclose(found, small.flat(expected), atol=1e-4)


def test_mixed_precision_computes_the_same_moments():
    found = []
    for policy in "float32", "mixed_float16":
        keras.config.set_dtype_policy(policy)
        method = small.new("covariance")
        list(small.learning(method, 1, epochs=1, learning_rate=1e-4))
        found.append(small.flat(method.errors))
    np.testing.assert_allclose(*found, atol=0.02)
