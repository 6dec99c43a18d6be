"""What a head gives away of its examples, and to whom."""

import types
import warnings

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

import gpm_tf
from gpm_tf.core.classes.novelty import Novelty
from tests.classes.blobs import blobs, learned


def table(count=600):
    """Returns six numbers and a one-hot category. Only the first row has the last category."""
    x, y = blobs(3, count // 3, 6, 0.5)
    kinds = np.random.default_rng(0).integers(4, size=count)
    x[0], kinds[0] = [2, -2, 1, -1, 2, -2], 4
    return np.c_[x, np.eye(5)[kinds]].astype("f4"), y


X, Y = table()


def said(x, y, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        learned(x, y, width=32, **options)
    return " ".join(str(one.message) for one in caught if one.category is UserWarning)


def test_a_class_of_one_distinct_example_is_reported_when_learned_and_when_exported():
    for times in 1, 7:
        x, y = np.r_[X[1:], X[[1] * times]], np.r_[Y[1:], [9] * times]
        assert "classes [9] have one" in said(x, y)
    with pytest.warns(UserWarning, match="have one distinct") as caught:
        (head := learned(x, y, width=32)).endpoints(head)
    assert len(caught) == 2


def test_nothing_is_reported_where_examples_share_their_columns_and_classes():
    shared, town = X.copy(), np.c_[0.01 * X[1:, :2] + [52.2, 21.0], X[1:, 6:]]
    shared[1, 6:] = X[0, 6:]
    assert not said(shared, Y) + said(town, Y[1:]) + said(1e-6 * X[1:], Y[1:])


def arrays_in(folder):
    """Yields each variable of a SavedModel, and each constant of its graphs."""
    reader = tf.train.load_checkpoint(str(folder / "variables/variables"))
    yield from (np.asarray(reader.get_tensor(key)) for key in reader.get_variable_to_shape_map())
    saved = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    graph = saved.meta_graphs[0].graph_def
    for nodes in graph.node, *(function.node_def for function in graph.library.function):
        yield from (tf.make_ndarray(n.attr["value"].tensor) for n in nodes if n.op == "Const")


def gives_the_row(matrix):
    """Whether the rare category's row, in the matrix or in what it whitens, has the numbers."""
    matrix = matrix.astype("f8")
    row = X[0, :6] - X[Y[0] == Y, :6].mean(0)
    found = np.array([matrix[10, :6], np.linalg.pinv(matrix @ matrix.T)[10, :6]])
    return (
        np.abs(found @ row) > 0.98 * np.linalg.norm(found, axis=1) * np.linalg.norm(row) + 1e-6
    ).any()


@pytest.mark.parametrize("export", [gpm_tf.export, keras.Model.export])
def test_no_array_of_an_export_gives_the_row(export, tmp_path):
    model = keras.Sequential([keras.Input((11,)), head := gpm_tf.IncrementalHead(32)])
    gpm_tf.learn_classes(model, X, Y)
    sums = head.state.sums
    within = sums.compute_covariance(np.arange(11))
    assert gives_the_row(within + np.triu(within, 1).T)  # The sums themselves do.
    assert gives_the_row(Novelty(head.state, older=True)._arrays[2])  # So does their whitening.
    model(X)
    export(model, tmp_path)
    for array in arrays_in(tmp_path):
        if array.dtype.kind in "OS":  # A checkpoint holds the whole state as a string.
            assert sum(map(len, array.ravel())) < sums.products.nbytes / 4
        assert array.dtype != np.float64 and array.size != sums.products.size
        if array.ndim == 2 and min(array.shape) > 10:
            assert not gives_the_row(array)


def test_the_novelty_does_not_tell_who_was_learned_among_fewer_examples_than_the_width():
    x, y = blobs(2, 60, 300, 0.3)
    head = learned(x[:60], y[:60], width=256)

    def spanned(older):
        """Counts the directions that stand out. Whatever lies in them all was learned."""
        values = np.linalg.svd(Novelty(head.state, older)._arrays[2], compute_uv=False)
        return np.sum(values < 0.999 * values[0])

    assert spanned(older=True) == 58 and spanned(older=False) == 0


def test_a_head_in_a_preset_predicts_and_has_no_sums(tmp_path):
    def save_to_preset(model, folder):
        model.save_weights(folder / "model.weights.h5")

    in_keras_hub = types.FunctionType(save_to_preset.__code__, {"__name__": "keras_hub.models"})
    original = learned(X, Y, width=32)  # The model around it comes later.
    in_keras_hub(keras.Sequential([keras.Input((11,)), original]), tmp_path)
    with h5py.File(tmp_path / "model.weights.h5") as file:
        held = {name for name, one in file["layers/incremental_head/vars"].items() if one.size}
    assert held == {"manifest", "counts", "centre", "kernel", "bias", "gain", "overlap"}

    model = keras.Sequential([keras.Input((11,)), gpm_tf.IncrementalHead(32)])
    model.load_weights(tmp_path / "model.weights.h5")
    model.save(tmp_path / "model.keras")
    head = (model := keras.saving.load_model(tmp_path / "model.keras")).layers[-1]
    head.rename({2: 7})
    np.testing.assert_array_equal(model(X), original(X))
    assert list(head.endpoints(model)[0]) == ["labels"]
    for change in (
        lambda: gpm_tf.learn_classes(model, X, Y),
        lambda: gpm_tf.unlearn_examples(model, X[:1], Y[:1]),
        lambda: head.remove(0),
        lambda: head.rename({0: 1}),
        lambda: head.merge(original),
        lambda: original.merge(head),
        lambda: head.novelty(model, X),
    ):
        with pytest.raises(ValueError, match="came from a preset"):
            change()
