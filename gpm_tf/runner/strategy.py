"""Picks the devices of a run."""

from __future__ import annotations

import json
import os
import shutil
import warnings

import tensorflow as tf

STRATEGIES = ("auto", "cpu", "one_device", "mirrored", "multi_worker")
_TRAINING_ROLES = ("chief", "worker")


def choose_strategy(
    name: str = "auto", cpu_replicas: int = 1
) -> tuple[tf.distribute.Strategy | None, str]:
    """Returns a strategy, or `None` for one device, and a line that says what was chosen.

    Call it before TensorFlow runs anything.

    Args:
        name: `auto` joins the cluster in `TF_CONFIG` if that is set, and else takes every
            visible GPU, or the CPU if there is none.
        cpu_replicas: Splits the CPU into this many devices and uses no GPU, to try distribution.
    """
    if name not in STRATEGIES:
        raise ValueError(f"The strategy must be one of {STRATEGIES}. Received: {name!r}")
    if cpu_replicas < 1 or (cpu_replicas > 1 and name not in ("auto", "mirrored")):
        raise ValueError("`cpu_replicas` must be 1, or above 1 with the mirrored strategy.")
    if name == "cpu" or cpu_replicas > 1:
        tf.config.set_visible_devices([], "GPU")
    gpus = tf.config.get_visible_devices("GPU")
    if not gpus and name != "cpu" and cpu_replicas == 1:
        _warn_of_an_unused_gpu()
    for gpu in gpus:
        tf.config.experimental.set_memory_growth(gpu, True)

    if cpu_replicas > 1:
        parts = [tf.config.LogicalDeviceConfiguration()] * cpu_replicas
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
        devices = [f"CPU:{index}" for index in range(cpu_replicas)]
        return tf.distribute.MirroredStrategy(devices), f"MirroredStrategy on {cpu_replicas} CPUs"
    if name == "multi_worker" or (name == "auto" and os.environ.get("TF_CONFIG")):
        place = _place_in_cluster()
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        replicas = strategy.num_replicas_in_sync
        return strategy, f"MultiWorkerMirroredStrategy with {replicas} replicas, as {place}"
    if name == "mirrored" or (name == "auto" and len(gpus) > 1):
        where = f"{len(gpus)} GPUs" if gpus else "the CPU"
        return tf.distribute.MirroredStrategy(), f"MirroredStrategy on {where}"
    return None, "one GPU" if gpus else "the CPU"


def _warn_of_an_unused_gpu() -> None:
    """TensorFlow falls back to the CPU with only a line in its native log, which runs hide."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if shutil.which("nvidia-smi") and not hidden and not tf.config.list_physical_devices("GPU"):
        warnings.warn(
            "This machine has NVIDIA's driver, but TensorFlow can use no GPU, so the run trains on "
            "the CPU. Usually the CUDA libraries are missing: on Linux, install the `gpu` extra "
            'with pip install ".[gpu]". --debug shows why; --strategy=cpu ends this warning.',
            stacklevel=3,
        )


def _place_in_cluster() -> str:
    try:
        config = json.loads(os.environ["TF_CONFIG"])
        kind, index = config["task"]["type"], int(config["task"]["index"])
        address = config["cluster"][kind][index] if kind in _TRAINING_ROLES else None
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"TF_CONFIG does not describe this worker's place in a cluster ({error!r}). Write "
            '{"cluster": {"worker": ["host0:2222", "host1:2222"]}, "task": {"type": "worker", '
            '"index": 0}}, or unset it to train on this machine alone.'
        ) from error
    if address is None:
        raise ValueError(
            f"TF_CONFIG gives this process the role '{kind}', but a run has only a chief and "
            "workers, which also do the scoring. Start no process in that role."
        )
    return f"{kind} {index} at {address}"
