"""An export shows the model just what the run did: its examples, system prompts, tools and constraint."""

import re

import pytest
from grpo_course import load_report, load_trajectories


@pytest.mark.parametrize("name", ["rows_run", "tools_run", "shop_run"])
def test_the_cards_own_code_gives_the_evaluated_reply(name, request, exported, tmp_path):
    run = request.getfixturevalue(name)
    result = exported(run, "--out", tmp_path / "out")
    assert result["same"] == result["checked"] >= 3

    code = re.search(r"```python\n(.*?)```", (tmp_path / "out/README.md").read_text(), re.DOTALL)[1]
    names = {"folder": str(tmp_path / "out")}
    turn = load_trajectories(run / "episodes/trained.jsonl")[0].turns[0]
    code = code.replace("'YOUR PROMPT'", repr(turn.prompt))
    if name == "rows_run":  # each row has its own system prompt and examples, which the caller supplies
        names["row_messages"] = load_report(run)["test_messages"][0]
        code = re.sub(r"(?m)^messages = .*", "messages = row_messages", code)
    exec(code, names)
    shown = names["tokenizer"].decode(names["prompt"]["input_ids"][0])
    assert {"rows_run": "1 + 1?", "tools_run": "Add two numbers.", "shop_run": "a shop"}[name] in shown
    assert ("Rule " in shown) == (name == "rows_run")
    assert names["reply"].startswith(turn.reply)


def test_more_turns_than_a_report_keeps_are_played_again(shop_run, exported, tmp_path):
    result = exported(shop_run, "--out", tmp_path / "out", "--check=20")
    assert result["same"] == result["checked"] == 20
