"""The whole reward that a profile asks for: its weights, a user's functions and a reward model."""

from dataclasses import replace

from grpo_course.core.rewards import Reward, Term
from grpo_course.settings.profiles import Profile
from grpo_course.support.errors import CourseError
from grpo_course.support.user_code import load_function, split_weight


def training_reward(profile: Profile) -> Reward:
    terms = user_terms(profile)
    if profile.learned_weight:
        from grpo_course.reward_models.learned import RewardModel

        if not profile.reward_model:
            raise CourseError(
                "This profile trains on a learned reward. Set reward_model, or let a Run train one."
            )
        terms.append(RewardModel.load(profile.reward_model, profile.device).term(profile.learned_weight))
    return replace(profile.reward(), terms=terms)


def user_terms(profile: Profile) -> list[Term]:
    """Read `file.py:function=weight`, with commas between them. A weight left out is 1."""
    entries = map(split_weight, filter(None, map(str.strip, profile.rewards.split(","))))
    return [Term(load_function(address), weight) for address, weight in entries]
