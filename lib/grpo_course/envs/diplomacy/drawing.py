"""Draw the board as a network: a dot for each province, a line for each border, and the orders on top."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection

from grpo_course.core.env import Env
from grpo_course.core.episodes import Trajectory
from grpo_course.envs.diplomacy.board import CENTRES, MAP, PLACES, Position, neighbours, province
from grpo_course.envs.diplomacy.players import target
from grpo_course.envs.playback import check_drawable, play_back
from grpo_course.support.figures import BLUE, ORANGE, Picture

MOST_TURNS = 3  # of a longer game, the first, the last and one between
KEY = (
    "Blue: the policy. Orange: its rivals. A: army. F: fleet. Arrow: move. Dotted: support or convoy. "
    "Star: supply centre, in its owner's colour."
)


@functools.cache
def _spots() -> dict[str, np.ndarray]:
    """Where each province lies, read from the installed package's own map."""
    pattern = r'PROVINCE name="(\w+)">\s*<jdipNS:UNIT x="([\d.]+)" y="([\d.]+)"'
    found = re.findall(pattern, Path(MAP.svg_path).read_text(encoding="utf-8"))
    return {name.upper(): np.array([float(x), -float(y)]) for name, x, y in found if name.upper() in PLACES}


def draw_games(env: Env, trajectories: Sequence[Trajectory]) -> Picture:
    check_drawable(env, trajectories)
    games = [play_back(env, trajectory) for trajectory in trajectories]
    held = {province(unit) for frames in games for frame in frames for unit, _ in frame.state.units}
    area = np.array([_spots()[place] for place in held])
    middle = (area.min(0) + area.max(0)) / 2
    reach = max(170, np.ptp(area, axis=0).max() / 2 + 70)
    columns = min(MOST_TURNS, max(map(len, games)) - 1) + 1
    side = 3.6 if reach < 500 else 5.5
    figure = Picture(side * columns, side * len(games) + 0.5)
    for row, frames, played in zip(
        figure.subplots(len(games), columns, squeeze=False), games, trajectories, strict=True
    ):
        for ax in row:
            ax.axis("off")
            ax.set(xlim=middle[0] + [-reach, reach], ylim=middle[1] + [-reach, reach], xticks=[], yticks=[])
        for ax, turn in zip(
            row[:-1], np.linspace(0, len(frames) - 2, columns - 1).round().astype(int), strict=True
        ):
            position = frames[turn].state
            _board(ax, position, frames[0].power, frames[turn + 1].orders)
            ax.set_title(f"{played.policy}: {position.season} {position.phase[1:5]}")
        _board(row[-1], frames[-1].state, frames[0].power, ())
        row[-1].set_title(f"the end: score {played.score:.2f}")
    figure.supxlabel(KEY, size=9)
    return figure


def _board(ax: Any, position: Position, power: str, orders: Sequence[str]) -> None:
    spots = _spots()
    owners = dict(position.centres)
    borders = {(p[:3], q[:3]) for p in PLACES for kind in "AF" for q in neighbours(f"{kind} {p}") if p < q}
    ax.add_collection(
        LineCollection([(spots[p], spots[q]) for p, q in sorted(borders)], colors="#e2e2e2", zorder=0)
    )
    for place, spot in spots.items():
        if place in CENTRES:
            colour = "white" if place not in owners else BLUE if owners[place] == power else ORANGE
            ax.scatter(
                *spot,
                240 if place in position.occupiers else 110,
                colour,
                marker="*",
                edgecolors="black",
                linewidths=0.6,
            )
        else:
            ax.scatter(*spot, 25, "#b9d7ea" if MAP.area_type(place) == "WATER" else "#bbbbbb")
        ax.annotate(
            place,
            spot,
            (0, -13),
            textcoords="offset points",
            ha="center",
            size=7,
            annotation_clip=True,
            clip_on=True,
        ).set_in_layout(False)
    for unit, owner in position.units:
        box = {
            "boxstyle": "square,pad=0.15" if owner == power else "circle,pad=0.1",
            "color": BLUE if owner == power else ORANGE,
        }
        ink = "white" if owner == power else "black"
        ax.annotate(
            unit[0],
            spots[province(unit)],
            (9, 6),
            textcoords="offset points",
            color=ink,
            weight="bold",
            size=9,
            bbox=box,
        )
    for order in orders:
        if (verb := order.split()[2]) != "H":
            colour = BLUE if position.occupiers[province(order)] == power else ORANGE
            look = {"arrowstyle": "-|>" if verb == "-" else "-", "linestyle": "-" if verb == "-" else ":"}
            arrow = look | {
                "color": colour,
                "linewidth": 2,
                "shrinkA": 5,
                "shrinkB": 6,
                "connectionstyle": "arc3,rad=0.15",
            }
            ax.annotate("", spots[target(order)], spots[province(order)], arrowprops=arrow).set_in_layout(
                False
            )
