"""Checks the arguments of an update, and sorts a model's weights before any data is read."""

from __future__ import annotations

import collections
import dataclasses
import math
import numbers

import keras

from gpm_tf.adapters.base import Unprojectable, loose_sites, sites_of
from gpm_tf.adapters.layers import SKIPPED, layer_paths, rewrites_itself, weighted_layers
from gpm_tf.adapters.sites import Site, is_coarse
from gpm_tf.backend import internals
from gpm_tf.recording import selection
from gpm_tf.recording.outputs import Kinds, check_kinds
from gpm_tf.recording.selection import PerLayer, Selection
from gpm_tf.subspace import Rule

NORMALISATION = "normalisation"
NOT_TRAINED = "not trainable"
LEARNED_INPUT = "a learned token"
TIED = "tied: also used outside its layer"
# Under the anchored rule, eigenvectors may take this share of the recorded weights' size, or this
# many numbers if that is more. No matrix keeps fewer than `MIN_RANK` on either side.
VECTORS_SHARE, VECTORS_FLOOR, MIN_RANK = 0.75, 2**22, 32


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `ProjectionMemory.update`."""

    threshold: PerLayer[float] | None = None
    exclude: Selection = ()
    max_rank: PerLayer[float] | None = None
    batch_size: int | None = None
    first_examples: PerLayer[int] | None = None
    patches_per_image: int | None = 32
    seed: int = 0
    include: Selection | None = None
    outputs: Kinds = None
    steps: int | None = None
    verbose: bool = True
    keep: int | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """A matrix to record, with its settings.

    Attributes:
        loose: Whether no adapter knows its inputs, so that only its gradients are seen.
        centred: Whether the threshold is counted about the mean input, as when none is given.
        cap: The most directions to keep.
        first_examples: How many examples it may see.
    """

    layer: keras.Layer
    site: Site
    path: str
    loose: bool
    rule: Rule
    threshold: float
    cap: int | None
    first_examples: int | None
    centred: bool


class Survey:
    """What an update will record. Making one raises on any wrong argument.

    Attributes:
        layers: Those with weights, in the model's order.
        paths: Their names, by id.
        targets: The matrices to record.
        left_out: Why a weight is not recorded at the user's wish, by its id.
        obstacles: Why a weight cannot be projected, by its id.
        shared: Ids of the weights that several layers own.
        rehearses: Whether the rule wants inputs to rehearse on.
        conceals: Whether single examples are kept out of the memory. A threshold that is given
            promises to protect every one of them, and so needs them as they are. The anchored rule
            heeds only a threshold of 1.
    """

    def __init__(self, model: keras.Layer, request: Request, rule: Rule) -> None:
        if not isinstance(model, keras.Layer):
            raise TypeError(
                "Pass a Keras model first, and then its data. Received: " + type(model).__name__
            )
        self.model, self.request, self.rule = model, request, rule
        self.layers, self.paths = weighted_layers(model), layer_paths(model)
        if not self.layers:
            raise ValueError(
                f"Model '{model.name}' has no weights yet. Build and train it before its memory."
            )
        for argument in "patches_per_image", "steps", "keep":
            selection.check_count(getattr(request, argument), argument)
        self.rehearses = bool(getattr(rule, "rehearse", False))
        everything = isinstance(request.threshold, numbers.Real) and request.threshold == 1
        self.conceals = request.threshold is None or (rule.needs_errors and not everything)
        if request.keep and not self.rehearses:
            raise ValueError('Only a rule that rehearses can use `keep`. Pass rule="anchored".')
        check_kinds(request.outputs)
        owners = collections.Counter(
            id(weight) for layer in self.layers for weight in internals.own_weights(layer).values()
        )
        self.shared = {key for key, count in owners.items() if count > 1}
        self.left_out = self._left_out()
        self.obstacles: dict[int, str] = {}
        self.targets = self._targets({id(layer): self._inspect(layer) for layer in self.layers})

    def _left_out(self) -> dict[int, str]:
        include, left_out = self.request.include, {}
        by_trainable = isinstance(include, str) and include == "trainable"
        chosen = None
        if include is not None and not by_trainable:
            chosen = selection.weights_of(self.model, include, "include")
        training = set(map(id, self.model.trainable_weights))
        for layer in self.layers:
            weights = list(map(id, internals.own_weights(layer).values()))
            if chosen is not None and chosen.isdisjoint(weights):
                left_out.update(dict.fromkeys(weights, "not included"))
            # Batch norm with neither scale nor offset still trains its statistics.
            moving = layer.trainable and not layer.trainable_weights and rewrites_itself(layer)
            if by_trainable and training.isdisjoint(weights) and not moving:
                left_out.update(dict.fromkeys(weights, SKIPPED))
        excluded = selection.weights_of(self.model, self.request.exclude, "exclude")
        return left_out | dict.fromkeys(excluded, "excluded")

    def _inspect(self, layer: keras.Layer) -> tuple[list[Site], list[Site]]:
        """Notes the layer's obstacles. Returns its sites to record, and those that are loose."""
        try:
            sites, reason = sites_of(layer), "not a matrix"
        except Unprojectable as error:
            sites, reason = [], str(error)
        wraps = isinstance(layer, keras.layers.Wrapper)  # Spectral normalisation holds a kernel.
        if type(layer).__name__.endswith(("Normalization", "Norm")) and not wraps:
            reason = NORMALISATION
        for site in sites:
            if why := self.left_out.get(id(site.kernel.variable)):
                self.left_out.update(dict.fromkeys(map(id, site.variables), why))
        in_sites = {id(variable) for site in sites for variable in site.variables}
        under_lora = {id(site.kernel.variable) for site in sites if site.lora}
        state = set(map(id, internals.state_weights(layer)))
        inert = bool(getattr(layer, "quantization_mode", None)) or not rewrites_itself(layer)
        for key, weight in internals.own_weights(layer).items():
            if id(weight) in state and (inert or id(weight) in in_sites):
                if id(weight) not in in_sites or "float" not in weight.dtype:
                    self.obstacles[id(weight)] = NOT_TRAINED
            elif "float" not in weight.dtype:
                self.obstacles[id(weight)] = NOT_TRAINED
            elif id(weight) not in in_sites:
                is_token = key.endswith("_token") and math.prod(weight.shape[:-1]) == 1
                self.obstacles.setdefault(id(weight), LEARNED_INPUT if is_token else reason)
            elif why := _overwritten(weight):
                self.obstacles[id(weight)] = NOT_TRAINED if id(weight) in under_lora else why
        loose = loose_sites(layer, sites) if self.rule.needs_errors else []
        loose = [site for site in loose if not _overwritten(site.kernel.variable)]
        return (
            [site for site in sites if id(site.kernel.variable) not in self.left_out],
            [site for site in loose if id(site.kernel.variable) not in self.left_out],
        )

    def _targets(self, found: dict[int, tuple[list[Site], list[Site]]]) -> list[Target]:
        request, roots = self.request, [self.model]
        projected = [layer for layer in self.layers if found[id(layer)][0]]
        threshold = self.rule.threshold if request.threshold is None else request.threshold
        thresholds = selection.per_layer(
            threshold, projected, roots, "threshold", selection.check_threshold
        )
        rules = selection.rule_per_layer(self.rule, projected, roots)
        caps = selection.per_layer(
            request.max_rank, projected, roots, "max_rank", selection.check_max_rank
        )
        limits = selection.per_layer(
            request.first_examples, projected, roots, "first_examples", selection.check_count
        )
        pairs = [
            (layer, site)
            for layer in self.layers
            for sites in found[id(layer)]
            for site in sites
            if site.coarse or not _overwritten(site.kernel.variable)
        ]
        affordable = _affordable_rank([s for _, s in pairs]) if self.rule.needs_errors else None
        targets = []
        for layer, site in pairs:
            key, anchored = id(layer), self.rule.needs_errors and not site.quantized
            width = max(site.dim, site.kernel.out) if anchored else site.dim
            cap = selection.rank_cap(caps.get(key), width) or (affordable if anchored else None)
            settings = rules.get(key, self.rule), thresholds.get(key, 1.0), cap, limits.get(key)
            path, loose = f"{self.paths[key]}/{site.name}", site in found[key][1]
            targets.append(Target(layer, site, path, loose, *settings, request.threshold is None))
        return targets


def _overwritten(weight: keras.Variable) -> str | None:
    """Says what would undo a weight's protection after each step, if anything would."""
    if weight.constraint is not None:
        return "its constraint would undo the projection"
    if weight.overwrite_with_gradient:
        return "each step overwrites it"
    if is_coarse(weight):
        return f"rounding to {weight.dtype} would undo the projection"
    return None


def _affordable_rank(sites: list[Site]) -> int:
    """Returns the highest rank at which the eigenvectors of all sites stay within their budget."""
    weights = sum(site.kernel.groups * site.dim * site.kernel.out for site in sites)
    sides = [(site.kernel.groups, site.kernel.out) for site in sites if site.dim > 1]
    sides += [(site.kernel.groups, site.dim) for site in sites if not site.lookup]
    rank = max([MIN_RANK, *(width for _, width in sides)])
    budget = max(VECTORS_FLOOR, VECTORS_SHARE * weights)
    while rank > MIN_RANK and sum(g * width * min(rank, width) for g, width in sides) > budget:
        rank = max(MIN_RANK, (rank - 1) // 16 * 16)
    return rank
