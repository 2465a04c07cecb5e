"""Refuse at the start of a run what would otherwise fail many minutes into it."""

import random

from grpo_course.core.curriculum import Curriculum
from grpo_course.core.env import Env
from grpo_course.core.episodes import Episode
from grpo_course.core.policies import can_sample, sampled_reply
from grpo_course.core.replies import Reply
from grpo_course.core.rewards import Reward, Term
from grpo_course.engine import processes
from grpo_course.reward_models.labelled_states import LabelledState, load_states
from grpo_course.reward_models.learned import RewardModel
from grpo_course.settings.profiles import Profile
from grpo_course.storage.transcripts import load_transcripts
from grpo_course.support.errors import CourseError
from grpo_course.training.config import check_trl_options
from grpo_course.training.objective import user_terms

TRIED_SEEDS = 3


def check_inputs(env: Env, profile: Profile, seed: int) -> None:
    """Each thing that the profile names is loaded once, and raises if it is unsound."""
    if not 0 <= seed < 2**32:
        raise CourseError(f"The training seed must be from 0 to {2**32 - 1}, not {seed}.")
    if env.live and profile.recipe == "warm_start":
        raise CourseError(
            f"{env.name} can't take the warm_start recipe, as its states can't be reached twice. "
            f"Use --set recipe=direct. {env.note}"
        )
    Curriculum(env, profile.curriculum)
    if profile.trl:
        check_trl_options(profile)
    _try_out(env, user_terms(profile))
    if profile.transcripts:
        load_transcripts(profile.transcripts)
    if profile.reward_model:
        RewardModel.load(profile.reward_model)


def _try_out(env: Env, terms: list[Term]) -> None:
    """Play a few replies through the user's code, so that a mistake in it costs no training time."""
    for seed in range(0 if env.live else TRIED_SEEDS):
        episode = Episode.start(env, seed)
        reply = Reply(sampled_reply(episode.env, random.Random(seed)) if can_sample(env) else "I think 1.")
        Reward(terms=terms)(episode, reply)


def own_states(profile: Profile) -> list[LabelledState]:
    """The rows of the profile's states file that self-play did not write, and that so hold no position."""
    rows = [row for row in load_states(profile.states) if row.seed is None] if profile.states else []
    if rows and processes.count() > 1:
        raise CourseError("A states file of your own can be trained on by one process only.")
    if 0 < len({row.state_text for row in rows}) < 3:
        raise CourseError(f"{profile.states} needs three different states: to train, validate and test on.")
    return rows
