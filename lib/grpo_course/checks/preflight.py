"""Before the first step: will the prompts fit the model, and will a step fit in memory, and in fp16?"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean

import torch

from grpo_course.checks.dataset_rows import check_prompt_lengths, check_reference_answers
from grpo_course.core.agent import Agent
from grpo_course.core.curriculum import Curriculum
from grpo_course.core.env import Env
from grpo_course.core.episodes import Episode, Trajectory, chat
from grpo_course.engine import gpu_faults
from grpo_course.engine.engines import TreeEngine
from grpo_course.engine.gpu.engine import GraphEngine
from grpo_course.engine.memory import get_free_bytes
from grpo_course.engine.weights import trainable
from grpo_course.envs.prompts import PromptsEnv
from grpo_course.support.errors import CourseError
from grpo_course.training.playouts import affordable_prompts, typical_choices

FORCED_PER_CHOICE = 3
ADVICE = (
    "Lower prompts_per_pass first, which changes only the speed. Then lower group_size, warm_prompts, "
    "max_reply_tokens or lora_layers, or choose a smaller model."
)


def preflight(agent: Agent, env: Env, trajectories: Sequence[Trajectory]) -> None:
    """Check the longest of the trajectories' prompts. Any later one is checked when it is sent."""
    prompts = [chat(t.system, turn.prompt) for t in trajectories for turn in t.turns]
    prompts = prompts or [Episode.start(env, 0).messages()]
    longest = sorted(prompts, key=lambda messages: len(str(messages)))[-20:]
    profile = agent.profile
    reply = max(map(profile.reply_budget, Curriculum(env, profile.curriculum).envs.values()))
    if isinstance(env, PromptsEnv):
        check_prompt_lengths(agent, env, profile.history_tokens + reply)
        check_reference_answers(env)
    prompt = profile.history_tokens + max(
        len(agent.encode(m, profile.history_tokens + reply)) for m in longest
    )
    shown = max((turn.reply for t in trajectories for turn in t.turns), key=len, default="")
    if (needed := len(agent.encode_reply(shown))) > reply:
        raise CourseError(
            f"The teacher's replies take up to {needed} tokens, and a reply is cut off at {reply}. "
            "Raise max_reply_tokens."
        )
    turns = fmean([len(trajectory.turns) for trajectory in trajectories] or [1])
    need = step_bytes(agent, prompt, reply, turns, typical_choices(agent, Episode.start(env, 0).env))
    free = get_free_bytes(profile.device)
    if need > free:
        raise CourseError(
            f"A step needs about {need / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free. {ADVICE}"
        )
    if profile.device == "cuda":
        check_logits(agent, agent.encode(longest[-1]))


def check_logits(agent: Agent, prompt: list[int]) -> float:
    """The size of the largest logit along a prompt. On a GPU, this may be the first time that it compiles."""

    @torch.no_grad()
    def largest() -> float:  # a new engine, so that the agent's own caches stay as they were
        beginnings = [prompt[:length] for length in range(len(prompt), 0, -1 - len(prompt) // 32)]
        return agent.new_engine().next_logits(beginnings, None).abs().max().item()

    try:
        size = largest()
    except Exception as failure:
        if not gpu_faults.is_compile_failure(failure):
            raise
        gpu_faults.stop_compiling(failure)
        with memory_advice():
            size = largest()
    if math.isfinite(size):
        return size
    if agent.backend.precision == "fp16":
        raise gpu_faults.overflowed("The logits are not finite")
    raise CourseError("The logits are not finite before any training. Choose another model or adapter.")


def step_bytes(agent: Agent, prompt: int, reply: int, turns: float = 1, choices: int | None = None) -> float:
    """A rough figure for what a GRPO step needs, on top of the loaded model.

    `choices` is how many of a reply's tokens are not forced.
    """
    profile = agent.profile
    config = agent.model.config.get_text_config()
    # The gradient, Adam's two moments and the KL reference, in fp32.
    update_bytes = 16 * sum(weight.numel() for weight in trainable(agent.model).values())
    if isinstance(agent.engine, GraphEngine):  # it sizes its own micro-batches from the free memory
        return update_bytes
    prompts = min(profile.prompts_per_pass, profile.prompts_per_step)
    group = profile.group_size
    if profile.groups == "episodes":  # each turn is a prompt with one reply
        prompts = round(profile.prompts_per_pass * turns)
        group = 1
    chosen = reply
    if profile.trains_directly and isinstance(agent.engine, TreeEngine):
        chosen = reply if choices is None else choices
        reply = min(reply, FORCED_PER_CHOICE * chosen)  # the rest is shared within a group
        prompts = min(prompts, affordable_prompts(profile.prompts_per_step, group * chosen))
    layers = config.num_hidden_layers * (1 if profile.full_finetuning else profile.lora_layers)
    width = 10 * config.hidden_size + 4 * (getattr(config, "intermediate_size", 0) or 4 * config.hidden_size)
    if isinstance(agent.engine, TreeEngine):
        kept = prompts * (prompt + group * reply) * layers * width / 2
    else:  # Unsloth keeps one layer's activations at a time
        kept = (
            prompts
            * group
            * (prompt + reply)
            * (2 if agent.backend.name == "unsloth" else layers)
            * width
            * 1.5
        )
    logits = 3 * prompts * group * chosen * config.vocab_size
    return kept * agent.model.dtype.itemsize + 4 * logits + update_bytes


@contextmanager
def memory_advice() -> Iterator[None]:
    """The figure above is rough, so running out all the same gets the same advice.

    A kernel that can't be compiled gets its own.
    """
    try:
        yield
    except torch.OutOfMemoryError as failure:
        raise CourseError(f"The GPU ran out of memory. {ADVICE}") from failure
    except Exception as failure:
        if gpu_faults.is_compile_failure(failure):
            raise gpu_faults.cannot_compile(failure) from failure
        raise
