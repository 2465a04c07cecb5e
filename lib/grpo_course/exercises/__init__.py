"""Instant checks for the lessons' exercises. Each exercise's text, hint and answer stand in its lesson."""

from grpo_course.exercises import core_lessons, later_lessons, trl_lessons
from grpo_course.exercises.checking import Answer, Check, Verdict, judge
from grpo_course.support.errors import CourseError

CHECKS = core_lessons.CHECKS | later_lessons.CHECKS | trl_lessons.CHECKS


def every_check() -> dict[str, Check]:
    """With those that need torch, which the lessons without a model never load."""
    from grpo_course.exercises import pytorch_lessons

    return CHECKS | pytorch_lessons.CHECKS


def check_answer(answer: Answer) -> Verdict:
    """Check a function against the exercise of its name. A wrong one never raises, so Run All goes on."""
    name = getattr(answer, "__name__", "")
    if not (check := CHECKS.get(name) or every_check().get(name)):
        raise CourseError(
            f"No exercise is called {name!r}. Pass the function itself, with the name it was given."
        )
    return judge(check, answer)
