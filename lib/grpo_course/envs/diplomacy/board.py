"""Positions, and the adjudicator. This is the only file that imports the AGPL `diplomacy` package."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from grpo_course.support.errors import CourseError

try:
    from diplomacy import Game
except ImportError:
    raise CourseError(
        "The diplomacy environment needs the `diplomacy` package, whose licence is the AGPL. "
        "Install it with `pip install diplomacy==1.1.2`."
    ) from None

MAP = Game().map
POWERS: tuple[str, ...] = tuple(sorted(MAP.powers))
CENTRES = frozenset(MAP.scs)
PLACES: tuple[str, ...] = tuple(sorted(place.upper() for place in MAP.locs if place != "SWI"))
TO_WIN = 18


def province(unit: str) -> str:
    """`F STP/SC` stands in STP."""
    return unit[2:5]


@functools.cache
def neighbours(unit: str) -> tuple[str, ...]:
    """The places that a unit could move to without a convoy."""
    return tuple(
        place for place in PLACES if MAP.abuts(unit[0], unit[2:], "-", place) and fits(unit[0], place)
    )


def fits(kind: str, place: str) -> bool:
    return bool(MAP.is_valid_unit(f"{kind} {place}"))


@dataclass(frozen=True)
class Position:
    """The board before a movement phase. It never changes, so a fork can share it."""

    phase: str  # such as S1901M, or COMPLETED once a power has won
    units: tuple[tuple[str, str], ...]  # (unit, power), sorted
    centres: tuple[tuple[str, str], ...]  # (centre, power), sorted

    @classmethod
    def of(
        cls, phase: str, units: Mapping[str, Sequence[str]], centres: Mapping[str, Sequence[str]]
    ) -> "Position":
        def pairs(owned: Mapping[str, Sequence[str]]) -> tuple[tuple[str, str], ...]:
            return tuple(sorted((item, power) for power, items in owned.items() for item in items))

        return cls(phase, pairs(units), pairs(centres))

    @property
    def season(self) -> str:
        return "spring" if self.phase[0] == "S" else "fall"

    def units_of(self, power: str) -> list[str]:
        return [unit for unit, owner in self.units if owner == power]

    def centres_of(self, power: str) -> list[str]:
        return [centre for centre, owner in self.centres if owner == power]

    @functools.cached_property
    def occupiers(self) -> dict[str, str]:
        return {province(unit): power for unit, power in self.units}

    def is_prize(self, place: str, power: str) -> bool:
        """Whether it is a supply centre that the power doesn't own yet."""
        return place[:3] in CENTRES and (place[:3], power) not in self.centres


def first_position() -> Position:
    return _position(Game())


@functools.lru_cache(maxsize=4096)
def legal_orders(position: Position) -> dict[str, tuple[str, ...]]:
    """Every legal order, by unit. They are sorted, as the engine's own order differs between processes."""
    possible = _game(position).get_all_possible_orders()
    return {unit: tuple(sorted(possible[unit[2:]])) for unit, _ in position.units}


@functools.lru_cache(maxsize=4096)
def adjudicate(position: Position, orders: tuple[str, ...], adjust: bool = True) -> Position:
    """Play every power's orders, up to the next movement phase. A unit with no order holds.

    Retreats, builds and disbands follow one house rule for all powers. Without `adjust`, it stops before
    the winter's builds.
    """
    game = _game(position)
    for power in POWERS:
        if own := [order for order in orders if position.occupiers[province(order)] == power]:
            game.set_orders(power, own, expand=False)
    game.process()
    while not game.is_game_done and game.phase_type in ("RA" if adjust else "R"):
        possible = game.get_all_possible_orders()
        for power in POWERS:
            game.set_orders(power, _house_rule(game, power, possible))
        game.process()
    return _position(game)


def _house_rule(game: Any, power: str, possible: Mapping[str, list[str]]) -> list[str]:
    """Retreat to a centre if there is one; build armies, and fleets for England; disband off centres."""
    places = sorted(game.get_orderable_locations(power))
    options = [sorted(order for order in possible[place] if order != "WAIVE") for place in places]
    if game.phase_type == "R":
        return [max(own, key=lambda o: (" R " in o, o.split()[-1][:3] in CENTRES)) for own in options if own]
    spare = len(game.get_centers(power)) - len(game.get_units(power))
    chosen = [own[-1 if power == "ENGLAND" else 0] for own in options if own]
    return sorted(chosen, key=lambda order: province(order) in CENTRES)[: abs(spare)]


def _game(position: Position) -> Any:
    game = Game()
    units = {power: position.units_of(power) for power in POWERS}
    centres = {power: position.centres_of(power) for power in POWERS}
    game.clear_units()
    game.clear_centers()
    game.set_state({"name": position.phase, "units": units, "centers": centres})
    return game


def _position(game: Any) -> Position:
    return Position.of(game.get_current_phase(), game.get_units(), game.get_centers())
