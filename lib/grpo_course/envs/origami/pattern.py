"""A crease pattern: edges on a flat sheet, and the faces that they cut it into."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import shapely
from scipy.spatial import KDTree

from grpo_course.support.errors import CourseError

OUTSIDE = -1


@dataclass(frozen=True, eq=False)
class Pattern:
    """Checked geometry. Vertices and edges keep the numbers that they had in the FOLD."""

    vertices: np.ndarray  # x, y
    edges: np.ndarray  # two vertices each
    kinds: np.ndarray  # B for boundary, M mountain, V valley, F flat, U unassigned
    angles: np.ndarray  # degrees: 0 is unfolded, a valley is positive
    slack: float  # how far rounding may have moved a coordinate
    sheet: shapely.Polygon
    faces: np.ndarray  # polygons, anticlockwise
    sides: np.ndarray  # the face to the left of each edge, and the face to its right

    @property
    def size(self) -> float:
        """The side of a square with the sheet's area."""
        return self.sheet.area**0.5


def make_pattern(
    vertices: np.ndarray, edges: np.ndarray, kinds: np.ndarray, angles: np.ndarray, slack: float
) -> Pattern:
    """Find the faces from the edges. Where no edge is marked B, the outermost ones are the boundary."""
    lines = shapely.linestrings(vertices[edges])
    _check_vertices(vertices, edges, lines, slack)
    _check_crossings(lines)
    faces = shapely.get_parts(shapely.polygonize(lines))
    sheet = _sheet(edges[kinds == "B"], lines[kinds == "B"]) if "B" in kinds else shapely.union_all(faces)
    if sheet.geom_type != "Polygon":
        raise CourseError("edges_vertices: the boundary must enclose one piece of paper")
    faces = faces[shapely.contains(sheet, shapely.point_on_surface(faces))]  # a hole is no face
    faces = shapely.reverse(shapely.normalize(faces))
    sides = _sides(vertices, edges, faces)
    outermost = (sides == OUTSIDE).any(axis=1)
    for edge in np.flatnonzero(outermost & np.isin(kinds, ["M", "V"])):
        raise CourseError(f"edges_assignment[{edge}] is {kinds[edge]}, but the edge is on the boundary")
    return Pattern(vertices, edges, np.where(outermost, "B", kinds), angles, slack, sheet, faces, sides)


def _check_vertices(vertices: np.ndarray, edges: np.ndarray, lines: np.ndarray, slack: float) -> None:
    used, degrees = np.unique(edges, return_counts=True)
    points = vertices[used]
    gaps, nearest = KDTree(points).query(points, k=2)
    for row in np.flatnonzero(gaps[:, 1] <= 1e-9 * np.ptp(points, axis=0).max()):
        first, second = sorted(used[nearest[row]])
        raise CourseError(
            f"vertices_coords[{first}] and vertices_coords[{second}] are the same point: "
            "a crease pattern on the unfolded sheet was expected"
        )
    # Rounding can leave a crease just short of the edge that it was drawn to.
    ends = used[degrees == 1]
    which, near = shapely.STRtree(lines).query(shapely.points(vertices[ends]), "dwithin", 2 * slack)
    foreign = (edges[near] != ends[which, None]).all(axis=1)
    if foreign.any():
        end, edge = min(zip(ends[which[foreign]], near[foreign], strict=True))
        raise CourseError(f"vertices_coords[{end}] lies on edges_vertices[{edge}]: split the edge there")


def _check_crossings(lines: np.ndarray) -> None:
    """Edges may meet only at their ends. Bisection names a pair without listing every crossing."""

    def tangled(some: np.ndarray) -> bool:
        return not shapely.multilinestrings(some).is_simple

    if tangled(lines):
        late = bisect_left(range(len(lines)), True, key=lambda n: tangled(lines[: n + 1]))
        early = next(n for n in range(late) if tangled(lines[[n, late]]))
        raise CourseError(
            f"edges_vertices[{late}] crosses or overlaps edges_vertices[{early}]: edges may meet only at "
            "their ends"
        )


def _sheet(boundary: np.ndarray, lines: np.ndarray) -> shapely.Geometry:
    corners, degrees = np.unique(boundary, return_counts=True)
    for corner, degree in zip(corners[degrees != 2], degrees[degrees != 2], strict=True):
        raise CourseError(
            f"edges_assignment: the boundary is not a closed loop at vertices_coords[{corner}], "
            f"which is on {degree} of the B edges, not 2"
        )
    return shapely.build_area(shapely.multilinestrings(lines))


def _sides(vertices: np.ndarray, edges: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """A face is to the left of each step round its rings. A crease that ends inside one has it on both."""
    left = {}
    for ring, face in zip(*shapely.get_rings(faces, return_index=True), strict=True):
        points = shapely.get_coordinates(ring).tolist()
        left.update({(*a, *b): face for a, b in pairwise(points)})
    ends = vertices[edges]
    sides = np.array([[left.get((*a, *b), OUTSIDE), left.get((*b, *a), OUTSIDE)] for a, b in ends.tolist()])
    tree = shapely.STRtree(faces)
    shapely.prepare(faces)
    for edge in np.flatnonzero((sides == OUTSIDE).all(axis=1)):
        middle = shapely.Point(ends[edge].mean(axis=0))
        near = np.sort(tree.query(middle))
        around = near[shapely.intersects(faces[near], middle)]
        if not around.size:
            raise CourseError(f"edges_vertices[{edge}] lies outside the paper's boundary")
        sides[edge] = around[0]
    return sides
