"""Three buildings on one feeder, and the balanced set of four themes."""

import json
from collections import Counter

import pytest
from grpo_course import (
    Episode,
    Reply,
    check_env,
    collect,
    evaluate,
    make_env,
    repeat,
    scripted,
    theme_table,
)
from grpo_course.core.curriculum import Curriculum
from grpo_course.training.state_pool import StatePool


def action(power, rate, **more):
    return json.dumps({"hvac_power_level": power, "thermal_charge_rate": rate, **more})


def test_buildings_take_turns_and_none_sees_what_the_others_decided():
    env = make_env("building", "feeder")
    busy, idle = (collect(env, repeat(*plan), [1])[0] for plan in ([action(1, 1)], [action(0, 0)]))
    assert [turn.prompt[:10] for turn in busy.turns] == ["building 1", "building 2", "building 3"] * 12
    assert [turn.prompt for turn in busy.turns[:3]] == [turn.prompt for turn in idle.turns[:3]]


def test_the_limit_is_on_the_total_and_costs_score():
    episode = Episode.start(make_env("building", "feeder"), 1)
    while not episode.done:
        episode.step(Reply(action(0.4, 1)))
    env = episode.env
    assert env.load_kw()[0] == pytest.approx(env.other_kw[0] + 3 * (20 + 30) / 2.5) and env.load_kw()[0] > 250
    assert env.score() < sum(building.score() for building in env.buildings) / 3


def test_a_reply_for_another_building_is_invalid():
    env = make_env("building", "feeder")
    assert env.step(action(0.3, 0, building_id=1)).valid
    assert "building 2's turn" in env.step(action(0.3, 0, building_id=1)).error


def test_the_heuristic_overloads_the_feeder_far_less_than_the_teacher():
    env = make_env("building", "feeder")
    report = evaluate(env, {n: scripted(env, n) for n in ("teacher", "heuristic")}, 10, "validation")
    over = {name: policy["metrics"]["hours over limit"] for name, policy in report["policies"].items()}
    assert over["heuristic"] < over["teacher"] / 2
    assert all(check.ok for check in check_env(env))


def test_the_previews_in_a_prompt_are_what_really_happens():
    env = make_env("building", "preview")
    env.reset(2)
    prompt = env.step(action(0.3, 1)).prompt
    for power in (0.3, 0.6, 0.9):
        fork = env.fork()
        word = fork.step(action(power, 0)).prompt.split()[-1]
        assert f"{power} {word} ${fork.state.cost - env.state.cost:.2f}" in prompt


def test_every_batch_has_one_prompt_from_each_theme_at_every_stage():
    env = make_env("building")
    curriculum, hardest = Curriculum(env, "fixed"), []
    theme_of = {task: theme for theme, tasks in env.themes.items() for task in tasks}
    for stage in range(3):
        curriculum.follow(stage, 3)
        pool = StatePool(curriculum)
        pool.fill(repeat(""), 4)
        for _ in range(30):
            batch = pool.borrow(4)
            assert Counter(theme_of[episode.env.task] for episode in batch) == dict.fromkeys(env.themes, 1)
            for episode in batch:
                pool.give_back(episode, Reply(""))
        hardest.append(batch[-1].env.task)
    assert hardest == ["cost", "comfort", "demand_response"]


def test_a_theme_of_several_tasks_gets_their_mean():
    envs = [make_env("building", task) for task in ("cost", "comfort", "preview")]
    reports = [evaluate(env, {"teacher": scripted(env, "teacher")}, 3) for env in envs]
    table = theme_table(reports, {"easy": ("cost", "comfort"), "ahead": ("preview",)}).teacher
    scores = [report["policies"]["teacher"]["score"] for report in reports]
    assert table["easy", "(all)"] == round(sum(scores[:2]) / 2, 2) and table["ahead", "preview"] == round(
        scores[2], 2
    )
