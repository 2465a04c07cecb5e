"""Everything that a layer is computed with: torch's operations, or the same ones compiled."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from grpo_course.engine.fast.attention import Pass, Rows
from grpo_course.engine.fast.linear import Frozen, OwnProjection, Projection
from grpo_course.engine.fast.native.build import Kernels
from grpo_course.engine.fast.native.linear import NativeFrozen, NativeProjection
from grpo_course.engine.fast.native.nodes import NativePass, NativeRowwise
from grpo_course.engine.fast.rowwise import Rowwise
from grpo_course.engine.fast.tree import Tree

Nodes = Pass | NativePass


class Operations:
    def __init__(self, model: Any, precision: str, kernels: Kernels | None) -> None:
        self.model = model
        self.decoder = model.get_decoder()
        self.precision = precision
        self.kernels = kernels
        self.rowwise = NativeRowwise(kernels) if kernels else Rowwise()
        self.shared: dict[Any, Frozen] = {}  # by all stacks, as each may hold a copy of its weights

    def frozen(self, layers: Sequence[nn.Linear]) -> Frozen:
        if layers[0] not in self.shared:
            kernels = self.kernels
            made = (
                NativeFrozen(layers, self.precision, kernels) if kernels else Frozen(layers, self.precision)
            )
            self.shared[layers[0]] = made
        return self.shared[layers[0]]

    def projection(self, layers: Sequence[Any]) -> Projection | NativeProjection | OwnProjection:
        if not all(map(Projection.suits, layers)):
            return OwnProjection(layers, self.model.dtype)
        frozen = self.frozen([getattr(layer, "base_layer", layer) for layer in layers])
        return (
            NativeProjection(layers, frozen)
            if isinstance(frozen, NativeFrozen)
            else Projection(layers, frozen)
        )

    def over(self, tree: Tree, start: int, stop: int, cache: Rows | None) -> Nodes:
        if self.kernels:
            return NativePass(self.kernels, tree, start, stop, self.decoder, cache)
        return Pass.over(tree, start, stop, self.decoder, cache)
