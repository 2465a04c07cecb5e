"""What a policy may see, and the words that the model reads it in."""

from dataclasses import dataclass

from grpo_course.envs.supply import rules
from grpo_course.envs.supply.actions import MOST_COMPENSATION, MOST_DEALS, MOST_MEMBERS
from grpo_course.envs.supply.season import PERISHABLE, PRICES, Network, Season, Shelf

WORDS = ("short", "low", "fair", "full")


@dataclass(frozen=True)
class Readings:
    """All that the prompt shows. Orders, greed and trust are not among it."""

    round: int  # from 1
    depot: dict[str, int]
    delivery: int
    stock: dict[Shelf, int]
    forecast: dict[Shelf, int]
    waiting: dict[Shelf, int]
    words: dict[Shelf, str]
    offers: dict[Shelf, int]
    requests: dict[Shelf, int]
    priority: tuple[str, ...]
    news: tuple[str, ...]


def read(season: Season, s: rules.State) -> Readings:
    forecast = season.forecasts[s.round]
    delivery = season.deliveries[s.round]
    words = {shelf: stock_word(n) for shelf, n in rules.needs(s.stock, s.waiting, forecast).items()}
    offers, requests = rules.board(season, s)
    return Readings(
        s.round + 1,
        s.depot,
        delivery,
        s.stock,
        forecast,
        s.waiting,
        words,
        offers,
        requests,
        s.priority,
        s.news,
    )


def stock_word(need: int) -> str:
    """How a shelf stands, given the units that it is expected to lack next round."""
    return "short" if need >= 7 else "low" if need >= 4 else "fair" if need >= 1 else "full"


def system_prompt(net: Network) -> str:
    if not net.deals:
        return (
            f"You ship rice from a depot to two warehouses. It arrives next round. "
            f"A sale earns ${PRICES['rice']}. "
            f"A unit costs ${rules.SHIPPING} to ship and ${rules.RENT} a night to hold. "
            'Reply in JSON: "central_replenishments", a list with each "warehouse", '
            f'its "stock" word, and the "units" to ship, 0 to {net.truck}.'
        )
    prices = ", ".join(f"{product} ${PRICES[product]}" for product in net.products)
    return f"""You run a depot and {len(net.warehouses)} warehouses, for profit. A sale earns: {prices}.
Goods that you send arrive next round. \
A unit costs ${rules.SHIPPING} to ship and ${rules.RENT} a night to hold. \
A shelf holds {net.room}. Each night 1 in {rules.SPOILS} units of {PERISHABLE} spoils. \
A lost order costs ${rules.STOCKOUT}, and serving warehouses unevenly costs up to ${rules.UNFAIRNESS}. \
You may spend ${net.budget} a round on shipping and compensation.
Reply with one JSON object of lists. Only the first is required. Units are 0 to {net.truck}, compensation is \
0 to {MOST_COMPENSATION}, and a list of trades, deferrals or deals holds up to {MOST_DEALS}.
"central_replenishments": "warehouse", "product", "units". You may note the "stock" word before the units.
"inventory_transfers": "source", "target", "product", "units", "compensation" a unit. The source may refuse.
"offer_matches": "source", "target", "product", "units". Joins an offer to a request, \
for ${rules.OFFER_PRICE} a unit.
"priority_policy": names of warehouses that the depot loads first from now on.
"defer_orders": "warehouse", "product". Half of its unfilled orders wait a round, for ${rules.REBATE} each.
"coalition_deals": 2 to {MOST_MEMBERS} "members", "product", "compensation" a member. If all agree, \
they fill each other's orders this round, for ${rules.EXPRESS} a unit."""


def prompt(net: Network, r: Readings) -> str:
    """The starter's lines begin as the reply's entries do, so that a small model can copy the right word."""
    clock = f"round {r.round} of {net.rounds}"
    if not net.deals:
        lines = [
            f'"{s[0]}", "stock": "{r.words[s]}", has {r.stock[s]}, sells {r.forecast[s]}' for s in net.shelves
        ]
        return "\n".join([f"{clock}, depot {r.depot['rice']}", *lines])

    def postings(units: dict[Shelf, int]) -> str:
        return ", ".join(f"{w} {p} {n}" for (w, p), n in units.items() if n) or "none"

    def shelves(w: str) -> str:
        return ", ".join(f"{p} {r.stock[w, p]}/{r.forecast[w, p]} {r.words[w, p]}" for p in net.products)

    depot = ", ".join(f"{product} {units}" for product, units in r.depot.items())
    lines = [
        clock,
        f"depot: {depot}; {r.delivery} of each come tonight",
        "stock/forecast of orders:",
        *(f"{w}: {shelves(w)}" for w in net.warehouses),
        f"deferred orders: {postings(r.waiting)}",
        f"offers: {postings(r.offers)}",
        f"requests: {postings(r.requests)}",
        f"priority: {', '.join(r.priority)}",
        f"last round: {'; '.join(r.news) or 'no deals'}",
    ]
    return "\n".join(lines)
