"""States files, the reward model, and runs that train on it."""

import json
import random

import pytest
import torch
from grpo_course import (
    CourseError,
    Episode,
    Reply,
    Reward,
    RewardModel,
    Run,
    get_profile,
    load_log,
    load_states,
    make_env,
)
from grpo_course.reward_models.labelled_states import LabelledState, save_states, self_play, split_games
from grpo_course.reward_models.ranking import accuracy_of, lead_of, pairwise_accuracy
from grpo_course.settings.profiles import TINY

ROW = {"state_text": "FRANCE has A PAR", "power": "FRANCE", "reward": 3}


def riddles(count):
    """The right reply depends on the state, so a model that sees the reply alone can only guess."""
    rows = []
    for game in range(count):
        state = random.Random(game).choice("ab")
        rows += [LabelledState(state, "X", float((state == "a") == (r == "x")), r, game) for r in "xy"]
    return rows


def test_it_learns_what_a_blind_model_cannot():
    training, held_out = split_games(riddles(200))
    found = {}
    for blind in (False, True):
        model = RewardModel.new(TINY, blind=blind)
        model.fit(training, 600, learning_rate=2e-3)
        found[blind] = pairwise_accuracy(model.score, held_out)
    assert found[False]["accuracy"] == 1 and found[True]["low"] < 0.5 < found[True]["high"]


def test_a_lead_is_paired_by_game_and_so_is_clear_where_the_two_accuracies_overlap():
    control = [[1.0, 1.0]] * 50 + [[0.0, 0.0]] * 50
    model = control[:90] + [[1.0, 0.0]] * 10
    lead = lead_of(model, control)
    assert accuracy_of(model)["low"] < accuracy_of(control)["high"]
    assert lead["mean"] == 0.05 and lead["low"] > 0
    assert lead_of(control, control) == {"mean": 0, "low": 0, "high": 0} and lead_of([], []) is None


def test_a_constant_scorer_gets_half_and_tied_labels_are_no_pair():
    assert pairwise_accuracy(lambda states, _: [0.3] * len(states), riddles(10))["accuracy"] == 0.5
    assert pairwise_accuracy(None, [LabelledState("s", "X", 1.0, reply) for reply in "xy"]) is None


def test_games_are_split_whole_and_survive_a_file(tmp_path):
    rows = self_play(make_env("diplomacy"), 10)
    save_states(rows, tmp_path / "states.jsonl")
    training, held_out = split_games(load_states(tmp_path / "states.jsonl"))
    assert sorted(training + held_out, key=rows.index) == rows
    assert held_out and not {row.game for row in training} & {row.game for row in held_out}


def test_truncation_never_cuts_the_reply():
    model, reply = RewardModel.new(TINY), "a par - bur"
    (ids,) = model.encode(["x " * 2000], [reply])["input_ids"].tolist()
    wanted = model.tokenizer(reply)["input_ids"][1:]
    assert len(ids) == 512 and ids[-len(wanted) :] == wanted
    with pytest.raises(CourseError, match="reads only 512"):
        model.score(["x"], ["y " * 600])


def test_a_saved_model_scores_a_batch_as_it_scores_each_pair(tmp_path):
    model, states, replies = RewardModel.new(TINY), [f"s {'x' * n}" for n in range(40)], ["a", "bb c"] * 20
    model.fit(riddles(20), 20, learning_rate=5e-3)
    model.save(tmp_path / "model")
    assert (tmp_path / "model/model.safetensors").is_file()
    singly = [model.score([state], [reply])[0] for state, reply in zip(states, replies, strict=True)]
    assert RewardModel.load(tmp_path / "model").score(states, replies) == pytest.approx(singly, abs=1e-5)
    assert len(set(singly)) > 20


def test_a_group_is_scored_in_one_batch_and_invalid_replies_are_left_out(monkeypatch):
    model, episode, batches = RewardModel.new(TINY), Episode.start(make_env("diplomacy"), 0), []
    score, reward = model.score, Reward(step=0, final=0, terms=[model.term(0.5)])
    monkeypatch.setattr(model, "score", lambda *columns: batches.append(score(*columns)) or batches[-1])
    said = [json.dumps(script(episode.env)) for script in episode.env.scripts().values()]
    judged = reward.judge_all([episode] * 3, [Reply(text) for text in (*said, "no orders")])
    (batch,) = batches
    assert [j.total for j in judged] == [batch[0] / 2, batch[1] / 2, -2]


def test_a_folder_with_no_trained_head_never_scores(tmp_path):
    with pytest.raises(CourseError, match="no reward model"):
        RewardModel.load(tmp_path)
    model = RewardModel.new(TINY)
    model.model.distilbert.save_pretrained(tmp_path)
    model.tokenizer.save_pretrained(tmp_path)
    with pytest.raises(CourseError, match="trained head"):
        RewardModel.load(tmp_path)


@pytest.mark.parametrize(
    "data",
    [
        json.dumps([ROW, ROW], indent=1).encode("utf-8-sig"),
        f"\r\n{json.dumps(ROW)}\r\n\r\n{json.dumps(ROW)}\r\n".encode(),
        json.dumps([ROW | {"extra": 1}, ROW]).encode("utf-16"),
    ],
)
def test_states_load_as_people_save_them(tmp_path, data):
    (tmp_path / "states").write_bytes(data)
    assert load_states(tmp_path / "states") == [LabelledState(**ROW)] * 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"power": "X", "reward": 1}, "line 3, item 2: state_text"),
        (ROW | {"state_text": " "}, "item 2: state_text"),
        (ROW | {"reward": "high"}, "item 2: reward"),
        (ROW | {"reward": True}, "item 2: reward"),
        (ROW | {"reward": float("nan")}, "item 2: reward"),
        (ROW | {"power": 3}, "item 2: power"),
        (ROW | {"format": "grpo-course/states", "version": 9}, "version 9"),
        (7, "item 2 should be a JSON object"),
    ],
)
def test_a_bad_row_is_named_by_position_and_field(tmp_path, row, message):
    (tmp_path / "states").write_text(f"[\n{json.dumps(ROW)},\n{json.dumps(row)}\n]")
    with pytest.raises(CourseError, match=message):
        load_states(tmp_path / "states")


def test_a_users_states_train_on_the_learned_reward_alone_and_the_report_says_so(tmp_path):
    rows = [ROW | {"state_text": f"FRANCE has A PAR and {n} centres", "reward": n} for n in range(12)]
    (tmp_path / "mine.json").write_text(json.dumps(rows))
    env = make_env("diplomacy")
    profile = get_profile("dry", env).but(
        states=str(tmp_path / "mine.json"), steps=1, warm_steps=1, prompts_per_step=1, group_size=2
    )
    report = Run(env, profile, tmp_path / "run").evaluate()
    assert "learned reward alone" in report["note"] and not report["verdict"]["passed"]
    assert {"term_learned", "term_repetition", "term_length"} <= load_log(tmp_path / "run")[0].keys()
    model, control = (report["run"]["pairwise"][name] for name in ("position and reply", "reply alone"))
    lead = report["run"]["lead_over_control"]["mean"]
    assert lead == pytest.approx(model["accuracy"] - control["accuracy"])

    given = profile.but(states="", reward_model=str(tmp_path / "run/reward_model"))
    second = Run(env, given, tmp_path / "second")
    assert torch.is_tensor(RewardModel.load(second.reward_model()).model.classifier.weight)
    assert not (second.path / "states.jsonl").exists()
