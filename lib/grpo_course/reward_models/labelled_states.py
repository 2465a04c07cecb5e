"""Labelled states, which a reward model learns from: self-play's, or a user's own."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, TypeAdapter
from pydantic.dataclasses import dataclass

from grpo_course.core.env import Env
from grpo_course.core.splits import SPLITS
from grpo_course.support.errors import CourseError
from grpo_course.support.files import check_keys, check_stamp, read_records, stamp, validate, write_text

HELD_OUT = 5  # one game in this many


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("it is blank")
    return text


Text = Annotated[str, Field(strict=True), AfterValidator(_not_blank)]


@dataclass(frozen=True)
class LabelledState:
    """A position, a reply to it, and what came of that. Only self-play's rows have a `seed`."""

    state_text: Text
    power: Text
    reward: Annotated[float, Field(strict=True, allow_inf_nan=False)]
    reply: Annotated[str, Field(strict=True)] = ""
    game: int | str | None = None
    seed: int | None = None


def self_play(env: Env, games: int, on_game: Callable[[], object] | None = None) -> list[LabelledState]:
    """Games on train seeds, so that the reward model never sees an episode that a policy is tested on."""
    rows = []
    for seed in SPLITS["train"][:games]:
        rows += [LabelledState(**row, game=seed, seed=seed) for row in env.self_play(seed)]
        if on_game:
            on_game()
    return rows


def save_states(rows: Iterable[LabelledState], path: str | Path) -> None:
    write_text(path, "".join(json.dumps(stamp("states") | asdict(row)) + "\n" for row in rows))


def load_states(path: str | Path) -> list[LabelledState]:
    """Read JSON Lines or a JSON list. A bad row is an error that names its place and field."""
    rows = []
    adapter = TypeAdapter(LabelledState)
    for where, record in read_records(path, "states"):
        check_keys(record, ("reply", "game"), where)
        if "grpo-course/" in str(record.get("format")):
            check_keys(record, [*stamp("states"), "seed"], where)
            check_stamp(record, "states", where)
        else:
            record = record | {"seed": None}
        rows.append(validate(adapter, record, where))
    return rows


def split_games(rows: Sequence[LabelledState]) -> tuple[list[LabelledState], list[LabelledState]]:
    """Rows to train on and rows to test on. A game's rows resemble each other, so they stay together."""

    def game(row: LabelledState) -> object:
        return row.state_text if row.game is None else row.game

    games = list(dict.fromkeys(map(game, rows)))
    if len(games) < 2:
        raise CourseError("A reward model needs states from two games or more: some to learn, some to test.")
    held = set(games[1::HELD_OUT])
    return [row for row in rows if game(row) not in held], [row for row in rows if game(row) in held]


def by_position(rows: Iterable[LabelledState]) -> list[list[LabelledState]]:
    positions: dict[object, list[LabelledState]] = {}
    for row in rows:
        positions.setdefault((row.game, row.state_text), []).append(row)
    return list(positions.values())
