"""What a learner brings: an environment, reward functions, transcripts, or only prompts."""

import copy
import json
import random
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path
from typing import Literal

import pytest
from grpo_course import (
    CourseError,
    Env,
    Episode,
    PromptsEnv,
    Reply,
    Reward,
    Run,
    Step,
    Term,
    check_env,
    collect,
    get_profile,
    load_log,
    make_env,
    repeat,
    scripted,
)
from grpo_course.cli import main
from grpo_course.storage.transcripts import load_transcripts
from toy import Door

RIGHT, LEFT = Reply('{"door": 1}'), Reply('{"door": 0}')


class Least(Env):
    """Only what is required."""

    action_schema = Door

    def reset(self, seed):
        self.rng, self.seen = random.Random(seed), []
        return self.show()

    def show(self):
        self.seen.append(self.rng.randrange(2))
        return f"door {self.seen[-1]}"

    def step(self, reply):
        parsed = self.parse(reply)
        return Step.of(
            parsed,
            reward=float(parsed.action == {"door": self.seen[-1]}),
            prompt=self.show(),
            done=len(self.seen) > 4,
        )


def broken(**methods):
    return type("Broken", (Least,), methods)()


def stepping(**changes):
    return broken(step=lambda self, reply: replace(Least.step(self, reply), **changes))


def test_the_least_environment_passes_and_is_scored_by_its_mean_reward():
    assert all(check.ok for check in check_env(Least()))
    (played,) = collect(Least(), repeat(RIGHT.text, "junk"), [1])
    assert played.score == sum(turn.reward for turn in played.turns) / 4 and played.turns[1].reward == 0


@pytest.mark.parametrize(
    ("env", "rule", "advice"),
    [
        (broken(action_schema=dict), "schema", "subclass of grpo_course.Action"),
        (broken(reset=lambda self, seed: None), "episodes", "first prompt as text"),
        (broken(step=lambda self, reply: ("", 0, True)), "episodes", "grpo_course.Step"),
        (stepping(done=False), "episodes", "Set `done`"),
        (stepping(reward=7.0), "episodes", "reward_range"),
        (stepping(reward=float("nan")), "episodes", "reward_range"),
        (broken(score=lambda self: 2), "episodes", "0 to 1"),
        (broken(reply_schema=lambda self: {"enum": []}), "episodes", "Can't constrain"),
        (stepping(error=None), "bad replies", "passed as valid"),
        (
            broken(step=lambda self, r: json.loads(r) and Least.step(self, r)),
            "bad replies",
            "JSONDecodeError",
        ),
        (broken(reset=lambda self, seed: Least.reset(self, 0)), "seeds", "one and the same"),
        (broken(reset=lambda self, seed: Least.reset(self, random.random())), "determinism", "random.Random"),
        (broken(fork=lambda self: copy.copy(self)), "forks", "Make `fork` copy"),
        (broken(__init__=lambda self: None), "schema", "super().__init__"),
        (broken(scripts=lambda self: {"teacher": lambda env: None}), "scripts", "'teacher' failed"),
        (broken(scripts=lambda self: {"teacher": lambda env: {"door": 7}}), "scripts", "No reply of"),
        (broken(continuation="gone"), "scripts", "`continuation` is 'gone'"),
        (broken(blind_plans=lambda self: [{"door": 0}]), "scripts", "must be a list"),
        (broken(metrics=lambda self: {"rate": {1}}), "records", "can't be saved"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_checker_says_what_to_fix(env, rule, advice):
    failed = {check.name: check.detail for check in check_env(env) if not check.ok}
    assert advice in failed[rule]


def test_the_checker_shows_progress_and_names_a_step_that_hangs():
    def step(self, reply):
        if not reply:
            threading.Event().wait()
        return Least.step(self, reply)

    said = []
    *passed, last = check_env(broken(step=step), patience=0.5, progress=said.append)
    assert all(check.ok for check in passed) and (last.name, last.ok) == ("bad replies", False)
    assert "`step` had not returned" in last.detail and "test_own_environment.py, line" in last.detail
    assert said[0].startswith("Checking schema")


def test_dataset_with_a_trl_reward_passes_the_checker():
    env = PromptsEnv(
        [{"prompt": str(n)} for n in range(40)], lambda completions, **_: [0.5] * len(completions)
    )
    assert all(check.ok for check in check_env(env))


def test_a_schema_of_optional_fields_passes_the_checker():
    class Ajar(Door):
        door: Literal[0, 1] = 0

    assert all(check.ok for check in check_env(broken(action_schema=Ajar)))


def test_the_checker_finds_set_ordering_through_a_second_process(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(
        f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})\nfrom toy import Lamp\n"
        "class Mine(Lamp):\n"
        "    def reset(self, seed): return super().reset(seed) + ''.join(set('abcdefgh'))\n"
    )
    assert main(["check", f"{tmp_path}/mine.py:Mine"]) == 1
    assert "FAIL processes" in capsys.readouterr().out


def test_new_writes_an_environment_whose_test_passes_and_whose_server_stands_alone(tmp_path):
    folder = tmp_path / "help_desk"
    assert main(["new", str(folder)]) == 0
    assert main(["new", str(folder)]) == main(["new", str(tmp_path / "9 lives")]) == 2
    assert subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=folder).returncode == 0
    code = """import sys, pathlib
sys.path.insert(0, "server/vendor")
from server.app import app
import grpo_course
assert "vendor" in grpo_course.__file__ and "torch" not in sys.modules
from openenv.cli._cli_utils import validate_env_structure
validate_env_structure(pathlib.Path("."))
from starlette.testclient import TestClient
with TestClient(app).websocket_connect("/ws") as link:
    link.send_json({"type": "reset", "data": {"seed": 1}})
    print(link.receive_json()["data"]["observation"]["prompt"])"""
    shown = subprocess.check_output([sys.executable, "-c", code], cwd=folder, text=True).strip()
    assert shown == make_env(f"{folder}/environment.py:HelpDeskEnv").reset(1)


def test_with_no_teacher_the_best_of_sampled_actions_stands_in(tmp_path):
    env = Least()
    assert sum(t.score for t in collect(env, scripted(env, "best_sampled"), range(20))) > 18
    assert {t.policy for t in Run(env, get_profile("dry"), tmp_path).collect()} == {"best_sampled"}


def test_terms_are_weighted_paid_only_to_valid_replies_and_shown_the_state_before_the_reply():
    def echoes(episode, reply):
        return episode.prompt[-1] == reply.text[-2]

    reward, episode = Reward(step=0, final=0, terms=[Term(echoes, 0.5)]), Episode.start(Least(), 0)
    judged = reward.judge_all([episode] * 3, [RIGHT, LEFT, Reply("11")])
    assert [j.total for j in judged] == [0.5, 0, -2] and episode.prompt == "door 1"
    steps = [episode.step(RIGHT) for _ in range(4)]
    assert reward.judge_episode(episode, steps).terms == {"echoes": 0.5 * episode.score()}
    with pytest.raises(CourseError, match="<lambda> returned None"):
        Reward(terms=[Term(lambda *_: None)])(Episode.start(Least(), 0), RIGHT)


def test_prompts_a_score_function_a_reward_and_transcripts_from_the_command_line(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("prompts.jsonl").write_text("\n".join(json.dumps({"prompt": f"say {n}", "n": n}) for n in range(14)))
    Path("chats.json").write_text(json.dumps([{"prompt": "say 1", "reply": "1"}]))
    Path("mine.py").write_text(
        "def right(reply, row): return str(row['n']) in reply\n"
        "def short(episode, reply): return -len(reply.text)"
    )
    command = ["run", "prompts.jsonl", "--score=mine.py:right", "--profile=dry", "--steps=2", "--json"]
    assert main([*command, "--reward=mine.py:short=0.1", "--transcripts=chats.json", "--out=run"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["policies"]["trained"]["valid_rate"] == 1 and report["policies"]["trained"]["episodes"] == 2
    assert load_log("run")[0]["term_short"] < 0
    assert main([*command, "--reply-tokens=4", "--set=recipe=warm_start", "--out=cold"]) == 0
    assert "starts from the model as it is" in capsys.readouterr().err
    assert main([*command, "--reward=mine.py:missing", "--out=never"]) == 2 and not Path("never").exists()


def test_no_test_prompt_is_ever_trained_on():
    env = PromptsEnv([{"prompt": str(n % 40)} for n in range(80)], lambda *_: 1)
    train, validation, test = ({env.reset(s) for s in env.seeds(split, 500)} for split in env.rows)
    assert len(train) + len(validation) + len(test) == len(train | validation | test) == 40


def test_transcripts_load_as_chats_and_a_bad_one_is_named(tmp_path):
    chat = [{"role": role, "content": role} for role in ("system", "user", "assistant", "user", "assistant")]
    (file := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}))
    assert [(t.prompt, t.reply) for t in load_transcripts(file)[0].turns] == [("user", "assistant")] * 2
    file.write_text("\n" + json.dumps({"messages": chat[:-1]}))
    with pytest.raises(CourseError, match="line 2: messages"):
        load_transcripts(file)
