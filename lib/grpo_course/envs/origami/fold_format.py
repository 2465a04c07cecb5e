"""FOLD, the JSON format for origami: its fields to a checked pattern, and back."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import shapely
from pydantic import Field, TypeAdapter

from grpo_course.core.env import Action
from grpo_course.envs.origami.folding import fold
from grpo_course.envs.origami.pattern import Pattern, make_pattern
from grpo_course.support.errors import CourseError
from grpo_course.support.files import check_keys, read_values, validate, write_json

MOST_EDGES = 10_000  # and as many vertices
MOST_MEGABYTES = 10
FLAT_ANGLES = {"B": 0, "M": -180, "V": 180, "F": 0, "U": 0}
Point = Annotated[list[Annotated[float, Field(ge=-1e30, le=1e30)]], Field(min_length=2, max_length=3)]


class FoldFile(Action):
    """The fields that are read. Any others, faces included, are ignored."""

    vertices_coords: list[Point] = Field(min_length=3, max_length=MOST_EDGES)
    edges_vertices: list[tuple[int, int]] = Field(min_length=3, max_length=MOST_EDGES)
    edges_assignment: list[str] | None = None
    edges_foldAngle: list[float | None] | None = None


def read_fold(path: str | Path) -> Pattern:
    """The crease pattern in a `.fold` file: at its top level, or else in its first frame with vertices."""
    values = [value for _, value in read_values(path, MOST_MEGABYTES)]
    if len(values) != 1 or not isinstance(top := values[0], dict):
        raise CourseError(f"{path} should hold one JSON object, with vertices_coords and edges_vertices.")
    frames = [top, *(top["file_frames"] if isinstance(top.get("file_frames"), list) else [])]
    frame = next((f for f in frames if isinstance(f, dict) and "vertices_coords" in f), top)
    check_keys(frame, [*FoldFile.model_fields, "file_frames"], path)
    fields = validate(TypeAdapter(FoldFile), frame, path).model_dump()
    # Some exporters give this label to a sheet that lies open, so it explains a fault and is not one.
    labelled = "foldedForm" in str(frame.get("frame_classes"))
    try:
        pattern = to_pattern(fields)
        if labelled:
            _check_one_layer(pattern, frame)
    except CourseError as failure:
        hint = " Its frame_classes says foldedForm, and a crease pattern was expected." if labelled else ""
        raise CourseError(f"{path}: {failure}.{hint}") from None
    return pattern


def _check_one_layer(pattern: Pattern, frame: Mapping[str, Any]) -> None:
    """A flap that is folded flat may cross no edge. Then only the file's own faces show the second layer."""
    try:
        faces = [shapely.Polygon(pattern.vertices[face]) for face in frame.get("faces_vertices") or []]
    except (IndexError, TypeError, ValueError):
        raise CourseError("faces_vertices should list three or more vertices for each face") from None
    if shapely.area(faces).sum() > 1.001 * pattern.sheet.area:
        raise CourseError("faces_vertices: the faces lie on top of each other")


def to_pattern(fields: Mapping[str, Any]) -> Pattern:
    """Check FOLD fields of the right types against each other, and find the faces."""
    points = fields["vertices_coords"]
    edges = fields["edges_vertices"]
    for name in ("edges_assignment", "edges_foldAngle"):
        if fields.get(name) is not None and len(fields[name]) != len(edges):
            raise CourseError(f"{name} has {len(fields[name])} entries, and edges_vertices has {len(edges)}")
    seen: dict[frozenset[int], int] = {}
    for edge, ends in enumerate(edges):
        if not 0 <= min(ends) < max(ends) < len(points):
            raise CourseError(
                f"edges_vertices[{edge}] is {list(ends)}: it needs two different vertices from 0 to "
                f"{len(points) - 1}"
            )
        if (first := seen.setdefault(frozenset(ends), edge)) != edge:
            raise CourseError(f"edges_vertices[{edge}] repeats edges_vertices[{first}]")
    letters = fields.get("edges_assignment") or ["U"] * len(edges)
    given = fields.get("edges_foldAngle") or [None] * len(edges)
    kinds, angles = zip(*map(_crease, range(len(edges)), letters, given), strict=True)
    vertices, slack = _on_the_plane(points, np.unique(edges))
    return make_pattern(vertices, np.array(edges), np.array(kinds), np.array(angles, float), slack)


def _crease(edge: int, letter: str, angle: float | None) -> tuple[str, float]:
    """An edge's kind and angle. With no angle, a mountain or valley is folded flat."""
    kind = letter.strip().upper().replace("J", "F")  # a join is a line that doesn't fold
    if kind not in FLAT_ANGLES:
        raise CourseError(f"edges_assignment[{edge}] is {letter[:20]!r}: use B, M, V, F, U or J")
    if kind == "U" and angle:
        kind = "V" if angle > 0 else "M"
    low, high = sorted((0, FLAT_ANGLES[kind]))
    if angle is not None and not low <= round(angle, 3) <= high:
        wanted = f"from {low} to {high}" if low < high else "0"
        raise CourseError(f"edges_foldAngle[{edge}] is {angle:g}, and must be {wanted} for a {kind} edge")
    return kind, FLAT_ANGLES[kind] if angle is None else min(high, max(low, angle))


def _on_the_plane(points: list[list[float]], used: np.ndarray) -> tuple[np.ndarray, float]:
    """The vertices in the sheet's own plane, and how far rounding may have moved them."""
    given = np.array([[*point, 0.0][:3] for point in points], float)
    span = np.ptp(given[used], axis=0).max()
    if span < 1e-30:
        raise CourseError("vertices_coords: the vertices are all at one point")
    decimals = next((n for n in range(16) if (given.round(n) == given).all()), 16)
    slack = float(np.clip(0.5 * 10.0**-decimals, 1e-5 * span, 5e-4 * span))
    if not np.ptp(given[used, 2]):
        return given[:, :2], slack
    centred = given - given[used].mean(axis=0)
    across, _, up = np.linalg.svd(centred[used], full_matrices=False)[2]
    up = up * np.sign(up[np.abs(up).argmax()])  # seen from the side that its nearest axis points to
    heights = np.abs(centred[used] @ up)
    if heights.max() > 1e-3 * span:
        raise CourseError(
            f"vertices_coords[{used[heights.argmax()]}] is off the plane of the others: "
            "a crease pattern on the unfolded sheet was expected"
        )
    return centred @ np.array([across, np.cross(up, across)]).T, slack


def write_fold(pattern: Pattern, path: str | Path, folded: bool = False) -> None:
    """Write the crease pattern, or its folded form in 3D, with angles and the outline of each face."""
    number = {tuple(pattern.vertices[v]): int(v) for v in np.unique(pattern.edges)}
    outlines = [shapely.get_coordinates(face.exterior)[:-1] for face in pattern.faces]
    record = {
        "file_spec": 1.1,
        "file_creator": "grpo-course",
        "frame_classes": ["foldedForm" if folded else "creasePattern"],
        "frame_attributes": ["3D" if folded else "2D"],
        "vertices_coords": (fold(pattern).vertices if folded else pattern.vertices).tolist(),
        "edges_vertices": pattern.edges.tolist(),
        "edges_assignment": pattern.kinds.tolist(),
        "edges_foldAngle": pattern.angles.tolist(),
        "faces_vertices": [[number[tuple(point)] for point in outline] for outline in outlines],
    }
    write_json(path, record)
