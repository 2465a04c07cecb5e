"""The supply network as an environment: replies in, prompts and rewards out."""

import copy
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from pydantic import BaseModel

from grpo_course.core.capabilities import Script
from grpo_course.core.env import Env, Step
from grpo_course.envs.defaults import task_default
from grpo_course.envs.supply import actions, degenerate, policies, rules, text
from grpo_course.envs.supply.season import NETWORKS, make_season
from grpo_course.support.errors import CourseError


class SupplyEnv(Env):
    """The model is the centre. A round's reward is its profit in dollars, so shipping only costs at first."""

    name = "supply"
    tasks = tuple(NETWORKS)
    continuation = "heuristic"
    horizon = 1  # goods take one round to arrive
    recipe: Mapping[str, Any] = {
        "noise": 0.6,
        "warm_steps": 100,
        "steps": 80,
        "beta": 0.08,
        "step_weight": 1.0,
        "final_weight": 0.0,
    }

    def __init__(self, task: str | None = None) -> None:
        super().__init__(task)
        self.network = NETWORKS[self.task]
        self.reset(0)

    @task_default
    def action_schema(self) -> type[BaseModel]:
        return actions.schema(self.network)

    @task_default
    def system_prompt(self) -> str:
        return text.system_prompt(self.network)

    @task_default
    def reward_range(self) -> tuple[float, float]:
        return rules.reward_range(self.network)

    @task_default
    def reply_tokens(self) -> int:
        return 400 + 32 * len(self.network.shelves) if self.network.deals else 52

    def reset(self, seed: int) -> str:
        self.season = make_season(self.network, seed)
        self.best_profit = rules.best_profit(self.season)
        self.state = rules.start(self.season)
        return text.prompt(self.network, self.readings())

    def reply_schema(self) -> dict[str, Any] | None:
        """With no deals, an entry for each shelf in turn, unless a subclass has its own schema."""
        if self.network.deals or self.action_schema is not actions.schema(self.network):
            return super().reply_schema()
        return actions.each_shelf_once(self.network)

    def step(self, reply: str) -> Step:
        self._check_running()
        parsed = self.parse(reply)
        self.state = rules.Round(self.season, self.state).play(parsed.action or {})
        # An invalid reply ships nothing and gets the lowest reward. A zero would beat every losing round.
        profit = sum(self.state.parts.values())
        reward = self.reward_range[0] if parsed.action is None else profit
        parts = self.state.parts | {"invalid": reward - profit}
        done = self.state.round == self.network.rounds
        prompt = "The season is over." if done else text.prompt(self.network, self.readings())
        return Step(prompt, reward, done, parts, parsed.action, parsed.problems, parsed.error)

    def score(self) -> float:
        """Profit so far, as a share of a bound on the season's. A loss scores 0."""
        return max(0.0, self.state.earned / self.best_profit)

    def fork(self) -> Self:
        return copy.copy(self)  # a step replaces the state, and nothing else ever changes

    def scripts(self) -> dict[str, Script]:
        scripts = (policies.noop, policies.reactive, policies.teacher, policies.heuristic, policies.planner)
        return {script.__name__: script for script in scripts}

    def sample_action(self, rng: random.Random) -> dict[str, Any]:
        return actions.sample(self.network, rng)

    def explore(self, action: dict[str, Any], noise: float, rng: random.Random) -> dict[str, Any]:
        return actions.explore(self.network, action, noise, rng)

    def blind_plans(self) -> list[list[dict[str, Any]]]:
        return degenerate.blind_plans(self.network)

    def cheats(self) -> dict[str, Callable[[Any], dict[str, Any] | str]]:
        return degenerate.cheats(self.network)

    def readings(self) -> text.Readings:
        """The numbers and words behind the current prompt."""
        self._check_running()
        return text.read(self.season, self.state)

    def draw(self, trajectories: Sequence[Any]) -> Any:
        """A figure of the network, its stock and its flows, for trajectories from one seed."""
        from grpo_course.envs.supply.drawing import draw_season

        return draw_season(self, trajectories)

    def _check_running(self) -> None:
        if self.state.round == self.network.rounds:
            raise CourseError("The season is over. Call reset(seed) to start another.")
