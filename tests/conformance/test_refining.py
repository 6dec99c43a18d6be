"""Inputs that Gaussians describe badly get stand-ins that are refined from their features.

That is for a model that cannot be rehearsed at its head.
"""

import copy

import keras
import numpy as np
import pytest
from keras import layers as L

from gpm_tf import GPMOptimizer, ProjectionMemory
from gpm_tf.core.anchored import features, objective, stand_ins
from gpm_tf.core.anchored.at_head import choosing
from tests.helpers import normal, outputs, spikes

pytestmark = pytest.mark.filterwarnings("error::gpm_tf.ProtectionWarning")


def network():
    layers = L.Conv1D(16, 1, activation="relu"), L.GlobalAveragePooling1D(), L.Dense(4)
    return keras.Sequential([keras.Input((64, 4)), *layers])


def copy_of(model):
    (other := network()).set_weights(model.get_weights())
    return other


def test_the_mismatch_is_the_squared_gap_of_means_and_deviations_beyond_chance(rng):
    real, made = normal(rng, 2, 4000, 8)
    assert features.mismatch([real], [made]) < 0.001
    assert features.mismatch([real, real], [made, 1.3 * made + 0.4]) == pytest.approx(
        0.25, abs=0.02
    )


def test_refined_stand_ins_match_the_features_keep_old_classes_and_are_no_examples(
    rng, monkeypatch
):
    monkeypatch.setattr(objective, "TUNING", objective.Tuning(refined_rows=128))
    monkeypatch.setattr(choosing, "may_qualify", lambda model: False)
    model, old, new = network(), spikes(rng, 256, [0, 1]), spikes(rng, 256, [2, 3])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(GPMOptimizer(keras.optimizers.Adam(0.05), rule="anchored"), loss)
    model.fit(*old, batch_size=64, epochs=10, verbose=0)
    with monkeypatch.context() as patch:
        patch.setattr(objective, "TUNING", objective.Tuning(poor=np.inf))
        (unrefined := ProjectionMemory(rule="anchored")).update(
            copy_of(model), old[0], outputs="logits", batch_size=128
        )
    report = model.optimizer.update_memory(model, old[0], batch_size=128)
    assert "inputs refined" in report.rehearsal
    (task,) = (model := copy.deepcopy(model)).optimizer.memory.live.tasks
    assert (
        task.mismatch < unrefined.live.tasks[0].mismatch / 3
        and task.stand_ins[0].arrays[0].dtype == stand_ins.FLOAT8
    )
    made = task.stand_ins[0].arrays[0].astype("f4").reshape(-1, 64 * 4)
    recorded, unseen = (
        np.linalg.norm(made[:, None] - x.reshape(256, -1), axis=2).min(axis=1).mean()
        for x in (old[0], spikes(rng, 256, [0, 1])[0])
    )
    assert recorded > 0.95 * unseen
    model.fit(*new, batch_size=64, epochs=50, verbose=0)
    kept, learned = (np.mean(outputs(model, x).argmax(1) == y) for x, y in (old, new))
    assert kept > 0.9 and learned > 0.9  # Fine-tuning keeps none.
    (public,) = model.optimizer.memory.live.snapshot().published().tasks
    assert not public.stand_ins and public.held_out is None


def test_poor_stand_ins_are_told_of_and_make_the_check_doubtful(rng, monkeypatch):
    monkeypatch.setattr(objective, "TUNING", objective.Tuning(refining_steps=0))
    model, memory = network(), ProjectionMemory(rule="anchored")
    report = memory.update(model, spikes(rng, 128, [0])[0], outputs="logits", batch_size=128)
    assert "That is poor" in report.rehearsal and "keep=N" in report.rehearsal
    assert "too unlike" in memory.check(model).doubts["1"] and np.isnan(memory.check(model)["1"])


@pytest.mark.parametrize(("scale", "offset"), [(1000, 0), (1, 100)])
def test_stand_ins_that_a_byte_would_spoil_take_more(rng, monkeypatch, scale, offset):
    monkeypatch.setattr(objective, "TUNING", objective.Tuning(refined_rows=128))
    model, memory = network(), ProjectionMemory(rule="anchored")
    kernel, bias = model.layers[0].get_weights()
    model.layers[0].set_weights([kernel / scale, bias - offset * kernel.sum(axis=(0, 1))])
    x = scale * spikes(rng, 256, [0, 1])[0] + offset
    memory.update(model, x, outputs="logits", batch_size=128)
    ((rows,),) = (task.stand_ins for task in memory.live.tasks)
    (made,) = rows.arrays
    assert rows.origin == "refined" and made.itemsize > 1 and np.isfinite(made).all()
