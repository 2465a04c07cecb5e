"""Draw an incident's timeline."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.patches import Patch

from grpo_course.core.env import Env
from grpo_course.core.episodes import Trajectory
from grpo_course.envs.incident.system import NEEDS
from grpo_course.envs.playback import check_drawable, play_back
from grpo_course.support.figures import ORANGE, RED, Picture, label

LOOKS = {"at fault": (RED, "//"), "failing with it": (ORANGE, ""), "healthy": ("#eeeeee", "")}


def draw_timelines(env: Env, trajectories: Sequence[Trajectory]) -> Picture:
    check_drawable(env, trajectories)
    longest = max(len(trajectory.turns) for trajectory in trajectories)
    figure = Picture(min(14, 4 + 0.55 * longest), 0.4 + 3 * len(trajectories))
    for ax, trajectory in zip(
        figure.subplots(len(trajectories), squeeze=False)[:, 0], trajectories, strict=True
    ):
        _timeline(ax, env, trajectory)
        ax.set_xlim(0.5, longest + 0.5)
    keys = [Patch(facecolor=colour, hatch=hatch, label=name) for name, (colour, hatch) in LOOKS.items()]
    figure.legend(handles=keys, frameon=False, loc="outside upper right", ncols=3)
    return figure


def _timeline(ax: Axes, env: Env, trajectory: Trajectory) -> None:
    """A column per turn: the services as they were when the action was chosen."""
    history = [frame.incident for frame in play_back(env, trajectory)]
    deeds = []
    for column, (turn, incident) in enumerate(zip(trajectory.turns, history, strict=False), 1):
        for service in NEEDS:
            reading = incident.system.probe(service)
            colour, hatch = LOOKS[
                "healthy" if reading.healthy else "at fault" if reading.own else "failing with it"
            ]
            ax.barh(service, 0.94, 0.85, column - 0.47, color=colour, hatch=hatch, edgecolor="white")
        action = turn.action or {"action": "(invalid)"}
        deeds.append(f"{incident.board.turn + 1} {action['action']} {action.get('fix', '')}".strip())
    faults = ", ".join(f"{fault.cause} in {fault.service}" for fault in history[-1].struck)
    ax.set_xticks(range(1, len(deeds) + 1), deeds, rotation=35, ha="right", rotation_mode="anchor", size=8)
    label(ax, f"{trajectory.policy}: {faults}; score {trajectory.score:.2f}", "turn, and its action", "")
