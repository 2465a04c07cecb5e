"""Three buildings on one feeder. One policy plays them all, and none sees what the others have decided."""

import copy
import json
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, ClassVar, Self

from grpo_course.core.capabilities import Script
from grpo_course.core.env import Step
from grpo_course.core.replies import Parsed
from grpo_course.core.schemas import field_values
from grpo_course.envs.building import physics, policies, text
from grpo_course.envs.building.day import HOURS_PER_TICK, TICKS, make_day
from grpo_course.envs.building.family import BuildingFamily
from grpo_course.envs.building.single import SingleBuilding
from grpo_course.support.errors import CourseError

LIMIT_KW = 250
BUILDINGS = 3

# What a feeder takes over from its buildings, where a subclass may have changed it.
SHARED = (
    *("name", "note", "tasks", "themes", "curriculum", "made_with", "hold", "_hints"),
    *("recipe", "penalties", "continuation", "horizon", "peeking"),
)


class FeederEnv(BuildingFamily):
    """Each round takes three turns, one to a building. Their plants then run through the same hours.

    The buildings are forks of `template`, which is on the `comfort` task. Whatever concerns one building is
    left to it, so that a subclass of `BuildingEnv` keeps its overrides here.
    """

    # What is made when no template is given. env.py, which imports this module, puts `BuildingEnv` here.
    usual_building: ClassVar[type[SingleBuilding]] = SingleBuilding

    def __init__(self, hold: int = 8, template: SingleBuilding | None = None) -> None:
        """A template brings its own `hold`."""
        super().__init__("feeder")
        template = template or self.usual_building("comfort", hold)
        self.template = template.fork()
        for name in SHARED:
            setattr(self, name, getattr(template, name))
        low, high = template.reward_range
        self.reward_range = (min(low, 0.0), max(high, 1.0))  # the feeder's own part is from 0 to 1
        plain = SingleBuilding("comfort", hints=template._hints)
        schema = text.SCHEMAS[self.task]
        for name, usual in {
            "action_schema": schema,
            "system_prompt": text.system_prompt(self.task, template._hints),
            "reply_tokens": text.TOKENS_PER_FIELD * (1 + len(field_values(schema))),
        }.items():
            own = getattr(template, name)
            setattr(self, name, usual if own == getattr(plain, name) else own)
        self.reset(0)

    def reset(self, seed: int) -> str:
        shared = make_day(seed, faults=False, jobs=False)
        rng = random.Random(f"feeder {seed}")
        self.buildings = tuple(self.template.fork() for _ in range(BUILDINGS))
        for building in self.buildings:  # one weather and one tariff, but each has its own load
            own = make_day(rng.getrandbits(40), faults=False, jobs=False)
            building.action_schema = self.action_schema
            building.reset(seed)  # a subclass may start something of its own there
            building.begin(replace(own, outdoor=shared.outdoor, price=shared.price), seed)
        usual = rng.uniform(200, 210)  # lights, machines and the neighbours: no policy can change it
        blocks = [round(usual + rng.uniform(-4, 4)) for _ in range(TICKS // 8)]
        self.other_kw = tuple(blocks[tick // 8] for tick in range(TICKS))
        self.agent = 0
        return self._prompt()

    @property
    def building(self) -> SingleBuilding:
        """The one whose turn it is."""
        return self.buildings[self.agent]

    @property
    def free_kw(self) -> int:
        now = self.building.state.tick
        return LIMIT_KW - max(self.other_kw[now : now + self.hold])

    def parse(self, reply: str) -> Parsed:
        return self.building.parse(reply)

    def step(self, reply: str) -> Step:
        if self.building.state.tick == TICKS:
            raise CourseError("The day is over. Call reset(seed) to start another.")
        parsed = self.parse(reply)
        if parsed.action and parsed.action.get("building_id") not in (None, self.agent + 1):
            parsed = Parsed(None, ("out_of_range",), f"building_id: it is building {self.agent + 1}'s turn")
        own = self.building.fork()
        began = own.state.tick
        if own.parse(reply) != parsed:  # the feeder's reading stands, so the building is told only that
            reply = json.dumps(parsed.action) if parsed.action else ""
        step = own.step(reply)
        if parsed.action is not None:
            action = step.action and {
                key: value for key, value in step.action.items() if key != "building_id"
            }
            parsed = Parsed(action, tuple(dict.fromkeys(parsed.problems + step.problems)), step.error)
        # A building answers for its own third of what is free. The score knows only the true total.
        excess = max(0.0, max(own.state.power[began:]) - self.free_kw / BUILDINGS)
        parts = {**step.parts, "feeder": max(0.0, 1 - excess / 6) if parsed.action else 0.0}
        self.buildings = (*self.buildings[: self.agent], own, *self.buildings[self.agent + 1 :])
        self.agent = (self.agent + 1) % BUILDINGS
        done = self.building.state.tick == TICKS
        prompt = "The day is over." if done else self._prompt()
        return Step.of(parsed, prompt, _reward(step, parts["feeder"]), done, **parts)

    def load_kw(self) -> list[float]:
        """The feeder's load at each quarter hour that all three have played."""
        return list(map(sum, zip(self.other_kw, *(b.state.power for b in self.buildings), strict=False)))

    def score(self) -> float:
        """The buildings' mean score. Each hour over the limit takes a tenth of it away."""
        return fmean(b.score() for b in self.buildings) * max(
            0.0, 1 - self.metrics()["hours over limit"] / 10
        )

    def metrics(self) -> dict[str, float]:
        figures = [building.metrics() for building in self.buildings]
        means = {name: fmean(own[name] for own in figures if name in own) for name in figures[0]}
        return means | {"hours over limit": HOURS_PER_TICK * sum(kw > LIMIT_KW for kw in self.load_kw())}

    def fork(self) -> Self:
        return copy.copy(self)  # a step replaces a building, and never changes one

    def for_task(self, task: str) -> Any:
        if task == self.task:
            return self
        template = self.template.fork()
        template.made_with = self.made_with
        return template.for_task(task)

    def scripts(self) -> dict[str, Script]:
        return {
            name: _neighbourly if script is policies.heuristic else _in_turn(script)
            for name, script in self.template.scripts().items()
            if script is not policies.planner  # it plans for one building alone, so here it is no ceiling
        }

    def cheats(self) -> dict[str, Callable[[Any], dict[str, Any] | str]]:
        return {name: _in_turn(cheat) for name, cheat in self.template.cheats().items()}

    def blind_plans(self) -> list[list[dict[str, Any]]]:
        """A building's plans, with each action said once for every building."""
        plans = self.template.blind_plans()
        return [[action for action in plan for _ in range(BUILDINGS)] for plan in plans]

    def sample_action(self, rng: random.Random) -> dict[str, Any]:
        return self.building.sample_action(rng)

    def explore(self, action: dict[str, Any], noise: float, rng: random.Random) -> dict[str, Any]:
        return self.building.explore(action, noise, rng)

    def reply_schema(self) -> dict[str, Any] | None:
        return self.building.reply_schema()

    def restate(self, reply: str) -> str:
        return self.building.restate(reply)

    def seeds(self, split: str, count: int) -> range:
        return self.template.seeds(split, count)

    def scaled(self, reward: float) -> float:
        same = self.reward_range == self.template.reward_range
        return self.template.scaled(reward) if same else super().scaled(reward)

    def depends_on(self) -> dict[str, str]:
        building = self.template.fork()
        building.system_prompt = self.system_prompt
        return building.depends_on()

    def preview(self, plan: Sequence[str]) -> Any:
        """What a plan would do to the building whose turn it is."""
        return self.building.preview(plan)

    def draw(self, trajectories: Sequence[Any]) -> Any:
        """A figure of the feeder's load, for trajectories from one seed."""
        from grpo_course.envs.building.drawing import draw_feeder

        return draw_feeder(self, trajectories, LIMIT_KW)

    def _prompt(self) -> str:
        own = self.building._prompt()
        return f"building {self.agent + 1}, feeder has {self.free_kw} kW free, {own}"


def _reward(step: Step, feeder: float) -> float:
    """The feeder counts as one more of the building's parts, whatever a subclass pays for the others."""
    earned = list(step.parts.values())
    if not earned or fmean(earned) != step.reward:
        earned = [step.reward] * max(1, len(earned))
    return fmean([*earned, feeder])


def _in_turn(script: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda env: script(env.building)


def _neighbourly(env: FeederEnv) -> dict[str, Any]:
    """The one-building heuristic, but it fills its store no faster than its third of the feeder allows."""
    action = policies.heuristic(env.building)
    spare = env.free_kw / BUILDINGS * physics.COP - physics.HVAC_KW * action["hvac_power_level"]
    most = max(0.0, math.floor(10 * spare / physics.STORE_KW) / 10)
    return action | {"thermal_charge_rate": min(action["thermal_charge_rate"], most)}
