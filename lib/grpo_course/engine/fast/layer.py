"""The two sublayers of a Llama decoder layer, written out, with their backward passes.

Sampling has already done the forward pass, so the backward pass reads the activations that it kept, and
repeats no matrix product. The tests hold both against the model's own layers.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from grpo_course.engine.fast.linear import Gradients
from grpo_course.engine.fast.operations import Nodes, Operations

Activations = tuple[Tensor, ...]  # what the backward pass needs of a sublayer, each with a row per node


class Mlp:
    """The second half of a layer. It reads each node alone."""

    def __init__(self, layer: Any, operations: Operations) -> None:
        self.rowwise = operations.rowwise
        self.norm = layer.post_attention_layernorm
        self.gate_and_up = operations.projection([layer.mlp.gate_proj, layer.mlp.up_proj])
        self.down = operations.projection([layer.mlp.down_proj])
        self.projections = [self.gate_and_up, self.down]

    def forward(self, x: Tensor, nodes: Nodes | None = None) -> tuple[Tensor, Activations]:
        gate_and_up = self.rowwise.project(self.gate_and_up, x, self.norm)
        return self.rowwise.project(self.down, gate_and_up, gated=True, residual=x), (x, gate_and_up)

    def backward(self, dy: Tensor, kept: Activations, found: Gradients, nodes: Nodes | None = None) -> Tensor:
        x, gate_and_up = kept
        d_gated = self.down.backward(self.rowwise.gated(gate_and_up), dy, found)
        d_both = self.rowwise.gated_backward(gate_and_up, d_gated)
        d_normed = self.gate_and_up.backward(self.rowwise.normed(x, self.norm), d_both, found)
        return self.rowwise.norm_backward(x, self.norm, d_normed.float(), dy)


class Attention:
    """The first half of a layer."""

    def __init__(self, layer: Any, operations: Operations) -> None:
        attention = layer.self_attn
        self.rowwise = operations.rowwise
        self.norm = layer.input_layernorm
        self.qkv = operations.projection([attention.q_proj, attention.k_proj, attention.v_proj])
        self.out = operations.projection([attention.o_proj])
        self.projections = [self.qkv, self.out]
        self.head_norms = [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []
        self.heads = [attention.config.num_attention_heads, *2 * [attention.config.num_key_value_heads]]
        self.scale = attention.scaling

    def forward(self, x: Tensor, nodes: Nodes) -> tuple[Tensor, Activations]:
        """`x` is (nodes, width), in fp32 whatever the weights are."""
        qkv = self.rowwise.project(self.qkv, x, self.norm)
        attended = nodes.attend(self, self._normed_heads(qkv.float()), self.scale).to(qkv.dtype)
        return self.rowwise.project(self.out, attended, residual=x), (x, qkv, attended)

    def backward(self, dy: Tensor, kept: Activations, found: Gradients, nodes: Nodes) -> Tensor:
        """Put the adapters' gradients in `found`, and return that of the input."""
        x, qkv, attended = kept
        d_attended = self.out.backward(attended, dy, found).float()
        with torch.enable_grad():
            qkv = qkv.detach().float().requires_grad_()
            heads = self._normed_heads(qkv)
        d_qkv = nodes.attend_backward(heads.detach(), self.scale, d_attended)
        if self.head_norms:
            (d_qkv,) = torch.autograd.grad(heads, qkv, d_qkv)
        d_normed = self.qkv.backward(self.rowwise.normed(x, self.norm), d_qkv, found)
        return self.rowwise.norm_backward(x, self.norm, d_normed.float(), dy)

    def _normed_heads(self, qkv: Tensor) -> Tensor:
        """Qwen3 normalises each query and each key."""
        if not self.head_norms:
            return qkv
        *parts, values = qkv.view(len(qkv), sum(self.heads), -1).split(self.heads, 1)
        normed = [norm(part) for part, norm in zip(parts, self.head_norms, strict=True)]
        return torch.cat([*normed, values], 1).flatten(1)


Sublayer = Attention | Mlp


def sublayers_of(layers: Sequence[Any], operations: Operations) -> list[Sublayer]:
    return [one for layer in layers for one in (Attention(layer, operations), Mlp(layer, operations))]
