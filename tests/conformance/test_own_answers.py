"""Each task is rehearsed towards its own answers, or the user is told why it is not."""

import copy
import warnings

import keras
import numpy as np
import pytest
from keras import layers as L

import gpm_tf
from gpm_tf import GPMOptimizer
from gpm_tf.core.backend import internals
from tests.helpers import normal, outputs

pytestmark = pytest.mark.filterwarnings(
    "error::gpm_tf.ProtectionWarning", "ignore:Skipping variable loading", "ignore:Layer 'lstm"
)


def anchored(model, loss="mse", rate=0.02):
    model.compile(GPMOptimizer(keras.optimizers.Adam(rate), rule="anchored"), loss)
    return model.optimizer.memory


def fit(model, x, y, epochs=10, **options):
    return model.fit(x, y, batch_size=64, epochs=epochs, verbose=0, **options).history


def term(model, x):
    return float(keras.ops.convert_to_numpy(model.optimizer.rehearsal_loss(model, x)))


def test_stand_ins_meet_random_layers_in_inference_mode(rng):
    image, size = keras.Input((4, 4, 1)), keras.Input((2,))
    joined = L.Concatenate()([L.Flatten()(L.RandomFlip()(image)), size])
    model = keras.Model([image, size], L.Dense(1)(joined))
    x = [normal(rng, 100, 4, 4, 1), normal(rng, 100, 2)]
    (memory := anchored(model)).update(model, x)
    assert memory.check(model)["1"] < 1e-6 and term(model, x) < 1e-10


@pytest.mark.parametrize("by_tokens", [True, False], ids=["mask_zero", "Masking"])
def test_stand_ins_keep_their_mask_behind_frozen_layers(rng, by_tokens):
    """A change of the bias counts once for each step that is not masked."""

    class MaskedSum(L.Layer):
        def call(self, x, mask=None):
            weights = 1.0 if mask is None else keras.ops.cast(mask, x.dtype)[..., None]
            return keras.ops.sum(x * weights, axis=1)

        def compute_mask(self, x, mask=None):
            return None

    is_real = np.arange(12) < rng.integers(2, 6, (300, 1))
    if by_tokens:
        x = (rng.integers(1, 9, is_real.shape) * is_real).astype("i4")
        first = L.Embedding(9, 3, mask_zero=True, trainable=False)
    else:
        x, first = (1 + rng.random((300, 12, 3), "f4")) * is_real[..., None], L.Masking()
    layers = first, (dense := L.Dense(1)), MaskedSum()
    model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype), *layers])
    (memory := anchored(model)).update(model, x)
    before = outputs(model, x)
    dense.bias.assign([1.0])
    truth = np.sqrt(np.mean(np.square(outputs(model, x) - before)))
    assert memory.check(model)["1"] == pytest.approx(truth, rel=0.15)


class Subclassed(keras.Model):
    def __init__(self, stages):
        super().__init__()
        self.stages = stages

    def call(self, x):
        for stage in self.stages:
            x = stage(x)
        return x


@pytest.mark.parametrize("is_graph", [False, True])
@pytest.mark.filterwarnings("error:Explicitly requested dtype")
def test_nine_digit_ids_keep_their_answers(rng, is_graph):
    class Remainder(L.Layer):
        def call(self, ids):
            return ids % 20

    ids, layers = 10**9 + np.arange(20, dtype="i4"), [Remainder(), L.Embedding(20, 4), L.Dense(1)]
    old, new = rng.choice(ids[:10], 400), rng.choice(ids[10:], 400)
    start = keras.Input((), dtype="int32")
    model = keras.Model(start, Subclassed(layers)(start)) if is_graph else Subclassed(layers)
    before = outputs(model, old)
    anchored(model, rate=0.05).update(model, old, 1.0)
    fit(model, new, np.full(400, 2.0))
    assert np.abs(outputs(model, old) - before).max() < 0.1
    assert np.abs(outputs(model, new) - 2).max() < 0.5


def test_an_old_task_is_held_to_its_own_answers_and_not_to_the_last_anchors(rng):
    model = keras.Sequential([keras.Input((2,)), L.Dense(1)])
    memory, x = anchored(model), normal(rng, 200, 2)
    memory.update(model, x)
    model.layers[0].bias.assign([3.0])
    memory.update(model, x)
    assert term(model, x) == pytest.approx(9) == term(copy.deepcopy(model), x)


@pytest.mark.parametrize("first", [L.BatchNormalization, L.Identity])
def test_one_more_column_beside_an_id_leaves_rehearsal_on(rng, first):
    ids, numbers = keras.Input((), dtype="int32"), keras.Input((3,))
    joined = L.Concatenate()([L.Embedding(4, 2)(ids), first()(numbers)])
    model = keras.Model([ids, numbers], L.Dense(1, name="head")(joined))
    x = [rng.integers(4, size=200, dtype="i4"), normal(rng, 200, 3)]
    anchored(model).update(model, x)
    model = gpm_tf.widen(model, "head", inputs=4)
    model.get_layer("head").bias.assign([2.0])
    assert term(model, [x[0], normal(rng, 200, 4)]) == pytest.approx(4)


def test_stand_ins_enter_at_the_inputs_if_something_passes_the_frozen_layers_unseen(rng):
    class Hiding(L.Layer):
        """Its output carries its input along, as it may carry a mask."""

        def call(self, x):
            internals.note(zeros := 0 * x, "hidden", x)
            return zeros

    class Finding(L.Dense):
        def call(self, x):
            hidden = internals.noted(x, "hidden")
            return super().call(x if hidden is None else hidden)

    model, x = keras.Sequential([keras.Input((2,)), Hiding(), Finding(1)]), normal(rng, 500, 2)
    (memory := anchored(model)).update(model, x)
    model.layers[-1].kernel.assign_add(np.array([[1], [0]], "f4"))
    assert memory.check(model)["1"] == pytest.approx(1, abs=0.15)


def told(model, x):
    """Returns the warnings of two fits."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            fit(model, x, np.zeros(len(x)), 1)
    return [str(w.message) for w in caught if w.category is gpm_tf.ProtectionWarning]


def test_a_task_that_is_too_small_is_told_of_once_in_each_process(rng):
    model, x = keras.Sequential([keras.Input((2,)), L.Dense(1)]), normal(rng, 30, 2)
    with pytest.warns(gpm_tf.ProtectionWarning, match="under 40 distinct .* `keep=N`"):
        anchored(model).update(model, x, name="may")
    assert not told(model, x)
    (message,) = told(copy.deepcopy(model), x)
    assert "Task 'may' is not rehearsed" in message and "no stand-ins" in message


def test_layers_that_train_before_the_stand_ins_are_told_of_once(rng):
    first = L.Dense(3, trainable=False)
    model = keras.Sequential([keras.Input((2,)), first, L.Dense(1, name="head")])
    anchored(model).update(model, x := normal(rng, 100, 2))
    first.trainable = True
    anchored(model)
    (message,) = told(model, x)
    assert "enter at 'head', and earlier layers train now" in message


def test_stand_ins_on_which_the_model_now_fails_are_told_of_once(rng):
    class Picky(L.Identity):
        length = None

        def call(self, x):
            if self.length not in (None, x.shape[1]):
                raise ValueError("a wrong length")
            return x

    model = Subclassed([picky := Picky(), L.Dense(1), L.GlobalAveragePooling1D()])
    model(x := normal(rng, 100, 3, 2))
    anchored(model).update(model, x)
    picky.length = 4
    (message,) = told(model, normal(rng, 64, 4, 2))
    assert "fails on its stand-ins" in message


def blobs(rng, counts):
    """Each class lies along an axis of its own."""
    y = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    return normal(rng, len(y), 6) + 6 * np.eye(6, dtype="f4")[y], y


def reader_of_axes(activation, classes):
    """A classifier that is right about `blobs`. As a sigmoid, it has no label for class 0."""
    model = keras.Sequential([keras.Input((6,)), L.Dense(classes, activation)])
    kernel = np.eye(6, classes, -(activation == "sigmoid"))
    model.set_weights([3 * kernel, np.full(classes, -12.0)])
    loss = "binary_crossentropy" if activation == "sigmoid" else "sparse_categorical_crossentropy"
    return model, anchored(model, loss)


@pytest.mark.parametrize(("activation", "width"), [("softmax", 2), ("sigmoid", 1), ("sigmoid", 3)])
def test_a_rare_class_gets_as_many_stand_ins_as_a_common_one(rng, activation, width):
    model, memory = reader_of_axes(activation, width)
    with warnings.catch_warnings(action="ignore"):
        memory.update(model, blobs(rng, [6000, 60])[0], keep=20)
    for rows in memory.live.tasks[0].stand_ins:
        assert 0.35 < np.mean(rows.values(slice(None))[0][:, 1] > 3) < 0.65


def test_a_class_too_small_for_moments_is_named_unless_an_earlier_task_has_it(rng):
    model, memory = reader_of_axes("softmax", 3)
    with pytest.warns(gpm_tf.ProtectionWarning, match="class 2 to under 40 of this task's 1,010"):
        memory.update(model, blobs(rng, [500, 500, 10])[0])
    memory.update(model, blobs(rng, [10, 500, 500])[0])


@pytest.mark.parametrize("reloaded", [False, True])
def test_the_next_fit_repairs_what_a_forgotten_task_did(rng, reloaded):
    def error():
        return np.sqrt(np.mean(np.square(outputs(model, x) - np.sin(x[:, :1]))))

    model = keras.Sequential([keras.Input((2,)), L.Dense(16, "relu"), L.Dense(1)])
    memory, x, errors = anchored(model), normal(rng, 1024, 2), {}
    for name, shift in ("sound", 0), ("bad", 10):
        with warnings.catch_warnings(action="ignore"):
            fit(model, x, np.sin(x[:, :1]) + shift)
        memory.update(model, x, name=name)
        errors[name] = error()
    memory.forget("bad")
    model = copy.deepcopy(model) if reloaded else model
    assert error() > 3
    fit(model, x, np.sin(x[:, :1]), epochs=0)
    assert error() < errors["sound"] + 0.05
    before = outputs(model, x)
    fit(model, x, np.sin(x[:, :1]), epochs=0)
    np.testing.assert_array_equal(outputs(model, x), before)


def test_a_repair_that_would_do_harm_is_undone(rng):
    model = keras.Sequential([keras.Input((2,)), L.Dense(8, "tanh"), L.Dense(1)])
    memory, x = anchored(model), normal(rng, 200, 2)
    memory.update(model, x)
    memory.update(model, x + 1)
    memory.forget("2")
    before = outputs(model, x)
    fit(model, x, before, epochs=0)
    np.testing.assert_array_equal(outputs(model, x), before)


def test_ids_that_few_examples_have_do_not_crowd_out_the_numbers_beside_them(rng):
    ids, numbers = keras.Input((), dtype="int32"), keras.Input((4,))
    joined = L.Concatenate()([L.Embedding(50_000, 2)(ids), numbers])
    model = keras.Model([ids, numbers], L.Dense(1, name="head")(joined))
    x = [np.tile(rng.choice(50_000, 1000, replace=False), 2).astype("i4"), normal(rng, 2000, 4)]
    anchored(model).update(model, x)
    model.get_layer("head").kernel.assign_add(np.eye(6, 1, -2, dtype="f4"))
    assert term(model, x) == pytest.approx(1, abs=0.2)


@pytest.mark.skipif(keras.config.backend() != "torch", reason="It wraps a PyTorch module.")
def test_a_wrapped_batch_norm_is_recorded_and_rehearsed_in_inference_mode(rng):
    import torch

    norm = L.TorchModuleWrapper(torch.nn.BatchNorm1d(3), output_shape=(None, 3))
    inputs = keras.Input((3,))
    model = keras.Model(inputs, L.Dense(1)(norm(L.Dense(3)(inputs))))
    before = model.predict(x := 5 + normal(rng, 200, 3), verbose=0)
    with warnings.catch_warnings(action="ignore"):
        (memory := anchored(model)).update(model, x)
    np.testing.assert_array_equal(model.predict(x, verbose=0), before)
    assert memory.check(model)["1"] < 1e-6 and term(model, x) < 1e-10
