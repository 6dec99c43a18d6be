"""Models that grow keep their old task, and learn the new one."""

import copy
import inspect

import keras
import numpy as np
import pytest
from keras import layers as L

import gpm_tf
from gpm_tf import AnchoredRule, GPMOptimizer, ProjectionMemory, ProtectionWarning
from gpm_tf.core.outputs import describe
from tests.helpers import BACKEND, normal, outputs, train

pytestmark = pytest.mark.filterwarnings(
    "error::gpm_tf.ProtectionWarning", "ignore:The memory is saturated"
)
LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
SPARSE = "sparse_categorical_crossentropy"
strings = pytest.mark.skipif(BACKEND != "tensorflow", reason="only TensorFlow has lookup layers")


def learn(model, x, y, loss=None, epochs=15, rate=0.03, record=True, decay=False, **settings):
    if loss:
        rule = AnchoredRule(**settings)
        rate = keras.optimizers.schedules.PolynomialDecay(rate, 100, rate / 10) if decay else rate
        model.compile(GPMOptimizer(keras.optimizers.Adam(rate), rule=rule), loss)
    model.fit(x, y, batch_size=64, epochs=epochs, verbose=0)
    return model.optimizer.update_memory(model, x, batch_size=64) if record else None


def accuracy(model, x, y):
    return np.mean(outputs(model, x).argmax(-1) == y)


FAMILIES = {
    "conv": ((4, 4, 3), lambda: L.Conv2D(2, 2)),
    "transposed": ((4, 3), lambda: L.Conv1DTranspose(2, 2)),
    "separable": ((4, 3), lambda: L.SeparableConv1D(2, 2)),
    "einsum": ((4, 3), lambda: L.EinsumDense("abc,cd->abd", (4, 2), bias_axes="d")),
    "dense": ((3,), lambda: L.Dense(2)),
    "recurrent": ((4, 3), lambda: L.GRU(2)),
}


@pytest.mark.parametrize(
    ("family", "side"),
    [(family, "outputs") for family in FAMILIES if family != "recurrent"]
    + [(family, "inputs") for family in FAMILIES if family != "separable"],
)
def test_every_family_grows_on_either_side_and_only_the_new_part_learns(rng, family, side):
    shape, layer = FAMILIES[family]
    model, x = keras.Sequential([keras.Input(shape), layer()]), normal(rng, 16, *shape)
    ProjectionMemory().update(model, x, threshold=1.0)
    before = outputs(model, x)
    if side == "outputs":
        wide = gpm_tf.widen(model, model.layers[0], 3)
    else:
        wide = gpm_tf.widen(model, model.layers[0], inputs=4)
        x = np.concatenate([x, 0 * x[..., :1]], axis=-1)
    wide, new = copy.deepcopy(wide), normal(rng, *x.shape)
    start = outputs(wide, new)
    train(wide, GPMOptimizer(keras.optimizers.SGD(0.1)), new, steps=2)
    np.testing.assert_allclose(outputs(wide, x)[..., :2], before, atol=1e-4)
    assert np.abs(outputs(wide, new) - start).max() > 1e-3


def scenes(rng, classes):
    """Pixels whose colour tells their class, of which 0 is the background."""
    y = rng.choice([0, 0, *classes], size=(128, 4, 4))
    return np.eye(4, dtype="f4")[y] + normal(rng, 128, 4, 4, 4) / 10, y


def segmenter(rng):
    model = keras.Sequential([keras.Input((4, 4, 4)), L.Conv2D(12, 1, activation="relu")])
    model.add(L.Conv2D(3, 1, name="head"))
    learn(model, *(old := scenes(rng, [1, 2])), LOGITS)
    return model, old


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_segmenter_gains_a_class(rng, by_hand):
    model, old = segmenter(rng)
    if by_hand:
        wide = keras.Sequential([keras.Input((4, 4, 4)), model.layers[0], L.Conv2D(4, 1)])
        kernel, bias = model.layers[1].get_weights()
        wide.layers[1].set_weights(
            [np.concatenate([w, 0 * w[..., :1]], -1) for w in (kernel, bias)]
        )
        model.optimizer.memory.attach(wide)
    else:
        wide = gpm_tf.widen(model, "head", 4)
    learn(wide, *(new := scenes(rng, [3])), LOGITS, epochs=25, record=False)
    assert accuracy(wide, *old) > 0.99 and accuracy(wide, *new) > 0.99
    assert wide.optimizer.memory.summary().count("the first 3 outputs") == 2


def test_old_classes_that_the_new_labels_leave_as_background_are_kept_or_warned_of(rng):
    model, _ = segmenter(rng)
    (x, y), wide = scenes(rng, [1, 2, 3]), gpm_tf.widen(model, "head", 4)
    with pytest.warns(ProtectionWarning, match=r"finds class 1, 2, .*background=0"):
        learn(copy.deepcopy(wide), x, y * (y == 3), epochs=1, record=False)
    one_hot = np.eye(4, dtype="f4")[y * (y == 3)], keras.losses.CategoricalCrossentropy(True)
    for labels, loss in (y * (y == 3), LOGITS), one_hot:
        learn(taught := copy.deepcopy(wide), x, labels, loss, 25, record=False, background=0)
        assert accuracy(taught, x, y) > 0.99


@pytest.mark.parametrize("how", ["widen", "flattened", "by hand"])
def test_rows_gain_a_column(rng, how):
    shape = (2, 2) if how == "flattened" else (2,)
    x = normal(rng, 256, *shape)
    first = [L.Normalization(), L.Flatten()] if how != "by hand" else []
    model = keras.Sequential([keras.Input(shape), *first, L.Dense(16, "relu", name="first")])
    model.add(L.Dense(1))
    for layer in first[:1]:
        layer.adapt(2 * x + 1)
    y = x.reshape(256, -1)[:, -1:] / 2 + normal(rng, 256, 1) / 10
    learn(model, x, y, "mse", rate=0.02)
    error, place = np.mean((outputs(model, x) - y) ** 2), 1 if how == "by hand" else 2
    if how == "by hand":
        kernel, bias = model.layers[0].get_weights()
        wide = keras.Sequential([keras.Input((3,)), L.Dense(16, "relu"), model.layers[1]])
        wide.layers[0].set_weights([np.insert(kernel, 1, 0.1, axis=0), bias])
        model.optimizer.memory.attach(wide)
    else:
        wide = gpm_tf.widen(model, "first", inputs=3)
    old, new = np.insert(x, place, 0, axis=-1), np.insert(x, place, 3, axis=-1)
    new[..., place] += normal(rng, *x.shape[:-1])
    labels = y + new[..., place].reshape(256, -1)[:, :1] / 2
    learn(wide := copy.deepcopy(wide), new, labels, "mse", epochs=50, decay=True, record=False)
    assert np.mean((outputs(wide, old) - y) ** 2) < 1.5 * error
    assert np.mean((outputs(wide, new) - labels) ** 2) < 1.5 * error
    check = wide.optimizer.memory.check(wide)
    assert check["1"] < 0.07 and not check.doubts


def test_a_hidden_layer_grows_unless_that_changes_the_answers(rng):
    def network(norm):
        layers = L.Conv1D(2, 2, name="conv"), norm, L.ReLU(), L.Flatten(), L.Dense(1)
        return keras.Sequential([keras.Input((3, 2)), *layers])

    model, x = network(L.BatchNormalization()), normal(rng, 8, 3, 2)
    ProjectionMemory().update(model, x, threshold=1.0)
    np.testing.assert_allclose(
        outputs(gpm_tf.widen(model, "conv", 4), x), outputs(model, x), atol=1e-6
    )
    with pytest.raises(ValueError, match="would answer old inputs differently"):
        gpm_tf.widen(network(L.LayerNormalization()), "conv", 4)


def test_a_layer_that_was_widened_by_hand_in_another_order_is_refused(rng):
    model = keras.Sequential([keras.Input((3,)), L.Dense(4), L.Dense(2)])
    (memory := ProjectionMemory()).update(model, normal(rng, 8, 3))
    wide = keras.Sequential([keras.Input((3,)), model.layers[0], L.Dense(3)])
    wide.layers[1].set_weights([np.insert(w, 0, 1, axis=-1) for w in model.layers[1].get_weights()])
    with pytest.raises(ValueError, match="in a way that the memory cannot follow"):
        memory.attach(wide)


def test_a_new_sigmoid_output_stays_off_on_old_inputs(rng):
    x = normal(rng, 256, 2)
    model = keras.Sequential([keras.Input((2,)), L.Dense(8, "relu"), L.Dense(1, "sigmoid")])
    learn(model, x, x[:, :1] > 0, "binary_crossentropy")
    wide, new = gpm_tf.widen(model, model.layers[1], 2), x + np.array([0, 7], "f4")
    learn(wide, new, np.hstack([x[:, :1] > 0, np.ones((256, 1))]), record=False)
    assert (
        np.mean(outputs(wide, x)[:, 1] > 0.5)
        < 0.03
        < 0.97
        < np.mean(outputs(wide, new)[:, 1] > 0.5)
    )
    assert np.mean((outputs(wide, x)[:, 0] > 0.5) == (x[:, 0] > 0)) > 0.97


def test_a_line_reader_gains_characters(rng):
    def lines(characters):
        y = rng.choice(characters, size=(128, 2))
        frames = np.stack([y[:, 0], y[:, 0], 0 * y[:, 0], y[:, 1], y[:, 1]], axis=1)
        return np.eye(5, dtype="f4")[frames] + normal(rng, 128, 5, 5) / 10, y

    def read(model, x, y):
        found = outputs(model, x).argmax(-1)
        new = (np.diff(found, prepend=0) != 0) & (found != 0)
        return np.mean([list(a[b]) == list(c) for a, b, c in zip(found, new, y, strict=True)])

    model = keras.Sequential([keras.Input((5, 5)), L.Dense(16, "relu"), L.Dense(3, name="head")])
    learn(model, *(old := lines([1, 2])), keras.losses.CTC(), epochs=25)
    learn(wide := gpm_tf.widen(model, "head", 5), *(new := lines([3, 4])), epochs=40, record=False)
    assert read(wide, *old) > 0.97 and read(wide, *new) > 0.97


def test_the_kind_of_every_loss_is_known():
    found = (getattr(keras.losses, name) for name in dir(keras.losses))
    losses = [one for one in found if inspect.isclass(one) and one is not keras.Loss]
    losses = [one() for one in losses if issubclass(one, keras.Loss)]
    model = keras.Sequential([keras.Input((2,)), L.Dense(2)])
    kinds = {}
    for loss in [*losses, *(one.fn for one in losses)]:
        model.compile("sgd", loss)
        kinds[getattr(loss, "name", None) or loss.__name__] = describe(
            model, model.outputs[0], None
        )[0].kind
    assert len(kinds) > 20 and [name for name in kinds if kinds[name] is None] == []
    assert (kinds["ctc"], kinds["hinge"], kinds["circle"]) == (
        "logits",
        "sigmoid_logits",
        "embedding",
    )


@pytest.mark.parametrize("name", ["Circle", "CosineSimilarity"])
def test_old_embeddings_go_on_matching_a_stored_index(rng, name):
    y = np.arange(512) % 8
    x, old = normal(rng, 512, 8) / 2 + 3 * np.eye(8, dtype="f4")[y], y < 4
    labels = y if name == "Circle" else np.eye(8, dtype="f4")[y]
    model = keras.Sequential([keras.Input((8,)), L.Dense(32, "relu"), L.Dense(8)])
    if name == "Circle":
        model.add(L.UnitNormalization())

    def unit(rows):
        found = outputs(model, x[rows])
        return found / np.linalg.norm(found, axis=1, keepdims=True)

    learn(model, x[old], labels[old], loss := getattr(keras.losses, name)(), rate=0.01)
    index = unit(old)
    learn(model, x[~old], labels[~old], loss, 25, decay=True, record=False)
    assert np.sum(index * unit(old), axis=1).mean() > 0.98
    for rows, stored in (old, index), (~old, unit(~old)):
        likeness = unit(rows) @ stored.T - 2 * np.eye(256)
        assert np.mean(y[rows][likeness.argmax(1)] == y[rows]) > 0.97


USERS, ITEMS = "abcdefgh", [30, 10, 20, 70, 60, 50, 90, 80]


def recommender(nested):
    """Users by name and items by number, each behind a vocabulary."""
    user, item = keras.Input((), dtype="string"), keras.Input((), dtype="int64")
    names, table = L.StringLookup(vocabulary=list(USERS), name="users"), L.Embedding(9, 4)
    tower = keras.Sequential([keras.Input((), dtype="string"), names, table])
    items = L.Embedding(9, 4)(L.IntegerLookup(vocabulary=ITEMS, name="items")(item))
    both = L.Concatenate()([tower(user) if nested else table(names(user)), items])
    return keras.Model([user, item], L.Dense(1)(L.Dense(16, "tanh")(both)))


def ratings(rng, users, items):
    import tensorflow as tf

    user, item = rng.choice(list(users), 256), rng.choice(items, 256)
    y = np.sin(user.view(np.uint32) * 2.0) + np.sin(item)
    return [tf.constant(user), tf.constant(item)], y


@strings
@pytest.mark.parametrize("nested", [False, True])
def test_vocabularies_grow_and_ids_that_are_strings_are_rehearsed(rng, nested):
    model, old, new = (
        recommender(nested),
        ratings(rng, USERS, ITEMS),
        ratings(rng, "xy", [20, 40]),
    )
    assert "inputs drawn from" in learn(model, *old, "mse", epochs=25).rehearsal
    wide = gpm_tf.widen(gpm_tf.widen(model, "users", list("yxxa")), "items", np.array([20, 40]))
    np.testing.assert_array_equal(outputs(wide, old[0]), outputs(model, old[0]))
    learn(wide := copy.deepcopy(wide), *new, epochs=25, record=False)
    for x, y in old, new:
        assert np.mean((outputs(wide, x)[:, 0] - y) ** 2) < 0.01


@strings
def test_a_vocabulary_cannot_be_reordered_under_a_memory(rng):
    model, (x, y) = recommender(False), ratings(rng, USERS, ITEMS)
    learn(model, x, y, "mse", epochs=1)
    before, users = outputs(model, x), model.get_layer("users")
    with pytest.raises(
        ValueError, match=r"stays as it is. To add words or ids, call `gpm_tf.widen"
    ):
        users.set_vocabulary(list(USERS[::-1]))
    with pytest.warns(ProtectionWarning, match="stays as it is"):
        users.adapt(list("ddc"))
    np.testing.assert_array_equal(outputs(model, x), before)
    other = recommender(False)
    other.get_layer("users").set_vocabulary(list(USERS[::-1]))
    other.set_weights(model.get_weights())
    model.optimizer.memory.attach(other)
    with pytest.raises(ValueError, match="not in the order that the memory recorded"):
        learn(other, x, y, "mse")


@strings
@pytest.mark.parametrize("mode", ["int", "multi_hot"])
def test_a_text_model_gains_words(rng, mode):
    import tensorflow as tf

    def texts(good, bad):
        y = np.arange(256) % 2
        fill = rng.choice(["the", "a", "film", "book", "was", "is"], (256, 3))
        return tf.constant(
            [" ".join([*a, (bad, good)[b]]) for a, b in zip(fill, y, strict=True)]
        ), y

    old, new = texts("good", "bad"), texts("Great!", "awful")
    reader = L.TextVectorization(max_tokens=10, output_mode=mode)
    reader.adapt(old[0])
    body = [L.Embedding(10, 4), L.GlobalAveragePooling1D()] if mode == "int" else []
    model = keras.Sequential([keras.Input((), dtype="string"), reader, *body, L.Dense(2)])
    learn(model, *old, LOGITS, rate=0.1)
    wide = gpm_tf.widen(model, reader, ["Great! The film", "awful"])
    assert wide.layers[0].get_vocabulary()[:-2] == reader.get_vocabulary()
    learn(wide, *new, record=False)
    assert accuracy(wide, *old) == accuracy(wide, *new) == 1


def blobs(rng, classes):
    y = rng.choice(classes, 256)
    return 4 * np.eye(4, dtype="f4")[y] + normal(rng, 256, 4) / 2, y


@pytest.mark.parametrize(
    ("activation", "loss"), [("softmax", SPARSE), (None, LOGITS), (None, None)]
)
def test_many_new_classes_change_no_answer(rng, activation, loss):
    model = keras.Sequential([keras.Input((4,)), L.Dense(2, activation, name="head")])
    if loss:
        model.compile("sgd", loss)
    x, _ = blobs(rng, [0, 1])
    wide = gpm_tf.widen(model, "head", 30)
    assert accuracy(wide, x, outputs(model, x).argmax(-1)) == 1
    if activation:
        assert outputs(wide, x)[:, 2:].sum(axis=1).max() < 1 / 3 + 1e-6


def test_a_new_class_is_learned_where_a_softmax_was_sure_of_an_old_one(rng):
    head = L.Dense(2, "softmax", name="head")
    model = keras.Sequential([keras.Input((4,)), head])
    head.kernel.assign([[1, -1], [-1, 1], [8, -8], [0, 0]])
    learn(model, *(old := blobs(rng, [0, 1])), SPARSE, epochs=1)
    wide, (x, y) = gpm_tf.widen(model, "head", 3), blobs(rng, [2])
    assert outputs(wide, x)[:, 2].max() < 1e-7
    learn(wide, x, y, SPARSE, epochs=40, rate=0.1, record=False)
    assert accuracy(wide, x, y) > 0.95 and accuracy(wide, *old) > accuracy(model, *old) - 0.03


def test_a_graph_with_methods_of_its_own_keeps_them_or_is_refused():
    class Doubling(keras.Model):
        def predict_step(self, data):
            return 2 * super().predict_step(data)

    class SelfMade(Doubling):
        def __init__(self):
            x = keras.Input((2,))
            super().__init__(x, L.Dense(2, name="head")(x))

    model = Doubling(x := keras.Input((2,)), L.Dense(2, name="head")(x))
    assert type(gpm_tf.widen(model, "head", 3)) is type(model)
    with pytest.raises(ValueError, match="within a SelfMade, whose own methods"):
        gpm_tf.widen(SelfMade(), "head", 3)
