"""The direct recipe: core/grpo.py's step, with its schedule, its entropy target and its whitening."""

import random
import time
from dataclasses import asdict

import torch
from accelerate.utils import gather_object
from trl import GRPOConfig

from grpo_course.core.agent import Agent
from grpo_course.core.env import Env
from grpo_course.core.episodes import Episode
from grpo_course.core.exploration import MOST_SHARE, Exploration
from grpo_course.core.grpo import GRPO
from grpo_course.core.rewards import Reward
from grpo_course.engine import processes
from grpo_course.engine.bridge import BatchTrainer, Minibatch, make_trainer
from grpo_course.engine.weights import State
from grpo_course.settings.trl_options import SCHEDULE, only
from grpo_course.storage.sampled_replies import Sampled
from grpo_course.training import whitening
from grpo_course.training.playouts import ForkedPlayouts
from grpo_course.training.recipe import Recipe
from grpo_course.training.whole_episodes import WholeEpisodes

RISING_STEPS = 5  # the learning rate rises over these
FALLING_SHARE = 0.5  # and falls over this last part of the run
# Whitened steps are larger. Taken too early, they can swell the hidden state until the prompt is lost in it.
WHITENED_RISING_STEPS = 25


class Direct(Recipe):
    def __init__(
        self, agent: Agent, env: Env, reward: Reward, config: GRPOConfig, started: float, imitate_best: bool
    ) -> None:
        super().__init__(agent, env)
        self.started = started
        self.progress = 0.0
        self.trainer = make_trainer(BatchTrainer, agent, config)
        self.playouts = ForkedPlayouts(agent, self.curriculum)

        first = Episode.start(env, 0).env
        exploration = Exploration(agent.profile.exploration)
        self.is_free_text = agent.constraint(first) is None
        if self.is_free_text:  # untrained free text needs no pull, and would be scrambled
            exploration.observe(MOST_SHARE, 0)
        # In free text, whitened steps are large enough to damage what the model already knows.
        self.whitens = agent.profile.whitening and not (agent.profile.full_finetuning or self.is_free_text)
        kind = WholeEpisodes if env.live or agent.profile.groups == "episodes" else GRPO
        temperature = agent.training_temperature(first)
        self.grpo = kind(agent, reward, self.playouts, self.trainer, exploration, temperature, imitate_best)
        self.trainer.make_batch = self.make_batch
        self.trainer.loss_of = self.grpo.loss

    def begin(self) -> None:
        """The same states and replies are drawn when a run resumes, so it needs no record of the result."""
        if not self.whitens:
            return
        trainer = self.trainer
        rng = random.Random(f"whitening {trainer.args.seed}")
        torch.manual_seed(rng.getrandbits(63))
        trainer.model.eval()
        found = None
        if trainer.accelerator.is_main_process:
            sequences = whitening.typical_sequences(self.agent, self.curriculum, rng)
            found = whitening.measure(trainer.model, sequences)
        trainer.engine.forget()
        on_device = {name: own.to(trainer.model.device) for name, own in processes.share(found).items()}
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # inside accelerate's wrapper
        whitening.whiten(trainer.model, optimizer, on_device)

    def make_batch(self) -> list[Minibatch]:
        self.progress = self._measure_progress()
        self._set_learning_rate()
        if self.curriculum.kind == "fixed":
            self.curriculum.follow(round(1e6 * self.progress), 10**6)
        prompts = self.agent.profile.prompts_per_step // self.trainer.args.world_size
        batch, passes = self.grpo.step(prompts, self.seed_step())
        self.playouts.observe(batch)
        self.batch = batch
        prompts = sum(gather_object([len(batch.steps)]))
        self.note(
            batch.judgements, batch.steps, batch.tasks, scoring_seconds=batch.scoring_seconds, prompts=prompts
        )
        return passes

    def sampled(self) -> list[Sampled]:
        samples = self.batch.samples
        return [
            Sampled(s.shown, s.group, self.agent.decode(s.reply), s.reward, advantage)
            for s, advantage in zip(samples, self.grpo.advantages(samples), strict=True)
        ]

    def finish_step(self) -> bool:
        entropy, most = map(sum, zip(*gather_object(self.grpo.entropies), strict=True))
        self.grpo.entropies.clear()
        self.figures["pull"] = self.grpo.exploration.weight
        if most:
            self.figures["variety"] = entropy / most
            self.grpo.exploration.observe(entropy / most, self.progress)
        self._set_learning_rate()  # for a batch that makes another update
        return self._measure_progress() >= 1

    def _measure_progress(self) -> float:
        """The share of the run that is over: of its minutes if it has those, or else of its steps."""
        if minutes := self.agent.profile.minutes:
            return min(1.0, max(gather_object([time.perf_counter() - self.started])) / (60 * minutes))
        return self.trainer.state.global_step / self.trainer.args.max_steps

    def _set_learning_rate(self) -> None:
        if only(SCHEDULE, self.agent.profile.trl):  # the user has chosen one of transformers' schedules
            return
        slowly = min(WHITENED_RISING_STEPS, self.trainer.args.max_steps // 3) if self.whitens else 0
        rising = (self.trainer.state.global_step + 1) / max(RISING_STEPS, slowly)
        falling = (1 - self.progress) / FALLING_SHARE
        for group in self.trainer.optimizer.param_groups:
            group["lr"] = self.trainer.args.learning_rate * min(rising, 1, falling)

    def state_dict(self) -> State:
        own = {"credit": self.playouts.state_dict(), "exploration": asdict(self.grpo.exploration)}
        return own | {"stage": self.curriculum.stage}

    def load_state_dict(self, state: State) -> None:
        if state["credit"]:
            self.playouts.load_state_dict(state["credit"])
        self.grpo.exploration = Exploration(**state["exploration"])
        self.curriculum.stage = state["stage"]
