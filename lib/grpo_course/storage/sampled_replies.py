"""The replies that GRPO sampled, with their rewards and advantages: a file for each step."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, TypeAdapter

from grpo_course.core.replies import Reply
from grpo_course.storage.logs import load_log
from grpo_course.support.errors import CourseError
from grpo_course.support.files import read_json, stamp, validate, write_json

FOLDER = "replies"


class Sampled(NamedTuple):
    prompt: str
    group: tuple[float, ...]  # the rewards that it was compared with
    reply: Reply
    reward: float
    advantage: float


class _Reply(BaseModel):
    text: str
    count: int
    cut_off: bool
    reward: float
    advantage: float


class _Group(BaseModel):
    prompt: str
    replies: list[_Reply]


class _Step(BaseModel):
    groups: list[_Group]


def save_replies(run: Path, step: int, sampled: Iterable[Sampled]) -> None:
    """Best first, and each distinct reply once, with its count."""
    groups: dict[tuple[str, tuple[float, ...]], Counter[tuple[float, float, str, bool]]] = {}
    for prompt, group, reply, reward, advantage in sampled:
        own = groups.setdefault((prompt, group), Counter())
        own[round(advantage, 4), round(reward, 4), reply.text, reply.truncated] += 1
    listed = [
        {
            "prompt": prompt,
            "replies": [
                {"text": text, "count": count, "cut_off": cut_off, "reward": reward, "advantage": advantage}
                for (advantage, reward, text, cut_off), count in sorted(own.items(), reverse=True)
            ],
        }
        for (prompt, _), own in groups.items()
    ]
    write_json(_file(run, step), stamp("replies") | {"step": step, "groups": listed})


def saved_steps(run: str | Path) -> list[int]:
    """By the log, since a run that was resumed may have left files beyond its end."""
    logged = load_log(run) if (Path(run) / "log.csv").exists() else []
    steps = [step for row in logged if _file(run, step := int(row["step"])).exists()]
    if not steps:
        raise CourseError(
            f"{run} holds no sampled replies. A run saves them from its first GRPO step, since version 0.2."
        )
    return steps


def load_replies(run: str | Path, step: int | None = None) -> list[dict[str, Any]]:
    """The groups of a step, or of the latest. Each has a `prompt` and its `replies`."""
    steps = saved_steps(run)
    if step is not None and step not in steps:
        raise CourseError(f"{run} has replies for steps {steps[0]} to {steps[-1]}, and none for {step}.")
    return _read_groups(_file(run, step or steps[-1]))


def load_sampled_prompts(run: Path) -> set[str]:
    """Return the prompts of all the steps whose replies are stored."""
    files = (run / FOLDER).glob("step-*.json")
    return {group["prompt"] for file in files for group in _read_groups(file)}


def _read_groups(file: Path) -> list[dict[str, Any]]:
    record = read_json(file, "replies")
    validate(TypeAdapter(_Step), record, file)
    return record["groups"]


def _file(run: str | Path, step: int) -> Path:
    return Path(run) / FOLDER / f"step-{step:06}.json"
