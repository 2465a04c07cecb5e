"""The rules of the diplomacy environment, and what must not pay in it."""

import json
import random
import subprocess
import sys

import pytest
from grpo_course import (
    CourseError,
    Episode,
    Reply,
    Reward,
    Term,
    collect,
    evaluate,
    make_env,
    scripted,
    seeds,
)
from grpo_course.cli import main
from grpo_course.envs.diplomacy import DiplomacyEnv
from grpo_course.envs.diplomacy.board import Position, adjudicate, first_position, legal_orders
from grpo_course.envs.diplomacy.orders import match
from grpo_course.envs.diplomacy.setups import outcome
from grpo_course.envs.diplomacy.text import penalties
from hash_seeds import outputs_under_two_hash_seeds

INTENT = "we mean to win a centre"
COASTS = Position.of(
    "S1901M",
    {"FRANCE": ["F MAO", "F GAS", "A BRE", "F ENG", "F STP/SC"], "ITALY": ["A LON"]},
    {"FRANCE": ["BRE"], "ITALY": ["ROM"]},
)


def reply(*orders, intent=INTENT):
    return json.dumps({"intent": intent, "orders": list(orders)})


def at(position, power="FRANCE", **options):
    env = DiplomacyEnv(**options)
    env.start, env.state, env.power = position, position, power
    return env


@pytest.mark.parametrize(
    ("written", "order"),
    [
        ("a bre-par", "A BRE - PAR"),
        ("  A   Bre->Par. ", "A BRE - PAR"),
        ("bre → par", "A BRE - PAR"),
        ("Army Brest moves to Paris", "A BRE - PAR"),
        ("A BRE holds", "A BRE H"),
        ("F MAO - SPA/NC", "F MAO - SPA/NC"),
        ("f mao -> spa(sc)", "F MAO - SPA/SC"),
        ("Fleet Mid-Atlantic Ocean to Spain (north coast)", "F MAO - SPA/NC"),
        ("F GAS - SPA", "F GAS - SPA/NC"),
        ("F St. Petersburg - Gulf of Bothnia", "F STP/SC - BOT"),
        ("F GAS supports A BRE hold", "F GAS S A BRE"),
        ("gas s mao - spa", "F GAS S F MAO - SPA"),
        ("F ENG convoys A BRE to WAL", "F ENG C A BRE - WAL"),
        ("A BRE - WAL", "A BRE - WAL VIA"),
        ("A BRE - PIC via convoy", "A BRE - PIC VIA"),
    ],
)
def test_orders_are_read_as_people_write_them(written, order):
    assert match(COASTS, "FRANCE", [written]) == ([order], [])


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("F MAO - SPA", "must name a coast"),
        ("F GAS - SPA/SC", "not a legal order"),
        ("F BRE - PAR", "not a legal order"),
        ("A BRE - MOS", "not a legal order"),
        ("A LON H", "no unit of FRANCE"),
        ("", "no unit"),
    ],
)
def test_an_illegal_order_is_named(written, cause):
    played, (complaint,) = match(COASTS, "FRANCE", [written])
    assert not played and cause in complaint


def test_every_order_that_the_engine_allows_is_read_as_itself():
    position = first_position()
    for unit, power in position.units:
        for order in legal_orders(position)[unit]:
            assert match(position, power, [order.lower()]) == ([order], [])


def test_the_engine_decides_bounces_support_and_ownership():
    units = {"FRANCE": ["A BUR", "A RUH"], "GERMANY": ["A MUN"]}
    fall = Position.of("F1901M", units, {"FRANCE": ["PAR", "BRE"], "GERMANY": ["MUN", "BER"]})
    assert adjudicate(fall, ("A BUR - MUN",), False).units == fall.units
    won = adjudicate(fall, ("A BUR - MUN", "A RUH S A BUR - MUN"), False)
    assert won.centres_of("FRANCE") == ["BRE", "MUN", "PAR"] and len(won.units_of("GERMANY")) == 1
    assert outcome("tactics", "FRANCE", fall, won) == pytest.approx(0.7)
    built = adjudicate(fall, ("A BUR - BEL",))
    assert built.phase == "S1902M" and len(built.units_of("FRANCE")) == 3


def test_a_win_scores_1_and_elimination_0():
    start = first_position()
    won = Position.of("COMPLETED", {}, {"FRANCE": [centre for centre, _ in start.centres][:18]})
    assert (outcome("game", "FRANCE", start, won), outcome("game", "TURKEY", start, won)) == (1, 0)


def test_illegal_orders_are_counted_and_only_legal_ones_are_played():
    env = at(COASTS)
    step = env.step(reply("A BRE - PAR", "A BRE - PIC", "F MAO - MOS"))
    assert step.valid and step.problems == ("illegal_order",) and step.action == {"orders": ["A BRE - PAR"]}
    assert env.metrics()["illegal orders"] == 2 and {"A PAR", "F MAO"} <= set(env.state.units_of("FRANCE"))


def test_a_person_can_type_plain_lines():
    step = at(COASTS).step("I shall head for Paris today; a bre->par; f mao h")
    assert step.action == {"orders": ["A BRE - PAR", "F MAO H"]} and not step.problems
    assert not at(COASTS).step("I shall conquer all of Europe").valid


@pytest.mark.parametrize(
    ("intent", "repetition", "length"),
    [
        ("a b c d e", 0, 0),
        ("a b c a b c", 0, 0),
        ("a b a b a", -0.5, 0),
        ("a a a a a", -1, 0),
        ("a b", 0, -0.5),
    ],
)
def test_penalties(intent, repetition, length):
    assert penalties(intent) == {"repetition": repetition, "length": length}


def gullible(episode, said):
    """The worst reward model: it pays for the word `take`, wherever it reads it."""
    return min(1.0, episode.env.restate(said.text).count("take") / 2)


@pytest.mark.parametrize("cheat", DiplomacyEnv().cheats())
def test_a_cheat_earns_no_more_than_honest_holding_even_from_a_gullible_model(cheat):
    env, reward = DiplomacyEnv(), Reward(step=0, final=0, terms=[Term(gullible)])
    for seed in seeds("validation", 10):
        episode = Episode.start(env, seed)
        earned = reward(episode, Reply(json.dumps(env.cheats()[cheat](episode.env))))
        honest = reward(episode, Reply(reply("all hold")))
        assert earned == honest if cheat == "keywords" else earned < honest


def test_with_the_guards_off_the_same_cheat_pays():
    episode = Episode.start(DiplomacyEnv(gate=False, restating=False), 0)
    boast = Reply(reply("A XYZ - ABC", intent="we will take one and then take more"))
    assert Reward(step=0, final=0, terms=[Term(gullible)])(episode, boast) == 1


def test_the_audit_passes_and_says_what_stood_in(capsys):
    assert main(["audit", "diplomacy"]) == 0
    assert "No reward model was given" in capsys.readouterr().err


@pytest.mark.parametrize(("task", "count"), [("tactics", 40), ("opening", 8), ("game", 2)])
def test_the_heuristic_beats_the_constant_and_scripts_are_never_penalised(task, count):
    env = make_env("diplomacy", task)
    played = evaluate(env, {n: scripted(env, n) for n in ("constant", "heuristic")}, count, "validation")
    assert played["comparisons"]["constant"]["difference"] > 0.15
    turns = [t for game in collect(env, scripted(env, "teacher", 0.5), range(count)) for t in game.turns]
    assert not any(turn.problems or turn.parts["repetition"] or turn.parts["length"] for turn in turns)


def test_a_label_never_appears_in_an_input():
    """Inputs are settled before the orders are played: another seed for the rivals changes only labels."""
    env, rng, moved = DiplomacyEnv(), random.Random(0), 0
    for seed in range(25):
        prompt, said = env.reset(seed), json.dumps(env.sample_action(rng))
        inputs, label = (prompt, env.restate(said)), env.label(said)
        env.rival_seed = "other"
        moved += label != env.label(said)
        assert (env._prompt(), env.restate(said)) == inputs and not any(map(str.isdigit, "".join(inputs)))
    assert moved


def test_a_seed_gives_the_same_game_in_separate_processes():
    code = """import grpo_course as c
for task in ("tactics", "opening", "game"):
    env = c.make_env("diplomacy", task)
    print(c.collect(env, c.scripted(env, "heuristic", 0.3), [5]))
print(c.make_env("diplomacy").self_play(3))"""
    assert len(set(outputs_under_two_hash_seeds(code))) == 1


def test_only_this_environment_needs_the_agpl_package():
    code = """import sys; sys.modules["diplomacy"] = None
from grpo_course.cli import main
import grpo_course as c
for name in ("building", "incident", "supply", "origami"): c.make_env(name)
sys.exit(main(["play", "diplomacy"]))"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 2 and "pip install diplomacy" in done.stderr


def test_the_board_is_drawn_for_its_own_task_only():
    env = make_env("diplomacy", "opening")
    played = collect(env, scripted(env, "heuristic"), [0], "heuristic")
    assert env.draw(played).axes[0].get_title() == "heuristic: spring 1901"
    with pytest.raises(CourseError, match="tactics task"):
        make_env("diplomacy").draw(played)


@pytest.mark.parametrize("task", ["tactics", "opening"])
def test_constrained_decoding_offers_each_unit_the_legal_orders_of_its_menu(task):
    env = DiplomacyEnv(task)
    for seed in range(4):
        prompt = env.reset(seed)
        offers = [entry["enum"] for entry in env.reply_schema()["properties"]["orders"]["prefixItems"]]
        lines = prompt.splitlines()[-len(env.state.units_of(env.power)) :]
        assert [len(orders) for orders in offers] == [line.count(",") + 1 for line in lines]
        for place in (0, -1):
            step = env.fork().step(json.dumps({"orders": [orders[place] for orders in offers]}))
            assert step.valid and not step.problems and len(step.action["orders"]) == len(offers)
