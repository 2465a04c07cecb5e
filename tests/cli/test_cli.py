"""The commands, through their real entry point, in the dry profile."""

import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import grpo_course
import pytest
from commands import printed
from grpo_course import load_log, load_report, make_env
from grpo_course.cli import main
from grpo_course.storage.run_folder import RunFolder

TOY = Path(__file__).parent.with_name("toy.py")
RUN = ["run", "building", "--profile", "dry", "--set=recipe=warm_start", "--out"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "first"
    assert main([*RUN, str(folder), "--imitation"]) == 0
    return folder


def test_a_run_reports_every_policy(finished):
    report = load_report(finished)
    scripts = ["random", "constant", "teacher", "heuristic", "planner"]
    assert list(report["policies"]) == [*scripts, "base", "warm_start", "imitation", "trained"]
    assert report["policies"]["base"]["valid_rate"] == 0
    assert "mean nothing" in report["note"] and not report["verdict"]["passed"]
    assert [row["step"] for row in load_log(finished)] == [1, 2, 3, 4]
    assert (finished / "report.png").read_bytes().startswith(b"\x89PNG")


def test_an_interrupted_run_resumes_to_the_same_weights(finished, tmp_path, capsys):
    folder = shutil.copytree(finished, tmp_path / "moved")
    (folder / "trained").rename(folder / "trained.partial")
    (folder / "episodes" / "trained.jsonl").unlink()
    weights = "adapter_model.safetensors"
    made = (folder / "warm_start" / weights).stat().st_mtime_ns
    assert printed(capsys, *RUN, folder)["policies"] == load_report(finished)["policies"]
    assert (folder / "trained" / weights).read_bytes() == (finished / "trained" / weights).read_bytes()
    assert (folder / "warm_start" / weights).stat().st_mtime_ns == made


def test_eval_of_a_run_folder_repeats_its_report(finished, capsys):
    names = [finished, finished / "warm_start", "teacher"]
    result = printed(capsys, "eval", "building", "--episodes", 3, *(f"--policy={name}" for name in names))
    recorded = load_report(finished)["policies"]
    assert list(result["policies"].values()) == [recorded[n] for n in ("trained", "warm_start", "teacher")]


def test_eval_covers_every_task(capsys, tmp_path):
    plot = tmp_path / "tasks.png"
    result = printed(
        capsys, "eval", "building", "--task=all", "--policy=teacher", "--episodes=2", "--plot", plot
    )
    assert list(result["tasks"]) == list(make_env("building").tasks) and plot.exists()


def test_a_run_folder_refuses_other_settings_and_a_second_process(finished, capsys):
    before = (finished / "run.json").read_text()
    assert main([*RUN, str(finished), "--seed", "1"]) == 2
    assert "seed was 0, not 1" in capsys.readouterr().err
    with RunFolder(finished).locked():
        assert main([*RUN, str(finished)]) == 2
    assert "Another process" in capsys.readouterr().err
    assert (finished / "run.json").read_text() == before


def test_a_users_environment_runs(tmp_path, capsys):
    report = printed(capsys, "run", f"{TOY}:Lamp", "--set=teacher=random", "--steps=1", "--out", tmp_path)
    assert list(report["policies"]) == ["random", "constant", "base", "warm_start", "trained"]


def test_play_prints_a_line_per_step_and_counts_bad_replies(capsys, monkeypatch):
    lines = [b"\xff junk", b""] + [b'{"hvac_power_level": 0.3, "thermal_charge_rate": 0}'] * 20
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\r\n".join(lines))))
    assert main(["play", "building", "--json"]) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["valid"] for row in rows] == [True, False, False] + [True] * 10
    assert [row["done"] for row in rows] == [False] * 12 + [True]


def test_audit_exits_1_when_a_degenerate_policy_pays(capsys):
    assert not printed(capsys, "audit", f"{TOY}:Cheatable", status=1)["passed"]
    assert printed(capsys, "audit", f"{TOY}:Lamp")["passed"]


def test_doctor_names_the_profile(capsys):
    main(["doctor", "--json"])
    checks = {check["name"]: check for check in json.loads(capsys.readouterr().out)["checks"]}
    assert checks["trl"]["ok"] and checks["profile"]["detail"].startswith("dry")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("play attic", "Unknown environment"),
        ("play building --task golf", "no task 'golf'"),
        ("eval building --policy wizard", "Unknown policy"),
        ("eval building --policy teacher --episodes 0", "episodes"),
        ("eval building --policy teacher --policy ./full", "Can't load the model"),
        ("eval building --policy teacher --plot nowhere/x.png", "--plot"),
        ("run building --out full", "not a run"),
        ("run building --out new --steps -1", "steps"),
        ("run building --out new --set beta=high", "beta"),
        ("run building --out new --set teacher=wizard", "wizard"),
    ],
)
def test_a_mistake_gets_one_message_and_exit_2(command, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / "thesis.txt").write_text("mine")
    assert main(command.split()) == 2
    out, err = capsys.readouterr()
    assert not out and message in err and len(err.splitlines()) == 1
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["full", "thesis.txt"]


def test_importing_the_course_loads_no_training_library():
    code = """import sys, grpo_course.cli, grpo_course.envs as envs
[*map(envs.make_env, envs.BUILT_IN)]
print(*sys.modules)"""
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "grpo_course.envs.building" in loaded and not loaded & {"torch", "transformers", "trl", "peft"}


def test_every_public_name_exists():
    assert all(callable(getattr(grpo_course, name)) for name in grpo_course.__all__)


def test_a_reader_that_stops_early_gets_no_error():
    reading, writing = os.pipe()
    os.close(reading)
    line = [sys.executable, "-m", "grpo_course", "eval", "building", "--policy=teacher", "--episodes=1"]
    done = subprocess.run(line, stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert done.returncode == 141 and "pipe" not in done.stderr.lower()
