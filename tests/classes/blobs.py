"""Small labelled data and models, shared by the tests of the incremental head."""

import keras
import numpy as np

import gpm_tf


def blobs(classes=6, each=20, dim=8, spread=2.0, draw=0):
    """Returns Gaussian classes in a random order. Another `draw` has the same centres."""
    centres = spread * np.random.default_rng(99).normal(size=(classes, dim))
    rng = np.random.default_rng(draw)
    y = rng.permutation(np.repeat(np.arange(classes), each))
    return (centres[y] + rng.normal(size=(len(y), dim))).astype("f4"), y


def classifier(dim=8, **options):
    """Returns a model of a small backbone and a head, and the head."""
    head = gpm_tf.IncrementalHead(**{"width": 64, **options})
    backbone = keras.Sequential([keras.Input((dim,)), keras.layers.Dense(12, name="dense")])
    return keras.Sequential([keras.Input((dim,)), backbone, head]), head


def accuracy(model, head, x, y):
    return np.mean(head.classes[np.argmax(model(x), axis=1)] == y)


def learned(x, y, **options):
    """Returns a head that has learned these features."""
    gpm_tf.learn_classes(head := gpm_tf.IncrementalHead(**options), x, y)
    return head
