"""A user's environment with no teacher: the right door depends on the lamp."""

import random

from grpo_course import Action, Env, Step, parse_reply
from pydantic import Field


class Door(Action):
    door: int = Field(ge=0, le=1)


class Lamp(Env):
    name = "lamp"
    action_schema = Door

    def reset(self, seed):
        self.lit, self.won = random.Random(seed).random() < 0.5, 0.0
        return "on" if self.lit else "off"

    def step(self, reply):
        parsed = parse_reply(reply, Door)
        self.won = float(parsed.action == {"door": int(self.lit)})
        return Step("", self.won, True, {}, parsed.action, parsed.problems, parsed.error)

    def score(self):
        return self.won
