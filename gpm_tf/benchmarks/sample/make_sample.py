"""Makes `fashion_mnist_sample.npz` from the original Fashion-MNIST files.

    python gpm_tf/benchmarks/sample/make_sample.py FOLDER_WITH_THE_FOUR_IDX_GZ_FILES

The sample is the first 600 training and the first 200 test images of each class, unchanged and
in their original order.
"""

from __future__ import annotations

import gzip
import pathlib
import sys

import numpy as np


def read_idx(path: pathlib.Path) -> np.ndarray:
    """Reads a gzipped IDX file of bytes."""
    data = gzip.decompress(path.read_bytes())
    rank = data[3]
    shape = np.frombuffer(data, ">u4", count=rank, offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + 4 * rank).reshape(shape)


def sample(folder: pathlib.Path) -> dict[str, np.ndarray]:
    """Returns the sample's four arrays."""
    arrays = {}
    for split, prefix, per_class in (("train", "train", 600), ("test", "t10k", 200)):
        x = read_idx(folder / f"{prefix}-images-idx3-ubyte.gz")
        y = read_idx(folder / f"{prefix}-labels-idx1-ubyte.gz")
        rows = np.sort(np.concatenate([np.flatnonzero(y == c)[:per_class] for c in range(10)]))
        arrays[f"x_{split}"], arrays[f"y_{split}"] = x[rows], y[rows]
    return arrays


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    target = pathlib.Path(__file__).with_name("fashion_mnist_sample.npz")
    np.savez_compressed(target, allow_pickle=False, **sample(pathlib.Path(sys.argv[1])))
