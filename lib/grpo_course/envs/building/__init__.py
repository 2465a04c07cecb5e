"""Building energy control: keep a building cool through a day, for little money."""

from grpo_course.envs.building.env import BuildingEnv
from grpo_course.envs.building.single import Preview

__all__ = ["BuildingEnv", "Preview"]
