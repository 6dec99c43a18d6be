import shutil
import tracemalloc
import unicodedata
import warnings

import numpy as np
import pytest
from PIL import Image

from gpm_tf.benchmarks import DataError, OwnData
from gpm_tf.benchmarks.readers import arrays, images
from tests.benchmarks import fakes
from tests.benchmarks.reading import everything, rows, task_rows

X = np.arange(40, dtype=np.float32).reshape(20, 2)
Y = np.arange(20) % 2


@pytest.mark.filterwarnings("error")
def test_a_messy_folder_reads_like_a_clean_one(data, tmp_path):
    clean = OwnData(fakes.write_own_data(data, [2]))
    task = shutil.copytree(data / "task1", tmp_path / "mes tâches" / "Été 1")
    train, test = (task / "train").rename(task / "Training"), (task / "test").rename(task / "TEST")
    (train / "0").rename(train / unicodedata.normalize("NFD", "Café noir"))
    (test / "0").rename(test / "CAFÉ NOIR ")
    (test / "1").rename(test / "thé")
    tea = (train / "1").rename(train / "Thé")
    (tea / "day 2").mkdir()
    (tea / "19.png").rename(tea / "day 2" / "no suffix")
    (tea / "day 2" / "loop").symlink_to(tea)
    for folder in (task.parent, task, train, tea):
        for junk in (".DS_Store", "._1.png", "Thumbs.db", "desktop.ini", "notes.TXT"):
            (folder / junk).write_text("junk")
        for hidden in ("__MACOSX", ".ipynb_checkpoints", "@eaDir"):
            fakes.save_image(folder / hidden / "a.png", np.zeros((4, 4), np.uint8))
    messy = OwnData(task.parent)
    assert task_rows(messy, 0) == task_rows(clean, 0)
    assert [spec.name for spec in messy.specs()] == ["Été 1"]
    assert messy.class_names(0) == ["café noir", "thé"]


def test_folders_and_npz_files_mix_in_natural_order(data):
    fakes.write_own_data(data, [2, 3], size=20)
    (data / "task1").rename(data / "Task10")
    fakes.write_npz(data, "task2", 3, 20, 3, train=10, test=3)
    (data / "task2.npz").rename(data / "task9.NPZ")
    benchmark = OwnData(data, image_size=16)
    assert [(s.name, s.classes, s.input_shape) for s in benchmark.specs()] == [
        ("task2", 3, (16, 16, 3)),
        ("task9", 3, (16, 16, 3)),
        ("Task10", 2, (16, 16, 3)),
    ]
    assert rows(benchmark.test_set(0)) == rows(benchmark.test_set(1))
    with pytest.raises(DataError, match="at most 3"):
        OwnData(data, tasks=4).specs()


def test_pixels_are_scaled_as_asked(data):
    np.savez(data / "a.npz", x=np.full((20, 4, 4), 51, np.uint8), y=Y)
    benchmark = OwnData(data, image_size=2, mean=(0, 0.1, 0.2), std=0.5)
    np.testing.assert_allclose(
        everything(benchmark.test_set(0))[0][0, 0, 0], (0.4, 0.2, 0), atol=1e-6
    )
    assert OwnData(data, image_size=4, channels=1).specs()[0].input_shape == (4, 4, 1)


@pytest.mark.parametrize("inner", ["train", ""])
def test_without_a_test_folder_each_class_is_split_by_the_seed(data, inner):
    fakes.save_classes(data / "task" / inner, *fakes.images("a", 2, 10, 8, 3), "ab")
    fakes.save_classes(data / "task" / inner, *fakes.images("b", 1, 1, 8, 3), ["rare"])
    train, validation, test = task_rows(OwnData(data), 0)
    assert np.bincount([label for _, label in train]).tolist() == [7, 7, 1]
    assert np.bincount([label for _, label in test]).tolist() == [2, 2]
    assert len({*train, *validation, *test}) == 21
    assert task_rows(OwnData(data, seed=1), 0)[2] != test


def test_a_class_may_be_called_train(data):
    fakes.save_classes(data / "vehicles", *fakes.images("a", 2, 3, 8, 3), ["bus", "train"])
    assert OwnData(data).class_names(0) == ["bus", "train"]


def test_images_outside_the_classes_are_reported(data):
    task = fakes.write_own_data(data, [2]) / "task1"
    (task / "test").rename(task / "holdout")
    (task / "train" / "0" / "0.png").rename(task / "train" / "stray.png")
    with pytest.warns(UserWarning, match=r"Ignored: holdout, train.stray\.png"):
        OwnData(data).prepare()


def test_a_validation_folder_is_used(data):
    fakes.write_own_data(data, [2])
    fakes.save_classes(data / "task1" / "val", *fakes.images("v", 2, 4, 8, 3), range(2))
    assert [len(part) for part in task_rows(OwnData(data), 0)] == [20, 8, 6]


def test_unreadable_images_are_counted_on_every_run(data, monkeypatch):
    folder = fakes.write_own_data(data, [2]) / "task1" / "test" / "0"
    (folder / "empty.jpg").touch()
    (folder / "cut.png").write_bytes((folder / "0.png").read_bytes()[:200])
    (folder / "link.png").symlink_to(data / "gone")
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"Skipped 3 unreadable images of 29: .*cut\.png"):
            assert len(OwnData(data).test_set(0)) == 6
        monkeypatch.setattr(images, "read_image", None)  # The second run must use the cache.


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("task2/train/owl/.keep", "empty.*: owl"),
        ("task2/train/owl/broken.png", "empty.*: owl"),
        ("task2/test/owl/a.png", "test classes are missing from training: owl"),
        ("task3/test/owl/a.png", "no train/"),
        ("task3/a.png", "task3 has no class folders"),
        ("train/owl/a.png", "Give the folder above it"),
        ("task3.npz", r"Cannot read .*task3\.npz"),
    ],
)
def test_a_mistake_in_the_layout_is_named(data, path, message):
    path = fakes.write_own_data(data, train=2, test=1) / path
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    with pytest.raises(DataError, match=message):
        OwnData(data).prepare()


def test_no_tasks(data):
    for data_dir in (None, data):
        with pytest.raises(DataError, match="DIR/TASK/train/CLASS"):
            OwnData(data_dir).prepare()


@pytest.mark.parametrize(
    ("values", "names"),
    [
        ([-7, 1000], ["-7", "1000"]),
        ([0.5, 2.0], ["0.5", "2"]),
        (["v2", "v10"], ["v2", "v10"]),
        ([b"a", "é".encode()], ["a", "é"]),
        ([False, True], ["0", "1"]),
        ([[1, 0], [0, 1]], ["0", "1"]),
    ],
)
def test_npz_labels_take_any_values(data, values, names):
    y = np.array(values)[Y]
    np.savez_compressed(data / "a.npz", X_train=X, y_train=y, X_test=X[1:2], y_test=y[1:2])
    benchmark = OwnData(data)
    assert benchmark.class_names(0) == names
    assert [part.tolist() for part in everything(benchmark.test_set(0))] == [[[2, 3]], [1]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"x": np.where(X == 15, np.nan, X), "y": Y}, "example 7 holds NaN"),
        ({"x": X.astype(float) * 1e300, "y": Y}, "too large for float32"),
        ({"x": X, "y": np.where(Y, np.nan, 0)}, "labels hold NaN"),
        ({"x": X, "y": Y.astype(object)}, "holds Python objects"),
        ({"x": X.astype(str), "y": Y}, "real numbers"),
        ({"x": X, "y": X}, "one class"),
        ({"x": X[:0], "y": Y[:0]}, "at least one example"),
        ({"x": X, "y": Y * 0}, "only the class 0"),
        ({"x": X, "y": np.arange(20)}, "nothing to test on"),
        ({"images": X, "labels": Y}, "it holds: images, labels"),
        ({"x": X, "y": Y, "x_test": X}, "needs the arrays x_test and y_test"),
        ({"x": X, "y": Y, "x_test": X, "y_test": Y + 1}, "missing from training: 2"),
        ({"x": X, "y": Y, "x_test": X[:, :1], "y_test": Y}, "give them one shape"),
        ({"x": X, "y": Y, "x_test": X.astype(np.uint8), "y_test": Y}, "one dtype"),
    ],
)
def test_a_bad_npz_is_refused(data, content, message):
    np.savez(data / "a.npz", **content)
    with pytest.raises(DataError, match=message):
        OwnData(data).prepare()


def test_an_npz_is_never_held_whole(data, monkeypatch):
    x = np.arange(2_000_000, dtype=np.float32).reshape(1000, -1)
    np.savez(data / "a.npz", x=x, y=np.arange(1000) % 2)
    monkeypatch.setattr(arrays, "_CHUNK_VALUES", 50_000)
    tracemalloc.start()
    OwnData(data, standardise=True).prepare()
    batch, labels = OwnData(data, standardise=False).load(0).train.take(np.array([0, 700]))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 4
    numbers = batch[:, 0].astype(int) // 2000
    np.testing.assert_equal((batch, labels), (x[numbers], numbers % 2))


@pytest.mark.parametrize("form", ["folders", "npz"])
def test_the_fingerprint_follows_each_tasks_content(data, tmp_path, form):
    def fingerprints(folder, **settings):
        return np.array([OwnData(folder, **settings).fingerprint(index) for index in range(2)])

    before = fingerprints(fakes.write_own_data(data, form=form))
    assert (fingerprints(shutil.copytree(data, tmp_path / "copy")) == before).all()
    assert (fingerprints(data, mean=0.5) != before).all()
    # The same names and sizes, with other pixels.
    if form == "npz":
        fakes.write_npz(data, "other", 3, 32, 3, train=10, test=3)
        (data / "other.npz").replace(data / "task2.npz")
    else:
        fakes.save_image(data / "task2/train/0/0.png", np.zeros((32, 32, 3), np.uint8))
    assert (fingerprints(data) == before).tolist() == [True, False]


def test_twelve_bit_images_warn_until_their_depth_is_given(data):
    ramp = np.linspace(0, 4095, 1024).astype(np.uint16).reshape(32, 32)
    for name in ("a/0", "a/1", "b/0", "b/1"):
        (data / "scans" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(ramp).save(data / "scans" / f"{name}.png")
    with pytest.warns(UserWarning, match="very dark.*bit_depth=12"):
        OwnData(data).prepare()
    with warnings.catch_warnings(action="error"):
        x, _ = everything(OwnData(data, bit_depth=12, channels=1).test_set(0))
    np.testing.assert_allclose(x[0, ..., 0], ramp / 4095, atol=1 / 500)
    with pytest.raises(DataError, match=r"value 4095.*at least 12"):
        OwnData(data, bit_depth=10).prepare()


def test_arrays_that_are_far_off_scale_and_cannot_be_standardised_warn(data):
    np.savez(data / "a.npz", x=np.full((20, 4, 4), 3000, np.uint16), y=Y)
    with pytest.warns(UserWarning, match="far from 1 in size"):
        OwnData(data).prepare()
    with pytest.raises(DataError, match="`standardise` is for tables"):
        OwnData(data, standardise=True).prepare()
