import random
from typing import Literal

import pytest
from grpo_course import Action, Env, Episode, PromptsEnv, Reply, Step, collect, narrow, scripted
from grpo_course.checks.audit import degenerate_policies
from grpo_course.core import constant_search
from grpo_course.core.demonstrations import Example
from grpo_course.core.policies import best_constant, can_sample, scripted_names


class Arm(Action):
    arm: Literal[0, 1, 2, 3]


class Bandit(Env):
    action_schema = Arm

    def __init__(self, odds, world):
        super().__init__()
        self.odds, self.world, self.pulls = odds, world, []

    def reset(self, seed):
        self.seed = seed
        return "pull"

    def step(self, reply):
        parsed = self.parse(reply)
        self.pulls.append(arm := parsed.action["arm"])
        won = random.Random(f"{self.world} {self.seed} {arm}").random() < self.odds[arm]
        return Step.of(parsed, "", float(won), True)

    def fork(self):
        twin = Bandit(self.odds, self.world)
        vars(twin).update(vars(self))
        return twin


@pytest.mark.parametrize("odds", [(0.38, 0.05, 0.44, 0.36), (0.0, 0.02, 0.05, 0.0)])
def test_the_best_of_close_noisy_candidates_is_found(odds):
    assert [best_constant(Bandit(odds, world)) for world in range(6)] == [[{"arm": 2}]] * 6


def test_only_close_candidates_play_on():
    best_constant(env := Bandit((0.0, 0.0, 0.9, 0.88), 0))
    assert env.pulls.count(0) == 40 < env.pulls.count(3)


def test_the_search_keeps_to_its_bound_and_says_so(monkeypatch, capsys):
    monkeypatch.setattr(constant_search, "MOST_TURNS", 100)
    monkeypatch.setattr(constant_search, "QUIET", -1)
    assert best_constant(env := Bandit((0.1, 0.9, 0.1, 0.1), 0)) == [{"arm": 1}]
    said = capsys.readouterr().err
    assert len(env.pulls) <= 100 and "1 of at most 100 turns" in said and "cut it short" in said


def test_plans_of_plain_text_give_a_constant_where_nothing_can_be_sampled():
    class Quiz(PromptsEnv):
        def blind_plans(self):
            return [["no"], ["yes"]]

    rows = [{"prompt": f"question {n}", "answer": "yes" if n % 4 else "no"} for n in range(60)]
    env = Quiz(rows, lambda reply, row: float(reply == row["answer"]))
    assert scripted_names(env) == ["constant"] and not can_sample(env)
    assert collect(env, scripted(env, "constant"), [0])[0].turns[0].reply == "yes"


class EachArmOnce(Env):
    """Two pulls. Arm 3 pays most, and an arm can't be pulled twice."""

    action_schema = Arm

    def reset(self, seed):
        self.free = [0, 1, 2, 3]
        return "Pull."

    def reply_schema(self):
        return narrow(super().reply_schema(), arm=self.free)

    def step(self, reply):
        parsed = self.parse(reply)
        self.free.remove(parsed.action["arm"])
        return Step.of(parsed, "Pull.", parsed.action["arm"] / 3, len(self.free) == 2)


def test_the_baselines_keep_to_the_choices_that_are_legal_now():
    def pulls(name, count):
        played = collect(EachArmOnce(), scripted(EachArmOnce(), name), range(count))
        return {tuple(turn.action["arm"] for turn in episode.turns) for episode in played}

    assert pulls("constant", 3) == {(3, 0)}
    assert pulls("random", 200) == {(a, b) for a in range(4) for b in range(4) if a != b}


def test_so_do_the_stand_in_teacher_and_the_audits_loops():
    """This environment raises on an arm that is gone, so any illegal draw fails the test."""
    env = EachArmOnce()
    played = collect(env, scripted(env, "best_sampled"), range(20))
    assert all(len({turn.action["arm"] for turn in episode.turns}) == 2 for episode in played)
    always = collect(env, degenerate_policies(env)["always (3)"], [0])[0]
    assert [turn.action["arm"] for turn in always.turns] == [3, 0]


def test_a_warm_start_imitates_no_choice_that_is_ruled_out():
    episode = Episode.start(EachArmOnce(), 0)
    episode.step(Reply('{"arm": 3}'))
    replies = Example(episode, '{"arm": 2}', '{"arm": 2}', 0.9).possible_replies(random.Random(0))
    assert set(replies) == {'{"arm": 0}', '{"arm": 1}', '{"arm": 2}'}
