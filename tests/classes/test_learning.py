"""The models, data and labels that `learn_classes` takes, and those that it refuses."""

import itertools
import tracemalloc

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import gpm_tf
from tests.classes.blobs import accuracy, blobs, classifier

X, Y = blobs()
NAMES = np.array(["ant", "bee", "cat", "doe", "éel", "蛙"])


def batches(y):
    return [(X[i : i + 50], y[i : i + 50]) for i in range(0, len(X), 50)]


class Sheets(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return batches(NAMES[Y])[index]


FORMS = {
    "arrays": lambda: (X, NAMES[Y]),
    "lists": lambda: (X.tolist(), NAMES[Y].tolist()),
    "a list of examples": lambda: (list(X), NAMES[Y]),
    "tensors": lambda: (tf.constant(X), tf.constant(NAMES[Y])),
    "pandas": lambda: (pd.DataFrame(X), pd.Series(NAMES[Y], dtype="category")),
    "a column": lambda: (X, NAMES[Y][:, None]),
    "a pair": lambda: ((X, NAMES[Y]),),
    "batches": lambda: (batches(NAMES[Y]),),
    "a generator": lambda: ((batch for batch in batches(NAMES[Y])),),
    "tf.data": lambda: (tf.data.Dataset.from_tensor_slices((X, NAMES[Y], Y)).batch(50),),
    "a PyDataset": lambda: (Sheets(),),
}


@pytest.fixture(scope="module")
def expected():
    head = gpm_tf.IncrementalHead(32)
    gpm_tf.learn_classes(head, X, Y)
    return head(X)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_teaches_an_unbuilt_model_the_same(form, expected):
    model = keras.Sequential([keras.layers.Flatten(), head := gpm_tf.IncrementalHead(32)])
    gpm_tf.learn_classes(model, *FORMS[form]())
    assert head.classes.tolist() == NAMES.tolist()
    np.testing.assert_allclose(model(X), expected, atol=1e-4)


@pytest.mark.parametrize("xla", [False, True])
def test_predict_and_evaluate_follow_the_classes_as_they_grow(xla):
    model, head = classifier()
    model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"], jit_compile=xla)
    for new in [5], [0, 3]:
        gpm_tf.learn_classes(model, X[np.isin(Y, new)], 10 * Y[np.isin(Y, new)])
        seen = np.isin(10 * Y, head.classes)
        x, y = X[seen], 10 * Y[seen]
        assert (head.classes[model.predict(x, batch_size=20, verbose=0).argmax(-1)] == y).all()
        assert model.evaluate(x, head.indices(y), batch_size=20, verbose=0)[1] == 1
    with pytest.raises(ValueError, match="no class 7"):
        head.indices([0, 7])


def test_a_model_may_have_named_inputs_and_another_output():
    inputs = {name: keras.Input((4,), name=name) for name in "ab"}
    joined, head = keras.ops.concatenate(list(inputs.values()), 1), gpm_tf.IncrementalHead(32)
    model = keras.Model(inputs, {"size": keras.layers.Dense(1)(joined), "kind": head(joined)})
    gpm_tf.learn_classes(model, {"a": X[:, :4], "b": X[:, 4:]}, Y)
    assert accuracy(head, head, X, Y) > 0.95


def test_a_subclassed_model_may_trace_its_own_call_and_use_mixed_precision():
    keras.config.set_dtype_policy("mixed_float16")

    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.head = keras.layers.Dense(12), gpm_tf.IncrementalHead(32)

        @tf.function(autograph=False)
        def call(self, x):
            return self.head(self.dense(x))

    gpm_tf.learn_classes(model := Own(), X, Y)
    assert accuracy(model, model.head, X, Y) > 0.95 and model(X).dtype == tf.float32


def test_raw_text_goes_through_the_models_own_vectorizer():
    words = keras.layers.TextVectorization(output_mode="count", vocabulary=["hi", "bye", "now"])
    model = keras.Sequential([words, head := gpm_tf.IncrementalHead(32)])
    gpm_tf.learn_classes(model, ["hi", "hi now", "bye", "bye now"], ["in", "in", "out", "out"])
    assert accuracy(model, head, tf.constant(["now bye bye", "hi you"]), ["out", "in"]) == 1


def test_batches_of_many_lengths_share_their_traces(caplog, rng):
    lengths = []

    def average(x):
        lengths.append(x.shape[1])
        return tf.reduce_mean(x, axis=1)

    model = keras.Sequential(
        [keras.Input((None, 3)), keras.layers.Lambda(average, (3,)), gpm_tf.IncrementalHead(8)]
    )
    gpm_tf.learn_classes(model, [(rng.normal(size=(2, n, 3)), [0, 1]) for n in range(1, 9)])
    assert len(lengths) <= 3
    for _ in range(6):
        gpm_tf.learn_classes(model, np.ones((1, 2, 3)), [0])
    assert "retracing" not in caplog.text


def test_replicas_predict_what_one_device_does(mirrored, expected):
    with mirrored.scope():
        model = keras.Sequential([keras.Input((8,)), gpm_tf.IncrementalHead(32)])
    for part in Y < 3, Y >= 3:
        gpm_tf.learn_classes(model, X[part], Y[part])
        found = model.predict(X, batch_size=60, verbose=0)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_ram_does_not_grow_with_the_examples(rng):
    def peak(count):
        stream = ((rng.normal(size=(1000, 50)), np.arange(1000) % 3) for _ in range(count))
        tracemalloc.start()
        gpm_tf.learn_classes(gpm_tf.IncrementalHead(32), stream)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(40) < 1.3 * peak(4)


def spoiled(value):
    x = X.copy()
    x[77, 2] = value
    return x


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: (spoiled(np.nan), NAMES[Y]), "NaN or infinity for example 77"),
        (lambda: (spoiled(np.inf), NAMES[Y]), "NaN or infinity for example 77"),
        (lambda: (X, NAMES[Y][:-1]), "120 inputs and 119 labels"),
        (lambda: (X[:-1], NAMES[Y]), "119 inputs and 120 labels"),
        (lambda: (iter([(X, NAMES[Y]), (X, NAMES)]),), "120 inputs and 6 labels"),
        (lambda: (X, Y), "so far are strings.*Pass strings"),
        (lambda: (X[:2], ["ant", 1]), "all numbers or all strings"),
        (lambda: (X[:2], ["ant", None]), "missing"),
        (lambda: (X[:2], [1.0, np.nan]), "label is NaN"),
        (lambda: (X, np.eye(6)[Y]), "one-hot"),
        (lambda: (X,), "no labels"),
        (lambda: (X[:0], []), "empty"),
        (lambda: (X[:, :5], NAMES[Y]), "shape"),
        (lambda: (iter(batches(Y)), Y), "arrays only"),
        (lambda: (itertools.cycle(batches(NAMES[Y])),), "never ends"),
    ],
)
def test_bad_data_is_named_and_leaves_the_head_as_it_was(data, message):
    model, head = classifier(width=8)
    model.run_eagerly = True
    gpm_tf.learn_classes(model, X, NAMES[Y])
    state, before = head.state, model(X)
    with pytest.raises(ValueError, match=message):
        gpm_tf.learn_classes(model, *data(), batch_size=50)
    assert head.state is state and head.counts.sum() == 120
    np.testing.assert_array_equal(model(X), before)


def test_a_stream_that_may_never_end_needs_steps(monkeypatch):
    monkeypatch.setattr("gpm_tf.core.recording.batches.MAX_UNKNOWN_BATCHES", 2)
    head = gpm_tf.IncrementalHead(8)
    with pytest.raises(ValueError, match="`steps`"):
        gpm_tf.learn_classes(head, iter(batches(Y)))
    gpm_tf.learn_classes(head, iter(batches(Y)), steps=9)
    assert head.counts.sum() == 120


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (lambda head: [keras.layers.Dense(3)], "must end in one IncrementalHead, but it has 0"),
        (lambda head: [head, keras.layers.Softmax()], "Remove what follows"),
        (lambda head: [keras.layers.Reshape((2, 4)), head], "pooling or Flatten"),
    ],
)
def test_a_model_must_end_in_the_head(layers, message):
    with pytest.raises(ValueError, match=message):
        gpm_tf.learn_classes(keras.Sequential(layers(gpm_tf.IncrementalHead(8))), X, Y)


@pytest.mark.parametrize("xla", [False, True])
def test_a_head_with_no_classes_does_not_answer_in_a_compiled_function(xla):
    model = classifier()[0]
    compiled = tf.function(model, jit_compile=xla, autograph=False)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"no.classes.yet"):
        compiled(X)
    gpm_tf.learn_classes(model, X, Y)
    np.testing.assert_allclose(compiled(X), model(X), atol=1e-5)


@pytest.mark.parametrize("name", ["width", "penalty", "seed", "priors"])
def test_a_wrong_setting_is_named(name):
    with pytest.raises(ValueError, match=name):
        gpm_tf.IncrementalHead(**{name: -1})
