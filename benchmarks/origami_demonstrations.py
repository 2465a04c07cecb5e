"""Print demonstrations of whole FOLD for origami's `classics`, on the train split's paper.

    python benchmarks/origami_demonstrations.py > folds.jsonl

Each is `heuristic`'s pattern, written so that a small model can learn it. The title does the working, so the
coordinates only have to be copied. The vertices go round the rim, and there are no spaces between them.
docs/results.md has the run that begins from these.
"""

import json
from math import atan2, tau
from typing import Any

import grpo_course as course
from grpo_course.envs.origami.sheet import tidy
from grpo_course.envs.origami.targets import CLASSICS, Target, make_target

EXAMPLES = 2000


def working(shape: str, target: Target) -> str:
    """Such as "letter vertical, 11/3=3.667, 22/3=7.333"."""
    width, height = target.sheet.width, target.sheet.height
    if shape == "triangle":
        return shape
    if shape == "quarter":
        return f"{shape}, {width}/2={tidy(width / 2)}, {height}/2={tidy(height / 2)}"
    line = "vertical" if "vertical" in target.words else "horizontal"
    span, parts = target.sheet.span(line), len(target.creases) + 1
    sums = [f"{n * span}/{parts}={tidy(n * span / parts)}" for n in range(1, parts)]
    return ", ".join([f"{shape} {line}", *sums])


def round_the_rim(target: Target) -> dict[str, Any]:
    """The target's FOLD, with its vertices in order from the origin, and any in the centre last."""
    fold = target.sheet.complete(target.creases)
    points = [tuple(point) for point in fold["vertices_coords"]]
    centre = (target.sheet.width / 2, target.sheet.height / 2)

    def bearing(point: tuple[float, float]) -> float:
        return atan2(point[1] - centre[1], point[0] - centre[0])

    walk = sorted(points, key=lambda point: (point == centre, (bearing(point) - bearing((0, 0))) % tau))
    ends = [sorted(walk.index(points[v]) for v in edge) for edge in fold["edges_vertices"]]
    rows = zip(ends, fold["edges_assignment"], fold["edges_foldAngle"], strict=True)
    edges, kinds, angles = zip(*sorted(rows, key=lambda row: (row[1] != "B", row[0])), strict=True)
    return {
        "vertices_coords": walk,
        "edges_vertices": edges,
        "edges_assignment": kinds,
        "edges_foldAngle": angles,
    }


if __name__ == "__main__":
    for seed in course.seeds("train", EXAMPLES):
        target = make_target("classics", seed)
        fold = {"frame_title": working(CLASSICS[seed % len(CLASSICS)], target)} | round_the_rim(target)
        print(json.dumps({"prompt": target.prompt, "reply": json.dumps(fold, separators=(",", ":"))}))
