"""How many examples go through a model at once, in a recording or between steps."""

from __future__ import annotations

import math
from collections.abc import Iterable

import keras
import numpy as np

from gpm_tf.core.adapters.layers import is_small

# Small examples, such as the rows of a table, fill a batch up to this many numbers.
USUAL_NUMBERS = 2**18
# That gives at least this many examples, so that each call of the model is worth its overhead.
FEWEST_EXAMPLES = 32
# It gives at most this many.
MOST_EXAMPLES = 1024
# Large examples come in smaller batches, of at most this many numbers.
MOST_NUMBERS = 2**20
# A batch has at most this many tokens. Each has activations, and perhaps a score for every word.
MOST_TOKENS = 512
# For a small model it may have this many.
MOST_TOKENS_IF_SMALL = 2048

# The shape of one example in a tensor, and the tensor's type.
ExampleSpec = tuple[tuple[int | None, ...], str]


def choose_batch_size(model: keras.Layer, specs: Iterable[ExampleSpec]) -> int:
    """Returns a power of two, so that a backend which compiles for each shape meets few shapes."""
    numbers = 0
    tokens = 1
    for shape, dtype in specs:
        size = math.prod(length or 1 for length in shape)
        numbers += size
        is_image = len(shape) > 2
        if "float" not in dtype and not is_image:
            tokens = max(tokens, size)
    numbers = max(1, numbers)
    usual = np.clip(USUAL_NUMBERS // numbers, FEWEST_EXAMPLES, MOST_EXAMPLES)
    most_tokens = MOST_TOKENS_IF_SMALL if is_small(model) else MOST_TOKENS
    examples = min(usual, MOST_NUMBERS // numbers, most_tokens // tokens)
    return 2 ** int(math.log2(max(1, examples)))
