"""The three ways in which a GPU refuses a step, and what to tell the user about each."""

import sys
import traceback

import torch

from grpo_course.support.errors import CourseError

IN_A_NEW_FOLDER = "and choose a new folder if this run has trained anything."
COMPILERS = ("torch._dynamo", "torch._inductor", "triton")


def is_compile_failure(failure: BaseException) -> bool:
    """Compilers raise many kinds of error, down to a C compiler's exit status, so go by who raised it."""
    frames = [frame for frame, _ in traceback.walk_tb(failure.__traceback__)]
    modules = [frame.f_globals.get("__name__", "") for frame in frames]
    by_compiler = type(failure).__module__.startswith(COMPILERS)
    in_triton = any(module.partition(".")[0] == "triton" for module in modules)
    return (by_compiler or in_triton) and not isinstance(failure, torch.OutOfMemoryError | CourseError)


def stop_compiling(failure: BaseException) -> None:
    say(f"Warning. Compiling failed ({summary(failure)}). Trying once more, with torch.compile off.")
    torch.compiler.set_stance("force_eager")


def cannot_compile(failure: BaseException) -> CourseError:
    other = "bitsandbytes" if "unsloth" in sys.modules else "plain"
    return CourseError(
        f"A GPU kernel can't be compiled here ({summary(failure)}). Restart with backend={other}, "
        + IN_A_NEW_FOLDER
    )


def overflowed(what: str) -> CourseError:
    return CourseError(
        f"{what}: this model overflows fp16. Restart with backend=plain, which computes in fp32, or on a GPU "
        f"newer than a T4 with precision=bf16, {IN_A_NEW_FOLDER}"
    )


def summary(failure: BaseException) -> str:
    opening = " ".join(str(failure).strip().splitlines()[:2])
    return type(failure).__name__ + (opening and f": {opening[:300]}")


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
