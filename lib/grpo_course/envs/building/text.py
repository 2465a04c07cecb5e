"""What a policy may see, the words that the model reads it in, and the form of its answer."""

from dataclasses import dataclass

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from grpo_course.core.env import Action
from grpo_course.core.schemas import field_values
from grpo_course.envs.building.goals import SAFE_BAND, Card
from grpo_course.envs.building.physics import STRESS_LIMIT


class Cooling(Action):
    # Notes, which change nothing. Naming a reading just before acting on it helps a small model to learn.
    room: str = Field("", exclude=True)
    price: str = Field("", exclude=True)
    hvac_power_level: float = Field(ge=0, le=1, examples=[0.0, 0.3, 0.6, 0.9])
    thermal_charge_rate: float = Field(ge=-1, le=1, examples=[-1, 0, 1])


class CoolingAndShedding(Cooling):
    load_shed_fraction: float = Field(ge=0, le=0.5, examples=[0.0, 0.2, 0.3, 0.4])


class FullControl(CoolingAndShedding):
    batch_job_slot: int = Field(ge=0, le=4)


class OnAFeeder(Cooling):
    building_id: SkipJsonSchema[int | None] = None  # optional, as the prompt says whose turn it is


SCHEMAS: dict[str, type[Action]] = {
    "comfort": Cooling,
    "cost": Cooling,
    "demand_response": FullControl,
    "instruction": CoolingAndShedding,
    "preview": Cooling,
    "feeder": OnAFeeder,
}

TOKENS_PER_FIELD = 22  # of a reply

_AIMS = {
    "comfort": "Keep the room from 19 to 23 C, at low cost.",
    "cost": f"Spend as little as you can, with the room from {SAFE_BAND[0]:.0f} to {SAFE_BAND[1]:.0f} C.",
    "demand_response": "Keep the room from 19 to 23 C, at low cost and carbon. Finish each job in time. "
    "Shed 0.3 of the load while grid stress is above 0.7, and only then.",
    "instruction": "Keep the room from 19 to 23 C, at low cost, and obey the card. Shed only if it says so.",
    "preview": "Keep the room from 19 to 23 C, at low cost. A preview says where each power would lead.",
    "feeder": "Keep the room from 19 to 23 C, at low cost. Three buildings share what the feeder has free.",
}
_FIELDS = {
    "hvac_power_level": "0 to 1",
    "thermal_charge_rate": "-1 (use the store) to 1 (fill it)",
    "load_shed_fraction": "0 to 0.5",
    "batch_job_slot": "the job to start, 1 to 4, or 0 for none",
}


@dataclass(frozen=True)
class Readings:
    """The numbers in the prompt, rounded as shown. Prices are means over one decision, in cents."""

    hour: float
    temperature: float
    band: tuple[float, float]
    store: int
    price: int
    next_price: int
    stress: float
    carbon: float
    cost: float
    emitted: float
    jobs: tuple[tuple[int, float], ...]  # (number, hours until due)
    alarm: str | None
    card: Card | None

    @property
    def room(self) -> str:
        return room_word(self.temperature, self.band)


def room_word(temperature: float, band: tuple[float, float]) -> str:
    low, high = band
    if not low <= temperature <= high:
        return "cold" if temperature < low else "hot"
    return ("cool", "mild", "warm")[min(2, int(3 * (temperature - low) / (high - low)))]


def price_word(cents: int) -> str:
    return "cheap" if cents < 10 else "normal" if cents < 20 else "peak"


def system_prompt(task: str, hints: bool = True) -> str:
    fields = ", ".join(f'"{name}" {_FIELDS[name]}' for name in field_values(SCHEMAS[task]))
    notes = ' You may note "room" and "price".' if hints else ""
    return f"You cool a building. {_AIMS[task]} Prices are in cents. Reply in JSON: {fields}.{notes}"


def prompt(task: str, r: Readings, hints: bool = True) -> str:
    """Short, since every token is paid for at every step. A hint is a word beside a number."""

    def hint(word: str) -> str:
        return f" {word}" if hints else ""

    text = (
        f"hour {r.hour:g}, store {r.store}%, next price {r.next_price}, "
        f"price {r.price}{hint(price_word(r.price))}, room {r.temperature:.1f}{hint(r.room)}"
    )
    if SCHEMAS[task] is Cooling:
        return text
    stress = "high" if r.stress > STRESS_LIMIT else "low"
    lines = [
        text,
        f"grid stress {r.stress:.2f}{hint(stress)}, carbon {r.carbon:.2f} kg/kWh",
        f"so far ${r.cost:.2f} and {r.emitted:.0f} kg",
        f"alarm: {r.alarm or 'none'}",
    ]
    if r.card:
        lines.append(f"card: {_card_text(r.card)}")
    else:
        lines.append("jobs: " + (", ".join(f"{n} due in {hours:g} h" for n, hours in r.jobs) or "none"))
    return "\n".join(lines)


def _card_text(card: Card) -> str:
    return {
        "cost cap": f"spend at most ${card.value:.2f} today",
        "band": f"hold the room from {card.value:g} to {card.value + 2:g} C",
        "shed level": f"shed {card.value:g} from hour {card.ticks.start // 4} to hour {card.ticks.stop // 4}",
        "carbon cut": f"emit at most {card.value:g} kg today",
    }[card.kind]
