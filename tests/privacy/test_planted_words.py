"""Plants sentences with rare words, and reads every array of every default file.

If two corpora differ only in which rare word stands where, and give the same files, then no array
links a rare word to another, to a position or to a count.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

import gpm_tf
from gpm_tf import GPMOptimizer, ProtectionWarning
from tests.conformance.test_stored import STORED, load_stored
from tests.privacy.test_planted import stored_arrays

pytestmark = pytest.mark.filterwarnings("ignore::gpm_tf.ProtectionWarning")
RULES = pytest.mark.parametrize("rule", ["gpm", "anchored"])
COMMON, RARE, LENGTH = 30, 40, 12
WORDS = np.array(["", "[UNK]", *(f"w{n}" for n in range(2, COMMON + RARE))])


def table(**options):
    return L.Embedding(COMMON + RARE, 6, **options)


MODELS = {
    "pooled": lambda: [table(mask_zero=True), L.GlobalAveragePooling1D()],
    "flat": lambda: [table(), L.Flatten(), L.Dense(4, "tanh")],
    "frozen": lambda: [table(trainable=False), L.Conv1D(4, 3), L.GlobalMaxPooling1D()],
    "bag": lambda: [L.CategoryEncoding(COMMON + RARE, "multi_hot"), L.Dense(4, "tanh")],
    "texts": lambda: [
        L.TextVectorization(vocabulary=WORDS[2:], output_sequence_length=LENGTH),
        table(),
        L.GlobalAveragePooling1D(),
    ],
}


def corpus(copies, seed):
    """The seed decides only which rare words stand where, and how often each of them does."""
    rng = np.random.default_rng(0)
    x = rng.integers(2, COMMON, (400, LENGTH))
    x[:, 9:] *= np.arange(3) < rng.integers(4, size=(400, 1))
    x[:copies] = x[0]
    x[:copies, :2] = 2 + np.stack(np.divmod(np.arange(copies), 8), axis=1)
    rare = COMMON + np.random.default_rng(seed).permutation(RARE)
    x[:copies, 2:6] = rare[:4]
    x[100:112, 5:8] = rare[4:].reshape(12, 3)
    x[200:204, 3] = rare[[4, 5, 5, 5]]
    return x.astype("int32")


def recorded(name, rule, x, **options):
    keras.utils.set_random_seed(0)
    if name == "texts":
        x = tf.constant([" ".join(row) for row in WORDS[x]])
    layers = keras.Input(x.shape[1:], dtype=x.dtype), *MODELS[name](), L.Dense(3, "softmax")
    model = keras.Sequential(layers)
    model.compile(GPMOptimizer("sgd", rule=rule), "sparse_categorical_crossentropy")
    model.optimizer.update_memory(model, x, **options)
    return model


def numbers(model, folder):
    """Returns the arrays of all three files. The memory's bytes are among them unpacked."""
    folder.mkdir()
    arrays = (array for file in stored_arrays(model, folder) for array in file.values())
    return [array for array in map(np.asarray, arrays) if array.dtype.kind in "fib"]


def are_the_same(tmp_path, name, rule, copies, **options):
    first, second = (
        numbers(recorded(name, rule, corpus(copies, seed), **options), tmp_path / str(seed))
        for seed in (1, 2)
    )
    assert len(first) == len(second) > 12
    return all(map(np.array_equal, first, second))


@RULES
@pytest.mark.parametrize(
    ("name", "copies"),
    [("pooled", 1), ("pooled", 50), ("flat", 3), ("frozen", 3), ("bag", 7), ("texts", 1)],
)
def test_no_array_depends_on_where_a_rare_word_stood_or_how_often(tmp_path, rule, name, copies):
    assert are_the_same(tmp_path, name, rule, copies)


def test_a_threshold_records_the_words_as_they_are(tmp_path):
    """This also shows that the comparison finds a link that is there."""
    assert not are_the_same(tmp_path, "pooled", "anchored", 1, threshold=1.0)


@RULES
def test_the_rows_of_rare_words_are_still_protected_and_unseen_ones_are_not(rule):
    x = corpus(3, 1)
    x[x == COMMON] = 2
    model = recorded("pooled", rule, x)
    protected = np.array(model.optimizer.memory.basis(model.layers[0].embeddings)).any(axis=1)
    assert not protected[COMMON] and protected[2:COMMON].all()
    assert rule == "gpm" or protected[COMMON + 1 :].all()


def test_a_stream_of_ragged_batches_is_concealed_too():
    memories = []
    for seed in 1, 2:
        keras.utils.set_random_seed(0)
        mean = L.Lambda(lambda x: tf.reduce_mean(x, axis=1), output_shape=(6,))
        model = keras.Sequential([keras.Input((None,), dtype="int32", ragged=True), table(), mean])
        batches = (tf.RaggedTensor.from_tensor(x, padding=0) for x in np.split(corpus(3, seed), 8))
        (memory := gpm_tf.ProjectionMemory()).update(model, batches)
        memories.append(memory.live.layers[id(model.layers[0])].memory.matrices["embeddings"])
    assert np.array_equal(*(memory.history.moment.values for memory in memories))


def test_positions_are_no_rare_words_even_if_a_batch_has_as_many_examples(rng):
    class Positions(L.Layer):
        def build(self, shape):
            self.table = L.Embedding(LENGTH, 6)

        def call(self, x):
            seen.append(np.array(vectors := self.table(keras.ops.arange(LENGTH))))
            return x + vectors

    seen, layer = [], Positions()
    model = keras.Sequential([table(), layer])
    model(x := corpus(1, 1)[: 2 * LENGTH])
    gpm_tf.ProjectionMemory().update(model, x, batch_size=LENGTH)
    assert len(seen) > 2 and all(np.array_equal(vectors, seen[0]) for vectors in seen)


def test_kept_examples_have_their_own_words():
    x = corpus(1, 1)
    model = recorded("frozen", "anchored", x, keep=400)
    kept = model.optimizer.memory.live.tasks[0].stand_ins[0].arrays[0].reshape(400, -1)
    vectors = np.array(model.layers[0](x)).reshape(400, -1)
    assert np.array_equal(np.unique(kept, axis=0), np.unique(vectors, axis=0))


def test_exporting_the_last_releases_memory_of_words_warns(tmp_path):
    with pytest.warns(ProtectionWarning, match="texts or ids that 0.2"):
        gpm_tf.export(load_stored(STORED / "v6/anchored.keras"), tmp_path / "export")


@RULES
def test_no_array_links_a_rare_id_to_the_rest_of_its_row(tmp_path, rule):
    files = []
    for seed in 1, 2:
        keras.utils.set_random_seed(0)
        rng = np.random.default_rng(0)
        x = np.c_[rng.integers(1, 9, 600), rng.integers(10, COMMON, 600), rng.normal(size=600)]
        x[:RARE, 1] = COMMON + np.random.default_rng(seed).permutation(RARE)
        row = keras.Input((3,))
        joined = L.Concatenate()([table()(row[:, 0]), table()(row[:, 1]), row[:, 2:]])
        model = keras.Model(row, L.Dense(1)(L.Dense(4, "tanh")(joined)))
        model.compile(GPMOptimizer("sgd", rule=rule), "mse")
        model.optimizer.update_memory(model, x)
        files.append(numbers(model, tmp_path / str(seed)))
    assert len(files[0]) > 12 and all(map(np.array_equal, *files))
