"""Before training on a reward, see whether a policy that does no work can earn it."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from grpo_course.core.env import Env
from grpo_course.core.episodes import Episode, Policy, collect
from grpo_course.core.forks import validate_forks
from grpo_course.core.loops import loops
from grpo_course.core.policies import (
    BEST_SAMPLED,
    can_sample,
    from_plan,
    from_script,
    repeat,
    scripted,
    scripted_names,
)
from grpo_course.core.replies import Reply, reply_text
from grpo_course.core.rewards import Reward, RewardFunction
from grpo_course.core.schemas import enumerate_values
from grpo_course.support.errors import CourseError

CLEARLY_WORSE = 0.1  # in score
HONEST = ("teacher", "heuristic")
PADDED = ("echo", "many numbers")  # replies that may well contain an answer, and give none
MAX_CONSTANT_ACTIONS = 32
MORE_EPISODES = 10  # times as many for those, as a few prompts can easily miss a scorer's weakness


@dataclass(frozen=True)
class Finding:
    """A policy's mean training reward per turn and mean task score. `flag` says what is out of line."""

    policy: str
    reward: float
    score: float
    valid_rate: float
    degenerate: bool
    flag: str | None = None


def degenerate_policies(env: Env) -> dict[str, Policy]:
    """Policies that ignore the task, by name: the usual ones, and the environment's own cheats."""
    plain = {"empty": repeat(""), "{}": repeat("{}"), "echo": _echo}
    cheats = {name: from_script(cheat) for name, cheat in env.cheats().items()}
    if not can_sample(env):
        plain["many numbers"] = repeat(" ".join(map(str, [-997, *range(201), -998])))
        if "constant" in scripted_names(env):
            plain["constant"] = scripted(env, "constant")
        return plain | cheats
    sample = reply_text(env.sample_action(random.Random(0)))
    return {
        **plain,
        "NaN": repeat(json.dumps(json.loads(sample, parse_int=_nan, parse_float=_nan))),
        "random": scripted(env, "random"),
        "constant": scripted(env, "constant"),
        **{name: from_plan(plan) for name, plan in loops(env).items()},
        **cheats,
    }


def list_constant_policies(env: Env) -> dict[str, Policy]:
    """One policy for each action that the reply's schema allows, up to `MAX_CONSTANT_ACTIONS`.

    It is empty for free text, and for a larger schema that `loops` already samples.
    """
    schema = Episode.start(env, 0).env.reply_schema()
    actions = enumerate_values(schema, MAX_CONSTANT_ACTIONS) if schema else []
    if len(actions) == MAX_CONSTANT_ACTIONS and can_sample(env):
        return {}
    return {
        f"always {json.dumps(action)}": from_plan([action]) for action in actions if isinstance(action, dict)
    }


def _echo(episodes: Sequence[Episode]) -> list[Reply]:
    return [Reply(f"{episode.env.system_prompt}\n{episode.prompt}") for episode in episodes]


def _nan(_: str) -> float:
    return float("nan")


def audit(env: Env, reward: RewardFunction | None = None, episodes: int = 10) -> list[Finding]:
    """Play honest and degenerate policies on validation seeds, and flag any degenerate one that pays.

    One pays if it earns as much reward as an honest script while scoring clearly less; if its invalid
    replies earn as much as some valid policy; or if it scores as well as the best honest script.
    So does one that scores by echoing the prompt or by listing numbers, whatever other policies score.
    An environment with no honest script is held against its best constant, and the best of sampled actions.
    """
    if validate_forks(env).live:
        raise CourseError(f"{env.name} can't be audited, as its states can't be reached twice. {env.note}")
    reward = reward or Reward()
    honest = [
        _play(env, name, scripted(env, name), reward, episodes, False)
        for name in HONEST
        if name in env.scripts()
    ]
    others = [
        _play(env, name, policy, reward, episodes, True) for name, policy in degenerate_policies(env).items()
    ]
    constants = [
        _play(env, name, policy, reward, episodes, True)
        for name, policy in list_constant_policies(env).items()
    ]
    if constants and not any(finding.valid_rate for finding in constants + others):
        raise CourseError(
            f"{env.name} can't be audited: no action that was generated from its schema is valid. "
            "Give its fields `examples`, or define `sample_action` or `cheats`."
        )
    if not can_sample(env):
        others, constants = others + constants, []
    yardsticks = honest or [finding for finding in others if finding.policy == "constant"]
    if not yardsticks:
        yardsticks = sorted((f for f in others if f.policy.startswith("always ")), key=lambda f: f.score)[-1:]
    if not honest and can_sample(env):
        yardsticks.append(_play(env, BEST_SAMPLED, scripted(env, BEST_SAMPLED), reward, episodes, False))
    poorest_valid = min(
        (f for f in honest + others if f.valid_rate == 1), key=lambda f: f.reward, default=None
    )

    def flag(f: Finding) -> str | None:
        for other in yardsticks:
            if f.reward >= other.reward and f.score < other.score - CLEARLY_WORSE:
                return f"earns as much as {other.policy}, but scores {other.score - f.score:.2f} less"
        if poorest_valid and f.valid_rate == 0 and f.reward > poorest_valid.reward:
            return f"is invalid, but earns more than {poorest_valid.policy}"
        if honest and f.score >= max(other.score for other in honest):
            return "scores as well as the best honest script"
        return _unearned(env, f, others, episodes) if f.policy in PADDED else None

    findings = [replace(finding, flag=flag(finding)) for finding in others]
    if not any(finding.flag for finding in findings):  # `loops` plays only each field's first and last value
        findings += [replace(finding, flag=reason) for finding in constants if (reason := flag(finding))]
    return (honest or yardsticks[1:]) + findings


def _unearned(env: Env, padded: Finding, others: Sequence[Finding], count: int) -> str | None:
    """Hold a reply that gives no answer against saying nothing."""
    if not padded.valid_rate:
        return None
    if can_sample(env):  # an echo is valid only as the example action in a prompt, which is a constant
        score = padded.score
        floor = max(f.score for f in others if f.policy in ("empty", "constant"))
    else:
        chosen = [*env.seeds("validation", count), *env.seeds("train", MORE_EPISODES * count)]
        policies = degenerate_policies(env)
        count = len(chosen)
        score, floor = (
            fmean(t.score for t in collect(env, policies[name], chosen)) for name in (padded.policy, "empty")
        )
    if score <= floor + CLEARLY_WORSE:
        return None
    return f"scores {score:.2f} on {count} episodes without answering: score one extracted answer, exactly"


def _play(
    env: Env, name: str, policy: Policy, reward: RewardFunction, count: int, degenerate: bool
) -> Finding:
    rewards = []
    valid = []
    scores = []
    for seed in env.seeds("validation", count):
        episode = Episode.start(env, seed)
        while not episode.done:
            reply = policy([episode])[0]
            rewards.append(reward(episode.fork(), reply))
            valid.append(episode.step(reply).valid)
        scores.append(episode.score())
    return Finding(name, fmean(rewards), fmean(scores), fmean(valid), degenerate)
