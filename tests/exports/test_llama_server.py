"""The commands in a GGUF export's README reproduce the run's test scores in llama.cpp's server."""

import json
import re
import runpy
import shutil
import sys

import pytest
from grpo_course import Episode, Reply, load_report, load_trajectories, make_env
from grpo_course.exports.gguf import check

pytest.importorskip("gguf")
pytestmark = pytest.mark.skipif(not shutil.which(check.PROGRAM), reason="llama.cpp is not on the PATH")
ENVIRONMENTS = """
import random
from typing import Literal

import grpo_course as course


class Ticket(course.Action):
    team: Literal["billing", "shipping", "technical"]
    urgent: bool


class Triage(course.Env):
    action_schema = Ticket
    system_prompt = "Route the ticket."

    def reset(self, seed):
        self.teams = random.Random(seed).sample(["billing", "shipping", "technical"], 2)
        return f"Ticket {seed} is about {self.teams[0]}."

    def step(self, reply):
        parsed = self.parse(reply)
        return course.Step.of(parsed, "", float(self.teams[0] in reply), True)


class NarrowedTriage(Triage):
    def reply_schema(self):
        return course.narrow(super().reply_schema(), team=sorted(self.teams))
"""


@pytest.fixture
def export_triage(home, make_run, exported, tmp_path, monkeypatch):
    """Export a run, and change to its directory. Return its environment and run directory."""

    def export(class_name):
        (home / "triage.py").write_text(ENVIRONMENTS)
        run = make_run(class_name, f"triage.py:{class_name}", "--set=test_episodes=14", "--force")
        exported(run, "--gguf", "--out", tmp_path / "out", "--check=1")
        monkeypatch.chdir(tmp_path / "out")
        monkeypatch.syspath_prepend(tmp_path / "out")
        return make_env(f"{home / 'triage.py'}:{class_name}"), run

    return export


def assert_scores_match_run(env, run, request_reply):
    scores = []
    for trajectory in load_trajectories(run / "episodes/trained.jsonl"):
        episode = Episode.start(env, trajectory.seed)
        reply = request_reply(episode)
        assert reply == trajectory.turns[0].reply
        scores.append(episode.step(Reply(reply)).reward)
    assert scores == load_report(run)["policies"]["trained"]["scores"]


def run_ask_script(server, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["ask.py", *arguments, "--server", server.address])
    capsys.readouterr()
    runpy.run_path("ask.py", run_name="__main__")
    return capsys.readouterr().out.removesuffix("\n")


def test_grammar_file_reproduces_test_scores(export_triage, tmp_path, monkeypatch, capsys):
    env, run = export_triage("Triage")
    options = re.search(r"llama-server -m model.gguf (--.*)", (tmp_path / "out/README.md").read_text())[1]
    system = json.loads((tmp_path / "out/defaults.json").read_text())["system"]
    with check.serving(tmp_path / "out/model.gguf", 512, options.split()) as server:

        def request_chat_completion(episode):
            messages = [{"role": "system", "content": system}, {"role": "user", "content": episode.prompt}]
            return server.post("/v1/chat/completions", messages=messages)["choices"][0]["message"]["content"]

        assert_scores_match_run(env, run, request_chat_completion)
        assert_scores_match_run(env, run, lambda e: run_ask_script(server, monkeypatch, capsys, e.prompt))


def test_ask_script_reproduces_test_scores_with_varying_schema(export_triage, tmp_path, monkeypatch, capsys):
    env, run = export_triage("NarrowedTriage")
    assert not (tmp_path / "out/reply.gbnf").exists()
    with check.serving(tmp_path / "out/model.gguf", 512, []) as server:

        def request_reply(episode):
            (tmp_path / "out/turn_schema.json").write_text(json.dumps(episode.env.reply_schema()))
            return run_ask_script(server, monkeypatch, capsys, episode.prompt, "--schema=turn_schema.json")

        assert_scores_match_run(env, run, request_reply)
        with pytest.raises(SystemExit):
            run_ask_script(server, monkeypatch, capsys, "A prompt")
    assert "--schema FILE is required" in capsys.readouterr().err


def test_ask_script_accepts_history(rows_run, exported, tmp_path, monkeypatch, capsys):
    exported(rows_run, "--gguf", "--out", tmp_path / "out", "--check=1")
    monkeypatch.chdir(tmp_path / "out")
    system, *history, prompt = load_report(rows_run)["test_messages"][0]
    (tmp_path / "out/history.json").write_text(json.dumps(history))
    arguments = [prompt["content"], "--system", system["content"], "--history=history.json"]
    with check.serving(tmp_path / "out/model.gguf", 1024) as server:
        reply = run_ask_script(server, monkeypatch, capsys, *arguments)
    assert reply.startswith(load_trajectories(rows_run / "episodes/trained.jsonl")[0].turns[0].reply)


@pytest.mark.parametrize("run_name", ["rows_run", "tools_run"])
def test_gguf_template_has_defaults_of_modelfile_template(run_name, request, exported, tmp_path):
    """Ollama renders the GGUF's template with llama.cpp if that template supports tools or thinking."""
    run = request.getfixturevalue(run_name)
    exported(run, "--gguf", "--out", tmp_path / "out", "--check=1")
    defaults = json.loads((tmp_path / "out/defaults.json").read_text())
    user = {"role": "user", "content": "40 + 3?"}
    explicit = [user | {"tools": defaults["tools"]}]
    if defaults["system"]:
        explicit = [{"role": "system", "content": defaults["system"]}, user]
    with check.serving(tmp_path / "out/model.gguf", 1024) as server:
        assert server.encode([user]) == server.encode(explicit)
