"""Load a model, and add an adapter to it, as Unsloth does."""

from typing import Any

import torch
from peft import LoraConfig

from grpo_course.engine.backends import UNSLOTH_CONTEXT


def load(source: str, device: str, dtype: torch.dtype) -> tuple[Any, Any]:
    from unsloth import FastLanguageModel

    model, tokenizer = FastLanguageModel.from_pretrained(
        source,
        max_seq_length=UNSLOTH_CONTEXT,
        dtype=dtype,
        load_in_4bit=True,
        use_exact_model_name=True,  # not Unsloth's own copy, so that an adapter suits both 4-bit back ends
        device_map={"": torch.cuda.current_device() if device == "cuda" else device},
    )
    return _without_max_length(model), tokenizer


def add_lora(model: Any, config: LoraConfig, seed: int) -> Any:
    from unsloth import FastLanguageModel

    model = FastLanguageModel.get_peft_model(
        model,
        r=config.r,
        lora_alpha=config.lora_alpha,
        lora_dropout=0.0,
        target_modules=sorted(config.target_modules),
        layers_to_transform=config.layers_to_transform,
        use_gradient_checkpointing="unsloth",
        random_state=seed,
    )
    return _without_max_length(model)


def _without_max_length(model: Any) -> Any:
    """Unsloth sets one. Replies are limited by `max_new_tokens`, and `generate` warns if it sees both."""
    model.generation_config.max_length = None
    return model
