import shutil

import numpy as np
import pytest
from PIL import Image

from gpm_tf.benchmarks import DataError, MiniImageNet
from gpm_tf.benchmarks.readers.split_files import read_rows
from tests.benchmarks import fakes
from tests.benchmarks.reading import everything, task_rows

pytestmark = pytest.mark.filterwarnings("ignore:.*classes instead of 100")


@pytest.mark.parametrize("form", fakes.MINIIMAGENET_FORMS)
def test_every_form_gives_the_protocols_task(data, form):
    benchmark = MiniImageNet(fakes.write_miniimagenet(data, form, per_class=2), seed=37)
    benchmark.prepare()
    if form != "pickle_pair":
        order = np.random.RandomState(37).permutation(100)[95:]
        assert benchmark.class_names(19) == [f"n{label:08d}" for label in order]
    task, test = benchmark.load(19), benchmark.test_set(19)
    assert (len(task.train), len(task.validation), len(test)) == (4, 1, 5)
    parts = [everything(examples) for examples in (task.train, task.validation, test)]
    x, y = (np.concatenate(part) for part in zip(*parts, strict=True))
    found = np.rint((x * (0.229, 0.224, 0.225) + (0.485, 0.456, 0.406)) * 255).astype(np.uint8)

    pixels, labels = fakes.images("miniimagenet", 100, 2, 12, 3)
    for label, source in enumerate(np.random.RandomState(37).permutation(100)[95:]):
        originals = map(Image.fromarray, pixels[labels == source])
        expected = {im.resize((84, 84), Image.Resampling.BILINEAR).tobytes() for im in originals}
        assert {image.tobytes() for image in found[y == label]} == expected


def test_pooled_forms_agree_on_the_test_images(data):
    results = []
    for form in ("csv", "split_folders", "cache_pickles"):
        fakes.write_miniimagenet(data / form, form, per_class=12, classes=10)
        results.append(task_rows(MiniImageNet(data / form / "miniimagenet", tasks=2), 1))
    assert results[0] == results[1] == results[2]
    assert len(results[0][2]) == 10
    assert (
        task_rows(MiniImageNet(data / "csv", tasks=2, seed=5, class_seed=0), 1)[2] == results[0][2]
    )


def test_the_seed_deals_the_classes_unless_a_class_seed_or_a_stored_run_does(data):
    fakes.write_miniimagenet(data, "cache_pickles", per_class=2, classes=10)

    def dealt(seed):
        return [f"n{label:08d}" for label in np.random.RandomState(seed).permutation(10)[:5]]

    free, given = MiniImageNet(data, 5, 2), MiniImageNet(data, 5, 2, class_seed=6)
    free.follow(free.fingerprint(0))
    assert (free.class_names(0), given.class_names(0)) == (dealt(5), dealt(6))
    stored = MiniImageNet(data, 5, 2, class_seed=37).fingerprint(0)
    for benchmark in (free, given):
        benchmark.follow(stored)
    assert (free.class_names(0), given.class_names(0)) == (dealt(37), dealt(6))
    assert free.fingerprint(0) == stored


def test_the_usual_downloads_name_for_the_validation_part_is_read(data):
    root = fakes.write_miniimagenet(data, "cache_pickles", classes=10) / "miniimagenet"
    expected = task_rows(MiniImageNet(data, tasks=2), 1)
    (root / "mini-imagenet-cache-val.pkl").rename(root / "mini-imagenet-cache-validation.pkl")
    assert task_rows(MiniImageNet(data, tasks=2), 1) == expected


def test_folders_with_the_same_classes_keep_their_split(data):
    for split, count in (("train", 2), ("val", 1), ("test", 4)):
        x, y = fakes.images(split, 5, count, 8, 3)
        fakes.save_classes(data / "mini-ImageNet" / split, x, y, "abcde")
    assert [len(part) for part in task_rows(MiniImageNet(data, tasks=1), 0)] == [14, 1, 20]


def test_imagenet_may_lie_elsewhere(data, tmp_path):
    fakes.write_miniimagenet(data, "imagenet", classes=5)
    expected = task_rows(MiniImageNet(data, tasks=1), 0)
    elsewhere = shutil.move(data / "imagenet", tmp_path / "elsewhere")
    with pytest.raises(DataError, match="lacks 18 of the images"):
        MiniImageNet(data, tasks=1).prepare()
    assert task_rows(MiniImageNet(data, tasks=1, imagenet_dir=elsewhere), 0) == expected


def test_too_few_classes(data):
    fakes.write_miniimagenet(data, "pickle_pair", classes=12)
    with pytest.warns(UserWarning, match="12 classes instead of 100"):
        MiniImageNet(data, tasks=2).prepare()
    with pytest.raises(DataError, match="enough for 2 tasks"):
        MiniImageNet(data).prepare()


@pytest.mark.parametrize(
    ("form", "name"),
    [
        ("csv", "val.csv"),
        ("cache_pickles", "mini-imagenet-cache-val.pkl"),
        ("pickle_pair", "test.pkl"),
    ],
)
def test_a_missing_file_is_named(data, form, name):
    (fakes.write_miniimagenet(data, form, classes=5) / "miniimagenet" / name).unlink()
    with pytest.raises(DataError, match=f"but not {name}"):
        MiniImageNet(data).prepare()


def test_missing_data_lists_the_forms(data):
    fakes.write_own_data(data, [2] * 6, train=1, test=1)  # Other data must not pass for it.
    for data_dir in (None, data):
        with pytest.raises(DataError, match=r"(?s)train\.csv.*cache-val\.pkl.*image-net\.org"):
            MiniImageNet(data_dir).prepare()


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("filename,label\r\né.jpg,n1\r\nb.jpg,n2\r\n", "utf-8-sig"),
        ("filename,label\ré.jpg,n1\rb.jpg,n2", "cp1252"),
        ("Label\tFile name\nn1\té.jpg\nn2\tb.jpg\n", "utf-16"),
        ('sep=;\nSplit\n\n;filename;label\n0; "é.jpg" ;n1\n;;\n1;b.jpg;n2;\n', "utf-8"),
        ("filename,label\né.jpg,n1\nfilename,label\né.jpg,n1\nb.jpg,n2\n", "utf-8"),
    ],
)
def test_split_files_as_editors_save_them(tmp_path, text, encoding):
    (tmp_path / "train.csv").write_bytes(text.encode(encoding))
    assert read_rows(tmp_path / "train.csv") == [("é.jpg", "n1"), ("b.jpg", "n2")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg,n1\n", "no header"),
        ("filename,label\n", "lists no images"),
        ("filename,label\na.jpg,n1\nb.jpg\n", "line 3"),
    ],
)
def test_a_bad_split_file_is_refused(tmp_path, text, message):
    (tmp_path / "train.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        read_rows(tmp_path / "train.csv")
