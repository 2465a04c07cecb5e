"""Read a stored report."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, FiniteFloat, TypeAdapter

from grpo_course.core.evaluation import Report
from grpo_course.support.files import read_json, validate


class _Policy(BaseModel):
    score: FiniteFloat
    low: FiniteFloat
    high: FiniteFloat
    valid_rate: FiniteFloat
    episodes: int
    scores: list[FiniteFloat]


class _Report(BaseModel):
    env: str
    task: str
    policies: dict[str, _Policy]
    subject: str
    comparisons: dict[str, dict[str, Any]]


def load_report(path: str | Path) -> Report:
    """Read a `report.json`, or the one in a run folder."""
    path = Path(path) / "report.json" if Path(path).is_dir() else path
    report = read_json(path, "report")
    validate(TypeAdapter(_Report), report, path)
    return report
