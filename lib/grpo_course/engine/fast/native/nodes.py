"""`Rowwise` and `Pass`, by rowwise.c and attention.c."""

from ctypes import Structure, c_double, c_long, c_void_p
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grpo_course.engine.fast.attention import Rows, rotary
from grpo_course.engine.fast.native.build import Kernels, address
from grpo_course.engine.fast.native.linear import NativeProjection
from grpo_course.engine.fast.rowwise import Rowwise
from grpo_course.engine.fast.tree import Tree


class NativeRowwise(Rowwise):
    def __init__(self, kernels: Kernels) -> None:
        self.run = kernels.run

    def project(
        self,
        projection: Any,
        x: Tensor,
        norm: Any = None,
        gated: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:
        if isinstance(projection, NativeProjection):
            return projection.product(x, norm, gated, residual)
        return super().project(projection, x, norm, gated, residual)

    def normed(self, x: Tensor, norm: Any) -> Tensor:
        y = torch.empty_like(x)
        self.run("normed", x, norm.weight, float(norm.variance_epsilon), *x.shape, y)
        return y

    def norm_backward(self, x: Tensor, norm: Any, dy: Tensor, d_residual: Tensor) -> Tensor:
        self.run("norm_backward", x, norm.weight, float(norm.variance_epsilon), *x.shape, dy, d_residual)
        return dy

    def gated(self, gate_and_up: Tensor) -> Tensor:
        rows, both = gate_and_up.shape
        y = gate_and_up.new_empty(rows, both // 2)
        self.run("gated", gate_and_up, *y.shape, y)
        return y

    def gated_backward(self, gate_and_up: Tensor, dy: Tensor) -> Tensor:
        d_both = torch.empty_like(gate_and_up)
        self.run("gated_backward", gate_and_up, *dy.shape, dy, d_both)
        return d_both


class _Pass(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("cos", "sin", "firsts", "keys", "seen_by")),
        *((name, c_long) for name in ("start", "nodes", "heads", "key_heads", "size", "most_keys")),
        ("scale", c_double),
    )


class NativePass:
    def __init__(
        self, kernels: Kernels, tree: Tree, start: int, stop: int, decoder: Any, cache: Rows | None
    ) -> None:
        self.run = kernels.run
        self.start, self.stop = start, stop
        self.cache = cache
        cos, sin = rotary(tree, start, stop, decoder)
        nodes = stop - start
        room = sum(tree.depths[start:stop]) + nodes  # enough even if no two nodes share a key
        lists = (torch.empty(size, dtype=torch.int32) for size in (nodes + 1, room, room))
        self.held = [cos.contiguous(), sin.contiguous(), *lists]
        heads, key_heads = decoder.config.num_attention_heads, decoder.config.num_key_value_heads
        self.plan = _Pass(*map(address, self.held), start, nodes, heads, key_heads, cos.shape[-1])
        self.run("find_keys", self.plan, torch.from_numpy(np.array(tree.parents[:stop], dtype=np.int32)))

    def attend(self, name: Any, qkv: Tensor, scale: float) -> Tensor:
        plan = self.plan
        plan.scale = scale
        cache = (self.cache or Rows()).reserve(
            name, self.start, self.stop, qkv, (2 * plan.key_heads, plan.size)
        )
        y = qkv.new_empty(len(qkv), plan.heads * plan.size)
        self.run("attend", plan, qkv, cache, y)
        return y

    def attend_backward(self, qkv: Tensor, scale: float, d_output: Tensor) -> Tensor:
        assert self.start == 0, "A gradient pass covers a whole tree."
        self.plan.scale = scale
        d_qkv = torch.empty_like(qkv)
        self.run("attend_backward", self.plan, qkv, d_output, d_qkv)
        return d_qkv
