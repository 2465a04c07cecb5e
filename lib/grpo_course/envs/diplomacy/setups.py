"""Each task's first position, drawn from a seed, and how its end is scored."""

import functools
import random
from dataclasses import dataclass

from grpo_course.envs.diplomacy import board
from grpo_course.envs.diplomacy.board import CENTRES, PLACES, POWERS, TO_WIN, Position, neighbours, province


@dataclass(frozen=True)
class Task:
    years: int
    full_marks: int  # the gain in centres that earns them
    reply_tokens: int


TASKS = {"tactics": Task(1, 2, 96), "opening": Task(2, 4, 200), "game": Task(8, 10, 400)}


@functools.lru_cache(maxsize=2048)
def set_up(task: str, seed: int) -> tuple[Position, str]:
    """The position, and the power that the policy plays."""
    rng = random.Random(f"diplomacy {task} {seed}")
    power, enemy = rng.sample(POWERS, 2)
    return _skirmish(rng, power, enemy) if task == "tactics" else board.first_position(), power


def _skirmish(rng: random.Random, power: str, enemy: str) -> Position:
    """Two units a side, near each other. Each side owns two centres, and nobody starts on a prize."""
    while True:
        units = [_unit(rng, rng.choice(PLACES))]
        for beside in (0, 0, 1):
            steps = neighbours(units[beside])
            place = rng.choice(steps)
            units.append(_unit(rng, rng.choice(neighbours(_unit(rng, place))) if len(units) == 1 else place))
        if len(set(map(province, units))) == 4:
            break
    sides = {power: units[:2], enemy: units[2:]}
    centres = {}
    taken = set(map(province, units))
    for side, own in sides.items():
        under = [province(unit) for unit in own if province(unit) in CENTRES]
        spare = [c for c in (*board.MAP.homes[side], *sorted(CENTRES)) if c not in taken]
        centres[side] = list(dict.fromkeys(under + spare))[:2]
        taken |= set(centres[side])
    return Position.of("S1901M", sides, centres)


def _unit(rng: random.Random, place: str) -> str:
    return f"{rng.choice([kind for kind in 'AAF' if board.fits(kind, place)])} {place}"


def outcome(task: str, power: str, start: Position, now: Position) -> float:
    """1 for a win and 0 for elimination. Otherwise 0.9 for centres gained and 0.1 for units kept."""
    centres = len(now.centres_of(power))
    before = len(start.centres_of(power))
    if centres >= TO_WIN or not centres:
        return float(bool(centres))
    gained = min(1.0, max(0.0, (centres - before + 1) / (TASKS[task].full_marks + 1)))
    return 0.9 * gained + 0.1 * min(1.0, len(now.units_of(power)) / len(start.units_of(power)))
