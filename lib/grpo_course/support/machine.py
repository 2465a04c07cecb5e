"""What a run records about the computer that it ran on."""

import platform
import sys
from pathlib import Path

import psutil


def hardware() -> str:
    import torch

    name = _linux_field("cpuinfo", "model name") or platform.processor() or platform.machine()
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    vectors = torch.backends.cpu.get_cpu_capability()
    memory = psutil.virtual_memory().total / 2**30
    return f"{name} ({vectors}), {torch.get_num_threads()} threads, {memory:.0f} GiB{gpu}"


def peak_memory_gb() -> float:
    """The most RAM that this process has held."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1e9
    if peak := _linux_field("self/status", "VmHWM"):  # getrusage would count the parent process's peak too
        return int(peak.split()[0]) * 1024 / 1e9
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def peak_gpu_memory_gb() -> float | None:
    import torch

    return torch.cuda.max_memory_reserved() / 1e9 if torch.cuda.is_initialized() else None


def _linux_field(file: str, name: str) -> str | None:
    path = Path("/proc", file)
    lines = path.read_text().splitlines() if path.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), None)
