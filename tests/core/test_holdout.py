"""Test cases stay out of training, and identifiers in prompts do not make copies of a case distinct."""

import json
import random
import uuid
from typing import Literal

import grpo_course as course
import pytest
from grpo_course.core.demonstrations import demonstrate
from grpo_course.core.evaluation import make_report
from grpo_course.core.holdout import get_holdout, get_split_seeds, remove_test_transcripts, sample_train_seed
from grpo_course.storage.sampled_replies import load_sampled_prompts
from reports import plays
from toy import Lamp

PROMPT_FORMATS = [
    "{text}",
    "Ticket {seed}: {text}",
    "{text} (ref {uuid})",
    "Booking {code}: {text}",
    '{{"at":"12:{minute}:07","id":{seed},"text":"{text}"}}',
]


class Label(course.Action):
    label: Literal["a", "b"]


class FixedCasesEnv(course.Env):
    """Draws from a fixed list of cases whose labels follow no rule."""

    action_schema = Label

    def __init__(self, case_count=60, prompt_format="{text}", turn_count=1):
        super().__init__()
        rng = random.Random(1)
        self.cases = [("".join(rng.choices("cdefghijklmn", k=8)), "ab"[i % 2]) for i in range(case_count)]
        self.prompt_format, self.turn_count = prompt_format, turn_count

    def reset(self, seed):
        rng = random.Random(seed)
        (self.text, self.label), self.turn = rng.choice(self.cases), 0
        identifiers = {"seed": seed, "uuid": uuid.UUID(int=rng.getrandbits(128)), "minute": seed % 60}
        code = "".join(rng.choices("ABCDEFGHIJKL", k=6))
        return self.prompt_format.format(text=self.text, code=code, **identifiers)

    def step(self, reply):
        parsed, self.turn = self.parse(reply), self.turn + 1
        reward = float(parsed.action == {"label": self.label})
        return course.Step.of(parsed, f"Confirm {self.text}", reward, self.turn == self.turn_count)

    def scripts(self):
        return {"teacher": lambda env: {"label": env.label}}


class ParityEnv(FixedCasesEnv):
    """The number in the prompt is the task, not an identifier."""

    def reset(self, seed):
        self.text, self.label, self.turn = "", "ab"[seed % 2], 0
        return f"Is {seed} even?"


def get_case_texts(env, seeds):
    return {course.Episode.start(env, seed).env.text for seed in seeds}


def evaluate_lookup_table(env):
    policies = {"constant": course.scripted(env, "constant"), "base": course.repeat("")}
    return course.evaluate(env, policies | {"trained": course.scripted(env, "teacher")}, 100)


@pytest.mark.parametrize("turn_count", [1, 2])
@pytest.mark.parametrize("prompt_format", PROMPT_FORMATS)
def test_train_and_validation_seeds_exclude_test_cases(prompt_format, turn_count):
    env, rng = FixedCasesEnv(60, prompt_format, turn_count), random.Random(0)
    test_seeds = get_split_seeds(env, "test", 600)
    test_cases = get_case_texts(env, test_seeds)
    assert len(test_seeds) == len(test_cases) == 30
    for seeds in (
        [sample_train_seed(env, rng) for _ in range(100)],
        [trajectory.seed for trajectory in demonstrate(env, "teacher", 0.0, episodes=40)],
        get_split_seeds(env, "validation", 20),
    ):
        assert not test_cases & get_case_texts(env, seeds)


@pytest.mark.parametrize(("case_count", "expected"), [(40, 20), (200, 50)])
def test_holdout_size_depends_on_case_count(case_count, expected):
    assert len(get_split_seeds(FixedCasesEnv(case_count), "test", 1000)) == expected


@pytest.mark.parametrize("name", ["building", "gym:Blackjack-v1"])
def test_task_without_separable_cases_keeps_its_seeds(name):
    env = course.make_env(name)
    assert get_holdout(env) is None and get_split_seeds(env, "test", 50) == course.seeds("test", 50)


@pytest.mark.parametrize("prompt_format", PROMPT_FORMATS)
def test_identifier_does_not_increase_distinct_episode_count(prompt_format):
    report = evaluate_lookup_table(FixedCasesEnv(4, prompt_format))
    assert report["distinct_episodes"] == 4 and not report["verdict"]["passed"]


def test_identifier_is_masked_beside_a_number_that_decides_the_label():
    env = FixedCasesEnv(4, "Ticket {seed}: {text}")
    env.cases = [(f"{degrees} degrees", "ab"[degrees > 20]) for degrees in (5, 15, 25, 35)]
    assert evaluate_lookup_table(env)["distinct_episodes"] == 4


def test_identifier_is_masked_when_every_baseline_gives_the_same_reply():
    env = FixedCasesEnv(4, "Ticket {seed}: {text}")
    constant = course.repeat('{"label": "a"}')
    policies = {"constant": constant, "base": constant, "trained": course.scripted(env, "teacher")}
    report = make_report({name: course.collect(env, own, range(100), name) for name, own in policies.items()})
    assert report["distinct_episodes"] == 4 and not report["verdict"]["passed"]


def test_number_that_decides_the_label_is_not_masked():
    report = evaluate_lookup_table(ParityEnv())
    assert report["distinct_episodes"] == 100 and report["verdict"]["passed"]


@pytest.mark.parametrize("settings", [{}, {"groups": "episodes"}, {"recipe": "warm_start", "warm_steps": 2}])
def test_run_does_not_train_on_test_prompts(settings, tmp_path):
    profile = course.get_profile("dry", steps=3, prompts_per_step=8, test_episodes=100, **settings)
    report = course.Run(FixedCasesEnv(), profile, tmp_path).evaluate()
    tested = {t.turns[0].prompt for t in course.load_trajectories(tmp_path / "episodes/trained.jsonl")}
    trained = load_sampled_prompts(tmp_path)
    assert len(tested) == 30 and len(trained) > 5 and not tested & trained
    assert report["overlap"] == {"seen_fraction": 0}


def test_run_reports_overlap_when_no_case_can_be_held_out(tmp_path):
    report = course.Run(Lamp(), course.get_profile("dry", steps=3), tmp_path).evaluate()
    assert report["overlap"]["seen_fraction"] == 1
    assert "100.0% of the test prompts were seen in training" in course.verdict_text(report)


@pytest.mark.parametrize(("unseen_score", "expected"), [(0.0, False), (1.0, True)])
def test_pass_requires_a_lead_on_unseen_prompts(unseen_score, expected):
    trained = plays([1.0] * 50 + [unseen_score] * 50)
    played = {"constant": plays(0, 100), "base": plays(0, 100), "trained": trained}
    report = make_report(played, training_prompts={f"p{index}" for index in range(50)})
    assert report["verdict"]["passed"] == expected
    assert "50%" in course.verdict_text(report).splitlines()[0]


def test_pass_on_seen_prompts_of_a_stochastic_task_says_so_in_its_first_line():
    rng = random.Random(0)
    played = {
        name: plays([rng.random() < rate for _ in range(400)], prompts=[0] * 400)
        for name, rate in {"constant": 0.3, "base": 0.3, "trained": 0.6}.items()
    }
    first_line = course.verdict_text(make_report(played, training_prompts={"p0"})).splitlines()[0]
    assert first_line.startswith("Passed") and "100% seen in training. That does not show" in first_line


@pytest.mark.parametrize("rewrite", [str, str.upper, "Answer briefly.\n{}\nAnswer:".format])
def test_warm_start_excludes_transcripts_of_test_prompts(rewrite, tmp_path):
    rows = [{"prompt": f"Which bin takes parcel {n}?", "answer": "abc"[n % 3]} for n in range(60)]
    file = tmp_path / "all.jsonl"
    file.write_text("\n".join(json.dumps({"prompt": rewrite(r["prompt"]), "reply": "a"}) for r in rows))
    env = course.PromptsEnv(rows, "exact")
    profile = course.get_profile("dry", env, transcripts=str(file), test_episodes=60)
    imitated = {t.turns[0].prompt for t in course.Run(env, profile, tmp_path / "run").collect()}
    assert imitated == {rewrite(row["prompt"]) for row in rows if row not in env.rows["test"]}


def test_trajectories_of_test_seeds_are_removed_from_transcripts():
    env, test_seeds = Lamp(), course.seeds("test", 3)
    transcripts = course.collect(env, course.repeat(""), [0, 1, *test_seeds])
    assert remove_test_transcripts(env, transcripts, test_seeds) == transcripts[:2]


def test_probes_send_legal_replies_to_string_fields_that_narrow_restricts():
    class Word(course.Action):
        label: str

    class NarrowedEnv(FixedCasesEnv):
        action_schema = Word

        def reply_schema(self):
            return course.narrow(super().reply_schema(), label=["a", "b"])

        def step(self, reply):
            assert self.parse(reply).action["label"] in ("a", "b")
            return super().step(reply)

    assert get_holdout(NarrowedEnv()).hash_threshold > 0
