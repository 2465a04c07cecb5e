"""What the training loop asks of a recipe, and what the two recipes do alike."""

import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import gather_object

from grpo_course.core.agent import Agent
from grpo_course.core.curriculum import Curriculum
from grpo_course.core.env import Env, Step
from grpo_course.core.rewards import Judgement
from grpo_course.engine.weights import State
from grpo_course.storage.sampled_replies import Sampled
from grpo_course.training.health import batch_health


class Recipe(ABC):
    """It owns a TRL trainer, and feeds it."""

    trainer: Any

    def __init__(self, agent: Agent, env: Env) -> None:
        self.agent = agent
        self.curriculum = Curriculum(env, agent.profile.curriculum)
        self.figures: dict[str, float] = {}  # of the latest step, for the log

    def begin(self) -> None:  # noqa: B027 (there may be nothing to do)
        """Called once the optimiser exists, with the weights that the run starts from."""

    def finish_step(self) -> bool:
        """Called after each update. Says whether the run is over."""
        return self.trainer.state.global_step == self.trainer.args.max_steps

    @abstractmethod
    def sampled(self) -> list[Sampled]:
        """This process's share of the latest batch."""

    @abstractmethod
    def state_dict(self) -> State:
        """What this process alone knows, beyond the weights and the optimiser."""

    @abstractmethod
    def load_state_dict(self, state: State) -> None: ...

    def seed_step(self) -> random.Random:
        """Each step seeds its own sampling, so a resumed run needs no generator's state."""
        args = self.trainer.args
        # Stored runs resume from this very text, so it can't be reworded.
        rng = random.Random(f"dice {args.seed} {self.trainer.state.global_step} {args.process_index}")
        torch.manual_seed(rng.getrandbits(63))
        return rng

    def note(
        self,
        groups: Sequence[Sequence[Judgement]],
        by_prompt: Sequence[Sequence[Step]],
        tasks: list[str],
        **more: float,
    ) -> None:
        """Work out a batch's figures, over all processes."""
        self.figures = batch_health(gather_object(groups), gather_object(by_prompt)) | more
        if (retries := next(iter(self.curriculum.envs.values())).retries) is not None:
            self.figures["retries"] = retries
        if self.curriculum.kind != "none":
            tasks = gather_object(tasks)
            self.figures["stage"] = self.curriculum.stage
            self.figures |= {f"task_{name}": fmean(t == name for t in tasks) for name in self.curriculum.envs}
