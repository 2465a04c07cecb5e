"""Which task the next training episode is drawn from."""

import random
from bisect import bisect
from collections import Counter
from itertools import accumulate, groupby

from grpo_course.core.env import Env
from grpo_course.support.errors import CourseError

KINDS = ("none", "fixed", "adaptive")


class Curriculum:
    """An environment's rounds, as stages. A stage is a mix of tasks, and lasts as many rounds as repeat it.

    `fixed` spreads the rounds over the run, and `adaptive` waits to be promoted. `none` is the one task.
    """

    def __init__(self, env: Env, kind: str = "none") -> None:
        if kind != "none" and not env.curriculum:
            raise CourseError(f"{env.name} has no curriculum. Leave that setting at none.")
        rounds = [{env.task: 1.0}] if kind == "none" else env.curriculum
        stages = [(mix, len(list(repeats))) for mix, repeats in groupby(rounds)]
        self.kind = kind
        self.stage = 0
        self.mixes = [mix for mix, _ in stages]
        self.envs = {task: env.for_task(task) for mix in self.mixes for task in mix}
        self._ends = list(accumulate(length for _, length in stages))

    def follow(self, done: int, total: int) -> None:
        """Go to where the fixed schedule stands once `done` of `total` steps are over."""
        self.stage = sum(done * self._ends[-1] >= end * total for end in self._ends[:-1])

    def promote(self) -> None:
        self.stage = min(self.stage + 1, len(self.mixes) - 1)

    def draw(self, rng: random.Random) -> Env:
        tasks, shares = zip(*self.mixes[self.stage].items(), strict=True)
        return self.envs[tasks[0] if len(tasks) == 1 else rng.choices(tasks, shares)[0]]

    def deal(self, count: int, rng: random.Random) -> Counter[str]:
        """Split `count` prompts among the tasks. Each gets its share, rounded up or down by chance."""
        tasks, shares = zip(*self.mixes[self.stage].items(), strict=True)
        bounds = [count * bound / sum(shares) for bound in accumulate(shares[:-1])]
        offset = rng.random() if bounds else 0.0
        return Counter(tasks[bisect(bounds, place + offset)] for place in range(count))
