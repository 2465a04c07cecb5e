"""An exported script trains without the course, and on what the run trained on."""

import json
import os
import re
import runpy
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from grpo_course import Server, load_report
from grpo_course.cli import main
from grpo_course.envs import BUILT_IN
from grpo_course.envs.sources import Source
from grpo_course.storage.run_folder import RunFolder
from packaging.requirements import Requirement
from safetensors.torch import load_file

ROOT = Path(__file__).parents[2]
LAMPS = f"{ROOT / 'tests/toy.py'}:TwoLamps"
pytestmark = pytest.mark.filterwarnings("ignore:.*rollout_func", "ignore:.*stock path")
CASE_LIST_ENVIRONMENT = """
import random

import grpo_course as course


class Label(course.Action):
    positive: bool


class CaseList(course.Env):
    action_schema = Label

    def reset(self, seed):
        self.index = random.Random(seed).randrange(100)
        return f"Is {self.index} even?"

    def step(self, reply):
        parsed = self.parse(reply)
        return course.Step.of(parsed, "", float(parsed.action == {"positive": self.index % 2 == 0}), True)
"""


@pytest.fixture
def run_script(tmp_path, monkeypatch, capsys):
    """In this process, which saves importing torch again. Returns its globals, and the two scores."""

    def run(file, *arguments):
        monkeypatch.syspath_prepend(file.parent)
        monkeypatch.setattr(sys, "argv", [str(file), "--out", str(tmp_path / "trained"), *arguments])
        capsys.readouterr()
        names = runpy.run_path(str(file), run_name="__main__")
        scores = re.findall(r"Held-out score (?:before|after) GRPO: (\S+)", capsys.readouterr().out)
        assert len(scores) == 2
        return names, list(map(float, scores))

    return run


def has_moved(folder):
    weights = load_file(folder / "adapter_model.safetensors")
    return any(own.any() for name, own in weights.items() if "lora_B" in name)


def assert_starts_where_the_run_did(before, run):
    assert before == pytest.approx(load_report(run)["policies"]["base"]["score"], abs=6e-4)


def test_a_datasets_script_has_the_runs_split_rewards_and_options(rows_run, exported, run_script, tmp_path):
    exported(rows_run, "--script", tmp_path / "on_rows.py")
    names, (before, _) = run_script(tmp_path / "on_rows.py")
    assert_starts_where_the_run_did(before, rows_run)
    assert has_moved(tmp_path / "trained")
    assert names["config"].loss_type == "dr_grpo"
    assert names["config"].reward_weights == [1.0, 0.5, 1.0, 2.0, 0.5]

    env = Source.of_run(RunFolder(rows_run).record).make()
    assert sorted(names["train"]["answer"]) == sorted(2 * [row["answer"] for row in env.rows["train"]])
    row = names["train"][0]
    assert row["prompt"][0]["content"] == f"{env.system_prompt}\n\nRule {row['answer'] - 3}."
    assert {type(tag) for tag in names["train"]["tag"]} == {int, str}
    given = {"completion_ids": [[names["END"]]] * 2, "row_json": [row["row_json"]] * 2}
    said = [[{"role": "assistant", "content": f"It is {row['answer'] + off}."}] for off in (0, 1)]
    assert names["number_reward"](completions=said, **given) == [1.0, 0.0]
    copy = tmp_path / "on_rows_files/rewards.py"
    assert copy.read_bytes() == (rows_run.parent / "rewards.py").read_bytes()


@pytest.mark.parametrize(
    ("scorer", "columns", "right", "wrong"),
    [
        ("choice", {"choices": ["red", "green"], "answer": 1}, "B", "A"),
        ("math", {"answer": r"\frac{1}{2}"}, "0.5", "2"),
    ],
)
def test_script_copies_built_in_scorer(
    scorer, columns, right, wrong, home, make_run, exported, run_script, tmp_path
):
    if scorer == "math":
        pytest.importorskip("math_verify")
    (home / f"{scorer}.json").write_text(json.dumps([{"prompt": f"Case {n}?"} | columns for n in range(40)]))
    run = make_run(scorer, f"{scorer}.json", f"--score={scorer}", "--reply-tokens=2", "--force")
    script = tmp_path / f"train_{scorer}.py"
    exported(run, "--script", script)
    names, _ = run_script(script, "--steps=1")
    row = names["train"][0]
    completions = [[{"role": "assistant", "content": reply}] for reply in (right, wrong)]
    reward_function = names["trainer"].reward_funcs[0]
    assert reward_function(completions, [[names["END"]]] * 2, [row["row_json"]] * 2) == [1.0, 0.0]
    assert ("green" in row["prompt"][-1]["content"]) == (scorer == "choice")
    assert ("math-verify" in names["__doc__"]) == (scorer == "math")


def test_script_admits_both_version_sets():
    command = re.search(r"pip install (.*)", (ROOT / "examples/train_building.py").read_text())[1]
    specifiers = {r.name: r.specifier for r in map(Requirement, shlex.split(command))}
    assert list(specifiers["trl"].filter(["1.14.2", "1.15.0", "1.21.1"])) == ["1.14.2", "1.21.1"]
    assert all(version in specifiers["transformers"] for version in ("5.17.0", "5.27.1"))
    assert all(version in specifiers["datasets"] for version in ("4.8.5", "5.3.0"))


def test_two_processes_run_it_where_the_course_cannot_be_imported(rows_run, exported, tmp_path):
    exported(rows_run, "--script", tmp_path / "apart.py")
    (tmp_path / "grpo_course.py").write_text("raise ImportError('there is no course here')")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = f"-m accelerate.commands.launch --multi_gpu --num_processes=2 --main_process_port={port}"
    done = subprocess.run(
        [sys.executable, *launch.split(), "apart.py"],
        cwd=tmp_path,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr[-3000:]
    before, _ = re.findall(r"GRPO: (\S+) on 3 rows", done.stdout)
    assert_starts_where_the_run_did(float(before), rows_run)
    assert has_moved(tmp_path / "trained")


def test_a_tools_result_is_shown_and_carries_no_loss(tools_run, exported, run_script, tmp_path):
    exported(tools_run, "--script", tmp_path / "with_tools.py")
    names, (before, _) = run_script(tmp_path / "with_tools.py")
    assert_starts_where_the_run_did(before, tools_run)

    tokenizer = names["tokenizer"]
    call = '<tool_call>{"name": "add", "arguments": {"a": 40, "b": 3}}</tool_call>'
    lines = iter([call, "43"])
    names["play"].__globals__["generate"] = lambda *_: [[*tokenizer.encode(next(lines)), names["END"]]]
    played = names["play"]([[{"role": "user", "content": "40 + 3?"}]], 1.0)
    pairs = list(zip(played["completion_ids"][0], played["env_mask"][0], strict=True))
    assert tokenizer.decode([token for token, own in pairs if own]) == f"{call}<|end|>43<|end|>"
    told = tokenizer.decode([token for token, own in pairs if not own])
    assert told == "<|start|>user\n<tool_response>43</tool_response><|end|><|start|>assistant\n"


def test_a_shops_script_keeps_its_constraint(shop_run, exported, run_script, tmp_path):
    exported(shop_run, "--script", tmp_path / "in_shop.py")
    names, (before, _) = run_script(tmp_path / "in_shop.py")
    assert_starts_where_the_run_did(before, shop_run)
    assert has_moved(tmp_path / "trained")
    assert "from grpo_course" not in (tmp_path / "in_shop.py").read_text()
    for turn in names["ask"]([names["Game"](0)] * 8, 1.0):
        assert json.loads(names["decode"](turn["completion_ids"]))["order"] in range(10)
        assert sum(turn["env_mask"]) == 1


def test_script_holds_out_test_cases_of_fixed_case_list(make_run, home, exported, run_script, tmp_path):
    (home / "case_list.py").write_text(CASE_LIST_ENVIRONMENT)
    run = make_run("case_list", "case_list.py:CaseList", "--force")
    exported(run, "--script", tmp_path / "on_cases.py")
    names, (before, _) = run_script(tmp_path / "on_cases.py", "--steps=1")
    assert_starts_where_the_run_did(before, run)
    assert names["SEEDS"]["test"] == load_report(run)["seeds"]
    assert set(names["drawn"]) <= set(names["SEEDS"]["train"])
    train, test = ({names["Game"](seed).prompt for seed in names["SEEDS"][split]} for split in names["SEEDS"])
    assert len(train) == 50 and train.isdisjoint(test)


def test_whole_episodes_history_and_further_rewards(
    make_run, home, exported, run_script, tmp_path, monkeypatch
):
    monkeypatch.chdir(home)
    (home / "terms.py").write_text(
        "def late(episode, reply):\n    return len(episode.turns)\n\n\n"
        "def short(completions, **kwargs):\n    return [-len(said[0]['content']) for said in completions]\n"
    )
    options = ["--set=groups=episodes", "--set=history_tokens=60", "--system", 'A """ and a \\']
    run = make_run("lamps", LAMPS, *options, "--reward=terms.py:late=0.1", "--reward=terms.py:short=0.01")
    exported(run, "--script", tmp_path / "in_lamps.py")
    names, (before, _) = run_script(tmp_path / "in_lamps.py")
    assert_starts_where_the_run_did(before, run)
    game = names["Game"](0)
    game.play('{"door": 1}')
    assert [message["content"] for message in game.messages()][::2] == ['A """ and a \\', '{"door": 1}']
    assert names["trainer"].state.log_history[0]["rewards/short_reward/mean"] == -len('{"door": 1}')


def test_a_served_runs_script_calls_the_server(make_run, home, exported, run_script, tmp_path):
    pytest.importorskip("openenv")
    with Server(f"{home / 'shop.py'}:StockEnv") as server:
        run = make_run("served", server.address, "--set=playout_turns=1", "--set=whitening=false")
        exported(run, "--script", tmp_path / "on_server.py")
        names, (before, _) = run_script(tmp_path / "on_server.py")
        names["ENV"].close()
    assert_starts_where_the_run_did(before, run)


def test_a_warm_start_with_no_teacher_is_carried_as_weights(make_run, exported, run_script, tmp_path):
    run = make_run("warm", LAMPS, "--set=teacher=random", "--set=warm_steps=3", "--reply-tokens=8")
    exported(run, "--script", tmp_path / "from_warm.py")
    run_script(tmp_path / "from_warm.py", "--steps=1")  # at a learning rate of 0, as it is still rising
    start, end = (
        load_file(f / "adapter_model.safetensors") for f in (run / "warm_start", tmp_path / "trained")
    )
    assert has_moved(run / "warm_start")
    assert all(torch.equal(start[name], end[name]) for name in start)


def test_the_unsloth_variant_imports_that_first(shop_run, exported, tmp_path):
    exported(shop_run, "--script", tmp_path / "fast.py", "--unsloth")
    text = (tmp_path / "fast.py").read_text()
    compile(text, "fast.py", "exec")
    assert re.search(r"^(?:from|import) (\w+)", text, re.MULTILINE)[1] == "unsloth"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--script=mine.py"], "already exists"),
        (["--script=other.py"], "other_files already exists"),
        (["--script=trl.py"], "would hide the module trl"),
        (["--script=notes.txt"], "ends in .py"),
        (["--script=new.py", "--gguf"], "--gguf is for a model"),
        (["--out=new", "--unsloth"], "goes with --script"),
    ],
)
def test_a_refusal_writes_nothing(arguments, said, shop_run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text("mine")
    Path("other_files").mkdir()
    assert main(["export", str(shop_run), *arguments]) == 2
    assert said in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["mine.py", "other_files"]
    assert Path("mine.py").read_text() == "mine"


def test_rows_that_were_edited_after_the_run_are_refused(tools_run, home, tmp_path, capsys):
    rows = (home / "sums.csv").read_text()
    try:
        (home / "sums.csv").write_text(f"{rows}99 + 3?,102\n")
        assert main(["export", str(tools_run), "--script", str(tmp_path / "edited.py")]) == 2
    finally:
        (home / "sums.csv").write_text(rows)
    assert "the prompts changed" in capsys.readouterr().err


@pytest.mark.parametrize("name", BUILT_IN)
def test_an_example_is_up_to_date_and_runs(name, home, run_script, tmp_path):
    if name == "diplomacy":
        pytest.importorskip("diplomacy")
    file, text = runpy.run_path(str(ROOT / "tools/write_examples.py"))["example"](name)
    assert file.read_text(encoding="utf-8") == text, "Run tools/write_examples.py."
    sizes = ["--steps=2", "--warm-steps=2", "--prompts=1", "--group-size=2", "--tests=1"]
    names, _ = run_script(file, "--model", str(home / "base"), *sizes)
    assert has_moved(tmp_path / "trained") and names["trainer"].state.global_step == 2
    game = names["state"](0)
    teacher = json.dumps(game.env.scripts()["teacher"](game.env))
    assert names["judge"](game, teacher) > names["judge"](game, "nonsense")
