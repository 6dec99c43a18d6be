"""The paper's protocols: which pixels and labels each task gets."""

import pathlib
import tracemalloc

import numpy as np
import pytest

from gpm_tf import benchmarks
from gpm_tf.benchmarks import DataError
from gpm_tf.benchmarks.sample import make_sample
from tests.benchmarks import fakes
from tests.benchmarks.reading import everything

FASHION = pathlib.Path("/usr/share/datasets/fashion-mnist")
SAMPLE = pathlib.Path(make_sample.__file__).with_name("fashion_mnist_sample.npz")


def test_each_mnist_task_reorders_the_normalised_pixels_its_own_way(data):
    positions = np.arange(784)
    x = np.zeros((400, 784), np.uint8)  # Longer than one of the blocks that are scaled at a time.
    x[0::2], x[1::2] = positions // 256, positions % 256
    y = np.arange(400) % 10
    np.savez(data / "mnist.npz", x_train=x, y_train=y, x_test=x[:2], y_test=y[:2])
    benchmark = benchmarks.PermutedMNIST(data)
    orders = []
    for index in range(2):
        high, low = np.rint((everything(benchmark.test_set(index))[0] * 0.3081 + 0.1307) * 255)
        order = (high * 256 + low).astype(int)
        assert sorted(order) == list(positions)
        task, expected = benchmark.load(index), (x[:, order] / 255 - 0.1307) / 0.3081
        np.testing.assert_allclose(everything(task.validation)[0], expected[:40], atol=1e-5)
        np.testing.assert_allclose(everything(task.train)[0], expected[40:], atol=1e-5)
        orders.append(order[:4].tolist())
    # Pinned: a seed means the same tasks on every machine.
    assert orders == [[251, 487, 143, 116], [158, 783, 160, 592]]
    assert [spec.head for spec in benchmark.specs()] == ["shared"] * 10


def test_a_hundred_permuted_tasks_share_their_images():
    benchmark = benchmarks.Quickstart(tasks=100)
    benchmark.prepare()
    tracemalloc.start()
    kept = [(benchmark.load(index), benchmark.test_set(index)) for index in range(100)]
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used / len(kept) < 30_000


def test_the_quickstart_sample_is_small_and_credited():
    benchmark = benchmarks.Quickstart()
    assert (len(benchmark.specs()), len(benchmark.load(0).train)) == (5, 5400)
    assert SAMPLE.stat().st_size < 4_000_000
    assert "Zalando" in SAMPLE.with_name("NOTICE").read_text()


@pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_the_script_makes_the_shipped_sample():
    with np.load(SAMPLE) as shipped:
        np.testing.assert_equal(dict(shipped), make_sample.sample(FASHION))


@pytest.fixture
def numbered_cifar(data):
    """Each image is (its fine label, 0, 255) throughout."""
    y = np.tile(np.arange(100), 4)
    x = np.zeros((400, 32, 32, 3), np.uint8)
    x[..., 0], x[..., 2] = y[:, None, None], 255
    np.savez(data / "cifar100.npz", x_train=x, y_train=y[:, None], x_test=x[:100], y_test=y[:100])
    return data


def test_cifar_tasks_are_runs_of_ten_labels(numbered_cifar):
    benchmark = benchmarks.SplitCIFAR100(numbered_cifar)
    x, y = everything(benchmark.test_set(3))
    expected = [[(30 + label - 125.3) / 63, -123 / 62.1, (255 - 113.9) / 66.7] for label in y]
    np.testing.assert_allclose(x[:, 5, 7], expected, atol=1e-5)
    assert (len(benchmark.load(3).train), len(benchmark.load(3).validation)) == (38, 2)


def test_superclass_tasks_follow_the_coarse_labels(numbered_cifar):
    def fine_labels(order):
        benchmark = benchmarks.CIFAR100Superclass(numbered_cifar, order=order)
        sets = (everything(benchmark.test_set(index))[0] for index in range(20))
        return [np.rint(x[:, 0, 0, 0] * 255).tolist() for x in sets]

    tasks = fine_labels(0)
    assert tasks[0] == [4, 30, 55, 72, 95]
    assert tasks[5] == [22, 39, 40, 86, 87]
    assert tasks[19] == [41, 69, 81, 85, 89]
    assert sorted(np.concatenate(tasks)) == list(range(100))
    for order, first in ((1, 15), (2, 17), (3, 11), (4, 6)):
        reordered = fine_labels(order)
        assert reordered[0] == tasks[first]
        assert sorted(reordered) == sorted(tasks)


def test_each_of_the_five_datasets_has_its_own_images_and_statistics(data):
    fakes.write_notmnist(fakes.write_five_datasets(data), form="pickles")
    benchmark = benchmarks.FiveDatasets(data)
    protocol = [
        ("cifar10", 32, 3, np.array([125.3, 123, 113.9]) / 255, np.array([63, 62.1, 66.7]) / 255),
        ("mnist", 28, 1, 0.1, 0.2752),
        ("svhn", 32, 3, (0.4377, 0.4438, 0.4728), (0.198, 0.201, 0.197)),
        ("fashion_mnist", 28, 1, 0.2190, 0.3318),
        ("notmnist", 32, 1, 0.4254, 0.4501),
    ]
    for index, (name, size, channels, mean, std) in enumerate(protocol):
        pixels, labels = fakes.images(name, 10, 2, size, channels, draw=1)
        canvas, inner = np.zeros((20, 32, 32, 3)), slice(16 - size // 2, 16 + size // 2)
        canvas[:, inner, inner] = pixels / 255
        x, y = everything(benchmark.test_set(index))
        np.testing.assert_allclose(x, (canvas - mean) / std, atol=1e-5, err_msg=name)
        np.testing.assert_array_equal(y, labels)


def test_a_subset_of_the_five_needs_only_its_own_files(data):
    fakes.write_notmnist(fakes.write_mnist(data))
    (data / "notMNIST_small" / "A" / "empty.png").touch()
    benchmark = benchmarks.FiveDatasets(data, datasets=["notmnist", "mnist"])
    with pytest.warns(UserWarning, match="Skipped 1 unreadable image of 101"):
        benchmark.prepare()
    assert [spec.name for spec in benchmark.specs()] == ["notmnist", "mnist"]
    assert sorted(everything(benchmark.test_set(0))[1]) == list(range(10))


def test_missing_notmnist_is_reported_before_anything_is_fetched(data):
    with pytest.raises(DataError, match=r"(?s)notMNIST_small.*notmnist_train\.pkl.*https://"):
        benchmarks.FiveDatasets(data).prepare()
