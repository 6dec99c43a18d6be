"""Code that never uses the library works as it does without the import."""

import keras
import tensorflow as tf

import gpm_tf  # noqa: F401
from tests.helpers import mlp


def test_callbacks_run_without_a_model_and_beside_a_list_of_optimizers():
    seen, model = [], mlp()
    model.optimizer = [keras.optimizers.SGD(), keras.optimizers.Adam()]
    for owner in None, model:
        note = keras.callbacks.LambdaCallback(on_train_end=lambda logs: seen.append("end"))
        callbacks = keras.callbacks.CallbackList([note], model=owner)
        callbacks.on_train_begin()
        callbacks.on_epoch_begin(0)
        callbacks.on_train_end()
    assert seen == ["end", "end"]


def test_a_checkpoint_is_read_into_a_dict_with_integer_keys(tmp_path):
    path = tf.train.Checkpoint(step=tf.Variable(3)).write(str(tmp_path / "c"))
    checkpoint = tf.train.Checkpoint(step=tf.Variable(0), parts={1: tf.Variable(0)})
    checkpoint.read(path).expect_partial()
    assert int(checkpoint.step) == 3
