"""The contract that every environment meets."""

import copy
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from grpo_course.core.capabilities import Capabilities
from grpo_course.core.replies import Parsed, parse_reply
from grpo_course.core.schemas import reply_schema
from grpo_course.support.errors import CourseError

SHORT_REPLY = 200  # characters


class ForkError(CourseError):
    """An environment holds something that a deep copy fails on, such as a connection or a lock."""


class Action(BaseModel):
    """Base class for action schemas. A field's `examples` are the values that exploration tries.

    An optional field with `exclude=True` is a note: it is checked, but is no part of the action.
    """

    model_config = ConfigDict(allow_inf_nan=False)


@dataclass(frozen=True)
class Step:
    """What one reply led to. `prompt` is the next one; `error` says why a reply was invalid."""

    prompt: str
    reward: float
    done: bool
    parts: Mapping[str, float] = field(default_factory=dict)
    action: dict[str, Any] | None = None
    problems: tuple[str, ...] = ()
    error: str | None = None

    @property
    def valid(self) -> bool:
        return self.error is None

    @classmethod
    def of(cls, parsed: Parsed, prompt: str, reward: float, done: bool, **parts: float) -> Self:
        """The step for a parsed reply. An invalid one earns nothing, whatever `reward` says."""
        if parsed.action is None:
            reward = min(0.0, reward or 0.0)
            parts = dict.fromkeys(parts, 0.0)
        return cls(prompt, reward, done, parts, parsed.action, parsed.problems, parsed.error)


class Env(Capabilities, ABC):
    """A task for a language model: text in, text out.

    Write `action_schema`, `reset` and `step`, and GRPO can train on it:

        class Guess(Action):
            side: Literal["heads", "tails"]

        class Coin(Env):
            action_schema = Guess

            def reset(self, seed):
                self.side = random.Random(seed).choice(["heads", "tails"])
                return f"The coin shows {self.side}. Which side is up?"

            def step(self, reply):
                parsed = self.parse(reply)
                return Step.of(parsed, "", float(parsed.action == {"side": self.side}), done=True)

    There is one rule: the same seed and replies give the same episode. That lets GRPO try many replies from
    one state, and a test play two policies on the very same episodes. `check_env` tests it.
    capabilities.py has what else an environment may offer.
    """

    # Required

    action_schema: type[BaseModel]

    @abstractmethod
    def reset(self, seed: int) -> str:
        """Start the episode that `seed` stands for, and return its first prompt."""

    @abstractmethod
    def step(self, reply: str) -> Step:
        """Play one reply. An invalid reply wastes the turn; it never raises."""

    # Often worth overriding

    name: str = "custom"
    system_prompt: str = ""
    reward_range: tuple[float, float] = (0.0, 1.0)  # of one step's reward
    reply_tokens: int = 44  # room for the longest sensible reply

    def score(self) -> float | None:
        """Task success from 0 to 1, with no shaping in it. With None, the mean step reward stands in."""
        return None

    def reply_schema(self) -> dict[str, Any] | None:
        """The JSON Schema that constrained decoding holds the next reply to. None leaves it free text.

        Where the legal choices depend on the state, return `narrow(super().reply_schema(), field=values)`.
        """
        return reply_schema(self.action_schema)

    def fork(self) -> Self:
        """An independent copy of the present state. Override it if a deep copy is slow."""
        try:
            return copy.deepcopy(self)
        except Exception as error:  # each uncopyable type raises its own
            raise ForkError(
                f"{type(self).__name__} can't be forked ({error}). Set `live = True`, which plays one "
                "episode at a time, or override `fork`."
            ) from error

    # Ready to use

    def __init__(self, task: str | None = None) -> None:
        self.task = self.tasks[0] if task is None else task
        if self.task not in self.tasks:
            raise CourseError(f"{self.name} has no task {task!r}. Choose from: {', '.join(self.tasks)}.")

    def parse(self, reply: str) -> Parsed:
        """The action in a reply, checked against the schema, or the reason why there is none."""
        if len(reply) > SHORT_REPLY:
            return parse_reply(reply, self.action_schema)
        parsed, is_flat = _parse_short(reply, self.action_schema)
        # The caller may change its action, so it gets a copy.
        action = copy.copy(parsed.action) if is_flat else copy.deepcopy(parsed.action)
        return Parsed(action, parsed.problems, parsed.error)

    def scaled(self, reward: float) -> float:
        """A step reward on the scale from 0 to 1. With no known bounds, it is squashed and keeps its rank."""
        low, high = self.reward_range
        if not (low <= reward <= high and math.isfinite(reward)):
            raise CourseError(f"{self.name} gave a reward of {reward}, outside its range of {low} to {high}.")
        return (
            (reward - low) / (high - low)
            if math.isfinite(high - low)
            else 0.5 + reward / (2 + 2 * abs(reward))
        )


@functools.lru_cache(4096)
def _parse_short(reply: str, schema: type[BaseModel]) -> tuple[Parsed, bool]:
    """Playouts repeat a few replies thousands of times, and parsing would be most of their cost."""
    parsed = parse_reply(reply, schema)
    return parsed, not any(isinstance(value, list | dict) for value in (parsed.action or {}).values())
