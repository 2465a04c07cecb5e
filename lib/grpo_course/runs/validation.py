"""The task's own score during training, from greedy play on validation seeds. It is only for watching."""

import time
from collections.abc import Sequence
from statistics import fmean

from grpo_course.core.agent import Agent
from grpo_course.core.env import Env
from grpo_course.core.episodes import collect

MOST_TIME = 0.05  # the share of a run by the clock that may go on validation


class Validation:
    """Adds the score to a step's row when it is due. With `first`, it also scores the model before step 1."""

    def __init__(self, agent: Agent, env: Env, seeds: Sequence[int], first: bool) -> None:
        self.agent = agent
        self.env = env
        self.seeds = seeds
        self.spent = 0.0
        self.start = {"start_score": self._score()} if first and agent.profile.validate_every else {}

    def __call__(self, row: dict[str, float]) -> dict[str, float]:
        profile = self.agent.profile
        started = time.perf_counter()
        row |= self.start
        self.start = {}
        affordable = not profile.minutes or self.spent <= MOST_TIME * row["seconds"]
        if profile.validate_every and row["step"] % profile.validate_every == 0 and affordable:
            row["validation_score"] = self._score()
            self.spent += time.perf_counter() - started
        return row

    def _score(self) -> float:
        return fmean(episode.score for episode in collect(self.env, self.agent, self.seeds))
