"""An attention model gains a head for each new customer, each time in a new process.

python examples/attention_new_head.py model.keras   # Run it again for each further customer.
"""

from __future__ import annotations

import pathlib
import sys

import keras
import numpy as np

from gpm_tf import GPMOptimizer, UpdateMemory

WORDS, LENGTH = 400, 12


def tickets(customer: int, count: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Made-up padded texts. Each mixes common words with one keyword, which decides its class."""
    rng = np.random.default_rng([customer, count])
    tokens, labels = rng.integers(1, 20, (count, LENGTH)), rng.integers(0, 3, count)
    tokens[np.arange(count), rng.integers(0, 5, count)] = 20 + 3 * customer + labels
    tokens[np.arange(LENGTH) >= rng.integers(5, LENGTH, (count, 1))] = 0
    return {"tokens": tokens}, labels


def new_encoder() -> keras.Model:
    tokens = keras.Input((LENGTH,), dtype="int32", name="tokens")
    x = keras.layers.Embedding(WORDS, 64, mask_zero=True)(tokens)
    x = keras.layers.LayerNormalization()(x)
    x = keras.layers.Add()([x, keras.layers.MultiHeadAttention(2, 32)(x, x)])
    return keras.Model({"tokens": tokens}, keras.layers.GlobalAveragePooling1D()(x), name="encoder")


def add_customer(path: pathlib.Path) -> list[float]:
    """Trains one more head, saves the model, and returns every customer's accuracy."""
    keras.utils.set_random_seed(0)
    if path.exists():
        saved = keras.saving.load_model(path)  # The memory comes with the model.
        encoder = saved.get_layer("encoder")
        heads = [layer for layer in saved.layers if layer.name.startswith("customer")]
    else:
        encoder, heads = new_encoder(), []
    x, y = tickets(len(heads), 1000)
    heads.append(keras.layers.Dense(3, name=f"customer_{len(heads)}"))
    inputs = {"tokens": keras.Input((LENGTH,), dtype="int32", name="tokens")}
    features = encoder(inputs)

    newest = keras.Model(inputs, heads[-1](features))
    optimizer = GPMOptimizer(keras.optimizers.AdamW(0.01))
    newest.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    newest.fit(x, y, epochs=4, callbacks=[UpdateMemory(x, threshold=0.999)], verbose=0)

    whole = keras.Model(inputs, {head.name: head(features) for head in heads})
    whole.save(path)

    accuracies = []
    for customer, head in enumerate(heads):
        x, y = tickets(customer, 300)
        accuracies.append(float(np.mean(np.argmax(whole(x)[head.name], axis=1) == y)))
        print(f"{head.name}: {accuracies[-1]:.1%} correct")
    return accuracies


if __name__ == "__main__":
    add_customer(pathlib.Path(sys.argv[1] if len(sys.argv) > 1 else "model.keras"))
