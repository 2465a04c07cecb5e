"""The simulated card. Torch reports a Tesla T4, and whatever is sent to it stays on the CPU."""

import functools
import sys
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
CARD = SimpleNamespace(
    name="Tesla T4 (simulated)",
    major=7,
    minor=5,
    total_memory=15360 * 2**20,
    multi_processor_count=40,
    is_integrated=False,
)
state = SimpleNamespace(plugged_in=True)


def here(device):
    return CPU if type(device) is int or str(device).startswith("cuda") else device


class StayOnCPU(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        if name in ("cuda", "pin_memory"):
            return args[0]
        if name == "to" and len(args) > 1 and not isinstance(args[1], torch.Tensor):
            args = (args[0], here(args[1]), *args[2:])
        elif name == "_parse_to" and args and not isinstance(args[0], torch.Tensor):
            args = (here(args[0]), *args[1:])
        if not kwargs:
            return function(*args)
        if "device" in kwargs:
            kwargs = kwargs | {"device": here(kwargs["device"])}
        return function(*args, **{key: value for key, value in kwargs.items() if key != "pin_memory"})


class Idle:
    """A stream, an event or a choice of device. CPU work is done as soon as it is asked for."""

    idx = cuda_stream = 0

    def __init__(self, *_, **__):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        return False

    record = wait = wait_stream = wait_event = synchronize = __init__


def answer(value):
    return lambda *_, **__: value


def install():
    queries = {
        "is_available": lambda: state.plugged_in,
        "is_initialized": answer(True),
        "is_bf16_supported": lambda including_emulation=True: including_emulation,  # as a real T4 says
        "is_current_stream_capturing": answer(False),
        "_is_in_bad_fork": answer(False),
        "device_count": answer(1),
        "current_device": answer(0),
        "get_device_properties": answer(CARD),
        "get_device_name": answer(CARD.name),
        "get_device_capability": answer((CARD.major, CARD.minor)),
        "mem_get_info": answer((CARD.total_memory - 2**29, CARD.total_memory)),
        "memory_stats": answer({}),
        "get_rng_state": answer(torch.empty(0, dtype=torch.uint8)),
        "get_rng_state_all": answer([]),
    }
    for kind in ("allocated", "reserved"):
        queries[f"memory_{kind}"] = queries[f"max_memory_{kind}"] = answer(0)
    for name in ("Stream", "Event", "stream", "device", "current_stream", "default_stream"):
        queries[name] = Idle
    for name in ("manual_seed", "set_rng_state"):
        queries[name] = queries[f"{name}_all"] = answer(None)
    queries["get_per_process_memory_fraction"] = answer(1.0)
    for name in ("init", "set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"):
        queries[name] = answer(None)
    vars(torch.cuda).update(queries)
    vars(torch.cuda.memory).update({k: v for k, v in queries.items() if hasattr(torch.cuda.memory, k)})
    torch._C._cuda_getCurrentRawStream = answer(0)
    torch.accelerator.is_available = answer(False)
    share_autocast()
    StayOnCPU().__enter__()
    # A backward pass starts outside any mode, and Unsloth's own ones name the GPU.
    torch.autograd._engine_run_backward = within(StayOnCPU, torch.autograd._engine_run_backward)


def within(context, function):
    @functools.wraps(function)
    def wrapped(*args, **kwargs):
        with context():
            return function(*args, **kwargs)

    return wrapped


def share_autocast():
    """The GPU's autocast is the CPU's, which then defaults to fp16 as the GPU's does."""

    class_init = torch.autocast.__init__

    def init(self, device_type, *args, **kwargs):
        class_init(self, str(here(device_type)), *args, **kwargs)

    torch.autocast.__init__ = init
    torch.set_autocast_dtype("cpu", torch.float16)
    enabled, dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    torch.is_autocast_enabled = lambda device_type="cuda": enabled(str(here(device_type)))
    torch.get_autocast_dtype = lambda device_type: dtype(str(here(device_type)))


def unplug():
    """bitsandbytes picks its kernels as it is imported, and must pick the CPU's."""
    state.plugged_in = False


def plug_in():
    state.plugged_in = True
    # No GPU repacks 4-bit weights for inference, as some CPUs do.
    sys.modules["bitsandbytes.nn.modules"].has_avx512bf16 = answer(False)


def reserve_nothing():
    sys.modules["transformers.modeling_utils"].caching_allocator_warmup = answer(None)
