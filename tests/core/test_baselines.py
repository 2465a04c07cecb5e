"""A policy that ignores its prompts does not pass, and the report does not overstate a result."""

import json
import random
import re
import shlex
from dataclasses import dataclass
from typing import Literal

import grpo_course as course
import numpy as np
import pytest
from grpo_course.cli import _parser
from grpo_course.cli.options import chosen_profile
from grpo_course.core.evaluation import make_report
from grpo_course.core.policies import scripted_names
from grpo_course.core.rewards import without_unscored
from grpo_course.core.verdict import compare, get_doubt_limit
from grpo_course.views.advice import next_step
from grpo_course.views.diagnosis import what_was_learned
from pydantic import BaseModel, Field
from reports import plays, report_of
from toy import Lamp

SUM_ROWS = [{"prompt": f"What is {n} + 3?", "answer": n + 3} for n in range(400)]


def compute_negative_error(completions, answer, **kwargs):
    matches = [re.search(r"\d+", completion) for completion in completions]
    return [-abs(int(m[0]) - expected) if m else None for m, expected in zip(matches, answer, strict=True)]


def answer_off_by_one(episodes):
    return [course.Reply(str(episode.env.row["answer"] + 1)) for episode in episodes]


def evaluate_against_constant(env, trained, base=None):
    policies = {"constant": course.scripted(env, "constant"), "base": base or course.repeat("Hmm")}
    return course.evaluate(env, policies | {"trained": trained}, 200)


def test_pass_requires_a_lead_over_random():
    played = {name: plays(score) for name, score in {"random": 0.6, "constant": 0.1, "base": 0.1}.items()}
    report = make_report(played | {"trained": plays(0.6)}, ["constant", "base"])
    assert report["verdict"]["not_beaten"] == ["random"] and what_was_learned(report).kind == "nothing"


def test_evaluate_plays_random_for_a_verdict():
    assert evaluate_against_constant(Lamp(), course.repeat(""))["rivals"] == ["random", "constant", "base"]


def test_constant_is_the_best_reply_under_the_scorer():
    rng = random.Random(0)
    answers = [rng.choice(["Yes", "yes", "YES"]) if rng.random() < 0.68 else "No" for _ in range(1500)]
    env = course.PromptsEnv([{"prompt": f"q{i}", "answer": a} for i, a in enumerate(answers)], "exact")
    assert course.scripted(env, "constant")([course.Episode.start(env, 0)])[0].text.lower() == "yes"


@pytest.mark.parametrize("rows", [SUM_ROWS, [{"prompt": row["prompt"]} for row in SUM_ROWS]])
def test_fixed_reply_that_exploits_a_user_scorer_does_not_pass(rows):
    env = course.PromptsEnv(rows, lambda reply, row: float("please" in reply))
    policies = {name: course.scripted(env, name) for name in scripted_names(env)}

    def vary_wording(episodes):
        return [course.Reply(f"please {episode.seed}") for episode in episodes]

    report = course.evaluate(env, policies | {"base": course.repeat("no"), "trained": vary_wording}, 50)
    assert report["policies"]["constant"]["score"] == 1 and report["verdict"]["not_beaten"] == ["constant"]


class Dial(course.Action):
    x: int = Field(ge=0, le=1000)
    y: int = Field(ge=0, le=1000)


@dataclass
class CombinationEnv(course.Env):
    """Rewards the same settings on every seed. As a dataclass, it is also unhashable."""

    targets: list[int]
    action_schema = Dial
    task = "default"

    def reset(self, seed):
        self.turn = 0
        return "".join(random.Random(seed).choices("abcdefgh", k=8))

    def step(self, reply):
        parsed, target = self.parse(reply), self.targets[self.turn]
        self.turn += 1
        is_correct = bool(parsed.action) and all(abs(value - target) < 5 for value in parsed.action.values())
        return course.Step.of(parsed, "Next", float(is_correct), self.turn == len(self.targets))


@pytest.mark.parametrize(("targets", "variant_count"), [([713], 3), ([713, 317], 1)])
def test_structured_replies_that_ignore_the_prompt_do_not_pass(targets, variant_count):
    def ignore_prompt(episodes):
        values = [targets[len(episode.turns)] + episode.seed % variant_count for episode in episodes]
        return [course.Reply(json.dumps({"x": value, "y": value})) for value in values]

    report = evaluate_against_constant(CombinationEnv(targets), ignore_prompt)
    assert report["policies"]["constant"]["score"] == 1 and report["verdict"]["not_beaten"] == ["constant"]


@pytest.mark.parametrize("reply", ["I do not know", ""])
def test_unscored_reply_gets_the_lowest_test_score(reply):
    env = course.PromptsEnv(SUM_ROWS, compute_negative_error)
    policies = evaluate_against_constant(env, course.repeat(reply), answer_off_by_one)["policies"]
    assert set(policies["trained"]["scores"]) == {min(policies["constant"]["scores"])}
    assert policies["constant"]["score"] < policies["base"]["score"] == -1


def test_constant_search_does_not_prefer_an_unscored_reply():
    env = course.PromptsEnv(SUM_ROWS, compute_negative_error)
    env.blind_plans = lambda: [["unknown"], ["200"], ["900"]]
    assert course.scripted(env, "constant")([course.Episode.start(env, 0)])[0].text == "200"


@pytest.mark.parametrize("as_term", [False, True])
def test_unscored_reply_has_the_lowest_training_reward_in_its_group(as_term):
    env = course.PromptsEnv(SUM_ROWS, (lambda reply, row: 0.0) if as_term else compute_negative_error)
    reward = course.Reward(step=0, final=1, terms=[course.Term(compute_negative_error)] if as_term else [])
    episode = course.Episode.start(env, 0)
    texts = [str(episode.env.row["answer"] + error) for error in (1, 9)]
    judgements = reward.judge_all([episode] * 3, [course.Reply(text) for text in (*texts, "no idea")])
    assert [judgement.total for judgement in without_unscored(judgements)] == [-1, -9, -9]


def test_custom_reward_of_an_invalid_reply_is_kept():
    episode = course.Episode.start(course.make_env("building"), 0)
    valid, invalid = (
        episode.fork().step(course.Reply(text))
        for text in (json.dumps(episode.env.sample_action(random.Random(0))), "no action")
    )
    judgements = [course.Judgement(0.0, 0.2, valid), course.Judgement(0.0, 0.7, invalid)]
    assert without_unscored(judgements) == judgements


def test_truncated_reply_is_not_counted_as_valid():
    env = course.PromptsEnv(SUM_ROWS, compute_negative_error)
    policies = {"truncated": lambda episodes: [course.Reply("1", truncated=True)] * len(episodes)}
    assert course.evaluate(env, policies, 5)["policies"]["truncated"]["valid_rate"] == 0


def test_diagnosis_states_the_size_of_the_gain():
    text = course.verdict_text(report_of(constant=0.2, base=0.1, heuristic=1.0, trained=0.37))
    assert "Its score is 0.370, 0.270 above base and 0.170 above constant" in text
    assert "closes 21% of the gap" in text and "the task" not in text


def test_doubt_limits_of_all_tests_sum_to_five_percent():
    assert sum(map(get_doubt_limit, range(1, 10_000))) == pytest.approx(0.05, abs=1e-5)


def test_retest_requires_a_larger_lead():
    ours, theirs = [1] * 9 + [0] * 21, [0] * 9 + [1] + [0] * 20
    assert [compare(ours, theirs, None, number)["standing"] for number in (1, 2)] == ["ahead", "unclear"]
    played = {"constant": plays(np.array(theirs)), "base": plays(0), "trained": plays(np.array(ours))}
    report = make_report(played, test_number=2)
    assert not report["verdict"]["passed"] and "test 2 of the same run" in course.verdict_text(report)


@pytest.mark.parametrize(
    ("option", "trained", "setting", "expected"),
    [
        ("--trl learning_rate=0.0004", 0.1, "learning_rate", 1e-4),
        ("--trl=max_steps=10", 0.401, "steps", 20),
        ("--trl num_generations=8", 0.4, "group_size", 16),
    ],
)
def test_next_command_replaces_a_trl_option_for_the_same_setting(option, trained, setting, expected):
    command = f"grpo-course run building --profile dry {option} --trl loss_type=dr_grpo --out run"
    run = {"command": command, "profile": {"steps": 10, "learning_rate": 4e-4}}
    advice = next_step(report_of(constant=0, base=0.4, trained=trained) | {"run": run})
    profile = chosen_profile(_parser().parse_args(shlex.split(advice.command)[1:]))
    assert getattr(profile, setting) == expected and profile.trl == {"loss_type": "dr_grpo"}


def test_constant_search_uses_sample_action_for_a_nested_schema():
    class Choice(BaseModel):
        side: Literal["left", "right"]

    class Call(course.Action):
        call: Choice

    class NestedEnv(Lamp):
        action_schema = Call

        def step(self, reply):
            self.won = float((parsed := self.parse(reply)).action == {"call": {"side": "right"}})
            return course.Step.of(parsed, "", self.won, True)

        def sample_action(self, rng):
            return {"call": {"side": rng.choice(["left", "right"])}}

    env = NestedEnv()
    assert course.collect(env, course.scripted(env, "constant"), [0])[0].score == 1


def test_advice_asks_for_more_cases_when_the_test_split_is_exhausted():
    run = {"test_episodes": 2000, "profile": {"test_episodes": 30}}
    assert (
        "Add prompts or cases" in next_step(report_of(constant=0, base=0.4, trained=0.45) | {"run": run}).why
    )
