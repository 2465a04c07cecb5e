"""The eight tasks of the learning suite, and the rules that they are measured against. No run sees a rule."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpo_course as course
import numpy as np
from grpo_course.core.capabilities import Script
from grpo_course.core.episodes import Policy
from grpo_course.envs.building import BuildingEnv
from shop import rule

HERE = Path("benchmarks")  # commands are run from the course's folder, so that they can be typed again


class BareBuilding(BuildingEnv):
    """The building, with its scripts taken away."""

    continuation: Any = None

    def scripts(self) -> dict[str, Script]:
        return {}


def on_readings(choose: Callable[..., int]) -> Policy:
    """A rule that sees just the numbers that the model sees."""

    def policy(episodes: Sequence[course.Episode]) -> list[course.Reply]:
        actions = [choose(*map(int, episode.prompt.split()[1:])) for episode in episodes]
        return [course.Reply(f'{{"action": {int(action)}}}') for action in actions]

    return policy


def basic_strategy(total: int, dealer: int, usable_ace: int) -> int:
    """Blackjack's optimal policy (Sutton and Barto, figure 5.2). 1 is to hit."""
    if usable_ace:
        return total < (19 if dealer in (1, 9, 10) else 18)
    return total < (12 if 4 <= dealer <= 6 else 13 if 2 <= dealer <= 3 else 17)


def lake_policy() -> Policy:
    """By value iteration on the game's own table of transitions."""
    import gymnasium

    table = gymnasium.make("FrozenLake-v1").unwrapped.P  # type: ignore[attr-defined]
    worth = np.zeros((len(table), 4))  # (squares, actions)
    for _ in range(1000):
        best = worth.max(1)
        for square, action in np.ndindex(worth.shape):
            moves = table[square][action]
            worth[square, action] = sum(
                p * (paid + 0.99 * best[to] * (not end)) for p, to, paid, end in moves
            )
    return on_readings(lambda square: int(worth[square].argmax()))


@dataclass(frozen=True)
class Task:
    env: str
    minutes: float  # of training; no other setting of the recipe differs between tasks
    options: tuple[str, ...] = ()  # each is an --env-arg
    reference: Callable[[], Policy] | None = None
    test_episodes: int | None = None  # where the usual number is too few to tell a small lead


TASKS = {
    "shop": Task(f"{HERE / 'shop.py'}:StockEnv", 2, (), lambda: course.from_script(rule)),
    "building": Task(
        f"{HERE / 'suite_tasks.py'}:BareBuilding", 12, (), lambda: course.scripted(BuildingEnv(), "heuristic")
    ),
    "blackjack": Task("gym:Blackjack-v1", 2, (), lambda: on_readings(basic_strategy)),
    "frozen-lake": Task("gym:FrozenLake-v1", 3, ("is_slippery=true",), lake_policy),
    "cart-pole": Task(
        "gym:CartPole-v1",
        4,
        ("max_episode_steps=200",),
        lambda: on_readings(lambda _, __, angle, spin: angle + spin > 0),
    ),
    "chain-sum": Task("reasoning-gym:chain_sum", 3, ("max_terms=2", "max_digits=2")),
    "gcd": Task("reasoning-gym:gcd", 8, ("max_value=60",), test_episodes=500),
    "number-sequence": Task(
        "reasoning-gym:number_sequence", 4, ("max_complexity=1", "min_value=0", "max_value=20", "max_terms=5")
    ),
}
