"""Qwen2's forward pass written out in fp32, so that a check shares no layer with what it checks."""

import torch
from bitsandbytes.functional import dequantize_4bit
from torch.nn.functional import linear, silu


def project(layer, x):
    base = layer.base_layer
    weight = dequantize_4bit(base.weight.data, base.weight.quant_state).float()
    weight = (
        weight + layer.scaling["default"] * layer.lora_B["default"].weight @ layer.lora_A["default"].weight
    )
    return linear(x, weight, None if base.bias is None else base.bias.float())


def logits(model, tokens):
    config, decoder = model.config, model.get_decoder()
    count, size = len(tokens), config.hidden_size // config.num_attention_heads
    speeds = config.rope_parameters["rope_theta"] ** -(torch.arange(0, size, 2) / size)
    angles = torch.outer(torch.arange(count), speeds)

    def norm(layer, x):
        return layer.weight.float() * x / (x.pow(2).mean(-1, keepdim=True) + config.rms_norm_eps).sqrt()

    def heads(layer, x):
        each = project(layer, x).view(count, -1, size).transpose(0, 1)
        return each.repeat_interleave(config.num_attention_heads // len(each), 0)

    def turn(x):
        a, b = x.chunk(2, -1)
        return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)

    x = decoder.embed_tokens.weight.float()[tokens]
    for layer in decoder.layers:
        own, h = layer.self_attn, norm(layer.input_layernorm, x)
        scores = turn(heads(own.q_proj, h)) @ turn(heads(own.k_proj, h)).mT / size**0.5
        shares = (scores + torch.full((count, count), -torch.inf).triu(1)).softmax(-1)
        x = x + project(own.o_proj, (shares @ heads(own.v_proj, h)).transpose(0, 1).flatten(1))
        mlp, h = layer.mlp, norm(layer.post_attention_layernorm, x)
        x = x + project(mlp.down_proj, silu(project(mlp.gate_proj, h)) * project(mlp.up_proj, h))
    return linear(norm(decoder.norm, x), model.get_output_embeddings().weight.float())
