"""Turn a model's reply into a validated action, or the reason why not.

Nothing is ever repaired or played in the model's name. A default action for a broken reply would earn the
model rewards that it had no part in, and it would learn to send broken replies.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ValidationError

from grpo_course.support.errors import CourseError
from grpo_course.support.json_text import plain

MAX_CHARACTERS = 100_000

_OBJECT_START = re.compile(r'\{\s*["}]')
_STRING_OR_BRACE = re.compile(r'"(?:[^"\\]|\\.)*"?|[{}]', re.DOTALL)
_BARE_FENCE = re.compile(r"(```(json)?\s*```)?", re.IGNORECASE)
_RANGE_ERRORS = ("greater_than", "less_than", "literal_error", "enum", "too_", "string_too_", "multiple_of")


@dataclass(frozen=True)
class Reply:
    """What a policy said. `truncated` means that it ran out of tokens before its end-of-turn token."""

    text: str
    truncated: bool = False
    tokens: tuple[int, ...] = field(default=(), repr=False, compare=False)  # if a model said it


@dataclass(frozen=True)
class Parsed:
    """The action (None if the reply is invalid), the name of each problem, and a message for people.

    A reply whose only problems are `extra_text` or `extra_field` still has its action.
    """

    action: dict[str, Any] | None
    problems: tuple[str, ...] = ()
    error: str | None = None


def reply_text(action: Any) -> str:
    """What a script or a plan says: its action as JSON, or its text as it is."""
    if isinstance(action, str):
        return action
    if not isinstance(action, dict):
        raise CourseError(f"A script or plan gave {action!r:.60}. It must give an action as a dict, or text.")
    try:
        return json.dumps(action, default=plain)
    except TypeError as failure:
        raise CourseError(f"A script or plan gave the action {action!r:.60}, but {failure}.") from None


def without_thinking(text: str) -> str:
    """What follows a reply's `<think>` block. An action that is only being weighed must not be played.

    Some templates open the block in the prompt, so the reply may hold only its end.
    """
    opening = text.lstrip()
    if opening.startswith("<think>") or ("</think>" in text and not opening.startswith(("{", "```"))):
        return text.partition("</think>")[2]
    return text


def parse_reply(text: str, schema: type[BaseModel]) -> Parsed:
    """Find the one JSON object in `text` and check it against `schema`. No text makes this raise."""
    if len(text) > MAX_CHARACTERS:
        return Parsed(None, ("too_long",), f"the reply is over {MAX_CHARACTERS:,} characters long")
    text = without_thinking(text)
    objects, broken = find_objects(text)
    if len(objects) > 1:
        return Parsed(None, ("several_objects",), f"found {len(objects)} JSON objects; send exactly one")
    if not objects:
        if broken:
            return Parsed(None, ("bad_json",), f"the JSON is broken: {broken}")
        return Parsed(None, ("no_json",), "the reply holds no JSON object")

    found, start, end = objects[0]
    fields = _unwrap(found, schema)
    problems = []
    if not _BARE_FENCE.fullmatch((text[:start] + text[end:]).strip()):
        problems.append("extra_text")
    if found.keys() - schema.model_fields.keys():
        problems.append("extra_field")
    try:
        action = schema.model_validate_json(json.dumps(fields), strict=True)
    except ValidationError as failure:
        errors = failure.errors()
        problems += [_name(error["type"], error["input"]) for error in errors]
        message = "; ".join(f"{'.'.join(map(str, e['loc'])) or 'reply'}: {e['msg'].lower()}" for e in errors)
        return Parsed(None, tuple(dict.fromkeys(problems)), message)
    return Parsed(action.model_dump(mode="json"), tuple(problems))


def find_objects(text: str) -> tuple[list[tuple[dict[str, Any], int, int]], str | None]:
    """Every top-level object with its span, and why the first broken one could not be read."""
    objects = []
    broken = None
    end = 0
    while opening := _OBJECT_START.search(text, end):
        start = opening.start()
        end = len(text)
        depth = 0
        for token in _STRING_OR_BRACE.finditer(text, start):
            depth += {"{": 1, "}": -1}.get(token.group(), 0)
            if depth == 0:
                end = token.end()
                break
        try:
            objects.append((json.loads(text[start:end], object_pairs_hook=_no_repeats), start, end))
        except (ValueError, RecursionError) as failure:
            broken = broken or str(failure)
    return objects, broken


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("a key appears twice")
    return found


def _unwrap(found: dict[str, Any], schema: type[BaseModel]) -> dict[str, Any]:
    """Read `{"action": {...}}` as the object inside it."""
    names = schema.model_fields.keys()
    inner = [value for value in found.values() if isinstance(value, dict) and value.keys() & names]
    return inner[0] if len(inner) == 1 and not found.keys() & names else found


def _name(error_type: str, value: Any) -> str:
    if error_type == "missing":
        return "missing_field"
    if error_type == "json_invalid":
        return "bad_json"
    if error_type == "finite_number" or (isinstance(value, float) and value - value != 0):
        return "not_finite"
    return "out_of_range" if error_type.startswith(_RANGE_ERRORS) else "wrong_type"
