"""The form of a reply for each task, and random replies of that form."""

import functools
import random
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, create_model, model_validator

from grpo_course.core.env import Action
from grpo_course.core.schemas import one_of_each
from grpo_course.envs.supply.season import Network

UNITS = (0, 3, 6, 9)  # the values that exploration tries
MOST_DEALS = 8
MOST_MEMBERS = 3
MOST_COMPENSATION = 9


class Entry(Action):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="after")
    def _not_with_oneself(self) -> Self:
        fields = vars(self)
        parties = [fields["source"], fields["target"]] if "source" in fields else fields.get("members", [])
        if len(set(parties)) < len(parties):
            raise ValueError("a warehouse can't trade with itself")
        return self


@functools.cache
def schema(net: Network) -> type[Action]:
    """Only this network's names are legal, and every number and list has a limit."""
    literal: Any = Literal
    warehouse = literal[net.warehouses]
    product = literal[net.products]
    units, dollars = (Annotated[int, Field(ge=0, le=most)] for most in (net.truck, MOST_COMPENSATION))
    # A note, which changes nothing. Naming the word just before acting on it helps a small model to learn.
    note = (str, Field("", exclude=True))

    def entry(name: str, /, **fields: Any) -> Any:
        specs: dict[str, Any] = {k: v if v is note else (v, ...) for k, v in fields.items()}
        return create_model(name, __base__=Entry, **specs)

    def some(item: Any, most: int, least: int = 0) -> Any:
        return Annotated[list[item], Field(min_length=least, max_length=most)]

    shelf = {"warehouse": warehouse} | ({"product": product} if net.deals else {})
    trade = {"source": warehouse, "target": warehouse, "product": product, "units": units}
    coalition = {"members": some(warehouse, MOST_MEMBERS, 2), "product": product, "compensation": dollars}
    lists: dict[str, Any] = {
        "central_replenishments": (
            some(entry("Shipment", **shelf, stock=note, units=units), len(net.shelves)),
            ...,
        )
    }
    if net.deals:
        lists |= {
            "inventory_transfers": (some(entry("Transfer", **trade, compensation=dollars), MOST_DEALS), []),
            "offer_matches": (some(entry("Match", **trade), MOST_DEALS), []),
            "priority_policy": (some(warehouse, len(net.warehouses)), []),
            "defer_orders": (some(entry("Deferral", **shelf), MOST_DEALS), []),
            "coalition_deals": (some(entry("Coalition", **coalition), MOST_DEALS), []),
        }
    return create_model("Orders", __base__=Action, **lists)


@functools.cache
def each_shelf_once(net: Network) -> dict[str, Any]:
    """A JSON Schema that leaves only the units to choose, where there are no deals. Don't change it."""
    units = {"type": "integer", "minimum": 0, "maximum": net.truck}
    entries = [
        {"type": "object", "properties": {"warehouse": {"const": name}, "units": units}}
        for name in net.warehouses
    ]
    return one_of_each("central_replenishments", entries)


def shipment(net: Network, warehouse: str, product: str, units: int, note: str = "") -> dict[str, Any]:
    """One entry of `central_replenishments`. With only one product, it isn't named."""
    named = {"product": product} if net.deals else {}
    return {"warehouse": warehouse, **named, **({"stock": note} if note else {}), "units": units}


def sample(net: Network, rng: random.Random) -> dict[str, Any]:
    """A shipment of random size to each shelf, and up to two random entries in each other list."""
    shipments = [shipment(net, *shelf, rng.choice(UNITS)) for shelf in net.shelves]
    return {"central_replenishments": shipments} | _other_lists(net, rng)


def explore(net: Network, action: dict[str, Any], noise: float, rng: random.Random) -> dict[str, Any]:
    """Each shipment's size is one choice, and so is each other list. Names and notes stay as they were."""
    shipments = [
        entry | {"units": rng.choice(UNITS)} if rng.random() < noise else entry
        for entry in action["central_replenishments"]
    ]
    others = {name: entries for name, entries in _other_lists(net, rng).items() if rng.random() < noise}
    return action | {"central_replenishments": shipments} | others


def _other_lists(net: Network, rng: random.Random) -> dict[str, Any]:
    if not net.deals:
        return {}

    def trade() -> dict[str, Any]:
        source, target = rng.sample(net.warehouses, 2)
        return {"source": source, "target": target, "product": product(), "units": rng.choice(UNITS[1:])}

    def product() -> str:
        return rng.choice(net.products)

    def few() -> range:
        return range(rng.randrange(3))

    return {
        "inventory_transfers": [trade() | {"compensation": rng.randint(1, 4)} for _ in few()],
        "offer_matches": [trade() for _ in few()],
        "priority_policy": rng.sample(net.warehouses, len(few())),
        "defer_orders": [{"warehouse": rng.choice(net.warehouses), "product": product()} for _ in few()],
        "coalition_deals": [
            {
                "members": rng.sample(net.warehouses, 2),
                "product": product(),
                "compensation": rng.randint(1, 4),
            }
            for _ in few()
        ],
    }
