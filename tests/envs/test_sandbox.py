"""The live services: they break and mend as the simulator says, and never outlive their block."""

import json
import os
import signal
import subprocess
import sys
from http.client import HTTPException

import psutil
import pytest
from grpo_course import CourseError, collect, make_env, scripted, seeds
from grpo_course.cli import main
from grpo_course.envs.incident import service
from grpo_course.envs.incident.sandbox import Sandbox
from grpo_course.envs.incident.system import CURES, FAMILIES, NEEDS, Reading


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox() as live:
        yield live


@pytest.mark.parametrize("cause", CURES)
def test_only_the_right_fix_mends_a_live_service(sandbox, cause):
    sandbox.reset()
    sandbox.inject("auth", cause)
    assert (
        sandbox.probe("notifications") == Reading(upstream="payments") and sandbox.probe("analytics").healthy
    )
    assert sandbox.log("auth") == Reading(cause)  # nobody probed it: payments called it
    for fix in FAMILIES.keys() - {CURES[cause]}:
        assert not sandbox.fix("auth", fix) and sandbox.probe("auth") == Reading("bad change")
        assert sandbox.roll_back("auth") and sandbox.probe("auth") == Reading(cause)
    assert sandbox.fix("auth", CURES[cause]) and all(sandbox.probe(name).healthy for name in NEEDS)


def test_the_services_are_five_processes_on_loopback_that_obey_only_their_owner(sandbox):
    for process in sandbox.processes.values():
        listening = [c for c in psutil.Process(process.pid).net_connections() if c.status == "LISTEN"]
        assert [c.laddr.ip for c in listening] == ["127.0.0.1"]
    assert len({process.pid for process in sandbox.processes.values()}) == 5
    with pytest.raises((HTTPException, ConnectionError)):
        service.call(sandbox.ports["auth"], "reset", {}, "another token")


@pytest.mark.parametrize("task", ["easy", "nightmare"])
def test_noisy_drills_play_out_the_same_live_as_simulated(task):
    env = make_env("incident", task).with_drill()
    policy = scripted(env, "heuristic", noise=0.5)
    with env.sandbox() as live:
        assert collect(live, policy, range(4)) == collect(env, policy, range(4))
        with pytest.raises(CourseError, match="can't be forked"):
            live.fork()


def test_heuristic_resolves_easy_incidents_live():
    env = make_env("incident")
    with env.sandbox() as live:
        played = collect(live, scripted(env, "heuristic"), seeds("validation", 10))
    assert all(t.metrics["fixed"] == 1 and t.score > 0.9 for t in played)
    assert all(process.poll() is not None for process in live.system.processes.values())


def test_a_service_that_dies_is_an_error_and_the_rest_are_stopped():
    env = make_env("incident")
    with pytest.raises(CourseError, match=r"sandbox failed.*database stopped"), env.sandbox() as live:
        live.system.processes["database"].kill()
        live.system.processes["database"].wait()
        collect(live, scripted(env, "heuristic"), [0])
    assert all(process.poll() is not None for process in live.system.processes.values())


def test_a_sandbox_that_cannot_start_is_an_error_and_no_score(tmp_path, monkeypatch, capsys):
    (broken := tmp_path / "service.py").write_text("raise OSError('no free port')")
    monkeypatch.setattr(service, "__file__", str(broken))
    assert main(["eval", "incident", "--sandbox", "--policy", "heuristic", "--json"]) == 2
    out, err = capsys.readouterr()
    assert not out and "did not start: OSError: no free port" in err


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
@pytest.mark.parametrize("stop", ["SIGINT", "SIGKILL"])
def test_the_services_stop_when_their_owner_is_stopped(stop):
    code = """import signal, time
from grpo_course import make_env
signal.signal(signal.SIGINT, signal.default_int_handler)
with make_env("incident").sandbox():
    print(flush=True)
    time.sleep(60)"""
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as owner:
        owner.stdout.readline()
        services = psutil.Process(owner.pid).children()
        owner.send_signal(getattr(signal, stop))
    _, left = psutil.wait_procs(services, timeout=3)
    assert len(services) == 5 and all(process.status() == psutil.STATUS_ZOMBIE for process in left)


def test_eval_sets_the_sandbox_beside_the_simulator(tmp_path, capsys):
    command = ["eval", "incident", "--sandbox", "--policy=teacher", "--episodes=2"]
    assert main([*command, "--drill", "2", "--drill-seed", "7", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (
        report["drill"] == {"faults": 2, "seed": 7} and report["simulator"]["policies"] == report["policies"]
    )
    assert "drill on time" in report["policies"]["teacher"]["metrics"]
    assert main([*command, "--task=all", "--draw", str(tmp_path / "timeline.png")]) == 0
    out = capsys.readouterr().out
    wanted = (
        "nightmare",
        "simulator",
        "sandbox",
        "root cause found",
        "deadline met",
        "steps",
        "invalid replies",
    )
    assert all(word in out for word in wanted) and (tmp_path / "timeline.png").stat().st_size > 10_000


@pytest.mark.parametrize("flag", ["--sandbox", "--drill"])
def test_an_environment_without_them_says_so(flag, capsys):
    assert main(["eval", "building", "--policy=teacher", flag]) == 2
    assert "building has no" in capsys.readouterr().err
