"""A file that can't be read is refused with its real cause."""

import json

import pytest
from grpo_course import CourseError, load_trajectories
from grpo_course.reward_models.labelled_states import load_states
from grpo_course.storage.transcripts import load_transcripts
from grpo_course.support import files
from grpo_course.support.files import read_json, read_records


@pytest.fixture
def saved(tmp_path):
    def saved(text):
        (file := tmp_path / "rows.jsonl").write_text(text, encoding="utf-8")
        return file

    return saved


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


BROKEN = [
    ('{"a": 1,\n}', "line 1: .*trailing comma"),
    ('[{"a": 1},\n{"a": 2},\n]', "line 2: .*trailing comma"),
    ('{"a": 1}\n{"a": 2},\n{"a": 3}', "line 2: .*trailing comma"),
    ("{'a': 1}", "straight double quotes"),
    ("{\u201ca\u201d: 1}", "straight double quotes"),
    ('// rows\n{"a": 1}', "no comments"),
    ('```json\n{"a": 1}\n```', "code fence"),
    ('{"a": True}', "true, false and null"),
    ('{"a": "one\ntwo"}', "line break"),
    ('{"a": "C:\\data"}', "backslash"),
    ('{"a": 1}\n{"a": [1,', "line 2: .*cut off"),
    ('{"a": 1}\n\ufeff{"a": 1}', "line 2: .*byte-order mark"),
    ('{"a": 1}\n{"b": ["hi \\ud83d"]}', r"line 2: b: \\ud83d is half of an emoji"),
    (nested(101), "limit of 100"),
    ("[" * 200_000, "limit of 100"),
    ('{"a": ' + "9" * 5000 + "}", "limit of 4,300 digits"),
]


@pytest.mark.parametrize(("text", "cause"), BROKEN, ids=range(len(BROKEN)))
def test_broken_json_is_named_by_line_and_cause(saved, text, cause):
    with pytest.raises(CourseError, match=cause):
        read_records(saved(text), "rows")


def test_what_only_resembles_a_fault_is_read(saved):
    row = {"a": "\U0001f600 \\ud83d ,] " + "[" * 200}
    rows = read_records(saved(json.dumps(row) + "\n" + nested(100)), "rows")
    assert [record for _, record in rows] == [row, json.loads(nested(100))]


def test_many_lists_are_read_in_one_pass_and_each_item_knows_its_line(saved, monkeypatch):
    reads, read_text = [], files.read_text
    monkeypatch.setattr(files, "read_text", lambda *given: reads.append(given) or read_text(*given))
    rows = read_records(saved('[{"a": 1}] [\n{"a": 2},\n\n{"a": 3}]\n[{"a": 4}]'), "rows")
    assert [where.split(", ")[-2] for where, _ in rows] == ["line 1", "line 2", "line 4", "line 5"]
    assert len(reads) == 1


def test_a_huge_file_is_refused_by_its_size(saved):
    with (file := saved("")).open("wb") as handle:
        handle.truncate(256_000_001)
    with pytest.raises(CourseError, match="over the limit of 256 MB"):
        read_records(file, "rows")


STATE = {"state_text": "s", "power": "p", "reward": 1.0}


@pytest.mark.parametrize(
    ("read", "record", "key"),
    [
        (load_transcripts, {"Prompt": "a", "reply": "b"}, "Prompt"),
        (load_transcripts, {"MESSAGES": []}, "MESSAGES"),
        (load_transcripts, {"messages": [{"Role": "user", "content": "a"}]}, "Role"),
        (load_states, STATE | {"Reply": "a"}, "Reply"),
        (load_states, {"stateText": "s", "power": "p", "reward": 1.0}, "stateText"),
        (load_trajectories, {"Format": "grpo-course/trajectory"}, "Format"),
        (lambda file: read_json(file, "run"), {"format": "grpo-course/run", "Version": 1}, "Version"),
    ],
)
def test_a_key_in_another_case_is_named(saved, read, record, key):
    with pytest.raises(CourseError, match=f'the key "{key}" should be'):
        read(saved(json.dumps(record)))


def test_a_value_of_the_wrong_type_is_shown(saved):
    with pytest.raises(CourseError, match=r'reward: .* It is "0.5"'):
        load_states(saved(json.dumps(STATE | {"reward": "0.5"})))
