"""Is the gradient that training takes on this machine the one that the formula gives?

A few real steps are watched. One is then worked out again from the model's plain forward pass, a reply at a
time, with no shared prefixes and none of TRL's or Unsloth's loss.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from grpo_course.core.agent import Agent
from grpo_course.core.env import Env
from grpo_course.core.episodes import Episode
from grpo_course.core.replies import Reply
from grpo_course.core.rewards import Judgement, Reward
from grpo_course.engine.bridge import Update, watch_updates
from grpo_course.engine.choices import LIKELIEST, chosen_places
from grpo_course.engine.weights import copy_weights, set_weights, trainable
from grpo_course.support.errors import CourseError
from grpo_course.training.loop import train

STEPS = 3  # after the first, the policy has left its reference and both LoRA matrices have a gradient
# The relative error that rounding may cause. A wrong mask, scale or sign gives one near 1.
TOLERANCE = {"fp32": 0.01, "fp16": 0.05, "bf16": 0.05}
LOSS_SCALE = 8.0  # keeps small fp16 gradients from underflowing
Forward = Callable[[list[int]], Tensor]  # tokens to logits, (tokens, vocabulary)


@dataclass(frozen=True)
class Agreement:
    error: float  # the norm of the difference, over the norm of the formula's gradient
    tolerance: float
    step: int
    replies: int


class _Arbitrary(Reward):
    """Any two replies earn different rewards, so there is a gradient to check even if all are invalid."""

    def judge(self, episode: Episode, reply: Reply) -> Judgement:
        return Judgement(0.0, zlib.crc32(reply.text.encode()) / 2**32, episode.fork().step(reply))


def compare_gradient(agent: Agent, env: Env, forward: Forward | None = None) -> Agreement:
    """This trains the agent, with the default loss. `forward` may be another version of its model."""
    profile = agent.profile
    agent.profile = profile.but(steps=STEPS, trl={}, groups="steps", curriculum="none")
    reference = copy_weights(agent.model)
    try:
        with watch_updates() as updates:
            log = train(agent, env, _Arbitrary())
    finally:
        agent.profile = profile
    usable = [
        (update, row)
        for update, row in zip(updates, log, strict=True)
        if any(any(part.advantages) for part in update.passes) and _flat(update.gradient).isfinite().all()
    ]
    if not usable:
        raise CourseError(
            f"The gradient was not checked: none of {STEPS} steps had both replies that differ and a finite "
            "gradient. Raise prompts_per_step."
        )
    update, row = usable[-1]
    trained = copy_weights(agent.model)
    first = Episode.start(env, 0).env
    temperature = agent.training_temperature(first) if profile.trains_directly else profile.temperature
    forward = forward or partial(plain_logits, agent.model)
    try:
        expected = _flat(_by_formula(agent, forward, update, reference, temperature, row.get("pull", 0.0)))
    finally:
        agent.model.zero_grad()
        set_weights(agent.model, trained)
    precision = agent.engine.precision if agent.backend.precision == "fp32" else agent.backend.precision
    error = (_flat(update.gradient) - expected).norm() / expected.norm()
    replies = sum(len(part.replies) for part in update.passes)
    return Agreement(error.item(), TOLERANCE[precision], int(row["step"]), replies)


def plain_logits(model: Any, tokens: list[int]) -> Tensor:
    half = model.dtype.itemsize < 4
    with torch.autocast(model.device.type, model.dtype if half else None, enabled=half):
        ids = torch.tensor([tokens], device=model.device)
        return model(input_ids=ids, use_cache=False).logits[0].float()


def _by_formula(
    agent: Agent,
    forward: Forward,
    update: Update,
    reference: Mapping[str, Tensor],
    temperature: float,
    pull: float,
) -> dict[str, Tensor]:
    """The gradient of the mean, over chosen tokens, of -advantage * log p + beta * KL + weight * pull."""
    alike = defaultdict(list)
    for part in update.passes:
        for prompt, reply, constraint, advantage in zip(
            part.prompts, part.replies, part.constraints, part.advantages, strict=True
        ):
            if chosen_places(reply, constraint):
                alike[tuple(prompt), tuple(reply), constraint].append(advantage)

    def read(prompt: tuple[int, ...], reply: tuple[int, ...], constraint: Any) -> tuple[Tensor, Tensor]:
        """For each chosen token: its log-probability, and the mean of those of the open choices."""
        logits = forward([*prompt, *reply])[len(prompt) - 1 :] / temperature
        said, spread = [], []
        for place, choice in chosen_places(reply, constraint):
            allowed = logits[place, choice.allowed.tolist()] if choice else logits[place]
            total = allowed.logsumexp(0)
            said.append(logits[place, reply[place]] - total)
            spread.append((allowed if choice and choice.few else allowed.topk(LIKELIEST)[0]).mean() - total)
        return torch.stack(said), torch.stack(spread)

    beta = agent.profile.beta
    set_weights(agent.model, reference)
    with torch.no_grad():
        at_start = {key: read(*key)[0] for key in alike if beta}
    set_weights(agent.model, update.weights)
    agent.model.zero_grad()
    tokens = 0
    for key, advantages in alike.items():
        logps, spread = read(*key)
        penalty = -pull * spread
        if beta:
            gap = at_start[key] - logps
            penalty = penalty + beta * (gap.exp() - gap - 1)
        (LOSS_SCALE * (len(advantages) * penalty - sum(advantages) * logps).sum()).backward()
        tokens += len(advantages) * len(logps)
    return {
        name: (torch.zeros_like(weight) if weight.grad is None else weight.grad).cpu() / (LOSS_SCALE * tokens)
        for name, weight in trainable(agent.model).items()
    }


def _flat(gradient: Mapping[str, Tensor]) -> Tensor:
    return torch.cat([gradient[name].flatten() for name in sorted(gradient)])
