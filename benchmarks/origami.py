"""Time the check of a large crease pattern: read the file, find its faces, test each vertex and fold it.

    python benchmarks/origami.py [--cells N] [--json]

The pattern is a Miura fold of N by N cells. The default has 2,112 edges.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from grpo_course.envs.origami import check, read_fold
from grpo_course.support.machine import hardware

REPEATS = 5


def miura(cells: int) -> dict[str, Any]:
    """Straight rows, and zigzag columns that are mountains and valleys in turn. It folds flat."""
    side, edges, kinds = cells + 1, [], []
    for row in range(side):
        for column in range(side):
            here = row * side + column
            if column < cells:
                edges.append([here, here + 1])
                kinds.append("B" if row in (0, cells) else "MV"[(row + column) % 2])
            if row < cells:
                edges.append([here, here + side])
                kinds.append("B" if column in (0, cells) else "MV"[column % 2])
    points = [[column + 0.3 * (row % 2), row] for row in range(side) for column in range(side)]
    return {"vertices_coords": points, "edges_vertices": edges, "edges_assignment": kinds}


def seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cells", type=int, default=32, choices=range(2, 71), metavar="N", help="2 to 70")
    parser.add_argument("--json", action="store_true", help="print every figure, as JSON")
    args = parser.parse_args()
    pattern = miura(args.cells)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "miura.fold").write_text(json.dumps(pattern))
        command = [sys.executable, "-m", "grpo_course.envs.origami", str(path)]
        result = check(read_fold(path)) | {
            "edges": len(pattern["edges_vertices"]),
            "seconds": seconds(lambda: check(read_fold(path))),
            "command_seconds": seconds(lambda: subprocess.run(command, check=True, capture_output=True)),
        }
    if args.json:
        print(json.dumps(result | {"hardware": hardware()}, indent=1))
    else:
        print(
            "{edges:,} edges, {faces:,} faces, closure error {closure_error:.0e}: {seconds:.2f} s, or "
            "{command_seconds:.2f} s as a command with Python's start-up".format(**result)
        )


if __name__ == "__main__":
    main()
