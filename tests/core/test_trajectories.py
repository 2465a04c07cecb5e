import json
import random
from dataclasses import replace

import numpy as np
import pytest
from grpo_course import (
    CourseError,
    collect,
    load_trajectories,
    make_env,
    save_trajectories,
    scripted,
    to_dataset,
)
from grpo_course.core.demonstrations import demonstrate, to_examples
from grpo_course.core.policies import from_script
from grpo_course.core.splits import SPLITS

ENV = make_env("building")
PLAYED = collect(ENV, scripted(ENV, "teacher", noise=0.5), [1, 2], "teacher")


@pytest.fixture
def file(tmp_path):
    save_trajectories(PLAYED, path := tmp_path / "played.jsonl")
    return path


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: ("\n" + text.replace("\n", "\r\n \r\n")).encode(),
        lambda text: json.dumps([json.loads(line) for line in text.splitlines()], indent=2).encode(),
    ],
)
def test_files_load_as_people_save_them(file, save):
    file.write_bytes(save(file.read_text()))
    assert load_trajectories(file) == PLAYED


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-40], "line 2: broken JSON"),
        (lambda text: text.replace('"seed": 2', '"seed": "two"'), "line 2: seed"),
        (lambda text: text.replace('"version": 1', '"version": 9'), "version 9"),
        (lambda text: text + "3", "line 3 should be a JSON object"),
        (lambda text: "", "no trajectories"),
    ],
)
def test_a_bad_file_names_the_line_and_cause(file, damage, message):
    file.write_text(damage(file.read_text()))
    with pytest.raises(CourseError, match=message):
        load_trajectories(file)


def test_a_dataset_has_a_row_per_turn():
    rows = to_dataset(PLAYED)
    assert len(rows) == 24
    assert rows[13]["prompt"][1]["content"] == PLAYED[1].turns[1].prompt
    assert rows[13]["completion"] == [{"role": "assistant", "content": PLAYED[1].turns[1].reply}]


def test_an_episode_does_not_depend_on_its_batch():
    assert collect(ENV, scripted(ENV, "teacher", noise=0.5), [2], "teacher") == PLAYED[1:]


def test_examples_come_from_train_seeds_and_try_every_action():
    played = demonstrate(ENV, "teacher", 0.5, episodes=5)
    examples = to_examples(ENV, played, 0.5)
    assert all(t.seed in SPLITS["train"] for t in played)
    assert {json.loads(e.intended)["hvac_power_level"] for e in examples} == {0, 0.3, 0.9}
    assert {json.loads(e.reply)["hvac_power_level"] for e in examples} == {0, 0.3, 0.6, 0.9}
    assert all(json.loads(e.reply)["room"] in e.episode.prompt for e in examples)
    odds = examples[0].possible_replies(random.Random(0))
    assert odds[examples[0].intended] / odds.total() == pytest.approx(
        (0.5 + 0.5 / 4) * (0.5 + 0.5 / 3), abs=0.08
    )


def test_trajectories_from_another_task_are_refused():
    with pytest.raises(CourseError, match="different prompt"):
        to_examples(make_env("building"), [replace(t, task="instruction") for t in PLAYED], 0.5)


@pytest.mark.parametrize("score", ["NaN", "Infinity"])
def test_a_score_that_is_not_finite_is_refused(score, tmp_path):
    record = '"format": "grpo-course/trajectory", "version": 1, "env": "e", "task": "t"'
    record += f', "seed": 0, "policy": "p", "system": "", "turns": [], "score": {score}'
    (tmp_path / "days.jsonl").write_text(f"{{{record}}}")
    with pytest.raises(CourseError, match=r"line 1: .* must be finite"):
        load_trajectories(tmp_path / "days.jsonl")


def test_numpy_values_are_saved_as_plain_ones(tmp_path):
    turn = replace(PLAYED[0].turns[0], reward=np.float32(0.5), action={"on": np.True_, "at": np.arange(2)})
    own = replace(
        PLAYED[0], score=np.float32(0.25), turns=(turn,), metrics={"n": np.int64(3), "won": np.True_}
    )
    save_trajectories([own], tmp_path / "own.jsonl")
    (read,) = load_trajectories(tmp_path / "own.jsonl")
    assert (read.score, read.metrics) == (0.25, {"n": 3, "won": 1})
    assert (read.turns[0].reward, read.turns[0].action) == (0.5, {"on": True, "at": [0, 1]})


def test_what_could_not_be_read_back_is_not_written(tmp_path):
    with pytest.raises(CourseError, match="seed 1: the metric 'rate' is nan"):
        save_trajectories([replace(PLAYED[0], metrics={"rate": float("nan")})], tmp_path / "own.jsonl")
    assert not list(tmp_path.iterdir())


def test_a_script_may_return_numpy_values_but_not_none():
    (played,) = collect(ENV, from_script(lambda env: {"level": np.int64(1)}), [0])
    assert played.turns[0].reply == '{"level": 1}'
    with pytest.raises(CourseError, match="gave None"):
        collect(ENV, from_script(lambda env: None), [0])
