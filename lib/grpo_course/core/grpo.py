"""One step of GRPO, from top to bottom.

1. Sample. Take a few states, and sample a group of replies to each.
2. Score. Play each reply, and ask the reward what it was worth.
3. Advantage. Compare each reply with the others in its group. The group's mean does the job of PPO's critic.
4. Loss. Make the replies that beat their group more likely, and the rest less.

TRL then runs the backward pass and the optimiser. training/direct.py calls this file once a step.

Where the defaults depart from the GRPO paper (arXiv 2402.03300):
- Advantages are divided by the whole batch's spread, not each group's, so a group of near-ties stays small.
- The loss is a mean over all the batch's tokens (TRL's "dapo"), so long and short replies count fairly.
- Each batch makes one update. The probability ratio is therefore 1, and clipping never acts.
- There is no KL term. An entropy term keeps the policy trying other replies: see exploration.py.
- Tokens that a constraint forced carry no loss, since the model had no say in them.
"""

import math
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean, stdev
from typing import Protocol

import torch
from accelerate.utils import gather_object
from torch import Tensor

from grpo_course.core.agent import Agent
from grpo_course.core.curriculum import Curriculum
from grpo_course.core.env import Step
from grpo_course.core.episodes import Episode
from grpo_course.core.exploration import Exploration
from grpo_course.core.replies import Reply
from grpo_course.core.rewards import Judgement, Reward
from grpo_course.engine.bridge import BatchTrainer, Minibatch
from grpo_course.engine.choices import Reading, chosen_places, read
from grpo_course.engine.constraints import Constraint
from grpo_course.engine.engines import StockEngine


@dataclass(frozen=True)
class Sample:
    """One reply, with what it earned. It stays as tokens: encoding its text again could give others."""

    prompt: list[int]
    reply: list[int]
    constraint: Constraint | None
    reward: float
    group: tuple[float, ...]  # the reward of each reply in its group, its own included
    shown: str = ""  # the prompt in words, for the record

    @property
    def lead(self) -> float:
        return self.reward - fmean(self.group)


@dataclass(frozen=True)
class Batch:
    """The loss needs only the samples. The rest is for the log."""

    samples: list[Sample]
    judgements: list[list[Judgement]]  # by group
    steps: list[list[Step]]  # by prompt
    tasks: list[str]  # by group
    scoring_seconds: float


class Playouts(Protocol):
    """Where states come from, and who plays on after a reply so that it can be judged by how things end."""

    curriculum: Curriculum

    def choose(self, step: int, prompts: int, rng: random.Random) -> list[Episode]: ...

    def judge(
        self, reward: Reward, starts: Sequence[Episode], groups: Sequence[Sequence[Reply]], rng: random.Random
    ) -> list[list[Judgement]]: ...


@dataclass
class GRPO:
    agent: Agent
    reward: Reward
    playouts: Playouts
    trainer: BatchTrainer
    exploration: Exploration
    temperature: float
    imitate_best: bool = False  # turns this into rejection sampling, the control
    entropies: list[tuple[float, float]] = field(default_factory=list)  # each pass's, and the most possible

    def step(self, prompts: int, rng: random.Random) -> tuple[Batch, list[Minibatch]]:
        """Parts 1 to 3. The trainer then asks for the `loss` of each pass, and adds up the gradients."""
        with self.trainer.engine.one_batch():  # keeps what sampling computes, which the loss needs again
            batch = self.sample_and_score(prompts, rng)
        advantages = self.advantages(batch.samples)
        return batch, self.split(batch.samples, advantages)

    def sample_and_score(self, prompts: int, rng: random.Random) -> Batch:
        size = self.agent.profile.group_size
        started = time.perf_counter()
        states = self.playouts.choose(self.trainer.state.global_step, prompts, rng)
        seconds = time.perf_counter() - started

        # 1. Sample. The replies must differ, or there is nothing to compare: hence a temperature above 0.
        rows = [state for state in states for _ in range(size)]
        contexts, tokens = self.agent.sample(rows, self.temperature, True)
        replies = [self.agent.decode(reply) for reply in tokens]
        groups = [replies[first : first + size] for first in range(0, len(rows), size)]

        # 2. Score. Each reply is played on a copy of its state, so a group's rewards differ by the reply
        # alone. `Reward.judge`, in rewards.py, says what a reply earns. Equal replies are judged together,
        # and where luck matters, several times over for a mean.
        started = time.perf_counter()
        judged = self.playouts.judge(self.reward, states, groups, rng)
        samples = []
        for number, state in enumerate(states):
            rewards = tuple(judgement.total for judgement in judged[number])
            constraint = self.agent.constraint(state.env)
            for row, reward in enumerate(rewards, number * size):
                samples.append(Sample(contexts[row], tokens[row], constraint, reward, rewards, state.prompt))
        steps = [[judgement.step for judgement in group] for group in judged]
        tasks = [state.env.task for state in states]
        return Batch(samples, judged, steps, tasks, seconds + time.perf_counter() - started)

    def advantages(self, samples: Sequence[Sample]) -> list[float]:
        """3. Advantage: a reply's reward less its group's mean, over a spread that makes it near 1 in size.

        Taking the mean away removes what the state earned, and leaves what the reply did. A group whose
        rewards are all equal gets zeros, and teaches nothing.
        """
        if self.imitate_best:
            return imitation_weights(samples)
        scale = self.trainer.args.scale_rewards
        if scale == "none":  # as in Dr. GRPO
            return [sample.lead for sample in samples]
        if scale == "group":  # as in the paper. It blows a near-tie up to the size of a real difference.
            return [sample.lead / (stdev(sample.group) + 1e-4) for sample in samples]
        leads = gather_object([sample.lead for sample in samples])  # from every process
        spread = math.sqrt(fmean(lead**2 for lead in leads))
        return [sample.lead / (spread + 1e-6) for sample in samples]

    def loss(self, part: Minibatch) -> Tensor:
        """4. Loss: a mean, over the tokens that the model chose, of

            -min(ratio * advantage, clip(ratio) * advantage) + beta * KL + weight * pull

        where ratio is the token's probability now over its probability when it was sampled. In a batch's
        first update that is 1, and the gradient is REINFORCE's: -advantage * the gradient of log p.
        The first two terms are TRL's own code, so its `loss_type` and its other options apply.
        The pull is -log p, averaged over the tokens that were open at that place. It is least when they are
        equally likely, so it keeps the entropy up. The log's `pull` column is its weight.
        """
        reading = self.read(self.trainer.engine, part)  # every figure in it is (replies, tokens)
        policy_loss = self.trainer.policy_loss(part, reading.logps, reading.entropy)
        pull = reading.pull.sum() * self.trainer.args.world_size / self.trainer.token_count(part)

        # A group can't show more variety than it has replies, however many the schema allows.
        most = reading.most_entropy.sum(1).clamp(max=math.log(self.agent.profile.group_size))  # (replies,)
        self.entropies.append((reading.entropy.sum().item(), most.sum().item()))
        return policy_loss + self.exploration.weight * pull

    def read(self, engine: StockEngine, part: Minibatch) -> Reading:
        """Log-probabilities under the constraint and temperature that the replies were sampled with."""
        return read(engine, part.prompts, part.replies, part.constraints, self.temperature)

    def split(self, samples: Sequence[Sample], advantages: list[float]) -> list[Minibatch]:
        """Cut a batch into passes that fit in memory. Their gradients add up to the whole batch's."""
        count = self.trainer.args.gradient_accumulation_steps
        passes = []
        for first, last in pairwise(len(samples) * number // count for number in range(count + 1)):
            rows = slice(first, max(first + 1, last))
            part = Minibatch(
                [sample.prompt for sample in samples[rows]],
                [sample.reply for sample in samples[rows]],
                [sample.constraint for sample in samples[rows]],
                [self.places_with_loss(sample) for sample in samples[rows]],
                advantages[rows],
            )
            with torch.no_grad():
                if self.trainer.beta:
                    with self.trainer.reference() as engine:
                        part.reference_logps = self.read(engine, part).logps
                if self.trainer.num_iterations > 1:
                    part.old_logps = self.read(self.trainer.engine, part).logps
            passes.append(part)
        tokens = sum(gather_object([len(places) for part in passes for places in part.chosen]))
        for part in passes:
            part.batch_tokens = tokens
        return passes

    def places_with_loss(self, sample: Sample) -> list[int]:
        if self.trainer.args.mask_truncated_completions and sample.reply[-1] not in self.agent.stop:
            return []  # as in DAPO: a reply that was cut off may have been on its way to a good answer
        return [place for place, _ in chosen_places(sample.reply, sample.constraint)]


def imitation_weights(samples: Sequence[Sample]) -> list[float]:
    """Rejection sampling: each prompt's best replies share one weight, and the rest get none.

    As advantages, these turn the loss into plain cross-entropy on those replies. Nothing is pushed down.
    """
    keys = [tuple(sample.prompt) for sample in samples]
    best = [sample.reward == max(sample.group) and sample.lead > 1e-9 for sample in samples]
    winners = [key for key, won in zip(keys, best, strict=True) if won]
    return [keys.count(key) / winners.count(key) if won else 0.0 for key, won in zip(keys, best, strict=True)]
