"""Where a step's prompts come from: states that play like the model's has lately passed through."""

import random
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from grpo_course.core.env import Env
from grpo_course.core.episodes import Episode
from grpo_course.core.holdout import sample_train_seed
from grpo_course.core.replies import Reply
from grpo_course.training.continuations import Player

KEPT_STEPS = 8  # a state that waits longer than this was reached by a policy that is gone
FEWEST_EPISODES = 4  # in each step
MOST_TURNS = 384  # played in a step to find states, unless those episodes need more


@dataclass(frozen=True, eq=False)
class Visit:
    """A state, as the way to reach it: `turn` of an episode that began from `seed` and got these replies."""

    task: str
    seed: int
    replies: list[tuple[str, bool]]  # each one's text, and whether it was cut off
    turn: int
    prompt: str
    step: int
    sampled: bool = False  # the last of those replies was the model's own

    def reach(self, env: Env) -> Episode:
        """An environment that ignores its seed may end sooner this time. Then its last state stands in."""
        episode = Episode.start(env, self.seed)
        for number, reply in enumerate(self.replies[: self.turn]):
            if episode.step(Reply(*reply)).done:
                return Visit(self.task, self.seed, self.replies, number // 2, "", self.step).reach(env)
        return episode


class Visits:
    """States on train seeds, each used once.

    States that show the same prompt are lent together. The model computes that prompt once, and each further
    state makes its rewards less noisy, which is what a game of chance needs.
    """

    def __init__(self, with_history: bool) -> None:
        self.with_history = with_history
        self.waiting: list[Visit] = []
        self.used = 0  # by the last step

    def replenish(
        self, env: Env, player: Callable[[], Player], step: int, least: int, share: float, rng: random.Random
    ) -> None:
        """Play new episodes: a few, or many if the last step found use for states that share a prompt.

        `env` is a task that has this `share` of the step's prompts.
        """
        self.waiting = [visit for visit in self.waiting if step - visit.step < KEPT_STEPS]
        more = min(share * MOST_TURNS, KEPT_STEPS * (share * self.used - least))
        wanted = len(self.waiting) + max(2 * least, more)
        played = 0
        while len(self.waiting) < wanted or played < share * FEWEST_EPISODES:
            episode = Episode.start(env, sample_train_seed(env, rng))
            play = player()
            while not episode.done:
                episode.step(play(episode))
            replies = _replies(episode)
            self.waiting += [
                Visit(env.task, episode.seed, replies, number, turn.prompt, step)
                for number, turn in enumerate(episode.turns)
            ]
            played += 1

    def follow(self, episode: Episode, reply: Reply, prompt: str, step: int) -> None:
        """Add the state that the model's own reply led to, which shows `prompt`."""
        replies = [*_replies(episode), (reply.text, reply.truncated)]
        self.waiting.append(Visit(episode.env.task, episode.seed, replies, len(replies), prompt, step, True))

    def choose(self, task: str, count: int, rng: random.Random) -> list[list[Visit]]:
        """For up to `count` prompts, all the states that show it. A common prompt is chosen more often.

        States that the model's own replies led to are few, so they go first, for up to half of the prompts.
        """
        own = [visit for visit in self.waiting if visit.task == task]
        own = rng.sample(own, len(own))
        first = [visit for visit in own if visit.sampled][: (count + 1) // 2]
        alike: dict[Hashable, list[Visit]] = defaultdict(list)
        for visit in dict.fromkeys(first + own):
            alike[visit if self.with_history and visit.turn else visit.prompt].append(visit)
        return list(alike.values())[:count]

    def use_up(self, visits: list[Visit]) -> None:
        gone = set(visits)
        self.waiting = [visit for visit in self.waiting if visit not in gone]
        self.used = len(gone)

    def state_dict(self) -> dict[str, Any]:
        return {"waiting": [vars(visit) for visit in self.waiting], "used": self.used}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.waiting = [Visit(**visit) for visit in state["waiting"]]
        self.used = state["used"]


def _replies(episode: Episode) -> list[tuple[str, bool]]:
    return [(turn.reply, turn.said.truncated) for turn in episode.turns]
