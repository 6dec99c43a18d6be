"""The defining property of each method that keeps one network, against NumPy where it is maths."""

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

from gpm_tf import architectures, benchmarks, training
from gpm_tf.methods import gem, owm
from gpm_tf.methods.parts.pooling import JointStep, Pooled
from gpm_tf.training.loop import Loop
from tests.methods import small
from tests.runner.tiny import Blobs


def change_of_one_step(step, x, y):
    """Returns minus the change of the weights under SGD at rate 1, and undoes it."""
    weights, optimizer = step.trainable_variables, step.wrap(keras.optimizers.SGD(1.0))
    optimizer.build(weights)
    before = [w.numpy() for w in weights]
    loop = Loop(step, optimizer, training.Cluster(), x.shape[1:], False)
    loop.epoch(benchmarks.ArrayExamples(x, y), np.arange(len(y)), len(y), lambda share: None)
    change = small.flat(before) - small.flat([w.numpy() for w in weights])
    for weight, value in zip(weights, before, strict=True):
        weight.assign(value)
    return change


def gradient(compute, weights):
    with tf.GradientTape() as tape:
        value = compute()
    return small.flat(tape.gradient(value, weights))


def contradicting(name, tasks, **settings):
    """Returns a method, its next step, and a batch of old inputs with other labels."""
    method, benchmark = small.new(name, **settings), Blobs(tasks + 1, shared=True)
    list(small.learning(method, tasks, benchmark=benchmark, epochs=1, learning_rate=0.1))
    step = method.constrained_step(benchmark.load(tasks), small.trainer())
    x, y = method.episodes[0]
    return method, step, x, (y + 1) % 3


def test_agem_never_opposes_the_reference_gradient():
    method, step, x, y = contradicting("agem", 1, reference_batch_size=99)
    weights = step.trainable_variables
    reference = gradient(lambda: step.loss(*method.episodes[0]), weights)
    raw = gradient(lambda: step.loss(x, y), weights)
    assert raw @ reference < -0.01
    expected = raw - raw @ reference / (reference @ reference) * reference
    np.testing.assert_allclose(change_of_one_step(step, x, y), expected, atol=1e-5)
    np.testing.assert_allclose(change_of_one_step(step, *method.episodes[0]), reference, atol=1e-5)
    assert np.bincount(method.episodes[0][1]).tolist() == [3, 3, 3]


def test_gem_opposes_no_old_task():
    method, step, x, y = contradicting("gem", 3, margin=0)
    weights = step.trainable_variables
    old = np.stack([gradient(lambda e=e: step.loss(*e), weights) for e in method.episodes])
    raw = old @ gradient(lambda: step.loss(x, y), weights)
    assert raw.min() < -0.05
    assert (old @ change_of_one_step(step, x, y)).min() > 0.02 * raw.min()


@hypothesis.given(st.integers(0, 999), st.integers(1, 9), st.sampled_from([0.0, 0.5]))
def test_gems_multipliers_meet_the_optimality_conditions(seed, tasks, margin):
    random = np.random.default_rng(seed)
    old, new = random.normal(size=(tasks, 12)), random.normal(size=12)
    v = gem.multipliers(old @ old.T, old @ new, margin)
    if (old @ new >= 0).all():
        assert not v.any()
        return
    slope = (old @ old.T + gem.RIDGE * np.eye(tasks)) @ v + old @ new
    assert v.min() >= margin and slope.min() > -1e-4
    np.testing.assert_allclose(slope * (v - margin), 0, atol=1e-4)


def test_ogd_equals_projecting_on_whole_stored_gradients():
    method, benchmark = small.new("ogd", gradients_per_task=99), Blobs(2, shared=True)
    (task,) = small.learning(method, 1, benchmark=benchmark)
    model = method.network.model(0)
    weights, (x, y) = model.trainable_variables, small.everything(task.train)
    stored = [gradient(lambda i=i: model(x[i : i + 1])[0, y[i]], weights) for i in range(len(y))]
    basis = np.linalg.qr(np.transpose(stored)).Q
    step, (x, y) = method.step(benchmark.load(1)), small.everything(benchmark.load(1).train)
    raw = gradient(lambda: step.loss(x, y), weights)
    assert np.linalg.norm(basis.T @ raw) > 0.1
    expected = raw - basis @ (basis.T @ raw)
    np.testing.assert_allclose(change_of_one_step(step, x, y), expected, atol=1e-4)


@hypothesis.given(st.integers(0, 999), st.integers(1, 9), st.sampled_from([1.0, 1e-4]))
def test_owms_block_update_equals_one_update_per_row(seed, count, alpha):
    random = np.random.default_rng(seed)
    rows, start = random.normal(size=(count, 5)), np.diag(random.uniform(0.1, 1, 5))
    expected = start.copy()
    for row in rows:
        expected -= np.outer(expected @ row, expected @ row) / (alpha + row @ expected @ row)
    found = owm.shrunk(tf.constant(start), tf.constant(rows), tf.constant(alpha, tf.float64))
    np.testing.assert_allclose(found, expected, atol=1e-8)


def test_owm_multiplies_a_convolutions_gradient_by_the_inverse_of_its_patches_moment(rng):
    method, spec = small.new("owm"), benchmarks.TaskSpec(0, "", "task_0", 3, (6, 6, 1))
    method.build(architectures.LeNet((2, 2, 4, 4)), [spec], 0)
    step, x, y = (
        method.step(benchmarks.Task(spec, None, None)),
        rng.random((4, 6, 6, 1)),
        [0, 1, 2, 0],
    )
    x = x.astype("f4")
    raw = gradient(lambda: step.loss(x, y), step.trainable_variables)[:50].reshape(25, 2)
    padded = np.pad(x.mean(axis=0)[..., 0], 2)
    patches = np.lib.stride_tricks.sliding_window_view(padded, (5, 5)).reshape(-1, 25)
    expected = np.linalg.solve(np.eye(25) + patches.T @ patches, raw)
    np.testing.assert_allclose(change_of_one_step(step, x, y)[:50], expected.ravel(), atol=1e-5)


def test_ewcs_penalty_is_the_mean_squared_gradient_times_the_squared_move():
    method, squares = small.new("ewc", strength=6, fisher_batch_size=99), []
    for task in small.learning(method):
        step, weights = method.step(task), method.network.body.trainable_variables
        batch = small.everything(task.train)
        squares.append(gradient(lambda s=step, b=batch: s.loss(*b), weights) ** 2)
    np.testing.assert_allclose(small.flat(method.fisher), np.mean(squares, axis=0), atol=1e-7)
    assert float(step.penalty()) == 0
    for weight in weights:
        weight.assign_add(np.full(weight.shape, 0.5, "f4"))
    assert float(step.penalty()) == pytest.approx(3 * np.mean(squares, axis=0).sum() / 4, rel=1e-4)


def test_ewc_holds_stiff_weights_without_diverging():
    moves = []
    for strength in (0, 1e12):
        method = small.new("ewc", strength=strength)
        first, second = (
            small.flat(method.network.body.get_weights()) for _ in small.learning(method)
        )
        moves.append(np.linalg.norm(second - first))
    assert moves[1] < 0.5 * moves[0]


def test_the_reservoir_is_a_uniform_sample_and_replays_only_what_came_before():
    kept = np.zeros(100)
    for seed in range(300):
        method, slots = small.new("er_res", memory_size=20, replay_batch_size=3), []
        method.seen = 0
        order = method._with_replay(np.arange(100), slots, 10, np.random.RandomState(seed))
        kept[slots] += 1
        batches = order.reshape(10, 13)
        assert (batches[1:, 10:] < batches[1:, :1]).all() and len(set(slots)) == 20
    np.testing.assert_allclose(kept.reshape(5, 20).mean(axis=1) / 300, 0.2, atol=0.02)


def test_a_mixed_batch_sends_each_example_to_its_own_head():
    method = small.new("finetune")
    tasks = list(small.learning(method))
    pool = Pooled([task.train for task in tasks], [0, 3])
    x, y = pool.take(np.array([70, 3, 66, 5]))
    np.testing.assert_array_equal(x[[0, 2]], tasks[1].train.take([5, 1])[0])
    losses = [
        training.Step(method.network.model(i)).loss(*tasks[i].train.take(rows))
        for i, rows in enumerate([[3, 5], [5, 1]])
    ]
    assert float(JointStep(method.network, 1).loss(x, y)) == pytest.approx(np.mean(losses))


class Images(Blobs):
    def specs(self):
        return [benchmarks.TaskSpec(i, "", f"task_{i}", 3, (10, 10, 1)) for i in range(self.tasks)]

    def examples(self, index, count):
        x, y = small.everything(super().examples(index, count))
        return benchmarks.ArrayExamples(np.tile(x, 5).reshape(-1, 10, 10, 1), y)


@pytest.mark.parametrize(
    "architecture", [architectures.LeNet((4, 4, 8, 8)), architectures.ResNet18((12,) * 4)]
)
def test_hat_leaves_alone_what_an_old_task_uses(architecture):
    method, images = small.new("hat"), Images(2)
    options = {"optimizer": keras.optimizers.AdamW, "learning_rate": 0.01, "epochs": 1}
    tasks = small.learning(method, 2, architecture, images, **options)
    next(tasks)
    gates = small.flat([gate for _, gate in method.substitutes(0)])
    assert (
        0.2 < np.mean(gates > 0.5) < 0.8
    )  # As learned: the task uses some units, and leaves some.
    undecided = 0
    for embedding in method.embeddings[0]:  # A half-open gate protects by half: settle those few.
        learned = embedding.numpy()
        undecided += np.sum(np.abs(learned) < 0.05)
        embedding.assign(np.sign(learned) * np.maximum(np.abs(learned), 0.05))
    assert undecided < 0.15 * len(gates)
    before, weights = small.logits(method, 0, images), method.network.body.trainable_weights
    values = [weight.numpy() for weight in weights]
    next(tasks)
    assert np.ptp(before) > 0.01
    # LeNet's response normalisation lets a closed filter touch its neighbours, very slightly.
    np.testing.assert_allclose(small.logits(method, 0, images), before, atol=2e-3)
    assert np.abs(small.flat([w.numpy() for w in weights]) - small.flat(values)).max() > 0.01


def test_interference_is_the_change_of_the_first_tasks_responses():
    found = {}
    for threshold in (0.3, 1.0):
        method = small.new("gpm", threshold=threshold, interference=True)
        tasks = small.learning(method)
        first, kernel = next(tasks), method.network.body.weights[0]
        before = kernel.numpy()
        next(tasks)
        found[threshold] = method.analyses()["interference"]["dense1"]["rms"]
        change = small.everything(first.train)[0] @ (kernel.numpy() - before)
        assert found[threshold] == pytest.approx(np.sqrt(np.mean(change**2)), abs=1e-6)
    assert found[1.0] < 1e-5 < 0.01 < found[0.3]
