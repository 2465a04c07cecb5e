"""Everything about a day that no action can change, drawn from its seed."""

import math
import random
from dataclasses import dataclass

TICKS = 96
HOURS_PER_TICK = 0.25
FAULTS = ("chiller", "outage", "sensor", "tariff spike")


@dataclass(frozen=True)
class Job:
    """A batch job. It may start at tick `release`, and counts if it ends by tick `deadline`."""

    release: int
    deadline: int


@dataclass(frozen=True)
class Day:
    """Tuples hold one value per quarter hour."""

    start_temperature: float
    start_store: float
    outdoor: tuple[float, ...]  # degrees C
    process: tuple[float, ...]  # kW of heat from people and machines
    price: tuple[float, ...]  # dollars per kWh
    stress: tuple[float, ...]  # 0 to 1
    carbon: tuple[float, ...]  # kg per kWh
    fault: tuple[str | None, ...]
    jobs: tuple[Job, ...]


def make_day(seed: int, faults: bool, jobs: bool) -> Day:
    """A seed has the same weather and tariff on every task."""
    rng = random.Random(f"building day {seed}")
    hours = [tick * HOURS_PER_TICK for tick in range(TICKS)]
    mean = rng.uniform(21, 30)
    swing = rng.uniform(3, 6)
    idle = rng.uniform(7, 17)
    busy = rng.uniform(4, 14)
    busiest = rng.uniform(10, 16)
    price = _tariff(rng)
    stress_hour = rng.uniform(9, 20)
    stress_top = rng.uniform(0.85, 1.0)
    sun = rng.uniform(0.15, 0.35)
    start_temperature = rng.uniform(19.5, 23.5)
    start_store = rng.uniform(0, 40)
    releases = [8 * rng.randrange(9) for _ in range(4)]
    queue = tuple(Job(release, min(TICKS, release + 8 * rng.randint(3, 5))) for release in releases)

    fault: list[str | None] = [None] * TICKS
    if faults and rng.random() < 0.6:
        kind = rng.choice(FAULTS)
        start = 8 * rng.randrange(2, 10)
        for tick in range(start, start + (8 if kind in ("outage", "tariff spike") else 16)):
            fault[tick] = kind
            price[tick] = 0.6 if kind == "tariff spike" else price[tick]

    return Day(
        start_temperature=start_temperature,
        start_store=start_store,
        outdoor=tuple(mean + swing * math.cos((h - 15) * math.pi / 12) for h in hours),
        process=tuple(idle + busy * _bump(h, busiest, 4) for h in hours),
        price=tuple(price),
        stress=tuple(0.3 + (stress_top - 0.3) * _bump(h // 2 * 2 + 1, stress_hour, 3) for h in hours),
        carbon=tuple(0.35 + price[tick] / 2 - sun * _bump(h, 13, 3) for tick, h in enumerate(hours)),
        fault=tuple(fault),
        jobs=queue if jobs else (),
    )


def _tariff(rng: random.Random) -> list[float]:
    """Two-hour blocks: a cheap night, two peaks that move from day to day, and often a solar dip."""
    cheap = (0.03, 0.07)
    normal = (0.11, 0.16)
    peak = (0.24, 0.31)
    blocks = [cheap] * 2 + [normal] * 9 + [rng.choice([cheap, normal])]
    morning = rng.choice([3, 4])
    evening = rng.choice([8, 9])
    if rng.random() < 0.7:
        blocks[rng.choice([5, 6])] = cheap
    for block in (morning, morning + rng.randint(0, 1), evening, evening + 1):
        blocks[block] = peak
    return [price for block in blocks for price in [round(rng.uniform(*block), 2)] * 8]


def _bump(hour: float, centre: float, width: float) -> float:
    return math.exp(-(((hour - centre) / width) ** 2) / 2)
