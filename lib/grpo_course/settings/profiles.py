"""A profile is every setting of a run, as data. Lessons and the pipeline never branch on its name."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from grpo_course.core.env import Env
from grpo_course.core.rewards import Reward
from grpo_course.engine.backends import TINY as TINY
from grpo_course.settings import groups
from grpo_course.settings.declaring import declared, setting
from grpo_course.settings.recipes import TEACHING, VERSION_1
from grpo_course.settings.trl_options import OUR_NAMES, check_options
from grpo_course.support.errors import CourseError

PREFIX = "GRPO_COURSE_"
NOT_SETTINGS = ("PROFILE", "RUNS", "SKIP_TRAINING")  # other variables with that prefix


@dataclass(frozen=True)
class Profile(
    groups.RunSettings,
    groups.RewardSettings,
    groups.GRPOSettings,
    groups.WarmStartSettings,
    groups.ReplySettings,
    groups.ModelSettings,
):
    """Every setting of a run. `get_profile` gives one, and `but` a changed copy.

    A profile remembers which settings were named. The others follow its recipe, if that is changed.
    """

    name: str = setting("cpu", "of the profile")
    note: str = setting("", "printed beside results")

    def __post_init__(self) -> None:
        """Each setting has its own limits. What follows them here is about settings that go together."""
        check_each(vars(self))
        if self.group_size < 2:
            raise CourseError(
                "group_size must be at least 2: GRPO learns by comparing replies to one prompt."
            )
        self.reward()  # checks the weights
        trls_own_step = not self.trains_directly and self.groups == "steps"
        check_options(
            self.trl, self.beta, trls_own_step, by_the_clock=self.trains_directly and self.minutes > 0
        )
        if self.curriculum == "adaptive" and not self.validate_every:
            raise CourseError(
                "An adaptive curriculum moves on by validation, so validate_every must be above 0."
            )
        if (self.reward_model or self.states) and not self.learned_weight:
            raise CourseError("A reward model or a states file has no effect while learned_weight is 0.")
        if self.backend == "unsloth" and self.unsuited_to_unsloth:
            raise CourseError(f"{self.unsuited_to_unsloth}. Use bitsandbytes.")
        if self.full_finetuning and self.backend not in ("auto", "plain"):
            raise CourseError(
                f"full_finetuning needs the plain back end: {self.backend} has no fp32 weights."
            )

    @property
    def named(self) -> frozenset[str]:
        """The settings that were asked for. If `but` did not make this, those off their default."""
        if (named := vars(self).get("_named")) is not None:
            return named
        usual = defaults(self.name, self.recipe)
        return frozenset(name for name, value in asdict(self).items() if value != usual[name])

    @property
    def warm_starts(self) -> bool:
        return self.recipe == "warm_start" or bool(self.warm_steps or self.warm_from)

    @property
    def trains_directly(self) -> bool:
        """Whether any setting needs core/grpo.py. Without one, a step is just as version 1 took it."""
        return (
            self.decoding != "free" or self.continuation != "script" or self.exploration > 0 or self.whitening
        )

    @property
    def unsuited_to_unsloth(self) -> str | None:
        if self.trains_directly:
            return "Unsloth replaces the loss that the direct recipe needs"
        return (
            "Unsloth replaces the loss that whole-episode groups need" if self.groups == "episodes" else None
        )

    def reward(self) -> Reward:
        """The three built-in terms. `training_reward` adds any others."""
        return Reward(self.format_weight, self.step_weight, self.final_weight, cut_off=self.cut_off_penalty)

    def teachers(self) -> dict[str, float]:
        """The scripts that the warm start imitates, each with its share of the episodes."""
        strong = {self.strong_teacher: self.strong_share} if self.strong_share else {}
        return strong | {self.teacher: 1 - self.strong_share + strong.get(self.teacher, 0)}

    def reply_budget(self, env: Env) -> int:
        """The most tokens that a reply may take."""
        return self.max_reply_tokens or env.reply_tokens

    def but(self, **changes: Any) -> "Profile":
        """A copy with some settings changed. Naming `steps` turns `minutes` off.

        Naming a teacher, or any other setting of the warm start, turns to the `warm_start` recipe.
        """
        changes = _from_trls_names(_without_numpy(changes))
        check_each(changes)
        if "steps" in changes:
            changes = {"minutes": 0.0} | changes
        asked = any(changes.get(name) for name in TEACHING) or "noise" in changes
        if self.backend == "unsloth" or changes.get("backend") == "unsloth":
            asked = True  # its trainer can run no other recipe
        recipe = changes.get("recipe", "warm_start" if asked and "recipe" not in self.named else self.recipe)
        named = self.named | {*changes}
        if changes.get("thinking") and "decoding" not in named:  # a schema leaves no room to think
            changes = changes | {"decoding": "free"}
            named |= {"decoding"}
        for one, other in (("step_weight", "final_weight"), ("final_weight", "step_weight")):
            if recipe == "direct" and other not in named and type(changes.get(one)) in (int, float):
                changes = changes | {other: max(0.0, 1.0 - changes[one])}  # the rest of the blend
        return self._with(recipe, changes, named)

    def following(self, recipe: str, **usual: Any) -> "Profile":
        """A copy in which what was not named is as a stored run or adapter has it."""
        changes = {name: value for name, value in usual.items() if name not in self.named}
        return self._with(self.recipe if "recipe" in self.named else recipe, changes, self.named)

    def _with(self, recipe: str, changes: Mapping[str, Any], named: frozenset[str]) -> "Profile":
        values = asdict(self)
        if recipe != self.recipe:
            values = defaults(self.name, recipe) | {name: values[name] for name in self.named}
        profile = Profile(**{**values, **changes, "recipe": recipe})
        object.__setattr__(profile, "_named", named)
        return profile

    def but_as_text(self, changes: Mapping[str, str]) -> "Profile":
        """The same, for values from a command line or the environment."""
        return self.but(**from_text(changes))


SETTINGS = declared(Profile)


def check_each(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if name not in SETTINGS:
            known = ", ".join(name for group in groups.GROUPS for name in declared(group))
            raise CourseError(f"Unknown setting {name!r}. Choose from: {known}.")
        SETTINGS[name].check(name, value)


def _without_numpy(value: Any) -> Any:
    """A sweep over `np.logspace`, or a figure from a DataFrame, gives numbers that JSON can't store."""
    if isinstance(value, dict):
        return {name: _without_numpy(own) for name, own in value.items()}
    return value.item() if isinstance(value, np.generic) else value


def _from_trls_names(changes: Mapping[str, Any]) -> dict[str, Any]:
    """An option of TRL's that is one of our settings becomes that setting."""
    if not isinstance(options := changes.get("trl"), Mapping):
        return dict(changes)
    ours = {OUR_NAMES[name]: value for name, value in options.items() if name in OUR_NAMES}
    if twice := [name for name, value in ours.items() if changes.get(name, value) != value]:
        raise CourseError(f"{twice[0]} is given two values, one as a TRL option. Keep one.")
    return {**changes, **ours, "trl": {name: v for name, v in options.items() if name not in OUR_NAMES}}


def from_text(changes: Mapping[str, str]) -> dict[str, Any]:
    return {name: SETTINGS[name].read(text) if name in SETTINGS else text for name, text in changes.items()}


# How each profile departs from its recipe, and then from the `warm_start` recipe alone.
_OWN: dict[str, dict[str, Any]] = {
    "dry": {
        "note": "Dry profile: a tiny random model runs every step, and its figures mean nothing.",
        "model": TINY,
        "lora_rank": 8,
        "lora_layers": 1.0,
        "warm_learning_rate": 1e-2,
        "steps": 4,
        "prompts_per_step": 4,
        "group_size": 8,
        "reward_base": TINY,
        "reward_steps": 4,
        "self_play_games": 10,
        "checkpoint_every": 2,
        "validate_every": 2,
        "validation_episodes": 2,
        "test_episodes": 3,
        "signal_check": "warn",
    },
    "cpu": {},
    "t4": {
        "note": "The t4 profile has not been run on a T4, and its settings are not tuned.",
        "model": "Qwen/Qwen2.5-0.5B-Instruct",
        "device": "cuda",
        "backend": "auto",
        "lora_layers": 1.0,
        "warm_learning_rate": 5e-4,
        "minutes": 20,
        "prompts_per_step": 8,
        "learning_rate": 2e-4,
        "validation_episodes": 20,
        "test_episodes": 60,
    },
}
_OWN_WARM = {"dry": {"warm_steps": 40, "learning_rate": 2e-3}}


def defaults(name: str, recipe: str) -> dict[str, Any]:
    """Every setting of a profile under a recipe."""
    direct = {name: own.default for name, own in SETTINGS.items()}
    return {**(VERSION_1 if recipe == "warm_start" else direct), **_own(name, recipe), "name": name}


def _own(name: str, recipe: str) -> dict[str, Any]:
    return _OWN.get(name, {}) | (_OWN_WARM.get(name, {}) if recipe == "warm_start" else {})


PROFILES = {name: Profile(**defaults(name, "direct")) for name in _OWN}


def get_profile(name: str | None = None, env: Env | None = None, **changes: Any) -> Profile:
    """The named profile; otherwise GRPO_COURSE_PROFILE; otherwise `t4` with a CUDA GPU and `cpu` without.

    An environment's recipe replaces the defaults that the profile has left as they are.
    A variable such as GRPO_COURSE_LEARNING_RATE then changes the setting of that name, and `changes` win
    over both. With `recipe="direct"`, an environment's recipe for a warm start is passed over.
    """
    name = name or os.environ.get(f"{PREFIX}PROFILE")
    if not name:
        import torch

        name = "t4" if torch.cuda.is_available() else "cpu"
    if name not in PROFILES:
        raise CourseError(f"Unknown profile {name!r}. Choose from: {', '.join(PROFILES)}.")
    variables = _variables()
    changes = _from_trls_names(changes)
    if "steps" in changes:
        variables.pop("minutes", None)
    changes = variables | changes  # all at once, as one may need another to be valid

    profile = PROFILES[name]
    suggested = env.recipe if env else {}
    recipe = Profile().but(**suggested).recipe
    if recipe == "direct" or changes.get("recipe") != "direct":
        own = _own(name, recipe)
        suggested = {"minutes": 0.0} | dict(suggested) if "steps" in suggested else suggested
        profile = profile.following(recipe).but(**{k: own.get(k, value) for k, value in suggested.items()})
    return profile.but(**changes)


def _variables() -> dict[str, Any]:
    values = from_text(
        {
            variable.removeprefix(PREFIX).lower(): text
            for variable, text in os.environ.items()
            if text and variable.startswith(PREFIX) and variable.removeprefix(PREFIX) not in NOT_SETTINGS
        }
    )
    try:
        check_each(values)
    except CourseError as failure:
        raise CourseError(f"In the {PREFIX} environment variables: {failure}") from None
    return values
