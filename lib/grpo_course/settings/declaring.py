"""What a setting's declaration holds, and what follows from it: its check, and its value from text."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any

from grpo_course.support.errors import CourseError


@dataclass(frozen=True)
class Setting:
    """A number must be above 0, unless `least` says that it may be 0. `see` is a page of the docs."""

    default: Any
    help: str
    flag: str = ""
    choices: tuple[str, ...] = ()
    least: float | None = None
    most: float = math.inf
    see: str = ""

    def check(self, name: str, value: Any) -> None:
        kind = type(self.default)
        if type(value) is not kind and not (kind is float and type(value) is int):
            raise CourseError(f"{name} must be of type {kind.__name__}, not {value!r}.")
        if self.choices and value not in self.choices:
            raise CourseError(f"{name} must be one of {', '.join(self.choices)}, not {value!r}.")
        if kind not in (int, float):
            return
        if not (math.isfinite(value) and value >= 0):
            raise CourseError(f"{name} must be finite and not negative, not {value}.")
        if value == 0 and self.least is None:
            raise CourseError(f"{name} must be above 0.")
        if value > self.most:
            raise CourseError(f"{name} must be from 0 to {self.most}, not {value}.")

    def read(self, text: str) -> Any:
        """The value that some text stands for. Text that stands for none is left for `check` to refuse."""
        if not isinstance(self.default, str):
            with suppress(ValueError):
                if isinstance(self.default, dict):
                    return json.loads(text)
                if text.isalpha():
                    return json.loads(text.lower())
                return int(text) if text.lstrip("+-").isdigit() else float(text)
        return text


def setting[T](default: T, help: str, **more: Any) -> T:
    """A dataclass field that carries its `Setting`."""
    metadata = {"setting": Setting(default, help, **more)}
    if isinstance(default, dict):
        return field(default_factory=lambda: default.copy(), hash=False, metadata=metadata)  # type: ignore[return-value]
    return field(default=default, metadata=metadata)


def declared(group: Any) -> dict[str, Setting]:
    return {own.name: own.metadata["setting"] for own in fields(group)}
