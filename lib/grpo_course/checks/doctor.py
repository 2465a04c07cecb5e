"""Can this machine run the course, and with which profile?"""

import importlib
import platform
import shutil
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from grpo_course.settings.profiles import TINY, Profile, get_profile
from grpo_course.support.errors import CourseError
from grpo_course.support.machine import hardware, peak_gpu_memory_gb, peak_memory_gb

if TYPE_CHECKING:
    from grpo_course.core.agent import Agent

MEMORY_GB = 6
DISK_GB = 2
WARM_STEPS = 25  # enough for some valid replies, without which a GRPO step has no gradient
LOADED_EARLY = ("pyarrow", "pandas", "numpy", "huggingface_hub", "tokenizers", "transformers")


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str

    def __str__(self) -> str:
        return f"{'ok  ' if self.ok else 'FAIL'} {self.name:<13}{self.detail}"


def check_setup(profile: Profile | None = None) -> list[Check]:
    """Import what training needs and look at the machine. Nothing is downloaded."""
    checks = [Check("python", True, platform.python_version())]
    checks += [_package(name) for name in ("torch", "transformers", "peft", "datasets", "trl", "llguidance")]
    if not all(check.ok for check in checks):
        return checks
    profile = profile or get_profile()
    memory = psutil.virtual_memory().total / 1e9
    disk = shutil.disk_usage(".").free / 1e9
    return [
        *checks,
        Check("hardware", True, hardware()),
        Check("memory", memory >= MEMORY_GB, f"{memory:.0f} GB (training needs {MEMORY_GB})"),
        Check("disk", disk >= DISK_GB, f"{disk:.0f} GB free (the model and a run need {DISK_GB})"),
        Check("profile", True, f"{profile.name}. {profile.note}".strip(". ")),
        Check("model", True, f"{profile.model}, {_whereabouts(profile.model)}"),
    ]


def check_training(profile: Profile) -> list[Check]:
    """A few steps of the profile's own recipe, with the real model. Nothing is saved.

    Once the model has loaded, a failure ends the list and is not raised, so that there is a report to send.
    """
    from grpo_course.checks.pace import TRIAL_STEPS
    from grpo_course.checks.preflight import memory_advice
    from grpo_course.engine.gpu_faults import summary
    from grpo_course.models.agents import load_agent

    run_profile = profile
    profile = profile.but(steps=TRIAL_STEPS, validate_every=0, curriculum="none")
    if profile.warm_steps > WARM_STEPS:
        profile = profile.but(recipe=profile.recipe, warm_steps=WARM_STEPS)
    agent = load_agent(profile)
    checks = [
        *_system(),
        Check("recipe", True, f"{profile.recipe}, with {profile.decoding} decoding"),
        Check("back end", True, f"{agent.backend}. Computation: {agent.engine.computation}"),
        Check("precision", True, agent.backend.precision),
    ]
    try:
        with memory_advice():
            for check in _trial(agent, run_profile):
                checks.append(check)
    except Exception as failure:  # a GPU's libraries can raise anything
        if not isinstance(failure, CourseError):
            traceback.print_exc()
        checks.append(
            Check("training", False, str(failure) if isinstance(failure, CourseError) else summary(failure))
        )
    return checks


def _trial(agent: "Agent", run_profile: Profile) -> Iterator[Check]:
    from grpo_course.checks.gradient import compare_gradient
    from grpo_course.checks.pace import TRIAL_STEPS, measure_pace
    from grpo_course.checks.preflight import check_logits, preflight
    from grpo_course.core.demonstrations import demonstrate, to_examples
    from grpo_course.core.episodes import Episode
    from grpo_course.core.imitation import warm_start
    from grpo_course.engine.weights import copy_weights, set_weights
    from grpo_course.envs import make_env

    profile = agent.profile
    env = make_env("building")
    played = demonstrate(env, profile.teacher, profile.noise, episodes=20) if profile.warm_steps else []
    preflight(agent, env, played)
    largest = check_logits(agent, agent.encode(Episode.start(env, 0).messages()))
    yield Check("logits", True, f"all finite, and the largest is {largest:.3g} in size")
    if played:
        warm_start(agent, to_examples(env, played, profile.noise))
    before = copy_weights(agent.model)
    pace = measure_pace(agent, env)
    yield Check("step", True, f"{pace.step:.2f} s, after a first of {pace.first_step:.1f} s")
    minutes = run_profile.minutes or (pace.first_step + max(0, run_profile.steps - 1) * pace.step) / 60
    steps = int(60 * minutes / pace.step) if run_profile.minutes else run_profile.steps
    yield Check(
        "run", True, f"{steps} steps of the building take about {minutes:.1f} minutes, before the test"
    )
    gpu = "" if (peak := peak_gpu_memory_gb()) is None else f", and {peak:.1f} GB on the GPU"
    yield Check("peak memory", True, f"{peak_memory_gb():.1f} GB{gpu}")
    change = sum(
        (weight - before[name]).abs().sum().item() for name, weight in copy_weights(agent.model).items()
    )
    yield Check("learning", change > 0, f"{TRIAL_STEPS} GRPO steps moved the weights by {change:.3g} in all")
    set_weights(agent.model, before)  # training narrows the replies, and the check needs them to differ
    found = compare_gradient(agent, env)
    yield Check(
        "gradient",
        found.error <= found.tolerance,
        f"differs from the formula's by {found.error:.1e} of its size, on {found.replies} replies "
        f"(rounding may explain {found.tolerance:g})",
    )


def _system() -> list[Check]:
    """What a bug report needs besides `check_setup`."""
    import torch

    names = ("grpo-course", "accelerate", "bitsandbytes", "unsloth", "unsloth_zoo", "triton")
    versions = ", ".join(f"{name} {number}" for name in names if (number := _installed(name)))
    checks = [Check("system", True, platform.platform()), Check("packages", True, versions)]
    if torch.cuda.is_available():
        card = torch.cuda.get_device_properties(torch.cuda.current_device())
        about = f"{card.name}, capability {card.major}.{card.minor}, {card.total_memory / 1e9:.1f} GB"
        checks.append(Check("gpu", True, f"{about}, CUDA {torch.version.cuda}"))
    return checks


def _package(name: str) -> Check:
    try:
        return Check(name, True, importlib.import_module(name).__version__)
    except Exception as failure:  # a broken install can raise anything
        return Check(name, False, f"{str(failure).rstrip('.')}. {_cure()}")


def _cure() -> str:
    for name in LOADED_EARLY:
        loaded, installed = getattr(sys.modules.get(name), "__version__", None), _installed(name)
        if loaded and installed and loaded != installed:
            return f"{name} {loaded} was in use when {installed} was installed. Restart the kernel."
    if "google.colab" in sys.modules:
        return "Choose Runtime > Restart session, and run the cells again from the first."
    return "Delete .venv and run `python start.py` again."


def _installed(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None


def _whereabouts(model: str) -> str:
    from huggingface_hub import try_to_load_from_cache

    if model == TINY:
        return "built on the spot"
    here = Path(model).is_dir() or isinstance(try_to_load_from_cache(model, "model.safetensors"), str)
    return "on this machine" if here else "to be downloaded on first use"
