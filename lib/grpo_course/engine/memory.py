"""How much memory a device has left."""

import psutil
import torch


def get_free_bytes(device_type: str) -> int:
    """On CUDA this includes the allocator's unused blocks, and respects the process's memory fraction."""
    if device_type != "cuda":
        return psutil.virtual_memory().available + psutil.swap_memory().free
    free, total = torch.cuda.mem_get_info()
    limit = min(free + torch.cuda.memory_reserved(), total * torch.cuda.get_per_process_memory_fraction())
    return int(limit) - torch.cuda.memory_allocated()
