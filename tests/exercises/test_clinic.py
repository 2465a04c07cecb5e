"""Each of lesson 16's runs shows the symptom that the lesson names."""

import pytest
from grpo_course import CourseError
from grpo_course.exercises import clinic, toy


def test_no_test_prompt_is_trained_on():
    train, test = ({row["prompt"] for row in toy.rows(split)} for split in ("train", "test"))
    assert (len(train), len(test), train & test) == (800, 200, set())


@pytest.mark.parametrize(
    ("name", "symptom"),
    [
        ("healthy", lambda log, right: right > 0.85),
        ("A", lambda log, right: log.reward.tail(5).mean() > 0.85 and right < 0.6),
        ("B", lambda log, right: log.frac_reward_zero_std.min() == 1 and log.reward.max() == 0),
        ("C", lambda log, right: log.reward.iloc[0] > 0.6 and right < 0.7),
        ("D", lambda log, right: log.entropy.tail(5).mean() < 0.1 and right < 0.5),
        ("E", lambda log, right: log["completions/clipped_ratio"].mean() > 0.9 and right < 0.8),
    ],
)
def test_a_case_has_its_symptom(name, symptom):
    run = clinic.admit(name).run
    assert symptom(run.log, run.accuracy)


def test_an_unknown_case_is_named():
    with pytest.raises(CourseError, match="no case 'F'"):
        clinic.admit("F")
