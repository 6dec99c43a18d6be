"""SmolLM2 learns one style and then another through LoRA, each in a process of its own.

    pip install ".[hub]"
    python examples/two_styles.py FIRST.txt SECOND.txt GENERAL.txt

It prints the loss on unseen pieces of both styles, and the KL divergence from the untouched model
on the general text, which no way reads. The adapters go to `--folder`, and those that are there
already are not trained again.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import math
import multiprocessing
import pathlib
import sys
import time
from typing import Any

import keras
import numpy as np
import psutil

import gpm_tf

# Replay has nothing to replay in the first task, so it goes on from plain training.
RUNS = ("plain", 1), ("anchored", 1), ("plain", 2), ("replay", 2), ("anchored", 2)
REPLAYED_SHARE = 0.05
LENGTH, BATCH_SIZE, LORA_RANK, RATE = 64, 2, 8, 1e-3
# A piece of this many characters fills `LENGTH` tokens. Of each style, so many pieces are recorded.
CHARACTERS, RECORDED = 400, 32


def peak_gigabytes() -> float:
    """Returns the most RAM that this process has held. psutil knows that on Windows only."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1e9
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e9 if sys.platform == "darwin" else 1e6)  # macOS counts bytes, and Linux kB.


def preset() -> Any:
    import keras_hub

    model = keras_hub.models.CausalLM.from_preset("hf://HuggingFaceTB/SmolLM2-135M-Instruct")
    model.preprocessor.sequence_length = LENGTH
    return model


def pieces(path: pathlib.Path, count: int, held_out: bool = False) -> list[str]:
    """Returns pieces of the file's first four fifths, or if `held_out` of the rest."""
    text = path.read_text("utf-8")
    found = [text[start : start + CHARACTERS] for start in range(0, len(text), CHARACTERS)]
    found = np.split(np.array(found), [len(found) * 4 // 5])[held_out].tolist()
    if not found:
        raise ValueError(f"{path} is too short. It needs at least {2 * CHARACTERS} characters.")
    return np.resize(np.random.default_rng(0).permutation(found), count).tolist()


def adapter(folder: pathlib.Path, way: str, task: int) -> pathlib.Path:
    return folder / f"{way}{task}.lora.h5"


def learn(model: Any, way: str, texts: list[str], folder: pathlib.Path, task: int = 1) -> None:
    """The whole job of one task: record, trace, fit and save."""
    optimizer = keras.optimizers.Adam(RATE)
    if task == 1:
        model.backbone.enable_lora(LORA_RANK)
    else:
        model.backbone.load_lora_weights(adapter(folder, "plain" if way == "replay" else way, 1))
    if way == "anchored":
        if task == 1:
            memory = gpm_tf.ProjectionMemory(rule=way)
            memory.update(model, include="trainable")  # What it knew, on text that it writes.
        else:
            memory = gpm_tf.ProjectionMemory.load(folder / "style.gpm", model)
        optimizer = gpm_tf.GPMOptimizer(optimizer, memory=memory)
    model.compile(optimizer=optimizer, weighted_metrics=[])
    if way == "replay":  # The kept piece in each batch counts as much as its new pieces do.
        (x, y, live), model.preprocessor = model.preprocessor(texts), None
        weights = np.resize([1] * BATCH_SIZE + [BATCH_SIZE], len(texts))[:, None] * np.array(live)
        model.fit(x, y, sample_weight=weights, batch_size=BATCH_SIZE + 1, shuffle=False, verbose=2)
    else:
        model.fit(texts, batch_size=BATCH_SIZE, shuffle=False, verbose=2)
    if way == "anchored":
        memory.save(folder / f"before{task}.gpm")
    model.backbone.save_lora_weights(adapter(folder, way, task))


def teach(options: argparse.Namespace, way: str, task: int) -> None:
    keras.utils.set_random_seed(0)
    model, steps = preset(), options.steps
    first, second = (pieces(options.texts[n], BATCH_SIZE * steps[n]) for n in (0, 1))
    texts = first if task == 1 else second
    if way == "replay":  # Each batch gains one of the kept pieces.
        kept = np.resize(first[: math.ceil(REPLAYED_SHARE * len(first))], (steps[1], 1))
        texts = np.hstack([np.reshape(second, (-1, BATCH_SIZE)), kept]).ravel().tolist()
    began = time.process_time()
    learn(model, way, texts, options.folder, task)
    seconds, ram = time.process_time() - began, peak_gigabytes()
    print(f"{way}, style {task}: {seconds:.0f} CPU s, peak RAM {ram:.2f} GB", flush=True)
    if way == "anchored" and task == 1:
        model.optimizer.update_memory(model, first[:RECORDED], include="trainable")
        model.optimizer.memory.save(options.folder / "style.gpm")


def compare(options: argparse.Namespace) -> dict[str, list[float]]:
    """Returns each model's loss on both styles, and its divergence on the general text."""
    model = preset()
    texts = [model.preprocessor(pieces(one, options.scored, True)) for one in options.texts]
    model.preprocessor, table = None, {}
    model.backbone.enable_lora(LORA_RANK)

    def chances(x: Any) -> np.ndarray:
        return np.array(keras.ops.log_softmax(model(x)))

    def score(name: str) -> None:
        found = []
        for x, y, live in texts[:2]:
            picked = np.take_along_axis(chances(x), np.array(y)[:, :, None], 2)[:, :, 0]
            found.append(-picked[np.array(live, bool)].mean())
        drift = (np.exp(untouched) * (untouched - chances(texts[2][0]))).sum(axis=-1)
        table[name] = [*map(float, found), float(drift[np.array(texts[2][2], bool)].mean())]
        print(f"| {name} | {' | '.join(f'{x:.3f}' for x in table[name])} |", flush=True)

    print(
        "| Way | Loss on the first style | On the second | KL on general text |\n"
        + "|---" * 4
        + "|"
    )
    untouched = chances(texts[2][0])
    score("untouched")
    for way, task in RUNS:
        model.backbone.load_lora_weights(adapter(options.folder, way, task))
        score(f"{way}, style {task}")
        if way == "plain":  # LoRA's change is A B, so halving B averages it with the untouched.
            for weight in model.trainable_weights:
                weight.assign(weight * (0.5 if weight.name == "lora_kernel_b" else 1))
            score(f"averaged, style {task}")
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", type=pathlib.Path, nargs=3, metavar="TEXT")
    parser.add_argument("--steps", type=int, nargs=2, default=[200, 200], help="for each style")
    parser.add_argument("--scored", type=int, default=16, help="pieces of each text")
    parser.add_argument("--folder", type=pathlib.Path, default="runs/two_styles")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for way, task in RUNS:
        last = adapter(options.folder, way, task)
        if not (last.with_name("style.gpm") if (way, task) == ("anchored", 1) else last).exists():
            context = multiprocessing.get_context("spawn")
            with concurrent.futures.ProcessPoolExecutor(1, context) as process:
                process.submit(teach, options, way, task).result()
    compare(options)


if __name__ == "__main__":
    main()
