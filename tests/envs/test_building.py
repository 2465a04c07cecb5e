import json
import random
import re
from dataclasses import replace
from statistics import fmean

import pytest
from grpo_course import CourseError, collect, from_script, make_env, repeat, scripted, seeds
from grpo_course.core.schemas import field_values
from grpo_course.core.splits import SPLITS
from grpo_course.envs.building import BuildingEnv, physics
from grpo_course.envs.building.day import FAULTS, make_day
from hash_seeds import outputs_under_two_hash_seeds

TASKS = [task for task in BuildingEnv.tasks if task != "feeder"]


def act(env, **fields):
    return json.dumps(dict.fromkeys(field_values(env.action_schema), 0) | fields)


def mean_score(env, policy, episodes=12):
    return fmean(t.score for t in collect(env, policy, seeds("validation", episodes)))


def test_splits_are_disjoint():
    ranges = sorted(SPLITS.values(), key=lambda r: r.start)
    assert ranges[0].stop <= ranges[1].start and ranges[1].stop <= ranges[2].start


def test_an_episode_is_the_same_in_any_process():
    code = (
        "import grpo_course as g; e = g.make_env('building', 'demand_response');"
        "print(g.collect(e, g.scripted(e, 'random'), [3, 4]))"
    )
    runs = outputs_under_two_hash_seeds(code)
    assert runs[0] == runs[1] and b"hour 22" in runs[0]


@pytest.mark.parametrize("task", TASKS)
def test_forks_and_previews_leave_the_episode_alone(task):
    env, twin = BuildingEnv(task), BuildingEnv(task)
    plan = [act(env, hvac_power_level=1, thermal_charge_rate=1)] * 3
    fork = env.fork()
    steps = [fork.step(reply) for reply in plan]
    preview = env.preview(plan)
    assert env.state == twin.state
    assert [env.step(reply) for reply in plan] == steps
    assert preview.cost == env.state.cost and preview.peak_kw == max(env.state.power)
    assert preview.violations == sum(
        not env.goal.band[0] <= t <= env.goal.band[1] for t in env.state.temperatures
    )


def test_a_bad_plan_is_named():
    env = BuildingEnv()
    with pytest.raises(CourseError, match="Reply 2"):
        env.preview([act(env), "{}"])
    with pytest.raises(CourseError, match="12 are left"):
        env.preview([act(env)] * 13)


@pytest.mark.parametrize(("hold", "turns"), [(8, 12), (5, 20), (1, 96)])
def test_every_policy_plays_a_whole_day(hold, turns):
    env = BuildingEnv(hold=hold)
    for policy in (repeat(""), scripted(env, "heuristic")):
        assert len(collect(env, policy, [0])[0].turns) == turns


def test_a_finished_day_refuses_a_step():
    env = BuildingEnv()
    for _ in range(12):
        env.step("")
    with pytest.raises(CourseError, match="over"):
        env.step("")


@pytest.mark.parametrize("seed", range(12))
def test_energy_balances(seed):
    """Heat that came in = heat held by the room + heat pumped out, less the cold that was stored or lost."""
    env, rng, heat_in, job_kwh = BuildingEnv("demand_response", hold=1), random.Random(seed), 0.0, 0.0
    env.reset(seed)
    for tick in range(96):
        action, inside = env.sample_action(rng), env.state.temperature
        env.step(json.dumps(action))
        jobs = sum(physics.JOB_KW for _, began in env.state.job_starts if tick < began + physics.JOB_TICKS)
        wall = physics.WALL_KW_PER_DEGREE * (env.day.outdoor[tick] - inside)
        heat_in += (wall + env.day.process[tick] * (1 - action["load_shed_fraction"]) + jobs) / 4
        job_kwh += jobs / 4
        assert -1e-9 <= env.state.store <= 100 + 1e-9
    s = env.state
    held = (s.temperature - env.day.start_temperature) * physics.ROOM_KWH_PER_DEGREE
    pumped = (s.electricity - job_kwh) * physics.COP
    assert heat_in == pytest.approx(held + pumped - (s.store - env.day.start_store) - s.store_loss)


def test_drawing_on_an_empty_store_gains_nothing():
    env = BuildingEnv()
    env.state.store = 0.0
    drew, held = (
        env.fork().step(act(env, hvac_power_level=0.5, thermal_charge_rate=rate)) for rate in (-1, 0)
    )
    assert (drew.reward, drew.prompt) == (held.reward, held.prompt)


@pytest.mark.parametrize("task", TASKS)
def test_doing_nothing_does_not_pay(task):
    env = BuildingEnv(task)
    teacher = mean_score(env, scripted(env, "teacher"))
    for reply in (act(env), "{}", act(env, hvac_power_level=float("nan"))):
        assert mean_score(env, repeat(reply)) < teacher - 0.25


@pytest.mark.parametrize("task", ["demand_response", "instruction"])
@pytest.mark.parametrize("level", [0.3, 0.5])
def test_always_shedding_does_not_pay(task, level):
    env = BuildingEnv(task)
    heuristic = env.scripts()["heuristic"]
    always = from_script(lambda env: heuristic(env) | {"load_shed_fraction": level})
    assert mean_score(env, always) < mean_score(env, from_script(heuristic)) - 0.3


@pytest.mark.parametrize("task", TASKS)
def test_the_planner_is_a_ceiling(task):
    env = BuildingEnv(task)
    (planned,), (ruled,) = (collect(env, scripted(env, name), [5]) for name in ("planner", "heuristic"))
    assert ruled.score < planned.score <= 1
    assert all(turn.valid and not turn.problems for turn in planned.turns + ruled.turns)


def test_faults_act():
    assert {fault for seed in range(30) for fault in make_day(seed, True, False).fault} == {None, *FAULTS}
    day = make_day(0, False, False)
    after = {
        fault: physics.advance(
            replace(day, fault=(fault,) * 96), physics.start(day), {"hvac_power_level": 1}, 8
        )
        for fault in (None, "chiller", "outage", "sensor")
    }
    assert after[None].temperature < after["chiller"].temperature < after["outage"].temperature
    assert after["outage"].cost == 0
    assert after["sensor"].reading == day.start_temperature != after["sensor"].temperature


def test_each_kind_of_card_is_shown_and_ignoring_one_costs():
    env = BuildingEnv("instruction")
    kinds = {}
    for seed in range(20):
        assert "card: " in env.reset(seed)
        kinds[env.goal.card.kind] = seed
    assert set(kinds) == {"cost cap", "band", "shed level", "carbon cut"}
    heuristic = env.scripts()["heuristic"]
    deaf = from_script(lambda env: heuristic(env) | {"load_shed_fraction": 0})
    (ignored,), (obeyed,) = (collect(env, p, [kinds["shed level"]]) for p in (deaf, from_script(heuristic)))
    assert ignored.score < obeyed.score - 0.3


def test_unknown_names_list_the_choices():
    with pytest.raises(CourseError, match="demand_response"):
        make_env("building", "party")
    with pytest.raises(CourseError, match="building"):
        make_env("castle")


@pytest.mark.parametrize("task", BuildingEnv.tasks)
def test_without_hints_the_prompt_loses_its_words_and_the_day_is_the_same(task):
    hinted, bare = make_env("building", task), make_env("building", "cost", hints=False).for_task(task)
    (one,), (other,) = (collect(env, scripted(env, "heuristic"), [3]) for env in (hinted, bare))
    hint = re.compile(r"\d (cheap|normal|peak|cold|cool|mild|warm|hot|high|low)\b")
    assert all(hint.search(turn.prompt) for turn in one.turns)
    assert not any(hint.search(turn.prompt) for turn in other.turns) and "note" not in bare.system_prompt
    assert [turn.reward for turn in one.turns] == [turn.reward for turn in other.turns]


def test_hints_are_on_or_off():
    with pytest.raises(CourseError, match="hints must be true or false, not 'no'"):
        BuildingEnv(hints="no")
