"""Two processes of a JAX or a PyTorch job each record a shard, and end with the same memory."""

import hashlib
import io
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

from gpm_tf import GPMOptimizer
from tests.helpers import BACKEND, low_rank, mlp, normal, python


def join(rank, port):
    if BACKEND == "torch":
        import torch.distributed as group

        group.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        return
    import jax

    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))


def answers(model, x):
    first, first_bias, second, second_bias = model.get_weights()
    return np.tanh(x @ first + first_bias) @ second + second_bias


def work(rank):
    """Each shard has inputs along directions of its own, and another number of examples."""
    rng = np.random.default_rng(0)
    shards = [low_rank(rng, 64, 12, 2), low_rank(rng, 96, 12, 2)]
    new = normal(np.random.default_rng(rank), 64, 12) / 4 + 3
    for rule, threshold, bound in ("gpm", 1.0, 1e-4), ("anchored", None, 0.15):
        keras.utils.set_random_seed(0)
        model = mlp()
        model.compile(GPMOptimizer(keras.optimizers.Adam(0.01), rule=rule), "mse")
        model.fit(shards[rank][:64], shards[rank][:64, :3], verbose=0, shuffle=False)
        report = model.optimizer.update_memory(model, shards[rank], threshold)
        assert report.examples == 160
        before = [answers(model, shard) for shard in (*shards, new)]
        model.fit(new, new[:, 3:6] / 2, epochs=15, verbose=0, shuffle=False)
        *old, moved = (
            np.abs(answers(model, x) - y).mean()
            for x, y in zip((*shards, new), before, strict=True)
        )
        assert max(old) < bound and moved > 0.5, (rule, old, moved)
        model.optimizer.update_memory(model, new, threshold and 0.9)
        stored = np.load(io.BytesIO(model.optimizer.memory.to_bytes()))
        state = [*model.get_weights(), *stored.values()]
        print("digest", hashlib.sha256(b"".join(a.tobytes() for a in state)).hexdigest())


@pytest.mark.skipif(BACKEND == "tensorflow", reason="tests/launch has TensorFlow's workers")
def test_each_process_records_its_shard():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def run(rank):
        said = python(
            "-m", "tests.conformance.test_processes", rank, port, env={"GLOO_SOCKET_IFNAME": "lo"}
        ).stdout
        return [line for line in said.splitlines() if line.startswith("digest")]

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(run, range(2))
    assert len(first) == 2 and first == second


if __name__ == "__main__":
    join(*map(int, sys.argv[1:]))
    work(int(sys.argv[1]))
