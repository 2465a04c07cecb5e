"""Faster ways to multiply by weights that never change. Each keeps a 16-bit copy of them, with padding.

An ordinary product rearranges the weights on every call. Over few rows it also spends most of its time
fetching them, so a copy that is smaller, and already in order, is about twice as fast.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Product = Callable[[Tensor], Tensor]
FP16_ROUNDING = 2.0**-25  # the most that fp16 moves a number which is too near 0 for it
CHECKED_ROWS = 256  # at a time, so that the check needs little memory


def kernel(weight: Tensor) -> Product | None:
    """A function from `x` to `x @ weight.T`, or None if this processor has none for such weights."""
    if not (weight.is_cpu and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return None
    if weight.dtype == torch.bfloat16:
        if torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported():
            ordered = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 16)
            return lambda x: torch.ops.mkldnn._linear_pointwise.default(x, ordered, None, "none", [], "")
    elif torch.backends.quantized.engine in ("x86", "fbgemm") and fits_fp16(weight):
        # FBGEMM widens each weight as it reads it. The input, the sums and the result are fp32.
        halved = torch.ops.quantized.linear_prepack_fp16(weight.contiguous(), None)
        return lambda x: torch.ops.quantized.linear_dynamic_fp16(x, halved)
    return None


def fits_fp16(weight: Tensor) -> bool:
    """Whether fp16 holds these numbers as they are. It does for a model that was published in 16 bits."""
    return all((rows.half() - rows).abs_().max() <= FP16_ROUNDING for rows in weight.split(CHECKED_ROWS))
