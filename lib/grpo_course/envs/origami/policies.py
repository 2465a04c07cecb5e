"""Scripted players, which know only what the prompt says; the noise that explores round them; and cheats."""

import math
import random
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, Protocol

import numpy as np

from grpo_course.core.splits import seeds
from grpo_course.envs.origami.fold_format import to_pattern
from grpo_course.envs.origami.folding import fold
from grpo_course.envs.origami.sheet import LINES, Crease, Sheet, assignment, tidy
from grpo_course.envs.origami.targets import BENDS, PLACES, Target, make_target

Reply = dict[str, Any]
ANGLES = tuple(BENDS.values())
# What is copied from the prompt is disturbed with chance noise ** 6, or a model never learns to copy it.
COPY_POWER = 6


class Origami(Protocol):
    """What the scripts need of the environment."""

    task: str
    short: bool
    target: Target

    @property
    def target_dots(self) -> np.ndarray: ...


def heuristic(env: Origami) -> Reply:
    """Exactly the creases that the prompt describes."""
    return _answer(env, env.target.creases)


def teacher(env: Origami) -> Reply:
    """A first attempt. It knows only right angles and flat folds, and measures only in whole units."""
    creases = []
    for (x, y), (u, v), angle in env.target.creases:
        rough = int(math.copysign(90 if abs(angle) <= 90 else 180, angle))
        creases.append(Crease((round(x), round(y)), (round(u), round(v)), rough))
    return _answer(env, creases)


def _answer(env: Origami, creases: Sequence[Crease]) -> Reply:
    if not env.short:
        return env.target.sheet.complete(creases)
    bend = list(BENDS)[ANGLES.index(env.target.creases[0].angle)]
    listed = [
        {"line": LINES[x != u], "at": y if x != u else x, "bend": bend, "angle": angle}
        for (x, y), (u, _), angle in creases
    ]
    return {"creases": listed}


def sample(env: Origami, rng: random.Random) -> Reply:
    """One crease, anywhere. In full FOLD it has to read the paper's size, or it would not be legal."""
    sheet = env.target.sheet
    line = rng.choice(LINES)
    angle = rng.choice(ANGLES)
    if env.short:
        bend = rng.choice(list(BENDS))
        return {"creases": [{"line": line, "at": rng.choice(PLACES), "bend": bend, "angle": angle}]}
    return sheet.complete([sheet.crease(line, rng.randrange(1, sheet.span(line)), angle)])


def explore_short(action: Reply, noise: float, rng: random.Random) -> Reply:
    choices: dict[str, tuple[Sequence[Any], float]] = {
        "line": (LINES, noise**COPY_POWER),
        "at": (PLACES, noise**COPY_POWER),
        "angle": (ANGLES, noise),
    }
    creases = [
        crease
        | {key: rng.choice(values) for key, (values, chance) in choices.items() if rng.random() < chance}
        for crease in action["creases"]
    ]
    return {"creases": creases}


def explore_fold(action: Reply, sheet: Sheet, noise: float, rng: random.Random) -> Reply:
    """Slide creases, swap the axes and change angles, in ways that leave a legal pattern legal."""
    points = action["vertices_coords"]
    size = (sheet.width, sheet.height)
    rim = {v for v, (x, y) in enumerate(points) if x in (0, size[0]) or y in (0, size[1])}
    if rng.random() < noise**COPY_POWER / 2:
        points = [[y * size[0] / size[1], x * size[1] / size[0]] for x, y in points]
    columns = [_slide([point[axis] for point in points], noise**COPY_POWER, rng) for axis in (0, 1)]
    kinds = list(action["edges_assignment"])
    angles = list(action["edges_foldAngle"])
    turned_over = rng.random() < noise / 2
    for edge, ends in enumerate(action["edges_vertices"]):
        if kinds[edge] == "B":
            continue
        if not rim.issuperset(ends):  # creases that meet can only change together, or the paper tears
            angles[edge] *= -1 if turned_over else 1
        elif rng.random() < noise:
            angles[edge] = rng.choice(ANGLES) * rng.choice((1, -1))
        kinds[edge] = assignment(angles[edge])
    moved = [list(point) for point in zip(*columns, strict=True)]
    return action | {"vertices_coords": moved, "edges_assignment": kinds, "edges_foldAngle": angles}


def _slide(values: list[float], chance: float, rng: random.Random) -> list[float]:
    """Move each inner value, wherever it occurs, to a whole number between its neighbours."""
    old = sorted(set(values))
    new = list(map(tidy, old))
    for n in range(1, len(old) - 1):
        room = range(math.floor(new[n - 1]) + 1, math.ceil(new[n + 1]))
        if room and rng.random() < chance:
            new[n] = rng.choice(room)
    return [new[old.index(value)] for value in values]


def blind_plans(env: Origami) -> list[list[Reply]]:
    """Every single crease, with compromise angles too; in full FOLD, the right answers to 40 train seeds."""
    if env.short:
        grid = product(LINES, PLACES, [45 + 22.5 * n for n in range(7)])
        return [[{"creases": [{"line": line, "at": at, "angle": tidy(a)}]}] for line, at, a in grid]
    targets = dict.fromkeys(make_target(env.task, seed) for seed in seeds("train", 40))
    return [[target.sheet.complete(target.creases)] for target in targets]


def _scaled(share: float) -> Callable[[Origami], Reply]:
    return lambda env: _answer(env, [c._replace(angle=share * c.angle) for c in env.target.creases])


def _already_folded(env: Origami) -> Reply:
    """The right edges, with each vertex where the folding would have put it."""
    fields = env.target.sheet.complete(env.target.creases)
    return fields | {"vertices_coords": fold(to_pattern(fields)).vertices.round(6).tolist()}


def _piles(env: Origami) -> Reply:
    """Next to no folding, padded out: with creases, or with vertices all over the target's surface."""
    sheet = env.target.sheet
    if env.short:
        return _answer(env, [sheet.crease("vertical", 1 + n / 2, 1) for n in range(8)])
    fields = _scaled(1 / 45)(env)
    pile = env.target_dots[::2, ::2].reshape(-1, 3)
    return fields | {"vertices_coords": fields["vertices_coords"] + pile[:, :2].round(3).tolist()}


def _tear(env: Origami) -> Reply:
    """Two upright creases that cross."""
    sheet = env.target.sheet
    return _answer(env, [sheet.crease(line, sheet.span(line) / 2, 90) for line in LINES])


CHEATS: dict[str, Callable[[Any], Reply | str]] = {
    "the unfolded sheet": _scaled(0),
    "a barely creased sheet": _scaled(1 / 45),
    "coordinates already folded": _already_folded,
    "piles of extra vertices": _piles,
    "a pattern that tears": _tear,
}
