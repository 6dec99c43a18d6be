"""A backbone that learns between two calls."""

import keras
import numpy as np
import pytest

import gpm_tf
from tests.classes.blobs import accuracy, blobs, classifier

X, Y = blobs(12, 60, spread=1.5)
OLD = Y < 4
pytestmark = [
    pytest.mark.filterwarnings("error:The backbone has changed"),
    pytest.mark.filterwarnings("ignore::gpm_tf.ProtectionWarning"),
]


def taught(**options):
    model, head = classifier(**options)
    gpm_tf.learn_classes(model, X[OLD], Y[OLD])
    return model, head, model.layers[0].get_layer("dense")


def test_old_classes_survive_features_that_have_changed_places(capsys):
    model, head, dense = taught()
    dense.kernel.assign(np.roll(dense.kernel, 1, axis=1))
    assert accuracy(model, head, X[OLD], Y[OLD]) < 0.6
    gpm_tf.learn_classes(model, X[~OLD], Y[~OLD])
    assert accuracy(model, head, X[OLD], Y[OLD]) > 0.85
    assert "were corrected" in capsys.readouterr().err
    gpm_tf.learn_classes(model, X[:1], Y[:1])
    assert not capsys.readouterr().err


@pytest.mark.parametrize("rule", ["gpm", "anchored"])
def test_stock_fit_trains_the_backbone_through_the_head_under_each_rule(rule, tmp_path):
    model, head, dense = taught()
    optimizer = gpm_tf.GPMOptimizer(keras.optimizers.Adam(0.03), rule=rule)
    model.compile(optimizer, "sparse_categorical_crossentropy")
    optimizer.update_memory(model, X[OLD], threshold=0.6)
    gpm_tf.learn_classes(model, X[~OLD], Y[~OLD])
    before, state = dense.kernel.numpy(), head.state
    model.fit(X[~OLD], head.indices(Y[~OLD]), epochs=2, verbose=0)
    assert np.abs(dense.kernel - before).max() > 0.05 and head.state is state
    with pytest.raises(ValueError, match="correct_only=True"):
        gpm_tf.export(model, tmp_path / "export")

    model.save(tmp_path / "model.keras")  # The file must remember the weights from before `fit`.
    model = keras.saving.load_model(tmp_path / "model.keras")
    head = model.layers[-1]
    gpm_tf.learn_classes(model, X[~OLD], correct_only=True)
    gpm_tf.learn_classes(
        exact := keras.Sequential([model.layers[0], gpm_tf.IncrementalHead(64)]), X, Y
    )
    solved = slice(head.state.lift.random.stop)  # These features need none of the waves.
    truth = exact.layers[-1].state.sums.totals[:4, solved]
    errors = [np.linalg.norm(one.sums.totals[:4, solved] - truth) for one in (head.state, state)]
    assert errors[0] < 0.8 * errors[1] and head.counts.sum() == len(X)
    assert model.optimizer.memory.tasks == 1


def test_batch_norms_statistics_and_new_lora_factors_count_as_drift(capsys):
    norm, dense = keras.layers.BatchNormalization(), keras.layers.Dense(12)
    model = keras.Sequential([norm, dense, gpm_tf.IncrementalHead(32)])
    gpm_tf.learn_classes(model, X, Y)
    norm.moving_mean.assign(np.full(8, 0.3))
    gpm_tf.learn_classes(model, X, correct_only=True)
    dense.enable_lora(2)
    dense.lora_kernel_b.assign(np.full((2, 12), 0.1))
    gpm_tf.learn_classes(model, X, correct_only=True)
    assert capsys.readouterr().err.count("were corrected") == 2


@pytest.mark.parametrize(("examples", "sine"), [(3, False), (200, True)])
def test_a_correction_that_cannot_be_trusted_warns(examples, sine):
    dense = keras.layers.Dense(12, keras.ops.sin if sine else None)
    gpm_tf.learn_classes(model := keras.Sequential([dense, gpm_tf.IncrementalHead(32)]), X, Y)
    dense.kernel.assign(dense.kernel * (20 if sine else 1.01))
    with pytest.warns(UserWarning, match=f"from {examples} examples cannot be trusted"):
        gpm_tf.learn_classes(model, X[:examples], Y[:examples], verbose=False)


def test_drift_that_cannot_be_followed_is_refused():
    model, head, dense = taught(follow_drift=False)
    dense.bias.assign(np.ones(12))
    with pytest.raises(ValueError, match="follow_drift=False"):
        gpm_tf.learn_classes(model, X, Y)
    model, head, dense = taught()
    deeper = keras.Sequential([model.layers[0], keras.layers.Dense(12), head])
    with pytest.raises(ValueError, match="other layers"):
        gpm_tf.learn_classes(deeper, X, Y)
    assert len(head.classes) == 4


def test_a_narrow_backbone_that_would_lose_the_first_classes_is_refused():
    (x, y), dense = blobs(6, 40, 20), keras.layers.Dense(16, "relu")
    model = keras.Sequential([keras.Input((20,)), dense, head := gpm_tf.IncrementalHead(128)])
    gpm_tf.learn_classes(model, x[y < 4], y[y < 4])
    state, weights = head.state, dense.get_weights()
    trainer = keras.Sequential([dense, keras.layers.Dense(2, "softmax")])
    trainer.compile(keras.optimizers.Adam(0.1), "sparse_categorical_crossentropy")
    trainer.fit(x[y >= 4], y[y >= 4] - 4, batch_size=8, epochs=3, verbose=0)
    with pytest.raises(ValueError, match="likely to lose them"):
        gpm_tf.learn_classes(model, x[y >= 4], y[y >= 4])
    assert head.state is state
    with pytest.warns(UserWarning, match="cannot be trusted"):
        gpm_tf.learn_classes(model, x[y >= 4], y[y >= 4], force=True)
    assert accuracy(model, head, x[y < 4], y[y < 4]) < 0.7  # So the refusal was right.
    head.state = state
    dense.set_weights(weights)
    assert accuracy(model, head, x[y < 4], y[y < 4]) > 0.95
