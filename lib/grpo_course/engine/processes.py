"""Several processes under `accelerate launch`. Only the first touches the run's folder, so none is shared."""

import os
from datetime import timedelta
from typing import Any

PATIENCE = timedelta(hours=12)  # the others wait while the first does the warm start


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def is_first() -> bool:
    return int(os.environ.get("RANK", "0")) == 0


def join(device: str) -> None:
    if count() > 1:
        from accelerate import PartialState

        PartialState(cpu=device == "cpu", timeout=PATIENCE)


def share(value: Any = None) -> Any:
    """Return the first process's `value` in every process. All must call this."""
    import torch.distributed as distributed

    box = [value]
    if distributed.is_available() and distributed.is_initialized():
        distributed.broadcast_object_list(box)
    return box[0]


def leave() -> None:
    """Call in every process when the shared work is over. The first may then carry on alone."""
    import torch.distributed as distributed

    if distributed.is_available() and distributed.is_initialized():
        distributed.destroy_process_group()
