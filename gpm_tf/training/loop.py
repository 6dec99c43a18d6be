"""Runs the steps of an epoch: many per call on one device, or one per call on any devices."""

from __future__ import annotations

import concurrent.futures
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from gpm_tf.benchmarks import Examples
from gpm_tf.training.cluster import Cluster
from gpm_tf.training.step import Batch, Gradients, Step

# A call of many steps takes at most this many steps, and this many input values.
MAX_STEPS_PER_CALL = 256
MAX_VALUES_PER_CALL = 2**22
# Reading a loss makes the host wait for the device, so losses are read after this many calls.
CALLS_PER_READ = 50


class Loop:
    """One step's compiled form.

    Args:
        step: What to compute.
        optimizer: Built already.
        cluster: Where. With several replicas each takes a part of the batch.
        input_shape: Of one example.
        xla: Whether to compile many steps into one XLA program. Needs a single replica.
        many: Whether a call takes many steps even without XLA, as pays for a small network.
    """

    def __init__(
        self,
        step: Step,
        optimizer: Any,
        cluster: Cluster,
        input_shape: tuple[int, ...],
        xla: bool,
        many: bool = False,
    ) -> None:
        self._step, self._optimizer, self._cluster = step, optimizer, cluster
        self._stacked = xla or (many and not cluster.distributed)
        self._example_size = math.prod(input_shape)
        batch = [tf.TensorSpec([None, *input_shape]), tf.TensorSpec([None], tf.int32)]
        clock = tf.TensorSpec([3], tf.int32)  # Steps so far, steps in an epoch, and epochs.
        self._update = self._apply
        if self._stacked:
            stacked = [tf.TensorSpec([None, *spec.shape], spec.dtype) for spec in batch]
            self._call = tf.function(
                self._many, [clock, *stacked], jit_compile=xla, autograph=False
            )
        elif cluster.distributed:
            self._call = tf.function(self._replicated, reduce_retracing=True, autograph=False)
        else:
            self._call = tf.function(self._one, [clock, *batch], autograph=False)
            if step.fuses_update:
                self._update = tf.function(self._apply, jit_compile=True, autograph=False)

    def _one(self, clock: tf.Tensor, x: tf.Tensor, y: tf.Tensor, share: Any = 1.0) -> tf.Tensor:
        differentiate = functools.partial(self._differentiate, share=share)
        batch = Batch(x, y, share, clock[0], clock[1], clock[2], differentiate)
        loss, gradients = self._step.gradients(batch)
        self._update(gradients, share)
        return loss

    def _differentiate(self, compute: Callable[[], Any], share: Any) -> tuple[Any, Gradients]:
        variables = self._step.trainable_variables
        with tf.GradientTape() as tape:
            loss = compute()
            if loss is None:
                return None, [None] * len(variables)
            loss *= share
            scaled = self._optimizer.scale_loss(loss)
        return loss, tape.gradient(scaled, variables)

    def _apply(self, gradients: Gradients, share: Any) -> None:
        _, more = self._differentiate(self._step.penalty, share)
        gradients = [
            a if b is None else b if a is None else a + b
            for a, b in zip(gradients, more, strict=True)
        ]
        self._step.update(lambda: self._optimizer.apply(gradients, self._step.trainable_variables))

    def _many(self, clock: tf.Tensor, xs: tf.Tensor, ys: tf.Tensor) -> tf.Tensor:
        steps = tf.shape(xs)[0]
        _, total = tf.while_loop(
            lambda i, _: i < steps,
            lambda i, total: (i + 1, total + self._one(clock + i * (1, 0, 0), xs[i], ys[i])),
            (tf.constant(0), tf.constant(0.0)),
            parallel_iterations=1,
        )
        return total / tf.cast(steps, total.dtype)

    def _replicated(self, clock: tf.Tensor, x: Any, y: Any, share: Any) -> tf.Tensor:
        strategy = self._cluster.strategy
        one = tf.autograph.experimental.do_not_convert(self._one)
        return strategy.reduce("SUM", strategy.run(one, (clock, x, y, share)), axis=None)

    def epoch(
        self,
        examples: Examples,
        order: np.ndarray,
        batch_size: int,
        before: Callable[[float], None],
        epoch: int = 0,
        epochs: int = 1,
    ) -> float:
        """Trains on `examples` in `order`, and returns the mean loss. It stops soon after a NaN.

        `before` is told, ahead of each call, the share of the epoch at that call's middle.
        """
        calls = list(self._calls(order, batch_size))
        done, total, steps = 0, 0.0, math.ceil(len(order) / batch_size)
        unread: list[tuple[tf.Tensor, int]] = []
        for indices, arguments in zip(calls, self._loaded(examples, calls), strict=True):
            before((done + indices.size / 2) / len(order))
            clock = np.array([epoch * steps + done // batch_size, steps, epochs], np.int32)
            unread.append((self._call(tf.constant(clock), *arguments), indices.size))
            done += indices.size
            if len(unread) == CALLS_PER_READ or done == len(order):
                total += sum(float(loss) * size for loss, size in unread)
                unread.clear()
                if not math.isfinite(total):
                    break
        return total / done

    def _calls(self, order: np.ndarray, batch_size: int) -> Iterator[np.ndarray]:
        """Yields the indices of each call, as `[steps, batch]`. The last batch may be short."""
        steps = len(order) // batch_size
        whole = order[: steps * batch_size].reshape(steps, batch_size)
        most = MAX_VALUES_PER_CALL // (batch_size * self._example_size) if self._stacked else 1
        most = max(1, min(most, MAX_STEPS_PER_CALL, steps // 8))
        # XLA compiles again for each new shape, so prefer calls of one size.
        size = next((n for n in range(most, most // 2, -1) if steps % n == 0), most)
        yield from (whole[start : start + size] for start in range(0, steps, size))
        if whole.size < len(order):
            yield order[None, whole.size :]

    def _loaded(self, examples: Examples, calls: list[np.ndarray]) -> Iterator[Any]:
        if self._cluster.distributed:
            yield from (self._shards(examples, indices[0]) for indices in calls)
            return

        def load(indices: np.ndarray) -> list[tf.Tensor]:
            shape = indices.shape if self._stacked else indices.shape[1:]
            arrays = examples.take(indices.ravel())
            return [tf.constant(array.reshape(shape + array.shape[1:])) for array in arrays]

        with concurrent.futures.ThreadPoolExecutor(1) as pool:  # Reads one call ahead.
            loading = pool.submit(load, calls[0])
            for indices in calls[1:]:
                ready, loading = loading.result(), pool.submit(load, indices)
                yield ready
            yield loading.result()

    def _shards(self, examples: Examples, indices: np.ndarray) -> Any:
        parts = np.array_split(indices, self._cluster.replicas)

        def shard(replica: int) -> tuple[tf.Tensor, ...]:
            # A replica with nothing to do repeats an example, at no weight.
            x, y = examples.take(parts[replica] if len(parts[replica]) else indices[:1])
            share = np.float32(len(parts[replica]) / len(indices))
            return tf.constant(x), tf.constant(y), tf.constant(share)

        return self._cluster.spread(shard)
