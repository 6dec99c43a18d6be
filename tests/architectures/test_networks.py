import random

import keras
import numpy as np
import pytest

from gpm_tf.architectures import MLP, AlexNet, Backbone, LeNet, ResNet18

IMAGE = (32, 32, 3)
SMALL = [MLP((6, 5), 0.5), AlexNet((2, 3, 4, 5, 6)), LeNet((2, 3, 4, 5)), ResNet18((2, 3, 4, 5))]
RESNET = [(3, 3, 3, 20), *[(3, 3, 20, 20)] * 4]
for n in (40, 80, 160):
    RESNET += [(3, 3, n // 2, n), (3, 3, n, n), (1, 1, n // 2, n), (3, 3, n, n), (3, 3, n, n)]
ALEXNET = [(4, 4, 3, 64), (3, 3, 64, 128), (2, 2, 128, 256), (1024, 2048), (2048, 2048)]
LENET = [(5, 5, 3, 20), (5, 5, 20, 50), (3200, 800), (800, 500)]


def kernels(body):
    return [x.kernel for x in body.layers if type(x) in (keras.layers.Dense, keras.layers.Conv2D)]


def same(first, second):
    return all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))


# The counts at 32x32 and 28x28 are those of the official PyTorch modules with one 10-way head.
@pytest.mark.parametrize(
    ("architecture", "input_shape", "shapes", "parameters", "bound"),
    [
        (MLP(), (28, 28, 1), [(784, 100), (100, 100)], 89_400, 1),
        (AlexNet(), IMAGE, ALEXNET, 6_528_896, 1),
        (LeNet(), IMAGE, LENET, 2_991_500, 6**0.5),
        (ResNet18(), IMAGE, RESNET, 1_099_540, 1),
        (ResNet18(first_stride=2), (84, 84, 3), RESNET, 1_099_540 + 10 * (1440 - 640), 1),
    ],
)
def test_matches_the_official_network(architecture, input_shape, shapes, parameters, bound):
    body = architecture.body(input_shape, seed=0)
    head = architecture.head(body.output.shape[-1], 10, name="head", seed=0)
    assert [tuple(kernel.shape) for kernel in kernels(body)] == shapes
    assert sum(np.prod(w.shape) for w in body.trainable_weights + head.weights) == parameters
    for kernel in [*kernels(body), head.kernel]:
        limit = bound / np.sqrt(np.prod(kernel.shape[:-1]))
        assert 0.97 * limit < np.abs(kernel.numpy()).max() <= 1.0001 * limit


def test_strided_convolutions_pad_both_sides():
    body = ResNet18((1, 1, 1, 1), first_stride=2).body((18, 18, 1), seed=0)
    stem = body.get_layer("stem")
    stem.kernel.assign(np.ones((3, 3, 1, 1)))
    sums = keras.Model(body.input, stem.output)(np.ones((1, 18, 18, 1)))[0, ..., 0].numpy()
    assert (sums[0, 0], sums[-1, -1]) == (4, 9)


@pytest.mark.parametrize("architecture", SMALL, ids=lambda a: type(a).__name__)
def test_seed_fixes_weights_dropout_streams_and_names(architecture):
    first, again, other = (architecture.body(IMAGE, seed=seed) for seed in (1, 1, 2))
    assert same(first.variables, again.variables)
    assert [x.name for x in first.layers] == [x.name for x in other.layers]
    assert not any(map(np.array_equal, kernels(first), kernels(other)))


@pytest.mark.parametrize(
    ("architecture", "blocks"),
    zip(SMALL, [range(2), range(5), range(4), [0, *np.repeat(range(4), 4)]], strict=True),
)
def test_tap_sees_each_block_at_its_width_and_replaces_it(architecture, blocks):
    widths, seen = [width + 1 for width in architecture.widths], []

    def tap(block, x):
        seen.append((block, x.shape[-1]))
        return x * 0 + 7

    body = architecture.body(IMAGE, seed=0, widths=widths, tap=tap)
    assert seen == [(block, widths[block]) for block in blocks]
    np.testing.assert_array_equal(body(np.ones((1, *IMAGE))), 7)


@pytest.mark.parametrize("architecture", [SMALL[1], SMALL[3], ResNet18((1,) * 4, first_stride=2)])
def test_the_smallest_image_gives_features_and_a_smaller_one_is_refused(architecture):
    side = architecture.smallest_image
    assert architecture.body((side, side, 1), seed=0).output.shape[-1] > 0
    with pytest.raises(ValueError, match=f"at least {side}x{side}"):
        architecture.body((side - 1, side, 1), seed=0)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: AlexNet(widths=(8, 8)), "5 widths"),
        (lambda: MLP(widths=(0,)), "positive integer"),
        (lambda: AlexNet(dropout=(0.1, 0.2)), "one dropout rate or five"),
        (lambda: ResNet18(first_stride=3), "1 or 2"),
        (lambda: LeNet().body((784,), seed=0), "height, width, channels"),
        (lambda: Backbone("resnet"), "must be a Keras model"),
        (lambda: Backbone(own_model, pooling="mean"), "average"),
        (lambda: Backbone(lambda shape: None).body(IMAGE, seed=0), "must return a Keras model"),
        (lambda: Backbone(own_model).body(IMAGE, seed=0, widths=(4,)), "cannot widen or gate"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()


def own_model(shape):
    layers = [keras.layers.Conv2D(4, 3), keras.layers.Dropout(0.5)]
    return keras.Sequential([keras.Input(shape), *layers])


def test_backbone_seeds_a_factory_and_leaves_the_global_generator_alone():
    state = random.getstate()
    first, again, other = (Backbone(own_model).body(IMAGE, seed=seed) for seed in (1, 1, 2))
    assert same(first.variables, again.variables)
    assert not same(first.weights, other.weights)
    assert random.getstate() == state


@pytest.mark.parametrize(
    ("pooling", "reference"),
    [
        ("average", lambda y: y.mean((1, 2))),
        ("max", lambda y: y.max((1, 2))),
        ("flatten", lambda y: y.reshape(2, -1)),
    ],
)
def test_backbone_copies_a_model_and_flattens_its_output(pooling, reference, rng):
    model, x = own_model(IMAGE), rng.normal(size=(2, *IMAGE))
    model.layers[0].trainable = False
    body = Backbone(model, pooling).body(IMAGE, seed=0)
    np.testing.assert_allclose(body(x), reference(model(x).numpy()), atol=1e-6)
    assert not set(map(id, body.weights)) & set(map(id, model.weights))
    assert not body.trainable_weights
