"""Widgets respond, have a still form, and never let a model's text become markup or a formula."""

import csv

import pytest
from grpo_course import (
    CourseError,
    Episode,
    Reward,
    advantage_widget,
    collect,
    episodes_widget,
    make_env,
    play_widget,
    repeat,
    reward_widget,
    save_csv,
    scripted,
)
from grpo_course.envs import BUILT_IN

MARKUP = "</pre><script>alert(1)</script>"
GOOD = '{"hvac_power_level": 0.3, "thermal_charge_rate": 1}'


def shown(panel):
    return "".join(column.value for column in panel.columns)


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_environment_can_be_played_to_its_end_and_begun_again(name):
    panel = play_widget(make_env(name), 1)
    first = shown(panel)
    assert "Turn 1" in first and all(column.value in panel.still for column in panel.columns)
    for _ in range(40):
        panel.controls["play"].click()
    assert "Over. Score:" in shown(panel)
    panel.controls["restart"].click()
    assert shown(panel) == first


def test_a_typed_reply_is_played_all_day_even_where_it_equals_the_example():
    env, reply = make_env("building"), '{"hvac_power_level": 0.3, "thermal_charge_rate": 0}'
    panel = play_widget(env, 7)
    panel.controls["reply"].value = reply
    for _ in range(12):
        panel.controls["play"].click()
    assert panel.controls["reply"].value == reply and panel.controls["play"].disabled
    assert f"Score: {collect(env, repeat(reply), [7])[0].score:.2f}" in shown(panel)
    assert "bill in dollars" in shown(panel)


def test_raising_every_reward_alike_changes_no_advantage():
    panel = advantage_widget([0.2, 0.5, 0.6, 0.9])
    for slider in panel.controls.values():
        slider.value += 0.3
    assert "+1.20          +0.35            +1.21" in shown(panel)


def test_a_typed_reply_shows_its_reward_in_parts():
    episode = Episode.start(make_env("building"), 0)
    panel = reward_widget(episode, Reward(), GOOD)
    assert "format        +0.000" in shown(panel) and "comfort" in shown(panel)
    panel.controls["reply"].value = f"Sure! {GOOD}"
    assert "format        -1.000" in shown(panel) and "extra_text" in shown(panel) and not episode.turns


def test_advantages_follow_the_sliders():
    panel = advantage_widget([0.0, 1.0])
    assert "-0.71" in shown(panel) and "+0.71" in shown(panel)
    panel.controls["reply 1"].value = 1.0
    assert "#" not in shown(panel) and shown(panel).count("+0.00") == 4


def test_episodes_of_unequal_length_are_stepped_through():
    env = make_env("incident")
    slow, quick = (collect(env, policy, [1, 2]) for policy in (repeat(""), scripted(env, "heuristic")))
    panel = episodes_widget(slow, quick)
    panel.controls["episode"].value, panel.controls["turn"].value = 2, panel.controls["turn"].max
    assert "seed 2" in panel.columns[0].value and "It ended after" in panel.columns[1].value
    with pytest.raises(CourseError, match="same seeds"):
        episodes_widget(slow, quick[:1])


def test_a_models_text_is_never_markup():
    env = make_env("building")
    played, playing = collect(env, repeat(MARKUP), [0], MARKUP), play_widget(env)
    playing.controls["reply"].value = MARKUP
    playing.controls["play"].click()
    for panel in (
        playing,
        episodes_widget(played, played),
        reward_widget(Episode.start(env, 0), Reward(), MARKUP),
    ):
        assert "&lt;script&gt;" in shown(panel) and "<script>" not in shown(panel) + panel.still


def test_a_models_text_is_never_a_formula(tmp_path):
    replies = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\tx", 'a,"b"\nc é']
    save_csv(collect(make_env("building"), repeat(*replies), [0]), tmp_path / "turns.csv")
    with (tmp_path / "turns.csv").open(encoding="utf-8-sig", newline="") as file:
        read = [row["reply"] for row in csv.DictReader(file)]
    assert read[:7] == [f"'{reply}" for reply in replies[:6]] + replies[6:]
