"""The course's own server: OpenEnv's tools against it, and what it has to survive."""

import json
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from grpo_course import (
    CourseError,
    Episode,
    Reply,
    Run,
    Server,
    check_env,
    collect,
    connect,
    get_profile,
    load_log,
    make_env,
    scripted,
)
from grpo_course.cli import main
from grpo_course.envs import BUILT_IN
from grpo_course.remote.server import exposure, make_app
from grpo_course.views.monitor import Monitor
from openenv.cli.__main__ import app as openenv_command
from openenv.core.generic_client import GenericEnvClient
from servers import dial, eventually, has_room, running, say
from toy import TwoLamps
from typer.testing import CliRunner

GOOD = '{"hvac_power_level": 0.6, "thermal_charge_rate": 1}'
TOY = f"{Path(__file__).parent.with_name('toy.py')}:TwoLamps"


@pytest.fixture(scope="module")
def building():
    with running(make_app(make_env("building"))) as address:
        yield address


@pytest.fixture(scope="module", autouse=True)
def long_pause(building):
    """Begun first and collected last, so that the minute passes while the other tests run."""

    def play():
        env = connect(building)
        env.reset(3)
        env.step(GOOD)
        time.sleep(60)
        return env.step(GOOD), env.retries

    with ThreadPoolExecutor(1) as worker:
        yield worker.submit(play)


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_environment_passes_the_checks_and_plays_the_same_through_both_clients(name):
    env = make_env(name)
    assert [str(check) for check in check_env(env) if not check.ok] == []
    (local,) = collect(env, scripted(env, "teacher", 0.5), [7])
    with running(make_app(env)) as address:
        assert CliRunner().invoke(openenv_command, ["validate", "--url", address]).exit_code == 0
        with GenericEnvClient(base_url=address).sync() as client:
            assert client.reset(seed=7).observation["prompt"] == local.turns[0].prompt
            results = [client.step({"reply": turn.reply}) for turn in local.turns]
            assert [result.reward for result in results] == [turn.reward for turn in local.turns]
            assert results[-1].done and client.state()["score"] == local.score
        remote, reward = connect(address), get_profile("cpu", env).reward()
        assert collect(remote, scripted(remote, "teacher", 0.5), [7]) == [local]
        first = local.turns[0].said
        assert reward(Episode.start(remote, 7), first) == reward(Episode.start(env, 7), first)


def test_a_preview_is_reachable_and_hidden_state_is_not(building):
    remote, local = connect(building, "cost"), make_env("building", "cost")
    assert remote.reset(4) == local.reset(4)
    assert remote.preview([GOOD]).cost == local.preview([GOOD]).cost
    assert remote.step(GOOD) == local.step(GOOD) and "planner" not in remote.scripts()
    with dial(building) as link:
        say(link, "reset", seed=4)
        assert say(link, "state")["data"].keys() == {"episode_id", "step_count", "score", "metrics"}
        assert say(link, "step", ask="script", arguments={"name": "planner"})["type"] == "error"
        assert "Unknown question" in say(link, "step", ask="day")["data"]["message"]


def test_64_interleaved_clients_stay_apart_and_one_more_is_refused():
    env = make_env("building")
    with running(make_app(env, clients=64)) as address, ExitStack() as stack:
        links = [stack.enter_context(dial(address)) for _ in range(64)]
        episodes = [Episode.start(env, seed) for seed in range(64)]
        for seed, link in enumerate(links):
            say(link, "reset", seed=seed)
        for _ in range(3):
            for link in links:
                link.send(json.dumps({"type": "step", "data": {"reply": GOOD}}))
            rewards = [json.loads(link.recv(30))["data"]["reward"] for link in links]
            assert rewards == [episode.step(Reply(GOOD)).reward for episode in episodes]
        with pytest.raises(CourseError, match="capacity: 64/64"):
            connect(address, tries=1)


def test_abandoned_connections_are_freed():
    with running(make_app(TwoLamps(), clients=1, idle_seconds=1)) as address:
        with dial(address) as cut:
            say(cut, "reset", seed=0)
            cut.socket.shutdown(socket.SHUT_RDWR)
            eventually(lambda: has_room(address))
        eventually(lambda: has_room(address))
        env = connect(address)  # it holds the only place, and says nothing more
        env.reset(1)
        eventually(lambda: has_room(address))
        assert env.step('{"door": 0}').valid and env.retries >= 1


@pytest.mark.parametrize(
    "message",
    [
        "{",
        "[]",
        b"\xff",
        "[" * 100_000,
        json.dumps({"type": "step", "data": {"reply": "x" * 3_000_000}}),
        '{"type": "dance"}',
        '{"type": "step", "data": {"reply": 5}}',
        '{"type": "reset", "data": {"seed": "one"}}',
        '{"type": "reset", "data": {"task": "none"}}',
        '{"type": "step", "data": {"ask": "preview", "arguments": {"plan": []}}}',
    ],
    ids=lambda message: repr(message[:30]),
)
def test_a_bad_message_gets_an_error_and_the_episode_lives_on(building, message):
    with dial(building) as link:
        say(link, "reset", seed=1)
        link.send(message)
        assert json.loads(link.recv(30))["type"] == "error"
        expected = Episode.start(make_env("building"), 1).step(Reply(GOOD)).reward
        assert say(link, "step", reply=GOOD)["data"]["reward"] == expected


def test_plain_http_is_told_where_episodes_live(building):
    with httpx.Client(base_url=building, trust_env=False) as client:
        assert "/ws" in client.post("/step", json={"action": {"reply": GOOD}}).json()["observation"]["error"]
        assert client.post("/step", content=b" " * 2_000_001).status_code == 413


def test_only_another_interface_earns_the_warning(building, capsys):
    assert not exposure("127.0.0.1") and not exposure("localhost") and not exposure("::1")
    assert "no authentication" in exposure("0.0.0.0")
    assert main(["serve", "building", "--port", building.rpartition(":")[2]]) == 2
    assert "Can't listen" in capsys.readouterr().err


def test_a_run_survives_a_killed_server_with_the_rewards_of_one_in_process(tmp_path, monkeypatch):
    """The server dies at step 2 and comes back, and dies for good at step 4. Then the run is resumed."""
    profile = get_profile("dry").but(steps=6, validate_every=0, max_reply_tokens=12, playout_turns=50)
    Run(make_env(TOY), profile, tmp_path / "local").train()
    servers, after_step = [Server(TOY)], Monitor.__call__
    revived = threading.Thread(target=lambda: servers.append(Server(TOY, port=servers[0].port)))
    env = connect(servers[0].address, tries=30)

    def kill(monitor, row):
        after_step(monitor, row)
        if row["step"] == 2:
            servers[0].stop()
            revived.start()
        if row["step"] == 4:
            revived.join()
            servers[1].stop()
            env.pool.tries = 2

    with monkeypatch.context() as patch, pytest.raises(CourseError, match="Nothing was scored"):
        patch.setattr(Monitor, "__call__", kill)
        Run(env, profile, tmp_path / "served").train()
    assert len(load_log(tmp_path / "served")) == 4 and load_log(tmp_path / "served")[-1]["retries"] > 0
    with running(make_app(make_env(TOY))) as address:
        Run(connect(address), profile, tmp_path / "served").train()
    local, served = ([row["reward"] for row in load_log(tmp_path / name)] for name in ("local", "served"))
    assert served == local and len(set(local)) > 2


def test_a_pause_of_a_minute_is_survived_on_the_same_connection(long_pause):
    episode = Episode.start(make_env("building"), 3)
    assert long_pause.result() == ([episode.step(Reply(GOOD)) for _ in range(2)][-1], 0)


def test_serving_loads_no_gradio_and_leaves_it_importable():
    code = """import sys, uvicorn
from grpo_course.cli import main
uvicorn.Server.run = lambda *_, **__: None
assert main(["serve", "building", "--port=0"]) == 0
print(*sys.modules)"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "openenv" in loaded and "gradio" not in loaded  # nor the None that stood in for it
