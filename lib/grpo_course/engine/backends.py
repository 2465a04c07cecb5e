"""Which library loads the model, and in what precision. Unsloth must be imported before transformers."""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from grpo_course.support.errors import CourseError, get_first_line

if TYPE_CHECKING:
    from grpo_course.settings.profiles import Profile

TINY = "tiny-random"  # the name of a model, or a reward model, that is built on the spot
UNSLOTH_CONTEXT = 2048  # tokens
FOUR_BIT_BACKENDS = ("bitsandbytes", "unsloth")
HALF_MEMORY_FRACTION = 0.5  # of a GPU's memory that 16-bit weights may take; a step needs the rest


@dataclass(frozen=True)
class Backend:
    """The frozen weights have 32 bits in `plain`, 16 in `half`, and 4 in `bitsandbytes` and `unsloth`."""

    name: str
    precision: str  # of the arithmetic; trainable weights are always fp32
    why: str

    @property
    def is_four_bit(self) -> bool:
        return self.name in FOUR_BIT_BACKENDS

    def __str__(self) -> str:
        weights = "4-bit weights, " if self.is_four_bit else ""
        return f"{self.name} ({weights}{self.precision}): {self.why}"


def choose_backend(profile: "Profile", prefer_four_bit: bool = False) -> Backend:
    """Call this before importing transformers, trl or peft, or Unsloth can't be used.

    A back end that is asked for by name is used, or this raises. `auto` says why it chose as it did.
    `prefer_four_bit` is for an adapter that was trained on 4-bit weights.
    """
    import torch

    backend = choose_initial_backend(profile)
    if backend.name != "half" or profile.backend != "auto":
        return backend
    if prefer_four_bit:
        reason = "the adapter was trained on 4-bit weights"
    else:
        weight_bytes = 2 * count_parameters(profile.model)
        total_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
        reason = f"16-bit weights take {weight_bytes / 1e9:.1f} GB of the GPU's {total_bytes / 1e9:.0f}"
        if weight_bytes <= HALF_MEMORY_FRACTION * total_bytes:
            return replace(backend, why=f"{backend.why}, and {reason}")
    if no_bits := _import("bitsandbytes"):
        return replace(backend, why=f"{backend.why}, and {no_bits}")
    return replace(backend, name="bitsandbytes", why=reason)


def choose_initial_backend(profile: "Profile") -> Backend:
    """All of the choice that needs no model. Its precision is final, but `half` may yet become 4 bits."""
    import torch

    if profile.device != "cpu" and not getattr(torch, profile.device).is_available():
        raise CourseError(
            f"The {profile.name} profile asks for {profile.device}, and there is none. Use the cpu profile."
        )
    name = profile.backend
    why = "asked for by name" if "backend" in profile.named else f"the {profile.name} profile's choice"
    patched = profile.device == "cuda" and "unsloth" in sys.modules
    if patched and name == "plain" and "backend" not in profile.named and _suits_unsloth(profile):
        name, why = "unsloth", "it has patched this process, and no back end was named"
    elif name == "auto":
        name, why = _automatic(profile)
    elif name in FOUR_BIT_BACKENDS and (problem := _import(name)):
        raise CourseError(f"The {name} back end can't be used: {problem}.")
    if patched and name != "unsloth":
        raise CourseError(
            f"Unsloth has patched this process, so the {name} back end ({why}) needs a new one. "
            "In a notebook, restart the kernel."
        )
    if name == "half" and profile.device != "cuda":
        raise CourseError(
            f"backend=half needs device=cuda, and device is {profile.device}. Use backend=plain."
        )
    if name == "plain" or profile.device != "cuda":
        return Backend(name, "fp32", why)
    # fp16 has three more mantissa bits than bf16, whose gradient is several times less accurate.
    if profile.precision != "bf16":
        return Backend(name, "fp16", why)
    # A T4 has capability 7.5 and no bf16, although torch.cuda.is_bf16_supported() says that it has.
    if torch.cuda.get_device_capability()[0] < 8:
        raise CourseError("precision=bf16 needs a GPU of compute capability 8 or more.")
    return Backend(name, "bf16", why)


def _suits_unsloth(profile: "Profile") -> bool:
    return not (profile.unsuited_to_unsloth or profile.full_finetuning)


def _automatic(profile: "Profile") -> tuple[str, str]:
    if profile.device != "cuda":
        return "plain", "there is no CUDA GPU in use"
    if profile.full_finetuning:
        return "plain", "full fine-tuning needs whole weights"
    no_unsloth = profile.unsuited_to_unsloth or _import("unsloth")
    if not no_unsloth:
        return "unsloth", "there is a CUDA GPU"
    return "half", no_unsloth


@functools.cache
def count_parameters(model_name: str) -> int:
    """Build the model on the meta device, which needs its configuration and none of its weights."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    if model_name == TINY:
        return 0
    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model_name)).num_parameters()
    except Exception as error:  # the Hub, the network and the file readers each raise their own kinds
        cause = get_first_line(error)
        raise CourseError(f"Can't load the model {model_name!r}: {cause}") from error


def _import(package: str) -> str | None:
    """Import a package, or say why not."""
    if package in sys.modules:
        return None
    if importlib.util.find_spec(package) is None:
        return f'{package} is not installed (pip install ".[{package}]" in the course\'s folder)'
    if package == "unsloth" and "transformers" in sys.modules:
        return "unsloth must be imported before transformers"
    if package == "unsloth":  # its prefix sharing compiles FlexAttention, which nobody has seen on a T4
        os.environ.setdefault("UNSLOTH_GRPO_PREFIX_GROUPER", "0")
    try:
        with contextlib.redirect_stdout(sys.stderr):
            importlib.import_module(package)
    except Exception as failure:  # Unsloth raises NotImplementedError on hardware that it doesn't know
        return f"importing {package} failed ({type(failure).__name__}: {failure})"
    return None
