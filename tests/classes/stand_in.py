"""Runs examples/new_classes.py with a bag of words in the place of MiniLM."""

import functools
import sys
from unittest import mock

import keras
import numpy as np

import gpm_tf
from examples import new_classes


def encoder():
    inputs = {name: keras.Input((None,), name=name) for name in ("token_ids", "padding_mask")}
    words = keras.layers.Embedding(100, 32)(inputs["token_ids"])
    return keras.Model(inputs, keras.ops.sum(words * inputs["padding_mask"][..., None], axis=1))


def tokenize(sentences):
    ids = np.array([sentence.split() for sentence in sentences], int)
    return {"token_ids": ids, "padding_mask": np.ones_like(ids)}


def main(*arguments):
    parts = {"pretrained_encoder": encoder, "pretrained_tokenizer": lambda: tokenize}
    small = functools.partial(gpm_tf.IncrementalHead, width=64)
    with mock.patch.multiple(new_classes, **parts), mock.patch("gpm_tf.IncrementalHead", small):
        new_classes.main(list(map(str, arguments)))


if __name__ == "__main__":
    main(*sys.argv[1:])
