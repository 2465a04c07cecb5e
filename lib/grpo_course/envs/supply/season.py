"""The tasks, and all that a seed fixes before the first round: demand, deliveries and hidden incentives."""

import random
from dataclasses import dataclass
from functools import cached_property

Shelf = tuple[str, str]  # (warehouse, product)

WAREHOUSES = ("north", "south", "east", "west", "port", "hill", "lake")
PRICES = {"rice": 7, "soap": 8, "tools": 10, "milk": 9}
PERISHABLE = "milk"
USUAL_DEMAND = 5  # a shelf's mean orders in a round
SURGE = 1.4
SHOCK_ROUNDS = 6


@dataclass(frozen=True)
class Network:
    """One task's sizes and settings."""

    warehouses: tuple[str, ...]
    products: tuple[str, ...]
    rounds: int
    reserve: int  # the depot's opening stock, in rounds of usual demand
    supply: float  # its delivery each round, as a share of usual demand
    drift: float = 0.15  # the chance, each round, that a shelf's share of the customers changes
    scatter: int = 2  # how far orders may fall from the forecast
    shocks: bool = False  # one spell with no deliveries, and one of high demand
    deals: bool = True  # whether the other five lists, and fairness, are in play
    truck: int = 20  # the most units in one entry
    room: int = 30  # the most units on one shelf

    @cached_property
    def shelves(self) -> tuple[Shelf, ...]:
        return tuple((warehouse, product) for warehouse in self.warehouses for product in self.products)

    @property
    def usual(self) -> int:
        """The whole network's mean orders for one product in a round."""
        return USUAL_DEMAND * len(self.warehouses)

    @property
    def most_orders(self) -> int:
        """A bound on new orders for one product in a round. Each forecast may be rounded up by a half."""
        return int(self.usual * (SURGE if self.shocks else 1) + len(self.warehouses) * (self.scatter + 0.5))

    @property
    def budget(self) -> int:
        """The most that the centre may spend on shipping and compensation in a round."""
        return 15 * len(self.shelves) if self.deals else self.truck * len(self.shelves)


NETWORKS = {
    "starter": Network(WAREHOUSES[:2], ("rice",), 8, 9, 0.0, scatter=1, deals=False, truck=9, room=22),
    "cooperative": Network(WAREHOUSES[:4], tuple(PRICES), 25, 3, 1.0),
    "scarcity": Network(WAREHOUSES[:5], tuple(PRICES), 30, 2, 0.7),
    "crisis": Network(WAREHOUSES, tuple(PRICES), 40, 2, 0.85, drift=0.2, shocks=True),
}


@dataclass(frozen=True)
class Season:
    """An episode's future. No action changes it, so every reply of a group meets the same customers."""

    network: Network
    opening: dict[Shelf, int]
    forecasts: tuple[dict[Shelf, int], ...]  # by round; the centre sees the present one
    orders: tuple[dict[Shelf, int], ...]  # by round; never shown
    deliveries: tuple[int, ...]  # by round: units of each product that reach the depot that night
    greed: dict[str, int]  # what each warehouse asks for its help, before trust; never shown


def make_season(network: Network, seed: int) -> Season:
    """A product's total demand is steady, but its customers drift from one warehouse to another."""
    rng = random.Random(f"supply {seed}")
    pulls = (1, 2, 4, 8)
    outage, surge = (_spell(network, rng) for _ in range(2))
    pull = {shelf: rng.choice(pulls) for shelf in network.shelves}
    forecasts = []
    orders = []
    for now in range(network.rounds):
        total = network.usual * (SURGE if now in surge else 1)
        sums = {p: sum(pull[w, p] for w in network.warehouses) for p in network.products}
        forecast = {(w, p): round(total * pull[w, p] / sums[p]) for w, p in network.shelves}
        forecasts.append(forecast)
        orders.append(
            {s: max(0, n + round(rng.uniform(-1, 1) * network.scatter)) for s, n in forecast.items()}
        )
        pull = {s: rng.choice(pulls) if rng.random() < network.drift else n for s, n in pull.items()}
    return Season(
        network,
        opening={shelf: n + rng.randint(0, 6) for shelf, n in forecasts[0].items()},
        forecasts=tuple(forecasts),
        orders=tuple(orders),
        deliveries=tuple(
            0 if now in outage else round(network.supply * network.usual) for now in range(network.rounds)
        ),
        greed={warehouse: rng.randint(1, 4) for warehouse in network.warehouses},
    )


def _spell(network: Network, rng: random.Random) -> range:
    if not network.shocks:
        return range(0)
    first = rng.randrange(3, network.rounds - SHOCK_ROUNDS)
    return range(first, first + SHOCK_ROUNDS)
