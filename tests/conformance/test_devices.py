"""Several devices under JAX and PyTorch, and PyTorch's settings for GPUs. All run on CPUs."""

import sys

import keras
import numpy as np
import pytest
from keras import layers as L

from gpm_tf import GPMOptimizer, ProjectionMemory
from gpm_tf.core.backend import backend
from tests.helpers import BACKEND, low_rank, mlp, normal, outputs, python, spikes, train

only_jax = pytest.mark.skipif(BACKEND != "jax", reason="this is JAX's way to use devices")
only_torch = pytest.mark.skipif(BACKEND != "torch", reason="these are PyTorch's settings")


def two_tasks(rule, loss="mse", seed=0, weights=None):
    """Returns a model that has learned two tasks, and how far the first one's outputs moved."""
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    old, new = low_rank(rng, 64, 12, 2), normal(np.random.default_rng(seed), 64, 12)
    model = keras.Sequential([keras.Input((12,)), L.Dense(16, name="wide"), L.Dense(2)])
    model.compile(GPMOptimizer(keras.optimizers.Adam(0.01), rule=rule), loss)
    model.fit(old, old[:, :2], verbose=0, shuffle=False)
    model.optimizer.update_memory(model, old, 1.0)
    before = outputs(model, old)
    model.fit(
        new, (1 + 9 * seed) * new[:, 2:4], epochs=3, verbose=0, shuffle=False, sample_weight=weights
    )
    return model, np.abs(outputs(model, old) - before).max()


def on_two_jax_devices():
    spread = keras.distribution
    layouts = spread.LayoutMap(spread.DeviceMesh((1, 2), ["batch", "model"], spread.list_devices()))
    layouts["wide/kernel"] = (None, "model")
    for rule in "gpm", "anchored":
        alone, _ = two_tasks(rule)
        for way in spread.DataParallel(), spread.ModelParallel(layout_map=layouts):
            with way.scope():
                model, moved = two_tasks(rule)
                assert rule != "gpm" or moved < 1e-4
                for found, expected in zip(model.get_weights(), alone.get_weights(), strict=True):
                    np.testing.assert_allclose(found, expected, atol=2e-3)
                held = [one.value for one in model.optimizer.memory.variables if 0 not in one.shape]
                parts = {one.size // one.addressable_shards[0].data.size for one in held}
                assert parts == {2 if isinstance(way, spread.ModelParallel) else 1}


@only_jax
def test_fit_goes_on_after_an_update_with_data_or_model_parallelism():
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    python("-m", "tests.conformance.test_devices", env=flags)


def as_one_of_two_torch_processes(rank, meeting):
    import torch.distributed as group

    group.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    model, _ = two_tasks("anchored", "mae", rank, np.full(64, 1 + 4 * rank, "f4"))
    assert model.ddp_model is not None
    both = [None, None]
    group.all_gather_object(both, model.get_weights())
    for one, other in zip(*both, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-6)


@only_torch
def test_the_replicas_of_ddp_stay_equal_though_their_losses_differ_in_scale(tmp_path):
    from concurrent.futures import ThreadPoolExecutor

    def run(rank):
        name, only_loopback = "tests.conformance.test_devices", {"GLOO_SOCKET_IFNAME": "lo"}
        python("-m", name, rank, tmp_path / "meeting", env=only_loopback)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(run, range(2)))


@only_torch
@pytest.mark.parametrize("rule", ["gpm", "anchored"])
def test_tf32_is_allowed_restored_and_needs_no_float64(rule):
    """Emulates Apple's MPS, which has no float64, under the setting that Transformers makes."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class WithoutFloat64(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            found = function(*args, **(kwargs or {}))
            moves = function in (torch.ops.aten.lift_fresh.default, torch.ops.aten.detach.default)
            assert moves or getattr(found, "dtype", None) != torch.float64, function
            return found

    _, usual = two_tasks(rule)
    torch.backends.fp32_precision = "tf32"
    try:
        with WithoutFloat64():
            _, moved = two_tasks(rule)
        assert moved == pytest.approx(usual, abs=1e-4)
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    finally:
        torch.backends.fp32_precision = "none"
    assert torch.backends.cuda.matmul.fp32_precision == "none"
    assert torch.backends.cudnn.allow_tf32  # PyTorch raises here if its settings disagree.


@only_torch
def test_older_settings_can_be_read_during_a_recording():
    import torch

    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        with backend.exact():
            assert not torch.backends.cuda.matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32
        assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cuda.matmul.fp32_precision = "none"


@only_torch
def test_a_loop_within_autocast_keeps_the_old_outputs(rng):
    import torch

    model, old = mlp(), low_rank(rng, 64, 12, 2)
    (optimizer := GPMOptimizer(keras.optimizers.Adam(0.01))).update_memory(model, old, 1.0)
    before = outputs(model, old)
    with torch.autocast("cpu"):
        train(model, optimizer, normal(rng, 64, 12), steps=10)
    np.testing.assert_allclose(outputs(model, old), before, atol=2e-5)


@only_torch
@pytest.mark.parametrize("rule", ["gpm", "anchored", "at the head"])
def test_a_step_reads_no_more_numbers_from_its_device_than_a_plain_one(rng, rule):
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += function is torch.ops.aten._local_scalar_dense.default
            return function(*args, **(kwargs or {}))

    counts = []
    x, y = spikes(rng, 128, [0, 1])
    x = x if rule == "at the head" else normal(rng, 128, 2, 4)
    for is_protected in False, True:
        layers = L.Conv1D(16, 1, activation="relu"), L.GlobalAveragePooling1D(), L.Dense(2)
        model = keras.Sequential([keras.Input(x.shape[1:]), *layers])
        optimizer = keras.optimizers.Adam(0.03)
        if is_protected:
            optimizer = GPMOptimizer(optimizer, rule=rule.replace("at the head", "anchored"))
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        model.fit(x, y, epochs=4, verbose=0)
        if is_protected:
            report = optimizer.update_memory(model, x)
            assert ("features drawn" in report.rehearsal) == (rule == "at the head")
        model.fit(x, y, verbose=0)
        batch = torch.tensor(x), torch.tensor(y)
        with Reads() as reads:
            for _ in range(20):
                model.train_step(batch)
        counts.append(reads.count)
    assert counts[1] == counts[0]


@only_torch
@pytest.mark.filterwarnings("error::gpm_tf.ProtectionWarning")
def test_a_wrapped_lstm_is_never_differentiated_in_eval_mode_under_cudnn(rng):
    """Emulates cuDNN, which refuses that backward pass."""
    import torch

    def refuse(gradient):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    class LastState(torch.nn.LSTM):
        def forward(self, x):
            state = super().forward(x)[0][:, -1]
            if state.requires_grad and not self.training and torch.backends.cudnn.enabled:
                state.register_hook(refuse)
            return state

    lstm = L.TorchModuleWrapper(LastState(3, 4, batch_first=True), output_shape=(None, 4))
    inputs = keras.Input((5, 3))
    model = keras.Model(inputs, L.Dense(1)(lstm(L.Dense(3)(inputs))))
    lstm.trainable = False
    model.compile(GPMOptimizer("sgd", rule="anchored"), "mse")
    x = normal(rng, 64, 5, 3)
    model.optimizer.update_memory(model, x, include="trainable")
    model.fit(x + 1, x[:, 0, :1], verbose=0)
    assert model.optimizer.guard.rehearsal(model).obstacles == {}
    assert torch.backends.cudnn.enabled


def test_large_inputs_are_recorded_under_float16(rng):
    traces = []
    x = rng.uniform(0, 5000, (512, 4)).astype("f4")
    for policy in "float32", "mixed_float16":
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), L.Dense(2, dtype=policy)])
        (memory := ProjectionMemory(rule="anchored")).update(model, x, outputs="regression")
        traces.append(sum(memory.live.tasks[0].traces.values()))
    assert traces[1] == pytest.approx(traces[0], rel=0.01)


if __name__ == "__main__":
    if BACKEND == "jax":
        on_two_jax_devices()
    else:
        as_one_of_two_torch_processes(int(sys.argv[1]), sys.argv[2])
