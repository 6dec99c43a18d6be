"""GPM in plain PyTorch, as the baseline that speed is measured against.

It follows the paper step by step: a dense projector per layer applied to each gradient, a Python
loop over batches, and NumPy's SVD in float64 for the memory. Inputs are synthetic.

Its steps do the same work as the official code's. Its memory update does less: it cuts patches with
`unfold` rather than in Python loops, and takes one SVD per layer rather than two.

    baseline = Baseline("alexnet", ranks=(15, 400, 420, 480, 520))
    baseline.protected_step()
    baseline.update_memory()
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import nn
from torch.nn import functional

_CLASSES = 10
_BATCHES = 8

_conv = functools.partial(nn.Conv2d, bias=False)
_dense = functools.partial(nn.Linear, bias=False)
_norm = functools.partial(nn.BatchNorm2d, track_running_stats=False)


def _mlp() -> nn.Module:
    return nn.Sequential(
        _dense(784, 100), nn.ReLU(), _dense(100, 100), nn.ReLU(), _dense(100, _CLASSES)
    )


def _alexnet() -> nn.Module:
    layers: list[nn.Module] = []
    for fan_in, width, size, rate in ((3, 64, 4, 0.2), (64, 128, 3, 0.2), (128, 256, 2, 0.5)):
        layers += [_conv(fan_in, width, size), _norm(width)]
        layers += [nn.ReLU(), nn.Dropout(rate), nn.MaxPool2d(2)]
    layers.append(nn.Flatten())
    for fan_in in (1024, 2048):
        layers += [_dense(fan_in, 2048), nn.BatchNorm1d(2048, track_running_stats=False)]
        layers += [nn.ReLU(), nn.Dropout(0.5)]
    return nn.Sequential(*layers, _dense(2048, _CLASSES))


def _lenet() -> nn.Module:
    layers: list[nn.Module] = []
    for fan_in, width in ((3, 20), (20, 50)):
        layers += [_conv(fan_in, width, 5, padding=2), nn.ReLU()]
        layers += [nn.LocalResponseNorm(4, 0.001 / 9), nn.MaxPool2d(3, 2, 1)]
    layers += [nn.Flatten(), _dense(3200, 800), nn.ReLU(), _dense(800, 500), nn.ReLU()]
    network = nn.Sequential(*layers, _dense(500, _CLASSES))
    for weight in network.parameters():
        nn.init.kaiming_uniform_(weight, nonlinearity="relu")
    return network


class _Residual(nn.Module):
    def __init__(self, fan_in: int, width: int) -> None:
        super().__init__()
        stride = width // fan_in
        first = [_conv(fan_in, width, 3, stride, 1), _norm(width), nn.ReLU()]
        self.branch = nn.Sequential(*first, _conv(width, width, 3, 1, 1), _norm(width))
        self.skip: nn.Module = nn.Identity()
        if stride > 1:
            self.skip = nn.Sequential(_conv(fan_in, width, 1, stride), _norm(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.relu(self.branch(x).add_(self.skip(x)))


def _resnet18() -> nn.Module:
    widths = (20, 20, 20, 40, 40, 80, 80, 160, 160)
    stem = [_conv(3, 20, 3, 1, 1), _norm(20), nn.ReLU()]
    blocks = [_Residual(*pair) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*stem, *blocks, nn.AvgPool2d(2), nn.Flatten(), _dense(640, _CLASSES))


@dataclasses.dataclass(frozen=True)
class Protocol:
    """A network with the paper's settings.

    Attributes:
        examples: How many examples the memory update reads, for each projected layer in forward
            order. A residual block's shortcut comes after its two convolutions.
    """

    network: Callable[[], nn.Module]
    input_shape: tuple[int, ...]
    batch_size: int
    threshold: float
    examples: tuple[int, ...]


PROTOCOLS = {
    "mlp": Protocol(_mlp, (784,), 10, 0.95, (300, 300, 300)),
    "alexnet": Protocol(_alexnet, (3, 32, 32), 64, 0.97, (24, 100, 100, 125, 125)),
    "lenet": Protocol(_lenet, (3, 32, 32), 64, 0.98, (24, 100, 125, 125)),
    "resnet18": Protocol(_resnet18, (3, 32, 32), 64, 0.965, (10,) * 9 + (50,) * 4 + (100,) * 7),
}


class Baseline:
    """One network part-way through a sequence of tasks.

    Args:
        network_name: A key of `PROTOCOLS`.
        ranks: The size of each projected layer's basis. The bases are random and orthonormal.
        seed: Fixes the weights, the data and the bases.

    Attributes:
        layers: The projected layers, in forward order.
        bases: One `[d, k]` array per projected layer.
    """

    def __init__(self, network_name: str, ranks: Sequence[int], seed: int = 0) -> None:
        if network_name not in PROTOCOLS:
            raise ValueError(f"Unknown network {network_name!r}. Choose from {list(PROTOCOLS)}.")
        torch.manual_seed(seed)
        self.protocol = protocol = PROTOCOLS[network_name]
        self.model = protocol.network()
        linear = [m for m in self.model.modules() if isinstance(m, nn.Conv2d | nn.Linear)]
        self.layers = linear[: len(protocol.examples)]
        sizes = [layer.weight[0].numel() for layer in self.layers]
        if len(ranks) != len(sizes) or any(not 0 <= k <= sizes[i] for i, k in enumerate(ranks)):
            raise ValueError(
                f"{network_name} needs one rank per projected layer, at most {sizes}. "
                f"Received: {ranks=}."
            )
        rng = np.random.default_rng(seed)
        shapes = zip(sizes, ranks, strict=True)
        self.bases = [np.linalg.qr(rng.standard_normal(shape))[0] for shape in shapes]
        self._projectors = [torch.tensor(m @ m.T, dtype=torch.float32) for m in self.bases]
        self._norm_weights = [weight for weight in self.model.parameters() if weight.ndim == 1]
        self._optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        count = max(_BATCHES * protocol.batch_size, *protocol.examples)
        self.inputs = torch.randn(count, *protocol.input_shape)
        self.labels = torch.randint(_CLASSES, (count,))
        order = torch.randperm(_BATCHES * protocol.batch_size)
        self._batches = itertools.cycle(order.split(protocol.batch_size))

    def plain_step(self) -> None:
        """Takes one SGD step on the next batch."""
        self._backward()
        self._optimizer.step()

    def protected_step(self) -> None:
        """Takes one step with each gradient G replaced by G - G M Mᵀ, and batch norm frozen."""
        self._backward()
        for layer, projector in zip(self.layers, self._projectors, strict=True):
            gradient = layer.weight.grad
            assert gradient is not None
            layer.weight.grad = gradient - (gradient.flatten(1) @ projector).view_as(gradient)
        for weight in self._norm_weights:
            weight.grad = None
        self._optimizer.step()

    def update_memory(self) -> list[np.ndarray]:
        """Returns the grown bases. It does not keep them, so each call costs the same."""
        pairs = zip(self.bases, self.representations(), strict=True)
        return [_grow(basis, columns, self.protocol.threshold) for basis, columns in pairs]

    def representations(self) -> list[np.ndarray]:
        """Returns each projected layer's inputs or input patches as a `[d, n]` matrix."""
        seen: dict[nn.Module, torch.Tensor] = {}
        hooks = [
            layer.register_forward_pre_hook(lambda module, args: seen.update({module: args[0]}))
            for layer in self.layers
        ]
        with torch.no_grad():
            self.model.eval()(self.inputs[: max(self.protocol.examples)])
        self.model.train()
        for hook in hooks:
            hook.remove()
        pairs = zip(self.layers, self.protocol.examples, strict=True)
        return [_columns(layer, seen[layer][:count]) for layer, count in pairs]

    def _backward(self) -> None:
        batch = next(self._batches)
        self._optimizer.zero_grad()
        functional.cross_entropy(self.model(self.inputs[batch]), self.labels[batch]).backward()


def _columns(layer: nn.Module, x: torch.Tensor) -> np.ndarray:
    if not isinstance(layer, nn.Conv2d):
        return x.numpy().T
    assert not isinstance(layer.padding, str)
    patches = functional.unfold(x, layer.kernel_size, padding=layer.padding, stride=layer.stride)
    return patches.transpose(0, 1).flatten(1).double().numpy()


def _grow(basis: np.ndarray, columns: np.ndarray, threshold: float) -> np.ndarray:
    """Appends the fewest directions with which `basis` holds `threshold` of the columns' energy."""
    energy = np.square(columns).sum()
    vectors, values, _ = np.linalg.svd(columns - basis @ (basis.T @ columns), full_matrices=False)
    left_out = np.cumsum(values[::-1] ** 2)[::-1]
    return np.hstack([basis, vectors[:, : np.count_nonzero(left_out > (1 - threshold) * energy)]])
