import runpy
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from grpo_course import (
    bootstrap,
    collect,
    evaluate,
    load_report,
    make_env,
    metrics_table,
    repeat,
    report_table,
    scripted,
    verdict_text,
)
from grpo_course.cli import _parser
from grpo_course.cli.shared import chosen_profile
from grpo_course.core.evaluation import make_report
from grpo_course.core.repeats import distinct_episodes
from grpo_course.core.verdict import compare, doubt, rivals_of
from grpo_course.envs.prompts import PromptsEnv
from grpo_course.storage.trajectories import load_trajectories
from grpo_course.views.advice import next_step
from grpo_course.views.diagnosis import what_was_learned
from reports import log_of, plays, report_of
from scipy.stats import binom

ROOT = Path(__file__).parents[2]
RUNS = ROOT / "assets/runs"
SIMULATION = runpy.run_path(str(ROOT / "benchmarks/verdict.py"))
SMALL = [case for case in SIMULATION["CASES"] if case.episodes <= 100]


@pytest.mark.parametrize("case", SMALL, ids=lambda case: f"{case.name}-{case.episodes}")
def test_error_rates(case):
    assert SIMULATION["pass_rate"](case, 0, 300) <= 0.05
    assert not case.lead or SIMULATION["pass_rate"](case, case.lead, 25) >= 0.7


@pytest.mark.parametrize(("wins", "losses"), [(5, 0), (9, 2), (40, 25), (540, 470)])
def test_on_wins_and_losses_the_doubt_is_the_sign_test(wins, losses):
    leads = np.array([1.0] * wins + [-1.0] * losses + [0.0] * 20)
    assert doubt(leads) == pytest.approx(binom.cdf(losses, wins + losses, 0.5), rel=0.03)


def test_a_steady_lead_must_outweigh_one_unseen_loss():
    assert doubt(np.full(30, 0.05)) == pytest.approx(1.05**-30, rel=0.03)
    small = report_of(constant=0, base=0.5, trained=0.55)
    assert not small["verdict"]["passed"] and "rare large loss" in verdict_text(small)
    assert report_of(constant=plays(0, 100), base=plays(0.5, 100), trained=plays(0.55, 100))["verdict"][
        "passed"
    ]


def test_copies_of_a_test_make_it_no_surer():
    ours, theirs = np.random.default_rng(0).random((2, 40)) + np.array([[0.2], [0]])
    once = compare(ours / 2, theirs / 2)
    often = compare(np.tile(ours / 2, 9), np.tile(theirs / 2, 9), list(range(40)) * 9)
    assert often == pytest.approx(once)


def test_the_quick_interval_for_wins_and_losses_is_the_binomial_one():
    interval = bootstrap([1.0] * 800 + [0.0] * 1200)
    assert interval[1:] == pytest.approx(binom.ppf([0.025, 0.975], 2000, 0.4) / 2000, abs=0.0015)


def test_repeats_count_once_even_beside_a_policy_that_answers_at_random():
    cases, rng = [i % 5 for i in range(300)], np.random.default_rng(0)
    noisy = [
        replace(t, turns=(replace(t.turns[0], reply=str(t.score)),))
        for t in plays(rng.random(300), prompts=cases)
    ]
    zero, one = (plays(score, 300, cases) for score in (0, 1))
    report = report_of(random=noisy, constant=zero, base=zero, trained=one)
    assert report["distinct_episodes"] == 5 and not report["verdict"]["passed"]
    assert "this has 5" in verdict_text(report) and "vary more" in verdict_text(report)
    assert len(set(distinct_episodes([load_trajectories(RUNS / "incident/episodes/trained.jsonl")]))) == 20


def test_a_lead_in_a_game_of_chance_passes_though_every_transcript_is_alike():
    rng = np.random.default_rng(0)
    odds = {"constant": 0.3, "base": 0.35, "trained": 0.43}
    report = report_of(**{name: plays(rng.random(2000) < p, prompts=[0] * 2000) for name, p in odds.items()})
    assert report["distinct_episodes"] == 2000 and report["verdict"]["passed"]


@pytest.mark.parametrize(("courses", "distinct"), [(5, 5), (60, 300)])
def test_one_opening_leads_to_a_few_scenarios_or_to_many_slips(courses, distinct):
    later = plays(1, 300, [i % courses if i < 100 else 0 for i in range(300)])
    opening = replace(later[0].turns[0], prompt="start")
    assert len(set(distinct_episodes([[replace(t, turns=(opening, *t.turns)) for t in later]]))) == distinct


def test_no_pass_below_base_even_if_the_caller_leaves_it_out():
    played = {name: plays(s) for name, s in {"constant": 0, "base": 0.9, "trained": 0.4}.items()}
    report = make_report(played, ["constant"])
    assert report["verdict"]["not_beaten"] == ["base"] and what_was_learned(report).kind == "worse"
    assert "clearly behind base" in verdict_text(report) and "not clearly" not in verdict_text(report)


def test_rounding_and_one_episode_are_no_lead():
    assert compare([0.1 + 0.2] * 2000, [0.3] * 2000)["standing"] == "level"
    assert {compare([1], [0])["standing"], compare([0], [1])["standing"]} == {"unclear"}


@pytest.mark.parametrize("split", ["train", "validation", "test"])
def test_only_the_test_split_passes(split):
    env = make_env("building")
    policies = {"constant": repeat(""), "base": repeat(""), "trained": scripted(env, "heuristic")}
    report = evaluate(env, policies, split=split)
    assert report["verdict"]["passed"] == (split == "test") != (f"these are {split}" in verdict_text(report))


def test_free_text_is_asked_for_a_constant_only_if_it_has_one():
    env = PromptsEnv([{"prompt": f"q{i}"} for i in range(200)], lambda reply, row: float(reply == "yes"))
    policies = {"base": repeat("no"), "trained": repeat("yes")}
    played = {name: collect(env, policy, env.seeds("test", 30)) for name, policy in policies.items()}
    assert make_report(played, ("constant", "base"))["verdict"]["not_run"] == []
    assert evaluate(env, policies)["verdict"]["not_run"] == []
    assert evaluate(env, {"constant": repeat("yes")} | policies)["verdict"]["not_beaten"] == ["constant"]
    assert report_of(base=0, trained=1)["verdict"]["not_run"] == ["constant"]


def test_a_run_with_no_warm_start_keeps_the_name_and_never_shows_it():
    base = plays(0.1, valid=False)
    played = {"constant": plays(0.3), "teacher": plays(1), "base": base, "warm_start": base}
    report = make_report(played | {"trained": plays(0.8)}, ("constant", "base"))
    assert report["verdict"]["passed"] and report["policies"]["warm_start"]["same_as"] == "base"
    assert report["comparisons"]["warm_start"]["difference"] == pytest.approx(0.7)
    for own in (report, make_report(played)):
        assert (
            "warm" not in verdict_text(own) + report_table(own).to_string() + metrics_table([own]).to_string()
        )


@pytest.mark.parametrize("control", ["imitation", "rejection_sampling"])
@pytest.mark.parametrize(
    ("score", "words"),
    [(0.2, "also beats"), (0.7, "ties"), (0.69, "ties"), (0.69, "too small"), (1, "wins")],
)
def test_a_control_is_reported_and_decides_nothing(control, score, words):
    report = report_of(constant=0, base=0, **{control: score}, trained=0.7)
    (line,) = (line for line in verdict_text(report).splitlines() if control in line)
    assert report["verdict"]["passed"] and words in line


def test_the_diagnosis_tells_format_constant_and_task_apart():
    def kind(trained, **extra):
        return what_was_learned(
            report_of(constant=0.4, base=plays(0, valid=False), trained=trained) | extra
        ).kind

    assert [kind(0.8), kind(0.4), kind(plays(0.4, action="stay"))] == ["task", "format", "constant"]
    assert kind(0.4, constrained=["trained"]) == "nothing"


def test_warnings_decoding_and_pass_at_are_said():
    played, rising = {name: plays(0.3) for name in ("constant", "base", "trained")}, np.linspace(0, 1, 40)
    report = make_report(played, log=log_of(rising, [0.3] * 40), warnings=["The signal is dead."])
    text = verdict_text(
        report | {"constrained": ["base", "trained"], "pass_at": {"base": {"16": 0.4, "2": 0.1}}}
    )
    for words in (
        "signal is dead",
        "reward rose while",
        "decoding for base and trained",
        "pass@2 0.10, pass@16 0.40",
    ):
        assert words in text
    assert "Next:" in text and "Next:" not in verdict_text(report, advice=False)
    assert make_report(played, log=log_of(rising, rising))["warnings"] == []


@pytest.mark.parametrize(
    ("trained", "setting", "value"),
    [
        (0.1, "learning_rate", 1e-4),
        (0.45, "test_episodes", 120),
        (0.401, "steps", 20),
        (0.4, "group_size", 16),
    ],
)
def test_the_next_command_runs_with_the_setting_that_it_means(trained, setting, value):
    command = "grpo-course run building --profile dry --steps 10 --set test_episodes=30 --out='my run/'"
    run = {"command": command, "profile": {"steps": 10, "learning_rate": 4e-4, "test_episodes": 30}}
    words = shlex.split(next_step(report_of(constant=0, base=0.4, trained=trained) | {"run": run}).command)
    args = _parser().parse_args(words[1:])
    folder = "my run" if setting == "steps" else "my run-next"  # a longer run goes on where it is
    assert (args.env, args.out, getattr(chosen_profile(args), setting)) == ("building", folder, value)


def test_an_unearned_reward_leads_to_an_audit_of_the_same_reward():
    played = {name: plays(0.3) for name in ("constant", "base", "trained")}
    report = make_report(played, log=log_of(np.linspace(0, 1, 40), [0.3] * 40))
    run = {
        "command": "grpo-course run p.jsonl --score s.py:f --steps 40 --imitation --reward r.py:g=2 --out o"
    }
    assert (
        next_step(report | {"run": run}).command
        == "grpo-course audit p.jsonl --score s.py:f --reward r.py:g=2"
    )


@pytest.mark.parametrize(("first", "last", "collapsed"), [(0.06, 0, True), (0.06, 0.3, False), (0, 0, False)])
def test_a_policy_that_stopped_reading_its_prompt_is_begun_again(first, last, collapsed):
    played = {"constant": plays(0.56), "base": plays(0.39), "trained": plays(0.47)}
    log = [{"step": step, "dependence": first if step <= 10 else last} for step in range(1, 81)]
    report = make_report(played, log=log) | {"run": {"command": "grpo-course run shop.py:Shop --out o"}}
    assert ("stopped reading its prompt" in verdict_text(report)) == collapsed
    assert next_step(report).command.endswith("--set learning_rate=0.00025 --out o-next") == collapsed


@pytest.mark.parametrize(
    ("learned", "command"),
    [
        (1, "audit shop.py:Shop --reward-model o/reward_model"),
        (0, "run shop.py:Shop --set learning_rate=0.00025 --out o-next"),
    ],
)
def test_a_run_whose_validation_score_fell_is_not_made_longer(learned, command):
    played = {"constant": plays(0.56), "base": plays(0.39), "trained": plays(0.47)}
    log = [{"step": 20, "validation_score": 0.8}, {"step": 40, "validation_score": 0.5}]
    run = {"command": "grpo-course run shop.py:Shop --out o", "profile": {"learned_weight": learned}}
    assert next_step(make_report(played, log=log) | {"run": run}).command == f"grpo-course {command}"


@pytest.mark.parametrize(
    ("heuristic", "trained", "said"),
    [(0.8, 0.6, ["50%"]), (0.8, 0.3, []), (np.tile([0.1, 0.72], 15), 0.6, [])],
)
def test_a_share_is_given_only_of_a_gap_that_is_clear(heuristic, trained, said):
    text = verdict_text(report_of(constant=0.4, base=0.2, heuristic=heuristic, trained=trained))
    assert [line.split()[2] for line in text.splitlines() if "of the gap" in line] == said


def test_the_released_building_run_passes_by_todays_rule():
    released = load_report(RUNS / "building")
    report = report_of(**{name: np.array(policy["scores"]) for name, policy in released["policies"].items()})
    assert report["verdict"] == released["verdict"]
    assert rivals_of(report) == ["random", "constant", "base", "teacher", "warm_start"]
    assert report_table(report).iloc[:, [0, 1, 4]].equals(report_table(released).iloc[:, [0, 1, 4]])


@pytest.mark.parametrize("folder", sorted(RUNS.glob("*/")), ids=lambda folder: folder.name)
def test_a_released_report_keeps_its_verdict_and_gets_a_real_command(folder):
    report = load_report(folder)
    text = verdict_text(report)
    assert text.startswith("Passed") == report.get("verdict", {}).get("passed", False)
    if "verdict" in report:
        words = shlex.split(text.splitlines()[-1])[1:]
        args = _parser().parse_args(words)
        assert words[0] == "audit" or args.out.startswith("runs/")


def test_the_released_run_that_collapsed_is_called_a_constant():
    assert what_was_learned(load_report(RUNS / "building-constant")).kind == "constant"


def test_a_gain_over_a_base_that_was_cut_off_is_not_called_the_task():
    report = report_of(constant=0.0, base=0.1, trained=0.9)
    assert what_was_learned(report).kind == "task"
    report["policies"]["base"]["problems"] = {"truncated": 27}
    assert what_was_learned(report).kind == "brevity" and report["verdict"]["passed"]
    assert "90% of base's replies were cut off" in what_was_learned(report).why
