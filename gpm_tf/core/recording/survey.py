"""Checks the arguments of an update, and sorts a model's weights before any data is read."""

from __future__ import annotations

import collections
import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import keras
import numpy as np

from gpm_tf.core.adapters.base import Unprojectable, loose_sites, sites_of
from gpm_tf.core.adapters.layers import SKIPPED, layer_paths, rewrites_itself, weighted_layers
from gpm_tf.core.adapters.sites import Site, is_coarse
from gpm_tf.core.backend import internals
from gpm_tf.core.messages import join_names
from gpm_tf.core.outputs import Kinds, check_kinds
from gpm_tf.core.subspace.rules import Rule, ScaledRule, check_alpha

T = TypeVar("T")
# One value for all layers, one for each projected layer in the model's order, or a dict by layer
# or name.
PerLayer: TypeAlias = T | Sequence[T] | Mapping[Any, T]
# Layers, their names or paths, and weights. A layer stands for all layers within it.
Selection: TypeAlias = Any


def check_threshold(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) <= 1:
        raise ValueError(
            "`threshold` is the share of the inputs' energy to protect, so it must be in (0, 1], "
            f"such as 0.97. Received: {value!r}"
        )
    return float(value)


def check_max_rank(value: Any) -> int | float | None:
    if value is None:
        return None
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0:
        return int(value)
    if isinstance(value, float) and 0 < value <= 1:
        return value
    raise ValueError(
        "`max_rank` must be a positive integer, or a share of the layer's inputs in (0, 1]. "
        f"Received: {value!r}"
    )


def check_count(value: Any, argument: str = "first_examples") -> int | None:
    if value is None:
        return None
    if not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"`{argument}` must be a positive integer. Received: {value!r}")
    return int(value)


def resolve_max_rank(max_rank: int | float | None, dim: int) -> int | None:
    """Returns `max_rank` as a number of directions. A float is a share of `dim`."""
    if isinstance(max_rank, float):
        return max(1, int(max_rank * dim))
    return max_rank


def factor_widths(site: Site) -> list[int]:
    """Returns the widths of those Kronecker factors of a site that have eigenvectors.

    A table's input factor is diagonal, and so is a vector's output factor.
    """
    widths = []
    if not site.lookup:
        widths.append(site.dim)
    if site.dim > 1:
        widths.append(site.kernel.out)
    return widths


def select(roots: list[keras.Layer], choice: Any, argument: str) -> list[keras.Layer]:
    """Returns the layers that a layer, a name or a path stands for, with all layers within."""
    layers = internals.all_layers(*roots)
    if isinstance(choice, str):
        paths = {key: path for root in roots for key, path in layer_paths(root).items()}
        selected = [layer for layer in layers if choice in (layer.name, paths[id(layer)])]
    elif isinstance(choice, keras.Layer):
        selected = [choice]
    else:
        raise TypeError(f"`{argument}` takes layers or their names. Received: {choice!r}")
    known = {id(layer) for layer in layers}
    selected = [layer for layer in internals.all_layers(*selected) if id(layer) in known]
    if not selected:
        names = join_names([layer.name for layer in layers], 30)
        raise ValueError(
            f"`{argument}` names '{getattr(choice, 'name', choice)}', which is not in the model. "
            f"Its layers are: {names}."
        )
    return selected


def _select_weights(model: keras.Layer, chosen: Selection, argument: str) -> set[int]:
    """Returns the ids of the weights that a selection covers."""
    if isinstance(chosen, str | keras.Layer | keras.Variable):
        chosen = [chosen]
    weights: list[keras.Variable] = []
    for choice in chosen or ():
        if isinstance(choice, keras.Variable):
            weights.append(choice)
        else:
            for layer in select([model], choice, argument):
                weights.extend(internals.own_weights(layer).values())
    return {id(weight) for weight in weights}


def spread_over_layers(
    value: Any,
    layers: list[keras.Layer],
    roots: list[keras.Layer],
    argument: str,
    check: Callable[[Any], T],
) -> dict[int, T]:
    """Spreads one value, a list in the model's order, or a dict by layer or name, over `layers`."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        given = {
            id(layer): check(setting)
            for key, setting in value.items()
            for layer in select(roots, key, argument)
        }
        missing = [layer for layer in layers if id(layer) not in given]
        if missing and argument in ("threshold", "alpha"):
            names = join_names([layer.name for layer in missing])
            raise ValueError(f"`{argument}` has no value for: {names}. Add or exclude them.")
        for layer in missing:
            given[id(layer)] = check(None)
        return {id(layer): given[id(layer)] for layer in layers}
    if isinstance(value, Iterable) and not isinstance(value, str):
        values = list(map(check, value))
        if len(values) != len(layers):
            names = join_names([layer.name for layer in layers], 30)
            raise ValueError(
                f"`{argument}` has {len(values)} values, but there are {len(layers)} layers to "
                f"project: {names}. Give one value, or one for each."
            )
        return dict(zip(map(id, layers), values, strict=True))
    return dict.fromkeys(map(id, layers), check(value))


def rule_per_layer(
    rule: Rule, layers: list[keras.Layer], roots: list[keras.Layer]
) -> dict[int, Rule]:
    """Gives each layer the rule with its own `alpha`."""
    if not isinstance(rule, ScaledRule):
        return dict.fromkeys(map(id, layers), rule)
    alphas = spread_over_layers(rule.alpha, layers, roots, "alpha", check_alpha)
    return {key: dataclasses.replace(rule, alpha=alpha) for key, alpha in alphas.items()}


# Reasons why a weight cannot be projected.
NORMALISATION = "normalisation"
NOT_TRAINED = "not trainable"
LEARNED_INPUT = "a learned token"
TIED = "tied: also used outside its layer"

# Under the anchored rule, eigenvectors may take this share of the recorded weights' size.
VECTORS_SHARE = 0.75
# In a small model they may take this many numbers, though that is more than their share.
VECTORS_FLOOR = 2**20
# The budget never lowers a Kronecker factor below this many eigenvectors.
MIN_RANK = 32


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
    name: str | None = None
    validation: Any = None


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
        self.model = model
        self.request = request
        self.rule = rule
        self.layers = weighted_layers(model)
        self.paths = layer_paths(model)
        if not self.layers:
            raise ValueError(
                f"Model '{model.name}' has no weights yet. Build and train it before its memory."
            )
        if type(model).call is keras.Model.call:
            networks = join_names(
                [child.name for child in internals.children(model) if child.weights]
            )
            raise ValueError(
                f"Model '{model.name}' has no `call`, so it only trains the layers within it: "
                f"{networks}. Pass that network instead, with the inputs that the network gets."
            )
        for argument in "patches_per_image", "steps", "keep":
            check_count(getattr(request, argument), argument)
        self.rehearses = bool(getattr(rule, "rehearse", False))
        protects_all = isinstance(request.threshold, numbers.Real) and request.threshold == 1
        self.conceals = request.threshold is None or (rule.needs_errors and not protects_all)
        if request.keep and not self.rehearses:
            raise ValueError('Only a rule that rehearses can use `keep`. Pass rule="anchored".')
        check_kinds(request.outputs)
        owners = collections.Counter(
            id(weight) for layer in self.layers for weight in internals.own_weights(layer).values()
        )
        self.shared = {key for key, count in owners.items() if count > 1}
        self.left_out = self._find_left_out()
        self.obstacles: dict[int, str] = {}
        self.targets = self._make_targets()

    @property
    def has_quantized(self) -> bool:
        """Whether any of the targets is quantized."""
        return any(target.site.quantized for target in self.targets)

    def limit_rank(self, rank: int) -> None:
        """Lowers the default number of eigenvectors."""
        if self.request.max_rank is None:
            self.targets = [dataclasses.replace(target, cap=rank) for target in self.targets]

    def _find_left_out(self) -> dict[int, str]:
        """Returns why `include` or `exclude` leaves a weight out, by the weight's id."""
        include = self.request.include
        left_out = {}
        by_trainable = isinstance(include, str) and include == "trainable"
        chosen = None
        if include is not None and not by_trainable:
            chosen = _select_weights(self.model, include, "include")
        training = set(map(id, self.model.trainable_weights))
        for layer in self.layers:
            weights = list(map(id, internals.own_weights(layer).values()))
            if chosen is not None and chosen.isdisjoint(weights):
                left_out.update(dict.fromkeys(weights, "not included"))
            # Batch norm with neither scale nor offset still trains its statistics.
            moving = layer.trainable and not layer.trainable_weights and rewrites_itself(layer)
            if by_trainable and training.isdisjoint(weights) and not moving:
                left_out.update(dict.fromkeys(weights, SKIPPED))
        excluded = _select_weights(self.model, self.request.exclude, "exclude")
        return left_out | dict.fromkeys(excluded, "excluded")

    def _inspect(self, layer: keras.Layer) -> tuple[list[Site], list[Site]]:
        """Notes the layer's obstacles. Returns its sites to record, and those that are loose."""
        reason = "not a matrix"  # Why a weight that is in no site cannot be projected.
        try:
            sites = sites_of(layer)
        except Unprojectable as error:
            sites = []
            reason = str(error)
        wraps = isinstance(layer, keras.layers.Wrapper)  # Spectral normalisation holds a kernel.
        if type(layer).__name__.endswith(("Normalization", "Norm")) and not wraps:
            reason = NORMALISATION
        for site in sites:  # A bias is left out with its kernel.
            if why := self.left_out.get(id(site.kernel.variable)):
                self.left_out.update(dict.fromkeys(map(id, site.variables), why))
        self._note_obstacles(layer, sites, reason)
        loose = []
        if self.rule.needs_errors:
            loose = [
                site
                for site in loose_sites(layer, sites)
                if not self._why_overwritten(site.kernel.variable)
            ]
        return (
            [site for site in sites if id(site.kernel.variable) not in self.left_out],
            [site for site in loose if id(site.kernel.variable) not in self.left_out],
        )

    def _note_obstacles(self, layer: keras.Layer, sites: list[Site], reason: str) -> None:
        """Notes why each weight cannot be projected. `reason` is for those outside the `sites`."""
        in_sites = {id(variable) for site in sites for variable in site.variables}
        under_lora = {id(site.kernel.variable) for site in sites if site.lora}
        state = set(map(id, internals.state_weights(layer)))
        inert = bool(getattr(layer, "quantization_mode", None)) or not rewrites_itself(layer)
        for name, weight in internals.own_weights(layer).items():
            key = id(weight)
            if "float" not in weight.dtype or (inert and key in state and key not in in_sites):
                self.obstacles[key] = NOT_TRAINED
            elif key not in in_sites:
                is_token = name.endswith("_token") and math.prod(weight.shape[:-1]) == 1
                obstacle = LEARNED_INPUT if is_token else reason
                self.obstacles.setdefault(key, obstacle)
            elif key not in state:
                why = self._why_overwritten(weight)
                if why:
                    self.obstacles[key] = NOT_TRAINED if key in under_lora else why

    def _make_targets(self) -> list[Target]:
        """Lists the matrices to record, each with its layer's settings."""
        request = self.request
        roots = [self.model]
        projected = []
        recorded = []
        for layer in self.layers:
            sites, loose = self._inspect(layer)
            if sites:
                projected.append(layer)
            for site in sites + loose:
                if site.coarse or not self._why_overwritten(site.kernel.variable):
                    recorded.append((layer, site, site in loose))

        threshold = self.rule.threshold if request.threshold is None else request.threshold
        thresholds = spread_over_layers(threshold, projected, roots, "threshold", check_threshold)
        rules = rule_per_layer(self.rule, projected, roots)
        caps = spread_over_layers(request.max_rank, projected, roots, "max_rank", check_max_rank)
        limits = spread_over_layers(
            request.first_examples, projected, roots, "first_examples", check_count
        )
        affordable = None
        if self.rule.needs_errors:
            affordable = _find_affordable_rank([site for _, site, _ in recorded])

        targets = []
        for layer, site, is_loose in recorded:
            key = id(layer)
            if self.rule.needs_errors and not site.quantized:
                cap = resolve_max_rank(caps.get(key), max(site.dim, site.kernel.out)) or affordable
            else:
                cap = resolve_max_rank(caps.get(key), site.dim)
            target = Target(
                layer,
                site,
                path=f"{self.paths[key]}/{site.name}",
                loose=is_loose,
                rule=rules.get(key, self.rule),
                threshold=thresholds.get(key, 1.0),
                cap=cap,
                first_examples=limits.get(key),
                centred=request.threshold is None,
            )
            targets.append(target)
        return targets

    def _why_overwritten(self, weight: keras.Variable) -> str | None:
        """Says what would undo a weight's protection after each step, if anything would."""
        if weight.constraint is not None and not self.rule.needs_errors:
            return 'its constraint would undo the projection; rule="anchored" keeps it'
        if weight.overwrite_with_gradient:
            return "each step overwrites it"
        if is_coarse(weight):
            return f"rounding to {weight.dtype} would undo the projection"
        return None


def _find_affordable_rank(sites: list[Site]) -> int:
    """Returns the highest rank at which the eigenvectors of all sites stay within their budget."""
    weights = sum(site.kernel.groups * site.dim * site.kernel.out for site in sites)
    budget = max(VECTORS_FLOOR, VECTORS_SHARE * weights)
    factors = [(site.kernel.groups, width) for site in sites for width in factor_widths(site)]
    rank = max([MIN_RANK, *(width for _, width in factors)])
    while rank > MIN_RANK:
        if sum(groups * width * min(rank, width) for groups, width in factors) <= budget:
            break
        rank = max(MIN_RANK, (rank - 1) // 16 * 16)  # The next lower multiple of 16.
    return rank
