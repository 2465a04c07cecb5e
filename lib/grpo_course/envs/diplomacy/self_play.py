"""Games between scripts, as labelled states for the reward model."""

import json
import random
from statistics import fmean
from typing import Any, Protocol, Self

from grpo_course.core.capabilities import Script
from grpo_course.core.env import Step

TRIES = 3  # order sets for each position, all from one player
PLAYOUTS = 3  # the rivals draw afresh in each, so that a label holds less luck
TURNS_AHEAD = 3
NOISE = 0.6


class Game(Protocol):
    """What self-play needs of the environment."""

    power: str
    rival_seed: str

    @property
    def over(self) -> bool: ...
    def reset(self, seed: int) -> str: ...
    def step(self, reply: str) -> Step: ...
    def score(self) -> float: ...
    def fork(self) -> Self: ...
    def scripts(self) -> dict[str, Script]: ...
    def explore(self, action: dict[str, Any], noise: float, rng: random.Random) -> dict[str, Any]: ...
    def restate(self, reply: str) -> str: ...
    def label(self, reply: str) -> float: ...


def play_game(env: Game, seed: int) -> list[dict[str, Any]]:
    """One of the scripts plays with noise. At each turn it writes several order sets, and plays the first."""
    env = env.fork()
    rng = random.Random(f"self-play {seed}")
    rows = []
    script = env.scripts()[rng.choice(["teacher", "heuristic"])]
    prompt = env.reset(seed)
    done = False
    while not done:
        replies = list(dict.fromkeys(json.dumps(env.explore(script(env), NOISE, rng)) for _ in range(TRIES)))
        rows += [
            {
                "state_text": prompt,
                "power": env.power,
                "reply": env.restate(reply),
                "reward": env.label(reply),
            }
            for reply in replies
        ]
        step = env.step(replies[0])
        prompt = step.prompt
        done = step.done
    return rows


def label(env: Game, reply: str) -> float:
    """What comes of a reply: the engine's mean score once `heuristic` has played on for a few turns."""
    scores = []
    for playout in range(1, PLAYOUTS + 1):
        fork = env.fork()
        fork.rival_seed = f"{env.rival_seed} {playout}"
        fork.step(reply)
        for _ in range(TURNS_AHEAD):
            if not fork.over:
                fork.step(json.dumps(fork.scripts()["heuristic"](fork)))
        scores.append(fork.score())
    return round(fmean(scores), 4)
