"""The training loop: choose the recipe, let TRL run it, and log and checkpoint between its steps."""

import math
import random
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback

from grpo_course.core.agent import Agent
from grpo_course.core.curriculum import Curriculum
from grpo_course.core.env import Env
from grpo_course.core.episodes import Episode, finish
from grpo_course.core.forks import validate_forks
from grpo_course.core.rewards import Reward
from grpo_course.core.splits import seeds
from grpo_course.engine.bridge import continue_after, drop_reference
from grpo_course.engine.weights import State, capture, restore
from grpo_course.settings.trl_options import SCHEDULE, only
from grpo_course.storage.sampled_replies import save_replies
from grpo_course.support.errors import CourseError
from grpo_course.training.config import make_config, trackers
from grpo_course.training.direct import Direct
from grpo_course.training.first_step import guard_first_step
from grpo_course.training.objective import training_reward
from grpo_course.training.pooled import PooledEpisodes, PooledSteps
from grpo_course.training.recipe import Recipe

Row = dict[str, float]
UNTIL_TIME_IS_UP = 10**7  # steps


@guard_first_step
def train(
    agent: Agent,
    env: Env,
    reward: Reward | None = None,
    seed: int = 0,
    on_step: Callable[[Row], None] | None = None,
    resume: State | None = None,
    save: Callable[[State], None] | None = None,
    imitate_best: bool = False,
    folder: str | Path | None = None,
) -> list[Row]:
    """Train the agent in place for the profile's `steps`, and return a row of figures per step.

    The direct recipe goes by the profile's `minutes` instead, if it has any.
    `save` is given a checkpoint every few steps. To `resume` from one, pass the run's starting agent.
    `imitate_best` makes it rejection sampling, the control that imitates each group's best reply.
    A `folder` gets each step's sampled replies, and the files of any tracker that `report_to` names.
    """
    if resume and any("pool" in own for own in resume["processes"]):
        agent.profile = agent.profile.following("warm_start")
    profile = agent.profile
    log = list[Row](resume["log"] if resume else [])
    started = time.perf_counter() - (log[-1]["seconds"] if log else 0)
    validate_forks(env)
    direct = profile.trains_directly or env.live or imitate_best
    if direct and agent.backend.name == "unsloth":
        raise CourseError("Unsloth replaces the loss that this kind of training needs. Use bitsandbytes.")
    if not (profile.steps or (direct and profile.minutes)):
        return log

    budget = max(map(profile.reply_budget, Curriculum(env, profile.curriculum).envs.values()))
    changes: dict[str, Any] = {"max_completion_length": budget}
    if direct:
        changes["max_steps"] = UNTIL_TIME_IS_UP if profile.minutes else profile.steps
    if direct and not only(SCHEDULE, profile.trl):  # it sets its own learning rate
        changes |= {"lr_scheduler_type": "constant", "warmup_steps": 0}
    with tempfile.TemporaryDirectory() as scratch:
        output = str(Path(folder or "", "trackers")) if trackers(profile) else scratch
        config = make_config(profile, output, seed, **changes)
        reward = reward or training_reward(profile)
        try:
            recipe: Recipe
            if direct:
                recipe = Direct(agent, env, reward, config, started, imitate_best)
            else:
                kind = PooledEpisodes if profile.groups == "episodes" else PooledSteps
                recipe = kind(agent, env, reward, config)
                if not (resume and resume["processes"]):
                    recipe.fill_pool()
            between = BetweenSteps(recipe, log, started, on_step, resume, save, folder)
            recipe.trainer.callback_handler.callbacks.insert(0, between)  # so that trackers get its figures
            recipe.trainer.train()
        finally:
            drop_reference(agent)
    return log


@dataclass
class BetweenSteps(TrainerCallback):
    recipe: Recipe
    log: list[Row]
    started: float
    on_step: Callable[[Row], None] | None
    resume: State | None
    save: Callable[[State], None] | None
    folder: str | Path | None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.first = len(self.log)
        self.recipe.begin()
        if self.resume:
            self._restore(self.resume)

    def on_log(self, args: Any, state: Any, control: Any, logs: Row, **_: Any) -> None:
        if "loss" not in logs:  # TRL's closing summary
            return
        profile = self.recipe.agent.profile
        control.should_training_stop = self.recipe.finish_step()
        row = {"step": state.global_step, "seconds": time.perf_counter() - self.started}
        row |= self.recipe.figures
        row |= {key: logs.get(key, 0.0) for key in ("loss", "kl", "entropy", "grad_norm")}
        if (difference := self.recipe.trainer.engine.logprob_difference) is not None:
            row["sampler_difference"] = difference
        self.log.append(row)
        if profile.curriculum == "adaptive" and len(self.log) % profile.validate_every == 0:
            row["stage_score"] = _examine(self.recipe.agent, self.recipe.curriculum)
        sampled = gather_object(self.recipe.sampled())  # in every process
        if self.folder:
            save_replies(Path(self.folder), state.global_step, sampled)
        if self.on_step:
            self.on_step(row)
        logs |= {name: value for name, value in row.items() if name != "step" and not math.isnan(value)}
        # A batch that makes several updates is not stored, so a checkpoint waits for its last.
        uses = args.num_iterations
        due = (len(self.log) - self.first) % uses == 0 and len(self.log) % profile.checkpoint_every < uses
        if due and not control.should_training_stop:
            checkpoint = self._capture()  # in every process
            if self.save:
                self.save(checkpoint)

    def _capture(self) -> State:
        """All that the next step depends on."""
        engine = self.recipe.trainer.engine
        engine.forget()
        own = self.recipe.state_dict() | {"drafter": engine.drafter.state_dict()}
        shared = capture(self.recipe.agent.model, **self._parts())
        return shared | {"processes": gather_object([own]), "log": self.log}

    def _restore(self, state: State) -> None:
        """The KL reference stays as the trainer found it: the model that the run began with."""
        trainer = self.recipe.trainer
        if not state["processes"]:
            self._lengthen(state)
            return
        if len(state["processes"]) != trainer.args.world_size:
            raise CourseError(
                f"This run was started on {len(state['processes'])} processes. Resume it on as many."
            )
        restore(state, self.recipe.agent.model, **self._parts())
        own = state["processes"][trainer.args.process_index]
        self.recipe.load_state_dict(own)
        trainer.engine.drafter.load_state_dict(own["drafter"])
        continue_after(trainer, len(state["log"]))

    def _lengthen(self, state: State) -> None:
        """A finished run keeps only its weights and its log, so the optimiser and the states begin afresh."""
        trainer = self.recipe.trainer
        done = len(state["log"])
        restore(state, self.recipe.agent.model)
        trainer.lr_scheduler.last_epoch = done - 1
        with warnings.catch_warnings(action="ignore"):  # that the optimiser has not stepped yet
            trainer.lr_scheduler.step()
        self.recipe.curriculum.stage = int(state["log"][-1].get("stage", 0))
        continue_after(trainer, done)

    def _parts(self) -> dict[str, Any]:
        trainer = self.recipe.trainer
        return {
            "optimizer": trainer.optimizer,
            "schedule": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
        }


def _examine(agent: Agent, curriculum: Curriculum) -> float:
    """The greedy score on validation episodes of the present stage. A good enough one ends the stage."""
    rng = random.Random(0)
    chosen = seeds("validation", agent.profile.validation_episodes)
    episodes = [Episode.start(curriculum.draw(rng), seed) for seed in chosen]
    score = fmean(trajectory.score for trajectory in finish(episodes, agent))
    if score >= agent.profile.promote_at:
        curriculum.promote()
    return score
