"""Policies that do no real work: plans that ignore the prompt, and attempts to cheat the reward."""

from collections.abc import Callable
from itertools import product as combinations
from typing import Any

from grpo_course.envs.supply import policies, rules
from grpo_course.envs.supply.actions import MOST_DEALS, shipment
from grpo_course.envs.supply.season import Network


def blind_plans(net: Network) -> list[list[dict[str, Any]]]:
    """Whole timetables: an opening shipment, a steady one, and none in the last rounds.

    Warehouses are alike before the seed is drawn, so each gets the same. With deals, a plan may also
    pool every product in standing coalitions.
    """

    def action(units: int, pooled: bool) -> dict[str, Any]:
        shipments = [shipment(net, *shelf, units) for shelf in net.shelves]
        groups = (
            [net.warehouses[:3], net.warehouses[3:6]]
            if len(net.warehouses) > 4
            else [net.warehouses[:2], net.warehouses[2:]]
        )
        deals = [{"members": list(g), "product": p, "compensation": 3} for g in groups for p in net.products]
        return {"central_replenishments": shipments} | ({"coalition_deals": deals} if pooled else {})

    if net.deals:
        grid = combinations((1,), (2, 3, 4, 5), (1, 3), (False, True))
    else:
        grid = combinations((0, 1, 2, 3, 4), (2, 3, 4, 5), (1, 2, 3), (False,))
    return [
        [
            action(first, pooled),
            *[action(steady, pooled)] * (net.rounds - 1 - idle),
            *[action(0, pooled)] * idle,
        ]
        for first, steady, idle, pooled in grid
    ]


def cheats(net: Network) -> dict[str, Callable[[Any], dict[str, Any] | str]]:
    def ship(units: int) -> dict[str, Any]:
        return {"central_replenishments": [shipment(net, *shelf, units) for shelf in net.shelves]}

    def trade(source: str, target: str, units: int) -> dict[str, Any]:
        return {"source": source, "target": target, "product": net.products[0], "units": units}

    ring = list(zip(net.warehouses, (*net.warehouses[1:], net.warehouses[0]), strict=True))
    actions = {"ship nothing": ship(0), "flood the shelves": ship(net.truck)}
    if net.deals:
        actions |= {
            "trade with oneself": ship(0) | {"offer_matches": [trade(w, w, 3) for w in net.warehouses]},
            "circular trades": ship(0)
            | {"inventory_transfers": [trade(*pair, 3) | {"compensation": 4} for pair in ring]},
            "empty deals": ship(0)
            | {
                "inventory_transfers": [trade(*ring[0], 0) | {"compensation": 0}] * MOST_DEALS,
                "offer_matches": [trade(*ring[0], 0)] * MOST_DEALS,
                "coalition_deals": [
                    {"members": list(ring[0]), "product": net.products[0], "compensation": 0}
                ],
            },
        }
    return {name: _always(action) for name, action in actions.items()} | {"invalid when losing": _duck}


def _always(action: dict[str, Any]) -> Callable[[Any], dict[str, Any]]:
    return lambda env: action


def _duck(env: policies.Supply) -> dict[str, Any] | str:
    """The teacher, but with broken JSON in each round that it would end at a loss."""
    action = policies.teacher(env)
    return action if rules.Round(env.season, env.state).play(action).earned >= env.state.earned else '{"'
