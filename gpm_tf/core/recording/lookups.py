"""Sees the ids that a model looks up, and puts others in the place of the rare ones."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import keras
import numpy as np
from keras import tree

from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Context, Workers
from gpm_tf.core.privacy.ids import Ids
from gpm_tf.core.privacy.tokens import Vocabulary


@dataclasses.dataclass(frozen=True)
class Lookup:
    """The ids that one call has looked up, flat, and the number of each one's example."""

    vocabulary: Vocabulary
    examples: np.ndarray
    ids: np.ndarray


class _AllSeen(BaseException):
    """Ends a forward pass after its last lookup. Keras lets no `Exception` through unchanged."""


def _table_size(layer: keras.Layer) -> int:
    """Returns the number of ids that a layer can look up, which is 0 for most layers."""
    if isinstance(layer, keras.layers.Embedding):
        return int(layer.input_dim)
    if isinstance(layer, keras.layers.CategoryEncoding):
        return int(layer.num_tokens)
    return 0


class Lookups:
    """The embeddings and one-hot encodings of a model, with what a recording has seen of each.

    Within `with lookups.hooks():`, `read` gives a batch's ids. Any other pass runs on disguised
    ids, which are the same for each pass until the `next_batch`.

    Args:
        model: Whose layers to watch, or `None` for none.
        seed: For the ids that are put in.
    """

    def __init__(self, model: keras.Layer | None, seed: int) -> None:
        layers = [] if model is None else internals.all_layers(model)
        self._layers = [layer for layer in layers if _table_size(layer)]
        self._vocabularies = {id(layer): Vocabulary(_table_size(layer)) for layer in self._layers}
        self._integer_lookups = [
            layer for layer in layers if isinstance(layer, keras.layers.IntegerLookup)
        ]
        self._seed = seed
        self._batch = 0
        self._on_lookup: Callable[[Vocabulary, np.ndarray], np.ndarray] = self._disguise
        # How many lookups a whole pass makes, by the shapes of its batch.
        self._counts: dict[Hashable, int] = {}

    def __bool__(self) -> bool:
        return bool(self._layers)

    @contextlib.contextmanager
    def hooks(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(self._hook(layer))
            yield

    def _hook(self, layer: keras.Layer) -> Context:
        name = "quantized_call" if layer.quantization_mode else "call"
        original = getattr(layer, name)

        def call(inputs: Any, *args: Any, **kwargs: Any) -> Any:
            # A reversible embedding also turns vectors into logits, which looks nothing up.
            is_reversed = kwargs.get("reverse") or (args and args[0] is True)
            if not is_reversed and backend.is_eager(inputs):
                ids = backend.padded(inputs).astype(np.int64)
                disguised = self._on_lookup(self._vocabularies[id(layer)], ids)
                if not np.array_equal(disguised, ids):
                    inputs = backend.shaped_like(inputs, disguised)
            return original(inputs, *args, **kwargs)

        return internals.hooked(layer, name, call)

    def read(self, batch: Any, size: int, run: Callable[[Any], Any]) -> list[Lookup]:
        """Returns what `run` looks up for `size` examples. It goes no further than it must."""
        shapes = tuple(str(getattr(leaf, "shape", None)) for leaf in tree.flatten(batch))
        calls: list[tuple[Vocabulary, np.ndarray]] = []

        def note(vocabulary: Vocabulary, ids: np.ndarray) -> np.ndarray:
            calls.append((vocabulary, ids))
            if len(calls) == self._counts.get(shapes):
                raise _AllSeen
            return ids

        with internals.shadowed(self, "_on_lookup", note), contextlib.suppress(_AllSeen):
            run(batch)
        self._counts[shapes] = len(calls)
        lookups = []
        for vocabulary, ids in calls:
            flat = ids.ravel()
            is_valid = vocabulary.has(flat)
            if _are_positions(ids, size):
                vocabulary.common[flat[is_valid]] = True
            examples = np.arange(len(flat)) * size // max(1, len(flat))
            lookups.append(Lookup(vocabulary, examples[is_valid], flat[is_valid]))
        return lookups

    def next_batch(self) -> None:
        self._batch += 1

    def undisguised(self) -> Context:
        """A context in which no id is disguised."""
        return internals.shadowed(self, "_on_lookup", lambda vocabulary, ids: ids)

    def _disguise(self, vocabulary: Vocabulary, ids: np.ndarray) -> np.ndarray:
        table = list(self._vocabularies.values()).index(vocabulary)
        return vocabulary.disguise(ids, np.random.default_rng([self._seed, self._batch, table]))

    def agree(self, workers: Workers) -> None:
        """Joins what each worker has seen."""
        for vocabulary in self._vocabularies.values():
            vocabulary.uses = workers.sum(vocabulary.uses)
            vocabulary.common = workers.sum(vocabulary.common) > 0
            vocabulary.has_sequences = bool(workers.sum([vocabulary.has_sequences])[0])

    def ids(self) -> Ids:
        """Returns what is known of the ids, once the data has been read."""
        known = [np.flatnonzero(vocabulary.uses) for vocabulary in self._vocabularies.values()]
        known += [np.array(layer.get_vocabulary()) for layer in self._integer_lookups]
        in_sequences = any(vocabulary.has_sequences for vocabulary in self._vocabularies.values())
        return Ids(known, in_sequences)

    def vocabulary_of(self, layer: keras.Layer) -> Vocabulary | None:
        return self._vocabularies.get(id(layer))


def _are_positions(ids: np.ndarray, size: int) -> bool:
    """Whether a call's ids are the same for all `size` examples, and so are nobody's."""
    return ids.size % size != 0 or (ids.size > 1 and np.array_equal(ids.ravel(), range(ids.size)))
