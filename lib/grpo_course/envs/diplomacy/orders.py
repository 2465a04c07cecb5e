"""Read orders as people write them, and match each with one that the engine allows."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from grpo_course.envs.diplomacy.board import MAP, PLACES, Position, legal_orders, province

_NAMES = {re.sub(r"\W+", " ", name): short for name, short in MAP.loc_name.items() if "/" not in short}
_WORDS = {
    **_NAMES,
    **{f"{side} COAST": f"{side[0]}C" for side in ("NORTH", "SOUTH", "EAST")},
    **{verb + ending: verb[0] for verb in ("HOLD", "SUPPORT", "CONVOY") for ending in ("", "S")},
    **{"ARMY": "A", "FLEET": "F", "VIA CONVOY": "VIA", "BY CONVOY": "VIA", "MOVE": "", "MOVES": "", "TO": ""},
}
_LONG_FORM = re.compile(r"\b(" + "|".join(sorted(_WORDS, key=len, reverse=True)) + r")\b")


@dataclass(frozen=True)
class Written:
    """An order's provinces and verbs, with the unit types and coasts that were given for its provinces."""

    words: tuple[str, ...]
    details: frozenset[tuple[int, str]]


@functools.lru_cache(maxsize=65536)
def read(text: str) -> Written:
    spaced = " ".join(re.findall(r"[^\W_]+", text.upper()))
    words = list[str]()
    details = set[tuple[int, str]]()
    supports = False
    for word in _LONG_FORM.sub(lambda found: _WORDS[found[0]], spaced).split():
        if word in ("A", "F"):
            details.add((len(words), word))
        elif word in ("NC", "SC", "EC"):
            details.add((len(words) - 1, word))
        elif not (word == "H" and supports):  # a support to hold may say so or not
            supports = supports or word == "S"
            words.append(word)
    return Written(tuple(words), frozenset(details))


def looks_like_order(text: str) -> bool:
    words = read(text).words
    known = all(word in PLACES or word in ("H", "S", "C", "VIA", "ALL") for word in words)
    return len(words) > 1 and known


def match(position: Position, power: str, texts: Sequence[str]) -> tuple[list[str], list[str]]:
    """The legal orders in the engine's spelling, and a complaint for each of the others."""
    units = {province(unit): unit for unit in position.units_of(power)}
    played = dict[str, str]()
    complaints = list[str]()
    for text in texts:
        written = read(text)
        if sorted(written.words) == ["ALL", "H"] and len(played) < len(units):
            played = {place: f"{unit} H" for place, unit in units.items()} | played
            continue
        place = written.words[0] if written.words else ""
        found = _candidates(written, legal_orders(position)[units[place]]) if place in units else []
        if place not in units:
            complaints.append(f"{text[:40]!r} names no unit of {power}")
        elif place in played:
            complaints.append(f"{text[:40]!r} is a second order for {units[place]}")
        elif len(found) != 1:
            complaints.append(f"{text[:40]!r} " + ("must name a coast" if found else "is not a legal order"))
        else:
            played[place] = found[0]
    return list(played.values()), complaints


def _candidates(written: Written, legal: Sequence[str]) -> list[str]:
    for words in (written.words, (*written.words, "VIA")):  # a move that needs a convoy need not say so
        found = [o for o in legal if read(o).words == words and written.details <= read(o).details]
        if found:
            return [min(found, key=len)] if "S" in words else found  # a support need not name a coast
    return []
