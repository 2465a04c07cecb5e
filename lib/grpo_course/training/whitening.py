"""Let the optimiser see what differs between prompts.

Where the model chooses, its hidden state is almost the same for every prompt of a task: in Blackjack, two
hands differ by 3% of it. A gradient is then mostly a push on what all prompts share, and Adam swings the
policy from one constant action to another. It is the old trouble of features that were never standardised,
and it has the old cure. Each LoRA matrix A is trained as if its input x were first whitened, A' (P x), where
P shrinks the few directions that hold most of x. The loss and its gradient are untouched, and A = A' P is
saved as any other adapter.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grpo_course.core.agent import Agent
from grpo_course.core.curriculum import Curriculum
from grpo_course.core.episodes import Episode, Messages
from grpo_course.core.holdout import sample_train_seed
from grpo_course.engine.fast.tree import Tree
from grpo_course.training.continuations import blind_reply

SEQUENCES = 24  # that the directions are measured on
MOST_TOKENS = 512
FLOOR = 0.003  # a direction is shrunk until it holds this share of one typical token's squared length
MOST_GAIN = 20.0
MOST_TURNS = 50  # played of an episode
OPENING_TOKENS = 8  # sampled of free text


@dataclass(frozen=True)
class Whitener:
    """P = gain * (I - U diag(cut) U'), for orthonormal directions U. The gain restores the input's size."""

    directions: Tensor  # (width, count)
    cut: Tensor  # (count,)
    gain: float

    @classmethod
    def of(cls, inputs: Tensor) -> "Whitener":
        """From a row per token."""
        inputs = inputs.float().cpu()
        inputs = inputs / inputs.norm(dim=1, keepdim=True).clamp(min=1e-12)  # a first token can be huge
        energy, mixes = torch.linalg.eigh(inputs @ inputs.T)
        large = energy > FLOOR
        gain = (energy.sum() / energy.clamp(0, FLOOR).sum()).sqrt().nan_to_num(1.0).item()
        directions = inputs.T @ (mixes[:, large] / energy[large].sqrt())
        return cls(directions, 1 - (FLOOR / energy[large]).sqrt(), min(MOST_GAIN, gain))

    def to(self, device: torch.device) -> "Whitener":
        return Whitener(self.directions.to(device), self.cut.to(device), self.gain)

    def __call__(self, rows: Tensor) -> Tensor:
        """`rows @ P`"""
        along = (rows @ self.directions).mul_(self.cut)
        return torch.addmm(rows, along, self.directions.T, beta=self.gain, alpha=-self.gain)


def typical_sequences(agent: Agent, curriculum: Curriculum, rng: random.Random) -> list[list[int]]:
    """Prompts from anywhere in episodes of blind play, each with a reply, as tokens."""
    whole = list[list[int]]()
    free = list[list[int]]()
    for _ in range(SEQUENCES):
        env = curriculum.draw(rng)
        episode = Episode.start(env, sample_train_seed(env, rng))
        turns: list[tuple[Messages, str]] = []
        while not episode.done and len(turns) < MOST_TURNS:
            reply = blind_reply(episode.env, agent, rng)
            turns.append((agent.messages(episode), reply.text if agent.constraint(episode.env) else ""))
            episode.step(reply)
        messages, said = rng.choice(turns)
        if said:
            whole.append(agent.encode(messages) + agent.encode_reply(said)[:-1])
        else:
            free.append(agent.encode(messages))
    openings = agent.engine.generate(free, OPENING_TOKENS, 1.0, agent.stop)
    return whole + [prompt + opening for prompt, opening in zip(free, openings, strict=True)]


@torch.no_grad()
def measure(model: Any, sequences: Sequence[Sequence[int]]) -> dict[str, Whitener]:
    """A whitener for each trainable LoRA matrix A, by name, from the distinct tokens of some sequences."""
    layers = {
        f"{name}.weight": module
        for name, module in model.named_modules()
        if ".lora_A." in name and module.weight.requires_grad
    }
    tree = Tree()
    seen = {name: list[Tensor]() for name in layers}
    new = slice(0)
    latest: list[Tensor] = []  # layers that read one input, such as q, k and v, share its rows

    def keep(name: str, x: Tensor) -> None:
        rows = x[0, new]
        if not (latest and torch.equal(latest[0], rows)):
            latest[:] = [rows.clone()]
        seen[name].append(latest[0])

    hooks = [
        m.register_forward_pre_hook(lambda _, x, name=name: keep(name, x[0])) for name, m in layers.items()
    ]
    try:
        for number, sequence in enumerate(sequences):
            before = len(tree)
            tree.add(sequence)
            if before < len(tree) and (number < 4 or before < MOST_TOKENS):
                new = slice(before - len(tree), None)
                model.get_decoder()(torch.tensor([list(sequence)], device=model.device), use_cache=False)
    finally:
        for hook in hooks:
            hook.remove()
    found: dict[tuple[int, ...], Whitener] = {}
    for parts in seen.values():
        if parts and (key := tuple(map(id, parts))) not in found:
            found[key] = Whitener.of(torch.cat([part[-MOST_TOKENS // 2 :] for part in parts]))
    return {name: found[tuple(map(id, parts))] for name, parts in seen.items() if parts}


@torch.no_grad()
def whiten(model: Any, optimizer: torch.optim.Optimizer, whiteners: dict[str, Whitener]) -> None:
    """From now on the optimiser takes its steps in A'. A new adapter, whose B is 0, also starts from A' P."""
    pairs = [(model.get_parameter(name), whitener) for name, whitener in whiteners.items()]
    for name, (weight, whitener) in zip(whiteners, pairs, strict=True):
        if not model.get_parameter(name.replace("lora_A", "lora_B")).any():
            weight.copy_(whitener(weight))
    before: list[Tensor] = []

    @torch.no_grad()
    def into(*_: Any) -> None:
        before[:] = [weight.clone() for weight, _ in pairs]
        for weight, whitener in pairs:
            if weight.grad is not None:
                weight.grad = whitener(weight.grad)

    @torch.no_grad()
    def back(*_: Any) -> None:
        for (weight, whitener), old in zip(pairs, before, strict=True):
            torch.add(old, whitener(weight - old), out=weight)

    optimizer.register_step_pre_hook(into)
    optimizer.register_step_post_hook(back)
