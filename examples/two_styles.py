"""SmolLM2 learns the style of a text file through LoRA, and keeps what it knew before.

    pip install ".[hub]"
    python examples/two_styles.py FIRST.txt runs/first
    python examples/two_styles.py SECOND.txt runs/second --after runs/first

Each call writes an adapter and its memory to its folder. The second needs no text of the first.
"""

from __future__ import annotations

import argparse
import pathlib
from typing import Any

import keras
import numpy as np

import gpm_tf

# A piece of this many characters fills the model's 64 tokens.
CHARACTERS = 400
BATCH_SIZE = 2
RATE = 1e-3
RECORDED_PIECES = 64


def preset() -> Any:
    import keras_hub

    model = keras_hub.models.CausalLM.from_preset("hf://HuggingFaceTB/SmolLM2-135M-Instruct")
    model.preprocessor.sequence_length = 64
    return model


def pieces(path: pathlib.Path, count: int) -> list[str]:
    """Returns so many pieces of the file, in random order."""
    text = path.read_text("utf-8")
    cut = [text[start : start + CHARACTERS] for start in range(0, len(text), CHARACTERS)]
    return np.resize(np.random.default_rng(0).permutation(cut), count).tolist()


def learn(model: Any, texts: list[str], folder: pathlib.Path, after: pathlib.Path | None) -> None:
    if after is None:
        model.backbone.enable_lora(8)
        memory = gpm_tf.ProjectionMemory(rule="anchored")
        memory.update(model, include="trainable")  # What it knew, on text that it writes.
    else:
        model.backbone.load_lora_weights(after / "style.lora.h5")
        memory = gpm_tf.ProjectionMemory.load(after / "style.gpm", model)
    optimizer = gpm_tf.GPMOptimizer(keras.optimizers.Adam(RATE), memory=memory)
    model.compile(optimizer=optimizer, weighted_metrics=[])
    model.fit(texts, batch_size=BATCH_SIZE, shuffle=False, verbose=2)
    memory.update(model, texts[:RECORDED_PIECES], include="trainable")  # The new style.
    memory.save(folder / "style.gpm")
    model.backbone.save_lora_weights(folder / "style.lora.h5")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=pathlib.Path)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--after", type=pathlib.Path, help="the folder of the style before")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    texts = pieces(options.text, BATCH_SIZE * options.steps)
    learn(preset(), texts, options.folder, options.after)


if __name__ == "__main__":
    main()
