"""GRPO on whole episodes. It needs neither forks nor seeds, and pays for that in noise."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from grpo_course.core.env import Step
from grpo_course.core.episodes import Episode
from grpo_course.core.grpo import GRPO, Batch, Sample
from grpo_course.core.holdout import sample_train_seed
from grpo_course.core.rewards import Judgement
from grpo_course.engine.constraints import Constraint

EPISODES_PER_GROUP = 4
MOST_TURNS_PER_PROMPT = 8  # of whole episodes, kept for each of `prompts_per_step`, to bound the memory


@dataclass
class _Played:
    """A finished episode, with each turn as the model met it."""

    turns: list[tuple[list[int], list[int], Constraint | None]]
    steps: list[Step]
    episode: Episode


class WholeEpisodes(GRPO):
    """A group is a few episodes from one seed. A turn is held against the same turn of the others.

    Where the score is the mean step reward, what was earned before a turn is no credit of its reply, and is
    left out. An environment that can't be forked plays its episodes one after another.
    """

    def sample_and_score(self, prompts: int, rng: random.Random) -> Batch:
        samples = list[Sample]()
        judged = list[list[Judgement]]()
        tasks = list[str]()
        by_prompt: dict[str, list[Step]] = defaultdict(list)
        while len(by_prompt) < 2 * prompts and len(judged) < prompts:
            env = self.playouts.curriculum.draw(rng)
            seed = sample_train_seed(env, rng)
            played = list[_Played]()
            judgements = list[Judgement]()
            values = list[list[float]]()
            for together in [1] * EPISODES_PER_GROUP if env.live else [EPISODES_PER_GROUP]:
                for one in self._play([Episode.start(env, seed) for _ in range(together)]):
                    played.append(one)
                    judgements.append(self.reward.judge_episode(one.episode, one.steps))
                    values.append(self._values(one, judgements[-1].total))
            for one, own in zip(played, values, strict=True):
                for number, turn in enumerate(one.turns):
                    rivals = [other[min(number, len(other) - 1)] for other in values]
                    shown = one.episode.turns[number].prompt
                    samples.append(Sample(*turn, own[number], tuple(rivals), shown))
                    by_prompt[shown].append(one.steps[number])
            judged.append(judgements)
            tasks.append(env.task)
        if len(samples) > MOST_TURNS_PER_PROMPT * prompts:
            samples = rng.sample(samples, MOST_TURNS_PER_PROMPT * prompts)
        return Batch(samples, judged, list(by_prompt.values()), tasks, 0.0)

    def _play(self, episodes: Sequence[Episode]) -> list[_Played]:
        agent = self.agent
        played = [_Played([], [], episode) for episode in episodes]
        while running := [one for one in played if not one.episode.done]:
            prompts, replies = agent.sample([one.episode for one in running], self.temperature, True)
            for one, prompt, reply in zip(running, prompts, replies, strict=True):
                one.turns.append((prompt, reply, agent.constraint(one.episode.env)))
                one.steps.append(one.episode.step(agent.decode(reply)))
        return played

    def _values(self, played: _Played, total: float) -> list[float]:
        """What is still to be earned before each turn, and after the last."""
        env = played.episode.env
        values = [total]
        weight = self.reward.step + (self.reward.final if env.score() is None else 0)
        for step in played.steps:
            values.append(
                values[-1] - (weight * env.scaled(step.reward) / len(played.steps) if step.valid else 0)
            )
        return values
