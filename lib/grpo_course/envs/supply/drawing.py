"""Draw a season: a row for each trajectory, with its network, its stock and its flows."""

import math
from collections import Counter
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from grpo_course.core.env import Env
from grpo_course.core.episodes import Trajectory
from grpo_course.envs.playback import check_drawable, play_back
from grpo_course.envs.supply.rules import DEPOT, State
from grpo_course.envs.supply.season import Network
from grpo_course.support.figures import BLUE, GREEN, GREY, ORANGE, PINK, RED, SKY, Picture, label

COLOURS = (BLUE, ORANGE, GREEN, PINK, SKY, RED, GREY)


def draw_season(env: Env, trajectories: Sequence[Trajectory]) -> Picture:
    check_drawable(env, trajectories, one_seed=True)
    figure = Picture(12, 0.5 + 3 * len(trajectories))
    rows = figure.subplots(len(trajectories), 3, squeeze=False, sharex="col", sharey="col")
    for (network, stock, flows), trajectory in zip(rows, trajectories, strict=True):
        frames = play_back(env, trajectory)
        net = frames[0].network
        states = [frame.state for frame in frames]
        _network(network, net, states)
        network.set_title(f"{trajectory.policy}: score {trajectory.score:.2f}, profit \\${states[-1].earned}")
        _stock(stock, net, states)
        _flows(flows, states[1:])
    for ax in rows[0, 1:]:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.yaxis.set_major_locator(MaxNLocator(5, integer=True))
        ax.set_ylim(bottom=0)
    rows[0, 2].legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    figure.suptitle(f"{env.task}, seed {trajectories[0].seed}")
    return figure


def _network(ax: Axes, net: Network, states: Sequence[State]) -> None:
    """An arrow's width follows the units that it carried in the season. Trades between warehouses curve."""
    turn = 2 * math.pi / len(net.warehouses)
    places = {DEPOT: (0.0, 0.0)}
    places |= {w: (math.sin(n * turn), math.cos(n * turn)) for n, w in enumerate(net.warehouses)}
    carried = Counter[tuple[str, str]]()
    for state in states:
        for source, target, _, units in state.moves:
            carried[source, target] += units
    usual = net.usual * len(net.products) * net.rounds / len(net.warehouses)
    for (source, target), units in carried.items():
        bend, colour = (0, "#555555") if source == DEPOT else (0.2, "#bbbbbb")
        arrow = {"arrowstyle": "-|>", "connectionstyle": f"arc3,rad={bend}", "shrinkA": 17, "shrinkB": 17}
        ax.annotate(
            "",
            places[target],
            places[source],
            arrowprops=arrow | {"color": colour, "lw": 0.4 + 4 * units / usual},
        )
    for (name, place), colour in zip(places.items(), ("black", *COLOURS), strict=False):
        box = {"boxstyle": "round", "facecolor": "white", "edgecolor": colour, "lw": 2}
        flow = sum(units for pair, units in carried.items() if pair[name != DEPOT] == name)
        ax.text(
            *place,
            f"{name}\n{flow} {'out' if name == DEPOT else 'in'}",
            ha="center",
            va="center",
            size=8,
            bbox=box,
        )
    ax.set(xlim=(-1.3, 1.3), ylim=(-1.25, 1.25))
    ax.axis("off")


def _stock(ax: Axes, net: Network, states: Sequence[State]) -> None:
    rounds = range(1, len(states) + 1)
    for warehouse, colour in zip(net.warehouses, COLOURS, strict=False):
        ax.plot(
            rounds, [sum(s.stock[warehouse, p] for p in net.products) for s in states], ".-", color=colour
        )
    label(ax, "Stock as the round opens", "round", "units")


def _flows(ax: Axes, states: Sequence[State]) -> None:
    rounds = [s.round for s in states]
    sold = [sum(s.sold.values()) for s in states]
    ax.bar(rounds, sold, color=SKY, label="sold")
    ax.bar(rounds, [sum(s.lost.values()) for s in states], bottom=sold, color=RED, label="lost orders")
    ax.plot(rounds, [sum(move[-1] for move in s.moves) for s in states], ".-", color="black", label="shipped")
    label(ax, "Flows", "round", "units")
