"""A model's shape and weights, under the names that llama.cpp reads. Its makers' library has those names."""

from typing import Any

import torch
from torch import Tensor

from grpo_course.support.errors import CourseError
from grpo_course.support.extras import require

FAMILIES = {"llama": "LLAMA", "qwen2": "QWEN2", "qwen3": "QWEN3"}  # transformers' name, and gguf's


def refusal(why: str) -> CourseError:
    return CourseError(
        f"--gguf can't write this model: {why}. Export it with --merged, and give that folder to "
        "llama.cpp's convert_hf_to_gguf.py."
    )


def check_model(config: Any) -> None:
    if config.model_type not in FAMILIES:
        raise refusal(f"it is a {config.model_type}, and only {', '.join(FAMILIES)} are known")
    if config.hidden_act != "silu":
        raise refusal(f"its activation is {config.hidden_act}")
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        raise refusal("its attention has a sliding window")
    if config.model_type == "qwen3" and config.attention_bias:
        raise refusal("its attention has biases, which llama.cpp's Qwen3 lacks")
    kind = config.rope_parameters["rope_type"]
    if kind != "default" and (config.model_type, kind) != ("llama", "llama3"):
        raise refusal(f"its positions are scaled by {kind}")


def add_model(writer: Any, model: Any) -> None:
    gguf = require("gguf", "gguf")
    config = model.config
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    theta = config.rope_parameters["rope_theta"]
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(head)
    writer.add_rope_freq_base(theta)

    if config.rope_parameters["rope_type"] == "llama3":  # llama.cpp wants how much each frequency is slowed
        unscaled = theta ** -(torch.arange(0, head, 2) / head)
        writer.add_tensor("rope_freqs.weight", (unscaled / model.model.rotary_emb.inv_freq.cpu()).numpy())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[FAMILIES[config.model_type]], config.num_hidden_layers)
    for name, weight in model.named_parameters():  # a tied output layer is left out, as llama.cpp expects
        theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if theirs is None:
            raise refusal(f"llama.cpp has no place for its weight {name}")
        value = weight.detach().float().cpu()
        if config.model_type == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            value = _interleaved(value, head)
        writer.add_tensor(theirs, value.numpy())


def _interleaved(rows: Tensor, head: int) -> Tensor:
    """transformers rotates a head's first half against its second. llama.cpp's Llama rotates neighbours."""
    return rows.reshape(-1, 2, head // 2, *rows.shape[1:]).transpose(1, 2).reshape(rows.shape)
