"""Image files grouped by split and class, and their conversion."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator
from pathlib import Path

from gpm_tf.benchmarks.base import DataError
from gpm_tf.benchmarks.names import display_name, name_key
from gpm_tf.benchmarks.readers import cache, images, listing
from gpm_tf.benchmarks.readers.progress import ProgressBar

SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}

# The files of each class, under its `name_key`.
ClassFiles = dict[str, list[str]]


def split_folders(root: Path) -> dict[str, Path]:
    """Returns those of `train/`, `val/` and `test/` that exist."""
    found = {split: listing.find(root, *names) for split, names in SPLIT_NAMES.items()}
    splits = {split: path for split, path in found.items() if path and path.is_dir()}
    if splits and not any(map(listing.subfolders, splits.values())):
        # Beside `bus/` and `car/`, a `train/` without subfolders is a class.
        return {} if len(listing.subfolders(root)) > len(splits) else splits
    return splits


def class_files(folder: Path) -> ClassFiles:
    """Lists `folder/CLASS/**`. Folders whose names differ only in spelling are one class."""
    classes: ClassFiles = {}
    for path in listing.subfolders(folder):
        files = filter(images.may_be_image, listing.files_under(path))
        classes.setdefault(name_key(path.name), []).extend(files)
    return classes


@dataclasses.dataclass(frozen=True)
class ImageFiles:
    """A data set of image files, listed but not yet read."""

    root: Path
    splits: dict[str, ClassFiles]

    def __post_init__(self) -> None:
        train = self.splits["train"]
        if not train:
            raise DataError(
                f"{self.root} has no class folders to train on. Put the images of each class in "
                "a folder of their own: train/CLASS/IMAGE."
            )
        if empty := [name for name, files in train.items() if not files]:
            raise self._no_images(empty)
        for split, classes in self.splits.items():
            if unknown := [name for name, files in classes.items() if files and name not in train]:
                raise DataError(
                    f"{self.root}: these {split} classes are missing from training: "
                    f"{listing.some(unknown)}. Add training images for them, correct the folder "
                    "names, or remove them."
                )

    @classmethod
    def from_folder(cls, root: Path) -> ImageFiles:
        """Lists `root/{train,val,test}/CLASS/*`, or else `root/CLASS/*`."""
        folders = split_folders(root)
        if folders and "train" not in folders:
            raise DataError(
                f"{root} has {listing.some(f'{path.name}/' for path in folders.values())} but no "
                "train/. Put the training images in train/CLASS/."
            )
        ignored = [p for p in listing.subfolders(root) if folders and p not in folders.values()]
        folders = folders or {"train": root}
        for folder in folders.values():
            ignored += filter(images.has_image_suffix, listing.children(folder))
        if ignored and listing.subfolders(folders["train"]):
            warnings.warn(
                f"{root}: only class folders in train/, val/ and test/ are read. Ignored: "
                f"{listing.some(path.relative_to(root) for path in ignored)}.",
                stacklevel=2,
            )
        return cls(root, {split: class_files(path) for split, path in folders.items()})

    def files(self) -> Iterator[str]:
        """Yields every path."""
        for classes in self.splits.values():
            for files in classes.values():
                yield from files

    def load(self, name: str, size: int, channels: int, bit_depth: int = 16) -> cache.Dataset:
        """Returns the images from the cache, with classes in natural order."""
        counts = [[(c, len(files)) for c, files in s.items()] for s in self.splits.values()]
        return cache.cached(
            name,
            (str(self.root.resolve()), size, channels, *([bit_depth] if bit_depth != 16 else [])),
            listing.stamp(self.root, self.files()) + ascii(counts),
            lambda writer: self._convert(writer, size, channels, bit_depth),
        )

    def _convert(self, writer: cache.Writer, size: int, channels: int, bit_depth: int) -> list[str]:
        names = sorted(self.splits["train"], key=listing.natural_key)
        paths = list(self.files())
        for path in paths:
            images.check_size(path)
        unreadable = []
        title = f"Converting {display_name(self.root.name)}"
        with ProgressBar(desc=title, total=len(paths), unit="image", delay=1) as bar:
            for split, classes in self.splits.items():
                empty = []
                for label, name in enumerate(names):
                    read = 0
                    for path in classes.get(name, []):
                        if (image := images.read_image(path, size, channels, bit_depth)) is None:
                            unreadable.append(path)
                        else:
                            writer.add(split, image[None], [label])
                            read += 1
                        bar.update()
                    if not read:
                        empty.append(name)
                self._report_empty_classes(writer, split, empty)
        if unreadable:
            count = f"{len(unreadable)} unreadable image{'s' if unreadable[1:] else ''}"
            writer.warn(f"Skipped {count} of {len(paths)}: {listing.some(unreadable, 3)}.")
        return names

    def _report_empty_classes(self, writer: cache.Writer, split: str, empty: list[str]) -> None:
        """Warns of the classes that have no readable image in a split, or refuses the split."""
        if empty and split == "train":
            raise self._no_images(empty)
        if len(empty) == len(self.splits["train"]):
            raise DataError(
                f"{self.root} has no readable {split} images. Put them in a folder per "
                f"class, as for training, or remove the {split} folder."
            )
        if empty:
            writer.warn(f"{self.root} has no {split} images of: {listing.some(empty)}.")

    def _no_images(self, names: list[str]) -> DataError:
        return DataError(
            f"{self.root}: these classes are empty, with no readable training image: "
            f"{listing.some(names)}. Add images (JPEG or PNG, for instance) or remove the folders."
        )
