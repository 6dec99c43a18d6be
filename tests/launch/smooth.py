"""The MLP with tanh, for comparing runs that round differently.

With ReLU, one input within rounding of 0 switches a unit on in one run alone, and from that step on
the runs part by far more than rounding.
"""

import keras

from gpm_tf.architectures import MLP

GIN = """
from __gin__ import dynamic_registration
from launch import experiment
from tests.launch import smooth

experiment.Experiment.architecture = @smooth.SmoothMLP
"""


class SmoothMLP(MLP):
    def connect(self, x, widths, make, tap):
        x = keras.layers.Flatten()(x)
        for block, width in enumerate(widths):
            x = keras.layers.Activation("tanh")(make.dense(width, f"dense{block + 1}")(x))
        return x
