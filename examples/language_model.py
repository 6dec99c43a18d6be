"""distilgpt2 learns Shakespeare with no old text: what it learns against what it forgets.

    pip install ".[hub]"
    python examples/language_model.py SHAKESPEARE.txt WIKITEXT.txt [--lora]

Forgetting is the KL divergence from the untouched model, on general text that no way has seen. Only
replay reads any of that file. Any way forgets less by learning less, so the ways are compared as
curves, in `language_model.png`.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import pathlib
import time

import keras
import numpy as np
from matplotlib.figure import Figure

import gpm_tf

WAYS = ("plain", "replay 1%", "replay 5%", "anchored", "gpm")
LENGTH, BATCH_SIZE, LORA_RANK = 64, 4, 8
CHARACTERS, SCORED_TOKENS = 500_000, 2048
AVERAGED_SHARES = (0.75, 0.5, 0.25)
RATE, LORA_RATE = 1e-4, 3e-3

# The new text's loss and the divergence on the old, at each setting of each way.
Curves = dict[str, list[tuple[float, float]]]


@dataclasses.dataclass(frozen=True)
class Text:
    """Rows of `LENGTH` + 1 tokens: those to learn from, and those to score on."""

    train: np.ndarray
    held_out: np.ndarray


def pretrained(lora: bool) -> tuple[keras.Model, keras.Layer]:
    """Returns the model, whose blocks learn in full or through LoRA, and its tokenizer."""
    import keras_hub

    model = keras_hub.models.GPT2CausalLM.from_preset("hf://distilbert/distilgpt2")
    tokenizer, model.preprocessor = model.preprocessor.tokenizer, None
    if lora:
        model.backbone.enable_lora(LORA_RANK)
    model.backbone.token_embedding.trainable = model.backbone.position_embedding.trainable = False
    return model, tokenizer


def read(path: pathlib.Path, tokenizer: keras.Layer, validation: bool) -> Text:
    tokens = np.array(tokenizer(path.read_text("utf-8")[:CHARACTERS]))
    rows = tokens[: len(tokens) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1)
    rng, scored = np.random.default_rng(0), SCORED_TOKENS // LENGTH
    train, for_validation, test = np.split(rows, [len(rows) * 6 // 10, len(rows) * 8 // 10])
    held_out = rng.permutation(for_validation if validation else test)[:scored]
    return Text(np.random.default_rng(1).permutation(train), held_out)


def examples(rows: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each token's label is the next token."""
    return {"token_ids": rows[:, :-1], "padding_mask": np.ones_like(rows[:, 1:])}, rows[:, 1:]


def batches(text: Text) -> list[np.ndarray]:
    return np.split(text.held_out, range(BATCH_SIZE, len(text.held_out), BATCH_SIZE))


def compare(
    model: keras.Model,
    new: Text,
    old: Text,
    ways: list[str],
    strengths: list[float],
    steps: int,
    rate: float,
) -> Curves:
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    weights = model.trainable_weights
    start, curves = [weight.numpy() for weight in weights], Curves()

    def chances(rows: np.ndarray) -> np.ndarray:
        return np.array(keras.ops.log_softmax(model.predict_on_batch(examples(rows)[0])))

    def score(name: str) -> None:
        picked = (np.take_along_axis(chances(one), one[:, 1:, None], 2) for one in batches(new))
        pairs = zip(untouched, map(chances, batches(old)), strict=True)
        drift = np.mean([(np.exp(a) * (a - b)).sum(axis=-1).mean() for a, b in pairs])
        learned = -np.mean([one.mean() for one in picked])
        curves.setdefault(name, []).append((float(learned), float(drift)))
        print(f"{name}: new loss {learned:.3f}, KL on old text {drift:.4f}", flush=True)

    def restart(optimizer: keras.optimizers.Optimizer) -> None:
        for weight, value in zip(weights, start, strict=True):
            weight.assign(value)
        model.compile(optimizer=optimizer, loss=loss, weighted_metrics=[], jit_compile=False)

    def fit(kept: float = 0.0) -> None:
        """Replay keeps a share as much old text as there is new, and adds a row to each batch.

        That row counts as much as the batch's new ones do together.
        """
        rows, shares = np.resize(new.train, (steps, BATCH_SIZE, new.train.shape[1])), None
        if kept:
            buffer = old.train[: math.ceil(kept * steps * BATCH_SIZE)]
            rows = np.hstack([rows, np.resize(buffer, rows[:, :1].shape)])
            shares = np.tile([1] * BATCH_SIZE + [BATCH_SIZE], steps)[:, None] * np.ones(
                rows.shape[2] - 1
            )
        began, flat = time.process_time(), rows.reshape(-1, rows.shape[2])
        options = {"batch_size": rows.shape[1], "shuffle": False, "verbose": 0}
        model.fit(*examples(flat), sample_weight=shares, **options)
        print(f"Trained in {time.process_time() - began:.0f} CPU s")

    restart(keras.optimizers.Adam(rate))
    untouched = list(map(chances, batches(old)))
    score("untouched")
    if "plain" in ways:
        fit()
        score("plain")
        tuned = [weight.numpy() for weight in weights]
        for share in AVERAGED_SHARES:  # LoRA's change is A B, so its share goes to B alone.
            for weight, a, b in zip(weights, start, tuned, strict=True):
                weight.assign(b if weight.name == "lora_kernel_a" else a + share * (b - a))
            score("averaged weights")
    for way in (way for way in ways if way.startswith("replay")):
        restart(keras.optimizers.Adam(rate))
        fit(int(way[-2]) / 100)
        score(way)
    for way in (way for way in ways if way in ("anchored", "gpm")):
        memory = gpm_tf.ProjectionMemory(rule=way)  # It replaces the last way's in the model.
        restart(gpm_tf.GPMOptimizer(keras.optimizers.Adam(rate), memory=memory))
        began = time.process_time()
        memory.update(model, include="trainable")  # The model writes the text that is recorded.
        print(f"{memory.nbytes / 1e6:.0f} MB, recorded in {time.process_time() - began:.0f} CPU s")
        for rule in map(gpm_tf.AnchoredRule, strengths) if way == "anchored" else [way]:
            restart(gpm_tf.GPMOptimizer(keras.optimizers.Adam(rate), rule=rule))
            fit()
            score(way)
    return curves


def plot(curves: Curves, path: pathlib.Path) -> None:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        if name == "averaged weights":  # It runs from plain to untouched.
            axes.plot(
                *zip(*curves["plain"], *points, *curves["untouched"], strict=True),
                ".--",
                label=name,
            )
        else:
            axes.plot(*zip(*points, strict=True), "o-", label=name, zorder=3)
    axes.set(xlabel="Loss on the new text", ylabel="KL divergence on the old text")
    axes.legend()
    figure.savefig(path, dpi=120)
    path.with_suffix(".json").write_text(json.dumps(curves))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("new_text", type=pathlib.Path)
    parser.add_argument("old_text", type=pathlib.Path)
    parser.add_argument("--lora", action="store_true", help="train LoRA factors, not all weights")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS[:-1]))
    parser.add_argument("--strengths", nargs="+", type=float, default=[1.0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rate", type=float, help="Adam's; by default one that suits plain tuning")
    parser.add_argument("--validation", action="store_true", help="score the validation text")
    parser.add_argument("--plot", type=pathlib.Path, default="language_model.png")
    options = parser.parse_args()
    keras.utils.set_random_seed(0)
    model, tokenizer = pretrained(options.lora)
    paths = options.new_text, options.old_text
    new, old = (read(path, tokenizer, options.validation) for path in paths)
    rate = options.rate or (LORA_RATE if options.lora else RATE)
    curves = compare(model, new, old, options.ways, options.strengths, options.steps, rate)
    plot(curves, options.plot)


if __name__ == "__main__":
    main()
