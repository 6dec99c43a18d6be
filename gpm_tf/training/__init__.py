"""Fits and scores one model: batching, distribution, schedules and best weights."""

from gpm_tf.training.cluster import Cluster, on_gpu
from gpm_tf.training.schedules import Constant, ExponentialDecay, LinearDecay, Plateau, Schedule
from gpm_tf.training.scoring import Score, score
from gpm_tf.training.step import Batch, Step
from gpm_tf.training.trainer import DivergedError, Journal, Trainer

__all__ = [
    "Batch",
    "Cluster",
    "Constant",
    "DivergedError",
    "ExponentialDecay",
    "Journal",
    "LinearDecay",
    "Plateau",
    "Schedule",
    "Score",
    "Step",
    "Trainer",
    "on_gpu",
    "score",
]
