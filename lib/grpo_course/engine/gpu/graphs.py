"""Run a function by replaying a CUDA graph of its kernels, which takes one launch and no Python."""

import gc
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch

from grpo_course.engine.gpu_faults import summary


@contextmanager
def _protect_capture() -> Iterator[None]:
    """Keep out two things that invalidate a capture: a synchronisation, and freeing another graph."""
    sync_debug_mode, is_gc_enabled = torch.cuda.get_sync_debug_mode(), gc.isenabled()
    gc.disable()
    with warnings.catch_warnings(action="ignore"):  # that the debug mode is a prototype
        torch.cuda.set_sync_debug_mode("error")  # raises before the synchronisation starts
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(sync_debug_mode)
        if is_gc_enabled:
            gc.enable()


class GraphCache:
    """CUDA graphs by key, in one memory pool.

    A function must read and write only tensors that outlive its graph and never move, and must not
    synchronise with the host. Off a CUDA device, or after a capture has failed, functions run eagerly.
    """

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self.capture_count = 0

    def run(self, key: Hashable, function: Callable[[], None]) -> None:
        if key in self.graphs:
            self.graphs[key].replay()
        elif self.stream is None:
            function()
        else:
            stream = self.stream
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                function()  # the call itself, and the warm-up that capture needs: capture executes nothing
                self._capture(key, function)
            torch.cuda.current_stream().wait_stream(stream)

    def _capture(self, key: Hashable, function: Callable[[], None]) -> None:
        graph = torch.cuda.CUDAGraph()
        pool = next((other.pool() for other in self.graphs.values()), None)
        try:
            with torch.cuda.graph(graph, pool, self.stream, "thread_local"), _protect_capture():
                function()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self.stream = None
            warnings.warn(
                f"CUDA graph capture failed ({summary(error)}). Sampling continues without graphs, "
                "which is several times slower.",
                stacklevel=2,
            )
        else:
            self.graphs[key] = graph
            self.capture_count += 1
