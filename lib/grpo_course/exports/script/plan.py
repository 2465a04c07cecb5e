"""From a run's settings to the text of its script, and the files that go beside it."""

import math
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from grpo_course.core.env import Env
from grpo_course.core.splits import SPLITS
from grpo_course.envs.prompts import PromptsEnv
from grpo_course.envs.sources import Source
from grpo_course.exports.script import datasets, environments
from grpo_course.exports.script.departures import departures
from grpo_course.exports.script.files import Files
from grpo_course.exports.script.model_facts import ModelFacts, save_tiny
from grpo_course.settings.profiles import TINY, Profile
from grpo_course.support.errors import CourseError

# TRL's defaults, which must be spelled out for Unsloth as it has others.
UNSLOTH_CHANGES = {
    "optim": "adamw_torch",
    "weight_decay": 0.0,
    "max_grad_norm": 1.0,
    "mask_truncated_completions": False,
    "epsilon_high": 0.2,
    "report_to": "none",
}


@dataclass(frozen=True)
class Trained:
    """What was trained, and how."""

    source: Source
    env: Env
    profile: Profile  # with the number of steps that were taken
    seed: int
    test_episodes: int
    four_bit: bool = False
    warm_start: Path | None = None  # its weights


@dataclass(frozen=True)
class Script:
    text: str
    files: Files
    departures: list[str]


def literal(value: Any) -> str:
    """Python source for a value. Whatever a user wrote goes through here, so that it stays data."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(key)}: {literal(own)}" for key, own in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(literal, value)) + "]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, str) and not {"'", '"'} & set(value):
        return f'"{repr(value)[1:-1]}"'
    return repr(value)


TEMPLATES = Environment(
    loader=PackageLoader("grpo_course.exports.script"),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
TEMPLATES.filters["py"] = literal
TEMPLATES.filters["bullet"] = lambda text: textwrap.fill(f"- {text}", 108, subsequent_indent="  ")


def plan_script(trained: Trained, facts: ModelFacts, file: Path, unsloth: bool = False) -> Script:
    profile = trained.profile
    env = trained.env
    if unsloth and profile.full_finetuning:
        raise CourseError("This run trained every weight, and --unsloth trains an adapter. Leave it out.")
    template = "dataset.py.jinja" if trained.source.scores else "environment.py.jinja"
    files = Files(file, _names_in(template))
    if isinstance(env, PromptsEnv) and trained.source.scores:
        plan = datasets.describe(env, trained.source, profile, files)
    else:
        plan = environments.describe(env, trained.source, profile, files)
        plan["has_holdout"] = environments.add_holdout_seeds(env, profile, trained.test_episodes, files)

    plan["warm_weights"] = bool(trained.warm_start and not plan["teachers"])
    if trained.warm_start and plan["warm_weights"]:
        files.copy_folder("warm_start", trained.warm_start)
    model_folder = "warm_start" if plan["warm_weights"] and profile.full_finetuning else None
    if profile.model == TINY and not model_folder:
        model_folder = "model"
        files.add_folder(model_folder, save_tiny)
    if facts.template:
        files.add_text("chat_template.jinja", facts.template)

    warm = bool(plan["teachers"] or plan["warm_weights"])
    plan |= {
        "options": _options(profile, plan["constrained"], unsloth, warm),
        "unsloth": unsloth,
        "was_four_bit": trained.four_bit,
    }
    differences = departures(profile, plan)
    text = TEMPLATES.get_template(template).render(
        **plan,
        profile=profile,
        facts=facts,
        files=files,
        file=file.name,
        departures=differences,
        model=str(Path(profile.model).resolve()) if Path(profile.model).is_dir() else profile.model,
        model_folder=model_folder,
        seed=trained.seed,
        test_episodes=trained.test_episodes,
        train_seeds=len(SPLITS["train"]),
        reply_tokens=profile.reply_budget(env),
    )
    return Script(text, files, differences)


def _options(profile: Profile, constrained: bool, unsloth: bool, warm: bool) -> dict[str, Any]:
    """For GRPOConfig."""
    options = {
        "temperature": profile.temperature * (1 if constrained else profile.text_temperature),
        "learning_rate": profile.learning_rate,
        "warmup_steps": 3,
        "adam_beta2": 0.99,
        "loss_type": "dapo",
        "scale_rewards": "batch",
        "beta": 0.0 if unsloth and warm else profile.beta,
    }
    if options["beta"]:
        options["use_bias_correction_kl"] = False
    return options | (UNSLOTH_CHANGES if unsloth else {}) | profile.trl


def _names_in(template: str) -> set[str]:
    """Every word of its code, so that a user's function can't be hidden by one of the script's."""
    folder = Path(__file__).with_name("templates")
    code = "".join((folder / name).read_text(encoding="utf-8") for name in (template, "parts.jinja"))
    code = re.sub(r'""".*?"""|\{\{.*?\}\}|\{%.*?%\}|# [^\n]*', " ", code, flags=re.DOTALL)
    return set(re.findall(r"\w+", code))
