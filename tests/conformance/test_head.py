"""The incremental head's changes and guards, which every backend has."""

import types

import keras
import numpy as np
import pytest

import gpm_tf
from tests.classes.blobs import blobs, classifier

X, Y = blobs()
on_torch = pytest.mark.skipif(keras.config.backend() != "torch", reason="It is PyTorch's path.")


def test_a_corrected_head_equals_the_one_that_learned_the_right_labels():
    model, head = classifier()
    there, right = (keras.Sequential([model.layers[0], gpm_tf.IncrementalHead(64)]) for _ in "ab")
    gpm_tf.learn_classes(right, X, Y)
    gpm_tf.learn_classes(there, X[60:], Y[60:])
    gpm_tf.learn_classes(model, X[:60], Y[:60] + 10)
    model.predict(X, batch_size=120, verbose=0)
    head.merge(there.layers[-1])
    head.rename({label + 10: label for label in range(6)})
    gpm_tf.learn_classes(model, X[:60], (Y[:60] + 1) % 6)
    gpm_tf.unlearn_examples(model, X[:60], (Y[:60] + 1) % 6)
    found, expected = (one.predict(X, batch_size=120, verbose=0) for one in (model, right))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    threshold = head.calibrate(model, *blobs(draw=1))
    assert np.mean(head.novelty(model, 3 * X[:, ::-1]) > threshold) > 0.9


def test_a_head_of_several_labels_gives_no_answer_after_its_backbone_has_trained(tmp_path):
    model, head = classifier(multi_label=True)
    y = [[label, 6] if label < 3 else [label] for label in Y]
    gpm_tf.learn_classes(model, X, y)
    model.compile("sgd", "binary_crossentropy")
    model.fit(X, y, validation_data=(X, y), batch_size=120, verbose=0)
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    with pytest.raises(ValueError, match="weights have changed"):
        model.predict(X)
    gpm_tf.learn_classes(model, X, correct_only=True, verbose=False)
    assert np.mean((model.predict(X, batch_size=120, verbose=0) > 0.5) == head.indices(y)) > 0.95


class Sheets(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x) // 20

    def __getitem__(self, index):
        return self.x[20 * index :][:20], self.y[20 * index :][:20]


def forms(x, y):
    """Yields the arguments of `evaluate`, in each form that the backend has."""
    sheets = Sheets(x, y)
    yield from [(x, y), (sheets,), ((sheets[i] for i in range(len(sheets))),)]
    if keras.config.backend() == "tensorflow":
        import tensorflow as tf

        yield (tf.data.Dataset.from_tensor_slices((x, y)).batch(20),)
    if keras.config.backend() == "torch":
        import torch

        yield (torch.utils.data.DataLoader(list(zip(x, y, strict=True)), batch_size=20),)


@pytest.mark.filterwarnings("error:These labels")
@pytest.mark.parametrize("names", [np.arange(1, 7), np.array(list("fedcba"))])
def test_evaluate_reads_some_of_the_classes_as_themselves_in_every_form_of_data(names):
    model, head = classifier()
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    gpm_tf.learn_classes(model, X, names[Y])
    x, y = X[Y < 3], names[Y[Y < 3]]
    expected = np.mean(head.classes[model.predict(x, batch_size=20, verbose=0).argmax(1)] == y)
    for data in forms(x, y):
        assert model.evaluate(*data, batch_size=20, verbose=0)[1] == pytest.approx(expected)
    assert expected > 0.95


@pytest.mark.parametrize("compiled", [False, True])
def test_a_head_with_no_classes_does_not_predict(compiled):
    model = classifier()[0]
    model.compile(jit_compile=compiled)
    with pytest.raises(ValueError, match="no classes yet"):
        model.predict(X, verbose=0)


@on_torch
def test_the_matrices_move_to_an_emulated_device_once(monkeypatch):
    """No GPU takes part: a conversion that clones what it did not make stands in for the move."""
    import torch

    moved = []

    def move(value):
        if not any(value is one for one in moved):
            moved.append(value := value.clone())
        return value

    model = classifier()[0]
    gpm_tf.learn_classes(model, X, Y)
    monkeypatch.setattr(
        "gpm_tf.core.backend.base.ops", types.SimpleNamespace(convert_to_tensor=move)
    )
    with torch.inference_mode():
        model(X)
    model(X).sum().backward()
    assert len(moved) == 4  # The random projections, the centre, the kernel and the bias.


@on_torch
def test_pytorch_exports_a_head(tmp_path):
    import torch

    model = classifier()[0]
    gpm_tf.learn_classes(model, X, Y)
    expected = model.predict_on_batch(X[:1])
    model.export(tmp_path / "model.pt2", format="torch", verbose=False)
    found = torch.export.load(tmp_path / "model.pt2").module()(torch.tensor(X[:1]))
    np.testing.assert_allclose(found.detach(), expected, atol=1e-6)
    np.testing.assert_array_equal(model.predict_on_batch(X[:1]), expected)


@on_torch
@pytest.mark.filterwarnings("ignore")  # Those of PyTorch's tracer.
def test_pytorch_exports_a_head_on_few_features_to_onnx(tmp_path):
    pytest.importorskip("onnx")
    runtime = pytest.importorskip("onnxruntime")
    model = classifier()[0]
    gpm_tf.learn_classes(model, 30 * X, Y)
    expected = model.predict_on_batch(30 * X)
    model.export(path := str(tmp_path / "model.onnx"), format="onnx", verbose=False)
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (found,) = session.run(None, {session.get_inputs()[0].name: 30 * X})
    np.testing.assert_allclose(found, expected, atol=1e-4)
