"""Plants records in the data, and tries to read them back from every array of every file."""

import io
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

import gpm_tf
from gpm_tf import GPMOptimizer, ProtectionWarning
from tests.conformance.test_stored import STORED, load_stored
from tests.helpers import low_rank, normal

pytestmark = pytest.mark.filterwarnings("ignore::gpm_tf.ProtectionWarning")
RULES = pytest.mark.parametrize("rule", ["gpm", "sgp", "anchored"])
# A record that is read back has a cosine near 1. Two unrelated ones stay far below this.
ALIKE = 0.8


def recorded(x, rule, layers=(), **options):
    model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype), *layers, L.Dense(2)])
    model.compile(GPMOptimizer("sgd", rule=rule), "mse")
    model.optimizer.update_memory(model, x, **options)
    return model


def unpacked(blob):
    with np.load(io.BytesIO(blob)) as arrays:
        return dict(arrays)


def stored_arrays(model, folder):
    """Returns the arrays of the .keras file, of the memory's file and of the export, by name."""
    model.save(folder / "m.keras")
    model.optimizer.memory.save(folder / "m.gpm")
    gpm_tf.export(model, folder / "export")
    weights = {}
    with h5py.File(
        io.BytesIO(zipfile.Path(folder / "m.keras", "model.weights.h5").read_bytes())
    ) as f:
        f.visititems(lambda n, one: weights.update({n: one[()]} if hasattr(one, "shape") else {}))
    pieces = [one for name, one in weights.items() if name.startswith("gpm_memory")]
    reader = tf.train.load_checkpoint(str(folder / "export/variables/variables"))
    variables = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
    return [
        weights | unpacked(max(pieces, key=np.size).tobytes()),
        unpacked((folder / "m.gpm").read_bytes()),
        variables | unpacked((folder / "export/assets.extra/gpm_memory.npz").read_bytes()),
    ]


def matrices(files, dim):
    """Yields each stored stack of vectors over the inputs, once, weighted by any eigenvalues."""
    seen = set()
    for arrays in files:
        for name, array in arrays.items():
            array = np.asarray(array)
            if array.dtype.kind != "f" or not array.size or array.tobytes() in seen:
                continue
            seen.add(array.tobytes())
            stacks = [np.atleast_2d(array)]
            if name.endswith("vectors"):
                stacks += [array * np.sqrt(arrays[name.replace("vectors", "values")])[:, None]]
            for one in (one for s in stacks for one in s.reshape(-1, *s.shape[-2:])):
                yield from (m for m in (one, one.T) if m.shape[1] in (dim, dim + 1))


def guesses(files, dim, probes=None):
    """Yields what an attacker would try: each vector, and each row of the moment that they make.

    `probes` are further directions to multiply a moment by, beside the columns.
    """
    for matrix in matrices(files, dim):
        yield matrix[:, :dim]
        square = matrix.shape[0] == matrix.shape[1] and np.allclose(matrix, matrix.T)
        moment = (matrix if square else matrix.T @ matrix).astype("f8")
        yield moment[:, :dim]
        if len(moment) > dim and moment[dim, dim] > 0:  # The bias's row has the mean.
            moment = moment - np.outer(moment[dim], moment[dim]) / moment[dim, dim]
            yield moment[:, :dim]
        if probes is not None:
            yield probes @ moment[:dim, :dim]


def unit(rows):
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)


def likeness(records, found):
    """Returns each record's highest cosine with any of the guesses."""
    records = unit(records).astype("f4")
    return np.max([np.abs(records @ unit(one).astype("f4").T).max(axis=1) for one in found], axis=0)


@RULES
def test_no_document_comes_back_by_its_rare_words(rng, tmp_path, rule):
    chances = 1 / (np.arange(1200) + 10)
    x = np.zeros((400, 1200), "f4")
    for row in x:
        row[rng.choice(1200, 25, replace=False, p=chances / chances.sum())] = 1
    x[-3:] = x[0]  # A document that was filed four times is as rare as any.
    assert (x[:, x.sum(axis=0) == 1].any(axis=1)).sum() > 100
    files = stored_arrays(recorded(x, rule), tmp_path)
    assert likeness(x, guesses(files, 1200)).max() < ALIKE


@RULES
@pytest.mark.parametrize("copies", [10, 50])
def test_no_document_comes_back_from_its_near_copies(rng, tmp_path, rule, copies):
    chances, x = 1 / (np.arange(400) + 10), np.zeros((500, 412), "f4")
    for number, row in enumerate(x):
        row[rng.choice(400, 3 if number < copies else 15, False, chances / chances.sum())] = 1
    x[:copies, 400:] = 1
    files = stored_arrays(recorded(x, rule), tmp_path)
    assert likeness(1.0 * (np.arange(412) >= 400)[None], guesses(files, 412)).max() < ALIKE


@RULES
@pytest.mark.parametrize("standardised", [False, True])
def test_no_row_comes_back_by_its_category(rng, tmp_path, rule, standardised):
    """Category 0 has one row, and no column. Category 1 has one row, and category 2 has two."""
    numbers, category = normal(rng, 2000, 60), rng.integers(3, 8, 2000)
    planted = [0, 700, 1998, 1999]
    category[planted] = 0, 1, 2, 2
    x = np.hstack([numbers, np.eye(8, dtype="f4")[category, 1:]])
    scale = x.std(axis=0) if standardised else 1
    x = (x - x.mean(axis=0) * standardised) / scale
    none_of_them = (np.arange(67) >= 60) * scale * np.ones((1, 1))
    files = stored_arrays(recorded(x, rule), tmp_path)
    records = np.vstack([numbers[planted], numbers[-2:].sum(axis=0)])
    found = (one[:, :60] for one in guesses(files, 67, none_of_them))
    assert likeness(records, found).max() < ALIKE


@RULES
@pytest.mark.parametrize(("dim", "rank"), [(100, 10), (600, 600)])
def test_no_outlier_and_no_repeated_record_comes_back(rng, tmp_path, rule, dim, rank):
    x, records = low_rank(rng, 600, dim, rank), normal(rng, 7, dim)
    x[0], x[300], x[599] = 5 * records[0], 1000 * records[1], (1 if rank < dim else 3) * records[2]
    x[1:550:11] = records[3]
    x[2:550:11] = records[4] + 0.01 * normal(rng, 50, dim)
    x[3:36:11] = records[5] + 0.01 * normal(rng, 3, dim)
    x[4:37:11] = 5 * records[6] + normal(rng, 3, dim)
    files = stored_arrays(recorded(x, rule), tmp_path)
    assert likeness(records, guesses(files, dim)).max() < ALIKE


def test_no_repeated_text_comes_back(rng, tmp_path):
    x = rng.integers(1, 200, (600, 12), "int32")
    x[::12] = x[0]
    files = stored_arrays(recorded(x, "anchored", [L.Embedding(200, 4), L.Flatten()]), tmp_path)
    texts = files[1]["task.0.0.0"]
    likeliest = [np.bincount(column).argmax() for column in texts.T]
    assert (likeliest == x[0]).sum() <= 2 and (texts == x[0]).sum(axis=1).max() <= 4
    (energies,) = files[1]["0.0.inputs.values"]
    assert len(set(np.argsort(-energies)[:12]) & set(x[0])) <= 4


@RULES
def test_no_array_spans_the_recorded_examples_exactly(rng, tmp_path, rule):
    x = normal(rng, 300, 600)
    files, spans = stored_arrays(recorded(x, rule), tmp_path), 0
    for matrix in matrices(files, 600):
        _, lengths, axes = np.linalg.svd(matrix.astype("f8"), full_matrices=False)
        floor = 1.01 * lengths[-1] if len(lengths) >= 600 else 0  # An even remainder.
        axes, rows = (
            axes[lengths > floor + 1e-3 * lengths[0]],
            np.c_[x, np.ones(300)][:, : axes.shape[1]],
        )
        if 100 < len(axes) < 600:
            spans += 1
            assert np.linalg.norm(rows - rows @ axes.T @ axes, axis=1).min() > 1
    assert spans


@RULES
@pytest.mark.parametrize("count", [1, 3])
def test_a_task_of_a_few_examples_is_protected_and_keeps_none(rng, tmp_path, rule, count):
    x = normal(rng, count, 80)
    model = recorded(x, rule)
    assert likeness(x, guesses(stored_arrays(model, tmp_path), 80)).max() < ALIKE
    assert min(model.optimizer.memory.ranks().values()) > 40


@pytest.mark.parametrize(
    ("rule", "threshold", "kept"),
    [("gpm", 0.9, True), ("anchored", 1, True), ("anchored", 0.9, False)],
)
def test_a_given_threshold_records_the_examples_as_they_are(rng, tmp_path, rule, threshold, kept):
    """This also shows that the guesses find a record that is there."""
    x = np.c_[normal(rng, 200, 30), np.arange(200) == 7].astype("f4")
    files = stored_arrays(recorded(x, rule, threshold=threshold), tmp_path)
    found = likeness(x[7:8], guesses(files, 31)).max()
    assert found > 0.999 if kept else found < ALIKE


def test_an_export_has_the_statistics_only_if_asked(rng, tmp_path):
    model = recorded(low_rank(rng, 200, 12, 3), "gpm")
    gpm_tf.export(model, tmp_path / "usual")
    gpm_tf.export(model, tmp_path / "whole", include_inputs=True)
    assert gpm_tf.ProjectionMemory.load(tmp_path / "whole", model).drift()
    memory = gpm_tf.ProjectionMemory.load(tmp_path / "usual", model)
    assert memory.ranks() == model.optimizer.memory.ranks()
    with pytest.raises(ValueError, match="read from an export"):
        memory.drift()


def test_exporting_an_older_memory_warns_of_what_it_holds(tmp_path):
    load_stored(STORED / "v5/model.keras").save(tmp_path / "m.keras")
    with pytest.warns(ProtectionWarning, match="examples can be read back"):
        gpm_tf.export(keras.saving.load_model(tmp_path / "m.keras"), tmp_path / "export")


@pytest.mark.parametrize("rule", ["gpm", "anchored"])
def test_no_step_of_a_series_comes_back(rng, tmp_path, rule):
    """An outlier at one step, one at all steps, near copies, and a channel of one series alone."""
    x, records = low_rank(rng, 600 * 8, 100, 30).reshape(600, 8, 100), normal(rng, 4, 100)
    x[:, :, 0] = records[:, 0] = 0
    x[0, 3], x[1] = records[0], records[1] + 0.01 * normal(rng, 8, 100) * (np.arange(100) > 0)
    x[2:550:11] = records[2] + 0.01 * normal(rng, 50, 8, 100) * (np.arange(100) > 0)
    x[3, :, 0], records[3] = 0.3, x[3].mean(axis=0)
    files = stored_arrays(recorded(x, rule), tmp_path)
    assert likeness(records, guesses(files, 100)).max() < ALIKE
    (tmp_path / "whole").mkdir()  # The guesses do find each record that is there.
    files = stored_arrays(recorded(x, "gpm", threshold=1.0), tmp_path / "whole")
    assert likeness(records, guesses(files, 100)).min() > ALIKE


def test_channels_that_single_series_use_are_not_linked_and_stay_protected(rng):
    """Each series has two channels of its own, at all eight of its steps."""
    x = np.repeat(np.eye(60, dtype="f4"), 2, axis=1)[:, None] * np.ones((8, 1), "f4")
    model = recorded(x, "gpm")
    (matrix,) = model.optimizer.memory.live.layers[id(model.layers[0])].memory.matrices.values()
    moment = matrix.history.moment.expanded().values[0, :120, :120]
    assert np.mean(np.diag(moment, 1)[::2] / np.diag(moment)[::2]) < 0.1 < np.diag(moment).sum()
