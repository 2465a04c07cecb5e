"""What a learner watches during training: a progress bar, a table, a live curve, and warnings."""

import sys
import time
from base64 import b64encode
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from tqdm import tqdm

from grpo_course.storage.logs import write_log
from grpo_course.support.files import atomic
from grpo_course.training.health import diagnose
from grpo_course.views.plots import plot_training

COLUMNS = {  # figure: (heading, format)
    "step": ("step", ".0f"),
    "reward": ("reward", ".3f"),
    "score": ("score", ".3f"),
    "valid": ("valid", ".0%"),
    "truncated": ("cut off", ".0%"),
    "extra_text": ("extra", ".0%"),
    "no_spread": ("no spread", ".0%"),
    "distinct_actions": ("actions", ".0f"),
    "dependence": ("depends", ".2f"),
    "kl": ("KL", ".3f"),
    "validation_score": ("validation", ".3f"),
}
EVERY = 5  # steps between table rows
DRAWING_SHARE = 0.02  # of the time, at most: a figure can take as long as a step
UNWATCHED_SECONDS = 20  # before a plot or a progress bar is drawn, where it only goes to a file


def _stream() -> Any:
    """A notebook paints standard error red, and a terminal keeps standard output for results."""
    return sys.stdout if _in_notebook() else sys.stderr


def _in_notebook() -> bool:
    return "ipykernel" in sys.modules


def say(message: str) -> None:
    tqdm.write(message, file=_stream())


def progress(label: str, total: float, done: float = 0) -> tqdm:
    layout = "{desc}: {percentage:3.0f}%|{bar:20}| {elapsed} gone, {remaining} left{postfix}"
    stream = _stream()
    pause = (
        0.1 if _in_notebook() or stream.isatty() else UNWATCHED_SECONDS
    )  # a log file keeps every redrawing
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        file=stream,
        bar_format=layout,
        smoothing=0.05,
        mininterval=pause,
    )


class Monitor:
    """Pass one to `train` as `on_step`. With a folder, it keeps `log.csv` and `training.png` there.

    For a run that goes by the clock, give its `seconds`.
    """

    def __init__(
        self,
        steps: int,
        folder: str | Path | None = None,
        earlier: Sequence[Mapping[str, float]] = (),
        seconds: float = 0,
        label: str = "GRPO",
    ) -> None:
        self.steps = steps
        self.folder = None if folder is None else Path(folder)
        self.log = list(earlier)
        self.warnings = list(
            dict.fromkeys(w for n in range(len(earlier)) for w in diagnose(earlier[: n + 1]))
        )
        self._shown: Any = None
        if _in_notebook():  # the plot's place is kept above the table, which it would otherwise split
            from IPython.display import display

            self._shown = display({"text/plain": ""}, raw=True, display_id=True)
        self._unit = "seconds" if seconds else "step"
        self._next_drawing = 0.0 if self._shown else time.perf_counter() + UNWATCHED_SECONDS
        self._drawn = len(self.log)
        say(" ".join(f"{heading:>{_width(heading)}}" for heading, _ in COLUMNS.values()))
        self._bar = progress(label, seconds or steps, earlier[-1][self._unit] if earlier else 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        if self._drawn < len(self.log):
            self._draw()

    def __call__(self, row: Mapping[str, float]) -> None:
        self.log.append(row)
        self._bar.update(min(self._bar.total, row[self._unit]) - self._bar.n)
        if self.folder:
            write_log(self.folder / "log.csv", self.log)
        for warning in diagnose(self.log):
            if warning not in self.warnings:
                self.warnings.append(warning)
                say(f"Warning at step {row['step']:.0f}. {warning}")
        if "stage" in row and (len(self.log) == 1 or self.log[-2]["stage"] != row["stage"]):
            say(f"Curriculum stage {row['stage'] + 1:.0f} begins at step {row['step']:.0f}.")
        if row["step"] % EVERY == 0 or row["step"] in (1, self.steps) or "validation_score" in row:
            cells = (f"{row[key]:{form}}" if key in row else "" for key, (_, form) in COLUMNS.items())
            say(
                " ".join(f"{cell:>{_width(h)}}" for cell, (h, _) in zip(cells, COLUMNS.values(), strict=True))
            )
            if time.perf_counter() > self._next_drawing or row["step"] == self.steps:
                self._draw()

    def _draw(self) -> None:
        if not (self.folder or self._shown):
            return
        started = time.perf_counter()
        self._drawn = len(self.log)
        figure = plot_training(self.log)
        png = figure._repr_png_()
        if self.folder:
            with atomic(self.folder / "training.png") as file:
                file.write(png)
        if self._shown:
            self._shown.update({"image/png": b64encode(png).decode(), "text/plain": repr(figure)}, raw=True)
        self._next_drawing = started + (time.perf_counter() - started) / DRAWING_SHARE


def _width(heading: str) -> int:
    return max(7, len(heading) + 1)
