"""Orders as one word for each unit. The prompt's offers fill in the provinces.

In a full order, the choice between taking and holding is hidden in which province is copied from the prompt.
As a word, it is one token.
"""

from itertools import product, zip_longest
from typing import Any

from pydantic import Field

from grpo_course.core.env import Action
from grpo_course.core.replies import parse_reply
from grpo_course.core.schemas import Schema, one_of_each
from grpo_course.envs.diplomacy import players, text
from grpo_course.envs.diplomacy.board import Position
from grpo_course.envs.diplomacy.orders import match

SYSTEM = text.RULES + 'Reply in JSON. To "do", choose one of the words on offer for each unit.'


class Words(Action):
    say: list[str] | None = Field(None, max_length=40)
    do: list[str] = Field(max_length=40)


def schema(position: Position, power: str, saying: bool) -> Schema:
    """With `saying`, the reply first claims an intent, in the same words. It need not be true."""
    doing = one_of_each("do", [{"enum": list(menu)} for menu in players.menus(position, power).values()])
    fields = ["say", "do"] if saying else ["do"]
    return doing | {"properties": dict.fromkeys(fields, doing["properties"]["do"]), "required": fields}


def parse(reply: str, position: Position, power: str) -> text.Heard:
    """The orders that the words stand for. The intent is an account of `say`, or failing that of `do`."""
    parsed = parse_reply(reply, Words)
    if parsed.action is None:
        return text.Heard(None, parsed.problems, parsed.error)
    claimed, _ = match(position, power, _orders(parsed.action["say"] or parsed.action["do"], position, power))
    intent = text.answer(position, power, sorted(claimed))["intent"]
    return text.Heard(
        {"orders": _orders(parsed.action["do"], position, power)}, parsed.problems, None, intent
    )


def _orders(words: list[str], position: Position, power: str) -> list[str]:
    """A word that is not on offer stays as it is, and so counts as an illegal order."""
    menus = list(players.menus(position, power).values())[: len(words)]
    return [(menu or {}).get(word.strip().lower(), word) for word, menu in zip_longest(words, menus)]


def blind_plans(units: int) -> list[list[dict[str, Any]]]:
    """A word for every unit in spring, and another in fall."""
    return [[{"do": [word] * units} for word in year] for year in product([*players.MOVES, "hold"], repeat=2)]
