"""Grade a reply to a row with one or more functions. The first is the score, and the rest only add reward."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from grpo_course.core.episodes import Messages
from grpo_course.core.rewards import ABSTAINED, UNSCORED
from grpo_course.envs.rows import text_of
from grpo_course.envs.scorers import SCORERS, Row, choice, get_answer_text, get_correct_index, parse_options
from grpo_course.support.errors import CourseError
from grpo_course.support.trl_rewards import TrlReward, is_trl_form, name_of
from grpo_course.support.user_code import blame

Function = Callable[..., Any] | str
MAX_LISTED_ROWS = 5


def format_locations(locations: Sequence[str]) -> str:
    """List the first `MAX_LISTED_ROWS` row locations, and count the others."""
    other_count = len(locations) - MAX_LISTED_ROWS
    return "; ".join(locations[:MAX_LISTED_ROWS]) + (f"; and {other_count:,} more" if other_count > 0 else "")


def get_reference_reply(row: Row, scorer: Callable[..., Any]) -> str:
    """Return the reply that gives the row's own answer. For `choice`, that is the correct option's label."""
    if scorer is not choice:
        return get_answer_text(row)
    options = parse_options(row)
    return options.labels[get_correct_index(row, options)]


def validate_answers(located_rows: Sequence[tuple[str, Row]], scorer: Callable[..., Any]) -> None:
    """Raise unless the built-in `scorer` gives every row's own answer the full reward."""
    failures = {}
    accepted_replies = set()
    for location, row in located_rows:
        try:
            if (reply := get_reference_reply(row, scorer)) not in accepted_replies and scorer(reply, row) < 1:
                raise CourseError(
                    f"The scorer `{scorer.__name__}` gives 0 to the row's own answer, {reply!r:.60}."
                )
            accepted_replies.add(reply)
        except CourseError as failure:
            failures[location] = str(failure)
    if failures:
        first, *others = failures
        suffix = f" Other rows that fail: {format_locations(others)}." if others else ""
        raise CourseError(f"{first}: {failures[first]}{suffix}")


class Grader:
    """Each function is a ready scorer's name, takes `(reply, row)`, or is in TRL's form."""

    def __init__(self, functions: Function | Sequence[Function], weights: Sequence[float] | None) -> None:
        given = [functions] if isinstance(functions, str) or callable(functions) else list(functions)
        if not given or (odd := [f for f in given if not (callable(f) or f in SCORERS)]):
            unknown = f"Unknown scorer {odd[0]!r}" if given else "There is no scorer"
            raise CourseError(f"{unknown}. Use {', '.join(SCORERS)} or FILE.py:NAME.")
        self.functions = [SCORERS[f] if isinstance(f, str) else f for f in given]
        self.weights = [1.0] * len(given) if weights is None else list(weights)
        if len(self.weights) != len(given) or not all(map(math.isfinite, self.weights)):
            raise CourseError(
                f"Each of the {len(given)} reward functions needs one finite weight: {weights}."
            )
        names = list(map(name_of, self.functions))  # partials of one function share its name
        self.names = [f"{name}_{n + 1}" if name in names[:n] else name for n, name in enumerate(names)]
        self.trl = [TrlReward(f) if is_trl_form(f) else None for f in self.functions]
        # The score is paid once, as the score. Any other weight for it is made up by a term.
        self.terms = ([f"{self.names[0]}_reweighted"] if self.weights[0] != 1 else []) + self.names[1:]

    def __call__(
        self, row: Row, prompt: Messages, completion: Messages, tokens: Sequence[int]
    ) -> tuple[float, dict[str, float]]:
        """The score, and the step's parts. As in TRL, a function that abstains adds nothing."""
        values = [
            trl([prompt], [completion], [tokens], [row])[0] if trl else self._plain(f, completion, row)
            for f, trl in zip(self.functions, self.trl, strict=True)
        ]
        score, *others = (value or 0.0 for value in values)
        paid = [(self.weights[0] - 1) * score] if self.weights[0] != 1 else []
        paid += [weight * value for weight, value in zip(self.weights[1:], others, strict=True)]
        parts = dict(zip(self.terms, paid, strict=True))
        if values[0] is None:
            parts[ABSTAINED] = 1.0
            parts[UNSCORED] = float(all(value is None for value in values))
        return score, parts

    def _plain(self, function: Callable[..., Any], completion: Messages, row: Row) -> float:
        reply = completion[-1]["content"]
        try:
            earned = function(reply, row)
        except Exception as failure:  # a user's code can raise anything
            where = f"on the row {text_of(row)[:60]!r} and the reply {reply[:60]!r}"
            raise blame(failure, "The scorer", where, function, "(reply, row)") from failure
        finite = isinstance(earned, Real | np.bool_) and math.isfinite(earned)
        if not finite or (earned < 0 and function is self.functions[0] and not any(self.trl)):
            why = ", and 0 or more, as an empty reply scores 0" if finite else ""
            raise CourseError(
                f"The reward function returned {earned!r} for the reply {reply[:60]!r} to "
                f"{text_of(row)[:60]!r}. It must return a finite number{why}."
            )
        return float(earned)
