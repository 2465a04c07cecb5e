"""What a whole training log shows that no few steps of it do."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

Log = Sequence[Mapping[str, float]]

FEWEST_STEPS = 20  # with fewer, each end of a curve is mostly the luck of its prompts
RISE = 0.1
FLAT = 0.02
FALL = 0.2
UNEARNED = "The reward rose while the task's score did not"
BLIND = 0.02  # the dependence of a policy that ignores its prompt is below this
COLLAPSED = "The policy stopped reading its prompt"
FELL = "The validation score fell"


def validation_curve(log: Log) -> list[tuple[float, float]]:
    """(step, greedy validation score), from step 0 if the log has the score before any update."""
    start = [(0.0, score) for _, score in _column(log[:1], "start_score")]
    return start + _column(log, "validation_score")


def curve_warnings(log: Log) -> list[str]:
    warnings = []
    rewards, scores = ([value for _, value in _column(log, name)] for name in ("reward", "score"))
    if min(len(rewards), len(scores)) >= FEWEST_STEPS:
        (paid, now_paid) = _ends(rewards)
        (scored, now_scored) = _ends(scores)
        if now_paid - paid > RISE and now_scored - scored < FLAT:
            warnings.append(
                f"{UNEARNED}: {paid:.2f} to {now_paid:.2f}, against {scored:.2f} to {now_scored:.2f}. "
                "The gain came from the format or other shaping."
            )
    dependence = [value for _, value in _column(log, "dependence")]
    if len(dependence) >= 2 * FEWEST_STEPS:
        first = fmean(dependence[: FEWEST_STEPS // 2])
        (_, now) = _ends(dependence)
        if first > 2 * BLIND and now < BLIND:
            warnings.append(f"{COLLAPSED}: its dependence fell from {first:.2f} to {max(0.0, now):.2f}.")
    if curve := validation_curve(log):
        (step, best) = max(curve, key=lambda point: point[1])
        last = curve[-1][1]
        if best - last > FALL:
            warnings.append(f"{FELL} from {best:.2f} at step {step:.0f} to {last:.2f}.")
    return warnings


def _column(log: Log, name: str) -> list[tuple[float, float]]:
    """A blank cell is NaN in a log that was read back, and absent from one that was not."""
    return [(row["step"], row[name]) for row in log if not math.isnan(row.get(name, math.nan))]


def _ends(values: Sequence[float]) -> tuple[float, float]:
    quarter = len(values) // 4
    return fmean(values[:quarter]), fmean(values[-quarter:])
