"""Decisions for the `choice` scorer that need the whole dataset: what `answer` means, and what to show."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

from grpo_course.envs.rows import messages_of
from grpo_course.envs.scorers import (
    CORRECT_LABEL,
    Options,
    find_positional_index,
    find_text_index,
    is_integer,
    parse_options,
)
from grpo_course.support.errors import CourseError


def resolve_answers(located_rows: Sequence[tuple[str, dict[str, Any]]]) -> None:
    """Give `answer` one meaning in every row: a label or 0-based index, or else an option's text.

    Within one row, 2 can be an index or the option "2", and "A" a label or a blood type. The scorer prefers
    the position. If the dataset's answers are texts, `CORRECT_LABEL` is set on the rows where that matters.
    """
    conflicts = []
    out_of_range_locations = []
    are_all_positional = are_all_texts = are_all_integer_values = True
    has_index_answer = False
    for location, row in located_rows:
        options, answer = parse_options(row), row["answer"]
        positional_index = find_positional_index(answer, options)
        text_index = find_text_index(str(answer), options)
        are_all_positional &= positional_index is not None
        are_all_texts &= text_index is not None
        are_all_integer_values &= options.has_integer_values and is_integer(answer)
        if is_integer(answer) and positional_index is None:
            out_of_range_locations.append(location)
        has_index_answer |= is_integer(answer) and text_index is None and not options.numeric_labels
        if text_index is not None and positional_index not in (None, text_index):
            conflicts.append((location, row, options.labels[text_index]))

    if are_all_texts and (are_all_integer_values or not are_all_positional):
        for _, row, label in conflicts:
            row[CORRECT_LABEL] = label
    elif has_index_answer and out_of_range_locations:
        raise CourseError(
            f"{out_of_range_locations[0]}: the answer is not a 0-based index into `choices`, and other rows' "
            "answers are not option texts. Use letters, 0-based indices or option texts throughout."
        )
    elif are_all_texts and conflicts:
        location, row, label = conflicts[0]
        warnings.warn(
            f"{location}: the answer {row['answer']!r} is read as an index or label, but it is also "
            f"the text of option {label}. If the answers are option texts, replace them with letters.",
            stacklevel=3,
        )


def append_options(rows: Sequence[dict[str, Any]], system_prompt: str) -> None:
    """List each row's options after its prompt, unless the prompts show them already."""
    unlisted = []
    are_all_mentioned = True
    for row in rows:
        options = parse_options(row)
        shown = "\n".join(message["content"] for message in messages_of(row, system_prompt)).casefold()
        pairs = zip(options.labels, options.texts, strict=False)
        if not all(_contains_option(shown, text.casefold(), label.casefold()) for label, text in pairs):
            unlisted.append((row, options))
            # An option whose text is another's label is ambiguous unless the labels are shown.
            are_all_mentioned = are_all_mentioned and all(
                _contains_option(shown, text.casefold()) and (text == label or text not in options.labels)
                for label, text in zip(options.labels, options.texts, strict=True)
            )
    # In a few prompts, every option may occur by chance. The rows of a dataset get one format.
    if not are_all_mentioned:
        for row, options in unlisted:
            row["prompt"] = _format_prompt(row["prompt"], options)


def _contains_option(prompt: str, text: str, label: str = "") -> bool:
    """Return whether `text` occurs in `prompt` as whole words, directly after `label` if one is given."""
    prefix = re.compile(rf"(?<!\w){label}\W{{1,4}}\Z" if label else r"(?<!\w)\Z")
    index = -1
    while (index := prompt.find(text, index + 1)) >= 0:
        end = index + len(text)
        if prefix.search(prompt, max(0, index - 6), index) and not prompt[end : end + 1].isalnum():
            return True
    return False


def _format_prompt(prompt: Any, options: Options) -> Any:
    if not isinstance(prompt, str):
        return [*prompt[:-1], prompt[-1] | {"content": _format_prompt(prompt[-1]["content"], options)}]
    lines = (f"{label}. {text}" for label, text in zip(options.labels, options.texts, strict=True))
    return "\n".join([prompt.rstrip(), *lines])
