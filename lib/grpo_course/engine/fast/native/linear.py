"""Describe linear layers to products.c. A structure holds addresses, so its tensors are held beside it."""

from collections.abc import Sequence
from ctypes import POINTER, Structure, c_double, c_long, c_void_p
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from grpo_course.engine.fast.linear import Adapter, Frozen, Gradients, active_adapters
from grpo_course.engine.fast.native.build import Kernels, address


class _Term(Structure):
    _fields_ = (
        ("at", c_void_p),
        *((name, c_long) for name in ("down", "across", "output", "outputs", "input", "inputs")),
        ("scale", c_double),
    )


class _Product(Structure):
    _fields_ = (
        *((name, POINTER(_Term)) for name in ("frozen", "down", "up")),
        ("bias", c_void_p),
        *((name, c_long) for name in ("layers", "adapters", "inputs", "ranks", "outputs", "narrow")),
    )


class _Block(NamedTuple):
    weight: Tensor
    output: int  # the first that it adds to
    input: int  # the first that it reads
    scale: float = 1.0

    def transposed(self) -> "_Block":
        return _Block(self.weight.T, self.input, self.output)

    def term(self) -> _Term:
        """The kernel counts strides in 32 bits, which hold two numbers in bf16."""
        outputs, inputs = self.weight.shape
        strides = self.weight.view(torch.float32).stride()
        return _Term(self.weight.data_ptr(), *strides, self.output, outputs, self.input, inputs, self.scale)


class Product:
    """x W' + x A' B' for layers side by side or, `backward`, the same product transposed."""

    def __init__(self, frozen: "NativeFrozen", adapters: Sequence[Adapter], backward: bool) -> None:
        self.arguments = frozen, adapters, backward
        self.kernels = frozen.kernels
        starts = [0, *accumulate(frozen.widths)]
        weights = [
            _Block(layer.weight.detach(), start, 0)
            for layer, start in zip(frozen.layers, starts[:-1], strict=True)
        ]
        down = [_Block(one.a.detach(), one.ranks.start, 0) for one in adapters]
        up = [_Block(one.b.detach(), one.outputs.start, one.ranks.start) for one in adapters]
        for block in (*weights, *down, *up):
            address(block.weight)
        self.inputs, self.outputs = frozen.inputs, starts[-1]
        if backward:
            self.inputs, self.outputs = self.outputs, self.inputs
            weights, down, up = ([block.transposed() for block in blocks] for blocks in (weights, up, down))
        down = [block._replace(scale=one.scale) for block, one in zip(down, adapters, strict=True)]
        up = [block._replace(input=self.inputs + block.input) for block in up]
        # bf16 goes in pairs.
        narrow = frozen.narrow and not any(
            n % 2 for n in [frozen.inputs, *(frozen.widths if backward else [])]
        )
        if narrow and not backward:
            weights = [block._replace(weight=w) for block, w in zip(weights, frozen.halved, strict=True)]
        self.blocks = weights, down, up
        self.ranks = sum(len(one.a) for one in adapters)
        terms = ((_Term * len(blocks))(*map(_Block.term, blocks)) for blocks in self.blocks)
        bias = None if backward or frozen.bias is None else address(frozen.bias)
        sizes = len(weights), len(adapters), self.inputs, self.ranks, self.outputs
        self.plan = _Product(*terms, bias, *sizes, narrow)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy takes the addresses of its own weights."""
        return Product, self.arguments

    def __call__(
        self,
        x: Tensor,
        norm: Any = None,
        gated: bool = False,
        residual: Tensor | None = None,
        inner: Tensor | None = None,
    ) -> Tensor:
        """As `Rowwise.project`. If `inner` is given, the adapters' scaled inner values are written to it."""
        y = x.new_empty((self._rows(x, gated), self.outputs))
        weight, epsilon = (None, 0.0) if norm is None else (norm.weight, float(norm.variance_epsilon))
        operands = x.contiguous(), weight, epsilon, int(gated), residual, y, inner
        self.kernels.run("project", self.plan, x.shape[0], *operands)
        return y

    def inner(self, x: Tensor) -> Tensor:
        inner = x.new_empty((self._rows(x, False), self.ranks))
        self.kernels.run("project", self.plan, len(x), x, None, 0.0, 0, None, None, inner)
        return inner

    def _rows(self, x: Tensor, gated: bool) -> int:
        rows, width = x.shape
        if width != self.inputs << gated:
            raise ValueError(f"These layers take {self.inputs << gated} inputs, not {width}.")
        return rows


class NativeFrozen(Frozen):
    """What goes in and what comes out are fp32. In bf16 the two factors are rounded, and nothing else."""

    def __init__(self, layers: Sequence[nn.Linear], precision: str, kernels: Kernels) -> None:
        super().__init__(layers, precision)
        self.kernels = kernels
        self.dtype = torch.float32
        self.inputs = layers[0].in_features

    @cached_property
    def halved(self) -> list[Tensor]:
        """The only copy that is ever made. A pass over few rows spends its time fetching the weights."""
        return [layer.weight.detach().bfloat16() for layer in self.layers]

    def forward(self, x: Tensor) -> Tensor:
        return Product(self, [], backward=False)(x)

    def backward(self, dy: Tensor) -> Tensor:
        return Product(self, [], backward=True)(dy)


class NativeProjection:
    """`Projection`, with the adapters in the same sweep as the frozen weights."""

    def __init__(self, layers: Sequence[Any], frozen: NativeFrozen) -> None:
        self.layers = layers
        self.frozen = frozen
        self.described = list[float]()

    def refresh(self) -> None:
        """The kernel reads fp32 weights in place, so there is work here only if one has moved."""
        self.adapters = active_adapters(self.layers)
        places: list[float] = [layer.weight.data_ptr() for layer in self.frozen.layers]
        for one in self.adapters:
            places += one.a.data_ptr(), one.b.data_ptr(), one.scale
        if places != self.described:
            self.described = places
            self.product, self.transposed = (
                Product(self.frozen, self.adapters, back) for back in (False, True)
            )

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x)

    def backward(self, x: Tensor, dy: Tensor, found: Gradients) -> Tensor:
        if not self.adapters:
            return self.transposed(dy)
        d_inner = dy.new_empty(len(dy), self.product.ranks)
        dx = self.transposed(dy, inner=d_inner)
        inner = self.product.inner(x)
        da = self._correlate(d_inner, x)
        for one in self.adapters:
            found[one.a] = da[one.ranks]
            found[one.b] = self._correlate(inner[:, one.ranks], dy[:, one.outputs]).T
        return dx

    def _correlate(self, inner: Tensor, x: Tensor) -> Tensor:
        """`inner.T @ x`. Either may be some columns of a wider matrix."""
        y = x.new_empty(inner.shape[1], x.shape[1])
        self.frozen.kernels.run(
            "correlate", inner[0], inner.stride(0), x[0], x.stride(0), len(x), *y.shape, y
        )
        return y
