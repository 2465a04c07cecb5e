"""Play trajectories again, for a drawing of what the prompts did not show."""

from collections.abc import Sequence
from typing import Any

from grpo_course.core.env import Env
from grpo_course.core.episodes import Trajectory
from grpo_course.support.errors import CourseError


def check_drawable(env: Env, trajectories: Sequence[Trajectory], one_seed: bool = False) -> None:
    own = {(t.env, t.task) for t in trajectories} == {(env.name, env.task)}
    if not own or (one_seed and len({t.seed for t in trajectories}) > 1):
        same = ", all from the same seed" if one_seed else ""
        raise CourseError(f"Give one or more trajectories of the {env.task} task{same}.")


def play_back(env: Env, trajectory: Trajectory) -> list[Any]:
    """A fork of the environment at the trajectory's start, and one after each of its turns."""
    frames = [env.fork()]
    frames[0].reset(trajectory.seed)
    for turn in trajectory.turns:
        frames.append(frames[-1].fork())
        frames[-1].step("" if turn.said.truncated else turn.reply)
    return frames
