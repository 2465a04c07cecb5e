"""Give each reply of a group the credit that it is due for how its episode ends, by playing it out."""

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from grpo_course.core.curriculum import Curriculum
from grpo_course.core.env import Env
from grpo_course.core.episodes import Episode
from grpo_course.core.grpo import Batch
from grpo_course.core.replies import Reply
from grpo_course.core.rewards import Judgement, Reward, mean_of, without_unscored
from grpo_course.engine.choices import chosen_places
from grpo_course.training.continuations import Continuations, Player
from grpo_course.training.visits import Visit, Visits

if TYPE_CHECKING:
    from grpo_course.core.agent import Agent

TURNS_PER_FORK = 4  # what starting a playout counts for, against `playout_turns`
MOST_ROUNDS = 32  # of playouts
MOST_NOISE = 0.25  # playouts stop once luck explains less than this share of the advantages' variance
CHOICES_PER_PROMPT = 100  # groups that choose more tokens than this make the batch smaller
FEWEST_PROMPTS = 2


def typical_choices(agent: "Agent", env: Env) -> int:
    """How many tokens an untrained model may be expected to choose in one reply."""
    if not (constraint := agent.constraint(env)):
        return agent.profile.reply_budget(env)
    return len(
        list(constraint.choices(constraint.random_tokens(random.Random(0), agent.profile.reply_budget(env))))
    )


def affordable_prompts(prompts: int, choices_per_group: float) -> int:
    """An untrained model rambles, and a few prompts are enough to teach it to stop."""
    return min(prompts, max(FEWEST_PROMPTS, int(CHOICES_PER_PROMPT * prompts / max(1, choices_per_group))))


def is_clear(rewards: Sequence[Sequence[Sequence[float]]]) -> bool:
    """Whether more playouts would hardly change the advantages. `rewards` is (groups, replies, rounds)."""
    noise = variance = 0.0
    for group in map(np.array, rewards):
        leads = group - group.mean(0)  # luck that a round's forks share cancels out
        variance += leads.mean(1).var()
        if (rounds := leads.shape[1]) > 1:
            noise += leads.var(1, ddof=1).mean() / rounds
    return bool(noise < MOST_NOISE * variance)


class ForkedPlayouts:
    """Chooses a step's states, and judges the replies to them on forks."""

    def __init__(self, agent: "Agent", curriculum: Curriculum) -> None:
        self.agent = agent
        self.curriculum = curriculum
        self.visits = Visits(bool(agent.profile.history_tokens))
        self.continuations = Continuations(agent)
        self.turns_played = 0
        self.step = 0
        first = Episode.start(curriculum.draw(random.Random(0)), 0).env
        self.choices_per_group = float(agent.profile.group_size * typical_choices(agent, first))  # lately

    def choose(self, step: int, prompts: int, rng: random.Random) -> list[Episode]:
        def player() -> Player:
            return self.continuations.recalled(rng.getrandbits(32))

        self.step = step
        prompts = affordable_prompts(prompts, self.choices_per_group)
        self.chosen = list[list[Visit]]()  # for each prompt, all the states that show it
        # A mix is dealt by prompts. By episodes, a task with long ones would take over.
        for task, count in self.curriculum.deal(prompts, rng).items():
            self.visits.replenish(self.curriculum.envs[task], player, step, count, count / prompts, rng)
            self.chosen += self.visits.choose(task, count, rng)
        return [self._reach(alike[0]) for alike in self.chosen]

    def observe(self, batch: Batch) -> None:
        """Note how many tokens this batch chose, to size the next."""
        distinct = {(tuple(s.prompt), tuple(s.reply), s.constraint) for s in batch.samples}
        chosen = sum(len(chosen_places(reply, constraint)) for _, reply, constraint in distinct)
        self.choices_per_group = chosen / len(batch.tasks)

    def judge(
        self, reward: Reward, starts: Sequence[Episode], groups: Sequence[Sequence[Reply]], rng: random.Random
    ) -> list[list[Judgement]]:
        """Play each distinct reply out once. Repeat while the advantages are noisy and turns last.

        A later round takes another state that shows the same prompt, or failing that, other luck for the
        continuation. A reply's judgement is the mean over the rounds.
        """
        blind = [i for i, start in enumerate(starts) if self.continuations.is_blind(start)]
        self.continuations.remember([(s.prompt, group) for s, group in zip(starts, groups, strict=True)])
        visits = self.chosen
        found: dict[tuple[int, Reply], list[Judgement]] = defaultdict(list)
        used = [alike[0] for alike in visits]
        self.turns_played = 0
        states = dict(enumerate(starts))
        for number in range(1, MOST_ROUNDS + 1):
            chancy = self._play_round(reward, states, groups, found, rng)
            if self.turns_played * (number + 1) / number > self.agent.profile.playout_turns:
                break
            if number > 1 and is_clear(
                [[[j.total for j in found[i, reply]] for reply in group] for i, group in enumerate(groups)]
            ):
                break
            varied = [i for i in states if len(set(groups[i])) > 1]
            fresh = {i: visits[i][number] for i in varied if number < len(visits[i])}
            used += fresh.values()
            self.turns_played += sum(visit.turn for visit in fresh.values())
            others = {i: e for i, visit in fresh.items() if self._alike(e := self._reach(visit), starts[i])}
            states = {i: states[i] for i in varied if i in chancy} | others
            if not states:
                break
        self.visits.use_up(used)
        for i in blind:  # recalled play goes on from here at random, and may never come where the model does
            usual = max(groups[i], key=groups[i].count)
            if not (outcome := found[i, usual][0].step).done:
                self.visits.follow(starts[i], usual, outcome.prompt, self.step)
        means = {key: mean_of(judgements) for key, judgements in found.items()}
        return [without_unscored([means[i, reply] for reply in group]) for i, group in enumerate(groups)]

    def _play_round(
        self,
        reward: Reward,
        states: dict[int, Episode],
        groups: Sequence[Sequence[Reply]],
        found: dict[tuple[int, Reply], list[Judgement]],
        rng: random.Random,
    ) -> set[int]:
        """Add a judgement for each reply. Returns the groups in which the continuation's luck mattered."""
        turns: list[int] = []  # a group's number, for each turn that was played on in it

        def counted(group: int, play: Player) -> Player:
            def counting(episode: Episode) -> Reply:
                turns.append(group)
                return play(episode)

            return counting

        for group, state in states.items():
            play = self.continuations.player(state.env, rng.getrandbits(32))
            state.continuation = play and counted(group, play)
        pairs = [(group, reply) for group in states for reply in dict.fromkeys(groups[group])]
        episodes = [states[group] for group, _ in pairs]
        replies = [reply for _, reply in pairs]
        self.continuations.prepare(episodes, replies)
        for pair, judgement in zip(pairs, reward.judge_all(episodes, replies), strict=True):
            found[pair].append(judgement)
        self.turns_played += len(turns) + TURNS_PER_FORK * len(pairs)
        return set(turns) if self.continuations.kind == "recalled" else set()

    def _reach(self, visit: Visit) -> Episode:
        return visit.reach(self.curriculum.envs[visit.task])

    def _alike(self, one: Episode, other: Episode) -> bool:
        """Whether the model would see no difference, and have the same choices."""
        same_choices = self.agent.constraint(one.env) is self.agent.constraint(other.env)
        return same_choices and one.messages() == other.messages()

    def state_dict(self) -> dict[str, Any]:
        return {
            "visits": self.visits.state_dict(),
            "recall": self.continuations.recall.state_dict(),
            "choices_per_group": self.choices_per_group,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.visits.load_state_dict(state["visits"])
        self.choices_per_group = state["choices_per_group"]
        self.continuations.recall.load_state_dict(state["recall"])
