"""The reduced ResNet18 of miniImageNet and 5-Datasets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras

from gpm_tf.architectures.base import Tap
from gpm_tf.architectures.builder import Builder, PaperNetwork

# On CPUs with AVX-512, oneDNN's gradient of a strided 1x1 convolution with fewer input channels
# than this writes past its buffer, and the process crashes.
NARROW = 16


class ResNet18(PaperNetwork):
    """A `stem`, four stages of two basic blocks, and 2x2 average pooling.

    A block lists its convolutions as `stageS_blockB_conv1`, `..._conv2` and, in the first block of
    stages 2 to 4, `..._shortcut`. The tap follows every ReLU and receives the stage's index, so it
    sees index 0 five times (the stem belongs to the first stage) and the others four times.

    Args:
        widths: Filters of each stage.
        first_stride: The stem's stride: 1 for 32x32 images, 2 for miniImageNet's 84x84.
    """

    blocks = 4

    def __init__(self, widths: Sequence[int] = (20, 40, 80, 160), first_stride: int = 1) -> None:
        super().__init__(widths)
        if first_stride not in (1, 2):
            raise ValueError(f"`first_stride` must be 1 or 2. Received: {first_stride=}.")
        self.first_stride = first_stride
        self.smallest_image = 8 * first_stride + 1

    def connect(self, x: Any, widths: tuple[int, ...], make: Builder, tap: Tap) -> Any:
        def conv_norm(x: Any, width: int, size: int, stride: int, name: str) -> Any:
            padding = "same"
            if size == 3 and stride == 2:  # Here "same" would pad only the bottom and the right.
                x, padding = keras.layers.ZeroPadding2D(1, name=f"{name}_pad")(x), "valid"
            elif stride == 2 and x.shape[-1] < NARROW:  # The same function, in two layers.
                x, stride = keras.layers.AveragePooling2D(1, 2, name=f"{name}_skip")(x), 1
            x = make.conv(width, size, name, strides=stride, padding=padding)(x)
            return make.norm(f"{name}_norm")(x)

        def relu(x: Any, stage: int, name: str) -> Any:
            return tap(stage, keras.layers.Activation("relu", name=f"{name}_relu")(x))

        x = relu(conv_norm(x, widths[0], 3, self.first_stride, "stem"), 0, "stem")
        for stage, width in enumerate(widths):
            for block in (1, 2):
                name = f"stage{stage + 1}_block{block}"
                stride = 2 if stage > 0 and block == 1 else 1
                y = conv_norm(x, width, 3, stride, f"{name}_conv1")
                y = conv_norm(relu(y, stage, f"{name}_conv1"), width, 3, 1, f"{name}_conv2")
                if stride == 2:
                    x = conv_norm(x, width, 1, stride, f"{name}_shortcut")
                x = relu(keras.layers.Add(name=f"{name}_add")([y, x]), stage, name)
        x = keras.layers.AveragePooling2D(2, name="pool")(x)
        return keras.layers.Flatten(name="flatten")(x)
