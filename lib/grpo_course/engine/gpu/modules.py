"""Copies of a model's module tree that share its weights and use our attention function.

The user's model is never modified: it keeps its attention implementation, its mode and its hooks.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, rms_norm
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface
from transformers.modeling_layers import GradientCheckpointingLayer

ATTENTION_IMPLEMENTATION = "grpo_course"
# cuDNN's attention builds a new plan for each sequence length, which costs more than it saves here.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
UNSUPPORTED_ATTENTION_ARGUMENTS = ("sliding_window", "softcap", "s_aux", "position_bias")


class AttentionLayout(Protocol):
    """Decides which keys each query of a forward pass attends to."""

    use_checkpointing: bool

    def compute_attention(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor: ...


def run_decoder(
    decoder: nn.Module, input_ids: Tensor, position_ids: Tensor, layout: AttentionLayout
) -> Tensor:
    """Return the final hidden states of a decoder that `clone_module` made."""
    output = decoder(input_ids=input_ids, position_ids=position_ids, use_cache=False, attention_layout=layout)
    return output.last_hidden_state


def _dispatch_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attention_layout: AttentionLayout,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    for name in UNSUPPORTED_ATTENTION_ARGUMENTS:
        if kwargs.get(name) is not None:
            raise NotImplementedError(f"attention uses {name}")
    with sdpa_kernel(SDPA_BACKENDS):
        return attention_layout.compute_attention(module.layer_idx, query, key, value, scaling), None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _dispatch_attention)


def get_active_adapters(layer: Any) -> list[str]:
    """The names of the adapters that a PEFT layer adds to its base layer's output."""
    return [] if layer.disable_adapters or layer.merged else layer.active_adapters


class LoraLinear(nn.Module):
    """A PEFT LoRA layer in two extra kernels per adapter, with no fp32 copy of its input."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, inputs: Tensor) -> Tensor:
        layer = self.layer
        rows = inputs.flatten(0, -2)
        output = layer.base_layer(rows)
        dtype = output.dtype
        for name in get_active_adapters(layer):
            if name in layer.lora_A:
                weight_a, weight_b = layer.lora_A[name].weight, layer.lora_B[name].weight
                low_rank = linear(layer.lora_dropout[name](rows), weight_a.to(dtype))
                add_product = output.addmm if torch.is_grad_enabled() else output.addmm_
                output = add_product(low_rank.to(dtype), weight_b.to(dtype).T, alpha=layer.scaling[name])
        return output.view(*inputs.shape[:-1], -1)


class FusedRMSNorm(nn.Module):
    """One kernel, where transformers launches eight."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, inputs: Tensor) -> Tensor:
        weight = self.norm.weight
        return rms_norm(inputs, weight.shape, weight.to(inputs.dtype), self.norm.variance_epsilon)


def _is_plain_lora(module: Any) -> bool:
    return (
        isinstance(module, LoraLayer)
        and isinstance(module.base_layer, nn.Linear)
        and not module.lora_variant
        and not any(module.lora_bias.values())
    )


def _is_plain_rms_norm(module: Any) -> bool:
    """Some families scale by `1 + weight` or subtract the mean, so this compares outputs and not names."""
    if not (type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon")):
        return False
    inputs = torch.linspace(-1, 2, module.weight.numel()).to(module.weight).view(1, *module.weight.shape)
    with torch.no_grad():
        return torch.allclose(FusedRMSNorm(module)(inputs), module(inputs), rtol=0.02, atol=1e-3)


def _run_layer(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs["attention_layout"].use_checkpointing:
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)
    return forward(*args, **kwargs)


def clone_module(root: Any, convert_weight: Callable[[Tensor], Tensor] | None = None) -> Any:
    """Copy the module tree of a decoder or an output layer, in evaluation mode.

    Without `convert_weight`, leaf modules and PEFT layers are the model's own, so the copy follows its
    weights, its active adapter and its dropout. With it, that function replaces each parameter.
    """
    config = getattr(root, "config", None)
    config_copy = copy.deepcopy(config)

    def clone(module: Any) -> Any:
        is_leaf = isinstance(module, BaseTunerLayer) or not any(True for _ in module.children())
        result = module if is_leaf and convert_weight is None else copy_shallowly(module)
        if _is_plain_lora(module):
            return LoraLinear(result)
        return FusedRMSNorm(result) if _is_plain_rms_norm(module) else result

    def copy_shallowly(module: Any) -> nn.Module:
        result = copy.copy(module)
        vars(result).pop("forward", None)  # accelerate and TRL set one that is bound to the original
        result.training = False
        result._modules = {name: m if m is None else clone(m) for name, m in module._modules.items()}
        if convert_weight:
            parameters = module._parameters.items()
            result._parameters = {name: w if w is None else convert_weight(w) for name, w in parameters}
        if config is not None and getattr(module, "config", None) is config:
            result.config = config_copy
        if isinstance(module, GradientCheckpointingLayer):
            result.forward = partial(_run_layer, result.forward)
        return result

    result = clone(root)
    if config is not None:
        result.set_attn_implementation(ATTENTION_IMPLEMENTATION)
    return result
