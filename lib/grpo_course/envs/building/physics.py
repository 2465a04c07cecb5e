"""The heat balance of the room and the store, one quarter hour at a time."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from grpo_course.envs.building.day import HOURS_PER_TICK, TICKS, Day

HVAC_KW = 50.0  # cooling delivered at full power
STORE_KWH = 100.0
STORE_KW = 30.0  # the fastest that the store fills or empties
STORE_EFFICIENCY = 0.92  # the share of a charge that arrives
STORE_LEAK = 0.001  # the share lost each tick
COP = 2.5  # kWh of cooling per kWh of electricity
WALL_KW_PER_DEGREE = 1.2
ROOM_KWH_PER_DEGREE = 20.0
JOB_KW = 5.0  # a job's electricity all ends up as heat in the room
JOB_TICKS = 8
STRESS_LIMIT = 0.7
SHED_WANTED = 0.3  # what the grid asks for above the stress limit


@dataclass
class State:
    """The building now, and its running totals. Every field is immutable, so a shallow copy is a fork."""

    temperature: float
    store: float
    reading: float  # what the room's sensor shows: it sticks during a sensor fault
    tick: int = 0
    cost: float = 0.0
    carbon: float = 0.0
    electricity: float = 0.0  # kWh bought
    store_loss: float = 0.0  # kWh of cooling lost in charging and leaks
    job_starts: tuple[tuple[int, int], ...] = ()  # (job number, tick)
    temperatures: tuple[float, ...] = ()  # these three hold one value per tick played
    power: tuple[float, ...] = ()
    sheds: tuple[float, ...] = ()


def start(day: Day) -> State:
    return State(day.start_temperature, day.start_store, day.start_temperature)


def waiting_jobs(day: Day, state: State) -> list[int]:
    """The numbers, from 1, of the jobs that could start now and still end in time."""
    started = dict(state.job_starts)
    return [
        number
        for number, job in enumerate(day.jobs, 1)
        if number not in started and job.release <= state.tick <= job.deadline - JOB_TICKS
    ]


def advance(day: Day, before: State, action: Mapping[str, float], ticks: int) -> State:
    """Hold `action` for some ticks and return the new state. A field left out is off."""
    s = replace(before)
    wanted = HVAC_KW * action.get("hvac_power_level", 0.0)
    rate = STORE_KW * action.get("thermal_charge_rate", 0.0)
    shed = action.get("load_shed_fraction", 0.0)
    if (slot := int(action.get("batch_job_slot", 0))) and slot in waiting_jobs(day, s):
        s.job_starts += ((slot, s.tick),)

    temperatures = []
    power = []
    for tick in range(s.tick, min(TICKS, s.tick + ticks)):
        fault = day.fault[tick]
        chiller_limit = 0.0 if fault == "outage" else 20.0 if fault == "chiller" else HVAC_KW + STORE_KW
        # The store stands in for the chiller: it gives no more than it holds, or than the room asks for.
        drawn = min(-rate, wanted, s.store / HOURS_PER_TICK) if rate < 0 else 0.0
        chilled = min(wanted - drawn, chiller_limit)
        space = (STORE_KWH - s.store) / STORE_EFFICIENCY / HOURS_PER_TICK
        charged = min(rate, space, chiller_limit - chilled) if rate > 0 else 0.0
        jobs = JOB_KW * sum(tick < began + JOB_TICKS for _, began in s.job_starts) if s.job_starts else 0.0

        gain = (
            WALL_KW_PER_DEGREE * (day.outdoor[tick] - s.temperature) + day.process[tick] * (1 - shed) + jobs
        )
        s.temperature += (gain - chilled - drawn) * HOURS_PER_TICK / ROOM_KWH_PER_DEGREE
        s.store += (charged * STORE_EFFICIENCY - drawn) * HOURS_PER_TICK
        s.store_loss += charged * (1 - STORE_EFFICIENCY) * HOURS_PER_TICK + s.store * STORE_LEAK
        s.store *= 1 - STORE_LEAK
        if fault != "sensor":
            s.reading = s.temperature

        kilowatts = (chilled + charged) / COP + jobs  # jobs have a backup supply, billed at the same price
        s.electricity += kilowatts * HOURS_PER_TICK
        s.cost += kilowatts * HOURS_PER_TICK * day.price[tick]
        s.carbon += kilowatts * HOURS_PER_TICK * day.carbon[tick]
        temperatures.append(s.temperature)
        power.append(kilowatts)

    s.tick += len(power)
    s.temperatures += tuple(temperatures)
    s.power += tuple(power)
    s.sheds += (shed,) * len(power)
    return s


def thermostat_kwh(day: Day, setpoint: float) -> tuple[float, ...]:
    """Electricity per tick for an ideal thermostat with no store: the yardstick for cost and carbon."""
    jobs = len(day.jobs) * JOB_KW * JOB_TICKS / TICKS
    return tuple(
        (max(2.0, WALL_KW_PER_DEGREE * (outdoor - setpoint) + process + jobs) / COP + jobs) * HOURS_PER_TICK
        for outdoor, process in zip(day.outdoor, day.process, strict=True)
    )
