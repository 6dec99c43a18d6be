"""The defining property of each method that adds weights for each task."""

import keras
import numpy as np
import pytest

from gpm_tf import architectures
from gpm_tf.methods import den, rcl
from gpm_tf.methods.parts.growing import Stack
from tests.methods import small
from tests.methods.test_fixed_size import Images

ADAMW = {"optimizer": keras.optimizers.AdamW, "learning_rate": 0.01, "epochs": 1}


@pytest.mark.parametrize(
    ("name", "settings"), [("pgn", {"column": 2}), ("rcl", {"max_units": 5}), ("stl", {})]
)
def test_old_outputs_never_change(name, settings):
    method, images = small.new(name, **settings), Images(3)
    first = [
        small.logits(method, task.spec.index, images)
        for task in small.learning(method, 3, architectures.LeNet((3, 3, 8, 8)), images, **ADAMW)
    ]
    assert method.footprint()["added_weights"] > 0
    for index, before in enumerate(first):
        np.testing.assert_allclose(small.logits(method, index, images), before, atol=1e-5)


def test_den_selects_the_units_that_reach_the_head():
    first, second, head = np.ones((1, 2, 3)), np.eye(3)[None], np.array([[[1.0], [0], [1]]])
    masks = den.selected(Stack([first, second, head]))
    assert masks[0][0].tolist() == [[True, False, True]] * 2
    assert masks[1][0].tolist() == [[True, False, True], [False] * 3, [True, False, True]]


def test_den_selects_a_part_of_a_network_that_has_no_exact_zeros(rng):
    masks = den.selected(Stack([rng.normal(size=(1, 5, 40)), rng.normal(size=(1, 40, 3))]))
    assert 0.2 < masks[0].mean() < 0.8 and masks[1].all()


def test_den_bounds_the_drift_of_old_units_that_it_has_no_room_to_split():
    method = small.new("den", units=0, pull=0, split_threshold=0.02)
    before, after = (method.layers[0].copy() for _ in small.learning(method))
    assert np.linalg.norm(after - before, axis=(0, 1)).max() <= 0.02


def test_dens_retraining_pulls_towards_the_old_weights():
    moves = []
    for pull in (0, 3):
        method = small.new("den", units=0, pull=pull, split_threshold=99)
        before, after = (method.layers[0].copy() for _ in small.learning(method))
        moves.append(np.linalg.norm(after - before))
    assert 0 < moves[1] < 0.5 * moves[0]


def test_dens_split_restores_the_old_unit_and_keeps_the_new_tasks_outputs(rng):
    old, head, x = rng.normal(size=(1, 5, 4)), rng.normal(size=(1, 4, 3)), rng.normal(size=(9, 5))
    moved = old + np.array([0, 1, 0.001, 0.5])

    def outputs(stack):
        return np.maximum(x @ stack.arrays[0][0], 0) @ stack.arrays[1][0]

    after = den.split(Stack([moved, head]), [old], [3], 0.05)
    assert after.widths == [6]
    np.testing.assert_array_equal(after.arrays[0][..., [1, 3]], old[..., [1, 3]])
    np.testing.assert_allclose(outputs(after), outputs(Stack([moved, head])))


@pytest.mark.parametrize(
    ("settings", "widths"),
    [({}, [18, 14]), ({"group_lasso": 10}, [16, 12]), ({"loss_threshold": 99}, [16, 12])],
)
def test_den_expands_only_with_units_that_are_needed(settings, widths):
    method = small.new("den", split_threshold=99, **settings)
    list(small.learning(method))
    assert method.stamps == [[16, 12], widths]


def test_rcls_controller_learns_to_propose_what_is_rewarded():
    controller = rcl.Controller([2, 1], np.random.RandomState(0))
    for _ in range(60):
        added = controller.propose()
        assert added[1] <= 1
        controller.reinforce(added, float(added[0] == 2))
    assert np.exp(controller.log_probabilities()[0][2]) > 0.45  # It starts at a third.


def test_apd_holds_old_kernels_while_the_shared_one_moves():
    moves = {}
    for drift in (0, 100):
        method = small.new("apd", drift=drift)
        options = {"optimizer": keras.optimizers.Adam, "learning_rate": 0.002, "epochs": 8}
        tasks = small.learning(method, **options)
        next(tasks)
        before = method.kernel(0, 0)
        next(tasks)
        moves[drift] = np.linalg.norm(method.kernel(0, 0) - before)
    assert moves[100] < 0.1 * moves[0]


def test_apds_clustering_moves_what_tasks_agree_on_to_their_group(rng):
    method = small.new("apd", cluster_every=3)
    method.build(architectures.MLP((16, 12)), small.Blobs().specs(), 0)
    tasks = [small.Blobs().load(index) for index in range(3)]
    common, other = rng.normal(size=(2, 20, 16))
    apart = common + 0.004
    apart[0, 0] += 1
    for task, value in zip(tasks, (common, other, apart), strict=True):
        method.step(task)
        method.own[-1][0].assign(value)
    method.consolidate(tasks[2], small.trainer())
    assert [groups[0] for groups in method.group_of] == [0, None, 0]
    assert np.count_nonzero(method.own[2][0]) == 1
    np.testing.assert_allclose(method.own[2][0] + method.groups[0][0], apart, atol=0.00201)
