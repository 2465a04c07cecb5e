"""Call a reward function that was written for TRL: `f(prompts, completions, **columns)`, giving a list."""

import asyncio
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from numbers import Real
from typing import Any

import numpy as np

from grpo_course.support.errors import CourseError
from grpo_course.support.user_code import blame

# TRL offers these for logging. Every reward is in the course's own log already, so they do nothing.
LOGGERS = dict.fromkeys(("log_metric", "log_extra"), lambda *_, **__: None)


def is_trl_form(function: Any) -> bool:
    try:
        return bool({"completions", "completion_ids"} & inspect.signature(function).parameters.keys())
    except (TypeError, ValueError):  # not a function, or one with no signature
        return False


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


class TrlReward:
    """TRL gives a function text if the dataset's prompts are text, and lists of messages if those are.

    Most scripts turn their text into messages before training. So a function that fails on its first
    call is tried on the other form, and `as_messages` then says which it takes.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = name_of(function)
        self.parameters = inspect.signature(function).parameters
        self.as_messages: bool | None = None
        if (state := self.parameters.get("trainer_state")) and state.default is state.empty:
            raise CourseError(
                f"{self.name} takes trainer_state. A reward must mean the same at every step and test."
            )

    def __call__(
        self,
        prompts: Sequence[list[dict[str, Any]]],
        completions: Sequence[list[dict[str, Any]]],
        tokens: Sequence[Sequence[int]],
        rows: Sequence[Mapping[str, Any]],
    ) -> list[float | None]:
        """A finite number for each completion, or None where the function abstains."""
        columns = {name: [row.get(name) for row in rows] for name in rows[0] if name != "prompt"}
        # A script's reply was never tokens. A word stands in for each, so that its length means something.
        ids = [
            list(own) or [0] * len(said[-1]["content"].split())
            for own, said in zip(tokens, completions, strict=True)
        ]
        shared = LOGGERS | columns | {"completion_ids": ids}
        forms = {
            True: shared | {"prompts": list(prompts), "completions": list(completions)},
            False: shared
            | {
                "prompts": [messages[-1]["content"] for messages in prompts],
                "completions": [messages[-1]["content"] for messages in completions],
            },
        }
        try:
            if self.as_messages is None:
                self.as_messages = self._takes_messages(forms, not isinstance(rows[0].get("prompt"), str))
            values = self._call(forms[self.as_messages])
        except Exception as failure:  # a user's code can raise anything
            where = (
                f"on the reply {completions[0][-1]['content'][:60]!r} to {prompts[0][-1]['content'][:60]!r}"
            )
            takes = f"only prompts, completions, completion_ids or a column ({', '.join(columns) or 'none'})"
            raise blame(failure, f"The reward function {self.name}", where, self.function, takes) from failure
        return self._checked(values, len(completions))

    def _takes_messages(self, forms: Mapping[bool, dict[str, Any]], usual: bool) -> bool:
        for form in (usual, not usual):
            try:
                self._call(forms[form])
            except (TypeError, AttributeError, IndexError):
                continue
            return form
        return usual  # it fails on both, and the error to show is this one's

    def _call(self, arguments: dict[str, Any]) -> Any:
        if not any(own.kind is own.VAR_KEYWORD for own in self.parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in self.parameters}
        values = self.function(**arguments)
        if inspect.iscoroutine(values):  # in a thread of its own, as a notebook already runs a loop
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(asyncio.run, values).result()
        return values

    def _checked(self, values: Any, count: int) -> list[float | None]:
        listed = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(listed, list | tuple) or len(listed) != count:
            raise CourseError(
                f"The reward function {self.name} must return a list with a number for each of the "
                f"{count} completions, not {values!r:.60}."
            )
        for value in listed:
            if not (value is None or (isinstance(value, Real | np.bool_) and math.isfinite(value))):
                raise CourseError(f"The reward function {self.name} returned {value!r}, not a finite number.")
        return [None if value is None else float(value) for value in listed]
