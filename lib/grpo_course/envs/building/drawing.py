"""Draw a day in the building."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np

from grpo_course.core.env import Env
from grpo_course.core.episodes import Trajectory
from grpo_course.envs.building.day import HOURS_PER_TICK, TICKS
from grpo_course.envs.playback import check_drawable, play_back
from grpo_course.support.figures import BLUE, GREEN, GREY, ORANGE, PINK, RED, Picture, label

LOOKS = [(ORANGE, "--"), (BLUE, "-"), (GREEN, "-."), (PINK, ":"), (RED, "-")]


def draw_day(env: Env, trajectories: Sequence[Trajectory]) -> Picture:
    check_drawable(env, trajectories, one_seed=True)
    figure = Picture(9, 6)
    hours = np.arange(TICKS + 1) * HOURS_PER_TICK
    room, store, price = figure.subplots(3, sharex=True, height_ratios=[3, 2, 2])
    for trajectory, (colour, style) in zip(trajectories, cycle(LOOKS)):
        frames = play_back(env, trajectory)
        own = frames[-1]
        states = [frame.state for frame in frames]
        name = f"{trajectory.policy}: score {trajectory.score:.2f}, bill \\${own.state.cost:.2f}"
        room.plot(hours, [states[0].temperature, *own.state.temperatures], style, color=colour, label=name)
        store.plot([hours[s.tick] for s in states], [s.store for s in states], style, color=colour)
    room.axhspan(*own.goal.band, color=GREEN, alpha=0.1, label="target band")
    room.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    price.stairs(100 * np.array(own.day.price), hours, color=GREY, fill=True)
    label(room, f"{env.task}, seed {trajectories[0].seed}", "", "room (°C)")
    label(store, "", "", "store (kWh)", ylim=(-4, 104))
    label(price, "", "hour", "price (cents)", xlim=(0, 24), xticks=range(0, 25, 4))
    return figure


def draw_feeder(env: Env, trajectories: Sequence[Trajectory], limit: float) -> Picture:
    check_drawable(env, trajectories, one_seed=True)
    figure = Picture(9, 3.2)
    hours = np.arange(TICKS + 1) * HOURS_PER_TICK
    ax = figure.subplots()
    for trajectory, (colour, style) in zip(trajectories, cycle(LOOKS)):
        own = play_back(env, trajectory)[-1]
        name = f"{trajectory.policy}: score {trajectory.score:.2f}"
        ax.stairs(
            own.load_kw(), hours, baseline=None, color=colour, linestyle=style, linewidth=1.5, label=name
        )
    ax.stairs(own.other_kw, hours, color=GREY, alpha=0.4, fill=True, label="load that no policy controls")
    ax.axhline(limit, color="black", linewidth=0.8, label="the limit")
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    title = f"feeder, seed {trajectories[0].seed}"
    label(ax, title, "hour", "load (kW)", xlim=(0, 24), xticks=range(0, 25, 4), ylim=(190, None))
    return figure
