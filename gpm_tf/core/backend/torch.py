"""PyTorch, where a variable's tensor is changed in place."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import torch

from gpm_tf.core.backend import base, internals
from gpm_tf.core.backend.base import Context, F, Tensor

# A gradient counts as Xᵀ Δ if the two agree to this share along a random direction.
ROUNDING = 1e-5
# What sets the precision of float32 products, and of all operations, the widest first. Older
# settings, such as `allow_tf32`, change these too.
_BACKENDS: Any = torch.backends
_PRODUCTS = _BACKENDS.cuda.matmul, _BACKENDS.mkldnn.matmul
_CUDNN = _BACKENDS.cudnn, _BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn
_PRECISIONS = _BACKENDS, *_CUDNN, _BACKENDS.mkldnn.conv, *_PRODUCTS


def _rounds(setting: Any) -> bool:
    return setting.fp32_precision not in ("ieee", "none")


def _set_precision(setting: Any, precision: str) -> None:
    """A setting that only follows a wider one must go on doing so."""
    if setting.fp32_precision != precision:
        setting.fp32_precision = precision


class Workers(base.Workers):
    """The processes of the default group. NCCL needs the tensors on their `device`."""

    def __init__(self, device: torch.device) -> None:
        self.rank = torch.distributed.get_rank()
        self.count = torch.distributed.get_world_size()
        self._device = device

    def sum(self, array: Any) -> np.ndarray:
        total = torch.tensor(np.asarray(array, np.float64), device=self._device)
        torch.distributed.all_reduce(total)
        return total.cpu().numpy()

    def from_chief(self, array: np.ndarray) -> np.ndarray:
        arrays = [array]
        torch.distributed.broadcast_object_list(arrays, 0, device=self._device)
        return arrays[0]


class _Factors:
    """Keeps a dense layer's inputs X and errors Δ from the last backward pass."""

    def __init__(self, layer: keras.Layer, kernel: keras.Variable) -> None:
        seen: list[tuple[Tensor, Tensor]] = []

        def note(inputs: Tensor, errors: tuple[Tensor]) -> None:
            seen[:] = [(inputs, *errors)]

        def watch(module: Any, arguments: Any, outputs: Any) -> None:
            if not arguments or getattr(arguments[0], "ndim", None) != 2:
                return
            # A recording would take a plain read of the kernel for a tie.
            node = _find_product(outputs, internals.held_value(kernel))
            if node:
                node.register_prehook(functools.partial(note, arguments[0].detach()))

        self._seen = seen
        generator = torch.Generator().manual_seed(0)
        self._direction = torch.randn(kernel.shape[1], generator=generator).to(kernel.value)
        weakref.finalize(self, layer.register_forward_hook(torch.compiler.disable(watch)).remove)

    def __call__(self, gradient: Tensor) -> tuple[Tensor, Tensor] | None:
        if not self._seen:
            return None
        inputs, errors = self._seen.pop()
        if errors is None or not inputs.dtype == errors.dtype == gradient.dtype:
            return None
        along = gradient @ self._direction
        missed = along - inputs.mT @ (errors @ self._direction)
        if missed.norm() <= ROUNDING * along.norm():
            return inputs, errors
        return None


def _find_product(outputs: Any, kernel: Tensor) -> Any:
    """Returns the node, shortly before `outputs`, that multiplies by `kernel`."""
    nodes = [getattr(outputs, "grad_fn", None)]
    for _ in range(6):
        edges = [(node, edge[0]) for node in filter(None, nodes) for edge in node.next_functions]
        for node, source in edges:
            if getattr(source, "variable", None) is kernel:
                return node if node.name() in ("MmBackward0", "AddmmBackward0") else None
        nodes = [source for _, source in edges]
    return None


class Growing(base.Growing):
    """The array moves to the device that reads it, and stays there for the next call."""

    def read(self, if_empty: str | None = None) -> Tensor:
        if torch.compiler.is_compiling():
            return super().read()
        with torch.inference_mode(False):  # A copy made in that mode could not be trained through.
            value = super().read()
        if not value.is_meta:
            self._value = value
        return value


class _OnHost:
    """See `Backend.schedule`."""

    def __init__(self, value: np.ndarray) -> None:
        self.assign(value)

    def assign(self, value: Any) -> None:
        self.value = np.array(value, np.float32)


class Torch(base.Backend):
    Growing = Growing

    def schedule(self, value: np.ndarray, beside: keras.Variable) -> Any:
        return _OnHost(value)

    def read(self, variable: Any) -> Tensor:
        if isinstance(variable, _OnHost):
            return variable.value
        return super().read(variable)

    def snapshot(self, variable: Any) -> Tensor:
        return self.read(variable).detach().clone()

    def concrete(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.detach()
        return value

    def matmul(
        self, a: Tensor, b: Tensor, ta: bool = False, tb: bool = False, exact: bool = True
    ) -> Tensor:
        if ta:
            a = a.mT
        if tb:
            b = b.mT
        with contextlib.ExitStack() as stack:
            if exact and self.rounds():
                stack.enter_context(self.exact())
            if torch.is_autocast_enabled(b.device.type):
                stack.enter_context(torch.autocast(b.device.type, enabled=False))
            return a.to(b.dtype) @ b

    def rounds(self) -> bool:
        return any(map(_rounds, _PRODUCTS))

    @contextlib.contextmanager
    def exact(self) -> Iterator[None]:
        """PyTorch has older and newer settings, and reading one raises while they disagree."""
        with contextlib.ExitStack() as stack:
            for setting in reversed(_PRECISIONS):
                stack.callback(_set_precision, setting, setting.fp32_precision)
            with contextlib.suppress(RuntimeError):
                stack.callback(setattr, _BACKENDS.cudnn, "allow_tf32", _BACKENDS.cudnn.allow_tf32)
                _BACKENDS.cudnn.allow_tf32 = False
            with contextlib.suppress(RuntimeError):
                if (precision := torch.get_float32_matmul_precision()) != "highest":
                    stack.callback(torch.set_float32_matmul_precision, precision)
                    torch.set_float32_matmul_precision("highest")
            for setting in filter(_rounds, _PRECISIONS):  # Some follow a wider one already.
                setting.fp32_precision = "ieee"
            yield

    def factors(self, layer: keras.Layer, kernel: keras.Variable) -> base.Factors:
        """Recognising a gradient reads a number, for which an accelerator would have to wait."""
        if kernel.value.is_cpu:
            return _Factors(layer, kernel)
        return super().factors(layer, kernel)

    def differentiate(
        self, function: Callable[[list[Tensor]], list[Tensor]], weights: Sequence[keras.Variable]
    ) -> base.Pullback:
        values = [self.read(weight).detach().requires_grad_() for weight in weights]
        with torch.set_grad_enabled(bool(values)):
            results = function(values)

        def pullback(errors: list[Tensor]) -> list[Tensor]:
            pairs = [pair for pair in zip(results, errors, strict=True) if pair[0].requires_grad]
            if not pairs:
                return [None] * len(values)
            ends, errors = map(list, zip(*pairs, strict=True))
            return list(torch.autograd.grad(ends, values, errors, True, allow_unused=True))

        return pullback

    def compiled(self, function: F) -> F:
        return torch.no_grad()(function)

    def untraced(self, function: F) -> F:
        return torch.compiler.disable(function)

    def scatter(self, variable: Any, places: Tensor, rows: Tensor) -> None:
        variable.value.data[places.long()] = rows

    def in_step(self) -> Context:
        return torch.no_grad()

    @contextlib.contextmanager
    def differentiable(self, model: keras.Layer) -> Iterator[None]:
        """cuDNN refuses the backward pass of an RNN of PyTorch's own that ran in eval mode."""
        layers = internals.all_layers(model)
        wrappers = (layer for layer in layers if isinstance(layer, keras.layers.TorchModuleWrapper))
        modules = (module for wrapper in wrappers for module in wrapper.modules())
        with contextlib.ExitStack() as stack:
            if any(isinstance(module, torch.nn.RNNBase) for module in modules):
                stack.callback(setattr, _BACKENDS.cudnn, "enabled", _BACKENDS.cudnn.enabled)
                _BACKENDS.cudnn.enabled = False
            yield

    @contextlib.contextmanager
    def same_draws(self) -> Iterator[Callable[[], None]]:
        generators = [torch.default_generator, *torch.cuda.default_generators]
        states = [generator.get_state() for generator in generators]

        def rewind() -> None:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)

        yield rewind

    def over_processes(self, tensor: Tensor, model: keras.Model) -> Tensor:
        if getattr(model, "ddp_model", None) is not None:
            tensor = tensor.clone()
            torch.distributed.all_reduce(tensor, group=model.ddp_model.process_group)
        return tensor

    def workers(self, weight: keras.Variable) -> base.Workers:
        started = torch.distributed.is_available() and torch.distributed.is_initialized()
        if started and torch.distributed.get_world_size() > 1:
            return Workers(weight.value.device)
        return base.Workers()


BACKEND = Torch()
