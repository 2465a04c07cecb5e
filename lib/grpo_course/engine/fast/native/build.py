"""Compile the kernels for this very processor, once, and call them."""

import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

SOURCES = Path(__file__).parent
FLAGS = ("-O3", "-fopenmp", "-fPIC", "-shared")  # torch has loaded gcc's OpenMP, so the two share threads
PLAIN: dict[type, Any] = {int: ctypes.c_long, float: ctypes.c_double, type(None): ctypes.c_void_p}
WIDEST = 16  # numbers in a vector register


class Kernels:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.library = ctypes.CDLL(str(path))
        self.has_bf16 = bool(self.library.has_bf16())

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernels, (self.path,)

    def run(self, name: str, *arguments: Any) -> None:
        """Tensors and structures go by address, ints as `long` and floats as `double`."""
        if getattr(self.library, name)(*map(_for_c, arguments)):
            raise MemoryError(f"There is not enough memory for the kernel {name}.")


def _for_c(argument: Any) -> Any:
    if plain := PLAIN.get(type(argument)):
        return plain(argument)
    return ctypes.c_void_p(address(argument)) if isinstance(argument, Tensor) else ctypes.byref(argument)


def address(tensor: Tensor) -> int:
    if not (tensor.is_cpu and tensor.element_size() == 4 and tensor.is_contiguous()):
        raise TypeError(
            f"A kernel needs contiguous 32-bit numbers on the CPU, not {tensor.dtype} on {tensor.device}."
        )
    return tensor.data_ptr()


def compiled(compiler: str, target: Sequence[str], cache: Path) -> Kernels:
    """The file is named after the sources and the instruction set, so machines can share a cache."""
    run = functools.partial(subprocess.run, capture_output=True, text=True, check=True)
    features = run([compiler, *target, "-dM", "-E", "-x", "c", os.devnull]).stdout
    sources = [path.read_text() for path in sorted(SOURCES.glob("*.[ch]"))]
    path = cache / f"{hashlib.sha256(repr([FLAGS, features, sources]).encode()).hexdigest()[:16]}.so"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            built = Path(scratch, path.name)
            run([compiler, *target, *FLAGS, *sorted(SOURCES.glob("*.c")), "-o", built, "-lm"])
            built.replace(path)
    return Kernels(path)


@functools.cache
def kernels_here() -> Kernels | None:
    """None on another kind of machine, or with no compiler. A compiler that fails gives a warning too."""
    compiler = shutil.which(os.environ.get("CC", "gcc"))
    if not (
        compiler
        and platform.system() == "Linux"
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    ):
        return None
    try:
        return compiled(compiler, ["-march=native"], Path(torch.hub.get_dir()).parent / "grpo_course")
    except (OSError, subprocess.CalledProcessError) as failure:
        cause = (getattr(failure, "stderr", None) or str(failure)).strip()[:500]
        warnings.warn(
            f"torch's slower kernels are used, as {compiler} could not build ours: {cause}", stacklevel=2
        )
        return None


def kernels_for(model: Any, precision: str) -> Kernels | None:
    """The kernels, if they can run this model in this precision."""
    config = model.config
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if any(size % WIDEST for size in (head, config.hidden_size, config.intermediate_size)):
        return None
    if not all(w.is_cpu and w.dtype == torch.float32 and w.is_contiguous() for w in model.parameters()):
        return None
    kernels = kernels_here()
    return kernels if kernels and (precision == "fp32" or kernels.has_bf16) else None
