import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# The tests' programs are tiny, so JAX takes far longer to optimise them than to run them.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# The tests assume a CPU's rounding. This also hides a GPU from the processes that they start.
os.environ["CUDA_VISIBLE_DEVICES"] = "-1"

import hypothesis
import keras
import numpy as np
import pytest

if keras.config.backend() == "tensorflow":
    import tensorflow as tf

    # Two logical CPUs, for the MirroredStrategy tests. This must come before any other TF call.
    tf.config.set_visible_devices([], "GPU")
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )
else:  # The other tests are of what TensorFlow alone has, or of code that no backend touches.
    collect_ignore = [
        name for name in os.listdir(os.path.dirname(__file__)) if name != "conformance"
    ]

if keras.config.backend() == "torch":
    import torch

    # PyTorch's compiler still traces every step, but spends no minutes on generating C++ for it.
    torch.compiler.set_stance("default", force_backend="eager")

hypothesis.settings.register_profile(
    "quick", max_examples=30, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _jax_compiles_each_operation_once(tmp_path_factory):
    if keras.config.backend() == "jax":
        import jax

        folder = os.environ.get("JAX_COMPILATION_CACHE_DIR") or tmp_path_factory.mktemp("jax")
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture(scope="session")
def mirrored():
    """One for all tests: two such strategies in a process confuse each other's collectives."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module", autouse=True)
def _short_collections():
    """Spares each garbage collection the millions of objects that earlier files left."""
    gc.collect()
    gc.freeze()
