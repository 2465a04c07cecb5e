"""Attributes whose value depends on the task."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, cast


def task_default[T](method: Callable[[Any], T]) -> T:
    """Worked out on first use, since a value that `__init__` set would hide a subclass's own.

    It can be assigned to like any attribute, which a type checker does not believe of a `cached_property`.
    """
    return cast(T, cached_property(method))
