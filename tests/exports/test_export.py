"""An export must load without the course, and give the replies that were evaluated."""

import json
import re
from pathlib import Path

import pytest
from grpo_course import load_report, load_trajectories
from grpo_course.cli import main
from grpo_course.models.tiny import tiny_model, tiny_tokenizer

LAMP = f"{Path(__file__).parent.with_name('toy.py')}:Lamp"
pytestmark = pytest.mark.filterwarnings("ignore:.*stock path")
KINDS = {
    "plain": [],
    "4-bit": ["--backend=bitsandbytes"],
    "full": ["--full", "--set=warm_learning_rate=3e-3"],
}


@pytest.fixture(scope="module", params=KINDS)
def run(request, tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("export"), tiny_tokenizer()
    tiny_model(tokenizer).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    options = ["--model", str(folder / "base"), "--set=teacher=random", *KINDS[request.param]]
    assert main(["run", LAMP, *options, "--out", str(folder / "run")]) == 0
    return folder / "run"


@pytest.mark.parametrize("options", [[], ["--merged"]])
def test_the_cards_own_code_gives_the_evaluated_reply(run, options, tmp_path, capsys):
    capsys.readouterr()
    assert main(["export", str(run), "--out", str(tmp_path / "out"), "--json", *options]) == 0
    result, card = json.loads(capsys.readouterr().out), (tmp_path / "out/README.md").read_text()
    assert result["same"] == result["checked"] == 3
    assert f"| trained | {load_report(run)['policies']['trained']['score']:.3f} |" in card

    code, names = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], {"folder": str(tmp_path / "out")}
    assert "grpo_course" not in code
    turn = load_trajectories(run / "episodes/trained.jsonl")[0].turns[0]
    exec(code.replace("'YOUR PROMPT'", repr(turn.prompt)), names)
    assert turn.valid and names["reply"] == turn.reply
