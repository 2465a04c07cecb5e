"""What a script must know about a model to load it as the run did. Finding that out reads no weights."""

from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from grpo_course.engine import chat_templates
from grpo_course.models.loading import lora_config
from grpo_course.models.tiny import tiny_model, tiny_tokenizer
from grpo_course.settings.profiles import TINY, Profile
from grpo_course.support.errors import CourseError

USUAL_PROJECTIONS = ("down_proj", "gate_proj", "k_proj", "o_proj", "q_proj", "up_proj", "v_proj")


@dataclass(frozen=True)
class ModelFacts:
    """The defaults are right for Llama and Qwen2."""

    projections: tuple[str, ...] = USUAL_PROJECTIONS
    excluded: tuple[str, ...] = ()  # layers of those names that read pictures
    template: str | None = None  # if the run changed the model's own
    end: str | None = None  # the token that closes a reply, if it is not `eos_token`


def read_facts(profile: Profile, tools: bool) -> ModelFacts:
    try:
        if profile.model == TINY:
            tokenizer = tiny_tokenizer()
            model = tiny_model(tokenizer)
        else:
            tokenizer = AutoTokenizer.from_pretrained(profile.model)
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(profile.model))
    except (OSError, ValueError) as failure:
        cause = str(failure).strip().partition("\n")[0]
        raise CourseError(f"Can't read the model {profile.model!r}: {cause}") from failure
    own = tokenizer.get_chat_template()
    chat_templates.allow_system(tokenizer)
    chat_templates.pin_date(tokenizer)
    end = chat_templates.turn_end(tokenizer)
    if not profile.thinking:
        chat_templates.stop_thinking(tokenizer)
    if tools and chat_templates.offer_tools(tokenizer) is not str:
        raise CourseError(
            f"{profile.model} doesn't write its tool calls as JSON, which is all that a script reads. "
            "TRL knows this model's form: give GRPOTrainer the functions as `tools`."
        )
    lora = lora_config(model, profile)
    return ModelFacts(
        tuple(sorted(lora.target_modules)),
        tuple(sorted(lora.exclude_modules or ())),
        None if tokenizer.get_chat_template() == own else tokenizer.get_chat_template(),
        None if end == tokenizer.eos_token_id else tokenizer.convert_ids_to_tokens(end),
    )


def save_tiny(folder: Path) -> None:
    """The dry profile's model is on no hub."""
    tokenizer = tiny_tokenizer()
    tiny_model(tokenizer).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
