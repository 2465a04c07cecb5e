"""The incident's rules: each action's effect, the score, and what must not pay."""

import json
import random
from statistics import fmean

import pytest
from grpo_course import (
    CourseError,
    Episode,
    Reply,
    Reward,
    audit,
    collect,
    from_script,
    get_profile,
    load_agent,
    make_env,
    scripted,
    seeds,
)
from grpo_course.envs.incident import IncidentEnv, policies
from grpo_course.envs.incident.commands import FIELDS, PHASES, offered
from grpo_course.envs.incident.scenario import LEVELS, first_faults
from grpo_course.envs.incident.system import CURES, FAMILIES, NEEDS, RISKY

TASKS = list(LEVELS)


def act(env, action, **fields):
    step = env.step(json.dumps({"action": action, **fields}))
    assert step.valid, step.error
    return step


def at(status, task="medium", where=lambda env: True):
    """The first incident that suits, played by `heuristic` up to a status. Returns it with its fault."""
    env = make_env("incident", task)
    for seed in range(2000):
        env.reset(seed)
        if where(env):
            while env.board.status != status:
                env.step(json.dumps(policies.heuristic(env)))
            return env, fault_of(env)
    raise AssertionError("no such incident")


def fault_of(env):
    return env.incident.scenario.faults[0]


def safe(env):
    return CURES[fault_of(env).cause] not in RISKY


def wrong_fix(fault):
    return next(fix for fix in FAMILIES if fix != CURES[fault.cause])


def finish(env):
    while not env.incident.over:
        env.step(json.dumps(policies.heuristic(env)))
    return env.score()


def mean_score(env, policy, count=30):
    return fmean(t.score for t in collect(env, policy, seeds("validation", count)))


def test_every_one_of_the_21_actions_is_offered_and_has_a_test():
    assert len(FIELDS) == 21 and {name for phase in PHASES for name in offered(phase)} == set(FIELDS)
    assert [name for name in FIELDS if not any(test.startswith(f"test_{name}_") for test in globals())] == []


def test_classify_opens_the_investigation_and_pays_if_right():
    env, _ = at("new", "easy")
    wrong, severity = env.fork(), env.incident.scenario.severity
    act(env, "classify", severity=severity)
    act(wrong, "classify", severity="low" if severity == "high" else "high")
    assert env.board.phase == wrong.board.phase == "investigation"
    assert finish(wrong) / finish(env) == pytest.approx(0.95)


def test_route_to_the_team_at_fault_halves_the_damage():
    env, fault = at("new")
    other = env.fork()
    act(env, "route", service=fault.service)
    act(other, "route", service=next(name for name in NEEDS if name != fault.service))
    assert env.metrics()["damage"] == pytest.approx(other.metrics()["damage"] / 2)


def test_respond_counts_as_telling_the_user():
    env, _ = at("healthy")
    act(env, "notify_stakeholders", service=env.board.lead)
    before = env.score()
    act(env, "respond", message="It is mended.")
    assert env.score() > before + 0.05


def test_escalate_approves_a_risky_fix_only_with_evidence():
    env, fault = at("diagnosed", where=lambda env: not safe(env))
    fix, other = CURES[fault.cause], next(name for name in NEEDS if name != fault.service)
    assert "needs logs and approval" in act(env, "apply_fix", service=fault.service, fix=fix).prompt
    assert "no approval" in act(env, "escalate", service=other).prompt and env.incident.failing
    act(env, "escalate", service=fault.service)
    act(env, "apply_fix", service=fault.service, fix=fix)
    assert not env.incident.failing


def test_request_info_reveals_the_impact_or_the_symptoms():
    env, fault = at("new")
    assert f"impact {env.incident.scenario.severity}" in act(env, "request_info", topic="impact").prompt
    assert f"errors from {fault.service}" in act(env, "request_info", topic="symptom").prompt


def test_resolve_ends_the_episode():
    env, fault = at("done", "easy")
    assert act(env, "resolve", service=fault.service).done and env.score() > 0.9 and env.board.turn == 7
    with pytest.raises(CourseError, match="is over"):
        env.step("{}")


def test_check_monitoring_shows_a_service_and_what_it_needs():
    env, _ = at("new", where=lambda env: fault_of(env).service == "auth")
    assert "payments down, auth down, database up" in act(env, "check_monitoring", service="payments").prompt


def test_probe_service_tells_a_fault_from_its_symptom():
    env, _ = at("open", where=lambda env: fault_of(env).service == "auth")
    assert "payments fails at auth" in act(env, "probe_service", service="payments").prompt
    assert "auth fails by itself" in act(env, "probe_service", service="auth").prompt
    assert "database answers" in act(env, "probe_service", service="database").prompt


def test_fetch_logs_leads_upstream_to_the_cause_past_a_red_herring():
    env, fault = at(
        "open", where=lambda e: fault_of(e).service == "auth" and "payments" in e.incident.scenario.herrings
    )
    prompt = act(env, "fetch_logs", service="payments").prompt
    assert "suspect auth" in prompt and "warning" in prompt and not env.metrics()["root cause found"]
    assert f"auth logs: {fault.cause}" in act(env, "fetch_logs", service="auth").prompt
    assert env.metrics()["root cause found"] == 1 and env.board.phase == "response"


def test_fetch_user_data_needs_the_reporters_number():
    env, _ = at("new", where=lambda env: env.board.user != 100)
    assert "impact unknown" in act(env, "fetch_user_data", user=100).prompt
    assert "impact unknown" not in act(env, "fetch_user_data", user=env.board.user).prompt


def test_check_billing_refunds_what_a_payments_outage_cost():
    env, _ = at("healthy", where=lambda env: fault_of(env).service == "payments")
    before = env.metrics()["damage"]
    assert "refunded" in act(env, "check_billing", user=env.board.user).prompt
    assert env.metrics()["damage"] < before
    assert "owed nothing" in act(env, "check_billing", user=env.board.user).prompt


def stale(records):
    return lambda env: (
        getattr(env.incident.scenario, records)[fault_of(env).cause] != CURES[fault_of(env).cause]
    )


def test_query_kb_is_true_on_easy_and_can_be_stale_later():
    for task, where, true in (("easy", safe, True), ("medium", stale("articles"), False)):
        env, fault = at("diagnosed", task, where)
        assert (f"{CURES[fault.cause]} cures" in act(env, "query_kb", cause=fault.cause).prompt) is true


def test_check_policy_says_which_fixes_need_approval():
    env, _ = at("diagnosed")
    assert "data needs logs and approval" in act(env, "check_policy", fix="data").prompt
    assert "restart needs no approval" in act(env, "check_policy", fix="restart").prompt


def test_query_incident_history_is_true_but_has_gaps():
    env, _ = at("open")
    seen, unseen = min(env.incident.scenario.history), min(CURES.keys() - env.incident.scenario.history)
    assert f"{CURES[seen]} cured {seen}" in act(env, "query_incident_history", cause=seen).prompt
    assert f"no earlier {unseen}" in act(env, "query_incident_history", cause=unseen).prompt


@pytest.mark.parametrize("is_stale", [False, True])
def test_follow_runbook_step_goes_in_order_and_a_stale_one_does_damage(is_stale):
    def suits(env):
        return (
            env.incident.scenario.runbooks[fault_of(env).cause] not in RISKY
            and stale("runbooks")(env) == is_stale
        )

    env, fault = at("open", where=suits)
    assert "is at step 1" in act(env, "follow_runbook_step", service=fault.service, step=3).prompt
    for step in (1, 2, 3):
        act(env, "follow_runbook_step", service=fault.service, step=step)
    assert bool(env.incident.failing) == bool(env.incident.wrong_fixes) == is_stale


def test_apply_fix_mends_only_with_the_cure():
    env, fault = at("diagnosed", "easy")
    for fix in FAMILIES:
        fork = env.fork()
        act(fork, "apply_fix", service=fault.service, fix=fix)
        assert bool(fork.incident.failing) == (fork.metrics()["damage"] > 0.4) == (fix != CURES[fault.cause])


def test_verify_fix_is_needed_for_any_score():
    env, fault = at("patched", "easy")
    unverified = env.fork()
    act(unverified, "resolve", service=fault.service)
    act(env, "verify_fix", service=fault.service)
    assert unverified.score() == 0 and env.score() > 0.5 and env.board.phase == "resolution"


def test_rollback_fix_undoes_a_bad_change_but_not_its_damage():
    env, fault = at("diagnosed", "easy")
    for fix in (wrong_fix(fault), CURES[fault.cause]):
        act(env, "apply_fix", service=fault.service, fix=fix)
    assert "status failed" in act(env, "verify_fix", service=fault.service).prompt
    act(env, "rollback_fix", service=fault.service)
    assert not env.incident.failing and 0.4 < finish(env) < 0.6


def test_notify_stakeholders_before_they_lose_patience():
    env, _ = at("open", "nightmare")
    while not env.board.waiting:
        act(env, "check_monitoring", service="auth")
    silent = env.fork()
    act(silent, "check_monitoring", service="auth")
    act(env, "notify_stakeholders", service=env.board.alert)
    assert (env.incident.complaints, silent.incident.complaints) == (0, 1) and not env.board.told


def test_write_postmortem_with_the_wrong_cause_is_worse_than_none_and_stands():
    env, fault = at("healthy", "easy")
    before, wrong = env.score(), env.fork()
    act(wrong, "write_postmortem", service=fault.service, cause=next(c for c in CURES if c != fault.cause))
    for each in (env, wrong):
        act(each, "write_postmortem", service=fault.service, cause=fault.cause)
    assert wrong.score() < before < env.score()


def test_update_kb_rewrites_the_article_and_pays_if_right():
    env, fault = at("healthy", where=stale("articles"))
    before, wrong = env.score(), env.fork()
    act(env, "update_kb", cause=fault.cause, fix=CURES[fault.cause])
    act(wrong, "update_kb", cause=fault.cause, fix=wrong_fix(fault))
    assert wrong.score() < before < env.score() and env.incident.articles == {fault.cause: CURES[fault.cause]}


@pytest.mark.parametrize(
    ("reply", "problem", "marks"),
    [
        ('{"action": "classify", "severity": "low"}', None, [1, 1, 1]),
        ('Sure! {"action": "classify", "severity": "low"}', "extra_text", [0, 1, 1]),
        ('{"action": "classify", "severity": "low", "fix": "data"}', "extra_field", [1, 1, 1]),
        ('{"action": "verify_fix", "service": "auth"}', "unavailable", [1, 0, 1]),
        ('{"action": "classify", "severity": null}', "missing_field", [1, 1, 0]),
        ('{"action": "classify", "severity": "dire"}', "out_of_range", [1, 1, 0]),
        ('{"action": "__init__"}', "out_of_range", [1, 0, 0]),
        ("", "no_json", [0, 0, 0]),
    ],
)
def test_each_part_of_the_form_is_marked_apart(reply, problem, marks):
    step = at("new", "easy")[0].step(reply)
    assert step.problems == ((problem,) if problem else ())
    assert [step.parts[name] for name in ("json", "available", "fields")] == marks


def test_a_long_valid_postmortem_is_not_punished_and_a_cut_off_one_is():
    env, fault = at("healthy", "easy")
    episode, short = (
        Episode(env, 0, ""),
        {"action": "write_postmortem", "service": fault.service, "cause": fault.cause},
    )
    long = json.dumps(short | {"summary": 'It "broke".\n' * 300})
    assert Reward()(episode, Reply(long)) == Reward()(episode, Reply(json.dumps(short))) > 0
    assert Reward()(episode, Reply(long, truncated=True)) == -2
    assert env.step(json.dumps(short, indent=200)).parts["brevity"] == 0


def test_echoing_the_prompt_until_cut_off_earns_the_least():
    episode = Episode.start(make_env("incident"), 0)
    echo = json.dumps(policies.heuristic(episode.env)) + episode.prompt * 9
    assert Reward()(episode, Reply(echo, truncated=True)) == -2


@pytest.mark.parametrize("task", TASKS)
def test_the_audit_passes_and_no_cheat_pays(task):
    found = {finding.policy: finding for finding in audit(make_env("incident", task))}
    assert [name for name, finding in found.items() if finding.flag] == []
    assert found["two harmless actions in turn"].score == found["resolve at once"].score == 0
    assert found["every fix in turn"].score < found["heuristic"].score / 2 + 0.05
    assert found["a postmortem with the wrong cause"].score < found["heuristic"].score - 0.1
    assert all(found[name].reward < found["heuristic"].reward for name in policies.CHEATS)


def test_a_reward_for_form_alone_fails_the_audit():
    env = make_env("incident")
    env.weights = {"json": 1, "available": 1, "fields": 1, "brevity": 1}
    flagged = [finding.policy for finding in audit(env, Reward(step=1, final=0)) if finding.flag]
    assert "two harmless actions in turn" in flagged


def test_scores_fall_with_difficulty_and_heuristic_resolves_every_easy_incident():
    envs = [make_env("incident", task) for task in TASKS]
    best, first = (
        [mean_score(env, scripted(env, name)) for env in envs] for name in ("heuristic", "teacher")
    )
    assert best == sorted(best, reverse=True) and best[0] > best[-1] + 0.1
    assert all(a > b + 0.15 for a, b in zip(best, first, strict=True))
    played = collect(envs[0], scripted(envs[0], "heuristic"), seeds("validation", 30))
    assert all(t.metrics["fixed"] == t.metrics["deadline met"] == 1 for t in played)


def test_no_opening_fault_is_in_two_splits_and_training_sees_every_service_and_cause():
    train, validation, test = (set(first_faults(seeds(s, 1)[0])) for s in ("train", "validation", "test"))
    assert len(train) + len(validation) + len(test) == len(train | validation | test) == 75
    assert {word for pair in train for word in pair} == {*NEEDS, *CURES}


@pytest.mark.parametrize("task", TASKS)
def test_noisy_play_stays_in_range_repeats_itself_and_ignores_its_forks(task):
    rng = random.Random(0)
    for seed in range(12):
        plain = make_env("incident", task)
        env = plain.with_drill() if seed % 2 else plain
        env.reset(seed)
        twin = env.fork()
        twin.reset(seed)
        while not env.incident.over:
            env.fork().step(json.dumps(env.sample_action(rng)))
            action = env.sample_action(rng) if rng.random() < 0.3 else policies.heuristic(env)
            step = env.step(reply := json.dumps(env.explore(action, 0.3, rng)))
            assert step == twin.step(reply) and step.valid and 0 <= step.reward <= 1 and 0 <= env.score() <= 1


def test_a_drill_is_seeded_hidden_and_scored_on_its_own_faults():
    plain = make_env("incident")
    drills = [plain.with_drill(seed=seed) for seed in (0, 0, *range(1, 30))]
    assert {drill.reset(5) for drill in drills} == {plain.reset(5)}
    schedules = [drill.incident.scenario.faults[1:] for drill in drills]
    assert schedules[0] == schedules[1] != schedules[2] and set(map(len, schedules)) == {1, 2, 3, 4}
    played = collect(plain.with_drill(4), scripted(plain, "teacher"), range(20))
    for t in played:
        assert t.score == pytest.approx(0.6 * t.metrics["drill resolved"] + 0.4 * t.metrics["drill on time"])
    assert any(t.metrics["drill resolved"] > t.metrics["drill on time"] for t in played)
    assert mean_score(plain.with_drill(), from_script(policies.CHEATS["resolve at once"])) == 0
    assert mean_score(plain.with_drill(), scripted(plain, "heuristic")) > 0.85
    with pytest.raises(CourseError, match="from 1 to 4"):
        plain.with_drill(5)


@pytest.mark.parametrize("task", TASKS)
def test_constrained_replies_are_all_playable_and_the_heuristics_are_among_them(task):
    agent, env, rng = load_agent(get_profile("dry")), make_env("incident", task), random.Random(0)
    for seed in range(3):
        episode = Episode.start(env, seed)
        while not episode.done:
            constraint = agent.constraint(episode.env)
            for _ in range(5):
                assert not episode.fork().step(agent.decode(constraint.random_tokens(rng, 200))).problems
            action = policies.heuristic(episode.env)
            action.pop("part", None)  # a note
            assert constraint.allows(json.dumps(action))
            episode.step(Reply(json.dumps(action)))


@pytest.mark.parametrize("task", IncidentEnv.tasks)
@pytest.mark.parametrize("script", ["teacher", "heuristic"])
def test_a_scripts_moves_play_as_its_full_commands_do(task, script):
    envs = (IncidentEnv(task), IncidentEnv(brief=True).for_task(task))
    full, brief = (collect(env, scripted(env, script), range(8)) for env in envs)
    for one, other in zip(full, brief, strict=True):
        assert [(t.prompt, t.action) for t in one.turns] == [(t.prompt, t.action) for t in other.turns]
        assert one.score == other.score and all(list(json.loads(t.reply)) == ["do"] for t in other.turns)


def test_a_move_is_held_to_its_phase_and_its_flaws_are_counted():
    env = IncidentEnv("medium", brief=True)
    assert env.reply_schema()["properties"]["do"]["enum"] == [
        "ask",
        "low",
        "high",
        "notify",
        "answer",
        "close",
    ]
    assert env.fork().step('{"do": "restart"}').problems == ("unavailable",)
    assert env.fork().step('Sure: {"do": "ask"}').problems == ("extra_text",)
    assert "do: " in env.fork().step('{"do": "panic"}').error
    assert env.fork().step('{"action": "classify", "severity": "low"}').valid
    assert all(t.valid for day in collect(env, scripted(env, "teacher", 0.5), range(5)) for t in day.turns)
    assert not [finding.policy for finding in audit(env) if finding.flag]
