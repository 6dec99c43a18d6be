"""Process-wide settings that make CPU training faster. They must precede TensorFlow's start."""

from __future__ import annotations

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    """Applies the settings. Any that the environment already makes are left as they are."""
    if platform.machine().lower() in ("x86_64", "amd64"):
        # TensorFlow leaves oneDNN off on CPUs without AVX-512, where it still doubles the speed.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    # NumPy's idle threads spin, which takes the cores from TensorFlow's.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    if platform.libc_ver()[0] == "glibc" and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        # Otherwise each step's activations go back to the system, and are faulted in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**28)


def tune_for_one_cpu_device() -> None:
    """On two cores, one operation at a time on both beats two that compete. Replicas need more."""
    if (os.cpu_count() or 1) <= 2:
        os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")
