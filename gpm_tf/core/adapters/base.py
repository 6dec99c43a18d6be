"""The adapter interface, and the table from layer type to adapter."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from gpm_tf.core.adapters.sites import Part, Site
from gpm_tf.core.backend import backend, internals


class Unprojectable(Exception):
    """Raised by `Adapter.sites` for a layer that it cannot describe. The message says why."""


@dataclasses.dataclass
class Sampler:
    """Asks for `count` random patches of each image, in place of all.

    Attributes:
        weight: How many patches each of those last drawn stands for.
    """

    count: int
    rng: np.random.Generator
    weight: float = 1.0


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of a layer during a recording, as `Adapter.rows` receives it.

    Args:
        arguments: The arguments of the layer's `call` by name, as given, defaults included.
        mask: False at padded positions, over the inputs' leading axes. By default there is no
            padding.
        sampler: Set when a convolution may take a sample of its patches. By default it takes all.

    Example:

    >>> call = gpm_tf.Call({"inputs": np.ones((1, 3, 4))}, mask=np.array([[True, True, False]]))
    >>> call.unpadded(call.inputs).shape
    (2, 1, 4)
    """

    arguments: dict[str, Any]
    mask: np.ndarray | None = None
    sampler: Sampler | None = None

    @property
    def inputs(self) -> np.ndarray:
        """The first argument of the call, as a NumPy array."""
        return backend.to_numpy(next(iter(self.arguments.values())))

    def unpadded(self, array: np.ndarray) -> np.ndarray:
        """Drops padded positions. They all move to axis 0, so the number of axes stays."""
        mask = self.mask
        if mask is None or mask.shape != array.shape[: mask.ndim]:
            return array
        return np.expand_dims(array[mask], tuple(range(1, mask.ndim)))


class Adapter:
    """Describes a layer type as matrices. Subclass it, and pass it to `register_adapter`.

    Override `sites`, which lists the layer's weight matrices, and `rows`, which gives the input
    vectors that multiply each. One law must hold for each site: its rows times its matrix are what
    the layer computes from those weights, before any activation. Weights that belong to no site
    cannot be projected. The other methods are for layers with masks or loops of their own.

    Attributes:
        method: The name of the layer's method whose calls are recorded. By default `"call"`.

    Example:

    >>> class Mix(keras.layers.Layer):
    ...     def build(self, shape):
    ...         self.w = self.add_weight(shape=(shape[-1], 2), name="w")
    ...     def call(self, x):
    ...         return x @ self.w
    >>> class MixAdapter(gpm_tf.Adapter):
    ...     def sites(self, layer):
    ...         return [gpm_tf.Site("w", layer.w)]
    ...     def rows(self, layer, call):
    ...         yield "w", call.unpadded(call.inputs).reshape(-1, layer.w.shape[0])
    >>> gpm_tf.register_adapter(Mix, MixAdapter())
    >>> model = keras.Sequential([keras.Input((8,)), Mix(name="mix")])
    >>> gpm_tf.ProjectionMemory().update(model, np.eye(8)[:3], threshold=1.0).ranks
    {'mix/w': 3}
    """

    method = "call"

    def sites(self, layer: Any) -> list[Site]:
        """Lists the layer's own matrices; child layers have their own adapters."""
        return []

    def rows(self, layer: Any, call: Call) -> Iterable[tuple[str, np.ndarray]]:
        """Yields a site's name with its inputs, `[n, d]` or `[groups, n, d]`, without the bias's 1.

        A site may be yielded many times, to keep each array small.
        """
        return ()

    def widened(self, layer: Any, size: int) -> dict[str, Any]:
        """Returns the settings of the layer's config that give it `size` outputs, for `widen`."""
        return {name: size for name in ("units", "filters") if name in layer.get_config()}

    def covers(self, layer: Any, arguments: dict[str, Any]) -> bool:
        """Whether `rows` describes this call. If not, the weights that it reads count as tied."""
        return True

    def reading(self, layer: Any) -> Hashable | None:
        """Says how `rows` cuts the first argument into rows, for a layer with one site.

        Layers that give the same answer, and get the same inputs, share one statistic.
        """
        return None

    def mask(self, layer: Any, arguments: dict[str, Any]) -> Any:
        """Returns the padding mask of this call, or `None`."""
        return internals.noted(next(iter(arguments.values()), None), "mask")

    def child_masks(self, layer: Any, arguments: dict[str, Any]) -> list[tuple[keras.Layer, Any]]:
        """Gives masks to children that the layer calls without them."""
        return []

    def steps(self, layer: Any, call: Call) -> Iterator[Any] | None:
        """For a layer that loops over time: yields each step's mask, then runs that step.

        Children are then recorded in these steps, and not in the layer's own call.
        """
        return None


# The registered adapters, by the class of the layer.
_ADAPTERS: dict[type, Adapter] = {}
# The adapters for classes that cannot be imported here, by the names of the package and the class.
BY_NAME: dict[tuple[str, str], Adapter] = {}
# A subclass that overrides one of these computes something that its parent's adapter cannot know.
_COMPUTATION = ("call", "convolution_op", "input_conv", "recurrent_conv", "kernel", "embeddings")


def register_adapter(layer_type: type, adapter: Adapter) -> None:
    """Uses `adapter` for `layer_type`, and for subclasses that compute the same way.

    Args:
        layer_type: A Keras layer class.
        adapter: Describes its matrices. Register it in each process, before a memory is loaded.

    Raises:
        TypeError: An argument is of another type.

    Example:

    >>> class Halved(keras.layers.Dense):  # With a `call` of its own, it loses Dense's adapter.
    ...     def call(self, x):
    ...         return super().call(x) / 2
    >>> class HalvedAdapter(gpm_tf.Adapter):
    ...     def sites(self, layer):
    ...         return [gpm_tf.Site("kernel", layer.kernel, layer.bias)]
    ...     def rows(self, layer, call):
    ...         yield "kernel", call.inputs
    >>> gpm_tf.register_adapter(Halved, HalvedAdapter())
    >>> model = keras.Sequential([keras.Input((8,)), Halved(2, name="out")])
    >>> gpm_tf.ProjectionMemory().update(model, np.eye(8)[:3], threshold=1.0).ranks
    {'out/kernel': 3}
    """
    if not (isinstance(layer_type, type) and issubclass(layer_type, keras.Layer)):
        raise TypeError(f"`layer_type` must be a Keras layer class. Received: {layer_type!r}")
    if not isinstance(adapter, Adapter):
        raise TypeError(f"`adapter` must be an instance of gpm_tf.Adapter. Received: {adapter!r}")
    _ADAPTERS[layer_type] = adapter


def adapter_for(layer: keras.Layer) -> Adapter | None:
    """Returns the adapter of the layer's nearest class that has one, if it computes the same."""
    layer_type = type(layer)
    for parent in layer_type.__mro__:
        package = parent.__module__.partition(".")[0]
        adapter = _ADAPTERS.get(parent) or BY_NAME.get((package, parent.__name__))
        if adapter:
            computes_the_same = all(
                getattr(layer_type, name, None) is getattr(parent, name, None)
                for name in _COMPUTATION
            )
            return adapter if computes_the_same else None
    return None


def sites_of(layer: keras.Layer) -> list[Site]:
    """Lists a layer's sites, or raises `Unprojectable`."""
    adapter = adapter_for(layer)
    if adapter is None:
        raise Unprojectable(f"no adapter for {type(layer).__name__}")
    mode = getattr(layer, "quantization_mode", None)
    if mode not in (None, "int8", "int4"):
        raise Unprojectable("quantized")
    sites = adapter.sites(layer)
    if mode and not all(site.quantized for site in sites):
        raise Unprojectable("quantized")
    return sites


def known_sites(layer: keras.Layer) -> list[Site]:
    """Lists a layer's sites, or none if it cannot be projected."""
    try:
        return sites_of(layer)
    except Unprojectable:
        return []


def loose_sites(layer: keras.Layer, sites: list[Site]) -> list[Site]:
    """Returns a lookup site for each learned weight that is in none of `sites`.

    The inputs of such a weight are unknown, so it cannot be projected. It can be anchored.
    """
    excluded_ids = {id(weight) for site in sites for weight in site.variables}
    excluded_ids.update(map(id, internals.state_weights(layer)))
    return [
        Site(key, Part(weight, shape=weight.shape or (1,)), lookup=True)
        for key, weight in internals.own_weights(layer).items()
        if id(weight) not in excluded_ids and all(site.name != key for site in sites)
    ]
