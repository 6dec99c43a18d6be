"""A head answers only from the backbone, the columns and the labels that it learned."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import gpm_tf
from tests.classes.blobs import accuracy, blobs, classifier, learned

X, Y = blobs()
pytestmark = pytest.mark.filterwarnings("error:These (answers|labels)")


def compiled(y, x=X):
    model, head = classifier()
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"], run_eagerly=True)
    gpm_tf.learn_classes(model, x, y)
    return model, head


def test_a_backbone_that_has_trained_gives_no_answer_until_the_head_is_corrected(tmp_path):
    model, _ = compiled(Y)
    model.fit(X, Y, validation_data=(X, Y), batch_size=120, verbose=0)
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    outer = keras.Sequential([model, keras.layers.Identity()])
    for ask in model.predict, model.predict_on_batch, outer.predict, lambda x: model.evaluate(x, Y):
        with pytest.raises(ValueError, match="correct_only=True"):
            ask(X)
    with pytest.raises(ValueError, match="correct_only=True"):
        gpm_tf.unlearn_examples(model, X, Y)
    gpm_tf.learn_classes(model, X, correct_only=True, verbose=False)
    assert accuracy(model, model.layers[-1], X, Y) > 0.95
    assert outer.predict_on_batch(X).shape == (120, 6)
    with pytest.warns(UserWarning, match="cannot be taken back exactly"):
        gpm_tf.unlearn_examples(model, X[:1], Y[:1])


def test_lora_counts_as_a_change_only_when_it_changes_the_features(tmp_path):
    model, _ = compiled(Y)
    (dense := model.layers[0].get_layer("dense")).enable_lora(2)
    model.predict_on_batch(X)
    dense.lora_kernel_b.assign(np.full((2, 12), 0.1))
    with pytest.raises(ValueError, match="weights have changed"):
        model.predict_on_batch(X)
    gpm_tf.learn_classes(model, X, correct_only=True, verbose=False)
    model.save(tmp_path / "model.keras")  # Keras merges the factors into the kernel.
    loaded = keras.saving.load_model(tmp_path / "model.keras", compile=False)
    np.testing.assert_allclose(loaded.predict_on_batch(X), model(X), atol=1e-5)


@pytest.mark.parametrize(
    ("make", "old", "new"),
    [
        (lambda: keras.layers.TextVectorization(3, output_mode="count"), ["a", "b b"], ["c", "d"]),
        (lambda: keras.layers.Discretization(num_bins=2), [[1.0], [2.0]], [[7.0], [9.0]]),
    ],
)
def test_a_layer_that_is_adapted_again_is_refused(make, old, new, tmp_path):
    old, new, layer = tf.constant(old), tf.constant(new), make()
    layer.adapt(old)
    inputs = keras.Input(old.shape[1:], dtype=old.dtype.name)
    gpm_tf.learn_classes(
        model := keras.Sequential([inputs, layer, gpm_tf.IncrementalHead(8)]), old, [0, 1]
    )
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    model.layers[-1].check_current(model)
    model.layers[0].adapt(new)
    for ask in model.predict, lambda x: gpm_tf.learn_classes(model, x, [2, 3]):
        with pytest.raises(ValueError, match="vocabulary of the backbone has changed"):
            ask(new)


def test_the_old_h5_format_is_refused_once_there_are_classes_to_lose(tmp_path):
    classifier()[0].save(tmp_path / "empty.h5")
    with pytest.raises(ValueError, match="cannot hold an IncrementalHead's classes"):
        compiled(Y)[0].save(tmp_path / "model.h5")


def test_a_clone_does_not_start_afresh(tmp_path):
    model, head = compiled(Y)
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    clone.save(tmp_path / "clone.keras")
    clone = keras.saving.load_model(tmp_path / "clone.keras")
    with pytest.raises(ValueError, match=r"head\.merge"):
        gpm_tf.learn_classes(clone, X[:1], [6])
    clone.layers[-1].merge(head)
    gpm_tf.learn_classes(clone, X[:1], [6])
    assert len(clone.layers[-1].classes) == 7


def test_a_tables_columns_are_matched_by_name(tmp_path):
    table = pd.DataFrame(X, columns=list("abcdefgh"))
    model, _ = compiled(Y[Y < 2], table[Y < 2])
    model.save(tmp_path / "model.keras")
    model, turned = keras.saving.load_model(tmp_path / "model.keras"), table.iloc[:, ::-1]
    gpm_tf.learn_classes(model, turned[Y == 2], Y[Y == 2])
    gpm_tf.learn_classes(model, [(turned[Y > 2], Y[Y > 2])])
    assert np.mean(model.predict(turned, verbose=0).argmax(1) == Y) > 0.95
    assert model.evaluate(turned, Y, verbose=0)[1] > 0.95
    with pytest.raises(ValueError, match=r"Missing: \['a'\]. Unknown: \['z'\]"):
        model.predict(table.rename(columns={"a": "z"}))


def test_evaluate_takes_the_users_own_labels_or_says_why_not():
    model, head = compiled(Y + 1)
    for y in Y + 1, head.indices(Y + 1):
        assert model.evaluate(X, y, batch_size=120, verbose=0)[1] > 0.95
    places = head.indices(Y[Y > 0] + 1)
    assert model.evaluate(X[Y > 0], places, batch_size=120, verbose=0)[1] > 0.95
    with pytest.warns(UserWarning, match="read as classes"):
        assert model.evaluate(X[Y < 5], Y[Y < 5] + 1, batch_size=120, verbose=0)[1] > 0.95
    with pytest.raises(ValueError, match="no class 7"):
        model.evaluate(X, Y + 2)
    with pytest.raises(ValueError, match="no class 7"):
        model.evaluate(tf.data.Dataset.from_tensors((X, Y + 2)))
    last = np.argsort(-Y)  # Only the last of 20 batches show these to be places.
    data = tf.data.Dataset.from_tensor_slices((X[last], head.indices(Y[last] + 1))).batch(6)
    assert model.evaluate(data, verbose=0)[1] > 0.95
    head.rename(dict(zip(range(1, 7), "fedcba", strict=True)))
    assert model.evaluate(X, np.array(list("fedcba"))[Y], batch_size=120, verbose=0)[1] > 0.95


def test_a_generator_that_runs_only_once_loses_no_batch_to_the_look_at_its_labels():
    model, _ = compiled(Y + 1)
    once, steps = zip(np.split(X, 12), np.split(Y + 1, 12), strict=True), []
    specs = tf.TensorSpec([None, 8]), tf.TensorSpec([None], tf.int64)
    data = tf.data.Dataset.from_generator(lambda: once, output_signature=specs)
    count = keras.callbacks.LambdaCallback(on_test_batch_end=lambda step, logs: steps.append(step))
    assert model.evaluate(data, callbacks=[count], verbose=0)[1] > 0.95 and len(steps) == 12


@pytest.mark.parametrize("named", [False, True])
def test_the_heads_labels_are_found_among_those_of_several_outputs(named):
    inputs, head = keras.Input((8,)), gpm_tf.IncrementalHead(32)

    def both(size, kind):
        return {"size": size, "kind": kind} if named else (size, kind)

    model = keras.Model(inputs, both(keras.layers.Dense(1)(inputs), head(inputs)))
    gpm_tf.learn_classes(model, X, Y + 1)
    model.compile(loss=both("mse", "sparse_categorical_crossentropy"), run_eagerly=True)
    x, y = X[Y < 3], both(X[Y < 3, :1], Y[Y < 3] + 1)
    expected = -np.log(np.array(head(x))[np.arange(60), Y[Y < 3]]).mean()
    for data in (x, y), (tf.data.Dataset.from_tensors((x, y)),):
        found = model.evaluate(*data, batch_size=60, verbose=0, return_dict=True)
        loss = next(value for name, value in found.items() if name.startswith(("kind", head.name)))
        assert loss == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("mode", ["int", "binary", "categorical"])
def test_folders_teach_their_names(mode, tmp_path):
    for name, colour in zip(["1/ash", "1/oak", "2/elm", "2/yew"], np.eye(4)[:, :3], strict=True):
        (tmp_path / name).mkdir(parents=True)
        image = np.full((2, 2, 3), 200 * colour)
        keras.utils.save_img(tmp_path / name / "0.png", image, scale=False)
    first, second = (
        keras.utils.image_dataset_from_directory(tmp_path / one, label_mode=mode, image_size=(2, 2))
        for one in "12"
    )
    model = keras.Sequential([keras.layers.Flatten(), head := gpm_tf.IncrementalHead(16)])
    gpm_tf.learn_classes(model, first)
    gpm_tf.learn_classes(model, second.map(lambda x, y: (x * 1.0, y)).prefetch(1))
    assert head.classes.tolist() == ["ash", "elm", "oak", "yew"]
    loss = ("" if mode == "categorical" else "sparse_") + "categorical_crossentropy"
    model.compile(loss=loss, metrics=["accuracy"], run_eagerly=True)
    assert model.evaluate(second, verbose=0)[1] == 1
    if mode == "int":  # Labels that the user has changed are the user's.
        own = learned(second.map(lambda x, y: (x[:, 0, 0], y + 2)), None, width=8)
        assert own.classes.tolist() == [2, 3]


@pytest.mark.parametrize(
    ("first", "second", "classes"),
    [
        (np.array([2**53, 2**53 + 1]), np.array([1.0, 2.0]), [1, 2, 2**53, 2**53 + 1]),
        (np.array([2**53, 2**53 + 1]), np.array([1, 2], "u8"), [1, 2, 2**53, 2**53 + 1]),
        (np.array([0.1, 0.2], "f4"), [0.1, 0.3], [0.1, 0.2, 0.3]),
        (np.array([1, 2], "i1"), [257, 258], [1, 2, 257, 258]),
        ([2**53, 2**53 + 1], [0.5, 1.5], "No type of number holds"),
        ([0, 1], [False, True], "these labels are booleans"),
    ],
)
def test_labels_that_change_type_lose_no_class(first, second, classes):
    head = learned(X[:2], first, width=8)
    if isinstance(classes, str):
        with pytest.raises(ValueError, match=classes):
            gpm_tf.learn_classes(head, X[2:4], second)
    else:
        gpm_tf.learn_classes(head, X[2:4], second)
        assert head.classes.tolist() == classes and len(set(head.indices(first))) == 2
