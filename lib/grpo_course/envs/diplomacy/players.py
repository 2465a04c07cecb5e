"""Scripted players. They see the board, and never another power's orders."""

import functools
import random
from collections.abc import Callable, Sequence

from grpo_course.envs.diplomacy.board import Position, legal_orders, neighbours, province

Player = Callable[[Position, str], list[str]]
MOVES = ("attack", "take", "approach", "wander")


def target(order: str) -> str:
    return order.removesuffix(" VIA").removesuffix(" H").split()[-1][:3]


def aim(position: Position, power: str, order: str) -> str:
    """One word for what an order tries to do."""
    verb = order.split()[2]
    place = order.removesuffix(" VIA").split()[-1]
    if verb != "-":
        return {"H": "hold", "S": "support", "C": "convoy"}[verb]
    if place[:3] in position.occupiers:
        return "wander" if position.occupiers[place[:3]] == power else "attack"
    if position.is_prize(place, power):
        return "take"
    onward = neighbours(f"{order[0]} {place}")
    free = any(position.is_prize(p, power) and p[:3] not in position.occupiers for p in onward)
    return "approach" if free else "wander"


@functools.lru_cache(maxsize=4096)
def menus(position: Position, power: str) -> dict[str, dict[str, str]]:
    """For each unit, one order for each aim that it has. Units go to different places if they can."""
    offered = {}
    used = set[str]()
    for unit in position.units_of(power):
        moves = [o for o in legal_orders(position)[unit] if o.split()[2] == "-" and not o.endswith("VIA")]
        first: dict[str, str] = {}
        for order in sorted(moves, key=lambda order: target(order) in used):
            first.setdefault(aim(position, power, order), order)
        offered[unit] = {name: first[name] for name in MOVES if name in first} | {"hold": f"{unit} H"}
        used |= set(map(target, first.values()))
    return offered


def teacher(position: Position, power: str) -> list[str]:
    """A beginner, with a beginner's two habits.

    It attacks any enemy in reach, which fails without support. And it never stands still, so it walks
    off a centre before the fall has made it its own.
    """
    return [next(iter(menu.values())) for menu in menus(position, power).values()]


def heuristic(position: Position, power: str) -> list[str]:
    """Stay on a prize, take an empty one, attack only with support, and otherwise draw near."""
    orders: dict[str, str] = {}
    legal = legal_orders(position)
    offered = menus(position, power)
    enemies = [unit for unit, owner in position.units if owner != power]
    contested = {place[:3] for unit in enemies for place in neighbours(unit)}

    def send(name: str) -> None:
        for unit in [unit for unit in offered if unit not in orders]:
            taken = set(map(target, orders.values()))
            moves = [o for o in legal[unit] if aim(position, power, o) == name and not o.endswith("VIA")]
            for order in sorted(moves, key=lambda order: target(order) in contested):
                support = f"S {unit} - {target(order)}"
                helper = next((u for u in offered if u not in orders and f"{u} {support}" in legal[u]), None)
                if target(order) in taken:
                    continue
                if name == "attack" and not (helper and position.is_prize(target(order), power)):
                    continue
                orders.update(
                    {unit: order} | ({helper: f"{helper} {support}"} if helper and name == "attack" else {})
                )
                break

    orders |= {unit: f"{unit} H" for unit in offered if position.is_prize(province(unit), power)}
    for name in ("take", "attack", "approach"):
        send(name)
    return [orders.get(unit, f"{unit} H") for unit in offered]


def with_noise(
    position: Position, power: str, orders: Sequence[str], noise: float, rng: random.Random
) -> list[str]:
    """Each unit's order is replaced, with chance `noise`, by one from its menu."""
    given = {province(order): order for order in orders}
    return [
        rng.choice(list(menu.values())) if rng.random() < noise else given.get(province(unit), menu["hold"])
        for unit, menu in menus(position, power).items()
    ]
