"""What every building task shares, whether it has one building or three."""

from grpo_course.core.env import Env
from grpo_course.envs.building import text

THEMES = {
    "several agents": ("feeder",),
    "instruction following": ("instruction",),
    "planning from a preview": ("preview",),
    "rising difficulty": ("cost", "comfort", "demand_response"),
}


class BuildingFamily(Env):
    name = "building"
    tasks = tuple(text.SCHEMAS)
    continuation = "teacher"
    themes = THEMES
    # Three rounds, each with a quarter of its prompts from each theme. Only the last theme changes.
    curriculum = tuple(
        {tasks[number % len(tasks)]: 1 / len(THEMES) for tasks in THEMES.values()} for number in range(3)
    )
    hold: int
    _hints: bool
