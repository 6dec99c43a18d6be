"""Any sequence of public operations leaves a model that saves, loads, trains and is protected.

`GPM_TF_SEQUENCES=200` runs that many seeded sequences, in place of a few.
"""

import os
import tempfile
import warnings

import hypothesis
import keras
import numpy as np
from hypothesis import stateful
from hypothesis import strategies as st
from keras import layers as L

import gpm_tf
from gpm_tf import AnchoredRule, GPMOptimizer, ProjectionMemory
from tests.helpers import normal, outputs

HIDDEN = "first", "second"
RULES = st.sampled_from(["anchored", "gpm", "sgp", AnchoredRule(3, half_life=8)])


def padded(x, model):
    return np.pad(x, [(0, 0), (0, model.input_shape[1] - x.shape[1])])


class Life(stateful.RuleBasedStateMachine):
    """Keeps each remaining task's inputs, and what the memory must still hold of it."""

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.rng = np.random.default_rng(0)
        self.inputs = {}
        self.rehearsed = set()
        self.released = set()

    def teardown(self):
        self.folder.cleanup()

    @property
    def memory(self):
        return self.model.optimizer.memory

    def compile(self, model, **options):
        optimizer = GPMOptimizer(keras.optimizers.Adam(0.01), **options)
        model.compile(optimizer, "mse", run_eagerly=True)

    def new_inputs(self):
        """Each task lies along two directions of its own."""
        width = self.model.input_shape[1]
        return normal(self.rng, 64, 2) @ normal(self.rng, 2, width) / 2

    def train(self, model, x, steps=2):
        y = np.ones((len(x), model.output_shape[1]), "f4")
        model.fit(x, y, batch_size=len(x) // steps, shuffle=False, verbose=0)

    def record(self, model):
        x = self.new_inputs()
        self.train(model, x)
        name = f"task {self.rng.integers(10**9)}"
        model.optimizer.update_memory(model, x, name=name)
        self.inputs[name] = x
        if model.optimizer.memory.rule.name == "anchored":
            self.rehearsed.add(name)

    def saved_and_loaded(self):
        self.model.save(path := f"{self.folder.name}/model.keras")
        return keras.saving.load_model(path)

    @stateful.initialize(rule=RULES, has_norm=st.booleans())
    def start(self, rule, has_norm):
        keras.utils.set_random_seed(0)
        first, second = (L.Dense(24, "tanh", name=name) for name in HIDDEN)
        norm = [L.BatchNormalization(name="norm")] * has_norm
        layers = *norm, first, second, L.Dense(2, name="head")
        self.model = keras.Sequential([keras.Input((24,)), *layers])
        self.compile(self.model, rule=rule)
        self.update()

    @stateful.rule()
    def update(self):
        self.record(self.model)
        self.released.clear()

    @stateful.rule()
    def fit(self):
        self.train(self.model, self.new_inputs())

    @stateful.rule(layer=st.sampled_from([*HIDDEN, "head"]))
    def widen(self, layer):
        self.model = gpm_tf.widen(self.model, layer, self.model.get_layer(layer).units + 2)

    @stateful.rule()
    def add_a_column(self):
        self.model = gpm_tf.widen(self.model, "first", inputs=self.model.input_shape[1] + 1)

    @stateful.precondition(lambda self: self.rehearsed)
    @stateful.rule(place=st.integers(0, 3))
    def forget(self, place):
        names = [name for name in self.memory.names if name in self.rehearsed]
        self.memory.forget(name := names[place % len(names)])
        self.rehearsed.remove(name)
        del self.inputs[name]

    @stateful.precondition(lambda self: self.inputs)
    @stateful.rule(place=st.integers(0, 3))
    def release(self, place):
        layer = self.model.layers[place % len(self.model.layers)]
        self.memory.release(layer)
        self.released.add(layer.name)

    @stateful.precondition(lambda self: self.rehearsed == set(self.inputs))
    @stateful.rule()
    def merge(self):
        self.memory.rule = "anchored"
        sites = [self.saved_and_loaded() for _ in range(2)]
        for site in sites:
            self.record(site)
        self.model = gpm_tf.merge(sites, steps=2, verbose=False)
        self.released.clear()

    @stateful.rule(rule=RULES, by_compiling=st.booleans())
    def change_the_rule(self, rule, by_compiling):
        if by_compiling:
            self.compile(self.model, rule=rule)
        else:
            self.memory.rule = rule

    @stateful.rule()
    def go_on_from_the_models_file(self):
        self.model = self.saved_and_loaded()

    @stateful.rule()
    def go_on_from_the_memorys_file(self):
        self.memory.save(path := f"{self.folder.name}/memory.gpm")
        copy = keras.models.clone_model(self.model)
        copy.set_weights([np.array(weight) for weight in self.model.weights])
        self.compile(copy, memory=ProjectionMemory.load(path, copy))
        self.model = copy

    @stateful.invariant()
    def saves_loads_trains_and_protects(self):
        loaded = self.saved_and_loaded()
        memory = loaded.optimizer.memory
        assert memory.names == self.memory.names and set(memory.names) == set(self.inputs)
        assert memory.rule == self.memory.rule and memory.ranks() == self.memory.ranks()
        if self.rehearsed:
            check = memory.check(loaded)
            assert {name for name in check if np.isfinite(check[name])} == self.rehearsed
        self.assert_protects(loaded)

    def assert_protects(self, model):
        """The same steps move each old task's answers far less than they would without a memory."""
        plain = keras.models.clone_model(model)
        plain.set_weights([np.array(weight) for weight in model.weights])
        self.compile(plain)
        rule = model.optimizer.memory.rule
        if rule.name == "anchored":
            model.optimizer.memory.rule = AnchoredRule(1000)
        before = {name: outputs(model, padded(x, model)) for name, x in self.inputs.items()}
        new = self.new_inputs()
        for learner in model, plain:
            self.train(learner, new, steps=4)
        assert np.isfinite(outputs(model, new)).all()
        for name, x in self.inputs.items() if not self.released else ():
            moved, unprotected = (
                np.abs(outputs(learner, padded(x, model)) - before[name])[:, :2].mean()
                for learner in (model, plain)
            )
            assert moved < 0.7 * unprotected, f"{name}: {moved} against {unprotected}"


def test_no_sequence_of_operations_loses_a_file_or_a_task():
    settings = hypothesis.settings(
        max_examples=int(os.environ.get("GPM_TF_SEQUENCES", 3)),
        stateful_step_count=8,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    with warnings.catch_warnings(action="ignore"):  # Such tasks contradict, and fill small layers.
        stateful.run_state_machine_as_test(Life, settings=settings)
