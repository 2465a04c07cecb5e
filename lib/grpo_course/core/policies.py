"""Policies that need no model: an environment's scripts, and the two baselines that every environment has.

`random` is the floor. `constant` is the best policy that never reads its prompt. It is the one to beat:
a model's reward also rises while it only learns which action is best on average.
"""

import random
from collections.abc import Callable, Sequence
from typing import Any

from grpo_course.core.constant_search import SEARCH_EPISODE_COUNT, Plan, Search, planned
from grpo_course.core.env import Env
from grpo_course.core.episodes import Episode, Policy
from grpo_course.core.forks import validate_forks
from grpo_course.core.replies import Reply, reply_text
from grpo_course.core.schemas import made_legal
from grpo_course.support.caching import cache_by_identity
from grpo_course.support.errors import CourseError

BEST_SAMPLED = "best_sampled"
SAMPLES = 6


def can_sample(env: Env) -> bool:
    """Whether there is a way to draw legal actions, which free text doesn't give."""
    try:
        env.sample_action(random.Random(0))
    except CourseError:
        return False
    return True


def legal_draws(
    env: Env, action: dict[str, Any], noise: float, rng: random.Random, count: int = 1
) -> list[dict[str, Any]]:
    """`env.noisy`, held to the choices that `narrow` leaves in this state, as the model is."""
    schema = env.reply_schema()
    return [made_legal(drawn, schema, rng.choice) for drawn in env.noisy(action, noise, rng, count)]


def sampled_reply(env: Env, rng: random.Random) -> str:
    """The text of a random action that is legal in this state."""
    return reply_text(legal_draws(env, {}, 1, rng)[0])


def scripted_names(env: Env) -> list[str]:
    """`random` needs a way to sample actions. `constant` needs that, or blind plans."""
    baselines = ["random", "constant"] if can_sample(env) else ["constant"] if env.blind_plans() else []
    return [*baselines, *env.scripts()]


def check_scripted(env: Env, name: str) -> None:
    if name == "constant" and name in scripted_names(env):
        return
    if name in ("random", "constant", BEST_SAMPLED):
        env.sample_action(random.Random(0))  # says what to add, if there is no way to sample
    elif name not in env.scripts():
        raise CourseError(
            f"{env.name} has no policy {name!r}. Choose from: {', '.join(scripted_names(env))}."
        )


def scripted(env: Env, name: str, noise: float = 0.0, seed: int = 0) -> Policy:
    """A scripted policy by name. Each of its choices is replaced by a random one with chance `noise`."""
    check_scripted(env, name)
    if name == "random":
        return from_script(lambda env: {}, 1.0, seed)
    if name == BEST_SAMPLED:
        return _policy(_best_sampled, noise, seed)
    if name == "constant":
        return from_plan(constant_plan(env), noise, seed)
    return from_script(env.scripts()[name], noise, seed)


def from_script(script: Callable[[Any], dict[str, Any] | str], noise: float = 0.0, seed: int = 0) -> Policy:
    """Make a policy from a function that takes an environment and returns an action, or a reply's text."""
    return _policy(lambda episode: script(episode.env), noise, seed)


def from_plan(plan: Plan, noise: float = 0.0, seed: int = 0) -> Policy:
    """Play a list of actions in a loop. A value that `narrow` rules out gives way to a legal one."""
    return _policy(lambda episode: planned(plan, episode), noise, seed)


def _policy(choose: Callable[[Episode], dict[str, Any] | str], noise: float, seed: int) -> Policy:
    if not 0 <= noise <= 1:
        raise CourseError(f"noise must be from 0 to 1, not {noise}.")

    def reply(episode: Episode) -> Reply:
        action = choose(episode)
        if noise and isinstance(action, dict):
            # Seeded by the turn, so that an episode is the same whichever others share its batch.
            rng = random.Random(f"noise {seed} {episode.seed} {len(episode.turns)}")
            action = legal_draws(episode.env, action, noise, rng)[0]
        return Reply(reply_text(action))

    return lambda episodes: [reply(episode) for episode in episodes]


def _best_sampled(episode: Episode) -> dict[str, Any]:
    """A stand-in for a teacher: try a few actions on forks, and take the one whose step pays best."""
    rng = random.Random(f"sampled {episode.seed} {len(episode.turns)}")
    actions = legal_draws(episode.env, {}, 1, rng, SAMPLES)
    steps = [episode.fork().step(Reply(reply_text(action))) for action in actions]
    return actions[max(range(SAMPLES), key=lambda i: (steps[i].valid, steps[i].reward))]


def repeat(*replies: str) -> Policy:
    """Say the given replies in turn, whatever happens."""

    def policy(episodes: Sequence[Episode]) -> list[Reply]:
        return [Reply(replies[len(episode.turns) % len(replies)]) for episode in episodes]

    return policy


@cache_by_identity  # the search takes seconds
def constant_plan(env: Env) -> Plan:
    return best_constant(validate_forks(env))


def best_constant(env: Env, episodes: int = SEARCH_EPISODE_COUNT) -> Plan:
    """The best of the environment's blind plans, on train seeds.

    If it has none, the best single action: the best of 30 samples, then refined one field at a time.
    Each plays `episodes` episodes. Where scores are wins and losses, the close ones then play many more.
    """
    plans = env.blind_plans()
    return plans[0] if len(plans) == 1 else Search(env, episodes).best(plans)
