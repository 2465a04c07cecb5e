"""From a profile to TRL's GRPOConfig."""

from typing import Any

import torch
from transformers import Trainer, get_scheduler
from trl import GRPOConfig

from grpo_course.core.env import Env
from grpo_course.engine import processes
from grpo_course.engine.backends import choose_initial_backend
from grpo_course.engine.bridge import exact_config
from grpo_course.settings.profiles import Profile
from grpo_course.support.errors import CourseError
from grpo_course.support.extras import require


def grpo_config(profile: Profile, output_dir: str, seed: int = 0, **changes: Any) -> GRPOConfig:
    """Settings for a plain TRL trainer. It writes free text, so the defaults are the warm_start recipe's."""
    return make_config(profile.following("warm_start"), output_dir, seed, **changes)


def make_config(profile: Profile, output_dir: str, seed: int, **changes: Any) -> GRPOConfig:
    """TRL counts a batch in replies; we count prompts and derive the rest."""
    prompts, left_over = divmod(profile.prompts_per_step, processes.count())
    if left_over:
        raise CourseError(
            f"{processes.count()} processes can't share a prompts_per_step of {profile.prompts_per_step}."
        )
    precision = choose_initial_backend(profile).precision
    # A pass holds whole groups of replies, but single episodes, as each of those is many prompts long.
    whole_episodes = profile.groups == "episodes" and not profile.trains_directly
    rows = prompts * profile.group_size
    unit = 1 if whole_episodes else profile.group_size
    per_pass = unit * max(n for n in range(1, profile.prompts_per_pass + 1) if rows % (unit * n) == 0)
    settings = {
        "max_steps": profile.steps,
        "num_generations": profile.group_size,
        "per_device_train_batch_size": per_pass,
        "gradient_accumulation_steps": rows // per_pass,
        "max_completion_length": profile.max_reply_tokens or Env.reply_tokens,
        "temperature": profile.temperature,
        "loss_type": "dapo",
        "scale_rewards": "batch",
        "beta": profile.beta,
        # The paper's KL term. Its gradient keeps every action of the warm start in play.
        "use_bias_correction_kl": False,
        "learning_rate": profile.learning_rate,
        "lr_scheduler_type": "linear",
        "warmup_steps": min(3, profile.steps // 2),
        "optim": "adamw_torch_fused",  # this and the next five are TRL's defaults, which Unsloth changes
        "weight_decay": 0.0,
        "mask_truncated_completions": False,
        "epsilon_high": 0.2,
        "top_p": 1.0,
        "importance_sampling_level": "token",
        "adam_beta2": 0.99,
        "max_grad_norm": 1.0,
        "fp16": precision == "fp16",
        "bf16": precision == "bf16",  # TRL turns this and the next on by default, and both slow a CPU down
        "gradient_checkpointing": False,
        "use_cpu": profile.device == "cpu",
        "dataloader_pin_memory": False,
        "ddp_find_unused_parameters": False,
        "seed": seed,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    return exact_config(output_dir=output_dir, **(settings | profile.trl | changes))


def check_trl_options(profile: Profile) -> None:
    """Have TRL and transformers try the user's options now, and not once a model has been loaded."""
    for tracker in trackers(profile):
        require(tracker, tracker)
    try:
        config = make_config(profile, "unused", 0)
        kind, options = Trainer.get_optimizer_cls_and_kwargs(config)
        optimizer = kind([torch.zeros(1, requires_grad=True)], **options)
        get_scheduler(config.lr_scheduler_type, optimizer, 0, 1, config.lr_scheduler_kwargs)
    except (ValueError, TypeError, ImportError) as failure:
        given = ", ".join(f"{name}={value}" for name, value in profile.trl.items())
        raise CourseError(f"TRL refuses the options {given}: {str(failure).strip()}") from failure


def trackers(profile: Profile) -> list[str]:
    named = profile.trl.get("report_to", [])
    return [name for name in ([named] if isinstance(named, str) else named) if name != "none"]
