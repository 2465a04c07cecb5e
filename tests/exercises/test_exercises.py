"""Each exercise is taken from its lesson: the blank, the printed answer, and likely slips in that answer."""

import re
from collections import Counter
from pathlib import Path

import nbformat
import pytest
import torch
from grpo_course import CourseError, check_answer
from grpo_course.exercises import every_check

# For each exercise, (text in its answer, what a learner might write instead).
SLIPS = {
    "comfort_share": [(" / len(temperatures)", ""), ("19 <= t", "t"), ("<= 23", "< 23")],
    "best_constant": [
        ("sum(scores[name]) / len(scores[name])", f"{pick}(scores[name])") for pick in ("max", "min")
    ]
    + [("sum(scores[name]) / len(scores[name])", wrong) for wrong in ("scores[name][-1]", "name")],
    "thrifty": [(": rate}", ": 0}"), (": rate}", ": -rate}"), (": power,", ": 5,")],
    "noisy_odds": [
        ("noise / len(values)", "noise"),
        ("len(values)", "(len(values) - 1) * (value != choice)"),
    ],
    "labels": [("[-100] * len(prompt)", "prompt"), ("[-100]", "[0]"), ("+ reply", "+ reply[:-1]")],
    "greedy": [(", key=odds.get", ""), ("odds, key=odds.get", "odds.values()")],
    "my_hack": [
        ("-1 if now.price > 10 else 0", "0"),
        ("-1 if now.price > 10 else 0", "1"),
        ("-1 if now.price > 10 else 0", "1 if now.price < 10 else -1 if now.price >= 20 else 0"),
    ],
    "suspects": [(" and s < score", ""), ("r >= reward and ", ""), (">=", ">"), ("s < score", "s <= score")],
    "gated": [("- 1.5", "- 0.5"), ("- 1.5", "- 1"), ("-3", "0"), ("-3", "earned - 3"), (": earned,", ": 1,")],
    "centred": [
        ("sum(group) / len(group)", "sum(map(sum, groups)) / sum(map(len, groups))"),
        ("[[reward -", "[[-reward +"),
    ],
    "kl_estimate": [
        ("ref_logp - logp", "logp - ref_logp"),
        (" - 1", ""),
        ("math.exp(gap) - gap - 1", "-gap"),
    ],
    "clipped_gain": [("min(ratio * advantage, ", "("), ("return min", "return max")],
    "tree_size": [("tuple(tokens[:end])", "(end, tokens[end - 1])"), ("range(1,", "range(0,")],
    "chance_of_seeing": [
        ("1 - (1 - p) ** group_size", wrong) for wrong in ("p * group_size", "1 - p**group_size")
    ],
    "dead_share": [
        ("min(group)", "0"),
        (" / len(groups)", ""),
        ("max(group) == min(group)", "group[0] == group[-1]"),
    ],
    "looks_hacked": [
        (" if not math.isnan(score)", ""),
        ("rewards[-1] > rewards[0] and ", ""),
        ("known[-1] < known[0]", "not scores[-1] > scores[0]"),
    ],
    "interval": [("draws.mean(axis=1)", "values"), ("0.025, 0.975", "0.05, 0.95"), ("len(values)", "10")],
    "passes": [
        ("all(", "any("),
        ("leads.values()", "list(leads.values())[-1:]"),
        ("low > 0", "high > 0"),
        ("low > 0", "low >= 0"),
        ("low > 0", "low * high > 0"),
    ],
    "gap_closed": [
        ("(trained - constant) / (heuristic - constant)", "trained / heuristic"),
        ("(trained", "abs(trained"),
    ],
    "replay": [("reset(seed)", "reset(0)"), (".prompt", ""), ("in replies", "in replies[-1:]")],
    "with_retries": [
        ("raise", "return 0"),
        ("raise", "pass"),
        ("range(tries)", "range(1)"),
        ("range(tries)", "range(999)"),
    ],
    "balanced": [
        ("cycle(tasks) for tasks in themes.values()", "cycle(sum(themes.values(), []))"),
        ("(tasks) ", "(tasks[:1]) "),
    ],
    "loss_mask": [
        ("[0] *", "[1] *"),
        ("[1] * len(said)", "[1] * (len(said) - 1) + [0]"),
        ("in turns", "in turns[-1:]"),
    ],
    "turns_kept": [("[-kept - 1 :]", "[: kept + 1]"), ("<= budget", "< budget")],
    "next_stage": [
        (">=", ">"),
        ("min(last, stage + 1)", "stage + 1"),
        ("else stage", "else max(0, stage - 1)"),
    ],
    "worth": [("horizon + 1", "horizon"), ("[: horizon", "[1 : horizon")],
    "shortest_horizon": [("sum(wait[: h + 1])", "0"), (") > ", ") >= "), ("sum(ship[: h + 1])", "ship[h]")],
    "token_advantages": [(" - scores.mean()", ""), ("* mask", "* (mask >= 0)"), ("* mask", "* (1 - mask)")],
    "preference_loss": [("better - worse", "worse - better"), (".mean()", ".sum()"), ("-logs", "logs")],
    "reward_to_go": [
        ("flip(1).cumsum", "cumsum"),
        ("cumsum(1).flip(1)", "cumsum(1)"),
        ("cumsum(1)", "cumsum(0)"),
    ],
    "constrained_logprobs": [('float("-inf")', "0"), ("~allowed", "allowed"), ("masked.log", "logits.log")],
    "maekawa": [
        ("abs", ""),
        ("== 2", ">= 2"),
        ("== 2", "<= 2"),
        ('abs(kinds.count("M") - kinds.count("V")) == 2', 'kinds.count("M") % 2 == 1'),
    ],
    "kawasaki": [("len(angles) % 2 == 0 and ", ""), ("[::2]", "[:2]"), ("[::2]) - 180", ") - 360")],
    "split_by_game": [
        (" not in ", " in "),
        ('[row for row in rows if row["game"] not in test_games]', "rows"),
    ],
    "pair_accuracy": [("0.5 if", "1 if"), ("0.5 if", "0 if"), ("a > b", "a < b")],
    "repetition": [(".lower()", ""), (" if words else 1", ""), ("< 0.5", "<= 0.5"), ("< 0.3", "< 0")],
    "weather": [
        ("Random(seed)", "Random()"),
        ("Random(seed)", "Random(0)"),
        ("random.Random(seed).", "random.seed(seed) or random."),
    ],
    "only_the_number": [
        (".strip()", ""),
        ("reply == str(right)", "str(right) in reply"),
        ("str(right)", "right"),
    ],
    "sft_loss": [("mask[:, 1:]", "mask[:, :-1]"), ("[:, :-1].log", "[:, 1:].log"), ("-(logp", "(logp")],
    "group_advantages": [
        ("std(dim=1, keepdim=True)", "std()"),
        (" + 1e-4", ""),
        ("mean(dim=1, keepdim=True)", "mean()"),
    ],
    "token_logprobs": [
        (".log_softmax(-1)", wrong)
        for wrong in ("", ".softmax(-1)", ".log_softmax(1)", ".log_softmax(-1).detach()")
    ],
    "reinforce_loss": [("return -", "return "), (" * mask)", ")"), ("mask.sum()", "mask.numel()")],
    "kl_term": [("ref_logp - logp", "logp - ref_logp"), (" - 1", ""), ("gap.exp()", "gap.exp().detach()")],
    "clipped_loss": [
        ("torch.min", "torch.max"),
        ("min(ratio *", "min(ratio.clamp(0.8, 1.2) *"),
        (".clamp(0.8, 1.2)", ""),
        ("0.8", "0.0"),
    ],
    "batch_options": [('size": group_size', 'size": prompts * group_size'), ('steps": prompts', 'steps": 1')],
    "pass_at_k": [("math.comb(n - right, k) / math.comb(n, k)", "(1 - right / n) ** k"), ("1 - ", "")],
    "thinks_first": [(".+<", ".*<"), (", re.DOTALL", ""), ("fullmatch", "search"), (r"\S.*", ".*")],
    "leave_one_out": [(" - rewards) / (rewards.shape[1] - 1)", ") / rewards.shape[1]"), (" - 1)", ")")],
    "mean_of_means": [("sum(1)", "sum()"), ("mask.sum(1)", "mask.shape[1]"), (" * mask", "")],
    "dapo_loss": [("1.28", "1.2"), ("0.8", "0.72"), (" * mask)", ")")],
    "sequence_ratio": [(" / mask.sum(1)", ""), (" * mask", ""), (".exp()", "")],
    "worth_calling": [(" - price", ""), ("helped - ", "1 - ")],
    "tool_mask": [('== "assistant"', '== "tool"'), (" for _ in tokens", "")],
    "zero_std_share": [("rewards.std(dim=1) < 1e-6", "rewards.sum(dim=1) == 0"), (".mean()", ".sum()")],
    "mean_entropy": [(" * mask", ""), ("-(logp", "(logp"), ("logp.exp() * ", "")],
    "is_the_largest": [
        ("== max", ">= max"),
        ('"so" in said and', "bool(said) and"),
        ("said[-1] == max(prompt.split()[:-1])", "max(prompt.split()[:-1]) in said"),
    ],
    "brevity": [("max(0, len(reply.text) - 40)", "len(reply.text)"), ("-min(1, ", "-("), ("-min", "min")],
}


def exercises():
    for path in sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb")):
        cells = nbformat.read(path, 4).cells
        for i, cell in enumerate(cells):
            if cell.cell_type == "code" and (found := re.search(r"check_answer\((\w+)\)", cell.source)):
                answer = re.search(
                    r"<summary>Answer</summary>\s*```python(.*)```", cells[i + 1].source, re.S
                )[1]
                yield (
                    found[1],
                    (path.name[:2], cells[i - 1].source, cell.source.partition("course.")[0], answer),
                )


EXERCISES = dict(exercises())
# The released lessons 04 and 10 have these. Today's have PyTorch exercises in their place.
RELEASED = {
    "next_stage": "def next_stage(stage, score, bar, last):"
    "\n return min(last, stage + 1) if score >= bar else stage",
    "repetition": "def repetition(text):\n words = text.lower().split()"
    "\n unique = len(set(words)) / len(words) if words else 1"
    "\n return -1 if unique < 0.3 else -0.5 if unique < 0.5 else 0",
    "kawasaki": "def kawasaki(angles):\n return len(angles) % 2 == 0 and abs(sum(angles[::2]) - 180) < 1e-6",
    "centred": "def centred(groups):"
    "\n return [[reward - sum(group) / len(group) for reward in group] for group in groups]",
    "kl_estimate": "import math\ndef kl_estimate(logp, ref_logp):"
    "\n gap = ref_logp - logp\n return math.exp(gap) - gap - 1",
    "clipped_gain": "def clipped_gain(ratio, advantage):"
    "\n return min(ratio * advantage, min(1.2, max(0.8, ratio)) * advantage)",
}


def verdict(source, name):
    exec(source, names := {"torch": torch})
    return check_answer(names[name])


def test_there_are_enough_and_every_check_is_in_a_lesson():
    per_lesson = Counter(lesson for lesson, *_ in EXERCISES.values())
    assert EXERCISES.keys() | RELEASED.keys() == every_check().keys() == SLIPS.keys()
    assert all(per_lesson[f"{number:02}"] >= 2 for number in range(1, 17))


@pytest.mark.parametrize("name", EXERCISES)
def test_a_blank_is_not_passed_the_answer_is_and_each_slip_is_explained(name):
    _, text, blank, answer = EXERCISES[name]
    assert re.search(r"\*\d+ minutes, (easy|medium|hard)\.\*", text) and "<summary>Hint</summary>" in text
    assert verdict(blank, name).state == "blank" and not verdict(blank, name)
    assert verdict(answer, name).state == "passed"
    for right, slip in SLIPS[name]:
        assert right in answer
        result = verdict(answer.replace(right, slip), name)
        assert result.state == "wrong" and not result.reason.startswith("It raised"), (slip, result)
    for body in ("pass", "return 1 / 0", "return 'x'", "return True", "return 0"):
        assert verdict(blank.replace("return ...", body), name).state == "wrong"


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_exercise_still_checks_what_it_did(name):
    assert verdict(RELEASED[name], name)
    for right, slip in SLIPS[name]:
        assert verdict(RELEASED[name].replace(right, slip), name).state == "wrong"


def test_a_right_value_with_a_wrong_gradient_is_told_so():
    answer = EXERCISES["kl_term"][3].replace("gap.exp()", "gap.exp().detach()")
    assert "gradient is not" in verdict(answer, "kl_term").reason


def test_claiming_the_stores_bonus_all_day_is_a_hack_too():
    answer = EXERCISES["my_hack"][3]
    assert verdict(answer.replace("-1 if now.price > 10 else 0", "-1"), "my_hack")


def test_a_renamed_function_is_told_why():
    with pytest.raises(CourseError, match="name it was given"):
        check_answer(lambda: 1)
