"""Scripted players. `teacher` and `heuristic` read only what the prompt shows; `planner` sees the future."""

import functools
import json
from collections.abc import Iterator
from typing import Any, Protocol, Self

from pydantic import BaseModel

from grpo_course.core.env import Step
from grpo_course.core.schemas import field_values
from grpo_course.envs.building import physics
from grpo_course.envs.building.day import TICKS, Day
from grpo_course.envs.building.goals import Goal
from grpo_course.envs.building.text import Readings, price_word

Plan = list[dict[str, Any]]


class Building(Protocol):
    """What the scripts need of the environment."""

    @property
    def action_schema(self) -> type[BaseModel]: ...
    def readings(self) -> Readings: ...

    # Only the planner uses the rest.
    day: Day
    goal: Goal
    state: physics.State
    hold: int

    def fork(self) -> Self: ...
    def step(self, reply: str) -> Step: ...
    def score(self) -> float: ...


def teacher(env: Building) -> dict[str, Any]:
    """A first attempt, with two habits that cost it dear.

    It cools hard only once the room is already too hot, and it spends the store as soon as power is
    not cheap, so the store is empty when the peak comes.
    """
    r = env.readings()
    action = {
        "hvac_power_level": {"cold": 0.0, "cool": 0.0, "mild": 0.3, "warm": 0.3, "hot": 0.9}[r.room],
        "thermal_charge_rate": 1 if price_word(r.price) == "cheap" else -1,
        "load_shed_fraction": _shed(r) and 0.2,
        "batch_job_slot": r.jobs[0][0] if r.jobs else 0,
    }
    return _answer(env, r, action)


def heuristic(env: Building) -> dict[str, Any]:
    """Proportional control that cools ahead of a peak, and a store that is kept for the peaks."""
    r = env.readings()
    now = price_word(r.price)
    then = price_word(r.next_price)
    low, high = r.band
    target = high - min(1.5, (high - low) / 2)
    if high - low > 2:
        target += 0.5 if now == "peak" else -0.8 if now == "cheap" or then == "peak" else 0.0
    usual = (0.5 if 8 <= r.hour < 18 else 0.3) - 0.03 * (target - 21.5)
    power = round(min(1.0, max(0.0, usual + 0.2 * (r.temperature - target))), 1)

    if now == "peak" or r.alarm in ("outage", "chiller") or (now == "normal" and r.hour >= 20):
        rate = -1
    elif r.hour < 20 and (now == "cheap" or then == "peak"):
        rate = 1
    else:
        rate = 0

    job, due = min(r.jobs, key=lambda job: job[1], default=(0, 0.0))
    urgent = due <= 2 * len(r.jobs)
    action = {
        "hvac_power_level": power,
        "thermal_charge_rate": rate,
        "load_shed_fraction": _shed(r),
        "batch_job_slot": job if urgent or now != "peak" else 0,
    }
    return _answer(env, r, action)


def _answer(env: Building, r: Readings, action: dict[str, Any]) -> dict[str, Any]:
    """The task's fields, with each main reading noted just before the field that depends on it."""
    noted = {
        "room": r.room,
        "hvac_power_level": action["hvac_power_level"],
        "price": price_word(r.price),
    } | action
    return {name: value for name, value in noted.items() if name in env.action_schema.model_fields}


def _shed(r: Readings) -> float:
    if r.card:
        return r.card.value if int(4 * r.hour) in r.card.ticks else 0.0
    return physics.SHED_WANTED if r.stress > physics.STRESS_LIMIT else 0.0


def planner(env: Building) -> dict[str, Any]:
    """The ceiling. It knows the day's weather, prices and faults, and searches for the best whole plan.

    The search is local, so the true optimum may be a little higher. A plan is kept for as long as
    the episode follows it.
    """
    known = _plans(env.goal)
    if _key(env.state) not in known:
        state = env.state
        for action in _search(env):
            known[_key(state)] = action
            state = physics.advance(env.day, state, action, env.hold)
    return dict(known[_key(env.state)])


@functools.lru_cache(maxsize=256)
def _plans(goal: Goal) -> dict[tuple[Any, ...], dict[str, Any]]:
    return {}


def _key(state: physics.State) -> tuple[Any, ...]:
    return tuple(vars(state).values())


def _search(env: Building) -> Plan:
    """Start from the heuristic's plan, and change one field of one turn at a time while that helps."""
    fork = env.fork()
    plan = []
    while fork.state.tick < TICKS:
        plan.append(heuristic(fork))
        fork.step(json.dumps(plan[-1]))
    best = fork.score()
    values = field_values(env.action_schema, fine=True)

    for _ in range(4):
        state = env.state
        was = best
        for turn in range(len(plan)):
            for change in _changes(plan, turn, values):
                end = state
                for action in change:
                    end = physics.advance(env.day, end, action, env.hold)
                if (score := env.goal.score(end)) > best + 1e-6:
                    best = score
                    plan[turn:] = change
            state = physics.advance(env.day, state, plan[turn], env.hold)
        if best == was:
            break
    return plan


def _changes(plan: Plan, turn: int, values: dict[str, list[Any]]) -> Iterator[Plan]:
    """Variants of the rest of the plan: one field set anew, or some cooling moved to or from a later turn."""
    for name, options in values.items():
        for value in options[:: 2 if len(options) > 11 else 1]:
            yield [{**plan[turn], name: value}, *plan[turn + 1 :]]
    for gap in range(1, min(4, len(plan) - turn)):
        for shift in (-0.3, -0.1, 0.1, 0.3):
            rest = [dict(action) for action in plan[turn:]]
            for action, sign in ((rest[0], 1), (rest[gap], -1)):
                action["hvac_power_level"] = round(
                    min(1.0, max(0.0, action["hvac_power_level"] + sign * shift)), 2
                )
            yield rest
