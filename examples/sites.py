"""Sites learn apart from one start, and their models are merged without any of their data.

    python examples/sites.py turns mnist.npz
    python examples/sites.py pairs mnist.npz
    python examples/sites.py domains PACS_DIR  # It needs pip install ".[hub]".

Each site has one task of digits.py or of photographs.py, and trains as it does there.
"""

from __future__ import annotations

import argparse
import pathlib
from collections.abc import Callable
from typing import Any

import digits
import keras
import numpy as np
import photographs
import rivals
from rivals import Pair

import gpm_tf

WAYS = ("averaged", "RegMean", "merged", "joint")


def compare(
    build: Callable[[], keras.Model],
    loss: Any,
    tasks: list[Pair],
    held_out: Pair,
    settings: rivals.Settings,
    ways: list[str],
) -> dict[str, float]:
    """Returns each way's accuracy on all sites' held-out examples."""
    start, sites, results = build().get_weights(), [], {}

    def trained(pair: Pair) -> keras.Model:
        (model := build()).set_weights(start)
        rivals.learn(model, loss, [pair], "anchored", settings)
        return model

    for x, y in tasks:
        sites.append(trained((x, y)))
        sites[-1].optimizer.update_memory(sites[-1], x, verbose=False)
    for way in ways:
        if way == "averaged":
            weights = zip(*(site.get_weights() for site in sites), strict=True)
            (model := build()).set_weights([np.mean(alike, axis=0) for alike in weights])
        elif way == "joint":
            model = trained(rivals.joined(tasks))
        else:
            model = gpm_tf.merge(sites, steps=0 if way == "RegMean" else None, verbose=False)
        found = model.predict(held_out[0], batch_size=256, verbose=0).argmax(axis=1)
        results[way] = 100 * float(np.mean(found == held_out[1]))
        print(f"{way}: {results[way]:.1f}", flush=True)
    return results


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=("turns", "pairs", "domains"))
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--validation", action="store_true", help="score the validation data")
    options = parser.parse_args(arguments)
    if not options.data.exists():
        parser.error(f"'{options.data}' does not exist.")
    keras.utils.set_random_seed(options.seed)
    if options.job == "domains":
        build, *data = photographs.prepared("domains", options.data, options.validation)
        return compare(
            build, photographs.LOSS, *data, photographs.SETTINGS["domains"], options.ways
        )
    data = digits.read(options.data, options.job, options.validation)
    return compare(digits.network, digits.LOSS, *data, digits.SETTINGS, options.ways)


if __name__ == "__main__":
    main()
