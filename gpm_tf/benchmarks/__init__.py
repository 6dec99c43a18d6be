"""Task sequences: the paper's five, two that add classes, a quickstart, and the user's own."""

from gpm_tf.benchmarks.base import (
    GROWING_HEAD,
    Benchmark,
    DataError,
    Examples,
    Task,
    TaskSpec,
    adds_classes,
    local_path,
    shares_head,
)
from gpm_tf.benchmarks.cifar import CIFAR100Superclass, SplitCIFAR100
from gpm_tf.benchmarks.encoding import Encoding, Scaling
from gpm_tf.benchmarks.examples import ArrayExamples
from gpm_tf.benchmarks.five_datasets import FiveDatasets
from gpm_tf.benchmarks.incremental import CIFAR100Incremental, SplitMNIST
from gpm_tf.benchmarks.miniimagenet import MiniImageNet
from gpm_tf.benchmarks.own_data import OwnData
from gpm_tf.benchmarks.permuted import PermutedMNIST, Quickstart
from gpm_tf.benchmarks.task_sequence import TaskSequence

__all__ = [
    "GROWING_HEAD",
    "ArrayExamples",
    "Benchmark",
    "CIFAR100Incremental",
    "CIFAR100Superclass",
    "DataError",
    "Encoding",
    "Examples",
    "FiveDatasets",
    "MiniImageNet",
    "OwnData",
    "PermutedMNIST",
    "Quickstart",
    "Scaling",
    "SplitCIFAR100",
    "SplitMNIST",
    "Task",
    "TaskSequence",
    "TaskSpec",
    "adds_classes",
    "local_path",
    "shares_head",
]
