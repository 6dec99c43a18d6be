"""What every benchmark promises."""

import numpy as np
import pytest

from gpm_tf import benchmarks
from gpm_tf.benchmarks import ArrayExamples, DataError
from tests.benchmarks import child, fakes
from tests.benchmarks.reading import everything, task_rows


def task_sequence(data_dir, **settings):
    return benchmarks.TaskSequence([fakes.images(n, 3, 12, 8, 1) for n in "abc"], **settings)


CASES = {
    "PermutedMNIST": fakes.write_mnist,
    "Quickstart": lambda folder: None,
    "SplitCIFAR100": fakes.write_cifar100,
    "CIFAR100Superclass": fakes.write_cifar100,
    "SplitMNIST": fakes.write_mnist,
    "CIFAR100Incremental": fakes.write_cifar100,
    "MiniImageNet": lambda folder: fakes.write_miniimagenet(folder, "cache_pickles"),
    "FiveDatasets": fakes.write_five_datasets,
    "OwnData": lambda folder: fakes.write_own_data(folder, (2, 3, 2)),
    "TaskSequence": lambda folder: None,
}


def build(name, data_dir, **settings):
    maker = task_sequence if name == "TaskSequence" else getattr(benchmarks, name)
    return maker(data_dir=data_dir, **settings)


def test_every_benchmark_is_covered():
    classes = {name: getattr(benchmarks, name) for name in benchmarks.__all__}
    classes = {name: value for name, value in classes.items() if isinstance(value, type)}
    found = {name for name, value in classes.items() if issubclass(value, benchmarks.Benchmark)}
    assert found - {"Benchmark"} == set(CASES)


@pytest.mark.parametrize("name", CASES)
def test_tasks_match_their_specs_are_learnable_and_depend_only_on_the_seed(name, data):
    CASES[name](data)
    benchmark = build(name, data, tasks=3)
    benchmark.prepare()
    assert [spec.index for spec in benchmark.specs()] == [0, 1, 2]

    task = benchmark.load(1)
    assert task.spec == benchmark.specs()[1]
    (x, y), (x_test, y_test) = everything(task.train), everything(benchmark.test_set(1))
    assert (x.dtype, y.dtype, x.shape[1:]) == (np.float32, np.int32, task.spec.input_shape)
    labels = np.arange(task.spec.classes)[-len(benchmark.class_names(1)) :]
    assert set(y) == set(labels)
    np.testing.assert_array_equal(task.train.take(np.array([3, 0, 3]))[0], x[[3, 0, 3]])
    assert task.train.take(np.array([], int))[0].shape == (0, *task.spec.input_shape)

    means = [x[y == label].mean(0) for label in labels]
    distances = [((x_test - mean) ** 2).reshape(len(x_test), -1).sum(1) for mean in means]
    assert (labels[np.argmin(distances, axis=0)] == y_test).mean() > 0.6

    train, validation, test = expected = task_rows(benchmark, 1)
    assert validation
    assert len({*train, *validation, *test}) == len(train) + len(validation) + len(test)
    shorter, reseeded = build(name, data, tasks=2), build(name, data, tasks=2, seed=1)
    assert task_rows(shorter, 1) == expected
    assert task_rows(reseeded, 1) != expected
    assert shorter.fingerprint(1) == benchmark.fingerprint(1) != reseeded.fingerprint(1)
    assert benchmark.fingerprint(0) != benchmark.fingerprint(1)
    with pytest.raises(IndexError):
        shorter.load(2)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("SplitCIFAR100", 10),
        ("CIFAR100Superclass", 20),
        ("MiniImageNet", 20),
        ("FiveDatasets", 5),
        ("TaskSequence", 3),
    ],
)
def test_specs_need_no_files_and_tasks_cannot_exceed_them(name, count):
    specs = build(name, None).specs()
    assert len(specs) == len({spec.head for spec in specs}) == count
    with pytest.raises(DataError, match=f"at most {count}"):
        build(name, None, tasks=count + 1).specs()


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("Quickstart", "tasks", 0),
        ("Quickstart", "tasks", 2.5),
        ("Quickstart", "seed", -1),
        ("PermutedMNIST", "dataset", "cifar10"),
        ("SplitCIFAR100", "validation_share", 5),
        ("CIFAR100Superclass", "order", 5),
        ("FiveDatasets", "datasets", "mnist"),
        ("FiveDatasets", "datasets", ["mnist", "mnist"]),
        ("FiveDatasets", "datasets", ["kmnist"]),
        ("OwnData", "image_size", 1025),
        ("OwnData", "channels", 2),
        ("OwnData", "mean", (0.5, 0.5)),
        ("OwnData", "std", 0),
    ],
)
def test_a_bad_setting_is_named(name, setting, value):
    with pytest.raises(DataError, match=f"`{setting}` must be"):
        build(name, None, **{setting: value})


def test_array_examples():
    x, y = ArrayExamples(np.arange(6).reshape(3, 2), [2, 0, 1]).take(np.array([2, 2, 0]))
    assert (x.tolist(), y.tolist()) == ([[4, 5], [4, 5], [0, 1]], [1, 1, 2])
    assert (x.dtype, y.dtype) == (np.float32, np.int32)
    with pytest.raises(DataError, match="one label each"):
        ArrayExamples(np.zeros((3, 2)), [0, 1])
    with pytest.raises(DataError, match="integers counted from 0"):
        ArrayExamples(np.zeros((2, 2)), [0.5, 1])


def test_local_and_missing_data_import_neither_tensorflow_nor_tfds(data):
    program = f"""
from gpm_tf import benchmarks
benchmarks.PermutedMNIST({str(fakes.write_mnist(data))!r}).prepare()
try:
    benchmarks.SplitCIFAR100().prepare()
except benchmarks.DataError:
    print(sorted({{"tensorflow", "tensorflow_datasets", "gin"}} & set(sys.modules)))
"""
    assert child.run(program).stdout == "[]\n"
