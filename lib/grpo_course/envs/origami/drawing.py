"""Draw crease patterns and folded paper, as figures and under a slider."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from mpl_toolkits.mplot3d.art3d import Poly3DCollection

from grpo_course.core.env import Env
from grpo_course.core.episodes import Trajectory
from grpo_course.envs.origami.folding import fold
from grpo_course.envs.origami.pattern import Pattern
from grpo_course.envs.origami.rewards import TEAR_LIMIT
from grpo_course.envs.playback import check_drawable
from grpo_course.support.errors import CourseError
from grpo_course.support.figures import BLUE, GREEN, GREY, ORANGE, RED, Picture

LOOKS = {
    "B": ("boundary", "black", "-"),
    "V": ("valley", BLUE, "--"),
    "M": ("mountain", RED, "-."),
    "F": ("flat", GREY, ":"),
    "U": ("unassigned", GREEN, ":"),
}


def draw_attempts(env: Env, trajectories: Sequence[Trajectory]) -> Picture:
    check_drawable(env, trajectories)
    figure = Picture(10, 3.3 * len(trajectories))
    own: Any = env.fork()
    rows = figure.subfigures(len(trajectories), squeeze=False)[:, 0]
    for row, trajectory in zip(rows, trajectories, strict=True):
        prompt = own.reset(trajectory.seed)
        (turn,) = trajectory.turns
        if prompt != turn.prompt:
            raise CourseError(f"Seed {trajectory.seed} shows another prompt here than in the trajectory.")
        row.suptitle(textwrap.fill(f"{trajectory.policy}: {prompt}", 110), weight="bold", size=10)
        if turn.valid:
            _flat(row.add_subplot(1, 3, 1), pattern := own.pattern(turn.action))
            _solid(row, (1, 3, 2), pattern, f"folded: shape_match {trajectory.score:.2f}")
        else:
            reason = textwrap.fill(textwrap.shorten(f"Invalid: {turn.error}", 300), 60)
            row.text(0.33, 0.5, reason, ha="center", va="center", color=RED, parse_math=False)
            row.add_subplot(1, 3, (1, 2)).axis("off")
        _solid(row, (1, 3, 3), own.pattern(), "target", colour=GREEN)
    return figure


def draw_pattern(pattern: Pattern, amounts: Sequence[float] = (1.0,)) -> Picture:
    """The pattern, beside the sheet with its creases turned by each of these shares of their angles."""
    figure = Picture(3.0 * (1 + len(amounts)), 3.3)
    columns = 1 + len(amounts)
    _flat(figure.add_subplot(1, columns, 1), pattern)
    for column, amount in enumerate(amounts, 2):
        _solid(figure, (1, columns, column), pattern, f"{amount:.0%} folded", amount)
    return figure


def slider(pattern: Pattern) -> Any:
    """A widget that folds the sheet as you drag. `draw_pattern` with several amounts is its still form."""
    import ipywidgets

    def picture(amount: float) -> bytes:
        return draw_pattern(pattern, [amount])._repr_png_()

    handle = ipywidgets.FloatSlider(0.5, min=0, max=1, step=0.05, description="folded")
    image = ipywidgets.Image(value=picture(handle.value), format="png", layout={"width": "540px"})
    handle.observe(lambda change: setattr(image, "value", picture(change["new"])), "value")
    return ipywidgets.VBox([handle, image])


def _flat(ax: Any, pattern: Pattern) -> None:
    ends = pattern.vertices[pattern.edges]
    for kind, (name, colour, style) in LOOKS.items():
        if kind in pattern.kinds:
            chosen = ends[pattern.kinds == kind]
            label = None if kind == "B" else name
            ax.add_collection(LineCollection(list(chosen), colors=colour, linestyles=style, label=label))
    if np.count_nonzero(pattern.angles) <= 8:
        for edge in np.flatnonzero(pattern.angles):
            box = {"color": "white", "pad": 1}
            ax.annotate(f"{pattern.angles[edge]:g}°", ends[edge].mean(axis=0), ha="center", size=8, bbox=box)
    if (pattern.kinds != "B").any():
        ax.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=2, fontsize=8)
    ax.autoscale()
    ax.set(title="crease pattern", aspect="equal")
    ax.spines[:].set_visible(False)


def _solid(
    figure: Any,
    place: tuple[int, ...],
    pattern: Pattern,
    title: str,
    amount: float = 1.0,
    colour: str = ORANGE,
) -> None:
    folded = fold(pattern, amount)
    ax = figure.add_subplot(*place, projection="3d")
    polygons = folded.polygons()
    ax.add_collection3d(Poly3DCollection(polygons, facecolors=colour, edgecolors="black", alpha=0.45, lw=0.7))
    points = np.concatenate(polygons)
    # The scale is the unfolded sheet's, so that shapes can be compared across panels.
    centre = (points.min(axis=0) + points.max(axis=0)) / 2
    reach = np.ptp(pattern.sheet.exterior.coords, axis=0)
    x, y, z = centre[:, None] + np.array([-0.5, 0.5]) * reach.max()
    tear = f"\ntorn by {folded.closure_error:.0%} of its size" if folded.closure_error > TEAR_LIMIT else ""
    ax.set(xlim=x, ylim=y, zlim=z, title=title + tear)
    ax.set_box_aspect((1, 1, 1), zoom=1.2)
    ax.view_init(elev=24, azim=-58)
    ax.axis("off")
