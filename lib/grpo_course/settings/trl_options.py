"""Which of GRPOConfig's options a run takes. Each either has its effect, or is refused by name."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
)

from grpo_course.support.errors import CourseError

Share = Annotated[float, Field(ge=0, le=1)]
Tracker = Literal["none", "tensorboard", "trackio", "wandb", "mlflow"]
# TRL's names for settings that the course has too.
OUR_NAMES = {
    "learning_rate": "learning_rate",
    "beta": "beta",
    "temperature": "temperature",
    "num_generations": "group_size",
    "max_steps": "steps",
    "max_completion_length": "max_reply_tokens",
    "save_steps": "checkpoint_every",
    "eval_steps": "validate_every",
}
LOSS = {
    "loss_type": Literal["grpo", "dapo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"],
    "scale_rewards": Literal["batch", "group", "none"] | bool,
    "importance_sampling_level": Literal["token", "sequence"],
    "num_iterations": PositiveInt,
    "top_entropy_quantile": Share,
    "off_policy_mask_threshold": NonNegativeFloat | None,
    "mask_truncated_completions": bool,
    "use_bias_correction_kl": bool,
    **dict.fromkeys(["epsilon", "epsilon_high", "delta"], PositiveFloat),
    **dict.fromkeys(["sapo_temperature_pos", "sapo_temperature_neg"], PositiveFloat),
    **dict.fromkeys(["vespo_k_pos", "vespo_k_neg", "vespo_lambda_pos", "vespo_lambda_neg"], PositiveFloat),
}
OPTIMISER = {
    **dict.fromkeys(["optim", "optim_args"], str),
    **dict.fromkeys(["adam_beta1", "adam_beta2"], Annotated[float, Field(ge=0, lt=1)]),
    **dict.fromkeys(["adam_epsilon", "weight_decay", "max_grad_norm"], NonNegativeFloat),
}
SCHEDULE = {"lr_scheduler_type": str, "lr_scheduler_kwargs": dict, "warmup_steps": NonNegativeFloat}
TRACKING = {"report_to": Tracker | list[Tracker], "run_name": str, "project": str}
# These need TRL's own sampling or its entropy's gradient, which only the warm_start recipe uses.
TRL_SAMPLING = {
    **dict.fromkeys(["top_p", "min_p"], Share),
    "top_k": NonNegativeInt,
    "repetition_penalty": PositiveFloat,
    "entropy_coef": NonNegativeFloat,
}
TAKEN: dict[str, Any] = LOSS | OPTIMISER | SCHEDULE | TRACKING | TRL_SAMPLING
INSTEAD = {
    "seed": "--seed",
    "output_dir": "--out",
    "reward_weights": "--score FILE.py:NAME=WEIGHT",
    "chat_template_kwargs": "the setting thinking",
    "num_train_epochs": "--steps or --minutes",
    **dict.fromkeys(["log_completions", "num_completions_to_print"], "`grpo-course replies RUN`"),
    **dict.fromkeys(["bf16", "fp16"], "the settings backend and precision"),
    **dict.fromkeys(
        ["per_device_train_batch_size", "gradient_accumulation_steps", "generation_batch_size"],
        "the settings prompts_per_step and prompts_per_pass",
    ),
}
# With one update to a batch the ratio is 1, so these are passed on but never act.
NEED_REUSE = ("epsilon", "epsilon_high", "delta", "off_policy_mask_threshold")


def check_options(options: Mapping[str, Any], beta: float, trls_own_step: bool, by_the_clock: bool) -> None:
    for name, value in options.items():
        if name not in TAKEN:
            cure = f"Use {INSTEAD[name]}" if name in INSTEAD else "docs/own-data.md lists those that it takes"
            raise CourseError(
                f"A run can't take {name} as a GRPOConfig option. {cure}. For anything else, "
                "edit the script that `export RUN --script` writes."
            )
        try:
            TypeAdapter(TAKEN[name]).validate_python(value, strict=True)
        except ValidationError as failure:
            raise CourseError(f"{name} can't be {value!r}: {failure.errors()[0]['msg'].lower()}.") from None
        if name in TRL_SAMPLING and not trls_own_step:
            raise CourseError(
                f"{name} needs recipe=warm_start and groups=steps. Otherwise the course samples by "
                "temperature alone, and keeps the entropy up by the setting exploration."
            )
        if name in SCHEDULE and by_the_clock:
            raise CourseError(
                f"{name} needs a number of steps to spread over, so use --steps, not --minutes."
            )
        family = name.partition("_")[0]
        if family in ("sapo", "vespo") and options.get("loss_type") != family:
            raise CourseError(f"{name} has no effect unless loss_type is {family}.")
        if name == "use_bias_correction_kl" and not beta:
            raise CourseError(f"{name} has no effect while beta is 0.")


def idle_note(options: Mapping[str, Any]) -> str:
    idle = [name for name in NEED_REUSE if name in options and options.get("num_iterations", 1) == 1]
    return ", ".join(idle) and (
        f"Note on {', '.join(idle)}: each batch makes one update, so the probability ratio is 1 and nothing "
        "is clipped. Add --trl num_iterations=2 to reuse each batch."
    )


def only(group: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in group}
