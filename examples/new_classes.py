"""A frozen MiniLM learns CLINC150's intents, 15 at a time, each step in a new process.

    pip install ".[hub]"
    python examples/new_classes.py data_full.json
    python examples/new_classes.py data_full.json --compare
    python examples/new_classes.py data_full.json --repair

data_full.json is in the folder `data` of github.com/clinc/oos-eval. A step sees only its own
intents' sentences, and the model that the step before it saved. `--compare` instead measures the
head beside the nearest class mean, in one process, on features that it computes once and keeps.
`--repair` makes mistakes on those features, and measures what is left of them once they are mended.
"""

from __future__ import annotations

import argparse
import json
import pathlib
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

import gpm_tf

PRESET = "hf://sentence-transformers/all-MiniLM-L6-v2"
INTENTS_PER_STEP, BATCH_SIZE, MAX_TOKENS = 15, 100, 40

# Sentences or their features, and their intents.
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


def features(data: dict[str, Pair], split: str, folder: pathlib.Path) -> Pair:
    path = folder / f"{split}.npz"
    if not path.exists():
        x = predict(pretrained_encoder(), pretrained_tokenizer(), data[split])
        np.savez(path, x=x, y=data[split][1])
    with np.load(path) as stored:
        return stored["x"], stored["y"]


def learned(x: np.ndarray, y: np.ndarray, **options: Any) -> gpm_tf.IncrementalHead:
    gpm_tf.learn_classes(head := gpm_tf.IncrementalHead(**options), x, y, verbose=False)
    return head


def answers(head: gpm_tf.IncrementalHead, x: np.ndarray) -> np.ndarray:
    return head.classes[np.argmax(head(x), -1)]


def compare(train: Pair, held_out: Pair, unknown: np.ndarray) -> None:
    """Scores the head and the nearest mean. `unknown` has features of sentences of no intent."""
    (x, y), head, seconds, accuracies = held_out, gpm_tf.IncrementalHead(), [], []
    for new in groups(train[1]):
        start = time.process_time()
        gpm_tf.learn_classes(head, *among(train, new), verbose=False)
        seconds.append(time.process_time() - start)
        x_seen, y_seen = among(held_out, head.classes)
        accuracies.append(100 * np.mean(answers(head, x_seen) == y_seen))
    print(f"IncrementalHead: final {accuracies[-1]:.2f}%, average {np.mean(accuracies):.2f}%")
    print(f"CPU seconds a step: {min(seconds):.1f} to {max(seconds):.1f}")

    means = np.stack([train[0][train[1] == intent].mean(axis=0) for intent in head.classes])
    nearest = head.classes[np.argmax(x @ means.T / np.linalg.norm(means, axis=1), -1)]
    print(f"Nearest mean: final {100 * np.mean(nearest == y):.2f}%")

    p, other = np.array(head(x)), np.array(learned(*train)(x))
    print(
        f"One call: {np.sum(p.argmax(-1) != other.argmax(-1))} of {len(y)} predictions differ, "
        f"and no probability by more than {np.abs(p - other).max():.0e}"
    )
    right, sure = head.classes[p.argmax(-1)] == y, p.max(-1)
    gaps = np.bincount(np.minimum(10 * sure, 9).astype(int), sure - right)
    print(f"Expected calibration error, in 10 bins: {100 * np.abs(gaps).sum() / len(y):.1f} points")

    def distance(x: np.ndarray) -> np.ndarray:
        return np.min((x**2).sum(1)[:, None] - 2 * x @ means.T + (means**2).sum(1), axis=1)

    scores: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "Novelty": lambda x: head.novelty(head, x),
        "Distance to the nearest mean": distance,
        "Top probability": lambda x: -np.max(head(x), -1),
    }
    for name, score in scores.items():
        known, stray = score(x), score(unknown)
        area = np.mean(np.sign(stray[:, None] - known) + 1) / 2
        accepted = np.mean(stray <= np.quantile(known, 0.95))
        print(f"{name}: AUROC {area:.2%}; to keep 95%, it accepts {accepted:.1%} of the strays")


def repair(train: Pair, held_out: Pair) -> None:
    """Mends a typo and wrong labels from two sites, and then sends examples more than once."""
    (x, y), (unseen, truth), random = train, held_out, np.random.default_rng(0)
    lots = random.random(len(y))
    here, wrong, typo = lots < 0.5, lots < 0.05, (lots > 0.7) & (y == y[0])
    given = np.where(wrong, np.roll(y, 1), np.where(typo, "a typo", y))
    head = learned(x[here], given[here])
    head.merge(learned(x[~here], given[~here]))
    head.rename({"a typo": y[0]})
    gpm_tf.unlearn_examples(head, x[wrong], given[wrong], verbose=False)
    gpm_tf.learn_classes(head, x[wrong], y[wrong], verbose=False)
    right = learned(x, y)
    print(f"Mended: {np.sum(answers(head, unseen) != answers(right, unseen))} answers differ")
    head.merge(right)
    print(f"Every example twice: {np.mean(answers(head, unseen) == truth):.2%}")

    # Copies do the most harm where there are about as many examples as random features.
    intents = np.unique(y)[:77]
    few = np.concatenate([random.permutation(np.flatnonzero(y == one))[:13] for one in intents])
    unseen, truth = among(held_out, intents)
    for times, noise in (1, 0), (2, 0), (10, 0.1), (10, 0.3):
        copies = np.tile(x[few], (times, 1))
        copies += noise * x.std(axis=0) * random.normal(size=copies.shape)
        found = answers(learned(copies, np.tile(y[few], times), width=1024), unseen)
        print(f"13 an intent, {times} times, with noise of {noise}: {np.mean(found == truth):.2%}")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=pathlib.Path)
    parser.add_argument("--folder", type=pathlib.Path, default="runs/new_classes")
    parser.add_argument("--steps", type=int, choices=range(1, 11), default=10)
    parser.add_argument("--step", type=int, choices=range(1, 11), help="run only this step")
    parser.add_argument("--split", choices=("val", "test"), default="test")
    parser.add_argument("--compare", action="store_true")
    parser.add_argument("--repair", action="store_true")
    options = parser.parse_args(arguments)
    if not options.file.is_file():
        parser.error(f"'{options.file}' is not a file. Pass CLINC150's data_full.json.")
    data, folder, split = read(options.file), options.folder, options.split
    folder.mkdir(parents=True, exist_ok=True)
    if options.compare or options.repair:
        train, held_out, unknown = (
            features(data, name, folder) for name in ("train", split, f"oos_{split}")
        )
        if options.compare:
            compare(train, held_out, unknown[0])
        if options.repair:
            repair(train, held_out)
    elif options.step:
        step(data, options.step, folder, split, last=options.step == options.steps)
    else:
        for number in range(1, options.steps + 1):
            subprocess.run([sys.executable, __file__, *arguments, f"--step={number}"], check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
