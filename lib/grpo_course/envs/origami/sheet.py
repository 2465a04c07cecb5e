"""A rectangle of paper with straight creases on it, and the whole FOLD that they stand for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import shapely

from grpo_course.support.errors import CourseError

LINES = ("vertical", "horizontal")


class Crease(NamedTuple):
    start: tuple[float, float]
    end: tuple[float, float]
    angle: float


@dataclass(frozen=True)
class Sheet:
    """One corner is at (0, 0), and the opposite one at (width, height)."""

    width: int
    height: int

    def span(self, line: str) -> int:
        """The side that a vertical or horizontal crease cuts."""
        return self.width if line == "vertical" else self.height

    def crease(self, line: str, at: float, angle: float) -> Crease:
        """A crease right across: a vertical one at x = `at`, or a horizontal one at y = `at`."""
        if line == "vertical":
            return Crease((at, 0), (at, self.height), angle)
        return Crease((0, at), (self.width, at), angle)

    @property
    def corners(self) -> list[tuple[float, float]]:
        return [(0, 0), (self.width, 0), (self.width, self.height), (0, self.height)]

    def read(self, listed: Sequence[Mapping[str, Any]]) -> list[Crease]:
        """The creases of a reply in the short form."""
        seen: dict[tuple[str, float], int] = {}
        for n, item in enumerate(listed):
            line = item["line"]
            at = round(item["at"], 3)
            if not 0 < at < self.span(line):
                raise CourseError(f"creases[{n}].at is {at:g}, and must be between 0 and {self.span(line)}")
            if (first := seen.setdefault((line, at), n)) != n:
                raise CourseError(f"creases[{n}] is on the same line as creases[{first}]")
        return [self.crease(line, at, listed[n]["angle"]) for (line, at), n in seen.items()]

    def complete(self, creases: Sequence[Crease]) -> dict[str, Any]:
        """FOLD fields: the boundary and the creases, each split wherever another meets it."""
        strokes = [*(Crease(a, b, 0) for a, b in pairwise([*self.corners, (0, 0)])), *creases]
        lines = shapely.linestrings([(stroke.start, stroke.end) for stroke in strokes])
        meetings = shapely.get_coordinates(shapely.node(shapely.multilinestrings(lines))).round(9)
        vertices = list(dict.fromkeys([*self.corners, *sorted(map(tuple, meetings.tolist()))]))
        points = shapely.points(vertices)
        on = shapely.dwithin(lines[:, None], points, 1e-6)
        along = shapely.line_locate_point(lines[:, None], points)
        edges = []
        kinds = []
        angles = []
        for n, stroke in enumerate(strokes):
            for ends in pairwise(sorted(np.flatnonzero(on[n]).tolist(), key=along[n].__getitem__)):
                edges.append(list(ends))
                kinds.append("B" if n < 4 else assignment(stroke.angle))
                angles.append(stroke.angle)
        return {
            "vertices_coords": [[tidy(x), tidy(y)] for x, y in vertices],
            "edges_vertices": edges,
            "edges_assignment": kinds,
            "edges_foldAngle": angles,
        }


def assignment(angle: float) -> str:
    return "V" if angle > 0 else "M" if angle < 0 else "F"


def tidy(number: float) -> float:
    """Three decimals at most, and none on a whole number: every digit of a reply is a token."""
    number = round(float(number), 3)
    return int(number) if number.is_integer() else number
