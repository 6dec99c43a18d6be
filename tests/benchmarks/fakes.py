"""Writes tiny, learnable data folders in the real formats. Each `write_*` returns its `data_dir`.

Set GPM_TF_CACHE to a temporary folder before a benchmark reads them, and GPM_TF_OFFLINE to 1 so
that nothing is ever downloaded.
"""

import pickle
import zipfile
import zlib

import numpy as np
from PIL import Image

MINIIMAGENET_FORMS = ("csv", "imagenet", "folders", "split_folders", "cache_pickles", "pickle_pair")


def images(name, classes, per_class, size, channels, draw=0):
    """Returns uint8 images and labels. A class is a 4x4 pattern, fixed by `name`, under noise."""
    patterns = np.random.RandomState(zlib.crc32(name.encode())).rand(classes, 4, 4, channels) > 0.5
    cells = np.arange(size) * 4 // size
    y = np.tile(np.arange(classes), per_class)
    x = (patterns.astype(np.uint8) * 190)[:, cells][:, :, cells][y]
    return x + np.random.RandomState(draw).randint(0, 60, x.shape, np.uint8), y


def save_image(path, pixels):
    """Saves losslessly, whatever the suffix: readers go by content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).save(path, "BMP")


def save_pickle(path, content):
    path.write_bytes(pickle.dumps(content))


def save_classes(folder, x, y, names):
    for i, (pixels, label) in enumerate(zip(x, y, strict=True)):
        save_image(folder / str(names[label]) / f"{i}.png", pixels)


def write_npz(data_dir, name, classes, size, channels, train, test):
    """Writes `NAME.npz` with `train` and `test` images per class."""
    data_dir.mkdir(parents=True, exist_ok=True)
    arrays = {}
    for draw, (split, count) in enumerate((("train", train), ("test", test))):
        x, y = images(name, classes, count, size, channels, draw)
        arrays[f"x_{split}"], arrays[f"y_{split}"] = x[..., 0] if channels == 1 else x, y
    np.savez(data_dir / f"{name}.npz", **arrays)
    return data_dir


def write_mnist(data_dir, train=20, test=5, name="mnist"):
    return write_npz(data_dir, name, 10, 28, 1, train, test)


def write_cifar100(data_dir, train=8, test=2):
    """Serves both CIFAR-100 benchmarks."""
    return write_npz(data_dir, "cifar100", 100, 32, 3, train, test)


def write_svhn(data_dir, train=8, test=2):
    import scipy.io

    data_dir.mkdir(parents=True, exist_ok=True)
    for draw, (split, count) in enumerate((("train", train), ("test", test))):
        x, y = images("svhn", 10, count, 32, 3, draw)
        content = {"X": x.transpose(1, 2, 3, 0), "y": np.where(y, y, 10).astype(np.uint8)[:, None]}
        scipy.io.savemat(data_dir / f"{split}_32x32.mat", content)
    return data_dir


def write_notmnist(data_dir, train=8, test=2, form="folders"):
    """`form` is "folders" or "pickles"."""
    data_dir.mkdir(parents=True, exist_ok=True)
    if form == "folders":
        x, y = images("notmnist", 10, train + test, 28, 1)
        save_classes(data_dir / "notMNIST_small", x, y, "ABCDEFGHIJ")
        return data_dir
    for draw, (split, count) in enumerate((("train", train), ("test", test))):
        x, y = images("notmnist", 10, count, 32, 1, draw)
        content = {"features": x.transpose(0, 3, 1, 2), "labels": y.astype(np.uint8)}
        save_pickle(data_dir / f"notmnist_{split}.pkl", content)
    return data_dir


def write_five_datasets(data_dir, train=8, test=2):
    write_npz(data_dir, "cifar10", 10, 32, 3, train, test)
    write_mnist(data_dir, train, test)
    write_svhn(data_dir, train, test)
    write_mnist(data_dir, train, test, "fashion_mnist")
    return write_notmnist(data_dir, train, test)


def write_miniimagenet(data_dir, form="csv", per_class=6, classes=100, size=12):
    """Writes the same images in one of `MINIIMAGENET_FORMS`. They are resized to 84 on reading."""
    root = data_dir / "miniimagenet"
    root.mkdir(parents=True)
    x, y = images("miniimagenet", classes, per_class, size, 3)
    if form == "pickle_pair":
        cut = classes * (per_class - max(1, per_class // 6))
        for split, rows in (("train", slice(cut)), ("test", slice(cut, None))):
            save_pickle(root / f"{split}.pkl", {"images": list(x[rows]), "labels": list(y[rows])})
        return data_dir
    # As in the real files, the parts' classes are disjoint and not in order.
    order = np.random.RandomState(0).permutation(classes)
    parts = np.split(order, [classes * 64 // 100, classes * 80 // 100])
    for part, labels in zip(("train", "val", "test"), parts, strict=True):
        groups = {f"n{label:08d}": x[y == label] for label in labels}
        if form == "cache_pickles":
            rows = np.arange(len(labels) * per_class).reshape(-1, per_class).tolist()
            content = {
                "image_data": np.concatenate(list(groups.values())),
                "class_dict": dict(zip(groups, rows, strict=True)),
            }
            save_pickle(root / f"mini-imagenet-cache-{part}.pkl", content)
            continue
        lines = ["filename,label"]
        for name, group in groups.items():
            for i, pixels in enumerate(group):
                # ImageNet has more images than the files list: here, every second one is listed.
                file = f"{name}{2 * i + 2:08d}.jpg"
                lines.append(f"{file},{name}")
                if form == "imagenet":
                    folder = data_dir / "imagenet" / "train" / name
                    save_image(folder / f"{name}_{14 * i + 1}.JPEG", 255 - pixels)
                    save_image(folder / f"{name}_{14 * i + 8}.JPEG", pixels)
                else:
                    inner = {"csv": "images", "folders": name, "split_folders": f"{part}/{name}"}
                    save_image(root / inner[form] / file, pixels)
        if form in ("csv", "imagenet"):
            (root / f"{part}.csv").write_text("\n".join(lines) + "\n")
    return data_dir


def write_own_data(data_dir, classes=(2, 3), train=10, test=3, size=32, form="folders"):
    """Writes `task1`, `task2`, ... with so many classes each, as "folders" or "npz"."""
    for number, count in enumerate(classes, 1):
        name = f"task{number}"
        if form == "npz":
            write_npz(data_dir, name, count, size, 3, train, test)
            continue
        for draw, (split, per_class) in enumerate((("train", train), ("test", test))):
            x, y = images(name, count, per_class, size, 3, draw)
            save_classes(data_dir / name / split, x, y, range(count))
    return data_dir


def write_downloads(folder, per_class=6):
    """Writes the files that miniImageNet's and notMNIST's servers have, and returns the folder."""
    root = write_miniimagenet(folder, "cache_pickles", per_class) / "miniimagenet"
    (root / "mini-imagenet-cache-val.pkl").rename(root / "mini-imagenet-cache-validation.pkl")
    with zipfile.ZipFile(root / "notmnist.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in write_notmnist(folder / "notmnist", form="pickles").iterdir():
            archive.write(path, path.name)
    return root
