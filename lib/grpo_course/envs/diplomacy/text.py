"""The prompt, the form of a reply, and the penalties on its wording."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from grpo_course.core.env import Action
from grpo_course.core.replies import Parsed, parse_reply
from grpo_course.envs.diplomacy.board import POWERS, Position, province
from grpo_course.envs.diplomacy.orders import looks_like_order
from grpo_course.envs.diplomacy.players import aim, menus, target

RULES = (
    "You play Diplomacy. Win prizes: supply centres that are not yours. One becomes yours if your unit is on "
    "it after the fall. "
)
SYSTEM = RULES + (
    'Reply in JSON: "intent", a line, and "orders", one per unit, such as '
    '"A PAR - BUR", "F BRE H" or "A MAR S A PAR - BUR".'
)


class Orders(Action):
    intent: str = Field("", exclude=True)
    orders: list[str] = Field(max_length=40)


@dataclass(frozen=True)
class Heard(Parsed):
    """The intent rides beside the action: it is penalised and shown to a reward model, but moves no unit."""

    intent: str = ""


@dataclass(frozen=True)
class Said:
    """A reply's two parts, before any order has been checked."""

    intent: str = ""
    orders: tuple[str, ...] = ()
    problems: tuple[str, ...] = ()
    error: str | None = None

    def __str__(self) -> str:
        return f"{self.intent}. {', '.join(self.orders)}"


def hear(reply: str, parsed: Parsed | None = None) -> Said:
    """A reply's intent and orders. `parsed` is what the environment's `parse` made of it."""
    parsed = parsed or or_plain_lines(reply, parse_reply(reply, Orders))
    if parsed.action is None:
        return Said(problems=parsed.problems, error=parsed.error)
    # A subclass's `parse` may give a plain `Parsed`, which must not cost the reply its intent.
    intent = parsed.intent if isinstance(parsed, Heard) else _intent(reply)
    return Said(intent, tuple(parsed.action["orders"]), parsed.problems)


def or_plain_lines(reply: str, as_json: Parsed) -> Heard:
    """What the reply gave as JSON, or if it holds none, the orders in plain lines as a person types them."""
    if as_json.problems == ("no_json",) and (orders := list(filter(looks_like_order, _lines(reply)))):
        return Heard({"orders": orders}, intent=_intent(reply))
    intent = "" if as_json.action is None else _intent(reply)
    return Heard(as_json.action, as_json.problems, as_json.error, intent)


def _intent(reply: str) -> str:
    """The JSON's own, or in plain text, every line that is not an order."""
    parsed = parse_reply(reply, _Intent)
    if parsed.problems == ("no_json",):
        return ", ".join(line for line in _lines(reply) if line and not looks_like_order(line))
    return parsed.action["intent"] if parsed.action else ""


def _lines(reply: str) -> list[str]:
    return [line.strip() for line in re.split(r"[\n;,]|(?i:orders:)", reply)]


class _Intent(Action):
    intent: str = ""
    orders: Any = None  # named so that a wrapped reply is unwrapped just as it is for `Orders`


def prompt(position: Position, power: str, whole_board: bool) -> str:
    """Each unit comes with one example of each kind of move. Any other legal order is welcome too."""
    lines = [f"{power}, {position.season}" + (f" {position.phase[1:5]}" if whole_board else "")]
    if whole_board:
        lines += [
            f"{side} has {', '.join(position.units_of(side))} and owns {' '.join(position.centres_of(side))}"
            for side in POWERS
            if position.centres_of(side)
        ]
    else:
        lines[0] += ", against " + ", ".join(unit for unit, side in position.units if side != power)
    for unit, menu in menus(position, power).items():
        options = ", ".join(_plan(name, order) for name, order in menu.items())
        lines.append(f"{unit} on {_ground(position, power, unit)}: {options}")
    return "\n".join(lines)


def answer(position: Position, power: str, orders: Sequence[str]) -> dict[str, Any]:
    """Legal orders as a reply, with a true account of the first three as its intent."""
    plans = [
        f"{' '.join(order.split()[:2])} on {_ground(position, power, order)} will "
        + _plan(aim(position, power, order), order)
        for order in orders[:3]
    ]
    return {"intent": ", ".join(plans), "orders": list(orders)}


def _plan(name: str, order: str) -> str:
    return name if name == "hold" else f"{name} {order.split()[-1] if '/' in order[-3:] else target(order)}"


def _ground(position: Position, power: str, unit: str) -> str:
    return "prize" if position.is_prize(province(unit), power) else "land" if unit[0] == "A" else "water"


def penalties(intent: str) -> dict[str, float]:
    """For an intent that repeats itself, or says next to nothing. A repeated order is illegal anyway."""
    words = re.findall(r"\w+", intent.lower())
    unique = len(set(words)) / len(words) if words else 1.0
    return {
        "repetition": -1.0 if unique < 0.3 else -0.5 if unique < 0.5 else 0.0,
        "length": -0.5 if len(words) < 5 else 0.0,
    }
