"""A warehouse network: ship goods now, so that they can be sold later."""

from grpo_course.envs.supply.env import SupplyEnv

__all__ = ["SupplyEnv"]
