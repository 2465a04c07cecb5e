"""The operations between a layer's products, which read each node alone, and their gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu


class Rowwise:
    def project(
        self,
        projection: Any,
        x: Tensor,
        norm: Any = None,
        gated: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:
        """A projection of `x`, after a norm or a gate, plus a residual."""
        y = projection.forward(self.gated(x) if gated else x if norm is None else self.normed(x, norm))
        return y if residual is None else y.float().add_(residual)

    def normed(self, x: Tensor, norm: Any) -> Tensor:
        return (x * _inverse_rms(x, norm)).mul_(norm.weight)

    def norm_backward(self, x: Tensor, norm: Any, dy: Tensor, d_residual: Tensor) -> Tensor:
        """r g - r^3 x mean(g x) + d_residual, for the inverse RMS r and g = dy * weight. In `dy`'s place."""
        r = _inverse_rms(x, norm)
        g = dy.mul_(norm.weight)
        along = torch.linalg.vecdot(g, x)[:, None] * r.square() / x.shape[1]
        return g.addcmul_(x, along, value=-1).mul_(r).add_(d_residual)

    def gated(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, 1)
        return silu(gate).mul_(up)

    def gated_backward(self, gate_and_up: Tensor, dy: Tensor) -> Tensor:
        """It may overwrite `dy`."""
        gate, up = gate_and_up.chunk(2, 1)
        d_both = torch.empty_like(gate_and_up)
        d_gate, d_up = d_both.chunk(2, 1)
        torch.mul(dy, silu(gate), out=d_up)
        torch.ops.aten.silu_backward.grad_input(dy.mul_(up), gate, grad_input=d_gate)
        return d_both


def _inverse_rms(x: Tensor, norm: Any) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=1, keepdim=True)
    return length.square_().div_(x.shape[1]).add_(norm.variance_epsilon).rsqrt_()
