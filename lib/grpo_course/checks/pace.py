"""How fast this machine trains, measured by taking a few real steps."""

import time
from dataclasses import dataclass

from grpo_course.core.agent import Agent
from grpo_course.core.env import Env
from grpo_course.core.episodes import collect
from grpo_course.core.splits import seeds
from grpo_course.settings.profiles import Profile
from grpo_course.support.errors import CourseError
from grpo_course.training.loop import train

TRIAL_STEPS = 5


@dataclass(frozen=True)
class Pace:
    """In seconds. The first step also fills the pool of states and warms the caches."""

    first_step: float
    step: float
    validation: float

    def steps_in(self, profile: Profile) -> int:
        each = self.step + (self.validation / profile.validate_every if profile.validate_every else 0)
        if (left := 60 * profile.minutes - self.first_step) < 0:
            raise CourseError(
                f"{profile.minutes:g} minutes is too little: the first step takes {self.first_step:.0f} s."
            )
        return 1 + int(left / each)


def measure_pace(agent: Agent, env: Env) -> Pace:
    """This trains the agent, so pass one that you don't need."""
    seconds = [row["seconds"] for row in train(agent, env)]
    started = time.perf_counter()
    if agent.profile.validate_every:
        collect(env, agent, seeds("validation", agent.profile.validation_episodes))
    each = (seconds[-1] - seconds[0]) / (len(seconds) - 1)
    return Pace(seconds[0], each, time.perf_counter() - started)
