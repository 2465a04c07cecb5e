"""Split a large action into turns: the supply network, one shelf at a time.

    grpo-course run examples/supply_by_shelf.py:ByShelf --task cooperative --set step_weight=1 --out DIR

A round of `cooperative` is a reply of hundreds of tokens, with one reward for all 16 shelves. Here each shelf
is a turn, with a prompt of one line. The replies of a group then differ in one decision, and what the model
learns for one shelf serves them all. After the last shelf, the orders are played as one round, so the rules,
the seasons and the score are the network's own.
"""

import copy
import json
from collections import defaultdict
from typing import Any, Literal, Self

import grpo_course as course
from grpo_course.envs.supply import SupplyEnv
from grpo_course.envs.supply.actions import MOST_DEALS, shipment
from grpo_course.envs.supply.season import Shelf

FEE = 4  # dollars to each member of a pool, which is the most that one asks at first
MUCH = 4  # units


class Decision(course.Action):
    units: Literal[0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
    deal: Literal["none", "defer", "pool"]


class ByShelf(course.Env):
    name = "supply-by-shelf"
    tasks = SupplyEnv.tasks
    action_schema = Decision
    system_prompt = (
        'You stock a shelf, for profit. Reply in JSON: the "units" to ship, which arrive next round, and a '
        '"deal" for orders that it can\'t fill now: defer them, pool stock with another shelf, or none.'
    )

    def __init__(self, task: str | None = None) -> None:
        super().__init__(task)
        self.supply = SupplyEnv(self.task)
        self.network = self.supply.network
        self.shelves = self.network.shelves
        self.kinds = ("defer", "pool") if self.network.deals else ()
        self.reward_range = self.supply.reward_range
        self.horizon = 2 * len(self.shelves) - 1  # this round's profit and the next one's count for a reply

    def reset(self, seed: int) -> str:
        self.supply.reset(seed)
        self._begin_round()
        return self._prompt()

    def reply_schema(self) -> dict[str, Any] | None:
        return course.narrow(super().reply_schema(), deal=self._open_deals())

    def step(self, reply: str) -> course.Step:
        parsed = self.parse(reply)
        if parsed.action and parsed.action["deal"] not in self._open_deals():
            parsed = course.Parsed(None, ("unavailable",), "that deal is not open in this round")
        decision = parsed.action or {"units": 0, "deal": "none"}
        self.units += (decision["units"],)
        self.deals += (decision["deal"],)
        if len(self.units) < len(self.shelves):
            return course.Step.of(parsed, self._prompt(), 0.0, False)
        played = self.supply.step(json.dumps(self._orders()))
        if played.done:
            return course.Step.of(parsed, played.prompt, played.reward, True)
        self._begin_round()
        return course.Step.of(parsed, self._prompt(), played.reward, False)

    def score(self) -> float:
        return self.supply.score()

    def fork(self) -> Self:
        fork = copy.copy(self)  # a step changes nothing else in place
        fork.supply = self.supply.fork()
        return fork

    def blind_plans(self) -> list[list[dict[str, Any]]]:
        """The network's own timetables, with each of the deals."""
        timetables = dict.fromkeys(
            tuple(entry["units"] for orders in plan for entry in orders["central_replenishments"])
            for plan in self.supply.blind_plans()
        )
        deals = ("none", *self.kinds)
        return [[{"units": n, "deal": deal} for n in units] for units in timetables for deal in deals]

    def _begin_round(self) -> None:
        self.now = self.supply.readings()
        self.units: tuple[int, ...] = ()
        self.deals: tuple[str, ...] = ()

    def _open_deals(self) -> list[str]:
        """Each list of the network's action has a limit."""
        return ["none", *(deal for deal in self.kinds if self.deals.count(deal) < MOST_DEALS)]

    def _prompt(self) -> str:
        """It names no shelf and no round, so prompts repeat, and a test computes each only once."""
        shelf = self.shelves[len(self.units)]
        now = self.now
        if now.round == self.network.rounds:
            return "last round"
        line = f"{now.words[shelf]}: has {now.stock[shelf] - now.waiting[shelf]}, sells {now.forecast[shelf]}"
        if self.kinds and self._spare(self._partner(shelf)) >= MUCH:
            return f"{line}; another has plenty"
        return line

    def _spare(self, shelf: Shelf) -> int:
        return self.now.stock[shelf] - self.now.waiting[shelf] - self.now.forecast[shelf]

    def _partner(self, shelf: Shelf) -> Shelf:
        """The other shelf of this product that has most to spare."""
        return max((s for s in self.shelves if s[1] == shelf[1] and s != shelf), key=self._spare)

    def _orders(self) -> dict[str, Any]:
        orders = defaultdict[str, list[dict[str, Any]]](list)
        for shelf, units, deal in zip(self.shelves, self.units, self.deals, strict=True):
            warehouse, product = shelf
            orders["central_replenishments"].append(shipment(self.network, warehouse, product, units))
            if deal == "defer":
                orders["defer_orders"].append({"warehouse": warehouse, "product": product})
            elif deal == "pool":
                members = [warehouse, self._partner(shelf)[0]]
                orders["coalition_deals"].append(
                    {"members": members, "product": product, "compensation": FEE}
                )
        return orders
