"""The base of methods that add units to the network for each task."""

from __future__ import annotations

import abc
import dataclasses
import functools
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gpm_tf.architectures import Architecture, norm_layers
from gpm_tf.benchmarks import Task, TaskSpec
from gpm_tf.methods.base import Method
from gpm_tf.methods.network import Network
from gpm_tf.methods.parts import checks, kernels, serving
from gpm_tf.methods.parts.masking import MaskedStep
from gpm_tf.methods.parts.substitution import Substituted, Substitutes
from gpm_tf.training import Trainer


@dataclasses.dataclass(frozen=True)
class Stack:
    """The weights of a chain of layers with one head, as `[positions, inputs, units]` each.

    A layer's inputs are the units of the layer before. Positions are those within a convolution's
    window, or in the map that a dense layer flattens. The head comes last.
    """

    arrays: list[np.ndarray]

    @property
    def widths(self) -> list[int]:
        return [array.shape[2] for array in self.arrays[:-1]]

    def keeping(self, units: Sequence[np.ndarray]) -> Stack:
        """Returns the stack with only these units of each hidden layer."""
        every: list[Any] = [slice(None), *units, slice(None)]
        return Stack([a[:, every[i]][:, :, every[i + 1]] for i, a in enumerate(self.arrays)])

    def newer_than(self, widths: Sequence[int]) -> list[np.ndarray]:
        """Returns masks of the head, and of the weights into the units beyond `widths`."""
        pairs = zip(self.arrays, [*widths, 0], strict=True)
        return [np.broadcast_to(np.arange(a.shape[2]) >= width, a.shape) for a, width in pairs]


class Assembled:
    """A stack as a Keras model.

    Attributes:
        kernels: Its variables, in the stack's order.
    """

    def __init__(self, network: Network, index: int) -> None:
        self.model = network.model(index)
        self.kernels = [layer.kernel for layer in kernels.kernel_layers(self.model, "Growing")]

    def read(self) -> Stack:
        arrays = [kernel.numpy() for kernel in self.kernels]
        inputs = [arrays[0].shape[-2], *(array.shape[-1] for array in arrays[:-1])]
        return Stack([a.reshape(-1, n, a.shape[-1]) for a, n in zip(arrays, inputs, strict=True)])

    def pair(self, arrays: Sequence[np.ndarray]) -> list[tuple[keras.Variable, np.ndarray]]:
        """Gives each variable its array from a list in the stack's layout."""
        return [(k, a.reshape(k.shape)) for k, a in zip(self.kernels, arrays, strict=True)]


class Growing(Method):
    """Each task is tested with its own head, and with the units that there were when it ended.

    Attributes:
        layers: The hidden layers' weights, in a stack's layout.
        heads: Each task's head, likewise. Its size tells how wide the last layer was.
        stamps: The widths after each task.
    """

    needs_identity = True

    def build(self, architecture: Architecture, specs: Sequence[TaskSpec], seed: int) -> None:
        checks.own_heads(self.name.upper(), specs)
        self._architecture, self._base = architecture, Network(architecture, specs, seed)
        layers = kernels.kernel_layers(self._base.body, self.name.upper())
        if norm_layers(self._base.body) or len(layers) != len(architecture.widths):
            raise ValueError(
                f"{self.name.upper()} widens a chain of layers without batch norm or shortcuts. "
                "Bind Experiment.architecture to @architectures.LeNet or @architectures.MLP."
            )
        self.layers: list[np.ndarray] = []
        self.heads: list[np.ndarray] = []
        self.stamps: list[list[int]] = []
        self._body: keras.Model | None = None

    @abc.abstractmethod
    def grow(self, task: Task, trainer: Trainer) -> Stack:
        """Learns any task but the first. New units come after the old ones in each layer."""

    def start(self, task: Task, trainer: Trainer) -> Stack:
        """Learns the first task."""
        stack = self.fresh(task, self._architecture.widths)
        return self.train(stack, stack.newer_than([0] * len(stack.widths)), task, trainer)

    def learn(self, task: Task, past: Callable[[int], Task], trainer: Trainer) -> None:
        stack = self.grow(task, trainer) if self.stamps else self.start(task, trainer)
        *self.layers, head = stack.arrays
        self.heads.append(head)
        self.stamps.append(stack.widths)
        self._body = None

    def _network(self, widths: Sequence[int], seed: int) -> Network:
        return Network(self._architecture, self._base.specs, seed, widths=widths)

    def fresh(self, task: Task, widths: Sequence[int]) -> Stack:
        """Returns newly drawn weights."""
        index = task.spec.index
        return Assembled(self._network(widths, self._base.seed_for(index)), index).read()

    def widened(self, task: Task, added: Sequence[int], old: Stack | None = None) -> Stack:
        """Returns `old` with more units, which do not yet reach its units.

        By default `old` is the network so far, and the head is new.
        """
        arrays = self.layers if old is None else old.arrays
        widths = [a.shape[2] + more for a, more in zip(arrays, added, strict=False)]
        stack = self.fresh(task, widths)
        for new, array in zip(stack.arrays, arrays, strict=False):
            _, inputs, units = array.shape
            new[:, :, :units] = 0
            new[:, :inputs, :units] = array
        return stack

    def assemble(self, stack: Stack, task: Task) -> Assembled:
        index = task.spec.index
        assembled = Assembled(self._network(stack.widths, self._base.seed_for(index)), index)
        for kernel, value in assembled.pair(stack.arrays):
            kernel.assign(value)
        return assembled

    def train(self, stack: Stack, masks: list[np.ndarray], task: Task, trainer: Trainer) -> Stack:
        """Trains the weights that `masks` marks."""
        assembled = self.assemble(stack, task)
        trainer.fit(MaskedStep(assembled.model, assembled.pair(masks)), task)
        return assembled.read()

    def model_for(self, index: int) -> keras.Model:
        if self._body is None:
            self._body = self._network(self.stamps[-1], 0).body
            for kernel, array in zip(self._body.weights, self.layers, strict=True):
                kernel.assign(array.reshape(kernel.shape))
        body, weights = self._body, self.heads[index][0]
        spec = self._base.specs[index]
        head = self._architecture.head(len(weights), spec.classes, name=f"head_{index}", seed=0)
        head.set_weights([weights])
        model = keras.Model(body.input, head(body.output[:, : len(weights)]))
        return Substituted(model, functools.partial(_narrowed, body, self.stamps[index]))

    def get_state(self) -> dict[str, Any]:
        return {"layers": self.layers, "heads": list(self.heads), "stamps": list(self.stamps)}

    def set_state(self, state: dict[str, Any]) -> None:
        self.layers, self.heads, self.stamps = (
            list(state[key]) for key in ("layers", "heads", "stamps")
        )

    def footprint(self) -> dict[str, int]:
        classes = sum(head.shape[2] for head in self.heads)
        base = self._base.body.count_params() + self._architecture.widths[-1] * classes
        stored = sum(int(np.count_nonzero(array)) for array in (*self.layers, *self.heads))
        return {"weights": base, "added_weights": stored - base}

    def ceiling(self) -> int:
        return self._base.ceiling()

    def export(self, path: pathlib.Path) -> None:
        models = {spec.head: self.model_for(spec.index) for spec in self._base.specs}
        serving.export(models, self._base.specs[0], path)


def _narrowed(body: keras.Model, widths: list[int]) -> Substitutes:
    """Without biases, a unit whose weights are zero gives zero, as if it were not there."""
    return [
        (kernel, tf.convert_to_tensor(kernel) * (np.arange(kernel.shape[-1]) < width))
        for kernel, width in zip(body.weights, widths, strict=True)
        if width < kernel.shape[-1]
    ]
