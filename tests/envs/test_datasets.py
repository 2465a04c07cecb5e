"""Data and reward functions as people bring them from TRL."""

import functools
import json

import grpo_course as course
import pytest
from commands import printed, refused, said
from datasets import Dataset, DatasetDict
from grpo_course import CourseError, Episode, PromptsEnv, Reply, Reward, Term

ROWS = [{"prompt": f"What is {n}, doubled?", "answer": 2 * n} for n in range(60)]
CLEAN = "prompt,answer\n" + "".join(f'"{row["prompt"]}",{row["answer"]}\n' for row in ROWS)
REWARDS = """
import functools

def correct(prompts, completions, answer, **kwargs):
    return [2.0 if c[0]["content"].strip() == str(a) else -1.0 for c, a in zip(completions, answer)]

def length(completions, scale, **kwargs):
    return [-scale * len(c) for c in completions]

short = functools.partial(length, scale=0.01)
"""


def correct(completions, answer, **_):
    return [float(text == str(right)) for text, right in zip(completions, answer, strict=True)]


def pairs(env):
    return {split: [(row["prompt"], row["answer"]) for row in rows] for split, rows in env.rows.items()}


def judged(env, text, seed=0, **weights):
    return Reward(1, 0, 1, **weights).judge(Episode.start(env, seed), Reply(text))


def answer_of(env, seed=0):
    return str(env.row_for(seed)["answer"])


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace('",', '";').replace("prompt,", "prompt;").encode(),
        CLEAN.replace('",', '"\t').replace("prompt,", "prompt\t").encode("utf-16"),
        CLEAN.replace("prompt,answer", "Prompt, ANSWER").encode(),
        ("My sums,\n,\n" + CLEAN.replace("\n", "\n,\n", 3) + "\n\n").encode(),
    ],
    ids=["clean", "excel", "semicolons", "unicode text", "letter case", "a title and empty rows"],
)
def test_a_csv_as_a_spreadsheet_saves_it(data, tmp_path):
    (tmp_path / "sums.csv").write_bytes(data)
    assert pairs(PromptsEnv(tmp_path / "sums.csv", "number")) == pairs(PromptsEnv(ROWS, "number"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("question,answer\na,1\n", "no column 'prompt'.*--prompt-column"),
        ("prompt,answer\nWhat is 1, doubled?,2\n", "line 2 has more cells"),
        ("prompt;answer\nHalf of 3?;1,500\n", "line 2: 1,500 could be a decimal or thousands"),
        ('prompt,answer\n"Open,1\n', "Check its quotes"),
        ("prompt,Answer,answer\na,1,2\n", "two columns share a name"),
        ("prompt,answer\nHalve 1.,#DIV/0!\n", "line 2: #DIV/0! is a spreadsheet's error"),
        ("prompt,answer\n", "holds 0 prompts"),
        ("prompt,answer\n,3\n", "line 2: prompt"),
    ],
)
def test_a_doubtful_csv_is_refused_with_its_cause(text, cause, tmp_path):
    (tmp_path / "sums.csv").write_text(text)
    with pytest.raises(CourseError, match=cause):
        PromptsEnv(tmp_path / "sums.csv", "number")


def test_every_form_of_dataset_gives_the_same_splits(tmp_path):
    data = Dataset.from_list(ROWS)
    data.to_parquet(tmp_path / "hub" / "train.parquet")
    data.save_to_disk(tmp_path / "saved")
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    names = ["hub/train.parquet", "saved", "rows.json", "hub"]  # `load_dataset` reads a folder as a Hub name
    for source in (data, DatasetDict(train=data), *(tmp_path / name for name in names)):
        assert pairs(PromptsEnv(source, "number")) == pairs(PromptsEnv(ROWS, "number"))


def test_a_dataset_keeps_its_own_splits_and_never_trains_on_its_test():
    data = DatasetDict(train=Dataset.from_list(ROWS[:51]), test=Dataset.from_list(ROWS[50:]))
    with pytest.warns(UserWarning, match="1 prompts of train are held out elsewhere"):
        splits = pairs(PromptsEnv(data, "number"))
    assert sorted(answer for _, answer in splits["test"]) == list(range(100, 120, 2))
    assert sorted(answer for _, answer in splits["train"] + splits["validation"]) == list(range(0, 100, 2))


def test_other_column_names():
    rows = [{"Question": row["prompt"], "solution": row["answer"]} for row in ROWS]
    env = PromptsEnv(rows, "number", prompt_column="question", answer_column="solution")
    assert pairs(env) == pairs(PromptsEnv(ROWS, "number"))


def test_message_lists_and_a_system_column_reach_the_model():
    shots = [{"role": "user", "content": "1?"}, {"role": "assistant", "content": "2"}]
    rows = [
        row | {"prompt": [*shots, {"role": "user", "content": row["prompt"]}], "system": "Be brief."}
        for row in ROWS
    ]
    env = PromptsEnv(rows, "number", "Do sums.")
    system = {"role": "system", "content": "Do sums.\n\nBe brief."}
    assert Episode.start(env, 3).messages() == [system, *env.row_for(3)["prompt"]]
    with pytest.raises(CourseError, match="must end with the user's message"):
        PromptsEnv([{"prompt": shots}], correct)


def test_a_function_gets_its_columns_in_the_form_that_it_reads():
    def conversational(prompts, completions, answer, **_):
        assert prompts[0][-1]["role"] == "user"
        return correct([completion[0]["content"] for completion in completions], answer)

    async def waited_for(completions, answer):
        return correct(completions, answer)

    for function in (correct, conversational, waited_for):
        env = PromptsEnv(ROWS, function)
        assert [judged(env, text).score for text in (answer_of(env), "no")] == [1, 0]


def test_several_functions_are_summed_by_weight_and_the_first_is_the_score():
    def length(completions, scale, **_):
        return [-scale * len(text) for text in completions]

    def never(completions, **_):
        return [None] * len(completions)

    env = PromptsEnv(ROWS, [correct, functools.partial(length, scale=10), never], weights=[3, 0.5, 9])
    right = answer_of(env)
    assert judged(env, right).score == 1 and judged(env, right).total == 3 - 5 * len(right)
    as_term = judged(PromptsEnv(ROWS, "number"), right, terms=[Term(correct, 4)])
    assert as_term.terms == {"correct": 4}


@pytest.mark.parametrize(
    ("gives", "cause"),
    [(1.0, "must return a list"), ([float("nan")], "not a finite number"), (["1"], "not a finite number")],
)
def test_what_is_no_reward_is_refused(gives, cause):
    with pytest.raises(CourseError, match=cause):
        judged(PromptsEnv(ROWS, lambda completions: gives), "1")


def test_an_abstention_is_never_a_silent_zero():
    def picky(completions, answer, **_):
        return [None if a % 4 or c == "?" else -1.0 for c, a in zip(completions, answer, strict=True)]

    env = PromptsEnv(ROWS, picky)
    policies = {text: lambda episodes, text=text: [Reply(text)] * len(episodes) for text in "?1"}
    report = course.evaluate(env, policies, 60)
    scored = sum(row["answer"] % 4 == 0 for row in env.rows["test"])
    left_out = len(env.rows["test"]) - scored
    assert report["policies"]["1"]["scores"] == [-1] * scored and left_out
    assert report["abstentions"] == {"left_out": left_out, "scored_0": {"?": scored}, "minimum_score": -1}
    assert f"on {left_out} more episodes" in course.verdict_text(report)
    with pytest.raises(CourseError, match="None for every test reply"):
        course.evaluate(env, {"?": policies["?"]})


def test_unscored_reply_has_no_positive_advantage(tmp_path):
    env = PromptsEnv(ROWS, lambda completions: [None if len(c) % 2 else -len(c) for c in completions])
    profile = course.get_profile("dry", steps=1, max_reply_tokens=4)
    course.Run(env, profile, tmp_path / "run").train()
    replies = [reply for group in course.load_replies(tmp_path / "run") for reply in group["replies"]]
    for group in course.load_replies(tmp_path / "run"):
        lowest = min(reply["advantage"] for reply in group["replies"])
        assert all(reply["advantage"] == lowest for reply in group["replies"] if len(reply["text"]) % 2)
    assert any(reply["advantage"] for reply in replies)


def test_run_and_audit_take_a_csv_with_trls_rewards(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sums.csv").write_text(CLEAN.replace("prompt,", "question,"))
    (tmp_path / "rewards.py").write_text(REWARDS)
    task = ["sums.csv", "--prompt-column", "question", "--score", "rewards.py:correct"]
    task += ["--reward", "rewards.py:short=0.5"]
    run = ["run", *task, "--trl", "loss_type=dr_grpo", "--reply-tokens", 4, "--out", "run"]
    assert "from the reward function correct alone" in said(capsys, *run)
    report = course.load_report("run")
    assert report["policies"]["base"]["score"] == -1 and "constant" in report["policies"]
    assert report["run"]["profile"]["trl"] == {"loss_type": "dr_grpo"}
    assert "term_length" in course.load_log("run")[0]
    assert printed(capsys, "audit", *task)
    assert "goes together with --score" in refused(capsys, "run", "sums.csv", "--out", "other")
