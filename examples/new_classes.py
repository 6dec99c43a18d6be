"""A frozen MiniLM learns CLINC150's intents, 15 at a time, each step in a new process.

    pip install ".[hub]"
    python examples/new_classes.py data_full.json

data_full.json is in the folder `data` of github.com/clinc/oos-eval. A step sees only its own
intents' sentences, and the model that the step before it saved.
"""

from __future__ import annotations

import argparse
import json
import pathlib
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

import gpm_tf

PRESET = "hf://sentence-transformers/all-MiniLM-L6-v2"
INTENTS_PER_STEP, BATCH_SIZE, MAX_TOKENS = 15, 100, 40

# Sentences, and their intents.
Pair = tuple[np.ndarray, np.ndarray]
Tokenizer = Callable[[list[str]], dict[str, Any]]


def pretrained_encoder() -> keras.Model:
    import keras_hub

    return keras_hub.models.TextEmbedder.from_preset(PRESET, preprocessor=None)


def pretrained_tokenizer() -> Tokenizer:
    import keras_hub  # This also lets Keras load a saved model that has the encoder's layers.

    kind = keras_hub.models.BertTextEmbedderPreprocessor
    return kind.from_preset(PRESET, sequence_length=MAX_TOKENS)


def read(path: pathlib.Path) -> dict[str, Pair]:
    """Returns each split with its sentences from short to long, so that batches need no padding."""
    splits = json.loads(path.read_text("utf-8"))
    rows = {name: sorted(one, key=lambda row: len(row[0])) for name, one in splits.items()}
    return {name: (np.array(one)[:, 0], np.array(one)[:, 1]) for name, one in rows.items()}


def groups(intents: np.ndarray) -> list[np.ndarray]:
    """Returns the intents of each step."""
    mixed = np.random.RandomState(0).permutation(np.unique(intents))
    return np.split(mixed, range(INTENTS_PER_STEP, len(mixed), INTENTS_PER_STEP))


def among(pair: Pair, intents: np.ndarray) -> Pair:
    chosen = np.isin(pair[1], intents)
    return pair[0][chosen], pair[1][chosen]


def batches(tokenize: Tokenizer, pair: Pair) -> Iterator[tuple[dict[str, np.ndarray], np.ndarray]]:
    tokens = {name: np.array(value) for name, value in tokenize(pair[0].tolist()).items()}
    for start in range(0, len(pair[1]), BATCH_SIZE):
        rows = slice(start, start + BATCH_SIZE)
        length = tokens["padding_mask"][rows].sum(axis=1).max()
        yield {name: value[rows, :length] for name, value in tokens.items()}, pair[1][rows]


def predict(model: keras.Model, tokenize: Tokenizer, pair: Pair) -> np.ndarray:
    return np.concatenate([model(tokens) for tokens, _ in batches(tokenize, pair)])


def step(data: dict[str, Pair], number: int, folder: pathlib.Path, split: str, last: bool) -> None:
    """Adds one group of intents to the saved model. The last step also scores all so far."""
    tokenize, path = pretrained_tokenizer(), folder / "model.keras"
    if number == 1:
        encoder = pretrained_encoder()
        head = gpm_tf.IncrementalHead(follow_drift=False)  # The encoder never learns.
        model = keras.Model(encoder.input, head(encoder.output))
    else:
        model = keras.saving.load_model(path)
        head = model.layers[-1]
    new = groups(data["train"][1])[number - 1]
    gpm_tf.learn_classes(model, batches(tokenize, among(data["train"], new)))
    model.save(path)
    print(f"Step {number}: {len(head.classes)} intents, saved in {path}", flush=True)
    if last:
        pair = among(data[split], head.classes)
        found = head.classes[predict(model, tokenize, pair).argmax(-1)]
        print(f"Accuracy over all of them: {100 * np.mean(found == pair[1]):.2f}%")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=pathlib.Path)
    parser.add_argument("--folder", type=pathlib.Path, default="runs/new_classes")
    parser.add_argument("--steps", type=int, choices=range(1, 11), default=10)
    parser.add_argument("--step", type=int, choices=range(1, 11), help="run only this step")
    parser.add_argument("--split", choices=("val", "test"), default="test")
    options = parser.parse_args(arguments)
    if not options.file.is_file():
        parser.error(f"'{options.file}' is not a file. Pass CLINC150's data_full.json.")
    data, folder, split = read(options.file), options.folder, options.split
    folder.mkdir(parents=True, exist_ok=True)
    if options.step:
        step(data, options.step, folder, split, last=options.step == options.steps)
    else:
        for number in range(1, options.steps + 1):
            subprocess.run([sys.executable, __file__, *arguments, f"--step={number}"], check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
