"""A GPU's first step. If it fails, fall back once and say so, or name the one setting to change."""

import functools
import gc
import inspect
import math
from collections.abc import Callable

import torch

from grpo_course.core.agent import Agent
from grpo_course.engine import gpu_faults, processes
from grpo_course.engine.weights import copy_weights, set_weights
from grpo_course.support.errors import CourseError

Row = dict[str, float]
MOST_OVERFLOWS = 12  # in a row. Each halves the loss scale, which by then is below 1.


def guard_first_step[**Arguments](train: Callable[Arguments, list[Row]]) -> Callable[Arguments, list[Row]]:
    """Wrap a function that takes an `agent` and an `on_step`. Off a GPU, this changes nothing."""

    @functools.wraps(train)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> list[Row]:
        call = inspect.signature(train).bind(*args, **kwargs)
        agent = call.arguments["agent"]
        if agent.profile.device != "cuda":
            return train(*args, **kwargs)
        steps = call.arguments["on_step"] = _Steps(agent, call.arguments.get("on_step"))
        start = copy_weights(agent.model)
        may_retry = processes.count() == 1  # the other processes would not start again with this one
        while True:
            try:
                log = train(*call.args, **call.kwargs)
                break
            except Exception as failure:
                if steps.taken or not _fall_back(agent, failure, may_retry):
                    raise
            may_retry = False
            # Only here is the traceback gone, and with it the failed step's tensors.
            agent.model.zero_grad()
            set_weights(agent.model, start)  # a resumed run must find its KL reference again
            gc.collect()
            torch.cuda.empty_cache()
        if steps.overflows and steps.overflows == len(log):
            raise gpu_faults.overflowed("No step had a finite gradient, so nothing was trained")
        return log

    return guarded


def _fall_back(agent: Agent, failure: Exception, may_retry: bool) -> bool:
    """Prepare another try, or raise what to change. False means that the GPU was not the cause."""
    if isinstance(failure, torch.OutOfMemoryError):
        one_at_a_time = min(agent.profile.prompts_per_pass, agent.profile.prompts_per_step) == 1
        if one_at_a_time or not may_retry:
            cure = "Lower group_size" if one_at_a_time else "Set prompts_per_pass=1"
            raise CourseError(f"The GPU ran out of memory in the first step. {cure}.") from failure
        gpu_faults.say(
            "Warning. The GPU ran out of memory in the first step. Trying once more with "
            "prompts_per_pass=1, which changes only the speed."
        )
        agent.profile = agent.profile.but(prompts_per_pass=1)
        return True
    if gpu_faults.is_compile_failure(failure):
        if not may_retry:
            raise gpu_faults.cannot_compile(failure) from failure
        gpu_faults.stop_compiling(failure)
        return True
    # The second is torch's own complaint, when it is asked to sample from such logits.
    not_finite = isinstance(failure, FloatingPointError) or "probability tensor contains" in str(failure)
    if not_finite and agent.backend.precision == "fp16":
        raise gpu_faults.overflowed("The first step's logits are not finite") from failure
    return False


class _Steps:
    """Counts steps, and speaks up for the loss scaler, which skips an update without a word."""

    def __init__(self, agent: Agent, on_step: Callable[[Row], None] | None) -> None:
        self.scaled = agent.backend.precision == "fp16"
        self.on_step = on_step
        self.taken = 0
        self.overflows = 0  # in a row, up to the latest step

    def __call__(self, row: Row) -> None:
        self.taken += 1
        self.overflows = self.overflows + 1 if self.scaled and not math.isfinite(row["grad_norm"]) else 0
        if self.overflows and self.taken == 1:
            gpu_faults.say(
                "Warning. The first gradient overflowed fp16, so its update was skipped. "
                "The loss scale is halved until the gradient fits."
            )
        if self.overflows == MOST_OVERFLOWS:
            raise gpu_faults.overflowed(f"{MOST_OVERFLOWS} steps in a row had no finite gradient")
        if self.on_step:
            self.on_step(row)
