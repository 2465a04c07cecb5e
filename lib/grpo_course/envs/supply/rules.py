"""One round: goods leave and are paid for, customers are served, and only then do the goods arrive."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from grpo_course.envs.supply.season import PERISHABLE, PRICES, Network, Season, Shelf

DEPOT = "depot"
CENTRE = "centre"
OUTSIDE = "outside"
# Dollars a unit. RENT is for each night outside the depot, on a shelf or a truck, so no trip avoids it.
SHIPPING = 1
EXPRESS = 4
RENT = 2
STOCKOUT = 1
REBATE = 2
DISPOSAL = 1
OFFER_PRICE = 1
UNFAIRNESS = 20  # times the gap between the best- and worst-served warehouses' shares of orders filled
SPOILS = 5  # one in this many perishable units, each night outside the depot
MOST_TRUST = 2
HARDSHIP = 3
PARTS = ("delivered", "shipping", "compensation", "stockouts", "holding", "waste", "unfairness")

Move = tuple[str, str, str, int]  # (source, target, product, units)


@dataclass(frozen=True)
class State:
    """The network between two rounds. The last six fields describe the round that has just ended."""

    round: int
    depot: dict[str, int]
    stock: dict[Shelf, int]
    waiting: dict[Shelf, int]  # deferred orders
    trust: dict[str, int]
    priority: tuple[str, ...]  # the order in which the depot loads its trucks
    money: dict[str, int]  # the centre's, each warehouse's, and that of customers and carriers
    earned: int
    parts: dict[str, int]
    moves: tuple[Move, ...]
    sold: dict[Shelf, int]
    lost: dict[Shelf, int]
    spoiled: int
    news: tuple[str, ...]


def start(season: Season) -> State:
    net = season.network
    none = dict.fromkeys(net.shelves, 0)
    depot = dict.fromkeys(net.products, net.reserve * net.usual)
    trust = dict.fromkeys(net.warehouses, 0)
    money = dict.fromkeys((CENTRE, OUTSIDE, *net.warehouses), 0)
    return State(0, depot, season.opening, none, trust, net.warehouses, money, 0, {}, (), none, none, 0, ())


def needs(
    stock: Mapping[Shelf, int], waiting: Mapping[Shelf, int], forecast: Mapping[Shelf, int]
) -> dict[Shelf, int]:
    """Next round's forecast, less what this round should leave on the shelf. Below zero is a surplus."""
    return {s: n - max(0, stock[s] - waiting[s] - n) for s, n in forecast.items()}


def board(season: Season, state: State) -> tuple[dict[Shelf, int], dict[Shelf, int]]:
    """What warehouses publish: offers of half of each surplus, and requests for what they will lack."""
    if not season.network.deals:
        return {}, {}
    lack = needs(state.stock, state.waiting, season.forecasts[state.round])
    return {s: -n // 2 for s, n in lack.items() if n <= -2}, {s: n for s, n in lack.items() if n > 0}


def reward_range(net: Network) -> tuple[int, int]:
    """Bounds on one round's profit, whatever the action. Deferred orders can add half to a round's."""
    orders = net.most_orders * 3 // 2 if net.deals else net.most_orders
    costs = net.budget + RENT * net.room * len(net.shelves) + STOCKOUT * orders * len(net.products)
    if net.deals:
        costs += (REBATE - STOCKOUT) * (net.most_orders // 2) * len(net.products) + UNFAIRNESS
        costs += DISPOSAL * (net.room // SPOILS) * len(net.warehouses)
    return -costs, orders * sum(PRICES[product] for product in net.products)


def best_profit(season: Season) -> int:
    """A bound on the season's profit: every unit that could be sold, shipped once and held one night."""
    net = season.network
    from_depot = net.reserve * net.usual + sum(season.deliveries[:-2])
    profit = 0
    for product in net.products:
        ordered = sum(orders[w, product] for orders in season.orders for w in net.warehouses)
        at_hand = min(ordered, sum(season.opening[w, product] for w in net.warehouses))
        margin = PRICES[product] - SHIPPING - RENT
        profit += at_hand * PRICES[product] + min(ordered - at_hand, from_depot) * margin
    return profit


class Round:
    """Works on copies, so the state that it started from is left alone."""

    def __init__(self, season: Season, before: State) -> None:
        self.season = season
        self.net = season.network
        self.before = before
        self.depot = dict(before.depot)
        self.stock = dict(before.stock)
        self.trust = dict(before.trust)
        self.money = dict(before.money)
        self.arriving = dict.fromkeys(self.net.shelves, 0)
        self.parts = dict.fromkeys(PARTS, 0)
        self.moves: list[Move] = []
        self.news: list[str] = []

    def play(self, action: Mapping[str, Any]) -> State:
        """Each entry is cut to the stock, the shelf room and the budget that are left when its turn comes."""
        priority = tuple(dict.fromkeys((*action.get("priority_policy", ()), *self.before.priority)))
        self._replenish(action.get("central_replenishments", []), priority)
        self._match(action.get("offer_matches", []))
        self._transfer(action.get("inventory_transfers", []))

        due = {s: n + self.before.waiting[s] for s, n in self.season.orders[self.before.round].items()}
        sold = {s: min(n, self.stock[s]) for s, n in due.items()}
        self.stock = {s: n - sold[s] for s, n in self.stock.items()}
        for deal in action.get("coalition_deals", []):
            self._pool(deal, due, sold)
        waiting = self._defer(action.get("defer_orders", []), due, sold)
        lost = {s: n - sold[s] - waiting[s] for s, n in due.items()}
        self._pay("delivered", OUTSIDE, -sum(PRICES[p] * n for (_, p), n in sold.items()))
        self._pay("stockouts", OUTSIDE, STOCKOUT * sum(lost.values()) + REBATE * sum(waiting.values()))
        if self.net.deals:
            self.parts["unfairness"] = -self._unfairness(due, sold)

        spoiled = self._night()
        return State(
            self.before.round + 1, self.depot, self.stock, waiting, self.trust, priority, self.money,
            self.before.earned + sum(self.parts.values()),
            self.parts, tuple(self.moves), sold, lost, spoiled, tuple(self.news),
        )  # fmt: skip

    def _replenish(self, entries: list[dict[str, Any]], priority: tuple[str, ...]) -> None:
        for entry in sorted(entries, key=lambda entry: priority.index(entry["warehouse"])):
            product = entry.get("product", self.net.products[0])
            units = min(entry["units"], self.depot[product])
            self.depot[product] -= self._send(DEPOT, entry["warehouse"], product, units, 0)

    def _match(self, entries: list[dict[str, Any]]) -> None:
        """An offer is a promise: the warehouse can't refuse, but a match can't exceed either posting."""
        offers, requests = board(self.season, self.before) if entries else ({}, {})
        for entry in entries:
            source = (entry["source"], entry["product"])
            target = (entry["target"], entry["product"])
            if source in offers and target in requests:
                units = min(entry["units"], offers[source], requests[target])
                units = self._send(entry["source"], *target, units, OFFER_PRICE)
                self.stock[source] -= units
                offers[source] -= units
                requests[target] -= units
            else:
                self.news.append(f"no {entry['product']} match from {entry['source']} to {entry['target']}")

    def _transfer(self, entries: list[dict[str, Any]]) -> None:
        for entry in entries:
            source = entry["source"]
            product = entry["product"]
            price = entry["compensation"]
            shelf = source, product
            units = min(entry["units"], self._fits((entry["target"], product), price), self.stock[shelf])
            hard = self.stock[shelf] - units < self.season.forecasts[self.before.round][shelf]
            if units and self._agree([source], price - HARDSHIP * hard, f"${price} a unit for {product}"):
                self.stock[shelf] -= self._send(source, entry["target"], product, units, price)

    def _pool(self, deal: dict[str, Any], due: dict[Shelf, int], sold: dict[Shelf, int]) -> None:
        """For a fee each, members fill each other's orders at once from what their own customers left."""
        members = deal["members"]
        product = deal["product"]
        fee = deal["compensation"]
        if fee * len(members) > self._budget() or not self._agree(members, fee, f"${fee} to pool {product}"):
            return
        for member in members:
            self._pay("compensation", member, fee)
        for target in members:
            for source in members:
                short = due[target, product] - sold[target, product]
                if units := min(short, self.stock[source, product], self._budget() // EXPRESS):
                    self.stock[source, product] -= units
                    sold[target, product] += units
                    self._pay("shipping", OUTSIDE, EXPRESS * units)
                    self.moves.append((source, target, product, units))

    def _defer(
        self, entries: list[dict[str, Any]], due: dict[Shelf, int], sold: dict[Shelf, int]
    ) -> dict[Shelf, int]:
        """Half of a shelf's unfilled new orders wait one round, for a rebate. None waits twice."""
        waiting = dict.fromkeys(due, 0)
        new = self.season.orders[self.before.round]
        for entry in entries:
            shelf = entry["warehouse"], entry["product"]
            waiting[shelf] = min(new[shelf], due[shelf] - sold[shelf]) // 2
        return waiting

    def _unfairness(self, due: dict[Shelf, int], sold: dict[Shelf, int]) -> int:
        shares = []
        for w in self.net.warehouses:
            wanted = sum(due[w, p] for p in self.net.products)
            shares.append(sum(sold[w, p] for p in self.net.products) / wanted if wanted else 1.0)
        return round(UNFAIRNESS * (max(shares) - min(shares)))

    def _night(self) -> int:
        """Trucks arrive, rent is paid, and some perishables spoil. Returns how many did."""
        spoiled = 0
        for shelf, units in self.arriving.items():
            held = self.stock[shelf] + units
            bad = held // SPOILS if shelf[1] == PERISHABLE else 0
            self._pay("holding", shelf[0], RENT * held)
            self.stock[shelf] = held - bad
            spoiled = spoiled + bad
        self._pay("waste", OUTSIDE, DISPOSAL * spoiled)
        self.depot = {p: n + self.season.deliveries[self.before.round] for p, n in self.depot.items()}
        return spoiled

    def _agree(self, warehouses: list[str], price: int, terms: str) -> bool:
        """Each asks its greed less its trust. A low bid loses trust, and a generous deal gains it."""
        asks = {w: max(1, self.season.greed[w] - self.trust[w]) for w in warehouses}
        refusers = [w for w, ask in asks.items() if price < ask]
        for w in refusers or warehouses:
            change = -1 if refusers else int(price > asks[w])
            self.trust[w] = max(-MOST_TRUST, min(MOST_TRUST, self.trust[w] + change))
        self.news.append(
            f"{' and '.join(refusers or warehouses)} {'refused' if refusers else 'took'} {terms}"
        )
        return not refusers

    def _send(self, source: str, target: str, product: str, units: int, price: int) -> int:
        """Load as many of the units as fit, pay for them, and say how many that was."""
        if units := min(units, self._fits((target, product), price)):
            self.arriving[target, product] += units
            self.moves.append((source, target, product, units))
            self._pay("shipping", OUTSIDE, SHIPPING * units)
            if price:
                self._pay("compensation", source, price * units)
        return units

    def _fits(self, shelf: Shelf, price: int) -> int:
        room = self.net.room - self.stock[shelf] - self.arriving[shelf]
        return min(room, self._budget() // (SHIPPING + price))

    def _budget(self) -> int:
        return self.net.budget + self.parts["shipping"] + self.parts["compensation"]

    def _pay(self, part: str, payee: str, dollars: int) -> None:
        self.parts[part] -= dollars
        self.money[CENTRE] -= dollars
        self.money[payee] += dollars
