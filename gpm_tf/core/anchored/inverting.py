"""Makes stand-ins for an image classifier from the network alone.

Batch norm remembers the mean and the deviation of its inputs on the training data. Images are
changed by gradient descent until they give those statistics, and until each gets a class of its
own (DeepInversion; Yin and others, 2020). They start as *dead leaves*: overlapping discs, which
have the edges and the range of scales that photographs have.
"""

from __future__ import annotations

import functools
from typing import Any

import keras
import numpy as np
from keras import ops

from gpm_tf.core import outputs
from gpm_tf.core.adapters import hub
from gpm_tf.core.anchored import objective, refining
from gpm_tf.core.anchored.features import noting_inputs
from gpm_tf.core.anchored.running import compiled_if_possible
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.messages import progress

# The images are made in this many batches. This and the next two were set on ResNet18.
BATCHES = 8
# A batch has this many images.
BATCH_SIZE = 32
# An image starts with this many discs.
DISCS = 150
# A network that takes images of any size gets ImageNet's usual one.
USUAL_SIZE = 224
# The values of black and of white, in each way that `keras.applications` scales its images.
RANGES = (
    (0, 255),
    (0, 1),
    (-1, 1),
    ((-2.12, -2.04, -1.80), (2.25, 2.43, 2.64)),
    ((-103.9, -116.8, -123.7), (151.1, 138.2, 131.3)),
)


def kind_of_classifier(model: keras.Layer, given: outputs.Kinds) -> str | None:
    """Returns the kind of an image classifier's output, and `None` for any other model."""
    if not internals.nodes_of(model) or len(model.inputs) != 1 or len(model.outputs) != 1:
        return None
    takes_images = len(model.inputs[0].shape) == 4 and model.inputs[0].shape[-1] in (1, 3)
    (output,) = outputs.describe(model, internals.graph_ends(model)[1], given)
    gives_a_class = output.kind in outputs.SOFTMAX and len(model.outputs[0].shape) == 2
    if takes_images and gives_a_class:
        return output.kind
    return None


def invert(model: keras.Model, kind: str, seed: int, verbose: bool) -> list[np.ndarray]:
    """Returns batches of images as the network takes them, after any preprocessor."""
    layers = internals.all_layers(model)
    norms = [layer for layer in layers if isinstance(layer, keras.layers.BatchNormalization)]
    if not norms:
        raise ValueError(
            f"Model '{model.name}' has no batch norm, from which stand-ins for its images could be "
            "made. Pass a few hundred varied photographs as the data, with `keep=256`. Any will "
            "do, and they need no labels."
        )
    rng = np.random.default_rng(seed)
    run = functools.partial(_run, model, norms)
    shape = _image_shape(model)
    starts = [dead_leaves(shape, rng) for _ in range(BATCH_SIZE * BATCHES)]
    batches = np.split(np.stack(starts), BATCHES)
    black, white = _pixel_range(model, run, batches[0])

    def gradient_of(pair: tuple[Tensor, Tensor]) -> Tensor:
        images, labels = pair

        def loss(values: list[Tensor]) -> list[Tensor]:
            result, distance = run(values[0])
            logits = ops.cast(outputs.scores(result, kind), "float32")
            errors = ops.sparse_categorical_crossentropy(labels, logits, from_logits=True)
            return [ops.mean(errors) + objective.TUNING.statistics_weight * distance]

        return backend.differentiate(loss, [images])([ops.ones(())])[0]

    compiled = compiled_if_possible(gradient_of, backend.compiled)
    classes = np.resize(rng.permutation(model.outputs[0].shape[-1]), (BATCHES, BATCH_SIZE))
    step = objective.TUNING.inverting_rate * (white - black)
    inverted = []
    for batch, wanted in zip(progress(batches, "Making images", verbose), classes, strict=True):
        start = black + batch * (white - black)
        labels = wanted.astype("int32")
        inverted.append(refining.descend(compiled, start, labels, step, black, white))
    return inverted


def _run(model: keras.Model, norms: list[Any], images: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the model's output, and how far the batch's statistics are from the stored ones."""
    with noting_inputs(norms, images) as seen:
        inputs = keras.tree.pack_sequence_as(internals.graph_ends(model)[0], [images])
        (result,) = keras.tree.flatten(model(inputs, training=False))
    return result, sum(_distance(norm, seen[id(norm)]) for norm in norms if id(norm) in seen)


def _distance(norm: Any, values: Tensor) -> Tensor:
    """Returns how far the moments of a batch norm's inputs are from its moving averages."""
    channels = ops.moveaxis(ops.cast(values, "float32"), norm.axis, -1)
    mean, variance = ops.moments(ops.reshape(channels, [-1, channels.shape[-1]]), [0])
    deviation = ops.sqrt(variance + norm.epsilon)
    stored_deviation = ops.sqrt(backend.read(norm.moving_variance) + norm.epsilon)
    return ops.norm(mean - backend.read(norm.moving_mean)) + ops.norm(deviation - stored_deviation)


def _image_shape(model: keras.Model) -> tuple[int, ...]:
    shape = model.inputs[0].shape[1:]
    if None in shape:
        shape = _black_and_white(model).shape[1:]
    return tuple(shape)


def _black_and_white(model: keras.Model) -> np.ndarray:
    """Returns a black image and a white one, after any preprocessor."""
    shape = [size or USUAL_SIZE for size in model.inputs[0].shape[1:]]
    images = np.stack([np.zeros(shape, np.float32), np.full(shape, 255, np.float32)])
    return backend.to_numpy(hub.preprocess(model, backend.to_tensor(images)))


def _pixel_range(model: keras.Model, run: Any, images: np.ndarray) -> np.ndarray:
    """Returns black and white. Without a preprocessor, batch norm's statistics tell them."""
    if hub.has_preprocessor(model):
        return _black_and_white(model).mean(axis=(1, 2))

    def distance(ends: np.ndarray) -> float:
        with backend.in_step():
            black, white = ends
            return float(run(backend.to_tensor(black + images * (white - black)))[1])

    columns = (np.array(ends, np.float32).reshape(2, -1) for ends in RANGES)
    return min((ends[:, : images.shape[-1]] for ends in columns), key=distance)


def dead_leaves(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Returns an image with values in [0, 1]. The radii of its discs follow a power law."""
    height, width, channels = shape
    rows, columns = np.ogrid[:height, :width]
    image = np.full(shape, rng.random(channels), np.float32)
    radii = np.sort(height / 32 / np.sqrt(rng.random(DISCS)))
    for radius in radii[::-1]:
        row, column = rng.random(2) * (height, width)
        image[(rows - row) ** 2 + (columns - column) ** 2 < radius**2] = rng.random(channels)
    return image
