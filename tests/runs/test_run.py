import math

import pytest
from grpo_course import (
    CourseError,
    Episode,
    Reply,
    Reward,
    Run,
    diagnose,
    get_profile,
    grpo_config,
    load_agent,
    load_log,
    make_env,
    repeat,
    scripted,
)
from grpo_course.core.curriculum import Curriculum
from grpo_course.core.splits import SPLITS
from grpo_course.storage.logs import write_log
from grpo_course.training.health import batch_health
from grpo_course.training.state_pool import StatePool
from safetensors.torch import load_file
from toy import Lamp

DOORS = [Reply('{"door": 0}'), Reply('{"door": 1}')]


def health(*groups):
    judged = [[Reward().judge(Episode.start(Lamp(), 0), reply) for reply in group] for group in groups]
    return batch_health(judged, [[judgement.step for judgement in group] for group in judged])


def test_health_counts_each_kind_of_reply():
    mixed = [DOORS[0], Reply('Sure! {"door": 1}'), Reply('{"door": 1}', truncated=True), Reply("no")]
    figures = health(mixed, [DOORS[0]] * 4)
    expected = {
        "valid": 6 / 8,
        "truncated": 1 / 8,
        "extra_text": 1 / 8,
        "no_spread": 0.5,
        "distinct_actions": 2,
    }
    assert {key: figures[key] for key in expected} == expected


def test_a_constant_policy_gets_both_warnings():
    warnings = " ".join(diagnose([health([DOORS[0]] * 4, [DOORS[0]] * 4)] * 10))
    assert "signal is dead" in warnings and "ignores its observation" in warnings


def test_a_random_policy_ignores_its_observation_but_has_a_signal():
    (warning,) = diagnose([health(DOORS * 4, DOORS * 4)] * 10)
    assert "ignores its observation" in warning


def test_a_policy_that_reacts_and_explores_gets_no_warning():
    assert diagnose([health([DOORS[0]] * 7 + [DOORS[1]], [DOORS[1]] * 7 + [DOORS[0]])] * 10) == []


def test_the_pool_holds_train_states_from_all_day_and_follows_the_policy():
    env = make_env("building")
    pool = StatePool(Curriculum(env))
    pool.fill(scripted(env, "teacher"), 4)
    assert len({len(episode.turns) for episode in pool.waiting}) == 12
    for _ in range(200):
        (episode,) = pool.borrow(1)
        assert not episode.done and episode.seed in SPLITS["train"]
        pool.give_back(episode, Reply('{"hvac_power_level": 0.77, "thermal_charge_rate": 0}'))
    assert {turn.action["hvac_power_level"] for e in pool.waiting for turn in e.turns} == {0.77}


def test_the_pool_serves_one_turn_environments():
    pool = StatePool(Curriculum(Lamp()))
    pool.fill(repeat("{}"), 9)
    assert len(pool.borrow(9)) == 9


@pytest.mark.parametrize("prompts", [1, 4, 6, 7, 40])
def test_trl_gets_exactly_the_prompts_asked_for(prompts, tmp_path):
    config = grpo_config(get_profile("dry").but(prompts_per_step=prompts, group_size=5), str(tmp_path))
    assert config.generation_batch_size == 5 * prompts
    assert config.per_device_train_batch_size <= 5 * get_profile("dry").prompts_per_pass


@pytest.mark.parametrize(
    "change",
    [{"group_size": 1}, {"beta": math.nan}, {"steps": -1}, {"steps": 1.5}, {"noise": 2}, {"colour": 1}],
)
def test_a_bad_setting_is_named(change):
    with pytest.raises(CourseError, match=next(iter(change))):
        get_profile("cpu").but(**change)


def test_a_damaged_adapter_is_an_error(tmp_path):
    load_agent(get_profile("dry")).save(tmp_path := tmp_path / "adapter")
    weights = tmp_path / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:200])
    with pytest.raises(CourseError, match="Can't load the adapter"):
        load_agent(get_profile("dry"), tmp_path)


def test_a_log_comes_back_with_blanks_as_nan(tmp_path):
    write_log(tmp_path / "log.csv", [{"step": 1, "reward": 0.5}, {"step": 2, "reward": 0.25, "extra": 3}])
    first, second = load_log(tmp_path)
    assert math.isnan(first["extra"]) and second == {"step": 2, "reward": 0.25, "extra": 3}


@pytest.mark.parametrize(
    ("text", "message"),
    [("step;reward\n1;2\n", "commas"), ("step,reward\n1,2\n2\n", "line 3"), ("step,reward\n1,x\n", "line 2")],
)
def test_a_bad_log_names_the_cause(text, message, tmp_path):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(CourseError, match=message):
        load_log(tmp_path)


def test_a_run_can_begin_from_another_adapter(tmp_path):
    profile = get_profile("dry").but(teacher="random", warm_steps=2, steps=0)
    first = Run(Lamp(), profile, tmp_path / "first").warm_start()
    again = profile.but(warm_from=str(first), warm_steps=0)
    second = Run(Lamp(), again, tmp_path / "second", seed=1).warm_start()
    ours, theirs = (load_file(folder / "adapter_model.safetensors") for folder in (first, second))
    assert all(ours[name].equal(theirs[name]) and ours[name].any() for name in ours)
    with pytest.raises(CourseError, match="missing"):
        Run(Lamp(), again.but(warm_from=str(tmp_path / "missing")), tmp_path / "third").warm_start()


def test_a_step_with_too_few_valid_replies_to_judge_does_not_hide_a_warning():
    log = [health(DOORS * 4, DOORS * 4)] * 9 + [health([Reply("no"), DOORS[0]])]
    assert math.isnan(log[-1]["dependence"]) and "ignores its observation" in " ".join(diagnose(log))
