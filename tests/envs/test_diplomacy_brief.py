"""A word for each unit plays the same game as the orders that it stands for."""

import json
from itertools import product
from statistics import fmean

import pytest
from grpo_course import CourseError, collect, scripted
from grpo_course.envs.diplomacy import DiplomacyEnv
from grpo_course.envs.diplomacy.players import menus


def offers(env):
    return list(menus(env.state, env.power).values())


@pytest.mark.parametrize("seed", range(5))
def test_every_word_on_offer_plays_as_its_order_and_is_restated_alike(seed):
    brief, full = DiplomacyEnv(brief=True), DiplomacyEnv()
    assert brief.reset(seed) == full.reset(seed)
    allowed = [item["enum"] for item in brief.reply_schema()["properties"]["do"]["prefixItems"]]
    for words in product(*allowed):
        short = json.dumps({"do": words})
        long = json.dumps({"orders": list(map(dict.get, offers(full), words))})
        one, other = brief.fork().step(short), full.fork().step(long)
        assert (one.prompt, one.action, one.problems) == (other.prompt, other.action, ())
        assert one.parts["length"] == one.parts["repetition"] == 0
        assert brief.restate(short) == full.restate(long)


@pytest.mark.parametrize("words", [["hold", "dance"], ["Hold ", "hold", "hold"]])
def test_a_word_that_is_not_on_offer_is_an_illegal_order(words):
    env = DiplomacyEnv(brief=True)
    assert env.step(json.dumps({"do": words})).problems == ("illegal_order",)
    assert env.metrics()["illegal orders"] == 1


def test_what_is_said_reaches_the_reward_model_only_without_restating():
    guarded, open_to_it = DiplomacyEnv(brief=True), DiplomacyEnv(brief=True, restating=False)
    assert list(guarded.reply_schema()["properties"]) == ["do"]
    assert list(open_to_it.reply_schema()["properties"]) == ["say", "do"]
    claim = [next(iter(menu)) for menu in offers(guarded)]
    boast = json.dumps({"say": claim, "do": ["hold", "hold"]})
    assert "hold" not in open_to_it.restate(boast) and guarded.restate(boast).count("will hold") == 2
    assert guarded.step(boast).prompt == open_to_it.step(boast).prompt


def test_the_constant_may_use_the_words_too():
    scores = [
        fmean(game.score for game in collect(env, scripted(env, "constant"), range(20)))
        for env in (DiplomacyEnv(), DiplomacyEnv(brief=True))
    ]
    assert scores[1] > scores[0] + 0.1


def test_another_task_keeps_the_words():
    env = DiplomacyEnv(brief=True).for_task("opening")
    assert env.system_prompt == DiplomacyEnv(brief=True).system_prompt != DiplomacyEnv().system_prompt
    assert env.step(json.dumps({"do": ["hold"] * len(offers(env))})).problems == ()


def test_words_need_a_position_and_a_true_or_false():
    with pytest.raises(CourseError, match="no offers"):
        DiplomacyEnv(brief=True).on_states(["a state"], lambda state, said: 0.5)
    with pytest.raises(CourseError, match="true or false"):
        DiplomacyEnv(brief="no")
