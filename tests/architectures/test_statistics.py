import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

from gpm_tf.architectures import (
    MLP,
    AlexNet,
    LeNet,
    TaskModel,
    assign_statistics,
    batch_statistics,
    measure_statistics,
    moved_statistics,
    norm_layers,
)
from gpm_tf.architectures.batch_norm import BatchNorm


def make_body():
    """Dropout, a nested stock layer on axis 1, a dense layer and our batch norm."""
    nested = keras.Sequential([keras.layers.BatchNormalization(axis=1, name="first")])
    layers = [keras.layers.Dropout(0.5), nested, keras.layers.Flatten(), keras.layers.Dense(4)]
    return keras.Sequential([keras.Input((3, 2)), *layers, BatchNorm(name="second")])


@pytest.fixture
def body():
    return make_body()


@pytest.fixture
def head():
    return MLP().head(4, 2, name="head", seed=0)


@pytest.fixture
def x(rng):
    return rng.normal(3, 2, (12, 3, 2)).astype("float32")


def by_hand(body, x):
    """Returns the second batch norm's inputs and outputs under batch statistics."""
    x = (x - x.mean((0, 2), keepdims=True)) / np.sqrt(x.var((0, 2), keepdims=True) + 1e-3)
    hidden = x.reshape(len(x), -1) @ body.layers[3].kernel.numpy()
    return hidden, (hidden - hidden.mean(0)) / np.sqrt(hidden.var(0) + 1e-3)


def values(model):
    return np.concatenate([variable.numpy().ravel() for variable in model.variables])


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "graph"])
def test_batch_statistics_normalises_by_the_batch_and_leaves_no_trace(body, x, wrap):
    before, stored = values(body), body(x)
    with batch_statistics(body):
        assert_close(wrap(lambda x: body(x, training=False))(x), by_hand(body, x)[1])
    np.testing.assert_array_equal(values(body), before)
    np.testing.assert_array_equal(body(x), stored)


def test_batch_statistics_uses_and_restores_an_instance_call_even_after_an_error(body, x):
    first, second = norm_layers(body)
    stock = second.call
    second.call = doubled = lambda *args, **kwargs: 2 * stock(*args, **kwargs)
    with pytest.raises(KeyError), batch_statistics(body):
        assert_close(body(x), 2 * by_hand(body, x)[1])
        raise KeyError
    assert second.call is doubled
    assert "call" not in vars(first)


def test_measure_pools_unequal_batches_exactly(body, x):
    before, batches = values(body), [x[:9], x[9:] + 5]
    found = measure_statistics(body, iter(batches))
    inputs = np.concatenate(batches)
    hidden = np.concatenate([by_hand(body, batch)[0] for batch in batches])
    expected = [inputs.mean((0, 2)), inputs.var((0, 2)), hidden.mean(0), hidden.var(0)]
    assert_close(np.concatenate(found), np.concatenate(expected))
    np.testing.assert_array_equal(values(body), before)


def test_a_layer_frozen_later_keeps_its_statistics(body, x):
    measure_statistics(body, [x])
    norm_layers(body)[0].trainable = False
    found = measure_statistics(body, [x])
    assert_close(found[:2], [np.zeros(3), np.ones(3)])
    hidden = x.reshape(12, -1) / np.sqrt(1 + 1e-3) @ body.layers[3].kernel.numpy()
    assert_close(found[2], hidden.mean(0))


def test_measure_skips_masked_steps(x):
    layers = [keras.layers.Masking(), keras.layers.BatchNormalization()]
    x[:, 2] = 0
    found = measure_statistics(keras.Sequential([keras.Input((3, 2)), *layers]), [x])
    assert_close(found, [x[:, :2].mean((0, 1)), x[:, :2].var((0, 1))])


def test_measure_traces_once_and_lets_the_body_go(x):
    body, traces = make_body(), []
    flatten = body.layers[2].call
    body.layers[2].call = lambda x: traces.append(1) or flatten(x)
    for size in (12, 5, 7):
        measure_statistics(body, [x[:size], x[:2]])
    assert len(traces) == 1
    reference = weakref.ref(body)
    del body
    gc.collect()
    assert reference() is None


def test_weights_from_an_enclosing_stateless_scope_count(body, head, x):
    kernel = body.layers[3].kernel
    statistics = measure_statistics(body, [x])
    model = TaskModel(body, head, statistics)
    with keras.StatelessScope([(kernel, 2 * kernel)]):
        variance, logits = measure_statistics(body, [x])[3], model(x)
    assert_close(variance, 4 * statistics[3])
    kernel.assign(2 * kernel)
    assert_close(logits, model(x))


def test_assign_is_all_or_nothing(body, x):
    before, statistics = values(body), measure_statistics(body, [x])
    with pytest.raises(ValueError, match="need statistics of shapes"):
        assign_statistics(body, [*statistics[:3], np.ones(9)])
    np.testing.assert_array_equal(values(body), before)
    assign_statistics(body, statistics)
    assert_close(body(x), by_hand(body, x)[1])


def test_no_batches_are_an_error_only_where_there_is_something_to_measure(body):
    assert measure_statistics(MLP().body((3,), seed=0), []) == []
    with pytest.raises(ValueError, match="no examples"):
        measure_statistics(body, [])


def test_task_model_keeps_its_own_statistics_also_in_a_keras_file(body, head, x, tmp_path):
    model = TaskModel(body, head, measure_statistics(body, [x]))
    expected = head(by_hand(body, x)[1])
    assign_statistics(body, measure_statistics(body, [x + 9]))
    assert_close(model(x, training=True), expected)
    assert_close(model.predict(x, batch_size=1, verbose=0), expected)
    assert_close(TaskModel(body, head)(x), head(body(x)))
    model.save(tmp_path / "model.keras")
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(x), expected)


def test_mixed_float16_keeps_statistics_and_logits_in_float32(x):
    keras.config.set_dtype_policy("mixed_float16")
    body, head, x = make_body(), MLP().head(4, 2, name="head", seed=0), 300 * x
    logits = TaskModel(body, head, measure_statistics(body, [x]))(x)  # Variances pass 65,504.
    assert logits.dtype == tf.float32
    np.testing.assert_allclose(logits, head(by_hand(body, x)[1]), atol=0.01)


@pytest.mark.parametrize("architecture", [AlexNet((2, 3, 4, 7, 6)), LeNet((2, 3, 7, 6))])
def test_tasks_export_together_as_plain_ops_with_shared_weights_once(architecture, rng, tmp_path):
    body = architecture.body((20, 20, 3), seed=0)
    x = rng.normal(size=(64, 20, 20, 3)).astype("float32")
    archive, models = keras.export.ExportArchive(), {}
    for task in range(2):
        head = architecture.head(6, 2, name=f"head{task}", seed=task)
        model = models[f"task{task}"] = TaskModel(body, head, measure_statistics(body, [x + task]))
        archive.track(model)
        archive.add_endpoint(f"task{task}", model.call, [tf.TensorSpec([None, 20, 20, 3])])
    archive.write_out(str(tmp_path), verbose=False)

    loaded = tf.saved_model.load(str(tmp_path))
    for name, model in models.items():
        assert_close(getattr(loaded, name)(x[:1]), model(x)[:1])
    stored = tf.train.list_variables(str(tmp_path / "variables" / "variables"))
    assert [shape for _, shape in stored].count([7, 6]) == 1
    graph = (tmp_path / "saved_model.pb").read_bytes()
    assert b"PyFunc" not in graph
    assert b"_XlaMustCompile" not in graph


def test_moved_statistics_are_exact_where_each_channel_is_scaled_and_shifted(rng):
    norm = BatchNorm(epsilon=1e-7)
    body = keras.Sequential([keras.Input((5,)), dense := keras.layers.Dense(4), norm])
    old, new = rng.normal(2, 3, (50, 5)).astype("f4"), rng.normal(-1, 1, (20, 5)).astype("f4")
    stale, before = (measure_statistics(body, [x]) for x in (old, new))
    kernel, bias = dense.kernel.numpy() * [0.5, 1, 2, 3], np.array([4, -1, 0, 2])
    dense.set_weights([kernel, bias])
    moved = moved_statistics(body, stale, before, measure_statistics(body, [new]))
    assert_close(moved, [(old @ kernel + bias).mean(0), (old @ kernel).var(0)])
    assert {array.dtype for array in moved} == {np.dtype("float32")}


def test_a_channel_that_is_constant_on_the_new_inputs_only_shifts(body):
    def statistics(mean, variance):
        return [np.full(size, value, "f4") for size in (3, 4) for value in (mean, variance)]

    moved = moved_statistics(body, statistics(1, 2), statistics(5, 0), statistics(8, 0))
    assert_close(np.concatenate(moved), np.concatenate(statistics(4, 2)))
