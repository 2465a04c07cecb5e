"""A dataset's rows: find each one's prompt, and keep the tested ones apart from the trained ones."""

import hashlib
import json
import re
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from grpo_course.core.episodes import Messages, chat
from grpo_course.core.splits import SPLITS
from grpo_course.envs.scorers import Row
from grpo_course.support.errors import CourseError

HELD_OUT = 0.15  # of the prompts, for validation and again for the test
FEWEST_PROMPTS = 30  # with fewer, chance could leave a split all but empty
OUR_KEYS = ("prompt", "answer", "choices", "system")
# A chat template's output starts with a turn marker, after an optional BOS token, or has an assistant header.
_CHAT_TEMPLATE_MARKER = re.compile(
    r"\A\s*(?:<s>|<bos>|<\|begin_of_text\|>|<\uff5cbegin.of.sentence\uff5c>)?\s*"
    r"(?:<\|(?:im_start|start_header_id|header_start|start|turn)\|?>\s*(?:system|user|developer)"
    r"|<\|(?:system|user)\|>|<start_of_turn>user|<\uff5cUser\uff5c>|(?s:\[INST\](?=.*\[/INST\])))"
    r"|(?:<\|im_start\|>assistant\n|<\|start_header_id\|>assistant<|<start_of_turn>model\n|<\uff5cAssistant\uff5c>)"
)


def standard_row(where: str, record: Mapping[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    """A row with our own keys added, from `columns` or in any letter case. The user's stay as written."""
    plain = {key.strip().casefold(): value for key, value in record.items()}
    row = {key: plain[key] for key in OUR_KEYS if key in plain} | dict(record)
    for ours, theirs in columns.items():
        if theirs.casefold() != ours:
            row[ours] = _get_column(where, record, theirs)
    prompt = row.get("prompt")
    if isinstance(prompt, list) and prompt:
        _check_messages(where, prompt)
    elif not (isinstance(prompt, str) and prompt.strip()):
        raise CourseError(
            f"{where}: prompt: should be some text, or a list of messages. Its keys are: {', '.join(record)}."
            + ("" if "prompt" in row else " Name the right one with --prompt-column.")
        )
    if not isinstance(row.get("system"), str | None):
        raise CourseError(f"{where}: system: should be some text.")
    for text in [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]:
        if marker := _CHAT_TEMPLATE_MARKER.search(text):
            raise CourseError(
                f"{where}: the prompt contains the chat template marker {marker[0].strip()!r}, and the "
                "model's template would be applied a second time. Pass plain text or a list of messages."
            )
    return row


def _get_column(location: str, value: Any, path: str) -> Any:
    """Return the column `path` of a record, in any letter case. "a.b" and "a.0" select a nested value."""
    fields = dict(enumerate(value)) if isinstance(value, list | tuple) else value
    if not isinstance(fields, Mapping):
        raise CourseError(f"{location} has no column {path!r}, because {value!r:.60} is not a record.")
    by_name = {str(key).strip().casefold(): field for key, field in fields.items()}
    if path.casefold() in by_name:
        return fields.get(path, by_name[path.casefold()])
    name, _, nested_path = path.partition(".")
    if not (nested_path and name.casefold() in by_name):
        raise CourseError(
            f"{location} has no column {path!r}. Its columns are: {', '.join(map(str, fields))}."
        )
    return _get_column(f"{location}: {name}", by_name[name.casefold()], nested_path)


def _check_messages(where: str, messages: list[Any]) -> None:
    for number, message in enumerate(messages, 1):
        roles = ("system", "user", "assistant") if number == 1 else ("user", "assistant")
        if not (isinstance(message, dict) and message.get("role") in roles):
            raise CourseError(f"{where}: message {number} needs a role: {' or '.join(roles)}.")
        if not isinstance(message.get("content"), str):
            raise CourseError(f"{where}: message {number} needs some text as its content.")
    if messages[-1]["role"] != "user":
        raise CourseError(
            f"{where}: the prompt must end with the user's message, or it gives the answer away."
        )


def messages_of(row: Row, system: str = "") -> Messages:
    """What the model is shown. A row's own system prompt follows the one that is given for all."""
    turns = chat("", row["prompt"]) if isinstance(row["prompt"], str) else row["prompt"]
    rules = [system, row.get("system"), *(turn["content"] for turn in turns if turn["role"] == "system")]
    rule = "\n\n".join(own for own in rules if own and isinstance(own, str))
    others = [
        {"role": turn["role"], "content": turn["content"]} for turn in turns if turn["role"] != "system"
    ]
    return [{"role": "system", "content": rule}, *others] if rule else others


def text_of(row: Row) -> str:
    """The prompt as one text, without its system prompt: to show, to store and to split by."""
    turns = [message for message in messages_of(row) if message["role"] != "system"]
    return (
        turns[0]["content"] if len(turns) == 1 else "\n".join(f"{t['role']}: {t['content']}" for t in turns)
    )


def position(prompt: str) -> float:
    """A fixed place from 0 to 1 for a prompt. Letter case, spacing and Unicode form don't move it."""
    plain = " ".join(unicodedata.normalize("NFKC", prompt).casefold().split())
    return int(hashlib.sha256(plain.encode(errors="replace")).hexdigest()[:13], 16) / 16**13


def split_of(prompt: str) -> str:
    """It depends on the prompt alone, so no edit to a file can move a trained prompt into the test."""
    place = position(prompt)
    return "test" if place < HELD_OUT else "validation" if place < 2 * HELD_OUT else "train"


def split_of_seed(seed: int) -> str:
    return next((name for name, own in SPLITS.items() if seed in own), "train")


def split_rows(given: Mapping[str, Sequence[Row]]) -> dict[str, list[Row]]:
    """A dataset's own splits are kept, and any that it lacks is taken out of `train`."""
    groups = {name: _alike(rows) for name, rows in given.items() if rows}
    seen: set[float] = set()
    for name in ("test", "validation", "train"):
        if leaked := seen & groups.get(name, {}).keys():
            warnings.warn(
                f"{len(leaked)} prompts of {name} are held out elsewhere too, and are left out.", stacklevel=3
            )
            groups[name] = {place: rows for place, rows in groups[name].items() if place not in leaked}
        seen |= groups.get(name, {}).keys()
    pool = list(groups.pop("train", {}).values())
    kept = {name: [row for rows in own.values() for row in rows] for name, own in groups.items() if own}
    missing = [name for name in ("test", "validation") if name not in kept]
    if len(pool) <= len(missing):
        raise CourseError(f"Training, validation and the test each need a prompt; there are {len(seen)}.")

    splits: dict[str, list[Row]] = {name: [] for name in (*missing, "train")}
    for rows in pool:
        splits.get(split_of(text_of(rows[0])), splits["train"]).extend(rows)
    if missing and not (len(pool) >= FEWEST_PROMPTS and all(splits.values())):
        warnings.warn(
            f"{len(pool)} prompts are too few to split each by its own text, so they are split by count. "
            "If you add or remove any, a prompt that was trained on may move into the test.",
            stacklevel=3,
        )
        splits = by_count(pool, missing)
    return kept | splits


def _alike(rows: Sequence[Row]) -> dict[float, list[Row]]:
    """In order of position, so that the first few rows of a split are a fair sample of it."""
    found: dict[float, list[Row]] = {}
    for row in rows:
        found.setdefault(position(text_of(row)), []).append(row)
    return dict(sorted(found.items()))


def by_count(
    groups: Sequence[list[Row]], held_out: Sequence[str] = ("test", "validation")
) -> dict[str, list[Row]]:
    held = max(1, round(HELD_OUT * len(groups)))
    parts = {name: groups[number * held : (number + 1) * held] for number, name in enumerate(held_out)}
    parts["train"] = groups[len(held_out) * held :]
    return {name: [row for group in part for row in group] for name, part in parts.items()}


def as_lines(given: Mapping[str, Sequence[Row]]) -> list[str]:
    """Every row as text, in an order that doesn't depend on the file's."""
    return sorted(
        ("" if name == "train" else name) + json.dumps(row, sort_keys=True, default=str)
        for name, rows in given.items()
        for row in rows
    )
