"""A server drops a seed, a task or an argument that it doesn't know without a word. Find out by playing."""

import json
import math
import random
from dataclasses import dataclass

from grpo_course.core.policies import can_sample
from grpo_course.remote.foreign import ENDLESS_TURNS, ForeignEnv
from grpo_course.remote.labels import find_labels, leaves
from grpo_course.remote.links import Message, Raised, Refused
from grpo_course.remote.pool import differences

SEEDS = range(5)
TURNS = 20


@dataclass(frozen=True)
class Play:
    shown: list[Message]
    grade: float | None  # asked for only at an episode's end, as some servers have none before

    @property
    def has_ended(self) -> bool:
        return bool(self.shown[-1].get("done"))


def probe(env: ForeignEnv) -> None:
    """Set what trial episodes show: `live`, `task`, `max_turns`, the labels to leave out, and a `note`."""
    pool = env.pool
    size = pool.size
    pool.size = 1
    pool.replayable = False
    pool.close()
    order = [*SEEDS, *SEEDS]
    plays = [_play(env, seed) for seed in order]
    labels = find_labels([(seed, play.shown) for seed, play in zip(order, plays, strict=True)])
    pool.strip_labels = labels.strip
    plays = [Play(list(map(labels.strip, play.shown)), play.grade) for play in plays]
    first = plays[: len(SEEDS)]
    second = plays[len(SEEDS) :]
    changed = next(
        (
            differences(a, b)
            for one, other in zip(first, second, strict=True)
            for a, b in zip(one.shown, other.shown, strict=False)
            if a != b
        ),
        None,
    )
    env.live = changed is not None
    notes = []
    if changed is not None:
        notes.append(
            f"The server at {pool.name} ignores seeds: two episodes from one seed differ in "
            f"{', '.join(changed)}. Policies meet different episodes, so their leads are not paired. Make "
            "its reset take `seed`, and draw all chance from that. If its seed needs further reset "
            "arguments, give each with --env-arg KEY=VALUE."
        )
    elif all(play.shown == first[0].shown for play in first):
        notes.append(
            f"The server at {pool.name} ignores seeds: {len(SEEDS)} seeds gave the same episode. "
            "So the test episodes are not unseen, and the scores say nothing about new ones."
        )
    if labels.names and not env.live:
        notes.append(f"Left out of prompts, as it only labels an episode: {', '.join(labels.names)}.")
    notes += _check_arguments(env, first)
    # Other actions meet other rewards. A grade is known only at an episode's end, which may come late.
    plays += [_play(env, seed, action_seed=seed + 1) for seed in SEEDS]
    if not any(play.has_ended for play in plays):
        plays.append(_play(env, 0, turn_limit=env.max_turns))
    if not (env.requested_max_turns or any(play.has_ended for play in plays)):
        env.max_turns = ENDLESS_TURNS
        notes.append(
            f"The server ended no trial episode, so each is cut short at {ENDLESS_TURNS} turns. "
            "Set the length with --max-turns."
        )
    if not math.isfinite(env.reward_range[0]) and all(play.grade is None for play in plays):
        env.scores_return, env.score_is_a_share = True, False
        largest_cost = max([0, *(-(answer["reward"] or 0) for play in plays for answer in play.shown[1:])])
        has_short_episodes = all(play.has_ended for play in plays)
        turn_count = max(len(play.shown) - 1 for play in plays) if has_short_episodes else env.max_turns
        env.forfeit_penalty = largest_cost * turn_count
        notes.append("The score is an episode's total reward.")
    env.note = " ".join(notes)
    if not env.live:
        pool.size = size
        pool.replayable = True
    env.reset(0)


def _play(env: ForeignEnv, seed: int, action_seed: int = 0, turn_limit: int = TURNS) -> Play:
    env.reset(seed)
    rng = random.Random(action_seed)
    done = False
    for _ in range(turn_limit if can_sample(env) else 0):
        if done := env.step(json.dumps(env.sample_action(rng))).done:
            break
    play = Play(list(env.trail.shown), env.grade() if done else None)
    env.settle()
    return play


def _check_arguments(env: ForeignEnv, plays: list[Play]) -> list[str]:
    """A report must not carry the name of a task that was never played."""
    notes = []
    given = env.reset_args
    for name, value in given.items():
        if any(leaf == value for _, leaf in leaves(plays[0].shown[0])) and isinstance(value, str):
            continue  # the server names it itself
        others = [{key: own for key, own in given.items() if key != name}]
        if name == "task":  # a server may keep to the task that it was last given
            others.append(given | {name: f"not-{value}"})
        if any(_matters(env, arguments, plays) for arguments in others):
            continue
        if env.live:
            notes.append(f"There is no way to tell whether it reads {name}={value!r}.")
        else:
            notes.append(f"{name}={value!r} changed nothing: the server ignores it, or it is the default.")
        if name == "task":
            env.task = "unconfirmed" if env.live else "default"
            env.tasks = (env.task,)
    return notes


def _matters(env: ForeignEnv, arguments: Message, plays: list[Play]) -> bool:
    """Whether the server does anything else when it is reset with `arguments`."""
    other = env.fork()
    other.reset_args = arguments
    env.pool.close()  # a connection may remember the arguments that it had before
    try:
        other.start(0, patient=False)
        return not env.live and any(
            _play(other, seed) != play for seed, play in zip(SEEDS, plays, strict=True)
        )
    except (Raised, Refused):  # it insists on what it was given
        return True
    finally:
        env.pool.close()
