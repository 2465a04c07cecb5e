"""Try a learner's function on examples, and say what is wrong with it."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

Answer = Callable[..., Any]
Check = Callable[[Answer], None]


class Wrong(Exception):
    """What is wrong with an answer, in words for its writer."""


class Blank(BaseException):
    """The function still returns `...`. No handler in an answer should catch this."""


@dataclass(frozen=True)
class Verdict:
    state: Literal["blank", "wrong", "passed"]
    reason: str = ""

    def __bool__(self) -> bool:
        return self.state == "passed"

    def __repr__(self) -> str:
        return {
            "blank": "Not attempted yet. Replace the `...` and run this cell again.",
            "wrong": f"Not yet. {self.reason}",
            "passed": "Passed.",
        }[self.state]


def judge(check: Check, answer: Answer) -> Verdict:
    def watched(*arguments: Any, **named: Any) -> Any:
        if (result := answer(*arguments, **named)) is ...:
            raise Blank
        if result is None:
            raise Wrong("It returned None. Is a `return` missing?")
        return result

    watched.__name__ = answer.__name__
    try:
        check(watched)
    except Blank:
        return Verdict("blank")
    except Wrong as reason:
        return Verdict("wrong", str(reason))
    except Exception as failure:  # an answer can raise anything
        return Verdict("wrong", f"It raised {type(failure).__name__}: {failure}")
    return Verdict("passed")


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Wrong(reason)


def examples(*cases: tuple[tuple[Any, ...], Any, str]) -> Check:
    """Each case is the arguments, the right result, and the idea that a wrong result has missed."""

    def check(answer: Answer) -> None:
        for arguments, expected, idea in cases:
            call = f"{answer.__name__}({', '.join(map(repr, arguments))})"
            try:
                result = answer(*copy.deepcopy(arguments))
            except (ArithmeticError, LookupError, ValueError) as failure:
                raise Wrong(f"{call} raised {type(failure).__name__}: {failure}. {idea}") from None
            require(_same(result, expected), f"{call} gave {result!r}, not {expected!r}. {idea}")

    return check


def _same(result: Any, expected: Any) -> bool:
    """Equal but for rounding, and for whether it came as a list, a tuple, an array or a tensor."""
    result = result.tolist() if hasattr(result, "tolist") else result
    if isinstance(expected, dict):
        same_keys = isinstance(result, dict) and result.keys() == expected.keys()
        return same_keys and all(_same(result[key], value) for key, value in expected.items())
    if isinstance(expected, list | tuple):
        same_length = isinstance(result, list | tuple) and len(result) == len(expected)
        return same_length and all(map(_same, result, expected))
    if isinstance(expected, int | float) and isinstance(result, int | float):
        return math.isclose(result, expected, abs_tol=1e-3)
    return bool(result == expected)
