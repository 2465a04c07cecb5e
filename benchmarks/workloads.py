"""One measurement, printed as JSON. `step_time.py` runs: workloads.py CASE PATH PROFILE ADAPTER PRECISION.

Against stock TRL, both paths get the same model, prompts, rewards, precision and GRPOConfig.
The case `defaults` also runs on the first release, so it uses only what that has.
"""

from __future__ import annotations

import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import grpo_course as course
import psutil
import torch
from datasets import Dataset
from grpo_course import Episode
from grpo_course.training.machine import peak_memory_gb  # type: ignore[import-not-found]  # its first path
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOTrainer

if TYPE_CHECKING:
    from grpo_course import Agent, Profile

FIXED_PROMPT_TOKENS = 186
EVALUATION_EPISODES = 10
STEPS = {"building": (1, 3), "fixed": (1, 2), "reasoning": (1, 2), "ten_times": (1, 1)}  # untimed, then timed
Figures = dict[str, Any]
LOADED: dict[str, float] = {}


class Stopwatch:
    """This process's own time. It takes turns with its rival, so that a machine's drift reaches both."""

    waited = 0.0

    def now(self) -> float:
        return time.perf_counter() - self.waited

    def give_way(self) -> None:
        started = time.perf_counter()
        print("\nwaiting", flush=True)
        sys.stdin.readline()
        self.waited += time.perf_counter() - started


WATCH = Stopwatch()


def load(profile: Profile, adapter: str | None, prepare: Callable[[Agent], None] | None = None) -> Agent:
    """Memory is counted from here on too, apart from what loading itself took."""
    agent = course.load_agent(profile, adapter)
    if prepare:
        prepare(agent)
    LOADED.update(peak=peak_memory_gb(), held=psutil.Process().memory_info().rss / 1e9)
    with suppress(OSError):  # only Linux can start the peak again
        Path("/proc/self/clear_refs").write_text("5")
    return agent


def stock_for_training(agent: Agent) -> None:
    """As if loaded in bf16, where that is faster. Autocast alone would convert each weight for each token."""
    from grpo_course.engine.heap import HEAP

    if agent.profile.precision == "bf16":
        for name, weight in agent.model.named_parameters():
            weight.data = weight.data if "lora_" in name else weight.data.bfloat16()
    if HEAP.release:
        HEAP.release(0)


def stock_for_play(agent: Agent) -> None:
    agent.model.merge_adapter()
    stock_for_training(agent)


def best_precision(profile: Profile) -> str:
    from grpo_course.engine.fast.linear import fastest_precision

    return fastest_precision(profile.device) if profile.precision == "auto" else profile.precision


class Ticks(list[tuple[float, float, int]]):
    """After each step: the time, and the useful arithmetic and the tokens so far."""

    def __init__(self, engine: Any) -> None:
        super().__init__()
        self.engine = engine

    def tick(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.append((WATCH.now(), *self._work()))
        WATCH.give_way()

    def _work(self) -> tuple[float, int]:
        """Only the layers' own matrix products count, and only for tokens that the gradient went through."""
        stacks = getattr(self.engine, "stacks", {})
        policy: Any = stacks.get(("default",))
        if not hasattr(policy, "sublayers"):  # as in the first release
            return 0.0, 0

        def per_token(stack: Any) -> int:
            layers = (m for sublayer in stack.sublayers for own in sublayer.projections for m in own.layers)
            return sum(2 * layer.in_features * layer.out_features for layer in layers)

        tokens, trunk = policy.nodes_differentiated, self.engine.trunk
        lower = min(tokens, trunk.nodes_computed) * per_token(trunk) if trunk else 0
        return lower + (len(stacks) + 1) * tokens * per_token(policy), tokens

    def figures(self, untimed: int, profile: Profile) -> Figures:
        seconds = [after[0] - before[0] for before, after in pairwise(self[untimed:])]
        work, tokens = ((self[-1][i] - self[untimed][i]) / len(seconds) for i in (1, 2))
        found: Figures = {"seconds": fmean(seconds), "each_step": seconds}
        if work:
            peak = machine_gflops(profile.device, self.engine.precision)
            found |= {"tokens_per_step": tokens, "gflop_per_step": work / 1e9, "machine_gflops": peak}
            found |= {"matmul_share": work / 1e9 / fmean(seconds) / peak, "precision": self.engine.precision}
            found |= {"computation": self.engine.computation}
        return found


def whole_steps(env: course.Env, profile: Profile, adapter: str | None, untimed: int, timed: int) -> Figures:
    """`train` itself: finding states, sampling, judging and the update."""
    agent = load(profile.but(steps=10 * (untimed + timed)), adapter)
    ticks = Ticks(agent.engine)

    def tick(_: object) -> None:
        ticks.tick()
        if len(ticks) == untimed + timed:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        course.train(agent, env, on_step=tick)
    found = ticks.figures(untimed - 1, profile)
    sizes = {"prompts_per_step": profile.prompts_per_step, "group_size": profile.group_size}
    return found | sizes | {"prompts_per_second": profile.prompts_per_step / found["seconds"]}


def growth(size: str, profile: Profile) -> Figures:
    """The default step, then with ten times its prompts, or with prompts ten times as long."""
    from grpo_course.envs.building import BuildingEnv

    class Wordy(BuildingEnv):
        def _prompt(self) -> str:
            return "\n".join([super()._prompt()] * 10)

    prompts = profile.prompts_per_step * (10 if size == "batch" else 1)
    env = Wordy() if size == "prompt" else BuildingEnv()
    return whole_steps(env, profile.but(prompts_per_step=prompts), None, 1, 2)


def states(task: str, count: int) -> list[Episode]:
    """States from all hours of the day, each from a day of its own."""
    from grpo_course.core.episodes import advance

    env, rng = course.make_env("building", task), random.Random(0)
    episodes = [Episode.start(env, seed) for seed in range(count)]
    for episode in episodes:
        for _ in range(rng.randrange(12)):
            advance([episode], course.scripted(env, "teacher", noise=0.5))
    return episodes


def fixed_prompt(agent: Agent, episode: Episode) -> list[dict[str, str]]:
    """A demand_response prompt with the end of its system text cut, until it has the workload's length."""
    system, user = episode.messages()
    while len(agent.encode([system, user])) > FIXED_PROMPT_TOKENS and system["content"]:
        system["content"] = system["content"][:-1]
    return [system, user]


def training(case: str, path: str, profile: Profile, adapter: str) -> Figures:
    (untimed, timed), precision = STEPS[case], best_precision(profile)
    profile = profile.but(recipe="warm_start", precision=precision, shared_prefixes=path == "ours")
    if case == "fixed":
        profile = profile.but(
            lora_layers=1.0, prompts_per_step=2, group_size=8, max_reply_tokens=32, beta=0.0
        )
    if case == "reasoning":
        profile = profile.but(prompts_per_step=2, group_size=16, max_reply_tokens=48, beta=0.0)
    if case == "ten_times":
        untimed = 0 if path == "stock" else untimed  # its start-up is lost in a step of ten minutes
        profile = profile.but(prompts_per_step=10 * profile.prompts_per_step)
    start = None if case in ("fixed", "reasoning") else adapter
    agent = load(profile, start, stock_for_training if path == "stock" else None)
    count = 4 * profile.prompts_per_step
    if case == "reasoning":
        env = course.make_env("reasoning-gym:chain_sum", max_terms=2, max_digits=2)
        episodes = [Episode.start(env, seed) for seed in range(count)]
    else:
        episodes = states("demand_response" if case == "fixed" else "comfort", count)
    prompts = [fixed_prompt(agent, e) if case == "fixed" else e.messages() for e in episodes]
    ticks, judge = Ticks(agent.engine), profile.reward()

    def reward(completion_ids: list[list[int]], row: list[int], **_: Any) -> list[float]:
        if case == "fixed":  # an untrained model's replies are all invalid, and a step needs some spread
            return [len(set(ids)) / len(ids) for ids in completion_ids]
        return [judge(episodes[i], agent.decode(ids)) for i, ids in zip(row, completion_ids, strict=True)]

    class Clock(TrainerCallback):
        on_train_begin = on_step_end = staticmethod(ticks.tick)

    with tempfile.TemporaryDirectory() as scratch:
        half = {"bf16": True} if path == "stock" and precision == "bf16" else {}
        trainer = (GRPOTrainer if path == "stock" else course.SharedPrefixTrainer)(
            model=agent.model,
            processing_class=agent.tokenizer,
            args=course.grpo_config(
                profile.but(steps=untimed + timed), scratch, shuffle_dataset=False, **half
            ),
            reward_funcs=reward,
            train_dataset=Dataset.from_dict({"prompt": prompts, "row": range(len(prompts))}),
            callbacks=[Clock()],
            **({} if path == "stock" else {"engine": agent.engine}),
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return ticks.figures(untimed, profile) | {
        "precision": precision,
        "replies_per_step": profile.prompts_per_step * profile.group_size,
        "prompt_tokens": fmean(len(agent.encode(prompt)) for prompt in prompts),
        "reply_tokens": fmean(row["completions/mean_length"] for row in trainer.state.log_history[:-1]),
    }


def evaluation(path: str, profile: Profile, adapter: str, decoding: str) -> Figures:
    """The stock side is transformers' `generate`, with `prefix_allowed_tokens_fn` for a constraint."""
    precision, env = best_precision(profile), course.make_env("building")
    profile = profile.but(shared_prefixes=path == "ours", precision=precision, decoding=decoding)
    agent = load(profile, adapter, stock_for_play if path == "stock" else None)
    constraint, tokenizer = agent.constraint(env), agent.tokenizer

    def stock_constrained(episodes: Any) -> list[course.Reply]:
        assert constraint
        prompts = {"input_ids": [agent.encode(episode.messages()) for episode in episodes]}
        batch = tokenizer.pad(prompts, padding_side="left", return_tensors="pt").to(profile.device)
        start = batch["input_ids"].shape[1]
        rows = agent.model.generate(
            **batch,
            max_new_tokens=env.reply_tokens,
            do_sample=False,
            prefix_allowed_tokens_fn=lambda _, tokens: constraint.next_tokens(tokens[start:].tolist()),
        )
        return list(map(course.Reply, tokenizer.batch_decode(rows[:, start:], skip_special_tokens=True)))

    def policy(episodes: Any) -> list[course.Reply]:
        WATCH.give_way()
        return stock_constrained(episodes) if constraint and path == "stock" else agent(episodes)

    started = WATCH.now()
    played = course.collect(env, policy, course.seeds("validation", EVALUATION_EPISODES))
    seconds, turns = WATCH.now() - started, [turn for episode in played for turn in episode.turns]
    return {
        "seconds": seconds,
        "precision": precision,
        "computation": agent.engine.computation,
        "replies": [turn.reply for turn in turns],
        "episodes": len(played),
        "turns": len(turns) / len(played),
        "new_prompt_tokens": fmean(len(agent.encode_reply(turn.prompt)) for turn in turns),
        "reply_tokens": fmean(len(agent.encode_reply(turn.reply)) for turn in turns),
    }


def machine_gflops(device: str, precision: str) -> float:
    """The best of ten large products by each kernel. On some CPUs, torch's usual one has half the speed."""
    from grpo_course.engine.fast.kernels import kernel
    from grpo_course.engine.fast.native.build import kernels_here
    from grpo_course.engine.fast.native.linear import NativeFrozen

    size, best = 2048, float("inf")
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    matrix = torch.rand(size, size, device=device).half().to(dtype)
    products = [(matrix.matmul, matrix), (kernel(matrix) or matrix.matmul, matrix)]
    if device == "cpu" and (ours := kernels_here()) and (precision == "fp32" or ours.has_bf16):
        products.append(
            (NativeFrozen([torch.nn.Linear(size, size, False)], precision, ours).forward, matrix.float())
        )
    for product, x in 10 * products:
        started = time.perf_counter()
        product(x)[0, 0].item()
        best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best / 1e9


def main(case: str, path: str, profile_name: str, adapter: str, precision: str) -> None:
    profile = course.get_profile(profile_name)
    if path != "released":  # which has only fp32
        profile = profile.but(precision=precision)
    if case == "defaults":
        result = whole_steps(course.make_env("building"), profile, None if path == "ours" else adapter, 2, 10)
    elif case == "growth":
        result = growth(path, profile)
    elif case.endswith("evaluation"):
        result = evaluation(path, profile, adapter, "free" if case == "evaluation" else "constrained")
    else:
        result = training(case, path, profile, adapter)
    peak = peak_memory_gb()
    print(
        json.dumps(
            result | {"peak_memory_gb": max(peak, LOADED["peak"]), "above_model_gb": peak - LOADED["held"]}
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
