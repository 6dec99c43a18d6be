import numpy as np
import pytest

from gpm_tf.benchmarks import DataError, TaskSequence
from tests.benchmarks.reading import everything, rows, task_rows

X = np.arange(60, dtype=np.float32).reshape(20, 3)
Y = np.arange(20) % 3


@pytest.fixture
def tf():
    import tensorflow

    return tensorflow


def test_given_sets_are_used_as_they_are():
    names = np.array(["cat", "dog", "owl"], object)[Y]
    task = {"name": "pets", "train": (X, names), "validation": (X[:2], names[:2])}
    benchmark = TaskSequence([{**task, "test": ([[1, 2, 3]], ["owl"])}])
    np.testing.assert_equal(everything(benchmark.load(0).train), (X, Y))
    np.testing.assert_equal(everything(benchmark.test_set(0)), ([[1, 2, 3]], [2]))
    assert benchmark.specs()[0].name == "pets"


def test_a_shared_head_matches_classes_by_value():
    later = {"train": (X[Y > 0], Y[Y > 0]), "test": (X[2:3], Y[2:3])}
    shared = TaskSequence([(X, Y), later], shared_head=True)
    assert [(spec.head, spec.classes) for spec in shared.specs()] == [("shared", 3)] * 2
    assert everything(shared.test_set(1))[1].tolist() == [2]
    assert everything(TaskSequence([(X, Y), later]).test_set(1))[1].tolist() == [1]
    with pytest.raises(DataError, match="task_1 also has: 0"):
        TaskSequence([later, (X, Y)], shared_head=True).prepare()


def test_the_fingerprint_follows_inputs_and_labels():
    tasks = [(X, Y), (X.copy(), list(Y)), (X + 1, Y), (X, Y[::-1])]
    same, copy, *others = (TaskSequence([task]).fingerprint(0) for task in tasks)
    assert same == copy
    assert same not in others


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ([], "one entry per task"),
        ((X, Y), "expected a pair"),
        ([{"train": (X, Y), "tests": (X, Y)}], "has the keys"),
        ([([[1], [1, 2]], [0, 1])], "differ in shape"),
        ([(X, Y), (X[:, :2], Y)], "give them one shape"),
        ([(X + np.inf, Y)], "example 0 holds NaN, infinity"),
        ([(X[:2], ["a", None])], "none missing"),
    ],
)
def test_bad_arrays_are_refused(tasks, message):
    with pytest.raises(DataError, match=message):
        TaskSequence(tasks).prepare()


def test_a_dataset_gives_the_same_task_however_it_is_batched_or_shuffled(tf):
    plain = tf.data.Dataset.from_tensor_slices((X, Y))
    one_hot = plain.map(lambda x, y: (x, tf.one_hot(y, 3)))
    reference = TaskSequence([plain])
    task = reference.load(0)
    expected = sorted(zip(map(bytes, X), Y, strict=True))
    assert rows(task.train, task.validation, reference.test_set(0)) == expected
    for dataset in (
        plain.shuffle(20, seed=1).batch(7),
        plain.batch(4, drop_remainder=True),
        one_hot,
        one_hot.batch(3),
    ):
        benchmark = TaskSequence([dataset])
        assert task_rows(benchmark, 0) == task_rows(reference, 0)
        assert benchmark.fingerprint(0) == reference.fingerprint(0)


def test_bad_datasets_are_refused(tf):
    plain = tf.data.Dataset.from_tensor_slices((X, Y))
    for dataset, message in (
        (plain.repeat(), "never ends"),
        (plain.take(0), "is empty"),
        (plain.map(lambda x, y: {"image": x, "label": y}), r"\(input, label\) pairs"),
        (plain.map(lambda x, y: (x[: y + 1], y)), "pad them"),
    ):
        with pytest.raises(DataError, match=message):
            TaskSequence([dataset]).prepare()
