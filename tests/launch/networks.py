"""Small networks for the launcher's processes."""

import keras

from gpm_tf.architectures import MLP
from gpm_tf.architectures.dropout import ReluDropout


def gin_file(folder, kind):
    """Writes a gin file that chooses one of these, and returns its flag."""
    (folder / "network.gin").write_text(
        "from __gin__ import dynamic_registration\n"
        "from launch import experiment\n"
        "from tests.launch import networks\n"
        f"experiment.Experiment.architecture = @networks.{kind.__name__}\n"
    )
    return f"--gin_file={folder / 'network.gin'}"


class SmoothMLP(MLP):
    """The MLP with tanh, for comparing runs that round differently.

    With ReLU, one input within rounding of 0 switches a unit on in one run alone, and from that
    step on the runs part by far more than rounding.
    """

    def connect(self, x, widths, make, tap):
        x = keras.layers.Flatten()(x)
        for block, width in enumerate(widths):
            x = keras.layers.Activation("tanh")(make.dense(width, f"dense{block + 1}")(x))
        return x


class OneBlock(MLP):
    """One block like AlexNet's: a convolution, batch norm, and dropout with pooling."""

    prefers_xla = False

    def connect(self, x, widths, make, tap):
        x = make.norm("conv_norm")(make.conv(16, 4, "conv", strides=4)(x))
        return keras.layers.Flatten()(ReluDropout(0.2, pool=True, seed=make.seed())(x))
