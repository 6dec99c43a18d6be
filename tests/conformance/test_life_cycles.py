"""Over random sequences of what users do to a model, old outputs hold or the user was told."""

import gc
import pathlib
import tempfile
import warnings

import keras
import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st
from keras import layers as L

import gpm_tf
from gpm_tf import ProjectionMemory, ProtectionWarning
from tests.helpers import BACKEND, compiled, normal, outputs, train

WIDTH = 24


class Life:
    """A model, and the outputs that it must keep. Each public method is one thing a user does."""

    def __init__(self, seed, folder):
        keras.utils.set_random_seed(seed)
        self.rng, self.folder, self.promised = np.random.default_rng(seed), folder, []
        hidden = L.Dense(WIDTH, "tanh", name="hidden"), L.BatchNormalization(name="norm")
        self.model = keras.Sequential([keras.Input((WIDTH,)), *hidden, L.Dense(2, name="head")])
        self._compile(ProjectionMemory())
        self.fit()
        self.record()

    def _compile(self, memory):
        inner = keras.optimizers.Adam(0.05) if self.rng.integers(2) else keras.optimizers.SGD(0.1)
        compiled(self.model, inner, memory).build(self.model.trainable_variables)
        self.memory = self.model.optimizer.memory

    def _copy(self):
        """Keras cannot copy LoRA's factors by `set_weights` or a file, so they are merged first."""
        self.merge_lora()
        copy = keras.models.clone_model(self.model)
        for layer in copy.layers:
            layer.set_weights(self.model.get_layer(layer.name).get_weights())
        return copy

    def fit(self):
        if self.model.trainable_variables:
            train(self.model, self.model.optimizer, normal(self.rng, 8, WIDTH), steps=2)

    def record(self):
        x = normal(self.rng, 2, WIDTH)
        self.model.optimizer.update_memory(self.model, x, 1.0)
        self.promised.append((x, outputs(self.model, x)))

    def recompile(self):
        self._compile(self.memory)

    def compile_without_the_memory(self):
        self._compile(None)

    def save_and_load(self):
        self.model.save(self.folder / "m.keras")
        self.model = keras.saving.load_model(self.folder / "m.keras")
        self.memory = self.model.optimizer.memory

    def save_and_load_uncompiled(self):
        self.model.save(self.folder / "m.keras")
        self.model = keras.saving.load_model(self.folder / "m.keras", compile=False)
        self._compile(None)

    def save_and_load_the_memory(self):
        self.memory.save(self.folder / "m.gpm")
        self._compile(ProjectionMemory.load(self.folder / "m.gpm", self.model))

    def clone_and_attach(self):
        self.model = self._copy()
        self.memory.attach(self.model)
        self.recompile()

    def widen(self):
        self.model = gpm_tf.widen(self.model, "head", self.model.output_shape[1] + 1)
        self.recompile()

    def freeze_or_thaw(self):
        layer = self.model.layers[self.rng.integers(3)]
        layer.trainable = not layer.trainable
        self.recompile()

    def enable_lora(self):
        layer = self.model.layers[2 * self.rng.integers(2)]
        if not layer.lora_enabled:
            layer.enable_lora(2)
        self.recompile()

    def merge_lora(self):
        if any(getattr(layer, "lora_enabled", False) for layer in self.model.layers):
            gpm_tf.merge_lora(self.model)
            self.recompile()

    def clone_carelessly(self):
        self.model = self._copy()
        self._compile(None)
        gc.collect()  # The original is gone.

    def train_carelessly(self):
        if self.model.trainable_variables:
            train(self.model, keras.optimizers.SGD(0.1), normal(self.rng, 8, WIDTH), steps=1)


ACTIONS = sorted(name for name in vars(Life) if not name.startswith("_"))
CAREFUL = [name for name in ACTIONS if "carelessly" not in name]


def live(seed, actions):
    """Returns how far the promised outputs moved, and what the user was told."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        life = Life(seed, pathlib.Path(folder))
        for action in [*actions, "fit"]:
            getattr(life, action)()
    moved = max(np.abs(outputs(life.model, x)[:, : y.shape[1]] - y).max() for x, y in life.promised)
    return moved, [str(one.message) for one in caught if one.category is ProtectionWarning]


@settings(max_examples=3 if BACKEND == "jax" else 10)
@given(st.integers(0, 999), st.lists(st.sampled_from(CAREFUL), min_size=4, max_size=8))
@example(0, ["enable_lora", "fit", "record", "widen", "fit", "save_and_load", "merge_lora"])
def test_with_care_old_outputs_hold_and_nothing_warns(seed, actions):
    moved, told = live(seed, actions)
    assert moved < 2e-4 and not told


@settings(max_examples=2 if BACKEND == "jax" else 6)
@given(
    st.integers(0, 999),
    st.lists(st.sampled_from(CAREFUL), max_size=3),
    st.sampled_from(sorted(set(ACTIONS) - set(CAREFUL))),
    st.lists(st.sampled_from(ACTIONS), max_size=2),
)
def test_without_care_old_outputs_hold_or_the_user_is_told(seed, before, slip, after):
    moved, told = live(seed, [*before, slip, *after])
    assert moved < 2e-4 or told
