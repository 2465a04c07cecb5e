import json
import runpy
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from grpo_course import CourseError, Profile, get_profile
from grpo_course.cli import _parser
from grpo_course.cli.options import chosen_profile
from grpo_course.settings.profiles import SETTINGS
from grpo_course.settings.recipes import VERSION_1

ROOT = Path(__file__).parents[2]


def asked(*flags):
    return chosen_profile(_parser().parse_args(["run", "building", "--out", "unused", *flags]))


def test_the_reference_is_what_the_declarations_say():
    tool = runpy.run_path(str(ROOT / "tools/write_settings.py"))
    assert tool["page"]() == tool["PAGE"].read_text(encoding="utf-8"), "Run tools/write_settings.py."


def test_a_stored_run_has_a_value_for_every_setting():
    assert set(VERSION_1) == set(SETTINGS)


@pytest.mark.parametrize("name", [name for name, own in SETTINGS.items() if own.flag])
def test_a_flag_a_variable_and_set_agree(name, monkeypatch):
    own, also = SETTINGS[name], "--set=learned_weight=0.5"
    text = own.choices[0] if own.choices else "3"
    by_flag, by_set = asked(own.flag, text, also), asked(f"--set={name}={text}", also)
    monkeypatch.setenv(f"GRPO_COURSE_{name.upper()}", text)
    assert by_flag == by_set == asked(also) and getattr(by_flag, name) == own.read(text) != own.default


def test_settings_are_checked_together_only_once_all_are_applied(monkeypatch):
    monkeypatch.setenv("GRPO_COURSE_REWARD_MODEL", "judge")
    assert get_profile("cpu", learned_weight=0.5).reward_model == "judge"
    with pytest.raises(CourseError, match="no effect while learned_weight is 0"):
        get_profile("cpu")


def test_a_bad_variable_is_named_as_one(monkeypatch):
    monkeypatch.setenv("GRPO_COURSE_NOISE", "2")
    with pytest.raises(CourseError, match="environment variables: noise must be from 0 to 1"):
        get_profile("cpu")


@pytest.mark.parametrize(
    "name", [name for name, own in SETTINGS.items() if type(own.default) in (int, float)]
)
def test_no_number_may_be_negative_or_text(name):
    for value in (-1, "1", float("nan")):
        with pytest.raises(CourseError, match=name):
            Profile(**{name: value})


def test_numpys_numbers_are_taken_as_pythons():
    given = {"learning_rate": np.float64(0.5), "steps": np.int64(3), "whitening": np.False_}
    profile = get_profile("cpu", **given, trl={"epsilon": np.float32(0.25)})
    assert profile == get_profile("cpu", learning_rate=0.5, steps=3, whitening=False, trl={"epsilon": 0.25})
    assert json.loads(json.dumps(asdict(profile)))["trl"] == {"epsilon": 0.25}
