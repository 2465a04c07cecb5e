"""CPU stand-ins for those of Unsloth's kernels that need a GPU, or are slow in Triton's interpreter.

Its loader, model code, LoRA backward pass, sampler, loss and trainer all stay its own.
"""

import ctypes
import sys
from contextlib import contextmanager

import torch
from torch.nn.functional import silu

TRITON = {}  # (module, name) -> Unsloth's own kernel


def before_unsloth():
    """Unsloth gives up 4 bits, and as root relinks the system's libraries, if these symbols are missing."""
    import bitsandbytes

    def refuse(event, arguments):
        if event == "os.system" and "ldconfig" in str(arguments[0]):
            raise RuntimeError("The simulation must not change this machine's libraries.")

    sys.addaudithook(refuse)
    kinds = ("fp32", "fp32_nf4", "fp16_nf4", "bf16_nf4")
    names = [f"cdequantize_blockwise_{kind}" for kind in kinds]
    for name in [*names, "cgemm_4bit_inference_naive_fp16", "cgemm_4bit_inference_naive_bf16"]:
        setattr(bitsandbytes.functional.lib, name, ctypes.CDLL(None).abort)  # present, and never called


def after_unsloth():
    from unsloth.kernels import fast_lora, utils
    from unsloth.models import llama

    utils._fast_dequantize_bnb = unpack
    utils._fast_gemv_bnb = unpack_and_multiply
    llama.fast_add_rms_layernorm_inference_ok = lambda *_: False
    for (module, name), stand_in in {
        (llama, "fast_rms_layernorm"): normalise,
        (llama, "fast_rope_embedding"): rotate,
        (fast_lora, "swiglu_fg_kernel"): gate,
        (fast_lora, "swiglu_DWf_DW_dfg_kernel"): gate_backward,
    }.items():
        TRITON[module, name] = getattr(module, name)
        setattr(module, name, stand_in)


@contextmanager
def interpreted():
    """Unsloth's own Triton kernels for the norm, the rotation and the gate, in Triton's interpreter."""
    stand_ins = {place: getattr(*place) for place in TRITON}
    for place, kernel in TRITON.items():
        setattr(*place, kernel)
    try:
        yield
    finally:
        for place, stand_in in stand_ins.items():
            setattr(*place, stand_in)


def unpack(packed, quant_state=None, *_, **__):
    from bitsandbytes.functional import dequantize_4bit

    if quant_state is None:
        return packed
    transposed = len(packed) == 1
    matrix = dequantize_4bit((packed.t() if transposed else packed).data, quant_state)
    return matrix.t() if transposed else matrix


def unpack_and_multiply(x, packed, quant_state, out=None):
    product = torch.nn.functional.linear(x, unpack(packed, quant_state))
    return product if out is None else out.copy_(product)


def normalise(layer, x, **_):
    return torch.rms_norm(x.float(), x.shape[-1:], eps=layer.variance_epsilon).to(x.dtype) * layer.weight


def rotate(queries, keys, cos, sin, positions=None):
    """Queries and keys are (batch, heads, tokens, size). Each half of a head is one part of a phasor."""
    batch, _, tokens, size = queries.shape
    rows = torch.arange(tokens) if positions is None else positions.long().reshape(batch, 1, tokens)
    angle = torch.complex(*(table.reshape(-1, size)[rows, : size // 2].float() for table in (cos, sin)))
    turned = (torch.complex(*heads.float().chunk(2, -1)) * angle for heads in (queries, keys))
    return tuple(torch.cat([z.real, z.imag], -1).to(queries.dtype) for z in turned)


def gate(gates, values):
    return silu(gates) * values


def gate_backward(gradient, gates, values):
    """In place of its three arguments: the gate's output, the values' gradient and the gates'."""
    opened = silu(gates)
    results = opened * values, gradient * opened, torch.ops.aten.silu_backward(gradient * values, gates)
    return tuple(old.copy_(new) for old, new in zip((gradient, gates, values), results, strict=True))
