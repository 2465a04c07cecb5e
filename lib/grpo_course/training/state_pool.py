"""The states that GRPO trains on: the ones that the policy itself reaches."""

import random
from collections import Counter
from typing import Any

from grpo_course.core.curriculum import Curriculum
from grpo_course.core.episodes import Episode, Policy, advance
from grpo_course.core.holdout import sample_train_seed
from grpo_course.core.replies import Reply

MOST_LEAD_TURNS = 24


class StatePool:
    """Running episodes on train seeds, each at a different turn.

    A step borrows some, and moves each on with one of the replies that it sampled anyway. So the states
    follow the policy as it changes, at no extra cost.
    """

    def __init__(self, curriculum: Curriculum, seed: int = 0, process: int = 0) -> None:
        self.curriculum = curriculum
        self.waiting = list[Episode]()
        self.lent = Counter[str]()  # prompts by task, in this stage
        self.stage = curriculum.stage  # the one that the waiting episodes were drawn in
        self.rng = random.Random(f"states {seed} {process}" if process else f"states {seed}")

    def fill(self, policy: Policy, at_least: int) -> None:
        """Start one more episode each turn until the first ends. Otherwise all would be at dawn together."""
        self.stage = self.curriculum.stage
        episodes = [self.new()]
        while len(episodes) < MOST_LEAD_TURNS:
            advance(episodes, policy)
            if any(episode.done for episode in episodes):
                break
            episodes.append(self.new())
        episodes = [self.new() if episode.done else episode for episode in episodes]
        episodes += [self.new() for _ in range(at_least - len(episodes))]
        self.rng.shuffle(episodes)
        self.waiting = episodes
        self.lent = Counter()

    def borrow(self, count: int) -> list[Episode]:
        """The longest waiting. In a mix, each task gets its share of prompts, however long its episodes."""
        mix = self.curriculum.mixes[self.stage]
        borrowed = []
        for _ in range(count):
            task = min(mix, key=lambda task: (self.lent[task] + 0.5) / mix[task])
            self.lent[task] += 1
            place = next((i for i, e in enumerate(self.waiting) if e.env.task == task), None)
            borrowed.append(self.new(task) if place is None else self.waiting.pop(place))
        return borrowed

    def give_back(self, episode: Episode, reply: Reply) -> None:
        episode.step(reply)
        self.waiting.append(self.new(episode.env.task) if episode.done else episode)

    def state_dict(self) -> dict[str, Any]:
        """An episode is stored as its seed and replies, so an environment needs no format of its own."""
        episodes = [
            (e.env.task, e.seed, [(t.reply, t.said.truncated) for t in e.turns]) for e in self.waiting
        ]
        return {
            "rng": self.rng.getstate(),
            "stages": (self.stage, self.curriculum.stage),
            "episodes": episodes,
            "lent": dict(self.lent),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.setstate(state["rng"])
        (self.stage, self.curriculum.stage) = state["stages"]
        self.waiting = []
        self.lent = Counter(state.get("lent", {}))
        for task, seed, replies in state["episodes"]:
            self.waiting.append(Episode.start(self.curriculum.envs[task], seed))
            for text, truncated in replies:
                self.waiting[-1].step(Reply(text, truncated))

    def new(self, task: str | None = None) -> Episode:
        env = self.curriculum.envs[task] if task else self.curriculum.draw(self.rng)
        return Episode.start(env, sample_train_seed(env, self.rng))
