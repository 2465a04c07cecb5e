"""The warm_start recipe: free text, states from a pool of running episodes, and all of TRL's own step.

Version 1's runs resume through this file, so its arithmetic must not change.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from trl import GRPOConfig

from grpo_course.core.agent import Agent
from grpo_course.core.env import Env, Step
from grpo_course.core.episodes import Episode, Messages
from grpo_course.core.replies import Reply
from grpo_course.core.rewards import Judgement, Reward, without_unscored
from grpo_course.engine.bridge import PromptTrainer, make_trainer
from grpo_course.engine.engines import StockEngine
from grpo_course.engine.weights import State
from grpo_course.storage.sampled_replies import Sampled
from grpo_course.training.recipe import Recipe
from grpo_course.training.rollouts import Rollout, roll_out
from grpo_course.training.state_pool import StatePool


class PooledSteps(Recipe):
    """A group is some replies to one state, each judged on a fork."""

    def __init__(self, agent: Agent, env: Env, reward: Reward, config: GRPOConfig, **options: Any) -> None:
        super().__init__(agent, env)
        self.reward = reward
        self.trainer = make_trainer(
            PromptTrainer, agent, config, reward_funcs=self.environment_reward, **options
        )
        self.trainer.draw_prompts = self.draw_prompts
        self.pool = StatePool(self.curriculum, config.seed, config.process_index)

    def fill_pool(self) -> None:
        policy = partial(self.agent, temperature=self.trainer.temperature)
        self.pool.fill(policy, self.agent.profile.prompts_per_step)

    def state_dict(self) -> State:
        return {"pool": self.pool.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self.pool.load_state_dict(state["pool"])

    def draw_prompts(self, count: int) -> list[Messages]:
        self.seed_step()
        if self.curriculum.kind == "fixed":
            self.curriculum.follow(self.trainer.state.global_step, self.trainer.args.max_steps)
        self.starts = self._draw(count)
        self.shown = [episode.prompt for episode in self.starts]  # the pool moves them on once judged
        prompts = [self.agent.messages(episode) for episode in self.starts]
        for prompt in prompts:
            self.agent.encode(prompt, self.trainer.max_completion_length)  # raises if it is too long
        return prompts

    def _draw(self, count: int) -> list[Episode]:
        """The state that each group starts from. A new stage gets a new pool, so no old task lingers."""
        if self.pool.stage != self.curriculum.stage:
            self.fill_pool()
        return self.pool.borrow(count)

    def environment_reward(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        """TRL's reward function."""
        started = time.perf_counter()
        groups, by_prompt = self._judge(completion_ids)
        tasks = [episode.env.task for episode in self.starts]
        self.note(groups, by_prompt, tasks, scoring_seconds=time.perf_counter() - started)
        self.rewards = [tuple(judgement.total for judgement in group) for group in groups]
        return [reward for group in self.rewards for reward in group]

    def sampled(self) -> list[Sampled]:
        rows = [
            (prompt, rewards, reply, reward)
            for prompt, rewards, replies in zip(self.shown, self.rewards, self.replies, strict=True)
            for reply, reward in zip(replies, rewards, strict=True)
        ]
        return [
            Sampled(*row, advantage) for row, advantage in zip(rows, self.trainer.advantages, strict=True)
        ]

    def _judge(self, completion_ids: list[list[int]]) -> tuple[list[list[Judgement]], list[list[Step]]]:
        """Each group's judgements, and the steps that were taken from each prompt."""
        sampled = self._in_groups([self.agent.decode(ids) for ids in completion_ids])
        self.replies = sampled
        distinct = [(i, reply) for i, replies in enumerate(sampled) for reply in dict.fromkeys(replies)]
        verdicts = self.reward.judge_all([self.starts[i] for i, _ in distinct], [r for _, r in distinct])
        judged = dict(zip(distinct, verdicts, strict=True))
        groups = [without_unscored([judged[i, r] for r in replies]) for i, replies in enumerate(sampled)]
        for episode, replies in zip(self.starts, sampled, strict=True):
            self.pool.give_back(episode, replies[0])  # any sampled reply will do; the best would bias
        return groups, [[judgement.step for judgement in group] for group in groups]

    def _in_groups(self, rows: Sequence[Any]) -> list[Sequence[Any]]:
        size = self.trainer.num_generations
        return [rows[first : first + size] for first in range(0, len(rows), size)]


class PooledEpisodes(PooledSteps):
    """Whole-episode groups. TRL gets each episode as one completion, with a mask over what the policy said.

    A turn's log-probabilities are taken in the very context that it was sampled in. So they stay exact
    when old turns drop out of the history, and the environment's tokens never need any.
    """

    def __init__(self, agent: Agent, env: Env, reward: Reward, config: GRPOConfig) -> None:
        super().__init__(agent, env, reward, config, rollout_func=self._roll_out)
        self.trainer.read_rows = self._read

    def fill_pool(self) -> None:
        """Every group starts at the start of a new episode."""

    def _draw(self, count: int) -> list[Episode]:
        return [self.pool.new() for _ in range(count)]

    def _roll_out(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """TRL's `rollout_func`."""
        starts = [start for start in self.starts for _ in range(trainer.num_generations)]
        with self.agent.engine.one_batch():
            self.rollouts = roll_out(self.agent, starts, trainer.temperature, True)
        self._by_tokens: dict[tuple[int, ...], tuple[Rollout, list[int]]] = {}
        output: dict[str, Any] = {"prompt_ids": [], "completion_ids": [], "env_mask": [], "logprobs": None}
        for rollout in self.rollouts:
            tokens, mask = rollout.transcript()
            opening = len(rollout.contexts[0])
            output["prompt_ids"].append(tokens[:opening])
            output["completion_ids"].append(tokens[opening:])
            output["env_mask"].append(mask[opening:])
            self._by_tokens[tuple(tokens)] = rollout, [i for i, own in enumerate(mask[opening:]) if own]
        return output

    def _judge(self, completion_ids: list[list[int]]) -> tuple[list[list[Judgement]], list[list[Step]]]:
        by_prompt = defaultdict(list)
        for rollout in self.rollouts:
            for turn, step in zip(rollout.episode.turns, rollout.steps, strict=True):
                by_prompt[turn.prompt].append(step)
        judged = [self.reward.judge_episode(rollout.episode, rollout.steps) for rollout in self.rollouts]
        said = ["\n".join(turn.reply for turn in rollout.episode.turns) for rollout in self.rollouts]
        self.replies = self._in_groups(list(map(Reply, said)))
        return [list(group) for group in self._in_groups(judged)], list(by_prompt.values())

    def _read(
        self, engine: StockEngine, rows: Sequence[tuple[int, ...]], width: int
    ) -> tuple[Tensor, Tensor]:
        """Log-probabilities and entropies, (episodes, width), with zeros where the environment spoke."""
        rollouts, places = zip(*(self._by_tokens[row] for row in rows), strict=True)
        contexts = [context for rollout in rollouts for context in rollout.contexts]
        replies = [reply for rollout in rollouts for reply in rollout.replies]
        where = torch.tensor([row * width + place for row, own in enumerate(places) for place in own])

        def by_episode(table: Tensor) -> Tensor:  # from (turns, tokens)
            values = torch.cat([row[: len(reply)] for row, reply in zip(table, replies, strict=True)])
            blank = values.new_zeros(len(rollouts) * width)
            return blank.index_copy(0, where.to(values.device), values).view(-1, width)

        logps, entropies = engine.logprobs(contexts, replies, self.trainer.temperature)
        return by_episode(logps), by_episode(entropies)
