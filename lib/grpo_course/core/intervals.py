"""How sure a mean score is: 95% bootstrap intervals over episodes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from grpo_course.support.errors import CourseError

RESAMPLES = 10_000


class Interval(NamedTuple):
    """A mean, with the two ends of its 95% interval."""

    mean: float
    low: float
    high: float


def bootstrap(values: Sequence[float], labels: Sequence[int] | None = None) -> Interval:
    """The mean, and the middle 95% of the means of resampled episodes. It is the same on every call.

    Episodes that share a label are repeats, and are resampled together.
    """
    data = np.asarray(values, dtype=float)
    rng = np.random.default_rng(0)
    if not len(data) or not np.isfinite(data).all():
        raise CourseError("An interval needs one or more scores, all of them finite.")
    totals, sizes = by_label(data, labels)
    kinds, counts = np.unique(totals + 1j * sizes, return_counts=True)
    count = len(totals)
    if count >= max(100, 10 * len(kinds)):
        # Thousands of wins and losses: drawing how many there are of each is the same, and far quicker.
        drawn = rng.multinomial(count, counts / count, RESAMPLES)
        means = drawn @ kinds.real / (drawn @ kinds.imag)
    else:
        batches = (rng.integers(count, size=(100, count)) for _ in range(RESAMPLES // 100))
        means = np.concatenate(
            [totals[i].sum(axis=1) / (count if count == len(data) else sizes[i].sum(axis=1)) for i in batches]
        )
    low, high = np.quantile(means, [0.025, 0.975])
    return Interval(float(data.mean()), float(low), float(high))


def by_label(values: np.ndarray, labels: Sequence[int] | None) -> tuple[np.ndarray, np.ndarray]:
    """The total of each distinct episode's values, and how many times it was played."""
    if labels is None:
        return values, np.ones(len(values))
    if len(labels) != len(values):
        raise CourseError(f"Each score needs one label: got {len(values)} and {len(labels)}.")
    index = np.unique(labels, return_inverse=True)[1]
    return np.bincount(index, values), np.bincount(index)


def bootstrap_share(hits: Sequence[float], tries: Sequence[int]) -> Interval:
    """The share of all tries that hit, where each entry is one episode's and is resampled whole."""
    counts = np.random.default_rng(0).multinomial(len(hits), [1 / len(hits)] * len(hits), RESAMPLES)
    low, high = np.quantile(counts @ np.asarray(hits) / (counts @ np.asarray(tries)), [0.025, 0.975])
    return Interval(sum(hits) / sum(tries), float(low), float(high))


def paired(first: Sequence[float], second: Sequence[float], labels: Sequence[int] | None = None) -> Interval:
    """`first` minus `second`, episode by episode, so that how hard each episode was cancels out."""
    if len(first) != len(second):
        raise CourseError(
            f"Paired scores must come from the same episodes: got {len(first)} and {len(second)}."
        )
    return bootstrap([a - b for a, b in zip(first, second, strict=True)], labels)
