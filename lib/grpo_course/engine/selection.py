"""Choose the fastest engine that computes a model exactly."""

import sys
import warnings
from typing import Any

import torch

from grpo_course.engine.engines import StockEngine, TreeEngine
from grpo_course.engine.fast.forward import find_attention_incompatibility, unsupported
from grpo_course.engine.gpu.engine import GraphEngine
from grpo_course.engine.gpu_faults import summary


def is_gpu_model(model: Any) -> bool:
    """fp16 weights on a CPU count too, which is how the GPU path is tested without a GPU."""
    return model.device.type == "cuda" or model.dtype == torch.float16


def make_engine(model: Any, shared_prefixes: bool = True, precision: str = "fp32") -> StockEngine:
    """A model that neither fast engine supports takes the stock path, with a warning that says why."""
    if not shared_prefixes:
        return StockEngine(model)
    if not is_gpu_model(model):
        if not (reason := unsupported(model)):
            return TreeEngine(model, precision)
    elif "unsloth" in sys.modules:
        reason = "Unsloth has replaced its layers"
    elif len({weight.device for weight in model.parameters()}) > 1:
        reason = "its weights are on several devices"
    elif not (reason := find_attention_incompatibility(model.config.get_text_config())):
        try:
            engine = GraphEngine(model, precision)
            if not (reason := engine.find_incompatibility()):
                return engine
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # an unknown architecture can fail in any way
            reason = f"its layers do not run on a packed batch ({summary(error)})"
    warnings.warn(f"This model takes the slower stock path, because {reason}.", stacklevel=2)
    return StockEngine(model)
