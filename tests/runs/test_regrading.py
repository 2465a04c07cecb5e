"""Every score in a report comes from the current code and arguments."""

import importlib
import sys

import grpo_course as course
import pytest
from grpo_course.runs.final_test import REGRADED_WARNING
from toy import Lamp

PROFILE = course.get_profile("dry", steps=1, test_episodes=4, max_reply_tokens=12, signal_check="off")
ROWS = [{"prompt": f"What is {n} + 1?", "answer": n + 1} for n in range(60)]
ENV_SOURCE = """
from toy import Lamp

class Edited(Lamp):
    def __init__(self, level=0):
        super().__init__()

    def score(self):
        return 0.25
"""


def get_scores(report):
    return {name: policy["score"] for name, policy in report["policies"].items()}


@pytest.mark.parametrize("steps", [1, 2])
def test_change_that_no_digest_covers_updates_every_score(steps, tmp_path):
    rules = {"score": 0.0}
    env = course.PromptsEnv(ROWS, lambda completions, **kwargs: [rules["score"]] * len(completions))
    assert set(get_scores(course.Run(env, PROFILE, tmp_path).evaluate()).values()) == {0}
    rules["score"] = 1.0
    report = course.Run(env, PROFILE.but(steps=steps), tmp_path).evaluate()
    assert set(get_scores(report).values()) == {1} and REGRADED_WARNING in report["warnings"]
    assert report["pass_at"]["base"]["1"] == 1


def test_unchanged_run_reuses_replies_and_only_an_extension_is_a_new_test(tmp_path, monkeypatch):
    first = course.Run(Lamp(), PROFILE, tmp_path).evaluate()
    with monkeypatch.context() as patch:
        patch.setattr("grpo_course.runs.stages.load_agent", None)
        second = course.Run(Lamp(), PROFILE, tmp_path).evaluate()
    assert second["policies"] == first["policies"] and second["test_number"] == first["test_number"] == 1
    for _ in range(2):
        assert course.Run(Lamp(), PROFILE.but(steps=2), tmp_path).evaluate()["test_number"] == 2


def test_changed_env_arg_is_refused(tmp_path):
    (file := tmp_path / "edited.py").write_text(ENV_SOURCE)
    course.Run(course.make_env(f"{file}:Edited", level=1), PROFILE, tmp_path / "run").train()
    with pytest.raises(course.CourseError, match="--env-arg value changed"):
        course.Run(course.make_env(f"{file}:Edited", level=2), PROFILE, tmp_path / "run")


@pytest.mark.parametrize("imported", [False, True])
def test_class_loaded_before_an_edit_is_refused(imported, tmp_path, monkeypatch):
    (file := tmp_path / "edited_env.py").write_text(ENV_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    env = importlib.import_module("edited_env").Edited() if imported else course.make_env(f"{file}:Edited")
    try:
        file.write_text(f"# A comment is not an edit.\n{ENV_SOURCE}")
        course.Run(env, PROFILE, tmp_path / "run")
        file.write_text(ENV_SOURCE.replace("0.25", "0.75"))
        with pytest.raises(course.CourseError, match="was edited after Edited was loaded"):
            course.Run(env, PROFILE, tmp_path / "run")
    finally:
        sys.modules.pop("edited_env", None)
