"""Servers that know nothing of the course: OpenEnv's template, others like it, and the home-made kind."""

import datetime
import importlib
import ipaddress
import itertools
import json
import random
import time
from typing import Literal

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from fastapi import FastAPI
from grpo_course import (
    CourseError,
    Episode,
    Reply,
    Reward,
    Run,
    collect,
    connect,
    evaluate,
    get_profile,
    load_log,
    scripted,
)
from grpo_course.cli import main
from grpo_course.core.replies import parse_reply
from grpo_course.remote.schema import action_model
from openenv.cli.__main__ import app as openenv_command
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from pydantic import BaseModel, Field
from servers import running
from starlette.responses import JSONResponse
from typer.testing import CliRunner

UP, DOWN = Reply('{"way": "up", "by": 2}'), Reply('{"way": "down", "by": 1}')


class Walk(Action):
    way: Literal["up", "down"]
    by: int = Field(1, ge=1, le=3)


class Place(Observation):
    height: int


class Hill(Environment):
    """Three steps, each paid by the height reached."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None):
        self.height, self.left = random.Random(seed).randrange(1000), 3
        return Place(height=self.height)

    def step(self, action):
        self.height, self.left = self.height + action.by * (1 if action.way == "up" else -1), self.left - 1
        return Place(height=self.height, reward=self.height, done=not self.left)


def hill(kind=Hill, clients=8):
    return create_fastapi_app(kind, Walk, Place, clients)


def home_made():
    class Order(BaseModel):
        way: Literal["up", "down"]
        by: int = 1

    app, world = FastAPI(), {}

    @app.post("/reset")
    def reset(seed: int = 0):
        world.update(height=seed % 7, left=3)
        return {"height": world["height"]}

    @app.post("/step")
    def step(order: Order):
        world.update(
            height=world["height"] + order.by * (1 if order.way == "up" else -1), left=world["left"] - 1
        )
        return {
            "observation": {"height": world["height"]},
            "reward": world["height"],
            "done": not world["left"],
        }

    @app.get("/grade")
    def grade():
        return {"score": min(1, max(0, world["height"] / 20))}

    app.state.restart = reset
    return app


def test_a_dry_run_against_openenvs_own_template(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")  # so that it doesn't run `uv lock`
    assert CliRunner().invoke(openenv_command, ["init", "echo", "-o", str(tmp_path)]).exit_code == 0
    monkeypatch.syspath_prepend(tmp_path)
    with running(importlib.import_module("echo.server.app").app) as address:
        assert (
            main(["run", address, "--profile=dry", "--max-turns=2", "--json", f"--out={tmp_path}/run"]) == 0
        )
    report = json.loads(capsys.readouterr().out)
    assert "ignores seeds" in report["note"] and report["policies"]["random"]["valid_rate"] == 1
    assert report["policies"].keys() == {"random", "constant", "base", "warm_start", "trained"}


@pytest.mark.parametrize("clients", [1, 8])
def test_forks_are_replayed_over_as_many_connections_as_are_allowed(clients):
    with running(hill(clients=clients)) as address:
        env = connect(address, reward_range=(-10, 1010))
        episode, start = Episode.start(env, 5), random.Random(5).randrange(1000)
        episode.step(UP)
        judged = Reward().judge_all([episode] * 12, [UP, DOWN, Reply('{"way": "left"}')] * 4)
        assert [j.step.reward for j in judged] == [start + 4, start + 1, 0] * 4
        assert [j.step.valid for j in judged[:3]] == [True, True, False] and not env.note
        assert '"way" (up/down)' in env.system_prompt and episode.prompt == f'{{"height": {start + 2}}}'


def test_a_server_that_ignores_seeds_is_named_and_trained_on_by_whole_episodes(tmp_path):
    class Forgetful(Hill):
        def reset(self):
            return super().reset(None)

    with running(hill(Forgetful)) as address:
        env = connect(address)
        assert f"{address} ignores seeds" in evaluate(env, {"random": scripted(env, "random")}, 3)["note"]
        with pytest.raises(CourseError, match=r"ignores seeds.*height"):
            Run(env, get_profile("dry", recipe="warm_start"), tmp_path)
        Run(env, get_profile("dry").but(steps=1, prompts_per_step=1), tmp_path).train()
        assert load_log(tmp_path)[0]["valid"] == 1


def test_a_replay_that_leads_elsewhere_is_an_error():
    drift = itertools.count()

    class Drifting(Hill):
        def reset(self, seed=None):
            return super().reset(seed + (next(drift) if seed > 100 else 0))

    with running(hill(Drifting)) as address:
        episode = Episode.start(connect(address), 500)
        episode.fork().step(UP)
        with pytest.raises(CourseError, match="turn 0 differs in height"):
            episode.fork().step(UP)


def test_a_time_out_is_retried_by_replay_and_an_error_is_never_a_reward():
    stalls = []

    class Flaky(Hill):
        def step(self, action):
            if stalls:
                stalls.pop()()
            return super().step(action)

    with running(hill(Flaky)) as address:
        env = connect(address, timeout=1)
        episode = Episode.start(env, 5)
        first = episode.step(UP).reward
        stalls.append(lambda: time.sleep(2))
        assert episode.step(UP).reward == first + 2 and env.retries >= 1
        stalls.append(lambda: 1 / 0)
        with pytest.raises(CourseError, match="division by zero"):
            episode.step(UP)
        assert len(episode.turns) == 2 and episode.step(UP).reward == first + 4


def certificate(folder):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    signed, pem = builder.add_extension(names, False).sign(key, hashes.SHA256()), serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / "server.pem").write_bytes(secret + signed.public_bytes(pem))
    return str(folder / "server.pem")


def test_https_with_a_token_from_a_server_that_is_slow_to_wake(tmp_path, monkeypatch):
    inner, asleep = hill(), [503, 502]

    async def gate(scope, receive, send):
        if scope["type"] != "lifespan" and dict(scope["headers"]).get(b"authorization") != b"Bearer open":
            return await JSONResponse({}, 401)(scope, receive, send)
        app = JSONResponse({}, asleep.pop()) if asleep and scope["type"] == "http" else inner
        await app(scope, receive, send)

    with running(gate, ssl_certfile=(file := certificate(tmp_path))) as plain:
        address = plain.replace("http", "https")
        with pytest.raises(CourseError, match="CERTIFICATE_VERIFY_FAILED"):
            connect(address)
        monkeypatch.setenv("SSL_CERT_FILE", file)
        with pytest.raises(CourseError, match="OPENENV_TOKEN"):
            connect(address)
        monkeypatch.setenv("OPENENV_TOKEN", "open")
        assert Episode.start(connect(address), 1).step(UP).valid and not asleep


def test_the_home_made_kind_is_forked_by_replay_and_scored_by_grade():
    with running(app := home_made()) as address:
        env = connect(address)
        episode = Episode.start(env, 4)
        episode.step(UP)
        assert [episode.fork().step(reply).reward for reply in (UP, DOWN)] == [8, 5]
        episode.step(UP)
        app.state.restart(0)  # which HTTP gives no sign of
        time.sleep(0.3)
        assert episode.step(UP).reward == 10 and episode.score() == 0.5
        assert [t.score for t in collect(env, lambda es: [UP] * len(es), [0, 2])] == [0.3, 0.4]


def test_a_server_with_no_schema_needs_one(tmp_path):
    app = home_made()
    app.router.routes = [route for route in app.router.routes if route.path != "/openapi.json"]
    (tmp_path / "schema.json").write_text(json.dumps(Walk.model_json_schema()))
    with running(app) as address:
        with pytest.raises(CourseError, match="--schema"):
            connect(address)
        assert Episode.start(connect(address, schema=tmp_path / "schema.json"), 1).step(UP).reward == 3


def test_a_nested_schema_is_checked_and_sampled():
    class Item(BaseModel):
        size: int = Field(ge=1, le=2)

    class Basket(BaseModel):
        items: list[Item] = Field(min_length=1)
        note: str | None = None

    model = action_model(schema := Basket.model_json_schema(), schema)
    assert parse_reply('{"items": [{"size": 2}]}', model).action == {"items": [{"size": 2}], "note": None}
    assert "maximum of 2" in parse_reply('{"items": [{"size": 3}]}', model).error
    assert [{"size": 1}] in model.model_json_schema()["properties"]["items"]["examples"]


@pytest.mark.parametrize("address", ["http://", "http://127.0.0.1:port", "http://me:secret@127.0.0.1"])
def test_a_malformed_address_is_refused_before_any_request(address):
    with pytest.raises(CourseError, match="An address looks like"):
        connect(address)
