"""A secret in --env-arg reaches the environment, and no file or message."""

import json
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from grpo_course.cli import main
from grpo_course.support import credentials
from grpo_course.support.credentials import redact_command, redact_secrets

SECRET = "FAKE-KEY-123"
ENVIRONMENT = """
import json
from typing import Literal

import grpo_course as course


class Pick(course.Action):
    side: Literal["a", "b"]


class Service(course.Env):
    action_schema = Pick

    def __init__(self, task=None, api_key="", headers=None, level=0):
        super().__init__(task)
        if not api_key.startswith("FAKE"):
            raise ValueError(f"the service rejected {api_key!r}")
        self.options = {"api_key": api_key, "headers": headers, "level": level}

    def depends_on(self):
        return super().depends_on() | {"the environment's options": json.dumps(self.options)}

    def reset(self, seed):
        return f"n {seed}"

    def step(self, reply):
        return course.Step.of(self.parse(reply), "", float('"a"' in reply), True)
"""
RUN = ["run", "service.py:Service", "--profile=dry", "--steps=1", "--env-arg", "level=3", "--out", "run"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("service.py").write_text(ENVIRONMENT)


def find_files_containing(text):
    return [file for file in Path().rglob("*") if file.is_file() and text.encode() in file.read_bytes()]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "s3cr3t") for name in ("api_key", "OPENAI_API_KEY", "apiKey", "token", "hf_token", "key")),
        *((name, "s3cr3t") for name in ("db_password", "client_secret", "auth", "accesstoken", "pwd")),
        ("password", 123456),
        ("key_openai", "s3cr3t"),
        ("login", "me:s3cr3t"),
        ("database", "postgresql://me:s3cr3t/a+b@db.example/shop"),
        ("credentials", ["me", "s3cr3t"]),
        ("headers", {"Authorization": "Basic s3cr3t"}),
        ("options", [{"headers": {"X-Api-Key": "s3cr3t"}}]),
        ("database", "postgresql://me:s3cr3t@db.example/shop"),
        ("database", "host=db user=me password=s3cr3t"),
        ("url", "https://judge.example/v1?model=a&api_key=s3cr3t"),
        ("judge", "sk-proj-s3cr3t-0123"),
        ("judge", "Bearer s3cr3t-0123"),
        ("auth_header", "Basic s3cr3t"),
        ("header", "X-Api-Key: s3cr3t"),
        ("notify", "https://hooks.slack.com/services/T0/B0/s3cr3t"),
        ("judge", "123456abcdef0123456789abcdef0123"),
        ("judge", "s3cr3tAbCdEfGhIjKlMnOpQrStUv"),
    ],
)
def test_secret_is_redacted_from_arguments_and_commands(name, value):
    redacted = redact_secrets({name: value})
    assert "s3cr3t" not in str(redacted) and "<secret>" in str(redacted)
    assert redact_secrets(redacted) == redacted
    text = value if isinstance(value, str) else json.dumps(value)
    for flag in ("--env-arg ", "--env-arg=", "--env "):
        command = redact_command(f"grpo-course run e.py:E {flag}{shlex.quote(f'{name}={text}')} --out run")
        assert shlex.split(command)[-3].endswith(f"{name}=<secret>")


def test_ordinary_arguments_are_stored_unchanged():
    arguments = {
        **{"max_tokens": 4096, "token_limit": 10000, "tokenizer": "gpt2", "author": "Ann", "monkey": "yes"},
        **{"secret": 7, "token": True, "api_key": "", "desc": ["SF", "FG"], "split": "train[:100]"},
        **{"answer_key": "solution", "stop_token": "DONE"},
        **{"url": "https://a.example/b?page=2", "revision": "0a1b" * 10, "name": "hf_default_config"},
    }
    assert redact_secrets(arguments) == arguments


def test_run_and_exports_store_no_secret(monkeypatch, capsys):
    headers = json.dumps({"Cookie": SECRET})
    assert main([*RUN, "--env-arg", f"api_key={SECRET}", f"--env-arg=headers={headers}"]) == 0
    assert main(["export", "run", "--out", "model"]) == 0
    assert main(["export", "run", "--script", "train_service.py"]) == 2
    output = capsys.readouterr()
    assert "GRPO_SECRET_API_KEY" in output.err and SECRET not in output.out + output.err

    monkeypatch.setenv("GRPO_SECRET_API_KEY", SECRET)
    monkeypatch.setenv("GRPO_SECRET_HEADERS", headers)
    assert main(["export", "run", "--script", "train_service.py"]) == 0
    assert find_files_containing(SECRET) == []
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "argv", ["train_service.py", "--prompts=1", "--tests=1"])
    options = runpy.run_path("train_service.py")["ENV"].options
    assert options == {"api_key": SECRET, "headers": {"Cookie": SECRET}, "level": 3}


def test_resume_requests_secret_again(monkeypatch, capsys):
    assert main([*RUN, "--env-arg", f"api_key={SECRET}"]) == 0
    stored_command = shlex.split(json.loads(Path("run/run.json").read_text())["command"])[1:]
    for command in (RUN, stored_command):
        capsys.readouterr()
        assert main(command) == 2
        assert "--env-arg api_key is a secret" in capsys.readouterr().err
    assert main([*RUN, "--env-arg", "api_key=FAKE-ROTATED"]) == 0

    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(credentials, "_prompt_once", lambda name: "FAKE-TYPED")
    assert main(stored_command) == 0
    assert [file.name for file in find_files_containing("FAKE-")] == []


def test_resume_removes_secret_that_earlier_release_stored():
    command = [*RUN, "--env-arg", f"api_key={SECRET}"]
    assert main(command) == 0
    for file in (Path("run/run.json"), Path("run/report.json")):
        file.write_text(file.read_text().replace("<secret>", SECRET))
    assert main(["export", "run", "--out", "model"]) == 0
    assert main(command) == 0
    assert find_files_containing(SECRET) == []


def test_error_message_omits_secret(capsys):
    assert main([*RUN, "--env-arg", "api_key=WRONG-KEY"]) == 2
    assert "the service rejected '<secret>'" in capsys.readouterr().err
