"""A transcript is taught under the very messages that play would have shown."""

import json

import pytest
from grpo_course import CourseError, Episode, PromptsEnv, Reply, ToolEnv, get_profile, load_agent
from grpo_course.storage.transcripts import as_written, load_transcripts

ROWS = [{"prompt": f"What is {n} * 3?", "answer": 3 * n, "system": f"Rule {n}."} for n in range(60)]


def multiply(a: int, b: int) -> int:
    """Multiply two whole numbers."""
    return a * b


def examples(env, rows, folder):
    (file := folder / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return as_written(env, load_transcripts(file))


def test_each_is_taught_under_its_own_prompt(tmp_path):
    env, agent = PromptsEnv(ROWS, "number", "Be brief."), load_agent(get_profile("dry"))
    played = Episode.start(env, 5)
    rows = [{"prompt": prompt, "reply": "1"} for prompt in (played.prompt, "No row has this.")]
    known, other = (agent.messages(example.episode) for example in examples(env, rows, tmp_path))
    assert known == agent.messages(played) and "Rule" in known[0]["content"]
    assert [message["content"] for message in other] == ["Be brief.", "No row has this."]


@pytest.mark.parametrize("written", [dict, json.dumps])
def test_a_call_and_its_result_are_shown_as_in_play(written, tmp_path):
    env = ToolEnv(ROWS, "number", [multiply])
    played = Episode.start(env, 5)
    call = {"type": "function", "function": {"name": "multiply", "arguments": written({"a": 7, "b": 3})}}
    chat = [
        {"role": "user", "content": played.prompt},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "21"},
        {"role": "assistant", "content": "21"},
    ]
    calling, answering = examples(env, [{"messages": chat}], tmp_path)
    assert calling.episode.messages() == played.messages()
    played.step(Reply(calling.reply))
    assert answering.episode.messages() == played.messages() and played.prompt == "21"


def test_a_message_that_says_nothing_is_refused(tmp_path):
    chat = [{"role": "user", "content": "a"}, {"role": "assistant"}]
    with pytest.raises(CourseError, match="content"):
        examples(PromptsEnv(ROWS, "number"), [{"messages": chat}], tmp_path)
