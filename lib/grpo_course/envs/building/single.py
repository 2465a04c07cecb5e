"""One building as an environment: replies in, prompts and rewards out."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

from pydantic import BaseModel

from grpo_course.core.capabilities import Script
from grpo_course.core.env import Step
from grpo_course.core.schemas import field_values
from grpo_course.envs.building import physics, policies, text
from grpo_course.envs.building.day import HOURS_PER_TICK, TICKS, Day, make_day
from grpo_course.envs.building.family import BuildingFamily
from grpo_course.envs.building.goals import Goal
from grpo_course.envs.defaults import task_default
from grpo_course.support.errors import CourseError

PREVIEWED = (0.3, 0.6, 0.9)  # the powers that the `preview` task's prompt tries


@dataclass(frozen=True)
class Preview:
    """What a plan would do, from now until it runs out."""

    cost: float  # dollars
    violations: int  # quarter hours outside the band
    peak_kw: float
    temperatures: tuple[float, ...]


class SingleBuilding(BuildingFamily):
    """A day of 96 quarter hours. Each action holds for `hold` of them.

    Without `hints`, the prompt gives its readings as bare numbers, with no word such as "warm" or "peak".
    """

    def __init__(self, task: str | None = None, hold: int = 8, hints: bool = True) -> None:
        super().__init__(task)
        if not isinstance(hold, int) or not 1 <= hold <= 8:
            raise CourseError(f"hold must be a whole number of quarter hours from 1 to 8, not {hold!r}.")
        if not isinstance(hints, bool):
            raise CourseError(f"hints must be true or false, not {hints!r}.")
        self.hold = hold
        self._hints = hints
        self.reset(0)

    @task_default
    def action_schema(self) -> type[BaseModel]:
        return text.SCHEMAS[self.task]

    @task_default
    def system_prompt(self) -> str:
        return text.system_prompt(self.task, self._hints)

    @task_default
    def reply_tokens(self) -> int:
        return text.TOKENS_PER_FIELD * len(field_values(text.SCHEMAS[self.task]))

    def reset(self, seed: int) -> str:
        hard = self.task in ("demand_response", "instruction")
        self.begin(make_day(seed, faults=hard, jobs=self.task == "demand_response"), seed)
        return self._prompt()

    def begin(self, day: Day, seed: int) -> None:
        self.day = day
        self.goal = Goal(self.task, day, seed)
        self.state = physics.start(day)

    def step(self, reply: str) -> Step:
        if self.state.tick == TICKS:
            raise CourseError("The day is over. Call reset(seed) to start another.")
        parsed = self.parse(reply)
        before = self.state
        # After an invalid reply the clock runs on with the plant off, and nothing is earned.
        self.state = physics.advance(self.day, before, parsed.action or {}, self.hold)
        parts = self.goal.reward_parts(before, self.state)
        done = self.state.tick == TICKS
        prompt = "The day is over." if done else self._prompt()
        return Step.of(parsed, prompt, fmean(parts.values()), done, **parts)

    def score(self) -> float:
        return self.goal.score(self.state)

    def metrics(self) -> dict[str, float]:
        comfort, thrift = self.goal.marks(self.state)
        return {"comfort mark": comfort, "bill mark": thrift, "bill in dollars": self.state.cost}

    def fork(self) -> Self:
        fork = object.__new__(type(self))
        vars(fork).update(vars(self))  # a step replaces the state, and nothing else ever changes
        return fork

    def scripts(self) -> dict[str, Script]:
        return {"teacher": policies.teacher, "heuristic": policies.heuristic, "planner": policies.planner}

    def readings(self) -> text.Readings:
        """The numbers behind the current prompt."""
        day = self.day
        s = self.state
        now = min(s.tick, TICKS - 1)
        prices = day.price + day.price[: 2 * self.hold]  # the forecast for tomorrow is today's night
        due = [(n, (day.jobs[n - 1].deadline - now) * HOURS_PER_TICK) for n in physics.waiting_jobs(day, s)]
        return text.Readings(
            hour=s.tick * HOURS_PER_TICK,
            temperature=round(s.reading, 1),
            band=self.goal.band,
            store=round(100 * s.store / physics.STORE_KWH),
            price=round(100 * fmean(prices[now : now + self.hold])),
            next_price=round(100 * fmean(prices[now + self.hold : now + 2 * self.hold])),
            stress=round(day.stress[now], 2),
            carbon=round(day.carbon[now], 2),
            cost=round(s.cost, 2),
            emitted=round(s.carbon),
            jobs=tuple(due),
            alarm=day.fault[now],
            card=self.goal.card,
        )

    def draw(self, trajectories: Sequence[Any]) -> Any:
        """A figure of the room, the store and the price, for trajectories from one seed."""
        from grpo_course.envs.building.drawing import draw_day

        return draw_day(self, trajectories)

    def preview(self, plan: Sequence[str]) -> Preview:
        """What some replies would lead to. The real episode does not move."""
        end = self.state
        now = self.state.tick
        left = len(range(now, TICKS, self.hold))
        if not 1 <= len(plan) <= left:
            raise CourseError(
                f"The plan has {len(plan)} replies; it needs one or more, and {left} are left today."
            )
        for number, parsed in enumerate(map(self.parse, plan), 1):
            if parsed.action is None:
                raise CourseError(f"Reply {number} of the plan is invalid: {parsed.error}.")
            end = physics.advance(self.day, end, parsed.action, self.hold)
        temperatures = end.temperatures[now:]
        violations = sum(self.goal.outside(t) > 0 for t in temperatures)
        return Preview(end.cost - self.state.cost, violations, max(end.power[now:]), temperatures)

    def _prompt(self) -> str:
        prompt = text.prompt(self.task, self.readings(), self._hints)
        if self.task != "preview":
            return prompt
        lines = []
        for power in PREVIEWED:
            ahead = self.preview([f'{{"hvac_power_level": {power}, "thermal_charge_rate": 0}}'])
            end = ahead.temperatures[-1]
            room = text.room_word(end, self.goal.band) if self._hints else f"{end:.1f} C"
            lines.append(f"{power} {room} ${ahead.cost:.2f}")
        return f"preview: {', '.join(lines)}\n{prompt}"
