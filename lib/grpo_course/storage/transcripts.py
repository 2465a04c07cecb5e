"""A user's own conversations, for a warm start with no teacher."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, Json, TypeAdapter, model_validator

from grpo_course.core.capabilities import Conversational
from grpo_course.core.demonstrations import Example
from grpo_course.core.env import Env
from grpo_course.core.episodes import MAX_TURNS, Episode, Messages, Trajectory, Turn, chat
from grpo_course.storage.trajectories import to_trajectory
from grpo_course.support.errors import CourseError
from grpo_course.support.files import check_keys, read_records, validate


class _Function(BaseModel):
    name: str
    arguments: dict[str, Any] | Json[dict[str, Any]]  # OpenAI's logs hold them as text


class _Call(BaseModel):
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    tool_calls: list[_Call] | None = Field(None, max_length=1)

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.content is None and not self.tool_calls:
            raise ValueError("it needs content, or tool_calls")
        return self

    @property
    def text(self) -> str:
        calls = (json.dumps(call.function.model_dump(), ensure_ascii=False) for call in self.tool_calls or [])
        return (self.content or "") + "".join(f"<tool_call>{call}</tool_call>" for call in calls)


class _Chat(BaseModel):
    messages: list[_Message]


class _Pair(BaseModel):
    prompt: str
    reply: str


class _Written(Episode):
    """A turn that was never played, so the environment's own chat is about something else."""

    def messages(self) -> Messages:
        if isinstance(self.env, Conversational):
            return self.env.retell(chat("", self.prompt, self.turns))
        return super().messages()


def load_transcripts(path: str | Path) -> list[Trajectory]:
    """Each row is a saved trajectory, a chat's `messages`, or a `prompt` with its `reply`."""
    return [
        to_trajectory(record, where) if "turns" in record else _unscored(_pairs(record, where))
        for where, record in read_records(path, "transcripts")
    ]


def as_written(env: Env, transcripts: Iterable[Trajectory]) -> list[Example]:
    """One example per valid turn, under the environment's system prompt. Nothing is replayed."""
    return [
        Example(_Written(env, t.seed, turn.prompt, turns=list(t.turns[:number])), turn.reply, turn.reply, 0.0)
        for t in transcripts
        for number, turn in enumerate(t.turns)
        if turn.valid
    ]


def _pairs(record: dict[str, Any], where: str) -> list[tuple[str, str]]:
    if "messages" not in record:
        if not {"prompt", "reply"} <= record.keys():
            check_keys(record, ("messages", "turns"), where)
        pair = validate(TypeAdapter(_Pair), record, where)
        return [(pair.prompt, pair.reply)]
    said = [m for m in validate(TypeAdapter(_Chat), record, where).messages if m.role != "system"]
    if not said or [m.role == "assistant" for m in said] != [False, True] * (len(said) // 2):
        raise CourseError(f"{where}: messages: user and assistant should take turns, and the assistant end.")
    if len(said) > 2 * MAX_TURNS:
        raise CourseError(f"{where}: messages: the chat is over the limit of {MAX_TURNS:,} turns.")
    return [(asked.text, answer.text) for asked, answer in zip(said[::2], said[1::2], strict=True)]


def _unscored(pairs: list[tuple[str, str]]) -> Trajectory:
    turns = tuple(Turn(prompt, reply, 0.0, {}, None, (), None) for prompt, reply in pairs)
    return Trajectory("", "", 0, "transcript", "", 0.0, turns)
