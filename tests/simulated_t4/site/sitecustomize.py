"""With this folder on PYTHONPATH, every Python process sees the simulated T4.

Nothing is imported early, so the order of imports stays the program's own.
"""

import importlib
import os
import sys
from importlib.machinery import PathFinder

os.environ.update(
    TRITON_INTERPRET="1",
    TRITON_LIBCUDA_PATH=os.path.dirname(__file__),  # so that Unsloth goes looking for no driver
    TORCHDYNAMO_DISABLE="1",
    UNSLOTH_COMPILE_DISABLE="1",
    UNSLOTH_DECODE_CUDA_GRAPHS="0",
    UNSLOTH_BNB_TRITON="0",
    UNSLOTH_BNB_GEMM_4BIT="0",
    UNSLOTH_DISABLE_STATISTICS="1",
    HF_DEACTIVATE_ASYNC_LOAD="1",  # the redirection of devices holds in one thread only
    HF_HUB_OFFLINE="1",
)
# A module, and what to call just before and just after it is first imported.
HOOKS = {
    "torch": (None, "t4_card.install"),
    "bitsandbytes": ("t4_card.unplug", "t4_card.plug_in"),
    "transformers.modeling_utils": (None, "t4_card.reserve_nothing"),
    "unsloth": ("t4_kernels.before_unsloth", "t4_kernels.after_unsloth"),
}


def call(path):
    if path:
        module, name = path.split(".")
        getattr(importlib.import_module(module), name)()


class Hooks:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in HOOKS or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        execute = spec.loader.exec_module

        def hooked(module):
            before, after = HOOKS[name]
            call(before)
            execute(module)
            call(after)

        spec.loader.exec_module = hooked
        return spec


sys.meta_path.insert(0, Hooks)
