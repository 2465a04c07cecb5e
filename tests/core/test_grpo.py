"""With no teacher and no warm start, a tiny model must learn from a reward that comes late."""

import json
import random
import runpy
import threading
from pathlib import Path

import pytest
import torch
from grpo_course import CourseError, PromptsEnv, Run, Step, collect, get_profile, load_agent, load_log, train
from grpo_course.checks import signal
from grpo_course.checks.signal import check_signal
from grpo_course.cli import main
from grpo_course.core.exploration import MOST_WEIGHT, Exploration
from grpo_course.training.playouts import is_clear
from grpo_course.training.recall import Recall
from grpo_course.training.whitening import Whitener
from grpo_course.views.monitor import Monitor
from toy import Lamp, Order, TwoLamps

DRY = get_profile("dry")
LEARNING = DRY.but(steps=30, playout_turns=100)
TOY = Path(__file__).parent.with_name("toy.py")


def score(agent, env):
    return sum(played.score for played in collect(env, agent, env.seeds("test", 20))) / 20


@pytest.mark.parametrize(
    ("env", "changes"),
    [
        (TwoLamps(), {}),
        (Order(), {}),
        (Order(), {"continuation": "own"}),
        (Order(), {"continuation": "constant"}),
        (Order(), {"groups": "episodes"}),
        (Order(), {"precision": "bf16"}),
        (Order(), {"backend": "bitsandbytes", "beta": 0.01}),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else type(value).__name__,
)
def test_a_delayed_reward_is_learned(env, changes):
    agent = load_agent(LEARNING.but(**changes))
    assert score(agent, env) < 0.8
    log = train(agent, env)
    assert score(agent, env) == 1 and {row["valid"] for row in log} == {1}


def test_with_nothing_to_play_on_the_same_task_has_no_signal():
    log = train(load_agent(DRY.but(continuation="script")), Order())
    assert min(row["no_spread"] for row in log) == 1


def test_rejection_sampling_learns_it_too():
    agent = load_agent(LEARNING)
    train(agent, Order(), imitate_best=True)
    assert score(agent, Order()) == 1


class Unseeded(Order):
    luck = random.Random(0)

    def reset(self, seed):
        return super().reset(self.luck.random())


class Unforkable(Unseeded):
    def reset(self, seed):
        self.lock = threading.Lock()
        return super().reset(seed)


@pytest.mark.parametrize("kind", [Unseeded, Unforkable])
def test_an_environment_that_cannot_be_seeded_or_forked_is_learned(kind, tmp_path):
    kind.luck.seed(0)
    report = Run(kind(), LEARNING.but(test_episodes=20, validate_every=0), tmp_path).evaluate()
    assert report["policies"]["trained"]["score"] == 1 > report["policies"]["constant"]["score"]
    assert ("can't be forked" in report["note"]) == (kind is Unforkable)


def test_exploration_comes_back_from_a_policy_that_is_sure():
    sure = load_agent(DRY.but(steps=15, exploration=0.0, learning_rate=1e-2))
    assert train(sure, Lamp())[-1]["variety"] < 0.05
    sure.profile = sure.profile.but(exploration=0.7, steps=25, learning_rate=2e-3)
    assert max(row["variety"] for row in train(sure, Lamp())) > 0.3


def test_the_pull_rises_while_entropy_is_short_and_is_bounded():
    starved, sated = Exploration(0.7), Exploration(0.7)
    for _ in range(100):
        starved.observe(0.0, 0.5)
        sated.observe(1.0, 0.5)
    assert starved.weight == MOST_WEIGHT and 0 < sated.weight < 0.1 and Exploration(0.0).weight == 0


def test_recall_goes_by_the_number_that_the_replies_follow():
    rng, recall = random.Random(0), Recall()
    stocks = [rng.randrange(10) for _ in range(200)]
    recall.remember(
        [(f"Ticket {rng.randrange(10**6)}: stock {n}", ["low" if n < 5 else "high"]) for n in stocks]
    )
    said = [
        recall.likely(f"Ticket {rng.randrange(10**6)}: stock {n}").most_common(1)[0][0] for n in range(10)
    ]
    assert said == ["low"] * 5 + ["high"] * 5


def test_a_stopped_run_ends_with_the_same_weights(tmp_path, monkeypatch):
    profile, env = DRY.but(steps=7, playout_turns=100), TwoLamps()
    whole = Run(env, profile, tmp_path / "whole").train()

    def stop(_, row):
        if row["step"] == 5:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Monitor, "__call__", stop)
        Run(env, profile, tmp_path / "broken").train()
    assert (tmp_path / "broken/checkpoints/grpo/step-000004.pt").exists()
    resumed = Run(env, profile, tmp_path / "broken").train()
    assert len({(folder / "adapter_model.safetensors").read_bytes() for folder in (whole, resumed)}) == 1


def test_minutes_end_the_run_by_the_clock():
    log = train(load_agent(DRY.but(minutes=0.02)), Lamp())
    assert log[-1]["seconds"] >= 1.2 and all(row["seconds"] < 1.3 for row in log[:-1])


def test_a_default_run_from_the_command_line_to_an_export(tmp_path, capsys):
    run, out = str(tmp_path / "run"), tmp_path / "model"
    command = ["run", f"{TOY}:Order", "--profile=dry", "--steps=30", "--set=playout_turns=100", "--json"]
    assert main([*command, "--rejection-sampling", "--out", run]) == 0
    report = json.loads(capsys.readouterr().out)
    assert {"base", "rejection_sampling", "trained"} <= set(report["constrained"])
    assert report["policies"]["base"]["valid_rate"] == 1
    assert report["rivals"] == ["random", "constant", "base"]
    assert not [*Path(run).glob("trajectories.jsonl"), *Path(run).glob("episodes/warm_start.jsonl")]
    assert {"score", "start_score"} <= load_log(run)[0].keys()

    assert main(["export", run, "--merged", "--out", str(out)]) == 0
    assert "6 of 6" in capsys.readouterr().out
    card = (out / "README.md").read_text()
    assert "trained by GRPO," in card and "grpo_course" not in card + (out / "constraints.py").read_text()
    recorded = json.loads(Path(run, "episodes/trained.jsonl").read_text().splitlines()[0])
    code = card.split("```python\n")[1].split("```")[0]
    (tmp_path / "use.py").write_text(code.replace("'YOUR PROMPT'", repr(recorded["turns"][0]["prompt"])))
    reply = runpy.run_path(str(tmp_path / "use.py"), {"folder": str(out)})["reply"]
    assert reply == recorded["turns"][0]["reply"]

    # The adapter keeps its decoding, under a profile that would write free text.
    assert load_agent(DRY.following("warm_start"), Path(run, "trained")).profile.decoding == "constrained"


def test_naming_a_teacher_brings_back_version_1s_defaults_but_keeps_what_was_named():
    usual = get_profile("cpu")
    assert (usual.decoding, usual.warm_steps, usual.beta) == ("constrained", 0, 0)
    for asked in ({"teacher": "teacher"}, {"warm_steps": 45}, {"recipe": "warm_start"}):
        taught = usual.but(group_size=usual.group_size).but(**asked)
        assert (taught.decoding, taught.warm_steps, taught.beta, taught.steps) == ("free", 45, 0.2, 120)
        assert taught.group_size == usual.group_size
    assert usual.but(warm_steps=0) == usual and usual.but(final_weight=0).step_weight == 1

    tuned = type("Tuned", (Lamp,), {"recipe": {"warm_steps": 9, "beta": 0.7}})()
    assert get_profile("cpu", tuned).beta == 0.7 and get_profile("cpu", tuned, recipe="direct") == usual


def stepping(pay, error=None):
    def step(self, reply):
        self.won = pay
        return Step("", pay, True, error=error)

    return type("Flat", (Lamp,), {"step": step})()


@pytest.mark.parametrize(
    ("env", "changes", "cure"),
    [
        (stepping(0.0), {}, "never reaches a reward"),
        (stepping(1.0), {}, "already gets full marks"),
        (stepping(0.5), {}, "depend on the action"),
        (stepping(0.0, "the door is locked"), {}, r"rejects replies .* \(the door is locked\)"),
        (Lamp(), {"decoding": "free", "max_reply_tokens": 2}, "--reply-tokens"),
        (
            PromptsEnv([{"prompt": str(n)} for n in range(40)], lambda *_: 0),
            {"max_reply_tokens": 2},
            "--system",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_new_run_with_no_signal_stops_and_names_a_cure(env, changes, cure, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(signal, "MOST_GROUPS", 4)
    with pytest.raises(CourseError, match=f"no signal.*{cure}.*--force"):
        Run(env, DRY.but(signal_check="stop", steps=1, **changes), tmp_path).train()
    assert not (tmp_path / "log.csv").exists()
    assert Run(env, DRY.but(steps=1, **changes), tmp_path).train().exists()
    assert "Warning. There is no signal" in capsys.readouterr().err


def test_check_sees_a_late_reward_only_if_something_plays_on(capsys):
    assert main(["check", f"{TOY}:Order"]) == 0
    assert "ok   signal" in capsys.readouterr().out
    assert signal.check_signal(Order(), DRY.but(continuation="script"), DRY.reward()).cure


def test_a_dry_run_soon_stops_looking_for_a_signal_in_random_text():
    profile = DRY.but(decoding="free", max_reply_tokens=8)
    found = check_signal(Lamp(), profile, profile.reward(), load_agent(profile))
    assert found.cure and found.groups == 8


def test_the_cut_off_penalty_can_be_turned_off():
    rows = [{"prompt": str(n)} for n in range(40)]
    for penalty in (0.5, 0.0):
        agent = load_agent(DRY.but(steps=1, max_reply_tokens=2, cut_off_penalty=penalty))
        (row,) = train(agent, PromptsEnv(rows, lambda *_: 0))
        assert row["truncated"] > 0.9 and row["score"] == 0
        assert row["reward"] == pytest.approx(
            -penalty * row["truncated"] - 2 * (1 - row["valid"] - row["truncated"])
        )


def test_whitening_shrinks_what_all_inputs_share_and_keeps_their_size():
    torch.manual_seed(0)
    inputs = torch.randn(64) + 0.03 * torch.randn(40, 64)
    whitened = Whitener.of(inputs)(inputs)
    spread = [(rows - rows.mean(0)).norm() / rows.norm() for rows in (inputs, whitened)]
    assert spread[0] < 0.05 and spread[1] > 0.9
    assert 0.5 < whitened.norm() / inputs.norm() < 1.01


@pytest.mark.parametrize(
    ("rewards", "clear"),
    [
        ([[[0.1, 0.7], [0.3, 0.9]]], True),  # both forks had the same luck
        ([[[0.0, 1.0], [0.0, 0.0]]], False),  # one prize, which may have been luck
        ([[[0.0, 0.0], [0.0, 0.0]]], False),  # the prize has not been seen yet
        ([[[1, 0] * 2, [0] * 4]], False),  # the noise is a third of the variance
        ([[[1, 0] * 4, [0] * 8]], True),  # and now a seventh
        ([[[1.0], [0.0]], [[0.5, 0.5], [0.5, 0.6]]], True),  # a last turn is played only once
    ],
)
def test_playouts_go_on_while_luck_could_explain_the_advantages(rewards, clear):
    assert is_clear(rewards) == clear


@pytest.mark.parametrize(("final_weight", "tells"), [(1.0, True), (0.0, False)])
def test_the_signal_tells_of_scores_only_where_replies_were_scored(final_weight, tells):
    profile = get_profile("dry", final_weight=final_weight)
    assert ("scored above 0" in str(check_signal(Lamp(), profile, profile.reward()))) == tells
