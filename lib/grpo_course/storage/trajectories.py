"""Trajectories as JSON Lines, one episode to a line, and as tables with one turn to a row."""

import csv
import io
import json
import math
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from grpo_course.core.episodes import Trajectory, chat
from grpo_course.support.errors import CourseError
from grpo_course.support.files import (
    atomic,
    check_keys,
    check_stamp,
    read_records,
    stamp,
    validate,
    write_text,
)
from grpo_course.support.json_text import check_characters, parse_values, plain

_TRAJECTORY = TypeAdapter(Trajectory)


def save_trajectories(trajectories: Iterable[Trajectory], path: str | Path) -> None:
    with atomic(path) as file:
        file.writelines(f"{to_line(trajectory)}\n".encode() for trajectory in trajectories)


def to_line(trajectory: Trajectory) -> str:
    """One that could not be read back is refused here, before it is in a file that a run depends on."""
    where = f"{trajectory.env}, seed {trajectory.seed}"
    try:
        line = json.dumps(stamp("trajectory") | asdict(trajectory), default=plain)
    except (TypeError, ValueError) as failure:
        raise CourseError(f"{where}: an action, a part or a metric can't be saved: {failure}.") from None
    [(_, _, record)] = parse_values(line, where)
    check_characters(record, where)
    to_trajectory(record, where)
    return line


def load_trajectories(path: str | Path) -> list[Trajectory]:
    """Read JSON Lines or a JSON list. A bad record is an error that names its place and field."""
    return [to_trajectory(record, where) for where, record in read_records(path, "trajectories")]


def to_trajectory(record: dict[str, Any], where: str) -> Trajectory:
    check_keys(record, [*stamp("trajectory"), "metrics"], where)
    check_stamp(record, "trajectory", where)
    trajectory = validate(_TRAJECTORY, record, where)
    figures = {"the score": trajectory.score}
    figures |= {f"the metric {name!r}": value for name, value in trajectory.metrics.items()}
    figures |= {f"the reward of turn {n}": turn.reward for n, turn in enumerate(trajectory.turns, 1)}
    for name, value in figures.items():
        if not math.isfinite(value):
            raise CourseError(f"{where}: {name} is {value}, and must be finite.")
    return trajectory


def save_csv(trajectories: Iterable[Trajectory], path: str | Path) -> None:
    """A row per turn, for a spreadsheet. Text that it would run as a formula gets an apostrophe in front."""

    def inert(text: str) -> str:
        return (
            f"'{text}" if text.lstrip().startswith(tuple("=+-@")) or text.startswith(("\t", "\r")) else text
        )

    table = io.StringIO()
    writer = csv.writer(table, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["policy", "seed", "turn", "prompt", "reply", "reward", "error", "score"])
    for t in trajectories:
        for number, turn in enumerate(t.turns, 1):
            said = inert(turn.prompt), inert(turn.reply)
            outcome = float(turn.reward), inert(turn.error or ""), float(t.score)
            writer.writerow([inert(t.policy), t.seed, number, *said, *outcome])
    write_text(path, "\ufeff" + table.getvalue())  # the mark tells Excel that it is UTF-8


def to_dataset(trajectories: Iterable[Trajectory]) -> Any:
    """A `datasets.Dataset` whose `prompt` and `completion` columns are in TRL's conversational form."""
    from datasets import Dataset

    return Dataset.from_list(
        [
            {
                "prompt": chat(trajectory.system, turn.prompt),
                "completion": [{"role": "assistant", "content": turn.reply}],
                "reward": float(turn.reward),
                "valid": turn.valid,
                "seed": trajectory.seed,
                "turn": number,
                "score": float(trajectory.score),
            }
            for trajectory in trajectories
            for number, turn in enumerate(trajectory.turns)
        ]
    )
