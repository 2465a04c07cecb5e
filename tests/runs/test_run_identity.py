"""A run never mixes results from before and after an edit, and a user's mistake is pointed at."""

import json
import os
import random
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from grpo_course import (
    CourseError,
    Episode,
    PromptsEnv,
    Reply,
    Run,
    Step,
    check_env,
    collect,
    get_profile,
    repeat,
)
from grpo_course.cli import main
from toy import Lamp

QUICK = ["--profile=dry", "--steps=1", "--reply-tokens=12", "--set=signal_check=off", "--out=run"]
ROWS = [{"prompt": f"question {n}", "answer": n} for n in range(200)]
LAMP = Path(__file__).parent.with_name("toy.py").read_text()


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, ROWS[:40])))
    Path("mine.py").write_text("def grade(reply, row):\n    return 0.25\n")
    Path("bonus.py").write_text("def bonus(episode, reply):\n    return 0.1\n")
    Path("lamp.py").write_text(LAMP)


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


@pytest.mark.parametrize(
    ("words", "change", "named"),
    [
        (["rows.jsonl", "--score=mine.py:grade"], ("mine.py", "0.25", "0.75"), "the scorer"),
        (["rows.jsonl", "--score=mine.py:grade"], ("rows.jsonl", "question 7", "other"), "the prompts"),
        (["lamp.py:Lamp", "--reward=bonus.py:bonus"], ("bonus.py", "0.1", "-5.0"), "the reward bonus"),
        (["lamp.py:Lamp"], ("lamp.py", "< 0.5", "< 0.4"), "the environment's code"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_edit_after_training_is_refused_by_name_unless_it_is_accepted(home, words, change, named, capsys):
    assert main(["run", *words, *QUICK]) == 0
    weights = Path("run/trained/adapter_model.safetensors").read_bytes()
    edit(*change)
    assert main(["run", *words, *QUICK]) == 2 and named in capsys.readouterr().err
    assert main(["run", *words, *QUICK, "--accept-changes"]) == 0
    said = capsys.readouterr()
    assert "test episodes with base" in said.err and f"After training had begun, {named}" in said.out
    assert Path("run/trained/adapter_model.safetensors").read_bytes() == weights


def test_a_comment_is_no_edit_and_an_unreadable_result_is_played_again(home, capsys):
    assert main(["run", "lamp.py:Lamp", *QUICK]) == 0
    before = Path("run/episodes/base.jsonl").read_text()
    edit("lamp.py", "import random", "import random  # for the lamp\n")
    Path("run/episodes/base.jsonl").write_text('{"half')
    assert main(["run", "lamp.py:Lamp", *QUICK]) == 0 and "Setting that file aside" in capsys.readouterr().err
    assert Path("run/episodes/base.jsonl").read_text() == before


def test_a_crash_can_be_mended_before_anything_is_trained(home, capsys):
    edit("mine.py", "0.25", "int(row['prompt'])")
    Path("chats.jsonl").write_text(json.dumps({"prompt": "question 1", "reply": "1"}))
    words = ["run", "rows.jsonl", "--score=mine.py:grade", "--transcripts=chats.jsonl", *QUICK]
    assert main(words) == 2
    message = capsys.readouterr().err
    assert "ValueError" in message and "(mine.py, line 2) on the row 'question" in message
    assert not Path("run/warm_start").exists()
    edit("mine.py", "int(row['prompt'])", "0.5")
    assert main([*words, "--set=warm_steps=1"]) == 0


def test_an_argument_that_changes_the_play_is_noticed(tmp_path):
    class Shouting(Lamp):
        def __init__(self, marks):
            super().__init__()
            self.marks = marks

        def reset(self, seed):
            return super().reset(seed) + "!" * self.marks

    Run(Shouting(1), get_profile("dry").but(steps=1), tmp_path).train()
    with pytest.raises(CourseError, match="how the environment plays"):
        Run(Shouting(2), get_profile("dry").but(steps=1), tmp_path)


def prompts_of(rows, split):
    return {row["prompt"].strip().lower() for row in PromptsEnv(rows, "number").rows[split]}


def test_a_prompts_split_depends_on_that_prompt_alone():
    trained, rng = prompts_of(ROWS, "train"), random.Random(0)
    respelled = [{"prompt": f"{row['prompt'].upper()}\N{NO-BREAK SPACE}", "answer": 0} for row in ROWS]
    for rows in (
        [*ROWS, {"prompt": "one more", "answer": 1}],
        rng.sample(ROWS, 150),
        respelled,
        ROWS + respelled,
    ):
        assert prompts_of(rows, "test") and not trained & prompts_of(rows, "test")
    assert sum(map(len, PromptsEnv(ROWS * 2, "number").rows.values())) == 400
    with pytest.warns(UserWarning, match="10 prompts are too few"):
        assert all(PromptsEnv(ROWS[:10], "number").rows.values())


def test_an_exception_names_the_users_line_the_seed_and_the_reply():
    class Careless(Lamp):
        def step(self, reply):
            return json.loads(reply)

    line = Careless.step.__code__.co_firstlineno + 1
    with pytest.raises(
        CourseError, match=rf"JSONDecodeError.*identity.py, line {line}\) at turn 1 of seed 4.*'oops'"
    ):
        collect(Careless(), repeat("oops"), [4])


def test_a_reward_function_with_other_arguments_is_told_which_it_gets(home, capsys):
    edit("bonus.py", "episode, reply", "text")
    assert main(["audit", "lamp.py:Lamp", "--reward=bonus.py:bonus"]) == 2
    assert "must take (episode, reply) (bonus.py, line 1)" in capsys.readouterr().err


@pytest.mark.parametrize("ends", [(1, 5), (-5, -1), (-1, 0)])
def test_an_invalid_reply_is_paid_the_bottom_of_a_range_that_zero_would_not_suit(ends):
    class Shifted(Lamp):
        reward_range = ends

        def step(self, reply):
            return Step.of(self.parse(reply), "", ends[1], True)

    assert Episode.start(Shifted(), 0).step(Reply("junk")).reward == ends[0]
    assert all(check.ok for check in check_env(Shifted()))


def test_numpys_numbers_become_pythons():
    class Numeric(Lamp):
        def step(self, reply):
            step = super().step(reply)
            return replace(step, reward=np.float32(0.5), done=np.True_, parts={"lit": np.bool_(self.lit)})

        def score(self):
            return np.float32(0.5)

    (played,) = collect(Numeric(), repeat('{"door": 0}'), [0])
    assert (
        json.dumps([played.score, played.turns[0].reward, played.turns[0].parts])
        == '[0.5, 0.5, {"lit": 0.0}]'
    )


@pytest.mark.skipif(sys.platform == "win32", reason="has no umask")
def test_an_export_says_what_was_done_keeps_text_as_text_and_follows_the_umask(home):
    edit("lamp.py", 'name = "lamp"', 'name = "<img src=x> *lamp* ```"')
    assert main(["run", "lamp.py:Lamp", *QUICK]) == 0
    before = os.umask(0o022)
    try:
        assert main(["export", "run", "--out=model"]) == 0
    finally:
        os.umask(before)
    card = Path("model/README.md").read_text()
    assert r"for &lt;img src=x&gt; \*lamp\* \`\`\`," in card and "imitation" not in card
    assert {file.stat().st_mode & 0o777 for file in Path("model").iterdir()} == {0o644}
