"""Facts about the public data sets that TFDS has."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class Source:
    """A public image data set.

    Attributes:
        name: Its name in `data_dir`.
        tfds_name: Its name in TFDS.
        url: The folder that holds the original files.
        originals: Their names, and their sizes in bytes.
        unpacked: For gzipped originals, the first digits of the SHA-256 of their content.
        class_names: The names of the labels, where their order matters to a protocol.
    """

    name: str
    size: int
    channels: int
    classes: int
    tfds_name: str = ""
    url: str = ""
    originals: dict[str, int] = dataclasses.field(default_factory=dict)
    unpacked: tuple[str, ...] = ()
    class_names: tuple[str, ...] = ()


# CIFAR-100's fine classes, by coarse label. Fine labels number them alphabetically.
SUPERCLASSES = {
    "aquatic_mammals": ("beaver", "dolphin", "otter", "seal", "whale"),
    "fish": ("aquarium_fish", "flatfish", "ray", "shark", "trout"),
    "flowers": ("orchid", "poppy", "rose", "sunflower", "tulip"),
    "food_containers": ("bottle", "bowl", "can", "cup", "plate"),
    "fruit_and_vegetables": ("apple", "mushroom", "orange", "pear", "sweet_pepper"),
    "household_electrical_devices": ("clock", "keyboard", "lamp", "telephone", "television"),
    "household_furniture": ("bed", "chair", "couch", "table", "wardrobe"),
    "insects": ("bee", "beetle", "butterfly", "caterpillar", "cockroach"),
    "large_carnivores": ("bear", "leopard", "lion", "tiger", "wolf"),
    "large_man-made_outdoor_things": ("bridge", "castle", "house", "road", "skyscraper"),
    "large_natural_outdoor_scenes": ("cloud", "forest", "mountain", "plain", "sea"),
    "large_omnivores_and_herbivores": ("camel", "cattle", "chimpanzee", "elephant", "kangaroo"),
    "medium_mammals": ("fox", "porcupine", "possum", "raccoon", "skunk"),
    "non-insect_invertebrates": ("crab", "lobster", "snail", "spider", "worm"),
    "people": ("baby", "boy", "girl", "man", "woman"),
    "reptiles": ("crocodile", "dinosaur", "lizard", "snake", "turtle"),
    "small_mammals": ("hamster", "mouse", "rabbit", "shrew", "squirrel"),
    "trees": ("maple_tree", "oak_tree", "palm_tree", "pine_tree", "willow_tree"),
    "vehicles_1": ("bicycle", "bus", "motorcycle", "pickup_truck", "train"),
    "vehicles_2": ("lawn_mower", "rocket", "streetcar", "tank", "tractor"),
}

CIFAR10_CLASSES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)
FASHION_MNIST_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)

_IDX_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)

MNIST = Source(
    "mnist",
    size=28,
    channels=1,
    classes=10,
    tfds_name="mnist",
    url="https://storage.googleapis.com/cvdf-datasets/mnist/",
    originals=dict(zip(_IDX_FILES, (9_912_422, 28_881, 1_648_877, 4_542), strict=True)),
    unpacked=("ba891046e6505d7a", "65a50cbbf4e906d7", "0fa7898d509279e4", "ff7bcfd416de3373"),
)
FASHION_MNIST = Source(
    "fashion_mnist",
    size=28,
    channels=1,
    classes=10,
    tfds_name="fashion_mnist",
    url="http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    originals=dict(zip(_IDX_FILES, (26_421_880, 29_515, 4_422_102, 5_148), strict=True)),
    unpacked=("c59f468a2f672dc8", "bad3541b69d91243", "5b4141f0afbad91e", "0402a96d92fd2663"),
)
CIFAR10 = Source(
    "cifar10",
    size=32,
    channels=3,
    classes=10,
    tfds_name="cifar10",
    url="https://www.cs.toronto.edu/~kriz/",
    originals={"cifar-10-binary.tar.gz": 170_052_171},
)
CIFAR100 = Source(
    "cifar100",
    size=32,
    channels=3,
    classes=100,
    tfds_name="cifar100",
    url="https://www.cs.toronto.edu/~kriz/",
    originals={"cifar-100-binary.tar.gz": 168_513_733},
    class_names=tuple(sorted(name for names in SUPERCLASSES.values() for name in names)),
)
SVHN = Source(
    "svhn",
    size=32,
    channels=3,
    classes=10,
    tfds_name="svhn_cropped",
    url="http://ufldl.stanford.edu/housenumbers/",
    originals={"train_32x32.mat": 182_040_794, "test_32x32.mat": 64_275_384},
)
