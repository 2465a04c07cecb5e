"""A report's findings in words."""

from collections.abc import Mapping, Sequence
from typing import Any

from grpo_course.core.verdict import (
    CONTROLS,
    FEWEST_EPISODES,
    compare,
    depends_on_seen_prompts,
    distinct_count,
    get_doubt_limit,
    get_seen_fraction,
    has_enough,
    is_held_out,
    rivals_of,
    shown,
    standing_of,
)
from grpo_course.views.diagnosis import what_was_learned

NOTABLE_OVERLAP = 0.05  # fraction of the test prompts, from which the first line reports the overlap
SHORT_OF_A_LEAD = {"behind": "clearly behind", "level": "level with", "unclear": "not clearly ahead of"}
AGAINST_A_CONTROL = {
    "ahead": "Trained also beats the control {name}: {lead}.",
    "behind": "The control {name} wins, and trained trails it: {lead}. GRPO was the worse use of the time.",
    "level": "The control {name} ties with trained on every episode: it did as well without GRPO.",
    "unclear": "The control {name} ties with trained, within noise: {lead}. GRPO is not shown to be better.",
    "slight": "The control {name} ties with trained: a lead of {lead} is too small for a test of this size.",
}


def verdict_lines(report: Mapping[str, Any]) -> list[str]:
    """Pass or not and every reason, then the controls, then what was learned."""
    verdict = report["verdict"]
    rivals = rivals_of(report)
    if verdict["passed"]:
        beaten = [name for name in rivals if standing_of(report, name) == "ahead"]
        first_line = f"Passed: trained beats {listed(beaten)}, each with 95% confidence"
        if (seen_fraction := get_seen_fraction(report)) >= NOTABLE_OVERLAP:
            first_line += f", on a test whose prompts were {seen_fraction:.0%} seen in training"
            if seen_fraction > 0.5 and "unseen_passes" not in report["overlap"]:
                first_line += ". That does not show how it does on new prompts"
        lines = [f"{first_line}."]
    else:
        lines = [f"Not passed: {reason}." for reason in _reasons(report)]
    for name in verdict["not_beaten"]:
        versus = report["comparisons"][name]
        if _is_slight(report, name) and has_enough(report) and report.get("test_number", 1) == 1:
            lines.append(
                f"The lead over {name}, {versus['difference']:+.3f}, is too small for a test of this size: "
                "a rare large loss that it missed would undo it."
            )
    if (test_number := report.get("test_number", 1)) > 1:
        lines.append(
            f"This is test {test_number} of the same run, so a lead needs a doubt of at most "
            f"{get_doubt_limit(test_number):.2%}, and not {get_doubt_limit(1):.1%}."
        )
    for name in CONTROLS:
        if name in report["comparisons"]:
            lead = lead_text(report["comparisons"][name])
            standing = "slight" if _is_slight(report, name) else standing_of(report, name)
            lines.append(AGAINST_A_CONTROL[standing].format(name=name, lead=lead))
    lines.append(f"What it learned: {what_was_learned(report).why}")
    if _gap_is_telling(report):
        lines.append(f"It closes {verdict['gap_closed']:.0%} of the gap from constant to heuristic.")
    return lines


def _gap_is_telling(report: Mapping[str, Any]) -> bool:
    """A share of a gap that is itself within noise could be any number."""
    share = report["verdict"]["gap_closed"]
    if share is None or share < 0:
        return False
    return compare(*(report["policies"][name]["scores"] for name in ("heuristic", "constant")))["low"] > 0


def _is_slight(report: Mapping[str, Any], name: str) -> bool:
    """The table shows an interval above zero, so a reader needs to be told why that was not enough."""
    return standing_of(report, name) == "unclear" and report["comparisons"][name]["low"] > 0


def _reasons(report: Mapping[str, Any]) -> list[str]:
    verdict = report["verdict"]
    reasons = []
    for standing, words in SHORT_OF_A_LEAD.items():
        if names := [name for name in verdict["not_beaten"] if standing_of(report, name) == standing]:
            reasons.append(f"trained is {words} {listed(names)}")
    if not is_held_out(report):
        reasons.append(f"these are {report['split']} episodes, and only the test split can give a pass")
    if not has_enough(report):
        count = distinct_count(report)
        reasons.append(f"a pass needs {FEWEST_EPISODES} distinct episodes or more; this has {count}")
    if depends_on_seen_prompts(report):
        reasons.append(
            f"{get_seen_fraction(report):.0%} of the test prompts were seen in training, and the unseen ones "
            "alone do not give a pass"
        )
    if verdict["not_run"]:
        reasons.append(f"a full pass also needs {listed(verdict['not_run'])}")
    return reasons or ["trained was compared with no rival"]


def score_lines(report: Mapping[str, Any]) -> list[str]:
    name = report.get("score_name")
    lines = [f"The score, and so the verdict, is from the reward function {name} alone."] if name else []
    abstentions = report.get("abstentions", {})
    if count := abstentions.get("left_out"):
        lines.append(f"It returned None for every policy on {count} more episodes, which are left out.")
    if counts := [f"{count} of {policy}'s" for policy, count in abstentions.get("scored_0", {}).items()]:
        minimum_score = abstentions.get("minimum_score", 0)
        lines.append(f"It returned None for {listed(counts)} replies, which score {minimum_score:g}.")
    return lines


def repeats_line(report: Mapping[str, Any]) -> str:
    episodes = len(report["seeds"])
    distinct = distinct_count(report)
    if distinct == episodes:
        return ""
    return f"Of the {episodes} episodes, {episodes - distinct} repeat another, and count as no new evidence."


def describe_overlap(report: Mapping[str, Any]) -> str:
    if "overlap" not in report:
        return ""
    return f"{get_seen_fraction(report):.1%} of the test prompts were seen in training."


def constrained_line(report: Mapping[str, Any]) -> str:
    if not (names := [name for name in report.get("constrained", ()) if name in shown(report)]):
        return ""
    return f"Validity was enforced by constrained decoding for {listed(names)}, so it is no sign of learning."


def pass_at_lines(report: Mapping[str, Any]) -> list[str]:
    rows = [
        f"  {name}: " + ", ".join(f"pass@{k} {rates[k]:.2f}" for k in sorted(rates, key=int))
        for name, rates in report.get("pass_at", {}).items()
        if rates and "same_as" not in report["policies"].get(name, {})
    ]
    return ["Sampled at temperature 1, where pass@k gives k tries:", *rows] if rows else []


def behaviour_lines(report: Mapping[str, Any]) -> list[str]:
    """How the subject differs from the model that it was trained from."""
    others = [name for name in shown(report) if name in report["comparisons"]]
    rival = next((name for name in ("warm_start", "base", *others) if name in others), None)
    changes = report["comparisons"][rival]["behaviour"] if rival else []
    return [f"What {report['subject']} does differently:", *(f"  {c}" for c in changes)] if changes else []


def problem_lines(report: Mapping[str, Any]) -> list[str]:
    return [
        f"Reply problems, {name}: " + ", ".join(f"{n} {kind}" for kind, n in policy["problems"].items())
        for name, policy in shown(report).items()
        if policy["problems"]
    ]


def lead_text(versus: Mapping[str, Any]) -> str:
    return f"{versus['difference']:+.3f} ({versus['low']:+.3f} to {versus['high']:+.3f})"


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
