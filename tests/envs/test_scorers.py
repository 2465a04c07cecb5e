"""The ready scorers find the answer in a reply, and pay only for the right one."""

import pytest
from grpo_course import CourseError
from grpo_course.envs.scorers import choice, exact, math, number


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (
            12,
            ["12", "It is 12.", "12.0", "5+7=12", r"\boxed{12}, as 3 * 4", "20-12", "$12"],
            ["120", "-12", "1.2"],
        ),
        (
            12,
            ["<answer>12</answer> 3", "<think>13</think>12"],
            ["112", "12.5", "12 or 13", "", "<think>12</think>"],
        ),
        ("1,000", ["1000", "1,000.", r"\boxed{1{,}000}", "1e3"], ["1", "1,0000", "100", "11,000"]),
        (-12, ["-12", "x = \N{MINUS SIGN}12", "(-12)"], ["12", "20-12"]),
        (0.5, [".5", "1/2", r"\boxed{\frac{1}{2}}", "0.50"], ["5", "1/0", "2"]),
        ("48 + 24 = 72\n#### 72", ["72"], ["24", "9" * 99_000]),
    ],
)
def test_number(answer, right, wrong):
    assert [number(reply, {"answer": answer}) for reply in right + wrong] == [1] * len(right) + [0] * len(
        wrong
    )


def test_exact():
    row = {"answer": "New York"}
    assert all(
        exact(r, row) for r in ["new  york", "The answer is: New York.", '"New York"', r"\boxed{New York}"]
    )
    assert not any(exact(r, row) for r in ["York", "not New York", "New York or Boston", ""])


@pytest.mark.parametrize("answer", ["B", "b", "green", 1])
def test_choice(answer):
    row = {"answer": answer, "choices": ["red", "green", "blue"]}
    assert all(
        choice(r, row)
        for r in ["B", "(b)", "B) green", "The answer is B.", "A good guess is B", "It is green"]
    )
    assert not any(choice(r, row) for r in ["A", "A or B", "red or green", "Blue", "", "AB"])


def test_math():
    row = {"answer": r"\frac{1}{2}"}
    assert all(math(reply, row) for reply in ["0.5", r"So we get \boxed{\frac{2}{4}}.", "The answer is 1/2"])
    assert not any(math(reply, row) for reply in ["2", "no idea", "-0.5"])
    assert [math(reply, {"answer": 12}) for reply in ("12", "120", "-12")] == [1, 0, 0]
    assert math("It is 1,000", {"answer": "1000"}) and math("1 + x", {"answer": "x+1"})


def test_a_row_that_a_scorer_cannot_use_is_named():
    with pytest.raises(CourseError, match="has only: prompt, solution"):
        exact("x", {"prompt": "?", "solution": "x"})
    with pytest.raises(CourseError, match="needs a number"):
        number("1", {"answer": "one"})
    with pytest.raises(CourseError, match="use `exact`"):
        choice("yes", {"answer": "yes"})
