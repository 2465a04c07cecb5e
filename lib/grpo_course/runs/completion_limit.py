"""On a GPU, set a dataset's completion limit from the untrained model's own completions."""

import math

import numpy as np
import torch

from grpo_course.core.env import Env
from grpo_course.core.episodes import Episode
from grpo_course.envs.prompts import PromptsEnv
from grpo_course.models.agents import load_agent
from grpo_course.settings.profiles import Profile
from grpo_course.views.monitor import say

SAMPLE_COUNT = 64
MAX_LIMIT = 1024  # tokens
QUANTILE = 0.9  # the few completions that loop without end must not set the limit
HEADROOM = 1.25  # training often lengthens completions


def fit_completion_limit(env: Env, profile: Profile) -> Profile:
    """Return `profile` with `max_reply_tokens` set, if it is unset for a dataset on a CUDA GPU."""
    if profile.max_reply_tokens or profile.device != "cuda" or not isinstance(env, PromptsEnv):
        return profile
    limit = measure_completion_limit(env, profile)
    say(
        f"Completions are limited to {limit} tokens, from the untrained model's. --reply-tokens changes that."
    )
    return profile.but(max_reply_tokens=limit)


def measure_completion_limit(env: Env, profile: Profile) -> int:
    """The result is never below `env.reply_tokens`, and leaves room for the longest sampled prompt."""
    agent = load_agent(profile)
    episodes = [Episode.start(env, seed) for seed in env.seeds("train", SAMPLE_COUNT)]
    prompts = [agent.encode(agent.messages(episode)) for episode in episodes]
    max_tokens = min(MAX_LIMIT, (agent.context_length or math.inf) - max(map(len, prompts)))
    torch.manual_seed(0)
    temperature = agent.training_temperature(episodes[0].env)
    completions = agent.engine.generate(prompts, int(max_tokens), temperature, agent.stop)
    length = HEADROOM * np.quantile([len(completion) for completion in completions], QUANTILE)
    return max(env.reply_tokens, math.ceil(min(length, max_tokens)))
