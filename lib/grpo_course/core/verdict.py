"""The rule for a pass: who must be beaten, and when a lead is real. docs/verdict.md has its error rates."""

import math
from collections.abc import Collection, Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

from grpo_course.core.intervals import by_label, paired

RIVALS = ("random", "constant", "base", "teacher", "warm_start")  # `trained` must beat those that its run has
CONTROLS = ("imitation", "rejection_sampling")  # GRPO's time spent otherwise: reported, but no bar to a pass
FEWEST_EPISODES = 30  # distinct ones, for a pass
FEWEST_TO_TRAIL = 5  # calling a model behind claims no success, so it takes less evidence
MOST_DOUBT = 0.045  # the worst shapes pass this often, so it sits a little under the 5% that is promised
RETEST_DOUBT = 0.005  # the rest of the 5%, shared by all later tests of the same run
ROUNDING = 1e-6  # scores closer than this are equal


def usual_rivals(played: Collection[str]) -> list[str]:
    """`constant`, the other rivals that were played, and at least one model from before GRPO."""
    needed = {"constant"} if "warm_start" in played else {"constant", "base"}
    return [name for name in RIVALS if name in played or name in needed]


def get_doubt_limit(test_number: int) -> float:
    """Return the largest doubt that counts as a lead in a run's `test_number`th test.

    This is alpha spending: the limits of any number of tests sum to at most 5%, so extending a run until it
    passes does not raise the false-pass rate above that.
    """
    return MOST_DOUBT if test_number == 1 else RETEST_DOUBT / (test_number * (test_number - 1))


def compare(
    ours: Sequence[float], theirs: Sequence[float], labels: Sequence[int] | None = None, test_number: int = 1
) -> dict[str, Any]:
    """The paired lead, and its `standing`: ahead, behind, level or unclear."""
    mean, low, high = paired(ours, theirs, labels)
    leads = np.subtract(ours, theirs, dtype=float)
    unsure = doubt(leads, labels)
    if np.abs(leads).max() < ROUNDING:
        standing = "level"
    elif low > ROUNDING and unsure <= get_doubt_limit(test_number):
        standing = "ahead"
    elif high < -ROUNDING and len(leads if labels is None else set(labels)) >= FEWEST_TO_TRAIL:
        standing = "behind"
    else:
        standing = "unclear"
    return {"difference": mean, "low": low, "high": high, "doubt": unsure, "standing": standing}


def doubt(leads: np.ndarray, labels: Sequence[int] | None = None) -> float:
    """The chance that the lead is gone, if one more episode had been played and lost outright. At most 0.5.

    A bootstrap can only redraw what it saw. A model that gains 0.05 on 19 days in 20, and loses everything
    on the other, shows no bad day in one test of five, and its interval is then far above zero. So add the
    worst episode that there could be, weight every episode at random (exponentially), and ask how often
    the total is a loss. On wins and losses alone, this is the one-sided sign test.
    """
    totals, sizes = by_label(leads, labels)
    # The unseen episode would come up as often as a typical one did.
    worst = max(1.0, np.abs(leads).max()) * (sizes @ sizes) / sizes.sum()
    terms = np.append(totals / worst, -1.0)
    if terms.sum() <= 0:
        return 0.5
    # The saddlepoint approximation gives that tail without random draws, whose noise could turn a verdict.
    # Its tilt is the one at which the weighted total averages zero.
    below = 1 / terms.min()
    above = 0.0
    for _ in range(50):
        tilt = (below + above) / 2
        tilted = terms / (1 - tilt * terms)
        below, above = (below, tilt) if tilted.sum() > 0 else (tilt, above)
    root = math.sqrt(max(0.0, 2 * np.log1p(-tilt * terms).sum()))
    if root < 0.01:  # the formula is 0/0 at the centre
        return 0.5
    return min(0.5, NormalDist().cdf(-root - math.log(-tilt * math.sqrt(tilted @ tilted) / root) / root))


def judge(report: Mapping[str, Any]) -> dict[str, Any]:
    """The verdict on `trained`, from the rest of its report."""
    policies = report["policies"]
    rivals = report["rivals"]
    missing = [name for name in rivals if name not in report["comparisons"]]
    not_beaten = [name for name in rivals if name not in missing and standing_of(report, name) != "ahead"]
    gap = None
    if "constant" in policies and "heuristic" in policies:
        floor, top, trained = (policies[name]["score"] for name in ("constant", "heuristic", "trained"))
        gap = (trained - floor) / (top - floor) if top > floor + ROUNDING else None
    passed = bool(rivals) and is_held_out(report) and has_enough(report) and not missing and not not_beaten
    passed = passed and not depends_on_seen_prompts(report)
    return {"passed": passed, "not_beaten": not_beaten, "not_run": missing, "gap_closed": gap}


# What follows also reads reports from before these keys existed, whose stored verdict stands.


def shown(report: Mapping[str, Any]) -> dict[str, Any]:
    """The policies, less any that is only another name for one of them."""
    return {name: policy for name, policy in report["policies"].items() if "same_as" not in policy}


def scores_are_shares(report: Mapping[str, Any]) -> bool:
    """A dataset's reward function may pay any number, and then nothing says what full marks are."""
    return all(
        0 <= score <= 1 for policy in report["policies"].values() for score in policy.get("scores", ())
    )


def rivals_of(report: Mapping[str, Any]) -> list[str]:
    """The rivals that were played. A report without `rivals` was not judged against `random`."""
    return [name for name in report.get("rivals", RIVALS[1:]) if name in report["comparisons"]]


def standing_of(report: Mapping[str, Any], name: str) -> str:
    versus = report["comparisons"][name]
    if "standing" in versus:
        return versus["standing"]
    if max(abs(versus["low"]), abs(versus["high"])) < ROUNDING:
        return "level"
    return "ahead" if versus["low"] > 0 else "behind" if versus["high"] < 0 else "unclear"


def distinct_count(report: Mapping[str, Any]) -> int:
    return report.get("distinct_episodes", len(report["seeds"]))


def has_enough(report: Mapping[str, Any]) -> bool:
    return distinct_count(report) >= FEWEST_EPISODES


def is_held_out(report: Mapping[str, Any]) -> bool:
    return report.get("split", "test") == "test"


def get_seen_fraction(report: Mapping[str, Any]) -> float:
    return report.get("overlap", {}).get("seen_fraction", 0.0)


def depends_on_seen_prompts(report: Mapping[str, Any]) -> bool:
    """Whether memorizing the training prompts could explain the lead."""
    return not report.get("overlap", {}).get("unseen_passes", True)


def warnings_of(report: Mapping[str, Any]) -> list[str]:
    return list(dict.fromkeys([*report.get("run", {}).get("warnings", []), *report.get("warnings", [])]))
