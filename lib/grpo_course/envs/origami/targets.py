"""What each task asks for, the words that the model reads it in, and the form of its answer."""

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Literal

from pydantic import Field

from grpo_course.core.env import Action
from grpo_course.core.splits import SPLITS
from grpo_course.envs.origami.fold_format import Point
from grpo_course.envs.origami.sheet import LINES, Crease, Sheet, tidy

BENDS = {"slight": 45, "upright": 90, "sharp": 135, "flat": 180}
PLACES = range(1, 6)  # where the default task's crease may be
CLASSICS = ("triangle", "half", "quarter", "letter")  # the `classics` task takes these in turn, by seed
MOST_REPLY_EDGES = 500


class ShortCrease(Action):
    line: Literal["vertical", "horizontal"]
    at: float
    # A note, which changes nothing. Naming the bend just before its angle helps a small model to learn.
    bend: str = Field("", exclude=True)
    # Constrained decoding offers these. Its default grid, in steps of 36, would miss three of the bends.
    angle: float = Field(ge=-180, le=180, examples=[n for n in range(-180, 181, 15) if n])


class ShortReply(Action):
    creases: list[ShortCrease] = Field(min_length=1, max_length=8)


class FoldReply(Action):
    vertices_coords: list[Point] = Field(min_length=3, max_length=MOST_REPLY_EDGES)
    edges_vertices: list[tuple[int, int]] = Field(min_length=3, max_length=MOST_REPLY_EDGES)
    edges_assignment: list[str]
    edges_foldAngle: list[float | None] | None = None


_BENDS = "The bends slight, upright, sharp and flat rise in equal steps from unfolded to folded flat."
SHORT_SYSTEM = (
    f'You fold paper. {_BENDS} Reply in JSON: "creases", a list. Each has "line" (vertical or horizontal), '
    '"at" (its distance from the left or bottom edge) and "angle" (degrees turned, up to 180). '
    'You may note "bend".'
)
FOLD_SYSTEM = (
    f"You fold paper, which lies from (0, 0) to (width, height). {_BENDS} Reply with the crease pattern on "
    'the unfolded sheet, in FOLD JSON: "vertices_coords", "edges_vertices", "edges_assignment" (B boundary, '
    'M mountain, V valley) and "edges_foldAngle" (degrees: valley up to 180, mountain down to -180, '
    "boundary 0). Split edges wherever they meet."
)


@dataclass(frozen=True)
class Target:
    """`creases` is what `words` says, in numbers: nothing is hidden from the prompt."""

    sheet: Sheet
    creases: tuple[Crease, ...]
    words: str

    @property
    def prompt(self) -> str:
        return f"paper {self.sheet.width} by {self.sheet.height}, {self.words}"


def make_target(task: str, seed: int) -> Target:
    rng = random.Random(f"origami {task} {seed}")
    split = seed // len(SPLITS["train"]) % len(SPLITS)
    if task == "classics":
        shape = CLASSICS[seed % len(CLASSICS)]
        return FULL_TASKS[shape](rng.choice(_own_sheets(split, square=shape == "triangle")), rng)
    if task == "creases":
        width, height, line, at, bend = rng.choice(_one_crease_prompts(split))
        sheet = Sheet(width, height)
        return Target(sheet, (sheet.crease(line, at, BENDS[bend]),), f"line {line} at {at}, bend {bend}")
    return FULL_TASKS[task](Sheet(rng.randint(5, 16), rng.randint(5, 16)), rng)


@functools.cache
def _own_sheets(split: int, square: bool) -> list[Sheet]:
    """Train gets two thirds of the sizes of paper, and validation and test a sixth each."""
    sheets = [Sheet(w, h) for w, h in product(range(5, 17), repeat=2) if (w == h) == square]
    random.Random("origami sheets").shuffle(sheets)
    sixth = len(sheets) // 6
    return (sheets[2 * sixth :], sheets[sixth : 2 * sixth], sheets[:sixth])[split]


@functools.cache
def _one_crease_prompts(split: int) -> list[tuple[int, int, str, int, str]]:
    """There are only 640, so seeds alone would repeat them. Train, validation and test each get their own."""
    prompts = list(product(range(6, 10), range(6, 10), LINES, PLACES, BENDS))
    random.Random("origami splits").shuffle(prompts)
    return (prompts[:384], prompts[384:512], prompts[512:])[split]


def _triangle(sheet: Sheet, rng: random.Random) -> Target:
    sheet = Sheet(sheet.width, sheet.width)
    first = rng.randrange(4)
    moved, start, fixed, end = (sheet.corners[(first + n) % 4] for n in range(4))
    words = f"fold the corner {moved} flat onto {fixed}, to make a triangle"
    return Target(sheet, (Crease(start, end, 180),), words)


def _half(sheet: Sheet, rng: random.Random) -> Target:
    line = rng.choice(LINES)
    crease = sheet.crease(line, sheet.span(line) / 2, 180)
    return Target(sheet, (crease,), f"fold it flat in half, with a {line} crease")


def _quarter(sheet: Sheet, rng: random.Random) -> Target:
    first, second = rng.sample(LINES, 2)
    one, two = (sheet.crease(line, sheet.span(line) / 2, 180) for line in (first, second))
    centre = (sheet.width / 2, sheet.height / 2)
    # The second fold goes through two layers, and one of them is face down.
    creases = (one, Crease(two.start, centre, 180), Crease(centre, two.end, -180))
    return Target(sheet, creases, f"fold it flat in half with a {first} crease, then in half the other way")


def _letter(sheet: Sheet, rng: random.Random) -> Target:
    line = rng.choice(LINES)
    creases = tuple(sheet.crease(line, tidy(sheet.span(line) * n / 3), 180) for n in (1, 2))
    return Target(sheet, creases, f"fold it flat in thirds like a letter, with {line} creases")


def _pleats(sheet: Sheet, rng: random.Random) -> Target:
    line = rng.choice(LINES)
    sign = rng.choice((1, -1))
    creases = []
    words = []
    for at in sorted(rng.sample(range(1, sheet.span(line)), rng.randint(2, 4))):
        bend = rng.choice(list(BENDS)[:3])
        sign = -sign
        creases.append(sheet.crease(line, at, sign * BENDS[bend]))
        words.append(f"{bend} {'valley' if sign > 0 else 'mountain'} at {'xy'[LINES.index(line)]} = {at}")
    return Target(sheet, tuple(creases), f"pleat it with {line} creases: {', '.join(words)}")


def _corners(sheet: Sheet, rng: random.Random) -> Target:
    creases = []
    words = []
    for x, y in rng.sample(sheet.corners, rng.randint(1, 4)):
        leg = rng.randint(2, (min(sheet.width, sheet.height) - 1) // 2)
        bend = rng.choice(list(BENDS))
        sign = rng.choice((1, -1))
        start = (abs(x - leg), y)
        end = (x, abs(y - leg))
        creases.append(Crease(start, end, sign * BENDS[bend]))
        words.append(f"{bend} {'valley' if sign > 0 else 'mountain'} from {start} to {end}")
    return Target(sheet, tuple(creases), f"bend its corners: {', '.join(words)}")


FULL_TASKS: dict[str, Callable[[Sheet, random.Random], Target]] = {
    "triangle": _triangle,
    "half": _half,
    "quarter": _quarter,
    "letter": _letter,
    "pleats": _pleats,
    "corners": _corners,
}
REPLY_TOKENS = {
    "creases": 48,
    "triangle": 260,
    "half": 320,
    "quarter": 460,
    "letter": 420,
    "pleats": 580,
    "corners": 580,
    "classics": 460,
}
