"""Intents for a pretrained encoder and for a small network, and a style for a language model."""

from __future__ import annotations

import dataclasses
import functools
import json
import pathlib
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from perf.jobs.base import Data, Job, Pair, Settings, by_class, classes_of, shuffled
from perf.jobs.photographs import with_head

MINILM = "hf://sentence-transformers/all-MiniLM-L6-v2"
DISTILGPT2 = "hf://distilbert/distilgpt2"
INTENTS = 30
INTENT_TASKS = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Intents(Job):
    """Every fifth of CLINC150's intents, with so many training `sentences` each."""

    files: tuple[str, ...] = ("data_full.json",)
    batch_size: int = 32
    replayed: float = 0.5
    sentences: int
    length: int

    def read(self, folder: pathlib.Path) -> Data:
        splits = json.loads((folder / "data_full.json").read_text("utf-8"))
        names = sorted({intent for _, intent in splits["train"]})
        names = names[:: len(names) // INTENTS][:INTENTS]
        pairs = []
        for split, count in ("train", self.sentences), ("val", None), ("test", None):
            rng = np.random.default_rng(0)
            texts = [
                rng.permutation([text for text, intent in splits[split] if intent == name])[:count]
                for name in names
            ]
            labels = np.repeat(np.arange(INTENTS), list(map(len, texts)))
            pairs.append(shuffled(np.concatenate(texts), labels))
        tokenize = self.tokenizer(pairs[0][0].tolist())
        pairs = [(np.array(tokenize(texts.tolist()), "int32"), y) for texts, y in pairs]
        return Data(*(by_class(pair, INTENTS, INTENT_TASKS) for pair in pairs))

    def tokenizer(self, texts: list[str]) -> Any:
        """Returns what turns texts into rows of ids. `texts` are those for training."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Convolutions(Intents):
    """The model of keras.io's "Text classification from scratch", with a softmax."""

    def tokenizer(self, texts: list[str]) -> Any:
        vectorize = layers.TextVectorization(output_sequence_length=self.length)
        vectorize.adapt(texts)
        return vectorize

    def network(self, data: Data) -> keras.Model:
        words = 1 + max(int(x.max()) for x, _ in data.train)
        return keras.Sequential(
            [
                keras.Input((self.length,), dtype="int32"),
                layers.Embedding(words, 128),
                layers.Dropout(0.5),
                layers.Conv1D(128, 7, strides=3, activation="relu"),
                layers.Conv1D(128, 7, strides=3, activation="relu"),
                layers.GlobalMaxPooling1D(),
                layers.Dense(128, "relu"),
                layers.Dropout(0.5),
                layers.Dense(classes_of(data)),
            ]
        )


@functools.cache
def pretrained(preset: str) -> keras.Model:
    import keras_hub

    return keras_hub.models.Backbone.from_preset(preset)


def fresh_backbone(preset: str) -> keras.Model:
    """Returns a copy of a pretrained backbone, whose embeddings are frozen."""
    original = pretrained(preset)
    backbone = type(original).from_config(original.get_config())
    backbone.set_weights(original.get_weights())
    for layer in backbone.layers:
        if "embedding" in layer.name:
            layer.trainable = False
    return backbone


@dataclasses.dataclass(frozen=True, kw_only=True)
class MiniLM(Intents):
    """All six blocks learn, and the head reads the mean of the tokens."""

    pretrained: bool = True
    holds_backbone: bool = True
    decays: bool = True

    def tokenizer(self, texts: list[str]) -> Any:
        import keras_hub

        kind = keras_hub.models.BertTextClassifierPreprocessor
        preprocess = kind.from_preset(MINILM, sequence_length=self.length)
        return lambda texts: preprocess(texts)["token_ids"]

    def inputs(self, x: np.ndarray) -> Any:
        return {"token_ids": x, "padding_mask": np.sign(x), "segment_ids": 0 * x}

    def network(self, data: Data) -> keras.Model:
        backbone = fresh_backbone(MINILM)
        mask = ops.cast(backbone.input["padding_mask"], "bool")
        mean = layers.GlobalAveragePooling1D()(backbone.output["sequence_output"], mask=mask)
        return with_head(backbone.input, mean, classes_of(data))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LanguageModel(Job):
    """distilgpt2 learns Shakespeare through LoRA of rank 8, and is to keep its general text.

    It knows the first task already, and WikiText-2 stands in for that. Only replay and joint
    training read any of it. The anchored rule rehearses on text that the model writes.
    """

    rows: int = 128
    held_out_rows: int = 16
    length: int = 64

    is_classifier = False
    known_tasks = 1

    def read(self, folder: pathlib.Path) -> Data:
        import keras_hub

        tokenize = keras_hub.models.GPT2Tokenizer.from_preset(DISTILGPT2)
        data = Data([], [], [])
        for name in self.files:
            tokens = np.array(tokenize((folder / name).read_text("utf-8")[:500_000]))
            width = self.length + 1
            rows = tokens[: len(tokens) // width * width].reshape(-1, width)
            parts = np.split(rows, [len(rows) * 6 // 10, len(rows) * 8 // 10])
            counts = self.rows, self.held_out_rows, self.held_out_rows
            splits = data.train, data.validation, data.test
            for split, part, count in zip(splits, parts, counts, strict=True):
                chosen = np.random.default_rng(0).permutation(part)[:count]
                split.append((chosen[:, :-1], chosen[:, 1:]))
        return data

    def network(self, data: Data) -> keras.Model:
        import keras_hub

        backbone = fresh_backbone(DISTILGPT2)
        backbone.enable_lora(8)
        return keras_hub.models.GPT2CausalLM(backbone, preprocessor=None)

    def inputs(self, x: np.ndarray) -> Any:
        return {"token_ids": x, "padding_mask": np.ones_like(x)}

    def compile(self, model: keras.Model, optimizer: keras.optimizers.Optimizer) -> None:
        model.compile(optimizer=optimizer, loss=self.loss(), weighted_metrics=[], jit_compile=False)

    def fit(
        self, model: keras.Model, task: Pair, weights: np.ndarray | None, settings: Settings
    ) -> None:
        if weights is not None:
            weights = weights[:, None] * np.ones(task[1].shape)
        super().fit(model, task, weights, settings)

    def record(self, model: keras.Model, task: Pair, validation: Pair | None = None) -> None:
        model.optimizer.update_memory(model, include="trainable", verbose=False)

    def predict(self, model: keras.Model, x: np.ndarray) -> np.ndarray:
        return model.predict(self.inputs(x), batch_size=self.batch_size, verbose=0)

    def scores(self, outputs: Sequence[np.ndarray], held_out: Sequence[Pair]) -> dict[str, float]:
        pairs = zip(outputs, held_out, strict=True)
        old, new = (float(self.loss()(y, logits)) for logits, (_, y) in pairs)
        return {"mean loss": (old + new) / 2, "loss on general text": old}


JOBS = [
    MiniLM(
        name="minilm",
        title="Intents, MiniLM",
        sentences=20,
        length=16,
        settings=Settings(1e-4, 2),
        epochs=(1, 2),
    ),
    Convolutions(
        name="conv1d",
        title="Intents, Conv1D from scratch",
        sentences=100,
        length=32,
        settings=Settings(1e-3, 10),
        epochs=(5, 10, 20),
    ),
    LanguageModel(
        name="distilgpt2",
        most_seeds=1,
        title="Shakespeare, distilgpt2",
        files=("valid.txt", "input.txt"),
        settings=Settings(3e-3, 1),
        epochs=(1,),
        batch_size=4,
        replayed=0.25,
        pretrained=True,
    ),
]
