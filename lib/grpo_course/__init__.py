"""The course's library. `__init__.pyi` lists its public surface; everything else may change.

Each name is imported on first use, so `import grpo_course` loads no torch, transformers, trl or peft.
"""

import lazy_loader

from grpo_course.support import old_paths, torch_memory

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
old_paths.install()
torch_memory.set_defaults()
