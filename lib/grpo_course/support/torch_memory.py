"""How torch uses memory on a CPU. It reads these variables once, when it first needs them."""

import os
from pathlib import Path

HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
KERNELS = 256  # that oneDNN keeps: more than a pass of the model uses


def set_defaults() -> None:
    # Large pages under large tensors save a step many page faults. This kind of Linux waits to be asked.
    if os.access(HUGE_PAGES, os.R_OK) and "[madvise]" in HUGE_PAGES.read_text():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Each new shape of a bf16 product compiles a kernel of half a MB, and few shapes outlive their pass.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, str(KERNELS))
