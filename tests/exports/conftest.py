"""Dry runs for every export to start from."""

import json
import shutil
from pathlib import Path

import pytest
from grpo_course.cli import main
from grpo_course.models.tiny import tiny_model, tiny_tokenizer

ROOT = Path(__file__).parents[2]
AWKWARD = 'Say """ and \\n and {{ braces }}, it\'s "text"'
REWARDS = '''
from helper import BONUS


def correct(completions, answer, **kwargs):
    return [float(str(right) in said.strip()) + len(said) / 1000 for said, right in zip(completions, answer)]


async def report(completions, tag):
    return [None if own == 1 else BONUS * len(said[0]["content"]) for said, own in zip(completions, tag)]


def length(reply, row):
    return len(reply) / (100 + len(row["prompt"]))


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b
'''


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """A user's folder: a tiny model, reward functions, and rows with examples and system prompts."""
    folder = tmp_path_factory.mktemp("exports")
    tokenizer = tiny_tokenizer()
    tiny_model(tokenizer).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    (folder / "rewards.py").write_text(REWARDS)
    (folder / "helper.py").write_text("BONUS = 0.01\n")
    shutil.copy(ROOT / "benchmarks/shop.py", folder)
    example = [{"role": "user", "content": "1 + 1?"}, {"role": "assistant", "content": "2"}]
    rows = [
        {"prompt": [*example, {"role": "user", "content": f"{n} + 3?"}], "answer": n + 3}
        | {"system": f"Rule {n}.", "tag": n if n % 2 else "even"}
        for n in range(40)
    ]
    (folder / "rows.json").write_text(json.dumps(rows))
    (folder / "sums.csv").write_text("prompt,answer\n" + "".join(f"{n} + 3?,{n + 3}\n" for n in range(40)))
    return folder


@pytest.fixture(scope="session")
def make_run(home):
    def make(name, *arguments):
        if not (home / name).exists():
            usual = ["--profile=dry", "--steps=2", "--set=prompts_per_step=2", "--group-size=4"]
            with pytest.MonkeyPatch.context() as patch:
                patch.chdir(home)
                assert main(["run", *usual, "--model", str(home / "base"), *arguments, "--out", name]) == 0
        return home / name

    return make


@pytest.fixture(scope="session")
def shop_run(make_run):
    return make_run("shop", "shop.py:StockEnv")


@pytest.fixture(scope="session")
def rows_run(make_run):
    scores = ["rewards.py:correct", "rewards.py:report=0.5", "rewards.py:length", "number=2"]
    options = ["--system", AWKWARD, "--trl=loss_type=dr_grpo", "--reply-tokens=8"]
    return make_run("rows", "rows.json", *(f"--score={score}" for score in scores), *options)


@pytest.fixture(scope="session")
def tools_run(make_run):
    options = ["--score=rewards.py:correct", "--tool=rewards.py:add", "--reply-tokens=8"]
    return make_run("tools", "sums.csv", *options)


@pytest.fixture
def exported(capsys):
    """Run `export`, and return its JSON."""

    def export(run, *arguments):
        capsys.readouterr()
        status = main(["export", str(run), *map(str, arguments), "--json"])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return json.loads(printed.out)

    return export
