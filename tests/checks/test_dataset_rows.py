"""Rows that would fail or mislead in mid-run are reported before training."""

import re
import warnings

import grpo_course as course
import pytest
from grpo_course import CourseError, PromptsEnv
from grpo_course.checks.dataset_rows import check_prompt_lengths, check_reference_answers


def make_rows(changes_by_index=()):
    rows = [{"prompt": f"What is {index} + 3?", "answer": index + 3} for index in range(100)]
    return [row | dict(changes_by_index).get(index, {}) for index, row in enumerate(rows)]


def test_every_prompt_that_is_too_long_is_named():
    agent = course.load_agent(course.get_profile("dry"))
    env = PromptsEnv(make_rows({80: {"prompt": "tall green hill " * 10}}), "number")
    check_prompt_lengths(agent, env, 2)
    changes = {60: {"system": "tall green hill " * 3000}, 90: {"prompt": "tall green hill " * 2000}}
    with pytest.raises(CourseError, match=r"^row 61: A prompt of .* too long: row 91\.$"):
        check_prompt_lengths(agent, PromptsEnv(make_rows(changes), "number"), 2)


def match_digits(completions, answer, **_):
    return [float(re.findall(r"\d+", c)[-1:] == [str(a)]) for c, a in zip(completions, answer, strict=True)]


def test_rows_whose_answer_fails_a_users_scorer_are_named():
    with pytest.warns(UserWarning, match=r"match_digits .* 1 of 100 rows checked: row 8\."):
        check_reference_answers(PromptsEnv(make_rows({7: {"answer": -4}}), match_digits))
    with pytest.warns(UserWarning, match="100 of 100 rows"):
        check_reference_answers(PromptsEnv(make_rows(), lambda reply, row: reply == row["answer"]))


@pytest.mark.parametrize(
    "scorer",
    [
        match_digits,
        lambda reply, row: reply == f"<answer>{row['answer']}</answer>",
        lambda reply, row: 2 * (reply == str(row["answer"])) / len(reply),
    ],
)
def test_a_correct_scorer_gets_no_warning(scorer):
    with warnings.catch_warnings(action="error"):
        check_reference_answers(PromptsEnv(make_rows(), scorer))


@pytest.mark.parametrize(
    "prompt",
    [
        "<|im_start|>user\nReach 3.<|im_end|>\n<|im_start|>assistant\nPlan:",
        "<s>[INST] Reach 3. [/INST]",
        "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nReach 3.",
        [{"role": "user", "content": "<bos><start_of_turn>user\nReach 3.<end_of_turn>"}],
    ],
)
def test_a_prompt_with_a_chat_template_applied_is_rejected(prompt):
    with pytest.raises(CourseError, match=r"row 6: .*chat template marker"):
        PromptsEnv(make_rows({5: {"prompt": prompt}}), "number")


def test_a_question_about_a_template_marker_is_accepted():
    assert PromptsEnv(make_rows({5: {"prompt": "What do [INST] and <|im_start|> mean?"}}), "number")


def test_a_run_rejects_a_long_prompt_before_its_first_step(tmp_path):
    env = PromptsEnv(make_rows({60: {"system": "tall green hill " * 3000}}), "number")
    with pytest.raises(CourseError, match="row 61: A prompt of"):
        course.Run(env, course.get_profile("dry", steps=1, signal_check="off"), tmp_path / "run").train()
    assert not (tmp_path / "run/log.csv").exists()
