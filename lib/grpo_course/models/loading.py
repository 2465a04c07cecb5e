"""Load a model through a back end, and put a LoRA adapter on it."""

import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, load_peft_weights, set_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, GenerationConfig
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from grpo_course.engine.backends import Backend
from grpo_course.engine.chat_templates import allow_system, pin_date, turn_end
from grpo_course.models import with_unsloth
from grpo_course.models.tiny import tiny_model, tiny_tokenizer
from grpo_course.settings.profiles import TINY, Profile
from grpo_course.storage.run_folder import lesson_folder
from grpo_course.support.errors import CourseError, get_first_line

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def model_source(profile: Profile) -> str:
    """What to give `from_pretrained`: the profile's model, or a folder that holds the dry one."""
    if profile.model != TINY:
        return profile.model
    folder = lesson_folder(profile, "tiny-model")
    _save_tiny(folder)
    return str(folder)


def _save_tiny(folder: str | Path) -> None:
    tokenizer = tiny_tokenizer()
    tiny_model(tokenizer).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def load_base(source: str, device: str, backend: Backend) -> tuple[Any, Any]:
    """A model and its tokenizer, from the Hub or a folder."""
    logging.disable_progress_bar()
    if source == TINY:
        if backend.name == "plain":
            tokenizer = tiny_tokenizer()
            return tiny_model(tokenizer).to(device), tokenizer
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # the others read files
            _save_tiny(folder)
            return load_base(folder, device, backend)
    if Path(source).is_dir() and not (Path(source) / "config.json").is_file():
        raise CourseError(f"Can't load the model {source!r}: that folder has no config.json.")
    try:
        model, tokenizer = _load(source, device, backend)
    except Exception as failure:  # the Hub, the network and the file readers each raise their own kinds
        cause = get_first_line(failure)
        raise CourseError(f"Can't load the model {source!r} with {backend.name}: {cause}") from failure
    if not tokenizer.chat_template:
        raise CourseError(f"{source} has no chat template. Choose an instruction-tuned model.")
    if backend.is_four_bit and not any(type(m).__name__ == "Linear4bit" for m in model.modules()):
        raise CourseError(f"{backend.name} did not load {source} in 4 bits. Use the plain back end.")
    for module in model.modules():  # on some CPUs, inference repacks 4-bit weights and spoils their gradient
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    allow_system(tokenizer)
    pin_date(tokenizer)
    _reset_sampling_defaults(model)
    _end_turns_as_the_template_does(model, tokenizer)
    _turn_dropout_off(model)
    return model, tokenizer


def _reset_sampling_defaults(model: Any) -> None:
    """`generate` inherits options such as min_p or suppress_tokens, which the loss does not account for."""
    names = ("bos_token_id", "eos_token_id", "pad_token_id")
    model.generation_config = GenerationConfig(**{n: getattr(model.generation_config, n) for n in names})


def _end_turns_as_the_template_does(model: Any, tokenizer: Any) -> None:
    """Imitation, constraints and TRL all close a reply with `eos_token`. Sampling still stops at any end."""
    if (end := turn_end(tokenizer)) != tokenizer.eos_token_id:
        known = model.generation_config.eos_token_id
        ends = [end, tokenizer.eos_token_id, *(known if isinstance(known, list) else [known])]
        model.generation_config.eos_token_id = [token for token in dict.fromkeys(ends) if token is not None]
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(end)


def _turn_dropout_off(model: Any) -> None:
    """With it, the model that is trained is not the one that sampled, and differs from its own reference."""
    for owner in (model.config.get_text_config(), *model.modules()):
        if isinstance(owner, torch.nn.Dropout):
            owner.p = 0.0
        for name, value in list(vars(owner).items()):
            if name.endswith(("dropout", "layerdrop")) and isinstance(value, float):
                setattr(owner, name, 0.0)


def _load(source: str, device: str, backend: Backend) -> tuple[Any, Any]:
    if backend.name == "unsloth":
        return with_unsloth.load(source, device, DTYPES[backend.precision])
    # Left to itself, transformers would load bf16, which is many times slower on most CPUs.
    tokenizer = AutoTokenizer.from_pretrained(source)
    dtype = DTYPES[backend.precision]
    if not backend.is_four_bit:
        return AutoModelForCausalLM.from_pretrained(source, dtype=dtype).to(device), tokenizer
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    place = {"": torch.cuda.current_device() if device == "cuda" else device}
    model = AutoModelForCausalLM.from_pretrained(
        source, dtype=dtype, quantization_config=four_bits, device_map=place
    )
    return model, tokenizer


def add_lora(model: Any, backend: Backend, config: LoraConfig, seed: int) -> Any:
    """A new adapter, which changes nothing yet."""
    torch.manual_seed(seed)
    if backend.name != "unsloth":
        return get_peft_model(model, config)
    return with_unsloth.add_lora(model, config, seed)


def load_lora(model: Any, backend: Backend, folder: Path) -> Any:
    """A saved adapter, ready for more training. One with weights missing or left over is an error."""
    model = add_lora(model, backend, _trainable(LoraConfig.from_pretrained(folder)), 0)
    result = set_peft_model_state_dict(model, load_peft_weights(str(folder), device="cpu"))
    if odd := [*result.unexpected_keys, *(key for key in result.missing_keys if "lora_" in key)]:
        raise ValueError(f"it doesn't fit at {odd[0]}")
    return model


def _trainable(config: LoraConfig) -> LoraConfig:
    config.inference_mode = False
    config.base_model_name_or_path = None
    return config


def lora_config(model: Any, profile: Profile) -> LoraConfig:
    """LoRA on every projection of the top layers. The backward pass stops at the lowest of them."""
    layers = model.config.get_text_config().num_hidden_layers
    first = layers - math.ceil(layers * profile.lora_layers)
    head = model.get_output_embeddings()
    linear = torch.nn.Linear | Conv1D
    names = {
        name.split(".")[-1]
        for name, m in model.get_decoder().named_modules()
        if isinstance(m, linear) and m is not head
    }
    text = set(model.get_decoder().modules())  # a model that also sees pictures has other such layers
    others = [name for name, m in model.named_modules() if name.split(".")[-1] in names and m not in text]
    return LoraConfig(
        r=profile.lora_rank,
        lora_alpha=2 * profile.lora_rank,
        target_modules=sorted(names),
        exclude_modules=others or None,
        layers_to_transform=list(range(first, layers)) if first else None,
        task_type="CAUSAL_LM",
    )
