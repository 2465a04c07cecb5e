"""How many test episodes a task can afford."""

import random

from grpo_course.core.env import Env
from grpo_course.core.episodes import Episode, collect
from grpo_course.core.policies import can_sample, scripted
from grpo_course.core.replies import Reply

PROMPTS = 600  # that a policy's test may take
TURNS = 4000
FREE_TEXT = 200  # episodes
MOST = 2000  # episodes


def affordable_episodes(env: Env, fewest: int) -> int:
    """A model pays for each distinct prompt once. So a game of chance with few prompts gets many episodes."""
    if env.live:
        return fewest
    if not can_sample(env):
        return max(fewest, FREE_TEXT) if Episode.start(env, 0).step(Reply("")).done else fewest
    policy = scripted(env, "random")
    prompts = set[str]()
    turns = 0
    count = 0
    seeds = random.Random(0).sample(range(10**6), MOST)
    while count < MOST and len(prompts) < PROMPTS and turns < (TURNS if env.retries is None else PROMPTS):
        (played,) = collect(env, policy, [seeds[count]])
        prompts.update(turn.prompt for turn in played.turns)
        turns = turns + len(played.turns)
        count = count + 1
    return max(fewest, round(count, -1))
