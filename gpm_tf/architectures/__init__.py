"""The paper's four networks, the user's own backbone, and batch-norm statistics per task."""

from gpm_tf.architectures.alexnet import AlexNet
from gpm_tf.architectures.backbone import Backbone
from gpm_tf.architectures.base import Architecture, Tap
from gpm_tf.architectures.dropout import dropout_before_norms
from gpm_tf.architectures.lenet import LeNet
from gpm_tf.architectures.mlp import MLP
from gpm_tf.architectures.resnet import ResNet18
from gpm_tf.architectures.statistics import (
    TaskModel,
    assign_statistics,
    batch_statistics,
    measure_statistics,
    moved_statistics,
    norm_layers,
    unlikeness,
)

__all__ = [
    "MLP",
    "AlexNet",
    "Architecture",
    "Backbone",
    "LeNet",
    "ResNet18",
    "Tap",
    "TaskModel",
    "assign_statistics",
    "batch_statistics",
    "dropout_before_norms",
    "measure_statistics",
    "moved_statistics",
    "norm_layers",
    "unlikeness",
]
