"""Fold a pattern with rigid faces, and test the vertices that are to lie flat."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import shapely
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import dijkstra
from scipy.spatial.transform import Rotation

from grpo_course.envs.origami.pattern import OUTSIDE, Pattern


@dataclass(frozen=True, eq=False)
class Folded:
    """Each face's rigid motion as a 4 x 4 matrix, and the widest gap as a share of the sheet's size."""

    pattern: Pattern
    motions: np.ndarray
    closure_error: float
    widest_gap: int | None  # the edge that it is at

    def place(self, points: np.ndarray, faces: np.ndarray | int) -> np.ndarray:
        """Where points of the flat sheet go, given the face that each is on."""
        return _move(self.motions[faces], points)

    @property
    def vertices(self) -> np.ndarray:
        faces = np.zeros(len(self.pattern.vertices), int)
        faces[self.pattern.edges] = self.pattern.sides.max(axis=1, keepdims=True)
        return self.place(self.pattern.vertices, faces)

    def polygons(self) -> list[np.ndarray]:
        """Each face's outline in space."""
        rings = shapely.get_exterior_ring(self.pattern.faces)
        return [self.place(shapely.get_coordinates(ring)[:-1], face) for face, ring in enumerate(rings)]


def fold(pattern: Pattern, amount: float = 1.0) -> Folded:
    """Hold the largest face still, and turn each crease by `amount` of its angle.

    Each face is reached by one chain of creases. The creases left over are the test: if one would put
    a face somewhere else, the paper tears.
    """
    inner = (pattern.sides != OUTSIDE).all(axis=1)
    (left, right) = pattern.sides[inner].T
    (start, end) = pattern.vertices[pattern.edges[inner].T]
    lengths = np.linalg.norm(end - start, axis=1)
    count = len(pattern.faces)
    motions = np.tile(np.eye(4), (count, 1, 1))
    if not inner.any():
        return Folded(pattern, motions, 0.0, None)
    turns = _hinges(start, (end - start) / lengths[:, None], amount * pattern.angles[inner])

    # Chains prefer long creases, whose direction suffers least from rounded coordinates.
    hinge = {tuple(sorted((left[n], right[n]))): n for n in np.argsort(lengths)}
    costs = pattern.size / lengths[list(hinge.values())]
    graph = csr_matrix((costs, tuple(np.array(list(hinge)).T)), shape=(count, count))
    root = shapely.area(pattern.faces).argmax()
    distances, parents = dijkstra(graph, directed=False, indices=root, return_predecessors=True)
    for face in np.argsort(distances)[1:]:
        n = hinge[tuple(sorted((face, parents[face])))]
        motions[face] = motions[parents[face]] @ (turns[n] if face == right[n] else np.linalg.inv(turns[n]))

    beside = start + (end - start) @ [[0, -1], [1, 0]]  # off the crease, so that a wrong angle shows too
    probes = np.array([start, end, beside])
    gaps = np.linalg.norm(_move(motions[left] @ turns - motions[right], probes), axis=-1).max(axis=0)
    return Folded(
        pattern, motions, float(gaps.max() / pattern.size), int(np.flatnonzero(inner)[gaps.argmax()])
    )


def _hinges(start: np.ndarray, direction: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """For each crease, the motion of its right side while its left is held. A valley lifts it."""
    turns = np.tile(np.eye(4), (len(start), 1, 1))
    axes = np.c_[direction, np.zeros(len(start))]
    turns[:, :3, :3] = Rotation.from_rotvec(-np.radians(degrees)[:, None] * axes).as_matrix()
    turns[:, :3, 3] = np.c_[start, np.zeros(len(start))] - _move(turns, start)
    return turns


def _move(motions: np.ndarray, points: np.ndarray) -> np.ndarray:
    return (motions[..., :3, :2] @ points[..., None])[..., 0] + motions[..., :3, 3]


def vertex_faults(pattern: Pattern) -> list[str]:
    """Maekawa's and Kawasaki's conditions, at each inner vertex whose creases are all folded flat."""
    around = defaultdict(list)
    rim = set(pattern.edges[pattern.kinds == "B"].flat)
    for edge in np.flatnonzero(pattern.angles):
        for here, there in (pattern.edges[edge], pattern.edges[edge, ::-1]):
            x, y = pattern.vertices[there] - pattern.vertices[here]
            around[here].append((math.atan2(y, x), math.hypot(x, y), edge))
    faults = []
    for vertex in sorted(around.keys() - rim):
        headings, lengths, edges = map(list, zip(*sorted(around[vertex]), strict=True))
        if np.abs(pattern.angles[edges]).min() < 179.999:
            continue
        mountains, valleys, free = map(pattern.kinds[edges].tolist().count, "MVU")
        turn = sum(headings[1::2]) - sum(headings[::2])
        if all(abs(mountains - valleys + 2 * n - free) != 2 for n in range(free + 1)):
            faults.append(
                f"vertices_coords[{vertex}] breaks Maekawa's condition: its mountains ({mountains}) and "
                f"valleys ({valleys}) must differ by 2"
            )
        elif abs(turn - math.pi) > sum(2 * pattern.slack / length for length in lengths):
            faults.append(
                f"vertices_coords[{vertex}] breaks Kawasaki's condition: every other angle round it adds up "
                f"to {math.degrees(turn):.2f} degrees, not 180"
            )
    return faults


def check(pattern: Pattern) -> dict[str, Any]:
    """What can be said of a pattern without stacking its layers.

    A U edge may be a crease of unknown direction or a mere line. The reading with fewer faults is reported.
    """
    unassigned = pattern.kinds == "U"
    flat = 180.0 * (pattern.kinds == "V") - 180.0 * (pattern.kinds == "M")
    readings = {"creases": 180.0 * unassigned} | ({"lines": 0.0 * unassigned} if unassigned.any() else {})
    faults = {name: vertex_faults(replace(pattern, angles=flat + extra)) for name, extra in readings.items()}
    reading = min(faults, key=lambda name: len(faults[name]))
    return {
        "faces": len(pattern.faces),
        "locally_flat_foldable": not faults[reading],
        "closure_error": fold(replace(pattern, angles=pattern.angles + readings[reading])).closure_error,
        "faults": faults[reading],
        "unassigned_edges_read_as": reading if unassigned.any() else None,
        "note": "Only each vertex is tested. Whether the layers can be stacked is not.",
    }
