"""However a run is stopped, the same command must finish it with the same weights."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from grpo_course import CourseError, Run, get_profile, load_log, load_report, make_env
from grpo_course.cli import main
from grpo_course.storage.checkpoints import Checkpoints
from grpo_course.views.monitor import Monitor

PROFILE = get_profile("dry", recipe="warm_start").but(steps=7, test_episodes=1, validation_episodes=1)
# After a shorter warm start no reply is valid, so the gradient is 0 and there is nothing to resume.
LEARNS = PROFILE.but(warm_steps=100)
COMMAND = ["run", "building", "--steps=7", "--set=test_episodes=1", "--set=validation_episodes=1"]
COMMAND += ["--set=recipe=warm_start", "--set=warm_steps=100", "--out"]
TESTS = Path(__file__).parents[1]


def weights(folder, stage="trained"):
    return (folder / stage / "adapter_model.safetensors").read_bytes()


def figures(folder):
    return [(row["step"], row["reward"], row["loss"], row["grad_norm"]) for row in load_log(folder)]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert main([*COMMAND, str(folder)]) == 0
    assert weights(folder) != weights(folder, "warm_start")
    assert min(row["no_spread"] for row in load_log(folder)) < 1
    return folder


@pytest.mark.skipif(sys.platform != "linux", reason="forks after importing torch")
def test_sigkill_in_every_stage_and_mid_save_changes_nothing(unbroken, tmp_path):
    files = [
        "run.json",
        "trajectories.jsonl",
        "warm_start/step-000006.pt",
        "warm_start_log.csv",
        "/warm_start",
    ]
    files += [
        "/log.csv",
        "grpo/step-000004.pt",
        "grpo/step-000006.pt",
        "/trained",
        "trained.jsonl",
        "report.json",
    ]
    command = [sys.executable, TESTS / "killed_runs.py", json.dumps(files), *COMMAND, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    for stage, step in [("warm_start", 4), ("warm_start", 100), ("grpo", 2), ("grpo", 4), ("grpo", 6)]:
        assert f"Resuming {stage} after step {step}." in done.stderr
    assert weights(tmp_path) == weights(unbroken) and figures(tmp_path) == figures(unbroken)
    assert load_report(tmp_path)["policies"] == load_report(unbroken)["policies"]
    assert not [*tmp_path.rglob("*.partial"), *tmp_path.rglob("*.pt")]


def stop_at(step, run, monkeypatch):
    def stopping(_, row):
        if row["step"] == step:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Monitor, "__call__", stopping)
        run.train()


def test_a_damaged_newest_checkpoint_falls_back_to_the_one_before(unbroken, tmp_path, monkeypatch):
    run = Run(make_env("building"), LEARNS, tmp_path)
    stop_at(5, run, monkeypatch)
    newest = tmp_path / "checkpoints/grpo/step-000004.pt"
    data = bytearray(newest.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 300] = bytes(300)
    newest.write_bytes(data)
    with pytest.warns(UserWarning, match="step-000004.pt is damaged"):
        run.train()
    assert weights(tmp_path) == weights(unbroken)


@pytest.mark.skipif(sys.platform != "linux", reason="uses a limit on file size")
def test_a_write_that_runs_out_of_room_loses_nothing(unbroken, tmp_path, monkeypatch):
    import resource

    run, limits = Run(make_env("building"), LEARNS, tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    stop_at(3, run, monkeypatch)
    save = Checkpoints.save

    def cramped(self, state):
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
        try:
            save(self, state)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch, pytest.raises(CourseError, match=r"Can't write .*step-000004"):
        patch.setattr(Checkpoints, "save", cramped)
        run.train()
    assert [path.name for path in (tmp_path / "checkpoints/grpo").iterdir()] == ["step-000002.pt"]
    run.train()
    assert weights(tmp_path) == weights(unbroken)


def test_a_full_disk_gets_one_message_and_keeps_the_old_file(unbroken, monkeypatch, capsys):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = (unbroken / "run.json").read_text()
    monkeypatch.setattr(os, "fsync", full)
    assert main([*COMMAND, str(unbroken)]) == 2
    assert "No space left" in capsys.readouterr().err and (unbroken / "run.json").read_text() == before


@pytest.mark.parametrize("damage", [b"", b"PK junk"])
def test_with_no_whole_checkpoint_the_stage_starts_again(damage, tmp_path):
    (tmp_path / "step-000002.pt").write_bytes(damage)
    with pytest.warns(UserWarning, match="damaged"):
        assert Checkpoints(tmp_path).newest() is None


def test_a_checkpoint_from_a_later_release_is_refused_and_kept(tmp_path):
    torch.save({"format": "grpo-course/checkpoint", "version": 99}, tmp_path / "step-000002.pt")
    with pytest.raises(CourseError, match="version 99"):
        Checkpoints(tmp_path).newest()
    assert (tmp_path / "step-000002.pt").exists()


def test_settings_can_be_put_right_only_until_something_is_trained(tmp_path):
    env = make_env("building")
    with pytest.raises(CourseError, match="Can't load the model"):
        Run(env, PROFILE.but(model=str(tmp_path / "typo")), tmp_path).warm_start()
    Run(env, PROFILE.but(warm_steps=1), tmp_path).warm_start()
    assert Run(env, PROFILE.but(warm_steps=1, prompts_per_pass=1), tmp_path).profile.prompts_per_pass == 1
    with pytest.raises(CourseError, match="warm_steps was 1, not 40"):
        Run(env, PROFILE.but(warm_steps=40), tmp_path)
    assert Run(env, PROFILE, tmp_path).profile.warm_steps == 1  # not named, so as it began


@pytest.mark.parametrize("begun", ["auto", "bf16"])
def test_a_run_keeps_the_precision_that_it_began_with_unless_another_is_named(begun, tmp_path, monkeypatch):
    env, profile = make_env("building"), get_profile("dry").but(steps=1, signal_check="off")
    monkeypatch.setattr("grpo_course.core.agent.fastest_precision", lambda _: "bf16")
    Run(env, profile.but(precision=begun), tmp_path).train()
    monkeypatch.setattr("grpo_course.core.agent.fastest_precision", lambda _: "fp32")
    assert Run(env, profile, tmp_path).stages.agent(None).engine.precision == "bf16"
    assert Run(env, profile.but(precision="fp32"), tmp_path).stages.agent(None).engine.precision == "fp32"


def test_minutes_fit_the_steps_once(tmp_path, monkeypatch):
    from grpo_course.checks.pace import Pace
    from grpo_course.runs import run as pipeline

    profile = PROFILE.but(warm_steps=1).but(minutes=1)
    monkeypatch.setattr(pipeline, "measure_pace", lambda *_: Pace(first_step=20, step=8, validation=4))
    stop_at(3, Run(make_env("building"), profile, tmp_path), monkeypatch)
    monkeypatch.setattr(pipeline, "measure_pace", None)
    Run(make_env("building"), profile, tmp_path).train()
    assert len(load_log(tmp_path)) == json.loads((tmp_path / "run.json").read_text())["fitted"]["steps"] == 5
    with pytest.raises(CourseError, match="too little"):
        Pace(90, 1, 1).steps_in(profile)
