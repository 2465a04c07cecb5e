"""When glibc hands freed memory back to the system. Left alone, it does so both too soon and too late.

Too soon: it gives up the top of its heap after a layer, and the next layer faults the same pages in again.
Too late: tensors are aligned, and the hole that one leaves can be just too small for the next of its size.
With long prompts the heap then grows by hundreds of MB a step, though no more of it is in use.
"""

import ctypes
import os
import platform
import time
from collections.abc import Callable

SECONDS = 20  # of work between trims: the next step has to fault the pages in again
# mallopt's number and our value for: the free top that is kept, and the largest block taken from the heap.
OPTIONS = {"MALLOC_TRIM_THRESHOLD_": (-1, 2**29), "MALLOC_MMAP_THRESHOLD_": (-3, 2**25)}


class Heap:
    def __init__(self, libc: ctypes.CDLL | None) -> None:
        self.release: Callable[[int], object] | None = libc.malloc_trim if libc else None
        self.trimmed = time.thread_time()
        for variable, option in OPTIONS.items():
            if libc and variable not in os.environ:
                libc.mallopt(*option)

    def trim_if_due(self) -> None:
        if self.release and abs(time.thread_time() - self.trimmed) >= SECONDS:
            self.release(0)
            self.trimmed = time.thread_time()


HEAP = Heap(ctypes.CDLL("libc.so.6") if platform.libc_ver()[0] == "glibc" else None)
