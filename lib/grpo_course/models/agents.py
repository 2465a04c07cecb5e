"""Make an agent: a profile's model, with a saved adapter or a new one."""

import os
from pathlib import Path

from safetensors import SafetensorError

from grpo_course.core.agent import PLAY_FILE, Agent
from grpo_course.engine.backends import choose_backend
from grpo_course.engine.chat_templates import stop_thinking
from grpo_course.engine.weights import trainable
from grpo_course.models.loading import add_lora, load_base, load_lora, lora_config
from grpo_course.settings.profiles import Profile
from grpo_course.support.errors import CourseError
from grpo_course.support.files import read_json

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def load_agent(
    profile: Profile, adapter: str | Path | None = None, seed: int = 0, prefer_four_bit: bool = False
) -> Agent:
    """The profile's model, with the weights that `Agent.save` wrote or a new adapter that changes nothing.

    Saved weights keep the recipe and the decoding that they were made with, unless the profile names others.
    With `backend=auto` they keep a 4-bit base model too, and a new adapter gets one by `prefer_four_bit`.
    """
    folder = Path(adapter or "")
    if adapter is not None:
        profile, prefer_four_bit = _as_played(profile, folder)
    backend = choose_backend(profile, prefer_four_bit)
    files = (
        ["config.json"] if profile.full_finetuning else ["adapter_config.json", "adapter_model.safetensors"]
    )
    if adapter is not None and (missing := [name for name in files if not (folder / name).is_file()]):
        raise CourseError(f"There is no adapter in {adapter}: {missing[0]} is missing.")
    source = str(adapter) if adapter and profile.full_finetuning else profile.model
    model, tokenizer = load_base(source, profile.device, backend)
    if not profile.thinking:
        stop_thinking(tokenizer)
    if profile.full_finetuning:
        model.requires_grad_(True)
    elif adapter is None:
        model = add_lora(model, backend, lora_config(model, profile), seed)
    else:
        try:
            model = load_lora(model, backend, folder)
        except (OSError, ValueError, RuntimeError, TypeError, KeyError, SafetensorError) as failure:
            raise CourseError(
                f"Can't load the adapter in {adapter} onto {profile.model}: {failure}"
            ) from failure
    for weight in trainable(model).values():
        weight.data = weight.data.float()
    return Agent(model.eval(), tokenizer, profile, backend)


def _as_played(profile: Profile, folder: Path) -> tuple[Profile, bool]:
    """Also return whether the base weights had 4 bits. Without `four_bit`, `auto` chose 4 bits on a GPU."""
    if not (folder / PLAY_FILE).exists():  # version 1 wrote none
        return profile.following("warm_start"), True
    played = read_json(folder / PLAY_FILE, "play")
    profile = profile.following(
        played.get("recipe", ""), decoding=played.get("decoding"), thinking=played.get("thinking", True)
    )
    return profile, played.get("four_bit", True)
