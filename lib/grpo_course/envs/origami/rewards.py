"""The two rewards: is the pattern one that this paper can be folded on, and does it give the target?"""

import numpy as np
import shapely

from grpo_course.envs.origami.folding import Folded, fold, vertex_faults
from grpo_course.envs.origami.pattern import Pattern
from grpo_course.support.errors import CourseError

DOTS = 20  # along each side of the paper
OUTLINE_LIMIT = 0.005  # as shares of the sheet's size
TEAR_LIMIT = 0.01


def valid_fold(pattern: Pattern, width: float, height: float) -> np.ndarray:
    """Where a grid of dots on the paper ends up. A pattern that can't be folded raises, with the reason."""
    for vertex in np.setdiff1d(np.arange(len(pattern.vertices)), pattern.edges):
        raise CourseError(f"vertices_coords[{vertex}] is on no edge")
    dots = _dots(pattern, width, height)
    if np.abs(pattern.angles).max() < 1:
        raise CourseError("edges_foldAngle: no crease turns by 1 degree or more, so nothing is folded")
    for fault in vertex_faults(pattern):
        raise CourseError(fault)
    folded = fold(pattern)
    if folded.closure_error > TEAR_LIMIT:
        raise CourseError(
            f"edges_foldAngle: the paper tears at edges_vertices[{folded.widest_gap}], where its faces miss "
            f"each other by {folded.closure_error:.0%} of its size"
        )
    return _place(folded, dots)


def _dots(pattern: Pattern, width: float, height: float) -> np.ndarray:
    """The grid, laid on the sheet wherever it lies and however it is turned."""
    box = shapely.oriented_envelope(pattern.sheet)
    limit = OUTLINE_LIMIT * (width * height) ** 0.5
    corners = shapely.get_coordinates(box)
    sides = corners[[1, 3]] - corners[0]
    for across, up in (sides, sides[::-1]):
        misfit = max(abs(np.hypot(*across) - width), abs(np.hypot(*up) - height))
        if misfit > limit or pattern.sheet.interiors:
            continue
        if shapely.hausdorff_distance(box.boundary, pattern.sheet.boundary, densify=0.25) <= limit:
            shares = (np.arange(DOTS) + 0.5) / DOTS
            return corners[0] + shares[:, None, None] * across + shares[None, :, None] * up
    raise CourseError(
        f"vertices_coords: the B edges must outline the unfolded paper, a {width:g} by {height:g} rectangle"
    )


def _place(folded: Folded, dots: np.ndarray) -> np.ndarray:
    shapely.prepare(faces := folded.pattern.faces)
    on = shapely.intersects_xy(faces[:, None, None], dots[..., 0], dots[..., 1])
    return folded.place(dots, on.argmax(axis=0))


def shape_match(dots: np.ndarray, target: np.ndarray, width: float, height: float) -> float:
    """1 for the target's shape, and 0 for any that is no nearer to it than the unfolded sheet is."""
    shares = (np.arange(DOTS) + 0.5) / DOTS
    unfolded = np.stack(np.meshgrid(width * shares, height * shares, 0.0, indexing="ij"), axis=-1)[:, :, 0]
    left = distance(dots, target, width == height) / distance(unfolded, target, width == height)
    return round(max(0.0, 1 - left) ** 2, 5)


def distance(dots: np.ndarray, target: np.ndarray, square: bool) -> float:
    """The root mean square distance between matching dots, after the best rigid motion (Kabsch's method).

    Blank paper has no top or front, so each way of laying the grid on the sheet is tried.
    """
    ways = [dots, dots[::-1], dots[:, ::-1], dots[::-1, ::-1]]
    ways += [way.swapaxes(0, 1) for way in ways if square]
    ours = np.reshape(ways, (len(ways), -1, 3)) - dots.mean(axis=(0, 1))
    theirs = target.reshape(-1, 3) - target.mean(axis=(0, 1))
    covariances = theirs.T @ ours
    spread = np.linalg.svd(covariances, compute_uv=False)
    spread[:, 2] *= np.sign(np.linalg.det(covariances))  # a mirror image is another shape
    squares = (ours[0] ** 2).sum() + (theirs**2).sum() - 2 * spread.sum(axis=1).max()
    return float(np.sqrt(max(0.0, squares) / len(theirs)))
