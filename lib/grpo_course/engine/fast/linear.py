"""A layer's matrix products, forward and backward. The model's own weights are never changed."""

import functools
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn

from grpo_course.engine.fast.kernels import Product, kernel

WORTH_IT = 1.5  # how much faster bf16 must be, to make up for converting to it and back
FEW_ROWS = 64  # up to here, a CPU multiplies faster with the weights on the left
LANES = 8  # numbers in an AVX2 register
Gradients = dict[Tensor, Tensor]  # by weight


@functools.cache
def fastest_precision(device: str) -> str:
    """Time a product in each. On one CPU bf16 is twice as fast as fp32, and on another 90 times slower."""

    def seconds(dtype: torch.dtype, enough: float) -> float:
        size = 384 if device == "cpu" else 2048
        x = torch.ones(size, size, dtype=dtype, device=device)
        best = float("inf")
        for attempt in range(12):
            started = time.perf_counter()
            torch.nn.functional.linear(x, x)[0, 0].item()
            best = min(best, time.perf_counter() - started)
            if attempt and best > enough:
                break
        return best

    fp32 = seconds(torch.float32, float("inf"))
    return "bf16" if WORTH_IT * seconds(torch.bfloat16, 10 * fp32) < fp32 else "fp32"


class Frozen:
    """Plain linear layers that read the same input, as one product with their outputs side by side.

    What goes in and what comes out are in `dtype`.
    """

    def __init__(self, layers: Sequence[nn.Linear], precision: str) -> None:
        self.layers = layers
        self.narrow = precision == "bf16"
        self.dtype = torch.bfloat16 if self.narrow else torch.float32
        self.widths = [layer.out_features for layer in layers]
        self.may_copy = False  # in fp32, whether speed is worth a copy of the weights
        self.bias = None
        if any(layer.bias is not None for layer in layers):
            zeros = layers[0].weight.new_zeros
            self.bias = torch.cat([zeros(m.out_features) if m.bias is None else m.bias for m in layers])

    def _joined(self) -> Tensor:
        weights = [layer.weight.detach().to(self.dtype) for layer in self.layers]
        return weights[0] if len(weights) == 1 else torch.cat(weights)

    @cached_property
    def _plain(self) -> Tensor:
        return self._joined()

    @cached_property
    def _forward(self) -> Product | None:
        return kernel(self._joined())

    @cached_property
    def _backward(self) -> Product | None:
        return kernel(self._joined().T)

    def forward(self, x: Tensor) -> Tensor:
        """`x @ W.T + bias`."""
        if (self.may_copy or self.narrow) and self._forward:
            y = self._forward(x)
        elif self.narrow:
            y = x @ self._plain.T
        else:
            y = x.new_empty(len(x), sum(self.widths))
            columns = _as_columns(x) if x.is_cpu and len(x) <= FEW_ROWS else None
            for layer, part in zip(self.layers, y.split(self.widths, 1), strict=True):
                if columns is not None:
                    part.copy_((layer.weight @ columns).T[: len(x)])
                else:
                    torch.mm(x, layer.weight.T, out=part)
        return y if self.bias is None else y.add_(self.bias)

    def backward(self, dy: Tensor) -> Tensor:
        if self.narrow:  # a backward pass has many rows, so in fp32 a copy would gain nothing
            return self._backward(dy) if self._backward else dy @ self._plain
        first, *others = dy.split(self.widths, 1)
        dx = first @ self.layers[0].weight
        for layer, part in zip(self.layers[1:], others, strict=True):
            dx.addmm_(part, layer.weight)
        return dx


def _as_columns(x: Tensor) -> Tensor:
    """`x.T`, padded to whole registers: a product with 15 columns takes twice as long as one with 16."""
    return (x if len(x) < LANES else torch.nn.functional.pad(x, (0, 0, 0, -len(x) % LANES))).T


class FrozenProduct(torch.autograd.Function):
    """`Frozen.forward`, for autograd."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, frozen: Frozen) -> Tensor:
        ctx.frozen = frozen
        return frozen.forward(x.to(frozen.dtype)).float()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return ctx.frozen.backward(grads[0].to(ctx.frozen.dtype)).float(), None


class Adapter(NamedTuple):
    """One layer's LoRA matrices, and its places among the layers that read the same input."""

    a: Tensor
    b: Tensor
    scale: float
    ranks: slice
    outputs: slice


def active_adapters(layers: Sequence[Any]) -> list[Adapter]:
    adapters = []
    ranks = outputs = slice(0, 0)
    for layer in layers:
        outputs = slice(outputs.stop, outputs.stop + layer.out_features)
        if type(layer) is LoraLinear and not (layer.disable_adapters or layer.merged):
            for name in set(layer.active_adapters) & set(layer.lora_A):
                a = layer.lora_A[name].weight
                ranks = slice(ranks.stop, ranks.stop + len(a))
                adapters.append(Adapter(a, layer.lora_B[name].weight, layer.scaling[name], ranks, outputs))
    return adapters


class Projection:
    """Linear layers that read the same input, with whichever LoRA adapter is active: x W' + x A' B'.

    Results are in the frozen product's precision. The adapter's own weights and gradients stay fp32.
    """

    def __init__(self, layers: Sequence[Any], frozen: Frozen) -> None:
        self.layers = layers
        self.frozen = frozen

    @staticmethod
    def suits(layer: Any) -> bool:
        """Plain LoRA on fp32 weights, or no adapter."""
        if type(layer) is LoraLinear:
            dropout = any(not isinstance(module, nn.Identity) for module in layer.lora_dropout.values())
            if dropout or layer.lora_variant or any(layer.lora_bias.values()):
                return False
            if len(layer.active_adapters) > 1:
                return False
            layer = layer.base_layer
        return type(layer) is nn.Linear and layer.weight.dtype == torch.float32

    @torch.no_grad()
    def refresh(self) -> None:
        """Join the adapters' matrices: the As stacked, and the scaled Bs along a diagonal."""
        self.adapters = active_adapters(self.layers)
        if self.adapters:
            self.a = torch.cat([a for a, *_ in self.adapters]).to(self.frozen.dtype)
            self.b = self.a.new_zeros(len(self.a), sum(self.frozen.widths))  # transposed
            for _, b, scale, own_ranks, own_outputs in self.adapters:
                self.b[own_ranks, own_outputs] = scale * b.T

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.frozen.dtype)
        y = self.frozen.forward(x)
        return y.addmm_(x @ self.a.T, self.b) if self.adapters else y

    def backward(self, x: Tensor, dy: Tensor, found: Gradients) -> Tensor:
        """Put the adapters' gradients in `found`, and return that of `x`."""
        dy = dy.to(self.frozen.dtype)
        dx = self.frozen.backward(dy)
        if not self.adapters:
            return dx
        x = x.to(self.frozen.dtype)
        inner = x @ self.a.T
        d_inner = dy @ self.b.T  # (rows, ranks)
        da = (d_inner.T @ x).float()
        db = (inner.T @ dy).float()
        for a, b, scale, ranks, outputs in self.adapters:
            found[a] = da[ranks]
            found[b] = scale * db[ranks, outputs].T
        return dx.addmm_(d_inner, self.a)


class OwnProjection:
    """The same for any other layer, such as a 4-bit one, by its own forward and by autograd."""

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype) -> None:
        self.layers = layers
        self.dtype = dtype

    def refresh(self) -> None:
        """It keeps no copy of anything."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([layer(x.to(self.dtype)[None])[0] for layer in self.layers], 1).float()

    def backward(self, x: Tensor, dy: Tensor, found: Gradients) -> Tensor:
        x = x.detach().float().requires_grad_()
        weights = [w for m in self.layers for w in m.parameters() if w.requires_grad]
        with torch.enable_grad():
            dx, *grads = torch.autograd.grad(self.forward(x), [x, *weights], dy.float(), allow_unused=True)
        found.update(zip(weights, grads, strict=True))
        return dx
