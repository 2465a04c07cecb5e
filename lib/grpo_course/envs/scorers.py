"""Built-in scorers for verifiable tasks. Each extracts a reply's answer and compares it with the row's.

Exported scripts contain a copy of this module, so it imports only the names that `exports.copies` replaces.
"""

import ast
import atexit
import json
import os
import re
import subprocess
import sys
import threading
import unicodedata
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from itertools import takewhile
from numbers import Integral, Real
from string import ascii_uppercase
from typing import Any, NamedTuple

from grpo_course.core.replies import without_thinking
from grpo_course.support.errors import CourseError
from grpo_course.support.extras import require

Row = Mapping[str, Any]
Scorer = Callable[[str, Row], float]

_ANSWER_PREFIX = re.compile(r"\banswer(?: is\b:?|\**:)", re.IGNORECASE)
_WRAPPER_CHARACTERS = " \t\n\"'`*$"


def final_answer(reply: str) -> str:
    """Return the text that `reply` marks with \\boxed{}, <answer> or ####, or else the whole reply."""
    reply = _strip_thinking(reply)
    if "\\boxed{" in reply:
        inside = reply.rpartition("\\boxed{")[2]
        depth = 1
        for index, character in enumerate(inside):
            depth += {"{": 1, "}": -1}.get(character, 0)
            if depth == 0:
                return inside[:index].strip()
    if "<answer>" in reply:
        return reply.rpartition("<answer>")[2].partition("</answer>")[0].strip()
    return reply.rpartition("####")[2].strip()


def stated_answer(reply: str) -> str:
    """Return `final_answer` without a leading "the answer is", a trailing period or enclosing quotes."""
    return _strip_wrappers(_ANSWER_PREFIX.split(final_answer(reply))[-1])


def _strip_thinking(reply: str) -> str:
    return without_thinking(reply).rpartition("</think>")[2]


def _strip_wrappers(text: str) -> str:
    """Text that consists only of wrapper characters, such as "*", is kept."""
    return text.strip(_WRAPPER_CHARACTERS).removesuffix(".").strip(_WRAPPER_CHARACTERS) or text.strip()


def _normalize_text(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def get_answer_text(row: Row) -> str:
    """Return the row's `answer` as text. Raise if no reply could match it."""
    if "answer" not in row:
        raise CourseError(
            f"A built-in scorer needs an `answer` in each row, and this has only: {', '.join(row)}. "
            "Name the column with --answer-column."
        )
    answer = row["answer"]
    if answer is None or (isinstance(answer, float) and answer != answer) or not str(answer).strip():
        raise CourseError("A built-in scorer needs an `answer` in each row, and this one's is null or empty.")
    # A list of numbers has one usual spelling, as in a sorting task. A list of strings does not.
    is_list = isinstance(answer, list | tuple) and not all(isinstance(item, Real) for item in answer)
    if is_list or isinstance(answer, Mapping):
        keys = list(map(str, range(len(answer)) if is_list else answer))
        raise CourseError(
            f"The answer is a {'list' if is_list else 'record'}, {answer!r:.80}, and a built-in scorer needs "
            f"one value. Select it with --answer-column COLUMN.KEY. Its keys are: {', '.join(keys[:10])}."
        )
    return format(Decimal(str(answer)), "f") if isinstance(answer, float) else str(answer)


def exact(reply: str, row: Row) -> float:
    """Compare the whole answer, ignoring letter case and spacing."""
    expected = stated_answer(get_answer_text(row))
    return float(_normalize_text(stated_answer(reply)) == _normalize_text(expected))


# number

MAX_DIGITS = 1000
_CURRENCY = "$\u20ac\u00a3\u00a5\u20b9"
_MINUS_SIGNS = str.maketrans(dict.fromkeys("\u2212\u2013\u2012\u2011\u2010", "-"))
_FULLWIDTH_CHARACTERS = {code: code - 0xFEE0 for code in range(0xFF0D, 0xFF1A)}  # - . / and digits
# Unambiguous thousands separators: LaTeX's forms, no-break and thin spaces, and the Swiss apostrophe.
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u00a0\u202f\u2009'\u2019])(?=\d{3}(?!\d))")
# A plain space separates thousands only if a group begins with 0, because "100 200" may be two numbers.
_SPACED_THOUSANDS = re.compile(r"(?<![\d.,])\d{1,3}(?: \d{3}){0,8} 0\d\d(?: \d{3}){0,8}(?!\d)")
_LATEX_FRACTION = re.compile(
    r"(?:(?<=\d) *)?\\[dt]?frac *(?:\{ *(-?\d+(?:\.\d+)?) *\}|(\d)) *(?:\{ *(-?\d+) *\}|(\d))"
)
_LATEX_TEXT = re.compile(r"\\(?:text(?:bf|rm|it)?|mathrm|mathbf|mbox)\{([^{}]*)\}")
_UNIT_EXPONENT = re.compile(r"\b([ckm]?m|ft|in|s|units?)\^(?:\d|\{\d\})|\^\{?\\circ\}?")
# A minus is a sign unless it follows an operand. Commas must group digits by threes.
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)\]])-)?(?:\\?[{_CURRENCY}])?"
    r"(?:(?P<whole>\d+) (?=\d+/\d))?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3}){1,9}(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?P<exponent>[eE][-+]?\d{1,3}(?!\d))?(?:(?:/| / )(?P<denominator>-?\d+))?"
)
# These match beside a number that is only part of a value: of a power, root, fraction, time or digit group.
_OPERAND_PREFIX = re.compile(
    r"(?:[\^/\u221a][{(]?|(?:sqrt(?:\[\d\])?|\\(?:log|ln|sin|cos|tan|overline)) ?[{(]?|\}\{|\d[,.:]"
    r"|[\d)}] ?(?:[+^/\u00d7\u00f7]|\\times|\\cdot|\\div) ?|\d(?:\*\*?| (?:\*\*?|[-x]) ))\Z"
)
_OPERAND_SUFFIX = re.compile(
    r" ?(?:\\pi|\\sqrt|[\^\u03c0\u221a\u00b2\u00b3\u00b9\u00bc-\u00be\u2070-\u207b])|\}\{|[xyz]\b"
)
# The text that may surround the number of a row's answer: a label before it, and a unit after it.
_LABEL = re.compile(rf"(?:[^\W\d]++[,:']? *+)*\+?[{_CURRENCY}]? *")
_UNIT = re.compile(rf" *(?:\\?%|[{_CURRENCY}]|\u00b0[CF]?)?(?:[ /]+[^\W\d]++|[^\W\d]{{2,}}+)*\.?")
# Before an equals sign, these make the answer an equation or inequality, unlike "x = 7" and "3 + 4 = 7".
_ALGEBRAIC_TERM = re.compile(r"\d[a-z]\b|\b[a-z] ?[-+*/^]|[-+*/^] ?[a-z]\b|[<>!]")
_MULTIPLIER = re.compile(
    r"(?<![a-z])(?:hundred|thousand|[mb]illion|trillion|bn|dozen|pi|sqrt|root|squared|minus|negative)\b",
    re.IGNORECASE,
)


def _normalize_numbers(text: str) -> str:
    """Rewrite typographic and LaTeX spellings of numbers into the ones that `_NUMBER` matches."""

    def format_fraction(match: re.Match[str]) -> str:
        is_mixed_number = match.string[match.start() - 1 : match.start()].isdigit()
        return f"{' ' * is_mixed_number}{match[1] or match[2]}/{match[3] or match[4]}"

    text = _THOUSANDS_SEPARATOR.sub(",", text.translate(_MINUS_SIGNS | _FULLWIDTH_CHARACTERS))
    text = _SPACED_THOUSANDS.sub(lambda match: match[0].replace(" ", ","), text)
    text = _UNIT_EXPONENT.sub(r"\1", _LATEX_TEXT.sub(r"\1", text))
    return _LATEX_FRACTION.sub(format_fraction, text)


def _evaluate_number(match: re.Match[str]) -> Fraction | None:
    """Return None for a number that is too long, divides by zero or is an operand in a larger value."""
    text, start = match.string, match.start()
    if _OPERAND_PREFIX.search(text[max(0, start - 10) : start]) or _OPERAND_SUFFIX.match(text, match.end()):
        return None
    if len(match[0]) > MAX_DIGITS or (denominator := int(match["denominator"] or 1)) == 0:
        return None
    value = Fraction(match["digits"].replace(",", "") + (match["exponent"] or "")) / denominator
    return (value + int(match["whole"] or 0)) * (-1 if match["sign"] else 1)


def last_number(text: str) -> Fraction | None:
    matches = list(_NUMBER.finditer(_normalize_numbers(text)))
    return _evaluate_number(matches[-1]) if matches else None


def _parse_expected_number(answer: str) -> Fraction:
    """Parse a row's answer strictly: one number, with at most a label and a unit."""
    left_side, _, text = _normalize_numbers(stated_answer(answer)).rpartition("=")
    text = text.strip(_WRAPPER_CHARACTERS)
    if (
        (match := _NUMBER.search(text))
        and _LABEL.fullmatch(text[: match.start()])
        and _UNIT.fullmatch(text[match.end() :])
        and not (_MULTIPLIER.search(text) or _ALGEBRAIC_TERM.search(left_side))
        and (value := _evaluate_number(match)) is not None
    ):
        return value
    raise CourseError(
        f"The scorer `number` needs a number as the answer, such as -1234.5 or 3/4, not {answer[:60]!r}. "
        "Remove the spreadsheet's number format, or use `math` for expressions and `exact` for text."
    )


def number(reply: str, row: Row) -> float:
    """Compare the last number. "1,000" and "1000.0" are 1000; "120" and "-12" are not 12."""
    return float(_parse_expected_number(get_answer_text(row)) == last_number(final_answer(reply)))


# choice

CORRECT_LABEL = "correct_label"  # a row key that overrides an `answer` that is ambiguous within its row
_LABELS = [first + second for first in ("", *ascii_uppercase) for second in ascii_uppercase]
_OPTION_COLUMN = re.compile(r"(?i:(?:option|choice)[ _]?([a-z]))|([A-Z])")
_LABELLED_REPLY = re.compile(
    r"(?i:option |choice )?[(\[]?(\w{1,2})(?:(?:[)\].:,*]+\s*|\s+)(?:- )?(.*))?", re.DOTALL
)
# An uppercase token is a label, except the pronoun "I" and the article "A" at the start of a sentence.
_LABEL_TOKEN = re.compile(
    r"(?<![\w'])(?!I [a-z]|(?:^|(?<=[.!?:)]\s)|(?<=\n))A (?!(?:or|and|is|because|since) )[a-z])"
    r"([A-Z]{1,2}(?![\w'])|(?<=\()[a-z](?=\)))"
)
_NEGATED_LABEL = re.compile(r"(?i:(?:\bnot|n't)(?: be)? (?:option |choice )?)\(?[A-Z]\b")
_EXPLANATION = re.compile(r"\n\W*(?:explanation|reason(?:ing)?|rationale|justification)\**:", re.IGNORECASE)


class Options(NamedTuple):
    """The options of a multiple-choice row. Without any, `texts` is empty and every letter is a label."""

    labels: list[str]
    texts: list[str]
    numeric_labels: list[str]  # the dataset's own labels, if those are not letters, as in part of ARC
    has_integer_values: bool = False


def parse_options(row: Row) -> Options:
    """Read `choices` or `options`, or one column per option, in the layouts that public datasets use."""
    columns = {str(name).casefold(): value for name, value in row.items() if value is not None}
    values = columns.get("choices", columns.get("options"))
    if values is None:
        matches = filter(None, map(_OPTION_COLUMN.fullmatch, map(str, row)))
        by_label = {(match[1] or match[2]).upper(): row[match[0]] for match in matches}
        labels = list(takewhile(by_label.__contains__, ascii_uppercase))
        values = {label: by_label[label] for label in labels} if len(labels) > 1 else []
    original = values
    if isinstance(values, str):
        values = _parse_options_cell(values)
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, list) and values and all(isinstance(value, Mapping) for value in values):
        values = {key: [value.get(key) for value in values] for key in ("label", "text")}
    if isinstance(values, Mapping):
        if {"label", "text"} <= values.keys():
            values = dict(zip(values["label"], values["text"], strict=False))
        values = {str(label).upper(): value for label, value in values.items()}
    elif isinstance(values, list | tuple) and len(values) <= len(_LABELS):
        if not values:
            return Options(list(ascii_uppercase), [], [])
        values = dict(zip(_LABELS, values, strict=False))
    items = list(values.items()) if isinstance(values, dict) else []
    while items and items[-1][1] in (None, ""):  # padding, in a table whose rows differ in option count
        items.pop()
    if len(items) < 2 or any(isinstance(value, Mapping | list) for _, value in items):
        raise CourseError(
            f"`choices` must be a list of 2 to {len(_LABELS)} options, such as "
            f'["red", "green"], or a mapping from label to text, not {original!r:.60}.'
        )
    labels = [label for label, _ in items]
    texts = [str(value).strip() for _, value in items]
    numeric_labels = [] if all(map(str.isalpha, labels)) else labels
    labels = _LABELS[: len(texts)] if numeric_labels else labels
    # AQuA repeats each label in its option's text, as in "A)21".
    prefixes = [re.match(rf"(?i)(?:\(?{a} ?[.):]\s*)+", b) for a, b in zip(labels, texts, strict=True)]
    if all(prefixes):
        texts = [prefix.string[prefix.end() :] for prefix in filter(None, prefixes)]
    return Options(labels, texts, numeric_labels, all(type(value) is int for _, value in items))


def _parse_options_cell(cell: str) -> Any:
    """Parse a spreadsheet cell: a JSON or Python literal, or options separated by newlines or bars."""
    if not cell.startswith(("[", "{")):
        return cell.splitlines() if "\n" in cell else cell.split("|")
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell)
    return None


def is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def find_positional_index(answer: Any, options: Options) -> int | None:
    """Return the option index if `answer` is a label or a 0-based index."""
    for labels in (options.numeric_labels, options.labels):
        if str(answer) in labels:
            return labels.index(str(answer))
    return int(answer) if is_integer(answer) and 0 <= answer < len(options.texts) else None


def find_text_index(text: str, options: Options) -> int | None:
    """Return the index of the option that equals `text`, trying the strictest comparison first."""
    for normalize in (str.strip, _strip_wrappers, lambda value: _normalize_text(_strip_wrappers(value))):
        if (key := normalize(text)) in (keys := list(map(normalize, options.texts))):
            return keys.index(key)
    return None


def get_correct_index(row: Row, options: Options) -> int:
    answer = get_answer_text(row)
    index = find_positional_index(row.get(CORRECT_LABEL) or row["answer"], options)
    if index is None and (index := _find_chosen_index(answer, options)) is None:
        raise CourseError(
            "The scorer `choice` needs a letter, a 0-based index or one of the row's `choices` as the "
            f"answer, not {answer[:60]!r}. For other words, use `exact`."
        )
    return index


def _find_chosen_index(reply: str, options: Options) -> int | None:
    """Return the index of the option that `reply` names, or None if it names none or several."""
    labels = options.labels
    stated = stated_answer(reply)
    if stated in labels:
        return labels.index(stated)
    for text in (final_answer(reply), stated):
        if (index := find_text_index(text, options)) is not None:
            return index
    # An explanation after the answer often discusses the other options.
    head, *explanation = _EXPLANATION.split(stated, maxsplit=1)
    if explanation and (index := _find_chosen_index(head, options)) is not None:
        return index
    stated = _LATEX_TEXT.sub(r"\1", stated)
    for match in filter(None, map(_LABELLED_REPLY.fullmatch, (final_answer(reply), stated))):
        index = find_positional_index(match[1].upper(), options)
        if index is not None and not match[2]:
            return index
        # The reply is a label and an option's text, which must agree. "A cold front" is the article.
        text_index = find_text_index(match[2] or "", options)
        if index is not None and text_index is not None:
            if _normalize_text(options.texts[index]) == _normalize_text(options.texts[text_index]):
                return index
            if not match[0].startswith(("A ", "a ", "I ")):
                return None

    # Option texts are removed first, longest first, so that "Vitamin C" does not name the label C.
    mentioned = set()
    for text in sorted(options.texts, key=len, reverse=True):
        if (core := _strip_wrappers(text)) and core.upper() not in labels:
            pattern = r"\s+".join(map(re.escape, core.split()))
            stated, count = re.subn(rf"(?i)(?<![\w-])(?<!\d[.,/]){pattern}(?!\w|[.,/]\d)", "text", stated)
            mentioned |= {options.texts.index(text)} if count else set()
    tokens = map(str.upper, _LABEL_TOKEN.findall(_NEGATED_LABEL.sub("", stated)))
    named = {labels.index(token) for token in tokens if token in labels} or mentioned
    return named.pop() if len(named) == 1 else None


def choice(reply: str, row: Row) -> float:
    """Compare the option that the reply names, by label or text. Without options, the answer is a letter."""
    options = parse_options(row)
    correct_index = get_correct_index(row, options)
    if (index := _find_chosen_index(reply, options)) is None:
        return 0.0
    values = options.texts or options.labels  # options with identical text are equally correct
    return float(values[index] == values[correct_index])


# math

MATH_TIMEOUT_SECONDS = 10
_MAX_UNDELIMITED_LENGTH = 100  # longer prose is slow to parse as LaTeX, and is not an expression
_MATH_DELIMITER = re.compile(r"\\boxed|(?<!\\)\\[(\[]|(?<!\\)\$[^$]*[^$\\]\$")
_PROSE = re.compile(r"(?<![\\\w])[^\W\d]{2,}[:,]?\s+-?[\w\\($]|\d\s+[^\W\d]{2,}")
_TRAILING_LATEX = re.compile(r"(?<![\\\w])[^\W\d]{2,}:? (-?\d+ ?\\(?:sqrt|pi)\S*)\Z")  # as in "we get 3\pi"
_RECORD_TEXT = re.compile(r"""\[?\{\s*["']\w+["']\s*:""")
# faulthandler's watchdog thread ends the process without the GIL, so it also stops a long integer operation.
_MATH_WORKER_SOURCE = """
import faulthandler, json, logging, os, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
logging.disable(logging.WARNING)
responses, sys.stdout = sys.stdout, sys.stderr
from math_verify import parse, verify
null_file = open(os.devnull, "w")
print("ready", file=responses, flush=True)
for line in sys.stdin:
    expected, candidates, timeout = json.loads(line)
    faulthandler.dump_traceback_later(timeout, exit=True, file=null_file)
    # A parse ends with its source string. Reversed, equal strings match before any symbolic comparison.
    gold = parse(expected, parsing_timeout=None)[::-1]
    targets = (parse(text, parsing_timeout=None)[::-1] for text in candidates)
    is_equal = gold and any(verify(gold, target, timeout_seconds=None) for target in targets)
    faulthandler.cancel_dump_traceback_later()
    print("equal" if is_equal else "different" if gold else "unreadable", file=responses, flush=True)
"""


class _MathWorker:
    """Runs math-verify in a child process, because its own timeouts work only on a POSIX main thread."""

    def __init__(self) -> None:
        self.reset_state()
        atexit.register(self.stop_process)
        if hasattr(os, "register_at_fork"):  # a forked child must not share its parent's pipes or lock
            os.register_at_fork(after_in_child=self.reset_state)

    def reset_state(self) -> None:
        self.lock = threading.Lock()
        self.process: Any = None

    def start_process(self) -> None:
        self.stop_process()
        require("math_verify", "math")
        command = [sys.executable, "-P", "-c", _MATH_WORKER_SOURCE]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        if self.process.stdout.readline().strip() != "ready":
            raise CourseError(f"math-verify failed to start in a child process of {sys.executable}.")

    def stop_process(self) -> None:
        if self.process:
            self.process.kill()
            self.process.communicate()
            self.process = None

    def compare_answers(self, expected: str, candidates: list[str]) -> str:
        """Return "equal", "different", "unreadable" (for `expected`), or "" after a timeout."""
        with self.lock:
            result = ""
            try:
                if self.process is None or self.process.poll() is not None:
                    self.start_process()
                print(json.dumps([expected, candidates, MATH_TIMEOUT_SECONDS]), file=self.process.stdin)
                self.process.stdin.flush()
                result = self.process.stdout.readline().strip()
            finally:
                if not result:  # also after an interrupt, whose response the next request would read
                    self.stop_process()
            return result


_MATH_WORKER = _MathWorker()


def _get_math_candidates(text: str) -> list[str]:
    """Return the forms of `text` to give math-verify, which reads LaTeX only between delimiters."""
    text = _strip_thinking(text)
    tagged = text.rpartition("<answer>")[2].partition("</answer>")[0] if "<answer>" in text else text
    if "\\boxed" in text:
        return [tagged if "\\boxed" in tagged else text]
    marked = final_answer(text)
    statement = _ANSWER_PREFIX.split(marked)[-1]
    if _MATH_DELIMITER.search(statement):
        return [marked]
    expression = " ".join(stated_answer(text).split())
    delimited = "$" + re.sub(r"(?<!\\)\$", "", expression) + "$"
    if not _PROSE.search(_LATEX_TEXT.sub("", expression)):
        return [delimited]  # undelimited, "2\sqrt{19}" would be read as 2
    if match := _TRAILING_LATEX.search(expression[-_MAX_UNDELIMITED_LENGTH:]):
        return [f"${match[1]}$"]
    return [marked, delimited] if len(expression) <= _MAX_UNDELIMITED_LENGTH else [marked]


def math(reply: str, row: Row) -> float:
    """Accept any expression that math-verify finds equal, such as \\frac{1}{2} and 0.5."""
    answer = get_answer_text(row)
    expected = _get_math_candidates(answer)[-1]
    result = "unreadable"
    if not _RECORD_TEXT.match(answer):
        result = _MATH_WORKER.compare_answers(expected, _get_math_candidates(reply))
    if result == "unreadable":
        raise CourseError(f"The scorer `math` can't read the answer {answer[:60]!r}.")
    if not result:
        warnings.warn(
            f"math-verify did not finish within {MATH_TIMEOUT_SECONDS} s, so the reply {reply[-60:]!r} "
            f"scores 0 for the answer {answer[-60:]!r}.",
            stacklevel=2,
        )
    return float(result == "equal")


SCORERS: dict[str, Scorer] = {scorer.__name__: scorer for scorer in (number, exact, choice, math)}
