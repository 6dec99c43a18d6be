import collections
import os
import pickle

import numpy as np
import pytest

from gpm_tf.benchmarks import DataError
from gpm_tf.benchmarks.readers.pickles import read_pickle


@pytest.mark.parametrize("protocol", range(6))
def test_reads_arrays_and_containers(tmp_path, protocol):
    x = np.arange(24).reshape(2, 3, 4)
    content = {
        "arrays": [x, np.asfortranarray(x), x.transpose(1, 0, 2), x.astype(">f4"), x[:0]],
        "names": np.array(["cat", "café"]),
        "scalars": [np.int64(3), np.str_("a"), 2.5],
        "ordered": collections.OrderedDict(a=x),
        "default": collections.defaultdict(list, a=[1]),
    }
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(content, protocol))
    np.testing.assert_equal(read_pickle(tmp_path / "a.pkl", *content), list(content.values()))


def test_reads_an_array_from_python_2(tmp_path):
    (tmp_path / "a.pkl").write_bytes(
        b"\x80\x02}U\x01xcnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b"
        b"\x87R(K\x01K\x02\x85cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff"
        b"\xffJ\xff\xff\xff\xffK\x00tb\x89U\x02\x07\xfftbs."
    )
    assert read_pickle(tmp_path / "a.pkl", "x")[0].tolist() == [7, 255]


def test_never_calls_what_a_file_names(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"x": MakesFolder()}))
    with pytest.raises(DataError, match=r"refers to \w+\.mkdir"):
        read_pickle(tmp_path / "a.pkl", "x")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps({"x": np.array([{}])}), "dtype object"),
        (pickle.dumps({"x": np.zeros(99)})[:-200], "Download it again"),
        (pickle.dumps({"y": 1}), r"dict with x, but holds \['y'\]"),
        (b"<html>Quota exceeded</html>", "Download it again"),
    ],
    ids=["objects", "truncated", "other keys", "web page"],
)
def test_other_files_are_refused(tmp_path, content, message):
    (tmp_path / "a.pkl").write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_pickle(tmp_path / "a.pkl", "x")
