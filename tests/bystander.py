"""Ordinary Keras programs, which print all that they compute. `test_hooks.py` runs this file.

With any argument, it first gives each function that gpm_tf wraps one more keyword, as a later Keras
might, and imports gpm_tf. It then also runs a program that uses the library.
"""

import copy
import functools
import hashlib
import sys
import warnings

import keras
import numpy as np
import tensorflow as tf
from keras import layers as L
from keras.src.saving import saving_lib

X, Y = np.random.default_rng(0).normal(size=(2, 8, 4)).astype("f4")
FUNCTION = type(tf.function(lambda: None))
WRAPPED = {
    (next(one for one in getattr(owner, "__mro__", [owner]) if name in vars(one)), name)
    for owner, names in [
        (saving_lib, ["_save_state", "_load_state", "_model_from_config"]),
        (keras.Model, ["_post_build", "compile", "set_weights"]),
        (keras.Optimizer, ["apply"]),
        (tf.train.Checkpoint, ["read", "_write"]),
        (FUNCTION, ["_initialize"]),
    ]
    for name in names
}


def functions():
    """Returns every function of Keras' modules and classes, and of two of TensorFlow's."""
    modules = [one for name, one in list(sys.modules.items()) if name.startswith("keras.src")]
    classes = [kind for one in modules for kind in vars(one).values() if isinstance(kind, type)]
    classes = [kind for kind in classes if kind.__module__.startswith("keras")]
    owners = *modules, *classes, tf.train.Checkpoint, FUNCTION
    return {(o, name): one for o in owners for name, one in vars(o).items() if callable(one)}


def change_each(change):
    for owner, name in WRAPPED:
        setattr(owner, name, change(getattr(owner, name)))


def taking_one_more(function):
    @functools.wraps(function)
    def call(*args, one_more, **kwargs):
        return function(*args, **kwargs)

    return call


def passing_one_more(function):
    return functools.wraps(function)(lambda *a, **k: function(*a, one_more=1, **k))


def show(name, model):
    weights = b"".join(np.asarray(one).tobytes() for one in model.get_weights())
    print(name, hashlib.sha256(weights).hexdigest(), sorted(vars(model)))


def ordinary():
    keras.utils.set_random_seed(0)
    (norm := L.Normalization()).adapt(X)
    model = keras.Sequential([keras.Input((4,)), norm, L.Dense(4, lora_rank=2), L.Dropout(0.5)])
    model.compile("adam", "mse")
    print(model.fit(X, Y, epochs=2, verbose=0).history)
    for name in "m.keras", "m.weights.h5":
        (model.save_weights if "weights" in name else model.save)(name)
        model.load_weights(name)
        show(name, model)
    with open("m.weights.h5", "rb") as file:
        print(len(file.read()))
    show("loaded", keras.saving.load_model("m.keras"))
    show("copied", clone := copy.deepcopy(model))
    clone.set_weights(model.get_weights())
    clone.optimizer = [keras.optimizers.SGD(), keras.optimizers.Adam()]
    for owner in None, clone:
        note = keras.callbacks.LambdaCallback(on_train_end=print)
        callbacks = keras.callbacks.CallbackList([note], model=owner)
        callbacks.on_train_begin(), callbacks.on_epoch_begin(0), callbacks.on_train_end()
    path = tf.train.Checkpoint(step=tf.Variable(3), model=model).write("c")
    checkpoint = tf.train.Checkpoint(step=tf.Variable(0), parts={1: tf.Variable(0)})
    checkpoint.read(path).expect_partial()
    print(int(checkpoint.step))


def protected(gpm_tf):
    model = keras.Sequential([keras.Input((4,)), L.Dense(4)])
    model.compile(gpm_tf.GPMOptimizer("sgd"), "mse", run_eagerly=True)
    model.optimizer.update_memory(model, X[:2], 1.0)
    model.save("p.keras")
    loaded = keras.saving.load_model("p.keras")
    loaded.set_weights(loaded.get_weights())
    tf.train.Checkpoint(model=loaded).read(tf.train.Checkpoint(model=loaded).write("p"))
    loaded.fit(X, Y, verbose=0)
    np.testing.assert_allclose(loaded(X[:2]), model(X[:2]), atol=1e-5)
    assert np.abs(loaded(X) - model(X)).max() > 1e-4


if __name__ == "__main__":
    warnings.showwarning = lambda message, *_: print("Warning:", message)
    if sys.argv[1:]:
        change_each(taking_one_more)
        before = functions()
        import gpm_tf

        changed = {key for key, one in functions().items() if before.get(key, one) is not one}
        assert changed == WRAPPED
        assert not {key for key in functions().keys() - before.keys() if isinstance(key[0], type)}
        change_each(passing_one_more)
    ordinary()
    if sys.argv[1:]:
        protected(gpm_tf)
