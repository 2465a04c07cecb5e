"""Who plays the rest of an episode, so that a reply can be judged by how it ends."""

import random
from bisect import bisect
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from grpo_course.core.env import Env
from grpo_course.core.episodes import Episode, Policy, finish
from grpo_course.core.policies import can_sample, sampled_reply, scripted
from grpo_course.core.replies import Reply
from grpo_course.training.recall import Recall

if TYPE_CHECKING:
    from grpo_course.core.agent import Agent
    from grpo_course.engine.constraints import Constraint

Player = Callable[[Episode], Reply]


def blind_reply(env: Env, agent: "Agent | None", rng: random.Random) -> Reply:
    """A legal reply that ignores the prompt. Free text has none, and wastes the turn."""
    if agent and (constraint := agent.constraint(env)):
        return agent.decode(constraint.random_tokens(rng, agent.profile.reply_budget(env)))
    return Reply(sampled_reply(env, rng) if can_sample(env) else "")


class Continuations:
    """Gives players of the profile's kind: `recalled`, `own`, `constant` or the environment's `script`."""

    def __init__(self, agent: "Agent") -> None:
        self.agent = agent
        self.kind = agent.profile.continuation
        self.recall = Recall()
        self._odds: dict[tuple[str, Constraint | None], tuple[list[Reply], list[int]]] = {}
        self._constants: dict[str, Policy] = {}

    def remember(self, groups: Sequence[tuple[str, Sequence[Reply]]]) -> None:
        self.recall.remember([(p, [r.text for r in replies if not r.truncated]) for p, replies in groups])
        self._odds.clear()

    def player(self, env: Env, luck: int) -> Player | None:
        """Forks that are given the same `luck` draw alike, so that they differ only by the judged reply."""
        if self.kind == "script":
            return None  # the reward finds that one itself
        if self.kind == "own":
            return lambda episode: self.agent([episode])[0]
        if self.kind == "constant":
            if env.task not in self._constants:
                self._constants[env.task] = scripted(env, "constant")
            return lambda episode: self._constants[env.task]([episode])[0]
        return self.recalled(luck)

    def prepare(self, episodes: Sequence[Episode], replies: Sequence[Reply]) -> None:
        """The model plays all forks in one batch. Judging them one by one then finds its replies known."""
        if self.kind == "own":
            forks = [episode.fork() for episode in episodes]
            for fork, reply in zip(forks, replies, strict=True):
                fork.step(reply)
            finish(forks, self.agent)

    def recalled(self, luck: int) -> Player:
        rng = random.Random(luck)
        uniforms = [rng.random() for _ in range(61)]

        def play(episode: Episode) -> Reply:
            constraint = self.agent.constraint(episode.env)
            turn = len(episode.turns)
            replies, bounds = self._likely(episode.prompt, constraint)
            if replies:
                return replies[bisect(bounds, uniforms[turn % len(uniforms)] * bounds[-1])]
            return blind_reply(episode.env, self.agent, random.Random(luck + turn))

        return play

    def is_blind(self, episode: Episode) -> bool:
        """Whether no remembered reply is legal here, as when a reply copies names from its prompt."""
        constraint = self.agent.constraint(episode.env)
        return bool(self.recall.replies) and not self._likely(episode.prompt, constraint)[0]

    def _likely(self, prompt: str, constraint: "Constraint | None") -> tuple[list[Reply], list[int]]:
        """Counts are squared: the test is greedy, so later play should explore less than training."""
        if (found := self._odds.get((prompt, constraint))) is None:
            counts = self.recall.likely(prompt)
            texts = sorted(text for text in counts if not constraint or constraint.allows(text))
            found = [Reply(text) for text in texts], list(accumulate(counts[text] ** 2 for text in texts))
            self._odds[prompt, constraint] = found
        return found
