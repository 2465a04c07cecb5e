"""Scripted players. All but `planner` read only what the prompt shows."""

from collections.abc import Mapping
from typing import Any, Protocol

from grpo_course.envs.supply.actions import MOST_DEALS, shipment
from grpo_course.envs.supply.rules import State
from grpo_course.envs.supply.season import PERISHABLE, Network, Season, Shelf
from grpo_course.envs.supply.text import Readings

TEACHER = {"short": 9, "low": 9, "fair": 6, "full": 0}
# The heuristic's bid in dollars, and the fewest units that it pools or transfers; tuned on validation seeds.
FEE = 4
FEWEST_POOLED = 5
FEWEST_TRANSFERRED = 2


class Supply(Protocol):
    """What the scripts need of the environment."""

    network: Network
    season: Season
    state: State

    def readings(self) -> Readings: ...


def noop(env: Supply) -> dict[str, Any]:
    return {"central_replenishments": []}


def reactive(env: Supply) -> dict[str, Any]:
    """Waits until a shelf can't meet this round's forecast, then sends two rounds' worth."""
    r = env.readings()
    return _ship(env.network, r, {s: 2 * n if r.stock[s] < n else 0 for s, n in r.forecast.items()})


def teacher(env: Supply) -> dict[str, Any]:
    """A first attempt: it reads each shelf's word, but fears running out, and sends too much."""
    return by_word(env, TEACHER)


def by_word(env: Supply, table: Mapping[str, int]) -> dict[str, Any]:
    """Send each shelf the units that `table` gives for its stock word."""
    r = env.readings()
    return _ship(env.network, r, {shelf: table[word] for shelf, word in r.words.items()})


def heuristic(env: Supply) -> dict[str, Any]:
    """Tops each shelf up to its forecast, and covers what it can of the rest with deals."""
    r = env.readings()
    plenty = env.network.supply >= 1
    return _top_up(env.network, r, r.forecast, r.forecast, safety=int(plenty))


def planner(env: Supply) -> dict[str, Any]:
    """The ceiling: the heuristic's method, given the true orders of this round and the next."""
    orders = env.season.orders
    now = env.state.round
    return _top_up(env.network, env.readings(), orders[now], orders[min(now + 1, len(orders) - 1)], 0)


def _ship(net: Network, r: Readings, units: Mapping[Shelf, int]) -> dict[str, Any]:
    entries = [shipment(net, *s, min(net.truck, units[s]), r.words[s]) for s in net.shelves]
    return {"central_replenishments": entries}


def _top_up(
    net: Network, r: Readings, now: Mapping[Shelf, int], then: Mapping[Shelf, int], safety: int
) -> dict[str, Any]:
    """Plan for `now` orders in this round and `then` in the next."""
    left = {s: r.stock[s] - r.waiting[s] - now[s] for s in net.shelves}  # below zero: unfilled orders
    last = r.round == net.rounds
    others = {}
    if net.deals:
        others["coalition_deals"] = _coalitions(net, left)
    want = {s: 0 if last else then[s] - max(0, left[s]) for s in net.shelves}
    if net.deals and not last:
        others |= _trades(r, want)
        plenty = {p: r.depot[p] > sum(max(0, want[w, p]) for w in net.warehouses) for p in net.products}
        short = sorted((s for s in net.shelves if left[s] < 0 and plenty[s[1]]), key=left.__getitem__)
        others["defer_orders"] = [{"warehouse": w, "product": p} for w, p in short[:MOST_DEALS]]
        for shelf in short[:MOST_DEALS]:
            want[shelf] += -left[shelf] // 2

    units: dict[Shelf, int] = {}
    for product in net.products:
        extra = safety if r.round < net.rounds - 1 else 0
        sizes = {w: max(0, want[w, product] + extra) for w in net.warehouses}
        if product == PERISHABLE and not last:
            sizes = {w: n and n + then[w, product] // 5 for w, n in sizes.items()}
        while sum(sizes.values()) > r.depot[product]:  # cut where the next unit is least sure to sell
            sizes[
                max(
                    (w for w in sizes if sizes[w]),
                    key=lambda w: (sizes[w] - want[w, product], -then[w, product]),
                )
            ] -= 1
        units |= {(w, product): n for w, n in sizes.items()}
    return _ship(net, r, units) | others


def _coalitions(net: Network, left: dict[Shelf, int]) -> list[dict[str, Any]]:
    """Pair the shelf that will run shortest with the one that has most to spare, and update `left`."""
    deals = []
    for product in net.products:
        ranked = sorted(((w, product) for w in net.warehouses), key=left.__getitem__)
        for short, spare in zip(ranked[:2], ranked[::-1], strict=False):
            if (units := min(-left[short], left[spare])) >= FEWEST_POOLED:
                deals.append({"members": [short[0], spare[0]], "product": product, "compensation": FEE})
                left[short] += units
                left[spare] -= units
    return deals


def _trades(r: Readings, want: dict[Shelf, int]) -> dict[str, Any]:
    """Move surpluses to where they are wanted: by an offer first, then by a bid. Updates `want`."""
    matches: list[dict[str, Any]] = []
    transfers: list[dict[str, Any]] = []
    for source, offered in r.offers.items():
        target = max((s for s in want if s[1] == source[1]), key=want.__getitem__)
        trade = {"source": source[0], "target": target[0], "product": source[1]}
        matched = min(offered, r.requests.get(target, 0), -want[source], want[target])
        if matched > 0 and len(matches) < MOST_DEALS:
            matches.append(trade | {"units": matched})
            want[source] += matched
            want[target] -= matched
        rest = min(-want[source] - r.forecast[source], want[target])
        if rest >= FEWEST_TRANSFERRED and len(transfers) < MOST_DEALS:
            transfers.append(trade | {"units": rest, "compensation": FEE})
            want[source] += rest
            want[target] -= rest
    return {"offer_matches": matches, "inventory_transfers": transfers}
