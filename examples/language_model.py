"""distilgpt2 learns Shakespeare and keeps WikiText-2: old loss against new loss, by several ways.

    pip install ".[hub]"
    python examples/language_model.py SHAKESPEARE.txt WIKITEXT.txt [--lora]

The memory is recorded from a sample of the old text. Any way forgets less by learning less, so
the ways are compared as curves, in `language_model.png`.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import pathlib
import time

import keras
import numpy as np
from matplotlib.figure import Figure

import gpm_tf

WAYS = ("plain", "anchored", "gpm")
LENGTH, BATCH_SIZE, LORA_RANK = 64, 4, 8
RECORDED_TOKENS, SCORED_TOKENS = 8192, 2048
AVERAGED_SHARES = (0.75, 0.5, 0.25)
RATE, LORA_RATE = 1e-4, 3e-3

# The new text's loss and the old text's, at each setting of each way.
Curves = dict[str, list[tuple[float, float]]]


@dataclasses.dataclass(frozen=True)
class Text:
    """Rows of `LENGTH` + 1 tokens: those to learn or record from, and those to score on."""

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
    tokens = np.array(tokenizer(path.read_text("utf-8")[:200_000]))
    rows = tokens[: len(tokens) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1)
    rng, scored = np.random.default_rng(0), SCORED_TOKENS // LENGTH
    train, for_validation, test = np.split(rows, [len(rows) * 6 // 10, len(rows) * 8 // 10])
    held_out = rng.permutation(for_validation if validation else test)[:scored]
    return Text(np.random.default_rng(1).permutation(train), held_out)


def examples(rows: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each token's label is the next token."""
    return {"token_ids": rows[:, :-1], "padding_mask": np.ones_like(rows[:, 1:])}, rows[:, 1:]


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

    def score(name: str) -> None:
        options = {"batch_size": BATCH_SIZE, "verbose": 0, "return_dict": True}
        losses = [model.evaluate(*examples(t.held_out), **options)["loss"] for t in (new, old)]
        curves.setdefault(name, []).append((losses[0], losses[1]))
        print(f"{name}: new loss {losses[0]:.3f}, old loss {losses[1]:.3f}", flush=True)

    def restart(optimizer: keras.optimizers.Optimizer) -> None:
        for weight, value in zip(weights, start, strict=True):
            weight.assign(value)
        model.compile(optimizer=optimizer, loss=loss, weighted_metrics=[], jit_compile=False)

    def fit(first: int, last: int) -> None:
        rows = new.train[first * BATCH_SIZE : last * BATCH_SIZE]
        model.fit(*examples(rows), batch_size=BATCH_SIZE, shuffle=False, verbose=0)

    restart(keras.optimizers.Adam(rate))
    if "plain" in ways:
        score("untouched")
        fit(0, steps // 2)
        score("stopping early")
        fit(steps // 2, steps)
        score("plain")
        tuned = [weight.numpy() for weight in weights]
        for share in AVERAGED_SHARES:  # LoRA's change is A B, so its share goes to B alone.
            for weight, a, b in zip(weights, start, tuned, strict=True):
                weight.assign(b if weight.name == "lora_kernel_a" else a + share * (b - a))
            score("averaged weights")
    for way in (way for way in ways if way != "plain"):
        memory = gpm_tf.ProjectionMemory(rule=way)  # It replaces the last way's in the model.
        restart(gpm_tf.GPMOptimizer(keras.optimizers.Adam(rate), memory=memory))
        sample, began = examples(old.train[: RECORDED_TOKENS // LENGTH])[0], time.perf_counter()
        memory.update(model, sample, include="trainable")
        print(
            f"{way}: {memory.nbytes / 1e6:.0f} MB, recorded in {time.perf_counter() - began:.0f} s"
        )
        for rule in map(gpm_tf.AnchoredRule, strengths) if way == "anchored" else [way]:
            restart(gpm_tf.GPMOptimizer(keras.optimizers.Adam(rate), rule=rule))
            fit(0, steps)
            score(way)
    return curves


def plot(curves: Curves, path: pathlib.Path) -> None:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        if name in ("averaged weights", "stopping early"):  # Both run from plain to untouched.
            axes.plot(
                *zip(*curves["plain"], *points, *curves["untouched"], strict=True),
                ".--",
                label=name,
            )
        else:
            axes.plot(*zip(*points, strict=True), "o-", label=name, zorder=3)
    axes.set(xlabel="Loss on the new text", ylabel="Loss on the old text")
    axes.legend()
    figure.savefig(path, dpi=120)
    path.with_suffix(".json").write_text(json.dumps(curves))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("new_text", type=pathlib.Path)
    parser.add_argument("old_text", type=pathlib.Path)
    parser.add_argument("--lora", action="store_true", help="train LoRA factors, not all weights")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--strengths", nargs="+", type=float, default=[1.0])
    parser.add_argument("--steps", type=int, default=40)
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
