"""A one-turn task that no constant can solve: the right door depends on the lamp."""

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


class Cheatable(Lamp):
    """Pays for door 0, whatever the lamp shows."""

    def step(self, reply):
        step = super().step(reply)
        return Step("", float(step.action == {"door": 0}), True, {}, step.action, step.problems, step.error)

    def scripts(self):
        return {"teacher": lambda env: {"door": int(env.lit)}}


class TwoLamps(Lamp):
    """Two turns, each with a lamp of its own. Only the end pays, and only if both doors were right."""

    def reset(self, seed):
        self.lamps, self.doors = random.Random(seed).choices([0, 1], k=2), []
        return ("off", "on")[self.lamps[0]]

    def step(self, reply):
        parsed = parse_reply(reply, Door)
        self.doors.append((parsed.action or {}).get("door"))
        prompt, done = ("off", "on")[self.lamps[1]], len(self.doors) == 2
        return Step(prompt, self.score(), done, {}, parsed.action, parsed.problems, parsed.error)

    def score(self):
        return float(self.doors == self.lamps)


class Lamps(Lamp):
    """The lamp, under three names for a curriculum to order."""

    tasks = ("first", "second", "third")
    curriculum = ({"first": 1}, {"first": 1}, {"second": 1}, {"second": 0.5, "third": 0.5})

    def reset(self, seed):
        return f"{self.task} {super().reset(seed)}"

    def scripts(self):
        return {"teacher": lambda env: {"door": 0}, "heuristic": lambda env: {"door": int(env.lit)}}


class Order(Lamp):
    """What is ordered at the first turn pays at the second, whatever is said there."""

    name = "order"

    def reset(self, seed):
        self.ordered, self.turn = None, 0
        return super().reset(seed)

    def step(self, reply):
        parsed, self.turn = self.parse(reply), self.turn + 1
        if self.turn == 1:
            self.ordered = (parsed.action or {}).get("door")
            return Step.of(parsed, "wait", 0.0, done=False)
        self.won = float(self.ordered == self.lit)
        return Step.of(parsed, "", self.won, done=True)
