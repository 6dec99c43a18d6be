"""Times recording and protected steps in stock `fit` on pretrained models, beside plain ones.

    pip install ".[hub]"
    python -m perf.pretrained [distilgpt2] [resnet18]

distilgpt2 trains LoRA factors, and ResNet18 all of its weights but batch norm's. The inputs are
random, which gives higher ranks than real data would. The forward pass is a compiled one.
"""

from __future__ import annotations

import functools
import sys
import warnings
from typing import Any

from launch import console, tuning
from perf.steps import STEPS
from perf.timing import fit_timer, race, timer

RULES, ROUNDS = ("gpm", "anchored"), 3


def distilgpt2() -> tuple[Any, Any, Any, int]:
    """Returns the model, 8,192 tokens with their labels, and the batch size."""
    import numpy as np

    from examples import language_model

    rows = np.random.default_rng(0).integers(50_000, size=(128, language_model.LENGTH + 1))
    return language_model.pretrained(lora=True)[0], *language_model.examples(rows), 2


def resnet18() -> tuple[Any, Any, Any, int]:
    """Likewise, with 256 images of 96 x 96."""
    import keras
    import keras_hub
    import numpy as np

    preset = "hf://timm/resnet18.a1_in1k"
    backbone = keras_hub.models.Backbone.from_preset(preset, image_shape=(96, 96, 3))
    for layer in backbone.layers:
        layer.trainable = not isinstance(layer, keras.layers.BatchNormalization)
    logits = keras.layers.Dense(10)(keras.layers.GlobalAveragePooling2D()(backbone.output))
    x = np.random.default_rng(0).normal(size=(256, 96, 96, 3)).astype("float32")
    return keras.Model(backbone.input, logits), x, np.arange(256) % 10, 16


MODELS = {"distilgpt2": distilgpt2, "resnet18": resnet18}


def measure(name: str) -> None:
    import keras
    import numpy as np
    import tensorflow as tf

    from gpm_tf import GPMOptimizer, ProjectionMemory

    model, x, y, size = MODELS[name]()
    few = keras.tree.map_structure(lambda array: array[np.arange(STEPS * size) % len(y)], (x, y))
    batch = keras.tree.map_structure(lambda array: array[:16], x)
    compiled = tf.function(lambda inputs: model(inputs))
    compiled(batch)  # Traces it.

    def forward() -> None:
        for _ in range(len(y) // 16):
            compiled(batch)

    def fit(twin: Any, optimizer: Any) -> Any:
        twin = keras.Model(twin.input, twin.output)
        twin.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        one = keras.tree.map_structure(lambda array: array[:size], few)
        twin.fit(*one, batch_size=size, verbose=0)  # Traces the step.
        return fit_timer(twin, few[0], few[1], size)

    timers, rows = {"plain": fit(model, keras.optimizers.Adam(1e-5))}, {}
    for rule in RULES:
        own = MODELS[name]()[0]  # A model carries one memory.
        memory = ProjectionMemory(rule=rule, keep_statistics=False)
        options = {"include": "trainable", "outputs": "logits", "verbose": False}
        before = timer(forward)()
        seconds = timer(functools.partial(memory.update, own, x, **options))()
        ratio = 2 * seconds / (before + timer(forward)())
        rows[rule] = f"{seconds:.0f} s | {ratio:.2f} | {memory.nbytes / 1e6:.0f} MB"
        timers[rule] = fit(own, GPMOptimizer(keras.optimizers.Adam(1e-5), memory))
    steps = race(timers, ROUNDS, warm_up=False)
    for rule, row in rows.items():
        print(f"| {name} | {rule} | {row} | {steps[rule] / steps['plain']:.2f} |", flush=True)


def main(names: list[str]) -> None:
    if unknown := set(names) - set(MODELS):
        sys.exit(f"Unknown model {sorted(unknown)}. Choose from {list(MODELS)}.")
    tuning.tune_process()
    console.import_tensorflow(verbose=False)
    warnings.simplefilter("ignore")
    print("| Model | Rule | Recording | Recording / forward pass | Memory | Step / plain step |")
    print("|---" * 6 + "|")
    for name in names or MODELS:
        measure(name)


if __name__ == "__main__":
    main(sys.argv[1:])
