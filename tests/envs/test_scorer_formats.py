"""The built-in scorers on the answer formats of public datasets and spreadsheets."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from grpo_course import CourseError, Episode, PromptsEnv, collect, repeat, scripted
from grpo_course.envs import scorers
from grpo_course.envs.scorers import choice, exact, math, number


def make_rows(row_count=40, **columns):
    return [{"prompt": f"Question {index}?", **columns} for index in range(row_count)]


def get_accepted(env, replies, seed=0):
    return [reply for reply in replies if collect(env, repeat(reply), [seed])[0].score == 1]


@pytest.mark.parametrize(
    "answer",
    [
        *(r"\$27.50", r"\$32,\!348", r"5\sqrt{7}", r"\left( 3, \frac{\pi}{2} \right)", "p - q", "6 - 5i"),
        *(r"\text{Evelyn}", r"90^\circ", r"5.4 \text{ cents}", r"(-\infty, 2) \cup (3, \infty)", "xy + 1"),
        "\\begin{pmatrix} 1 \\\\\n-2 \\end{pmatrix}",
    ],
)
def test_math_reads_an_answer_in_every_reply_format(answer):
    templates = ["{}", r"So $x = 99$ gives $\boxed{{{}}}$.", "We try $99$ first. <answer>{}</answer>"]
    templates += ["We try 99 first.\n#### {}", "The answer is {}.", r"<think>\boxed{{99}}</think>{}"]
    for template in templates:
        assert math(template.format(answer), {"answer": answer}) == 1, template
        assert math(template.format(answer), {"answer": "99"}) == 0, template
        assert math(answer, {"answer": template.format(answer)}) == 1, template


@pytest.mark.parametrize(
    ("answer", "reply", "expected"),
    [
        ("2", r"2\sqrt{19}", 0),
        ("19", r"The answer is 2\sqrt{19}", 0),
        ("2", r"The result is 2\sqrt{19}", 0),
        (r"3\pi", r"We get 3\pi.", 1),
        ("1,2", r"The roots are $\boxed{2}$ and $\boxed{1}$.", 1),
        ("$5", "It costs $5", 1),
        (0.00001, r"\frac{1}{100000}", 1),
        ("12", "She has 12 apples.", 1),
        ("12", "", 0),
    ],
)
def test_math_compares_whole_expressions(answer, reply, expected):
    assert math(reply, {"answer": answer}) == expected


def test_math_is_thread_safe():
    with ThreadPoolExecutor(4) as pool:
        scores = list(pool.map(lambda index: math(f"{index}/2", {"answer": index // 2}), range(20)))
    assert scores == [1, 0] * 10


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_math_works_in_a_forked_process():
    assert math("1/2", {"answer": "0.5"}) == 1
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(math, ("1/2", {"answer": "0.5"})) == 1
    assert math("1/3", {"answer": "0.5"}) == 0


def test_math_times_out_with_a_warning_and_recovers(monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="did not finish within"):
        patch.setattr(scorers, "MATH_TIMEOUT_SECONDS", 0.3)
        assert math("9^{9^{9^{9}}}", {"answer": "1"}) == 0
    assert math("2/2", {"answer": "1"}) == 1


@pytest.mark.parametrize(
    ("answer", "correct", "incorrect"),
    [
        (r"\frac{3}{4}", ["0.75", r"\frac34", r"\dfrac{ 3 }{ 4 }"], ["4", "3"]),
        (r"-\frac{3}{4}", ["-0.75", r"\frac{-3}{4}"], ["0.75"]),
        (r"2\frac{1}{2}", ["2.5", "2 1/2"], ["10.5", "0.5"]),
        ("1\u202f234", ["1234", "1'234", r"1,\!234"], ["234"]),
        ("-\u20ac5", ["-5", "\u20135", r"-\$5"], ["5"]),
        ("\u20135", ["-5"], ["5"]),
        ("$1,234.50", ["1234.5"], ["50"]),
        ("50%", ["50", "50%"], ["1.234,50", "3:50", r"\frac{\pi}{50}", "x/50"]),
        (
            "19 cm^2",
            ["19", r"19 \text{ cm}^2", "19 cm\u00b2"],
            [r"2\sqrt{19}", "2^{19}", r"19\pi", "19^x", "2"],
        ),
        ("\uff10\uff0e\uff15", ["0.5", "\uff10\uff0e\uff15"], ["5"]),
        ("3 + 4 = 7", ["7"], ["4"]),
        ("She has 7 apples.", ["7"], ["-7"]),
        ("0.75", ["3 / 4"], []),
        (
            "+3",
            ["3", "Step 2 **3**", "1 + 2 = 3"],
            ["2 ^ 3", "2**3", "2+3", r"2 \times 3", "5 - 3", "1 / 3", "3x"],
        ),
        (1e-7, ["0.0000001"], ["7"]),
    ],
)
def test_number_reads_whole_values(answer, correct, incorrect):
    assert [reply for reply in correct + incorrect if number(reply, {"answer": answer})] == correct


@pytest.mark.parametrize(
    "answer",
    [
        *(
            r"2\sqrt{19}",
            r"\frac{\pi}{4}",
            "x^2",
            "2x",
            "2\u03c0",
            "5\u00b2",
            "1 \u00bd",
            "3 + 4",
            "(3, 4)",
            "3:45",
        ),
        *("5x - 7y + 4 = 0", "x >= 5"),
        *("1.234,50", "1 234", "1,5", "1,23,456", "(5)", "5-", "- 5", "5 million", "2024-01-02", "<5", True),
    ],
)
def test_number_rejects_an_answer_that_is_not_one_number(answer):
    with pytest.raises(CourseError, match="needs a number"):
        number("1", {"answer": answer})


@pytest.mark.parametrize(
    "reply",
    [
        "The answer is A because it is the capital.",
        "The correct option is (a)",
        "Answer: A\nExplanation: London (B) is in England.",
        "A. Paris\n\n**Reason**: B is in England.",
        "B is in England.\n\n**Answer**: A",
    ],
)
def test_choice_reads_an_explained_answer(reply):
    assert [choice(reply, {"answer": label, "choices": ["Paris", "London"]}) for label in "AB"] == [1, 0]


@pytest.mark.parametrize(("reply", "expected"), [("Not B", 0), ("It isn't (B).", 0), ("It is B, not C.", 1)])
def test_choice_ignores_a_negated_label(reply, expected):
    assert choice(reply, {"choices": ["red", "green", "blue"], "answer": "B"}) == expected


@pytest.mark.parametrize(
    ("reply", "answer", "expected"), [("1 000 000", 10**6, 1), ("1 000 000", 0, 0), ("100 200", 200, 1)]
)
def test_number_reads_thousands_separated_by_spaces(reply, answer, expected):
    assert number(reply, {"answer": answer}) == expected


def test_exact_keeps_an_answer_that_is_only_punctuation():
    assert [exact(reply, {"answer": "*"}) for reply in ("*", ".", "$")] == [1, 0, 0]


@pytest.mark.parametrize("scorer", scorers.SCORERS)
@pytest.mark.parametrize("answer", [{"style": "rule", "ground_truth": "58"}, ["58", "fifty-eight"]])
def test_a_record_or_list_answer_is_rejected(scorer, answer):
    with pytest.raises(CourseError, match=r"row 1: .*--answer-column COLUMN\.KEY"):
        PromptsEnv(make_rows(answer=answer), scorer)


@pytest.mark.parametrize("path", ["reward_model.ground_truth", "Aliases.0"])
def test_a_dotted_column_selects_a_nested_answer(path):
    rows = make_rows(reward_model={"ground_truth": "58"}, aliases=["58", "x"])
    assert get_accepted(PromptsEnv(rows, "number", answer_column=path), ["58", "5"]) == ["58"]


@pytest.mark.parametrize(
    ("scorer", "answer"),
    [("number", "x^2"), ("math", "{'ground_truth': '58'}"), ("exact", float("nan")), ("choice", "maybe")],
)
def test_every_row_with_an_unusable_answer_is_named(scorer, answer):
    rows = make_rows(answer="A" if scorer == "choice" else "1")
    for index in (2, *range(30, 38)):
        rows[index]["answer"] = answer
    with pytest.raises(CourseError, match=r"^row 3: .* row 31; .* row 35; and 3 more"):
        PromptsEnv(rows, scorer)


TEXTS = ["No wind", "A cold front", "Vitamin C", "Both A and B"]
LAYOUTS = {
    "MMLU": {"choices": TEXTS, "answer": 1},
    "ARC": {"choices": {"text": TEXTS, "label": list("ABCD")}, "answer": "B"},
    "ARC with numeric labels": {"choices": {"text": TEXTS, "label": list("1234")}, "answer": "2"},
    "AQuA": {"options": [f"{a}){b}" for a, b in zip("ABCD", TEXTS, strict=True)], "answer": "B"},
    "records": {
        "choices": [{"label": a, "text": b} for a, b in zip("ABCD", TEXTS, strict=True)],
        "answer": "B",
    },
    "mapping": {"options": dict(zip("abcd", TEXTS, strict=True)), "answer": "A cold front"},
    "columns": dict(zip("ABCDE", [*TEXTS, None], strict=True)) | {"answer": "b"},
    "Python cell": {"choices": repr(TEXTS), "answer": "B"},
    "bar-separated cell": {"choices": " | ".join(TEXTS), "answer": "B"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_choice_shows_and_grades_each_layout(layout):
    env = PromptsEnv(make_rows(**LAYOUTS[layout]), "choice")
    [message] = Episode.start(env, 0).messages()
    assert message["content"].endswith("?\nA. No wind\nB. A cold front\nC. Vitamin C\nD. Both A and B")
    correct = [
        "B",
        "B. A cold front",
        "b) a cold front",
        "A cold front",
        "It is a cold front.",
        r"\boxed{\text{B}}",
    ]
    correct += ["**B**. A front brings rain, unlike vitamin C."]
    incorrect = ["A", "A. A cold front", "B. No wind", "Both A and B", "D. Both A and B", "B or C", "N", "1"]
    assert get_accepted(env, correct + incorrect) == correct
    assert collect(env, scripted(env, "constant"), [0])[0].score == 1


@pytest.mark.parametrize(
    "texts",
    [
        TEXTS,
        ["1", "12", "-1", "1.2"],
        ["CO", "Co", "C", "I only"],
        ["B", "A", "AB", "O"],
        ["True, False", "False, True", "True, True", "The answer is unknown."],
    ],
)
def test_choice_accepts_exactly_the_correct_option(texts):
    for answer in range(4):
        for index, (label, text) in enumerate(zip("ABCD", texts, strict=True)):
            replies = [label, f"{label}. {text}", f"({label}) {text}", f"The answer is {label}."]
            for reply in replies + ([] if text in "ABCD" else [text]):
                assert choice(reply, {"choices": texts, "answer": answer}) == (index == answer), reply


def test_an_integer_answer_has_one_meaning_in_the_dataset():
    ambiguous = {"prompt": "How many lids?", "choices": ["1", "2", "3", "4"], "answer": 2}

    def get_accepted_labels(other_answer, other_choices):
        rows = make_rows(choices=other_choices, answer=other_answer)
        env = PromptsEnv({"train": [ambiguous], "validation": rows[:1], "test": rows[1:]}, "choice")
        return get_accepted(env, "ABCD")

    assert get_accepted_labels(0, TEXTS) == ["C"]
    assert get_accepted_labels(40, ["10", "40"]) == ["B"]
    with pytest.warns(UserWarning, match="also the text of option B"):
        assert get_accepted_labels(1, ["1", "5"]) == ["C"]
    with pytest.raises(CourseError, match="0-based index"):
        get_accepted_labels(4, TEXTS)


def test_options_are_not_repeated_and_do_not_change_the_split():
    rows = make_rows(choices=["red", "green"], answer="B")
    for suffix in (" A) red B) green", " Is it red or green?"):
        shown = [row | {"prompt": row["prompt"] + suffix} for row in rows]
        assert PromptsEnv(shown, "choice").rows == PromptsEnv(shown, "exact").rows
    questions = [row["prompt"].partition("\n")[0] for row in PromptsEnv(rows, "choice").rows["test"]]
    assert questions == [row["prompt"] for row in PromptsEnv(rows, "exact").rows["test"]]
    assert rows == make_rows(choices=["red", "green"], answer="B")


def test_rows_that_share_one_question_are_split_by_their_options():
    rows = [{"prompt": "Which is even?", "choices": [2 * n, 2 * n + 1], "answer": "A"} for n in range(60)]
    assert all(PromptsEnv(rows, "choice").rows.values())


@pytest.mark.parametrize("cell", ["red, green", "['red' 'green']", "[red, green]"])
def test_an_unparseable_choices_cell_is_rejected(cell):
    with pytest.raises(CourseError, match="row 1: `choices` must be a list"):
        PromptsEnv(make_rows(choices=cell, answer="A"), "choice")
