"""pass@k: how often one of k sampled replies is right. It shows what greedy play hides."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from grpo_course.core.abstentions import is_unscored
from grpo_course.core.episodes import Trajectory

SAMPLES = 8  # for each prompt


def full_marks(scores: Sequence[float]) -> float | None:
    """1 on the usual scale, and the higher of any other two values. Otherwise no score means success."""
    if all(0 <= score <= 1 for score in scores):
        return 1.0
    return max(scores) if len(set(scores)) == 2 else None


def pass_at(samples: Sequence[Trajectory], marks: float = 1.0) -> dict[str, float]:
    """From `SAMPLES` episodes on each seed. Only full marks count as right."""
    right = defaultdict(list)
    for sample in samples:
        right[sample.seed].append(sample.score >= marks and not is_unscored(sample.turns))
    return {"1": fmean(map(fmean, right.values())), str(SAMPLES): fmean(map(any, right.values()))}
