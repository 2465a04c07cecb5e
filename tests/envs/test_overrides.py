"""A subclass of a built-in environment gets what it wrote, on every path and on every task."""

import json
import random
from dataclasses import replace

import pytest
from grpo_course import Parsed, collect, from_script, make_env, scripted
from grpo_course.envs.building import BuildingEnv
from grpo_course.envs.building.feeder import FeederEnv
from grpo_course.envs.diplomacy import DiplomacyEnv
from grpo_course.envs.diplomacy.states_env import StatesEnv
from grpo_course.envs.diplomacy.text import Said, hear
from grpo_course.envs.incident import IncidentEnv
from grpo_course.envs.incident.commands import read
from grpo_course.envs.origami import OrigamiEnv
from grpo_course.envs.supply import SupplyEnv
from pydantic import create_model

KINDS = [BuildingEnv, IncidentEnv, SupplyEnv, OrigamiEnv, DiplomacyEnv]
CASES = [*((kind, None) for kind in KINDS), (BuildingEnv, "feeder"), (OrigamiEnv, "triangle")]
STATES = [f"state {number}" for number in range(60)]


def good_reply(env):
    return json.dumps(env.scripts()["heuristic"](env))


def backwards(kind):
    """Reading a reply twice would undo this, so it also shows that none is."""

    class Backwards(kind):
        def parse(self, reply):
            return super().parse(reply[::-1])

    return Backwards


@pytest.mark.parametrize(("kind", "task"), CASES)
def test_step_reads_replies_with_the_subclasss_parse(kind, task):
    (plain,) = collect(kind(task), from_script(good_reply), [3])
    (own,) = collect(backwards(kind)(task), from_script(lambda env: good_reply(env)[::-1]), [3])
    assert all(turn.valid for turn in own.turns) and own.score == plain.score
    assert [replace(turn, reply=turn.reply[::-1]) for turn in own.turns] == list(plain.turns)


@pytest.mark.parametrize(("kind", "task"), CASES)
def test_a_reply_that_the_subclass_refuses_is_invalid(kind, task):
    env = type("Strict", (kind,), {"parse": lambda self, reply: Parsed(None, ("rude",), "say please")})(task)
    step = env.step(good_reply(env))
    assert (step.action, step.problems, step.error) == (None, ("rude",), "say please")


@pytest.mark.parametrize(("kind", "task"), CASES)
def test_a_subclasss_attributes_are_not_hidden_by_the_constructor(kind, task):
    schema = create_model("Signed", __base__=kind(task).action_schema, signature=(str, ...))
    own = {
        "system_prompt": "Sign it.",
        "reply_tokens": 7,
        "reward_range": (-500, 500),
        "action_schema": schema,
    }
    env = type("Own", (kind,), own)(task)
    assert {name: getattr(env, name) for name in own} == own
    assert env.step(good_reply(env)).problems == ("missing_field",)


def test_parse_finds_what_step_would_of_a_replys_form():
    incident = IncidentEnv()
    assert incident.parse('{"action": "classify"}').error == "classify needs: severity"
    padded = incident.parse('{"action": "classify", "severity": "low", "fix": "data"}')
    assert padded.problems == ("extra_field",) and padded.action["fix"] is None
    assert DiplomacyEnv().parse("we wait; a par h").action == {"orders": ["a par h"]}
    origami = OrigamiEnv("triangle")
    assert origami.parse(good_reply(origami)[:-1] + ', "file_author": "me"}').problems == ()


def test_a_plain_parsed_does_not_cost_a_diplomacy_reply_its_intent():
    class Rebuilds(DiplomacyEnv):
        def parse(self, reply):
            return Parsed(super().parse(reply).action)

    reply = good_reply(DiplomacyEnv())
    assert Rebuilds().step(reply) == DiplomacyEnv().step(reply)


def test_a_reward_model_is_shown_what_the_subclass_read():
    reply = good_reply(DiplomacyEnv())
    env = backwards(DiplomacyEnv)()
    assert env.restate(reply[::-1]) == DiplomacyEnv().restate(reply)
    env.system_prompt = "Write backwards."
    own, plain = (game.on_states(STATES, lambda _, said: len(said) / 1000) for game in (env, DiplomacyEnv()))
    assert own.step(reply[::-1]) == plain.step(reply) and own.system_prompt == "Write backwards."


def test_self_play_takes_the_subclasss_labels():
    env = type("Flat", (DiplomacyEnv,), {"label": lambda self, reply: 0.25})()
    assert {row["reward"] for row in env.self_play(0)} == {0.25}


@pytest.mark.parametrize("kind", KINDS)
def test_for_task_keeps_the_class_and_its_options(kind, tmp_path):
    (tmp_path / "own.py").write_text(
        f"from {kind.__module__} import {kind.__name__} as Base\n"
        "class Own(Base):\n"
        "    def __init__(self, task=None, level=0):\n"
        "        super().__init__(task)\n"
        "        self.level = level\n"
    )
    env = make_env(f"{tmp_path / 'own.py'}:Own", level=3)
    own = type(env)
    for task in (*kind.tasks[1:], kind.tasks[0]):  # each from the last, so the building passes the feeder
        env = env.for_task(task)
        one = env.building if task == "feeder" else env
        assert (env.task, type(one), one.level) == (task, own, 3)


def test_for_task_keeps_a_drill():
    moved = IncidentEnv().with_drill(2, seed=5).for_task("medium")
    direct = IncidentEnv("medium").with_drill(2, seed=5)
    assert moved.drill == direct.drill
    assert collect(moved, scripted(moved, "teacher"), [1]) == collect(
        direct, scripted(direct, "teacher"), [1]
    )


def test_a_sandbox_stays_with_its_own_task():
    env = IncidentEnv()
    env.live = True
    assert env.for_task(env.task) is env and not env.for_task("hard").live


def test_for_task_keeps_the_guards_and_the_hold():
    game = DiplomacyEnv(gate=False, restating=False).for_task("opening")
    assert not (game.gate or game.restating)
    feeder = BuildingEnv(hold=4).for_task("feeder")
    assert feeder.hold == feeder.building.hold == feeder.for_task("cost").hold == 4


def test_a_building_that_picks_its_own_task_can_still_follow_the_curriculum():
    class Cheap(BuildingEnv):
        def __init__(self, bonus=1):
            super().__init__("cost")
            self.bonus = bonus

    env = Cheap(2)
    assert env.system_prompt == BuildingEnv("cost").system_prompt
    other = env.for_task("instruction")
    assert (type(other), other.bonus, env.task) == (Cheap, 2, "cost")
    assert other.system_prompt == BuildingEnv("instruction").system_prompt
    assert env.for_task("feeder").building.bonus == 2


class Miser(BuildingEnv):
    name = "miser"
    continuation = None

    def reset(self, seed):
        self.turns = 0
        return super().reset(seed)

    def step(self, reply):
        self.turns += 1
        return replace(super().step(reply), reward=0.0)

    def score(self):
        return 0.5

    def metrics(self):
        return {"turns": self.turns}

    def scripts(self):
        return {"off": lambda env: {"hvac_power_level": 0, "thermal_charge_rate": 0}}

    def sample_action(self, rng):
        return {"hvac_power_level": 1, "thermal_charge_rate": 0}


def test_a_feeder_is_three_buildings_of_the_subclass():
    env = Miser("feeder")
    assert (env.name, env.continuation, list(env.scripts())) == ("miser", None, ["off"])
    assert env.sample_action(random.Random(0))["hvac_power_level"] == 1
    assert env.depends_on() != BuildingEnv("feeder").depends_on()
    env.step("")  # which must leave nothing behind for the next episode
    (played,) = collect(env, scripted(env, "off"), [0])
    assert played.score == 0.5 and played.metrics == {"turns": 12, "hours over limit": 0}
    assert {turn.reward for turn in played.turns} == {0.25}  # three parts of nothing, and the feeder's


def test_a_subclass_of_the_feeder_has_its_own_parse():
    plain = BuildingEnv("feeder")
    reply = good_reply(plain)
    assert backwards(FeederEnv)().step(reply[::-1]) == plain.step(reply)


def test_the_parts_can_be_used_without_an_environment_to_follow():
    moved = FeederEnv(4).for_task("cost")
    assert (type(moved), moved.hold) == (BuildingEnv, 4)
    states = StatesEnv(STATES, lambda state, said: 0.5)
    assert states.step("we wait; a par h").reward == 0.5 and states.penalties == ("repetition", "length")
    assert hear("we wait; a par h") == Said("we wait", ("a par h",))
    assert read('{"action": "classify"}', "triage")[0].error == "classify needs: severity"


@pytest.mark.parametrize(
    ("kind", "name"), [(BuildingEnv, "hints"), (IncidentEnv, "brief"), (DiplomacyEnv, "brief")]
)
@pytest.mark.parametrize("value", ["", "some text"])
def test_a_subclass_may_have_an_attribute_named_like_an_option(kind, name, value):
    own = type("Own", (kind,), {name: value})()
    assert getattr(own, name) == value
    assert own.reset(3) == kind().reset(3) and own.system_prompt == kind().system_prompt
