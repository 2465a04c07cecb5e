"""Find the JSON values in a text, in one pass, and say in a person's words why one can't be read."""

import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from grpo_course.support.errors import CourseError

DEEPEST = 100  # lists and objects within each other

_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"\s*")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_TOO_DEEP = f"lists and objects are nested more deeply than the limit of {DEEPEST}"
_SLIPS = {
    ("'", "\u2018", "\u2019", "\u201c", "\u201d"): 'text needs straight double quotes, as in "this"',
    ("//", "/*", "#"): "JSON has no comments",
    ("```",): "remove the Markdown code fence around it",
    ("True", "False", "None"): "JSON spells these true, false and null",
    ("\ufeff",): "a byte-order mark stands inside the file, as when two files are joined",
    ("\0",): "it holds a zero byte; save it as UTF-8",
    ("\xa0",): "a no-break space stands where only a plain one may",
}


def parse_values(text: str, name: object, flatten_lists: bool = False) -> Iterator[tuple[int, int, Any]]:
    """Yield `(line number, item number, value)` for each JSON value. `name` identifies `text` in errors.

    With `flatten_lists`, a top-level list is decoded one item at a time, so the caller can stop at a row
    limit. Items are numbered from 1. The item number of a top-level value is 0.
    """
    line = 1
    line_offset = 0
    try:
        for start, end, item_number, value in _decode_values(text, flatten_lists):
            line += text.count("\n", line_offset, start)
            line_offset = start
            if text.count("[", start, end) + text.count("{", start, end) > DEEPEST and _too_deep(value):
                raise _DecodeError(start, _TOO_DEEP)
            yield line, item_number, value
    except _DecodeError as failure:
        offset, cause = failure.args
        line = 1 + text.count("\n", 0, offset)
        raise CourseError(f"{name}, line {line}: {cause}.") from None


class _DecodeError(Exception):
    """Its arguments are the offset in the text and the cause."""


def _decode_values(text: str, flatten_lists: bool) -> Iterator[tuple[int, int, int, Any]]:
    """Yield `(start offset, end offset, item number, value)`."""
    end = 0
    while (start := _skip(_SPACE, text, end)) < len(text):
        if not (flatten_lists and text[start] == "["):
            value, end = _decode_value(text, start, start)
            yield start, end, 0, value
            continue
        offset = _skip(_SPACE, text, start + 1)
        item_number = 0
        while not text.startswith("]", offset):
            if item_number and not text.startswith(",", offset):
                raise _describe_error(text, start, json.JSONDecodeError("Expecting ','", text, offset))
            offset = _skip(_SPACE, text, offset + 1) if item_number else offset
            item_number += 1
            value, end = _decode_value(text, offset, start)
            yield offset, end, item_number, value
            offset = _skip(_SPACE, text, end)
        end = offset + 1


def _decode_value(text: str, offset: int, top_level_start: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, offset)
    except json.JSONDecodeError as failure:
        raise _describe_error(text, top_level_start, failure) from None
    except RecursionError:
        raise _DecodeError(offset, _TOO_DEEP) from None
    except ValueError:
        digit_limit = sys.get_int_max_str_digits()
        raise _DecodeError(offset, f"a number is over the limit of {digit_limit:,} digits") from None


def _describe_error(text: str, start: int, failure: json.JSONDecodeError) -> _DecodeError:
    offset, cause = _diagnose(text, start, failure)
    return _DecodeError(offset, f"broken JSON ({cause})")


def check_characters(record: dict[str, Any], where: object) -> None:
    """JSON can spell one half of a surrogate pair, which no tokenizer or UTF-8 file will take."""
    if not _HALF_CHARACTER.search(json.dumps(record, ensure_ascii=False)):
        return
    for key, value in record.items():
        if half := _HALF_CHARACTER.search(json.dumps([key, value], ensure_ascii=False)):
            raise CourseError(
                f"{where}: {ascii(key)[1:-1]}: \\u{ord(half[0]):x} is half of an emoji or another character "
                "(a lone surrogate), as when text is cut short. Remove it, or restore the other half."
            )


def plain(value: Any) -> Any:
    """For `json.dumps(default=...)`: NumPy's and PyTorch's numbers, booleans and arrays as Python's own."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} has no form in JSON")
    return value.tolist()


def _skip(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST + 1):
        if not (nests := [own for own in level if isinstance(own, dict | list)]):
            return False
        level = [inner for own in nests for inner in (own.values() if isinstance(own, dict) else own)]
    return True


def _diagnose(text: str, start: int, failure: json.JSONDecodeError) -> tuple[int, str]:
    """Where the fault is, and what it is. The decoder only says what it expected next."""
    at = failure.pos
    before = text[start : failure.pos].rstrip()
    if failure.msg.startswith("Illegal trailing comma") or (at == start and text[at] == ","):
        return at, "a trailing comma: remove it"
    if before.endswith(",") and text.startswith(("]", "}"), at):
        return start + len(before) - 1, "a trailing comma: remove it"
    if at == len(text) or failure.msg.startswith("Unterminated"):
        return start + len(before), "the file ends in the middle of a value, so it may have been cut off"
    if failure.msg.startswith("Invalid control") and text[at] != "\0":
        return at, "a quote is not closed, or text holds a line break or tab, which JSON spells \\n or \\t"
    if failure.msg.startswith("Invalid \\"):
        return at, "a backslash in text must be doubled"
    slip = next((cause for signs, cause in _SLIPS.items() if text.startswith(signs, at)), None)
    return at, slip or f"{failure.msg}, and found {text[at : at + 20]!r}"
