"""A training log on disk: a CSV with a row of figures for each step."""

import csv
import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from grpo_course.support.errors import CourseError
from grpo_course.support.files import read_text, write_text


def write_log(path: str | Path, rows: Sequence[Mapping[str, float]]) -> None:
    """A CSV with a row per step. A figure that a step doesn't have is left blank."""
    text = io.StringIO()
    writer = csv.DictWriter(
        text, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows(
        {key: f"{value:.6g}" for key, value in row.items() if not math.isnan(value)} for row in rows
    )
    write_text(path, text.getvalue())


def load_log(path: str | Path) -> list[dict[str, float]]:
    """Read a `log.csv`, or the one in a run folder. A blank is NaN."""
    path = Path(path) / "log.csv" if Path(path).is_dir() else path
    reader = csv.reader(io.StringIO(read_text(path)))
    rows = []
    lines = ([cell.strip() for cell in cells] for cells in reader if "".join(cells).strip())
    names = next(lines, [])
    if "step" not in names:
        raise CourseError(f"{path} is not a training log: its first line should be `step,...`, with commas.")
    for cells in lines:
        try:
            rows.append({name: float(cell or "nan") for name, cell in zip(names, cells, strict=True) if name})
        except ValueError as failure:
            cause = failure if len(cells) == len(names) else f"{len(cells)} cells under {len(names)} columns"
            raise CourseError(f"{path}, line {reader.line_num}: {cause}.") from None
    return rows
