"""Single-task learning: a network for each task, so nothing is forgotten and nothing is shared."""

from __future__ import annotations

import dataclasses
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import keras

from gpm_tf.architectures import Architecture
from gpm_tf.benchmarks import Task, TaskSpec
from gpm_tf.methods.finetune import Finetune
from gpm_tf.methods.network import Network
from gpm_tf.methods.parts import serving
from gpm_tf.training import Step, Trainer


class STL(Finetune):
    """Trains a new network on each task. It needs the task's identity, whatever the benchmark."""

    name = "stl"
    needs_identity = True

    def build(self, architecture: Architecture, specs: Sequence[TaskSpec], seed: int) -> None:
        super().build(architecture, specs, seed)  # That network stands for the base size alone.
        self._architecture, self._seed = architecture, seed
        self.networks: list[Network] = []

    def _add_network(self) -> Network:
        index = len(self.networks)
        spec = dataclasses.replace(self.network.specs[index], index=0)
        seed = self.network.seed_for(index) if index else self._seed
        self.networks.append(Network(self._architecture, [spec], seed, self.statistics))
        return self.networks[-1]

    def learn(self, task: Task, past: Callable[[int], Task], trainer: Trainer) -> None:
        network = self._add_network()
        trainer.fit(Step(network.model(0), validating=network.validating), task)
        network.measure_statistics(task, trainer.evaluation_batch_size)

    def model_for(self, index: int) -> keras.Model:
        return self.networks[index].for_testing(0)

    def get_state(self) -> dict[str, Any]:
        return {"networks": [network.get_state() for network in self.networks]}

    def set_state(self, state: dict[str, Any]) -> None:
        for one in state["networks"]:
            self._add_network().set_state(one)

    def footprint(self) -> dict[str, int]:
        first, *others = (network.footprint() for network in self.networks)
        return {
            "weights": first["weights"],
            "added_weights": sum(other["weights"] for other in others),
            "task_statistics": sum(one["task_statistics"] for one in (first, *others)),
        }

    def export(self, path: pathlib.Path) -> None:
        models = {self.network.name_of(i): one.stored(0) for i, one in enumerate(self.networks)}
        serving.export(models, self.network.specs[0], path)
