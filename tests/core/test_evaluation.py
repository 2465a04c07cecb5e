import numpy as np
import pytest
from grpo_course import (
    CourseError,
    bootstrap,
    collect,
    evaluate,
    from_script,
    make_env,
    paired,
    repeat,
    scripted,
)
from grpo_course.core.evaluation import make_report

ENV = make_env("building")


def test_the_interval_matches_the_normal_one_on_normal_data():
    data = np.random.default_rng(1).normal(0.5, 0.1, 400)
    mean, low, high = bootstrap(data)
    half = 1.96 * data.std() / 20
    assert (mean, low, high) == pytest.approx((data.mean(), data.mean() - half, data.mean() + half), abs=5e-4)


def test_pairing_finds_a_lead_that_separate_intervals_hide():
    hardness = np.random.default_rng(0).uniform(0, 0.9, 30)
    assert bootstrap(hardness + 0.02).low < bootstrap(hardness).high
    assert paired(hardness + 0.02, hardness) == pytest.approx((0.02, 0.02, 0.02))


def test_different_episodes_are_never_compared():
    with pytest.raises(CourseError, match="same task and seeds"):
        make_report({"a": collect(ENV, repeat(""), [1]), "b": collect(ENV, repeat(""), [2])})
    with pytest.raises(CourseError, match="same episodes"):
        paired([1, 2], [1])


def test_validity_and_problems_are_counted_apart_from_the_score():
    idle = '{"hvac_power_level": 0, "thermal_charge_rate": 0}'
    policies = evaluate(ENV, {"idle": repeat(idle), "half": repeat(f"ok {idle}", "{}")}, 3)["policies"]
    assert policies["idle"]["scores"] == policies["half"]["scores"]
    assert (policies["idle"]["valid_rate"], policies["half"]["valid_rate"]) == (1, 0.5)
    assert policies["half"]["problems"] == {"extra_text": 18, "missing_field": 18}
    assert (policies["idle"]["distinct_actions"], policies["idle"]["top_action_share"]) == (1, 1)


def test_behaviour_differences_find_a_planted_change():
    teacher = ENV.scripts()["teacher"]
    changed = from_script(
        lambda env: teacher(env) | ({"hvac_power_level": 0.9} if env.readings().room == "warm" else {})
    )
    report = evaluate(ENV, {"old": from_script(teacher), "new": changed}, 10)
    expected = 'When the prompt says "warm", hvac_power_level averages 0.90 (old: 0.30).'
    assert report["comparisons"]["old"]["behaviour"][0] == expected


def test_a_pass_needs_every_rival_beaten_on_enough_episodes():
    weak, strong = scripted(ENV, "random"), scripted(ENV, "heuristic")
    rivals = dict.fromkeys(["constant", "teacher", "warm_start", "imitation"], weak) | {"heuristic": strong}

    def verdict(policies, episodes=30):
        return evaluate(ENV, policies | {"trained": strong}, episodes)["verdict"]

    assert verdict(rivals) == {"passed": True, "not_beaten": [], "not_run": [], "gap_closed": 1}
    assert not verdict(rivals, 29)["passed"]
    tied = verdict(rivals | {"teacher": strong})
    assert (tied["passed"], tied["not_beaten"]) == (False, ["teacher"])
    assert verdict(rivals | {"imitation": strong})["passed"]
    assert not verdict({"constant": weak})["passed"]
