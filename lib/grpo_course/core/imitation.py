"""The warm start: supervised fine-tuning (SFT) on a script's replies.

GRPO can only strengthen what the model sometimes does. A small model that writes free text may never give
a valid reply, and then every group is all zeros. A little imitation teaches the format first. The script is
made noisy on purpose, so that the model still tries other actions afterwards.
"""

import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import count

import torch
from torch.nn.utils.rnn import pad_sequence

from grpo_course.core.agent import Agent
from grpo_course.core.demonstrations import Example
from grpo_course.engine.weights import State, capture, restore, trainable
from grpo_course.support.errors import CourseError


def warm_start(
    agent: Agent,
    examples: Sequence[Example],
    seed: int = 0,
    seconds: float | None = None,
    on_step: Callable[[dict[str, float]], None] | None = None,
    resume: State | None = None,
    save: Callable[[State], None] | None = None,
) -> list[dict[str, float]]:
    """Train the adapter to give the examples' replies, and return a row of figures per step.

    It runs for the profile's `warm_steps`, or for `seconds` if given. The loss counts reply tokens only.
    `save` is given a checkpoint every few steps, and `resume` takes one.
    """
    if not examples:
        raise CourseError("The warm start was given no examples.")
    profile = agent.profile
    model = agent.model
    weights = list(trainable(agent.model).values())
    optimizer = torch.optim.AdamW(weights, betas=(0.9, 0.99), weight_decay=0.0)
    # fp16 gradients underflow unless the loss is scaled up first. In any other precision this does nothing.
    scaler = torch.GradScaler(model.device.type, 2.0**8, enabled=agent.backend.precision == "fp16")
    stream = _Balanced(examples, seed)
    log = resume["log"] if resume else []
    if resume:
        restore(resume, model, optimizer=optimizer, scaler=scaler, stream=stream)
    if agent.backend.name == "unsloth":
        model.for_training()
    started = time.perf_counter() - (log[-1]["seconds"] if log else 0)

    for step in count(len(log) + 1):
        elapsed = time.perf_counter() - started
        left = 1 - ((step - 1) / max(1, profile.warm_steps) if seconds is None else elapsed / seconds)
        if left <= 0 or (seconds is None and not profile.warm_steps):
            break
        # Up over three steps, then down over the last 40%, which settles the noise out of the weights.
        optimizer.param_groups[0]["lr"] = profile.warm_learning_rate * min(step / 3, 1, left / 0.4)
        loss = _loss(agent, [stream.draw() for _ in range(profile.warm_prompts)], stream.rng)
        if not loss.isfinite():
            raise FloatingPointError("The warm start's loss is not finite. Lower warm_learning_rate.")
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        log.append({"step": step, "seconds": time.perf_counter() - started, "loss": loss.item()})
        if on_step:
            on_step(log[-1])
        if step % profile.checkpoint_every == 0:
            agent.engine.forget()
            if save:
                save(capture(model, optimizer=optimizer, scaler=scaler, stream=stream) | {"log": log})
    model.eval()
    return log


def _loss(agent: Agent, batch: Sequence[Example], rng: random.Random) -> torch.Tensor:
    """Cross-entropy along each recorded reply, against the noisy script's odds for the next token.

    Training on the recorded token alone has the same gradient on average, but a small model then needs
    far more steps to find the rule under the noise. The other tokens are free: leaves of the tree.
    """
    prompts: list[list[int]] = []
    replies = []
    shares = []
    for example in batch:
        prompt = agent.encode(agent.messages(example.episode))
        recorded = agent.encode_reply(example.reply)
        alike = [(agent.encode_reply(text), count) for text, count in example.possible_replies(rng).items()]
        along = []  # the script's odds for each recorded token, given those before it
        for i, token in enumerate(recorded):
            odds = Counter[int]()
            for tokens, times in alike:
                odds[tokens[i]] += times
            for other in odds.keys() - {token}:
                replies.append([*recorded[:i], other])
                shares.append(torch.tensor([0.0] * i + [odds[other] / odds.total()]))
            along.append(odds[token] / odds.total())
            alike = [(tokens, count) for tokens, count in alike if tokens[i] == token]
        replies.append(recorded)
        shares.append(torch.tensor(along))
        prompts += [prompt] * (len(replies) - len(prompts))
    logps, _ = agent.engine.logprobs(prompts, replies)  # (replies, tokens); prompt tokens carry no loss
    return -(logps * pad_sequence(shares, batch_first=True).to(logps.device)).sum() / len(batch)


class _Balanced:
    """Each action in turn. A batch can then lower its loss only by telling its prompts apart.

    Several tasks get equal shares, however many actions each has.
    """

    def __init__(self, examples: Sequence[Example], seed: int) -> None:
        self.rng = random.Random(seed)
        self.waiting = list[str]()
        self.by_action: dict[str, list[Example]] = {}
        self.by_task: dict[str, dict[str, None]] = {}
        for example in examples:
            task = example.episode.env.task
            key = example.action if task == examples[0].episode.env.task else f"{task} {example.action}"
            self.by_action.setdefault(key, []).append(example)
            self.by_task.setdefault(task, {})[key] = None

    def draw(self) -> Example:
        if not self.waiting:
            each = min(map(len, self.by_task.values()))
            drawn = [self.rng.sample(list(actions), each) for actions in self.by_task.values()]
            self.waiting = [key for turn in zip(*drawn, strict=True) for key in turn]
        return self.rng.choice(self.by_action[self.waiting.pop(0)])

    def state_dict(self) -> State:
        return {"rng": self.rng.getstate(), "waiting": list(self.waiting)}

    def load_state_dict(self, state: State) -> None:
        self.rng.setstate(state["rng"])
        self.waiting = state["waiting"]
