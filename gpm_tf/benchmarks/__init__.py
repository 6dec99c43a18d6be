"""Task sequences: the paper's five benchmarks, a quickstart, and the user's own data."""

from gpm_tf.benchmarks.base import (
    Benchmark,
    DataError,
    Examples,
    Scaling,
    Task,
    TaskSpec,
    local_path,
    shares_head,
)
from gpm_tf.benchmarks.cifar import CIFAR100Superclass, SplitCIFAR100
from gpm_tf.benchmarks.examples import ArrayExamples
from gpm_tf.benchmarks.five_datasets import FiveDatasets
from gpm_tf.benchmarks.miniimagenet import MiniImageNet
from gpm_tf.benchmarks.own_data import OwnData
from gpm_tf.benchmarks.permuted import PermutedMNIST, Quickstart
from gpm_tf.benchmarks.task_sequence import TaskSequence

__all__ = [
    "ArrayExamples",
    "Benchmark",
    "CIFAR100Superclass",
    "DataError",
    "Examples",
    "FiveDatasets",
    "MiniImageNet",
    "OwnData",
    "PermutedMNIST",
    "Quickstart",
    "Scaling",
    "SplitCIFAR100",
    "Task",
    "TaskSequence",
    "TaskSpec",
    "local_path",
    "shares_head",
]
