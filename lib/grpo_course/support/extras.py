"""Import a package that only some features need, or say how to install it."""

import importlib
from importlib.metadata import requires
from typing import Any

from grpo_course.support.errors import CourseError


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as failure:
        raise CourseError(f"This needs {module} ({failure}). Run: {install_line(extra)}") from failure


def install_line(extra: str) -> str:
    """It names the extra's own packages, so it works from any folder, however the course was installed."""
    listed = [line for line in requires("grpo-course") or [] if f'extra == "{extra}"' in line]
    packages = [f'"{line.partition(";")[0].strip()}"' for line in listed] or [extra]
    return " ".join(["pip install", *packages])
