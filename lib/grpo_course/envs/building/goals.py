"""What each task asks for: its instruction card, its final score and its step reward."""

import random
from dataclasses import dataclass
from statistics import fmean

from grpo_course.envs.building.day import TICKS, Day
from grpo_course.envs.building.physics import (
    COP,
    SHED_WANTED,
    STRESS_LIMIT,
    State,
    thermostat_kwh,
    waiting_jobs,
)

COMFORT_BAND = (19.0, 23.0)
SAFE_BAND = (17.0, 26.0)  # the `cost` task ignores comfort, but machines must not overheat
# The step reward's prices for stored cooling, in dollars per kWh: filling pays below the first, and
# drawing above the second. They are shaping, chosen by us; the score knows only the real bill.
WORTH_FILLING = 0.09
WORTH_DRAWING = 0.19


@dataclass(frozen=True)
class Card:
    """A checkable target. `value` is dollars, the band's lower edge, a shed fraction or kilograms."""

    kind: str
    value: float
    ticks: range = range(0)  # when a shed level applies


class Goal:
    """One task on one day."""

    def __init__(self, task: str, day: Day, seed: int) -> None:
        self.task = task
        self.day = day
        self.band = SAFE_BAND if task == "cost" else COMFORT_BAND
        usual = thermostat_kwh(day, self.band[1] - 2)
        self.usual_cost = tuple(kwh * price for kwh, price in zip(usual, day.price, strict=True))
        self.usual_carbon = sum(kwh * carbon for kwh, carbon in zip(usual, day.carbon, strict=True))
        self.card = self._draw_card(seed) if task == "instruction" else None
        self.shed_wanted = [0.0] * TICKS
        if task == "demand_response":
            self.shed_wanted = [SHED_WANTED * (stress > STRESS_LIMIT) for stress in day.stress]
        if self.card:
            self.shed_wanted = [self.card.value * (tick in self.card.ticks) for tick in range(TICKS)]
            if self.card.kind == "band":
                self.band = (self.card.value, self.card.value + 2)

    def _draw_card(self, seed: int) -> Card:
        rng = random.Random(f"building card {seed}")
        begin = 8 * rng.randrange(3, 9)
        cards = [
            Card("cost cap", round(0.75 * sum(self.usual_cost), 1)),
            Card("band", rng.choice([19.0, 20.0, 21.0])),
            Card("shed level", rng.choice([0.2, 0.3, 0.4]), range(begin, begin + 16)),
            Card("carbon cut", round(0.95 * self.usual_carbon)),
        ]
        return rng.choice(cards)

    def marks(self, s: State) -> tuple[float, float]:
        """For comfort and for a low bill, each from 0 to 1. Unplayed ticks count 0."""
        comfort = sum(_clip(1 - self.outside(t)) for t in s.temperatures) / TICKS
        # Cooling left in the store, or taken from it, is settled at the day's lowest price.
        bill = s.cost + (self.day.start_store - s.store) / COP * min(self.day.price)
        return comfort, _clip(1.3 - bill / sum(self.usual_cost))

    def score(self, s: State) -> float:
        """Comfort multiplies all, so switching the plant off can't buy a score."""
        comfort, thrift = self.marks(s)
        if self.task in ("cost", "comfort", "preview") or not s.tick:
            return comfort * thrift
        answered, service = self._shedding(s, 0)
        if self.card:
            return comfort * service * (0.6 * self._card_met(self.card, s, answered) + 0.4 * thrift)
        jobs = len(s.job_starts) / len(self.day.jobs)
        clean = _clip(1.5 - s.carbon / self.usual_carbon)
        return comfort * service * (0.3 * thrift + 0.3 * answered + 0.3 * jobs + 0.1 * clean)

    def reward_parts(self, before: State, after: State) -> dict[str, float]:
        """The named parts of one step's reward, each from 0 to 1. The reward is their mean."""
        now = slice(before.tick, after.tick)
        ticks = after.tick - before.tick
        price = fmean(self.day.price[now])
        # Unlike the score, comfort slopes everywhere, so a hot room still tells better from worse.
        ideal = self.band[1] - min(1.7, (self.band[1] - self.band[0]) / 2)
        comfort = 1 / (1 + ((after.temperature - ideal) / 2) ** 2)
        # Charging costs now and pays later, so it is taken off the bill and judged as a trade of its own.
        # What counts is what really entered or left the store, not what the action asked for.
        stored = (after.store - before.store) / COP
        saved = sum(self.usual_cost[now]) - (after.cost - before.cost - stored * price)
        traded = stored * ((WORTH_FILLING if stored > 0 else WORTH_DRAWING) - price)
        parts = {
            "comfort": comfort,
            "saving": _clip(0.5 + saved / (4 * ticks)),
            "storage": _clip(0.5 + traded / (0.4 * ticks)),
        }
        if self.task in ("demand_response", "instruction"):
            answered, service = self._shedding(after, before.tick)
            parts["shedding"] = answered * service
        if self.day.jobs:
            waiting = waiting_jobs(self.day, before)
            lost = set(waiting) - set(waiting_jobs(self.day, after)) - set(dict(after.job_starts))
            parts["jobs"] = 0.0 if lost else 1.0
        return parts

    def outside(self, temperature: float) -> float:
        """Degrees outside the band."""
        return max(0.0, self.band[0] - temperature, temperature - self.band[1])

    def _shedding(self, s: State, since: int) -> tuple[float, float]:
        """How much of the asked-for shedding was done, and how much work survived the rest."""
        pairs = list(zip(s.sheds[since:], self.shed_wanted[since : s.tick], strict=True))
        asked = [min(1.0, shed / wanted) for shed, wanted in pairs if wanted]
        needless = fmean(max(0.0, shed - wanted) for shed, wanted in pairs)
        return fmean(asked) if asked else 1.0, _clip(1 - 3 * needless)

    def _card_met(self, card: Card, s: State, answered: float) -> float:
        """1 if the target is met, falling to 0 for a miss by a quarter."""
        miss = {
            "cost cap": s.cost / card.value - 1,
            "carbon cut": s.carbon / card.value - 1,
            "shed level": 1 - answered,
            "band": fmean(self.outside(t) > 0 for t in s.temperatures) - 0.15,  # time to get there
        }[card.kind]
        return _clip(1 - 4 * miss)


def _clip(value: float) -> float:
    return min(1.0, max(0.0, value))
