"""How often does a reward model prefer the better of two replies to one position?"""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any

from grpo_course.core.intervals import bootstrap_share
from grpo_course.reward_models.labelled_states import LabelledState, by_position

Scorer = Callable[[Sequence[str], Sequence[str]], list[float]]
Marks = list[list[float]]  # for each game, a mark for each of its pairs


def pairwise_accuracy(score: Scorer, rows: Sequence[LabelledState]) -> dict[str, Any] | None:
    """Over all pairs whose labels differ, with a tie as half right. None if there are no such pairs.

    The interval resamples whole games, as the pairs of one game are not independent.
    """
    return accuracy_of(mark_pairs(score, rows))


def mark_pairs(score: Scorer, rows: Sequence[LabelledState]) -> Marks:
    pairs = [p for group in by_position(rows) for p in combinations(group, 2) if p[0].reward != p[1].reward]
    if not pairs:
        return []
    used = list(dict.fromkeys(row for pair in pairs for row in pair))
    scores = dict(
        zip(used, score([row.state_text for row in used], [row.reply for row in used]), strict=True)
    )
    games: dict[object, list[float]] = {}
    for a, b in pairs:
        agreement = (scores[a] - scores[b]) * (a.reward - b.reward)
        marks = games.setdefault(a.state_text if a.game is None else a.game, [])
        marks.append(1.0 if agreement > 0 else 0.0 if agreement < 0 else 0.5)
    return list(games.values())


def accuracy_of(marks: Marks) -> dict[str, Any] | None:
    if not marks:
        return None
    sizes = list(map(len, marks))
    accuracy, low, high = bootstrap_share(list(map(sum, marks)), sizes)
    return {"accuracy": accuracy, "low": low, "high": high, "pairs": sum(sizes), "games": len(marks)}


def lead_of(marks: Marks, control: Marks) -> dict[str, float] | None:
    """One accuracy less another, on the same pairs. It can be clear while their own intervals overlap."""
    if not marks:
        return None
    leads = [sum(own) - sum(other) for own, other in zip(marks, control, strict=True)]
    return bootstrap_share(leads, list(map(len, marks)))._asdict()
