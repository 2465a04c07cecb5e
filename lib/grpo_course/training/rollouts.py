"""Whole episodes as tokens: what the policy saw at each turn, and what it sampled."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from grpo_course.core.env import Step
from grpo_course.core.episodes import Episode

if TYPE_CHECKING:
    from grpo_course.core.agent import Agent


@dataclass
class Rollout:
    """Replies stay as the very tokens that were sampled. Encoding their text again could give others."""

    episode: Episode
    stop: Collection[int]  # the tokens that end a message
    contexts: list[list[int]] = field(default_factory=list)
    replies: list[list[int]] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)

    def transcript(self) -> tuple[list[int], list[int]]:
        """Every token in the order that it first appeared, and a mask with 1 where the policy chose it."""
        tokens = list[int]()
        mask = list[int]()
        seen = list[int]()
        for context, reply in zip(self.contexts, self.replies, strict=True):
            pairs = enumerate(zip(seen, context, strict=False))
            known = next((i for i, (old, new) in pairs if old != new), min(len(seen), len(context)))
            while known and known < len(seen) and context[known - 1] not in self.stop:
                known -= 1  # a new message is given whole, even if it begins as an old one did
            tokens += context[known:] + reply
            mask += [0] * (len(context) - known) + [1] * len(reply)
            seen = context + reply
        return tokens, mask


def roll_out(
    agent: "Agent", starts: Sequence[Episode], temperature: float, tape: bool = False
) -> list[Rollout]:
    """Play a fork of each episode to its end, all in step."""
    rollouts = [Rollout(start.fork(), agent.stop) for start in starts]
    while running := [rollout for rollout in rollouts if not rollout.episode.done]:
        contexts, replies = agent.sample([rollout.episode for rollout in running], temperature, tape)
        for rollout, context, reply in zip(running, contexts, replies, strict=True):
            rollout.contexts.append(context)
            rollout.replies.append(reply)
            rollout.steps.append(rollout.episode.step(agent.decode(reply)))
    return rollouts
